"""Finding, from a jaxpr's results backwards, the products that feed a cotangent."""

from collections.abc import Sequence

import equinox.internal as eqxi
from jax import lax

from ..._jax import _compat, primitives
from ..._jax._compat import Atom, Equation, Jaxpr, Primitive, ShapedArray
from ..._jax.jaxprs import array_types, with_equations
from ..._subprograms.specs import split
from .pulled import SUMS, Need, product_p

WHOLE = "whole"
"""The demand on a variable that must be computed as a dense array."""

Demand = Need | str | None
"""What the users of a variable need of it. `None` if it has no users."""

_SAME = {*primitives.IDENTITIES, *SUMS, lax.convert_element_type_p}
_CALLS = primitives.named("closed_call", "eval_jaxpr", "jit", "remat2")
_OUTER_PRODUCT = (
    ("dimension_numbers", (((1,), (0,)), ((), ()))),
    ("precision", (lax.Precision.HIGHEST,) * 2),
    ("preferred_element_type", None),
    ("out_sharding", None),
)
"""The parameters of the `dot_general` that multiplies a column by a row."""


def rewrite(jaxpr: Jaxpr, demands: Sequence[Demand]) -> tuple[Jaxpr, list[Demand]]:
    """The jaxpr with those products replaced, and the demands on its inputs.

    It is the same object if there is none.
    """
    inner, table = getattr(jaxpr, "jaxpr", jaxpr), {}

    def note(variables: Sequence[Atom], demands: Sequence[Demand]) -> None:
        for var, demand in zip(variables, demands, strict=True):
            table[id(var)] = _both(table.get(id(var)), demand)

    note(inner.outvars, demands)
    eqns = []
    for eqn in reversed(inner.eqns):
        new, on_operands = _visit(eqn, [table.get(id(var)) for var in eqn.outvars])
        note(eqn.invars, on_operands)
        eqns.append(new)
    eqns.reverse()
    if any(new is not old for new, old in zip(eqns, inner.eqns)):
        jaxpr = with_equations(jaxpr, eqns)
    return jaxpr, [table.get(id(var)) for var in inner.invars]


def _both(a: Demand, b: Demand) -> Demand:
    """The demand on a variable with two users. If they differ, it is needed whole."""
    if a is None:
        return b
    return a if b is None or a == b else WHOLE


def _visit(eqn: Equation, demands: list[Demand]) -> tuple[Equation, Sequence[Demand]]:
    """An equation, rewritten if it is such a product, and its operands' demands."""
    primitive, params, whole = eqn.primitive, eqn.params, [WHOLE] * len(eqn.invars)
    if not any(isinstance(demand, Need) for demand in demands):
        return eqn, whole
    if primitive in _CALLS:
        name = "jaxpr" if "jaxpr" in params else "call_jaxpr"
        jaxpr, on_operands = rewrite(params[name], demands)
        return _with(eqn, **{name: jaxpr}), on_operands
    if primitive in _CONTROL:
        return _CONTROL[primitive](eqn, demands)
    if eqn.primitive.multiple_results:
        return eqn, whole

    (need,), (aval,) = demands, array_types(eqn.outvars)
    assert isinstance(need, Need)
    avals = array_types(eqn.invars)
    if primitive is eqxi.select_if_vmap_p:
        return eqn, [WHOLE, need, need]
    if any(getattr(operand, "dtype", None) != aval.dtype for operand in avals):
        return eqn, whole
    if primitive is lax.dot_general_p:
        new = {"need": need, "aval": aval, "params": tuple(params.items())}
        return eqn.replace(primitive=product_p, params=new), whole
    if primitive is lax.mul_p and aval.ndim == 2:
        n, m = aval.shape
        for column, row in ((0, 1), (1, 0)):
            if (avals[column].shape, avals[row].shape) == ((n, 1), (1, m)):
                new = {"need": need, "aval": aval, "params": _OUTER_PRODUCT}
                invars = [eqn.invars[column], eqn.invars[row]]
                product = eqn.replace(primitive=product_p, invars=invars, params=new)
                return product, whole
    if primitive is lax.transpose_p:
        return eqn, [need.before_transpose(params["permutation"])]
    full = [operand.shape == aval.shape for operand in avals]
    if _is_scaling(primitive, avals, full) or (primitive in _SAME and all(full)):
        return eqn, [need if flag else WHOLE for flag in full]
    return eqn, whole


def _is_scaling(
    primitive: Primitive, avals: Sequence[ShapedArray], full: list[bool]
) -> bool:
    """Whether a step multiplies or divides its one `full` operand by a real scalar."""
    if primitive in (lax.mul_p, lax.div_p) and full == [True, False]:
        factor = avals[1]
    elif primitive is lax.mul_p and full == [False, True]:
        factor = avals[0]
    else:
        return False
    # A complex factor need not commute with the way to the leaves, which may be real.
    return factor.ndim == 0 and factor.dtype.kind != "c"


def _with(eqn: Equation, **changes: object) -> Equation:
    if all(eqn.params[name] == value for name, value in changes.items()):
        return eqn
    return eqn.replace(params={**eqn.params, **changes})


def _cond(eqn: Equation, demands: list[Demand]) -> tuple[Equation, list[Demand]]:
    branches, on_operands = [], [None] * (len(eqn.invars) - 1)
    for branch in eqn.params["branches"]:
        branch, on_inputs = rewrite(branch, demands)
        branches.append(branch)
        on_operands = list(map(_both, on_operands, on_inputs))
    return _with(eqn, branches=tuple(branches)), [WHOLE, *on_operands]


def _loop(
    body: Jaxpr, consts: int, carried: list[Demand], stacked: int
) -> tuple[Jaxpr, list[Demand]]:
    """Rewrite a body once the demands on its carries have stopped changing."""
    while True:
        new, on_inputs = rewrite(body, [*carried, *[WHOLE] * stacked])
        on_consts, on_carries, on_slices = split(on_inputs, consts, len(carried))
        merged = list(map(_both, carried, on_carries))
        if merged == carried:
            return new, [*on_consts, *carried, *[WHOLE] * len(on_slices)]
        carried = merged


def _while(eqn: Equation, demands: list[Demand]) -> tuple[Equation, list[Demand]]:
    params, test = eqn.params, eqn.params["cond_jaxpr"]
    if test.out_avals[0].ndim:  # Under `vmap`, the loop selects along leading axes.
        return eqn, [WHOLE] * len(eqn.invars)
    read = {id(var) for step in test.jaxpr.eqns for var in step.invars}
    on_test = [WHOLE if id(var) in read else None for var in test.jaxpr.invars]
    on_consts, on_carries = split(on_test, params["cond_nconsts"])
    carried = list(map(_both, demands, on_carries))
    body, on_operands = _loop(params["body_jaxpr"], params["body_nconsts"], carried, 0)
    return _with(eqn, body_jaxpr=body), [*on_consts, *on_operands]


def _scan(eqn: Equation, demands: list[Demand]) -> tuple[Equation, list[Demand]]:
    consts, carries = _compat.scan_counts(eqn.params)
    stacked = len(demands) - carries
    body, on_operands = _loop(eqn.params["jaxpr"], consts, demands[:carries], stacked)
    return _with(eqn, jaxpr=body), on_operands


_CONTROL = {lax.cond_p: _cond, lax.while_p: _while, lax.scan_p: _scan}
