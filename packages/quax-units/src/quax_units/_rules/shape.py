"""Primitives that move, round or accumulate the entries of one operand."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxpr_as_fun

import quax

from .._convert.conversion import converted
from .._quantity.value import bare, label_in, magnitude_in, result
from .._types import Magnitude, Result
from .._unit import errors
from .._unit.token import ONE, Unit
from .table import UnitOperation, meeting_unit, rule

_REARRANGING = (
    "all_gather", "all_gather_invariant", "all_gather_reduced", "all_to_all",
    "broadcast_in_dim", "copy", "dynamic_slice", "name", "pbroadcast", "ppermute",
    "reshape", "rev", "slice", "split", "squeeze", "stage", "tile", "transpose",
    "unstack",
)  # fmt: skip
EXTREMA = (
    "cummax", "cummin", "pmax", "pmin", "reduce_max", "reduce_min",
    "reduce_window_max", "reduce_window_min",
)  # fmt: skip
_LINEAR = (
    "abs", "conj", "cumsum", "fft", "imag", "neg", "psum", "psum_invariant", "real",
    "reduce_scatter", "reduce_window_sum",
)  # fmt: skip


@rule(*_REARRANGING, *EXTREMA, "reduce_precision")
def _keep_unit(op: UnitOperation) -> Result:
    # `ppermute` gives zeros to a device that nobody sends to.
    unit = op.linear_unit(0) if op.name == "ppermute" else op.common([0])
    return op.run({0: unit}, unit)


@rule("ceil", "floor", "round")
def _round(op: UnitOperation) -> Result:
    if op.fill(0) is None:
        check_roundable(op.unit(0), op.name)
    return op.run({})


def check_roundable(unit: Unit, operation: str) -> None:
    """Raise unless rounding a value in this unit can only mean rounding a pure number.

    `exp` takes degrees and converts them. But whoever rounds an angle in degrees wants
    whole degrees, and would silently get whole radians.
    """
    is_scaled = unit.roots and unit.shown.scale != 1  # Degrees, or bytes.
    if unit.dimension or is_scaled or not unit.multiplicative:
        raise errors.mismatch(
            unit,
            ONE,
            f"`{operation}` takes a pure number, since its result would depend on the "
            f"unit, but got {unit}. Divide by the step that you mean, as in "
            f"`{operation}(x / Quantity(1, {unit!r}))`. Outside `quax.quaxify`, "
            "`x.round()` rounds in the unit of `x`.",
        )


@rule(*_LINEAR, "scatter-mul")
def _keep_linear_unit(op: UnitOperation) -> Result:
    unit = op.linear_unit(0)
    return op.run({0: unit}, unit)


@rule("gather")
def _gather(op: UnitOperation) -> Result:
    operands, outside = [op.operands[0]], op.params["fill_value"]
    if op.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP and outside is not None:
        operands.append(outside)
    unit = meeting_unit(operands, "indexing with a `fill_value`")
    return op.run({0: unit}, unit)


@rule("convert_element_type")
def _cast(op: UnitOperation) -> Result:
    dtype = op.params["new_dtype"]
    if dtype == jnp.bool_:
        return op.run({0: op.linear_unit(0)})
    unit = op.common([0])
    if not jnp.issubdtype(dtype, jnp.inexact):
        if unit.is_number or op.fill(0) is not None:
            return op.run({})
        raise errors.needs_number(unit, f"a value that is cast to {dtype}")
    return op.run({0: unit}, unit)


@rule("argmax", "argmin", "is_finite")
def _drop_unit(op: UnitOperation) -> Result:
    return op.run({0: op.unit(0)})


@rule("sign")
def _sign(op: UnitOperation) -> Result:
    return op.run({0: op.linear_unit(0)})


@rule("sort")
def _sort(op: UnitOperation) -> Result:
    units = [op.unit(i) for i in range(len(op.operands))]
    return list(map(result, op.bind(dict(enumerate(units))), units))


@rule("top_k", "approx_top_k")
def _top_k(op: UnitOperation) -> Result:
    values, indices = op.bind({0: op.unit(0)})
    return [result(values, op.unit(0)), indices]


@rule("select_and_gather_add", "select_and_scatter_add")
def _window_derivative(op: UnitOperation) -> Result:
    unit = op.linear_unit(0)
    return op.run({0: unit, 1: op.unit(1)}, unit)


@rule("reduce")
def _reduce(op: UnitOperation) -> Result:
    """Reduce with a function that must give back the units that it is given."""
    count = len(op.operands) // 2
    units = [op.common([i, count + i]) for i in range(count)]
    combine = quax.quaxify(jaxpr_as_fun(op.params["jaxpr"]))

    def on_numbers(left: list[jax.Array], right: list[jax.Array]) -> list[Magnitude]:
        outs = combine(*map(result, [*left, *right], units * 2))
        what = "the result of `reduce`'s function"
        return [converted(bare(x), label_in(x), u, what) for x, u in zip(outs, units)]

    def reduce(*xs: jax.Array) -> list[jax.Array]:
        arrays, initial = list(xs[:count]), list(xs[count:])
        return lax.reduce(arrays, initial, on_numbers, op.params["dimensions"])

    outs = quax.apply(reduce, *map(magnitude_in, op.operands, units * 2))
    return list(map(result, outs, units))
