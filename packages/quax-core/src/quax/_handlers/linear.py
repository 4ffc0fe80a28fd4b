"""Linear maps that bring their own transposes: `custom_linear_solve`, `linear_call`.

JAX differentiates these on the leaves. So the linear operands and results keep their
type only if they are entrywise, and the transposed programs run on cotangents.
"""

from collections.abc import Sequence
from typing import Any

from jax.custom_derivatives import linear_call

from .. import _compat
from .._context import operation
from .._forms import Form, build, forms_of, leaves_of, split
from .._join import conform
from .._lazy import force, is_custom, is_custom_form
from .._operation import Operation, Scope, dense, handles
from .._retrace import Program, Recent, ask_of, interpret, retrace, trace
from .._tangents import from_tangent, to_tangent, zero_tangent
from .._value import is_entrywise

_entrywise = Recent(256)


def _linear_operand(x: Any, aval: Any) -> Any:
    return x if is_custom(x) and is_entrywise(x) else dense(x, aval)


def _linear_form(form: Form, aval: Any) -> Form:
    """The form in which a linear operand or result crosses. It is never a fill."""
    if not is_custom_form(form):
        return Form.plain(aval)
    keeps = _entrywise.get(form, lambda: ask_of(form, is_entrywise))
    return form.knowing(None) if keeps else Form.plain(aval)


def _as_leaves(
    results: Sequence[Any], forms: Sequence[Form], *, cotangent: bool
) -> list[Any]:
    """The one leaf that each result has when converted to a primal's form."""
    leaves = []
    for result, form in zip(results, forms):
        # Only derivatives use these, so a label on a plain result can be dropped.
        dual = cotangent or form.tree is None
        (leaf,) = from_tangent(form.stand_in(), result, cotangent=dual)
        leaves.append(force(zero_tangent(form.avals[0])) if leaf is None else leaf)
    return leaves


def _cotangents(leaves: Sequence[Any], forms: Sequence[Form]) -> list[Any]:
    return [
        to_tangent(
            form.stand_in(), form.avals[0], [leaf], symbolic=False, cotangent=True
        )
        for leaf, form in zip(leaves, forms)
    ]


def _transposed(
    scope: Scope,
    jaxpr: Any,
    consts: Sequence[Form],
    results: Sequence[Form],
    operands: Sequence[Form],
) -> Program:
    """A transposed program: from the leaves' cotangents for `results` to `operands`."""
    plain = [Form.plain(form.avals[0]) for form in results]
    meant = trace(lambda *leaves: _cotangents(leaves, results), plain)
    program = retrace(scope, jaxpr, [*consts, *meant.outputs])

    def call(*items: Any) -> list[Any]:
        fixed, leaves = split(items, len(consts))
        linear, aux = split(program(*fixed, *meant(*leaves)), len(operands))
        aux = [_discarded(x, a) for x, a in zip(aux, jaxpr.out_avals[len(operands) :])]
        return [*_as_leaves(linear, operands, cotangent=True), *aux]

    key = ("transposed", tuple(results), tuple(operands))
    return program.variants.get(
        key, lambda: trace(call, [*program.inputs[: len(consts)], *plain])
    )


def _discarded(x: Any, aval: Any) -> Any:
    """A transposed solve's auxiliary result, which JAX never reads."""
    return _compat.zeros_like_aval(aval) if is_custom(x) else force(x)


@handles("custom_linear_solve", always=True)
def custom_linear_solve(op: Operation) -> Any:
    if op.is_plain():
        return NotImplemented
    lengths, jaxprs, scope = op.params["const_lengths"], op.params["jaxprs"], op.scope
    *consts, b = split(op.items, *lengths)
    fixed = type(jaxprs)(*map(forms_of, consts))
    b_avals = op.avals[sum(lengths) :]
    b = list(map(_linear_operand, b, b_avals))
    b_forms = list(map(_linear_form, forms_of(b), b_avals))

    solve = retrace(scope, jaxprs.solve, [*fixed.solve, *b_forms])
    outputs = list(map(_linear_form, solve.outputs, jaxprs.solve.out_avals))
    x_forms = outputs[: len(b)]
    matvec = retrace(scope, jaxprs.matvec, [*fixed.matvec, *x_forms])
    programs = [
        matvec.then(
            ("as", tuple(b_forms)), lambda ys: _as_leaves(ys, b_forms, cotangent=False)
        ),
        jaxprs.vecmat
        and _transposed(scope, jaxprs.vecmat, fixed.vecmat, b_forms, x_forms),
        conform(solve, outputs),
        jaxprs.transpose_solve
        and _transposed(
            scope, jaxprs.transpose_solve, fixed.transpose_solve, x_forms, b_forms
        ),
    ]
    operands = [
        [*p.consts, *leaves_of(c)] if p else [] for p, c in zip(programs, consts)
    ]
    leaves = op.bind(
        *(leaf for part in operands for leaf in part),
        *leaves_of(b),
        const_lengths=type(lengths)(*map(len, operands)),
        jaxprs=type(jaxprs)(*(program and program.jaxpr for program in programs)),
    )
    return build(outputs, leaves)


@handles("linear_call", always=True)
def call_linear(op: Operation) -> Any:
    if op.is_plain():
        return NotImplemented
    callee, scope, thunk = op.params["callee"], op.scope, op.params["transpose_thunk"]
    num_consts = op.params["num_callee_consts"]
    count = num_consts + op.params["num_res"]
    fixed, linear = split(op.items, count)
    linear = list(map(_linear_operand, linear, op.avals[count:]))
    fixed_forms = forms_of(fixed)
    operands = list(map(_linear_form, forms_of(linear), op.avals[count:]))
    program = retrace(scope, callee, [*fixed_forms, *operands])
    results = list(map(_linear_form, program.outputs, callee.out_avals))
    program = conform(program, results)

    def forward(residuals: list[Any], leaves: list[Any]) -> list[Any]:
        return leaves_of(
            program(*build(fixed_forms, residuals), *build(operands, leaves))
        )

    def backward(residuals: list[Any], leaves: list[Any]) -> list[Any]:
        jaxpr, consts = thunk()
        with operation("linear_call"):
            given = build(fixed_forms, residuals)[num_consts:]
            outs = interpret(
                scope, jaxpr, [*consts, *given, *_cotangents(leaves, results)]
            )
            return _as_leaves(outs, operands, cotangent=True)

    leaves = linear_call(forward, backward, leaves_of(fixed), leaves_of(linear))
    return build(results, leaves)
