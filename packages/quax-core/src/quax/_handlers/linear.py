"""Linear maps that bring their own transposes: `custom_linear_solve`, `linear_call`.

JAX differentiates these on the leaves. So the linear operands and results keep their
type only if its one leaf holds its entries, and the transposed programs run on
cotangents.
"""

from collections.abc import Sequence
from types import NotImplementedType

from jax import Array
from jax.custom_derivatives import linear_call

from .._constants.lazy import allocated, is_custom
from .._dispatch.operation import Operation, Scope, dense, handles
from .._errors import as_operation
from .._jax import _compat
from .._jax._compat import Aval, Jaxpr
from .._subprograms.joining import conform
from .._subprograms.linearity import holds_entries
from .._subprograms.retrace import Program, ask_about, interpret, retrace, trace
from .._subprograms.specs import OperandSpec, build, is_custom_spec, specs_of, split
from .._subprograms.tangents import from_tangent, to_tangent, zero_tangent
from .._values.leaves import leaves_of
from .._values.value import Item


def _linear_operand(x: Item, aval: Aval) -> Item:
    return x if is_custom(x) and holds_entries(x) else dense(x, aval)


def _linear_spec(spec: OperandSpec, aval: Aval) -> OperandSpec:
    """The spec in which a linear operand or result crosses. It is never a fill."""
    keeps = is_custom_spec(spec) and ask_about(spec, holds_entries)
    return spec.knowing(None) if keeps else OperandSpec.plain(aval)


def _as_leaves(
    results: Sequence[Item], specs: Sequence[OperandSpec], *, cotangent: bool
) -> list[Array]:
    """The one leaf that each result has when converted to a primal's spec."""
    leaves = []
    for result, spec in zip(results, specs):
        # Only derivatives use these results. Where the primal is plain, we convert as
        # for a cotangent, which lets a Value such as a Quantity drop its label.
        dual = cotangent or spec.tree is None
        (leaf,) = from_tangent(spec.dummy(), result, cotangent=dual)
        leaves.append(allocated(zero_tangent(spec.avals[0])) if leaf is None else leaf)
    return leaves


def _cotangents(leaves: Sequence[Array], specs: Sequence[OperandSpec]) -> list[Item]:
    return [
        to_tangent(spec.dummy(), spec.avals[0], [leaf], symbolic=False, cotangent=True)
        for leaf, spec in zip(leaves, specs)
    ]


def _transposed(
    scope: Scope,
    jaxpr: Jaxpr | None,
    consts: Sequence[OperandSpec],
    results: Sequence[OperandSpec],
    operands: Sequence[OperandSpec],
) -> Program | None:
    """A transposed program: from the leaves' cotangents for `results` to `operands`."""
    if jaxpr is None:  # The user gave no `transpose_solve`.
        return None
    plain = [OperandSpec.plain(spec.avals[0]) for spec in results]
    translated = trace(lambda *leaves: _cotangents(leaves, results), plain)
    program = retrace(scope, jaxpr, [*consts, *translated.outputs])

    def call(*items: Item) -> list[Item]:
        fixed, leaves = split(items, len(consts))
        linear, aux = split(program(*fixed, *translated(*leaves)), len(operands))
        aux = [_discarded(x, a) for x, a in zip(aux, jaxpr.out_avals[len(operands) :])]
        return [*_as_leaves(linear, operands, cotangent=True), *aux]

    key = ("transposed", tuple(results), tuple(operands))
    return program.variants.get(
        key, lambda: trace(call, [*program.inputs[: len(consts)], *plain])
    )


def _discarded(x: Item, aval: Aval) -> Item:
    """A transposed solve's auxiliary result, which JAX never reads."""
    return _compat.zeros_like_aval(aval) if is_custom(x) else allocated(x)


@handles("custom_linear_solve", always=True)
def custom_linear_solve(op: Operation) -> list[Item] | NotImplementedType:
    if op.is_plain():
        return NotImplemented
    lengths, jaxprs, scope = op.params["const_lengths"], op.params["jaxprs"], op.scope
    *consts, b = split(op.items, *lengths)
    fixed = type(jaxprs)(*map(specs_of, consts))
    b_avals = op.avals[sum(lengths) :]
    b = list(map(_linear_operand, b, b_avals))
    b_specs = list(map(_linear_spec, specs_of(b), b_avals))

    solve = retrace(scope, jaxprs.solve, [*fixed.solve, *b_specs])
    outputs = list(map(_linear_spec, solve.outputs, jaxprs.solve.out_avals))
    x_specs = outputs[: len(b)]
    matvec = retrace(scope, jaxprs.matvec, [*fixed.matvec, *x_specs])
    to_b = lambda ys: _as_leaves(ys, b_specs, cotangent=False)
    programs = [
        matvec.then(("as", tuple(b_specs)), to_b),
        _transposed(scope, jaxprs.vecmat, fixed.vecmat, b_specs, x_specs),
        conform(solve, outputs),
        _transposed(
            scope, jaxprs.transpose_solve, fixed.transpose_solve, x_specs, b_specs
        ),
    ]
    operands = [
        [*p.consts, *leaves_of(c)] if p else [] for p, c in zip(programs, consts)
    ]
    leaves = op.bind(
        *(leaf for part in operands for leaf in part),
        *leaves_of(b),
        const_lengths=type(lengths)(*map(len, operands)),
        jaxprs=type(jaxprs)(*(None if p is None else p.jaxpr for p in programs)),
    )
    return build(outputs, leaves)


@handles("linear_call", always=True)
def call_linear(op: Operation) -> list[Item] | NotImplementedType:
    if op.is_plain():
        return NotImplemented
    callee, scope, thunk = op.params["callee"], op.scope, op.params["transpose_thunk"]
    num_consts = op.params["num_callee_consts"]
    count = num_consts + op.params["num_res"]
    fixed, linear = split(op.items, count)
    linear = list(map(_linear_operand, linear, op.avals[count:]))
    fixed_specs = specs_of(fixed)
    operands = list(map(_linear_spec, specs_of(linear), op.avals[count:]))
    program = retrace(scope, callee, [*fixed_specs, *operands])
    results = list(map(_linear_spec, program.outputs, callee.out_avals))
    program = conform(program, results)

    def forward(residuals: list[Array], leaves: list[Array]) -> list[Array]:
        return leaves_of(
            program(*build(fixed_specs, residuals), *build(operands, leaves))
        )

    def backward(residuals: list[Array], leaves: list[Array]) -> list[Array]:
        jaxpr, consts = thunk()
        given = build(fixed_specs, residuals)[num_consts:]
        outs = interpret(scope, jaxpr, [*consts, *given, *_cotangents(leaves, results)])
        return _as_leaves(outs, operands, cotangent=True)

    transpose = as_operation("linear_call", backward)
    leaves = linear_call(forward, transpose, leaves_of(fixed), leaves_of(linear))
    return build(results, leaves)
