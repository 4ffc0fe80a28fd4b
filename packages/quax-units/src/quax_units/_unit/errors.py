"""pint's exceptions, with the operation and the remedy added."""

from typing import Any

import pint

from .mixed import Mixed, Units
from .registry import to_pint_unit
from .token import ONE, Unit

X64 = "`jax.config.update('jax_enable_x64', True)`"
BARE_NUMBER = (
    " A bare number other than a literal 0, inf or nan is dimensionless: give it a "
    "unit with `Quantity(number, unit)`, or remove the other's with "
    "`quax_units.magnitude(x, unit)`."
)
_LOGARITHM = (
    " The logarithm of a quantity can be added to another or to a number, and scaled. "
    "Subtract the logarithm of a reference of the same dimension, or take its numbers "
    "with `quax_units.in_si(x)`."
)


def mismatch(given: Unit, wanted: Unit, reason: str) -> pint.DimensionalityError:
    """The error for a value in `given` where one like `wanted` is needed."""
    (a, a_dimension), (b, b_dimension) = _shown(given), _shown(wanted)
    if "logarithm" in (given.kind, wanted.kind):
        reason += _LOGARITHM
    return pint.DimensionalityError(a, b, a_dimension, b_dimension, f": {reason}")


def incompatible(a: Unit, b: Unit, operation: str) -> pint.DimensionalityError:
    """The error for two operands that must have one dimension and do not."""
    reason = f"{named(operation)} needs values of one dimension, but got {a} and {b}."
    is_bare = ONE in (a, b) and "logarithm" not in (a.kind, b.kind)
    return mismatch(a, b, reason + (BARE_NUMBER if is_bare else ""))


def entries_differ(
    operation: str, first: tuple[str, Unit], second: tuple[str, Unit]
) -> pint.DimensionalityError:
    """The error for two entries, given by position and unit, that cannot meet."""
    return mismatch(
        first[1],
        second[1],
        f"{named(operation)} needs entries of one dimension, but entry {first[0]} is "
        f"in {first[1]} and entry {second[0]} in {second[1]}. Take entries of one "
        "dimension with a constant index, or divide each by a typical size first.",
    )


def only_unit(label: Units, what: str) -> Unit:
    """A label as one of pint's units, for `what` that cannot take any other kind."""
    if isinstance(label, Mixed):
        first, second, *_ = *label.units, ONE, ONE
        raise mismatch(
            first,
            second,
            f"`{what}` needs one unit, but the entries are in {label}. Index the array "
            "first, or take its numbers with `.m_as`.",
        )
    if label.kind == "logarithm":
        raise not_multiplicative(what, label)
    return label


def needs_number(unit: Unit, what: str) -> pint.DimensionalityError:
    """The error for a dimensional value where only a number makes sense."""
    reason = f"{what} must be dimensionless, but is in {unit}."
    if unit.kind != "logarithm":
        reason += " Divide it by a Quantity of that dimension, or take "
        reason += "`quax_units.magnitude(x, unit)`."
    return mismatch(unit, ONE, reason)


def not_multiplicative(operation: str, *units: Unit) -> Exception:
    """The error for arithmetic that has no meaning on a scale like °C or dBm."""
    kinds = {unit.kind for unit in units}
    if logs := [unit for unit in units if unit.kind == "logarithm"]:
        listed = " and ".join(map(str, units))
        return mismatch(logs[0], ONE, f"{named(operation)} cannot take {listed}.")
    packed = [unit for unit in units if unit.kind == "packed"]
    if packed and not str(packed[0]).startswith("LU("):
        return mismatch(packed[0], ONE, f"the {packed[0]} have no meaning.")
    if packed:
        return TypeError(
            f"{named(operation)} cannot use packed LU factors, whose triangles have "
            "different units. Pass them to `lu_solve`, or use `jax.scipy.linalg.lu`. "
            "To differentiate `det`, use `quax_units.grad`."
        )
    shown = [_shown(unit)[0] for unit in dict.fromkeys(units)][:2]
    if "log" in kinds:
        error: Exception = pint.LogarithmicUnitCalculusError(*shown)
        remedy = "Convert to a linear unit first, as in `quax_units.convert(x, 'mW')`."
    else:
        error = pint.OffsetUnitCalculusError(*shown)
        remedy = (
            "Convert a temperature first with `quax_units.convert(x, 'K')`, and give "
            "a difference in 'delta_degC' or 'delta_degF'."
        )
    listed = " and ".join(map(str, units))
    error.add_note(f"{named(operation)} has no one meaning for {listed}. {remedy}")
    return error


def named(operation: str) -> str:
    """An operation as an error names it: a function as code, and a phrase as it is."""
    return operation if " " in operation else f"`{operation}`"


def _shown(unit: Unit) -> tuple[Any, str]:
    try:
        shown = to_pint_unit(unit)
    except (TypeError, ValueError):
        return str(unit), ""
    return shown, str(shown.dimensionality)
