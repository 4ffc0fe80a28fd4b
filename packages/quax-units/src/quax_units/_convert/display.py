"""A magnitude and its label as text."""

import functools
import hashlib
from typing import Any

import numpy as np

from .._types import Magnitude
from .._unit.mixed import Entry, Mixed, Units, entries_of
from .._unit.registry import registry_of, to_pint_unit
from .._unit.token import ONE, Unit
from .lists import format_entries
from .magnitudes import is_concrete
from .restacking import check_fit, fits


def represented(magnitude: Magnitude, label: Units) -> str:
    """The `repr` of a Quantity."""
    if not is_concrete(magnitude):
        return f"Quantity({magnitude!r}, {label!r})"
    array = np.asarray(magnitude)
    if type(label) is Mixed and fits(label, array.shape):
        array = np.where(entries_of(label).array(bool), array, 0)
    text = np.array2string(array, separator=", ", prefix="Quantity(")
    return f"Quantity({text}, {label!r})"


def formatted(magnitude: Magnitude, label: Units, spec: str) -> str:
    """A Quantity in one of pint's formats."""
    if not is_concrete(magnitude) or label.kind == "packed":
        return represented(magnitude, label)
    array = np.asarray(magnitude)
    if isinstance(label, Unit):
        return _by_pint(spec, array[()], label)
    check_fit(label, array.shape)
    return format_entries(label, array, functools.partial(_by_pint, spec))


def _by_pint(spec: str, numbers: Any, unit: Unit | None) -> str:
    if unit is None:
        return "0"
    if isinstance(numbers, np.floating):
        # Or a float32 would be shown with the digits of a float64.
        numbers = float(str(numbers))
    if unit.kind == "logarithm":
        text = _by_pint(spec, numbers, ONE).removesuffix("dimensionless")
        return f"{text.strip()} {unit}"
    return format(registry_of(unit).Quantity(numbers, to_pint_unit(unit)), spec)


def checkpoint_key(label: Units) -> str:
    """Text for a label that stays the same, since checkpoints store it."""
    if type(label) is not Mixed:
        return f"unit={_definition(label)}"
    return f"units={_digest(label)}"


@functools.lru_cache(8)  # `jit` asks for the key of each argument whenever it traces.
def _digest(label: Mixed) -> str:
    """A hash of the shape and each entry's unit, read a part at a time."""
    table = np.array([repr(_definition(unit)) for unit in label.table], object)
    codes, step = label.codes.ravel(), 2**14
    digest = hashlib.sha256(f"({label.codes.shape}, [".encode())
    for start in range(0, codes.size, step):
        text = ", ".join(table[codes[start : start + step]])
        digest.update((", " + text if start else text).encode())
    digest.update(b"])")
    return digest.hexdigest()[:16]


def _definition(unit: Entry) -> str:
    """Each factor's name and size: two registries may give one name two meanings."""
    if unit is None:
        return "None"
    factors = (f"{atom.name}({atom.scale:.6g})^{power}" for atom, power in unit.factors)
    return "*".join(sorted(factors)).replace("/", ":") or "1"
