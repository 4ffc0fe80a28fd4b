"""Rules for whole `jax.numpy` functions, where checking each primitive is not enough.

`isclose`, for one, adds a bare 1e-8 to a length, and `mean` sums temperatures. Each
rule converts the operands, runs the function on their magnitudes, and labels the
results. The function may have been batched by `vmap`, so its axes can be anywhere.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import lax

import quax

from .._convert.conversion import converted
from .._quantity.value import bare, labelled, magnitude_in, result, unit_in
from .._types import Item, Magnitude
from .._unit import errors, limits
from .._unit.algebra import log2_in_si, si_unit
from .._unit.errors import X64
from .._unit.logarithm import is_known_logarithm
from .._unit.registry import as_unit
from .._unit.token import ONE, Unit
from .linalg import unit_of_upper
from .logarithms import log_in_si
from .products import product_result
from .shape import check_roundable
from .table import meeting_unit, number


class _Call:
    """A call of a library function, with its operands by name."""

    def __init__(
        self, name: str, operands: Sequence[Item], call: quax.FunctionCall
    ) -> None:
        self.name = name
        self.operands = list(zip(call.names, operands))
        self.program = call

    def given(self, *names: str) -> list[Item]:
        """Those of these operands that the caller passed."""
        return [x for name, x in self.operands if name in names]

    def common(self, *names: str, linear: bool = True) -> Unit:
        """The unit in which these operands meet."""
        operands = self.given(*names)
        for unit in map(unit_in, operands):
            if not unit.multiplicative and (linear or not _has_origin(unit)):
                raise errors.not_multiplicative(self.name, unit)
        return meeting_unit(operands, self.name)

    def magnitudes(self, **units: Unit) -> list[Magnitude]:
        """The named operands in these units, and the rest as numbers."""
        return [
            magnitude_in(x, units[name], f"`{name}` of `{self.name}`")
            if name in units
            else number(x, self.name)
            for name, x in self.operands
        ]

    def run(self, **units: Unit) -> list[Magnitude]:
        """The results for `magnitudes`."""
        return list(self.program(*self.magnitudes(**units)))


def _has_origin(unit: Unit) -> bool:
    """Whether a scale can be averaged though its zero is a convention: °C, log(m)."""
    return unit.kind == "offset" or is_known_logarithm(unit)


_Rule = Callable[[_Call], list[Item]]
FunctionRule = Callable[..., list[Item]]

FUNCTION_RULES: dict[Callable[..., Any], FunctionRule] = {}
"""For each function, a rule as `quax.register_function` takes it."""


def _rule(*functions: Callable[..., Any]) -> Callable[[_Rule], _Rule]:
    def add(fn: _Rule) -> _Rule:
        for function in functions:
            FUNCTION_RULES[function] = functools.partial(_run, fn, function.__name__)
        return fn

    return add


def _run(fn: _Rule, name: str, *operands: Item, call: quax.FunctionCall) -> list[Item]:
    return fn(_Call(name, operands, call))


def _keeps_unit(function: Callable[..., Any], *names: str) -> None:
    """The named operands share a unit, which every result has too."""

    @_rule(function)
    def _(call: _Call) -> list[Item]:
        unit = call.common(*names)
        return [result(x, unit) for x in call.run(**dict.fromkeys(names, unit))]


_keeps_unit(jnp.geomspace, "start", "stop")
_keeps_unit(jnp.hypot, "x1", "x2")
_keeps_unit(jnp.ldexp, "x1")


@_rule(jnp.spacing)
def _spacing(call: _Call) -> list[Item]:
    check_roundable(call.common("x", linear=False), call.name)
    return call.run()


@_rule(jnp.frexp)
def _frexp(call: _Call) -> list[Item]:
    """The mantissa is in SI, so that the exponent is the same in any units.

    JAX's `cg` scales its vectors by that exponent, and their squares must still fit.
    """
    unit, dtype = call.common("x"), call.program.in_avals[0].dtype
    if abs(log2_in_si(unit)) > limits.comfortable(dtype):
        raise errors.mismatch(
            unit,
            si_unit(unit),
            f"`frexp` gives the exponent in SI, and {unit} is too far from that for "
            f"{dtype}. Divide by a Quantity of that dimension first, or set "
            f"{X64}.",
        )
    mantissa, exponent = call.run(x=si_unit(unit))
    return [result(mantissa, si_unit(unit)), exponent]


@_rule(jnp.i0, jnp.sinc)
def _takes_numbers(call: _Call) -> list[Item]:
    # These reduce their argument by rounding, which must not happen in degrees.
    return call.run()


@_rule(jnp.heaviside, jnp.signbit)
def _takes_sign(call: _Call) -> list[Item]:
    name = call.operands[0][0]
    return call.run(**{name: call.common(name)})


@_rule(jnp.searchsorted)
def _searchsorted(call: _Call) -> list[Item]:
    # Its test for a negative zero would be refused in °C.
    if all(unit_in(x).kind != "offset" for x in call.given("a", "v")):
        return NotImplemented
    unit = call.common("a", "v", linear=False)
    return call.run(a=unit, v=unit)


@_rule(jnp.nan_to_num)
def _nan_to_num(call: _Call) -> list[Item]:
    names = ("x", "nan", "posinf", "neginf")
    # The default replacement for NaN is a zero, which means nothing in °C.
    unit = call.common(*names, linear=not call.given("nan"))
    if unit.is_number:
        return call.run()
    x, *replacements = call.magnitudes(**dict.fromkeys(names, unit))
    for name, infinity in (("posinf", jnp.inf), ("neginf", -jnp.inf)):
        if not call.given(name):
            x = quax.apply(functools.partial(_refuse_infinity, name, infinity), x)
    return [result(out, unit) for out in call.program(x, *replacements)]


def _refuse_infinity(name: str, infinity: float, x: jax.Array) -> jax.Array:
    """Raise when the program runs, so that replacing only NaNs needs no arguments."""
    return eqx.error_if(
        x,
        jnp.any((x.real == infinity) | (x.imag == infinity)),
        f"`nan_to_num` would replace {infinity} by the largest float, which is a "
        f"different value in each unit. Give it a Quantity for `{name}`.",
    )


@_rule(jnp.interp)
def _interp(call: _Call) -> list[Item]:
    x = call.common("x", "xp", "period", linear=bool(call.given("period")))
    y = call.common("fp", "left", "right", linear=False)
    (out,) = call.run(x=x, xp=x, period=x, fp=y, left=y, right=y)
    return [result(out, y)]


@_rule(jnp.allclose, jnp.isclose)
def _isclose(call: _Call) -> list[Item]:
    unit = call.common("a", "b", linear=False)
    if is_known_logarithm(unit):
        return call.run(a=unit, b=unit)
    if unit.kind == "offset":
        # `rtol` is a share of the absolute temperature, whatever the scale.
        unit = as_unit("kelvin")
    elif not unit.dimension:
        call.common("a", "b", "atol")  # Refuses a bare tolerance beside degrees.
        unit = ONE
    operands = call.magnitudes(a=unit, b=unit, atol=unit)
    if unit is not ONE and not call.given("atol"):
        sides = [i for i, (name, _) in enumerate(call.operands) if name in ("a", "b")]
        for i, x in zip(sides, _enlarged([operands[i] for i in sides])):
            operands[i] = x
    return call.program(*operands)


def _enlarged(magnitudes: list[Magnitude]) -> list[jax.Array]:
    """Scale by a power of two until the default `atol`, a bare 1e-8, is as nothing."""
    arrays = [jnp.asarray(quax.materialise(x)) for x in magnitudes]
    floats = [lax.stop_gradient(x) for x in arrays if eqx.is_inexact_array(x)]
    sizes = [jnp.max(jnp.abs(x), where=jnp.isfinite(x), initial=0) for x in floats]
    _, exponent = jnp.frexp(jnp.max(jnp.stack([s.astype(float) for s in sizes])))
    shift = min(jnp.finfo(x.dtype).maxexp for x in floats) - 4 - exponent
    shift = jnp.maximum(shift, 0)

    def enlarge(x: jax.Array) -> jax.Array:
        if jnp.iscomplexobj(x):
            return lax.complex(enlarge(x.real), enlarge(x.imag))
        return jnp.ldexp(x, shift) if eqx.is_inexact_array(x) else x

    return list(map(enlarge, arrays))


def _angle_conversion(function: Callable[..., Any], target: str) -> None:
    @_rule(function)
    def _(call: _Call) -> list[Item]:
        ((_, x),) = call.operands
        unit, wanted = unit_in(x), as_unit(target)
        if unit.is_number and unit.shown is ONE:
            return call.run()
        if unit.roots != wanted.roots:
            raise errors.mismatch(
                unit,
                wanted,
                f"`{call.name}` takes an angle or a plain number, but got {unit}. To "
                "change a unit, use `quax_units.convert(x, unit)`.",
            )
        return [labelled(converted(bare(x), unit, wanted), wanted)]


_angle_conversion(jnp.deg2rad, "radian")
_angle_conversion(jnp.rad2deg, "degree")


@_rule(jnp.unwrap)
def _unwrap(call: _Call) -> list[Item]:
    unit = call.common("p")
    if unit.dimension:
        return NotImplemented
    call.common("p", "period", "discont")  # Refuses a bare period beside degrees.
    return [result(converted(x, ONE, unit), unit) for x in call.run()]


def _statistic(
    functions: Sequence[Callable[..., Any]], label: Callable[[Unit], Unit]
) -> None:
    """Statistics that mean the same in any unit, though a step of theirs is refused.

    They sum temperatures, and divide angles by weights that may add up to 360.
    """

    @_rule(*functions)
    def _(call: _Call) -> list[Item]:
        unit = unit_in(call.operands[0][1])
        names = (call.operands[0][0], "mean", "a_mean")
        if unit.has_angle and not unit.marks:
            unit = call.common(*names)
        elif not _has_origin(unit):
            return NotImplemented
        first, *rest = call.program(
            *(
                magnitude_in(x, unit) if name in names else x
                for name, x in call.operands
            )
        )
        return [result(first, label(unit)), *rest]


_AVERAGES = (
    jnp.average, jnp.mean, jnp.median, jnp.nanmean, jnp.nanmedian, jnp.nanpercentile,
    jnp.nanquantile, jnp.percentile, jnp.quantile,
)  # fmt: skip
STATISTICS = (*_AVERAGES, jnp.nanstd, jnp.nanvar, jnp.std, jnp.var)
_statistic(_AVERAGES, lambda unit: unit)
_statistic([jnp.nanstd, jnp.std], lambda unit: unit.difference)
_statistic([jnp.nanvar, jnp.var], lambda unit: unit.difference**2)


@_rule(jnp.linspace)
def _linspace(call: _Call) -> list[Item]:
    # It scales its ends, which °C refuses, and may divide angles by 360 intervals.
    ends = map(unit_in, call.given("start", "stop"))
    if not any(_has_origin(unit) or unit.has_angle for unit in ends):
        return NotImplemented
    unit = call.common("start", "stop", linear=False)
    outs = call.run(start=unit, stop=unit)
    return list(map(result, outs, [unit, unit.difference]))


def determinant(outs: Sequence[Magnitude], unit: Unit) -> list[Item]:
    """Label the result of `det`, or the two of `slogdet`."""
    if len(outs) == 1:
        return [result(outs[0], unit)]
    return [outs[0], log_in_si(outs[1], unit)]


@_rule(jnp.linalg.det, jnp.linalg.slogdet)
def _det(call: _Call) -> list[Item]:
    unit = call.common("a")
    matrices, determinants = call.program.in_avals[0], call.program.out_avals[0]
    # Under `vmap`, the matrices need not lie along the last two axes.
    sizes = list(matrices.shape)
    for size in determinants.shape:
        sizes.remove(size)
    return determinant(call.run(a=unit), unit ** sizes[0])


def _solve(call: _Call) -> list[Item]:
    a, b = call.common("a"), call.common("b")
    return [product_result(x, b, a**-1) for x in call.run(a=a, b=b)]


def _cho_solve(call: _Call) -> list[Item]:
    c, b = call.common("c"), call.common("b")
    return [product_result(x, b, c**-2) for x in call.run(c=c, b=b)]


def _lu_solve(call: _Call) -> list[Item]:
    (_, factors), (_, pivots), _ = call.operands
    label, b = unit_in(factors), call.common("b")
    if (a := ONE if label is ONE else unit_of_upper(label)) is None:
        return NotImplemented
    right = magnitude_in(call.given("b")[0], b, "`b` of `lu_solve`")
    (x,) = call.program(bare(factors), number(pivots, call.name), right)
    return [product_result(x, b, a**-1)]


@_rule(jnp.linalg.lstsq)
def _lstsq(call: _Call) -> list[Item]:
    a, b = call.common("a"), call.common("b")
    x, residuals, rank, singular = call.run(a=a, b=b)
    return [
        product_result(x, b, a**-1),
        result(residuals, b**2),
        rank,
        result(singular, a),
    ]


SOLVES = {
    function: functools.partial(_run, rule, function.__name__)
    for function, rule in [
        (jnp.linalg.solve, _solve),
        (jnp.linalg.lstsq, _lstsq),
        (jax.scipy.linalg.cho_solve, _cho_solve),
        (jax.scipy.linalg.lu_solve, _lu_solve),
    ]
}
"""Rules for when the matrix is another Value, which needs to see the whole function."""


@_rule(jax.scipy.linalg.lu)
def _lu(call: _Call) -> list[Item]:
    unit = call.common("a")
    *dimensionless, upper = call.run(a=unit)
    return [*dimensionless, result(upper, unit)]
