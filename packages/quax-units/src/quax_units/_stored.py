"""The pickle format. Importing this module makes `pickle` use it.

Stored pickles name this module and its `_v1` functions, so those never move or
change. A unit is stored with its definition, and opens where it is not defined.
"""

import copyreg
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ._quantity.value import Quantity, label_in, labelled
from ._types import Magnitude
from ._unit.mixed import Mixed, Units, label_from
from ._unit.registry import application_registry, known_as
from ._unit.token import Atom, Unit, unit_from

Description = tuple[tuple[Any, ...], ...]
"""For each factor of a unit, its exponent and the fields of its atom."""


def describe(unit: Unit) -> Description:
    """A unit as nested tuples of strings and floats."""
    return tuple(
        (
            str(exponent),
            atom.name,
            atom.symbol,
            atom.scale,
            tuple((root, str(power)) for root, power in atom.roots),
            atom.kind,
            atom.constants,
        )
        for atom, exponent in unit.factors
    )


def unit_v1(description: Description) -> Unit:
    """The inverse of `describe`."""
    factors = []
    for exponent, name, symbol, scale, roots, kind, constants in description:
        roots = tuple((root, Fraction(power)) for root, power in roots)
        atom = Atom(name, symbol, scale, roots, kind, constants)
        if kind not in ("logarithm", "packed"):
            atom = known_as(atom, application_registry()) or atom
        factors.append((atom, Fraction(exponent)))
    return unit_from(factors)


def mixed_v1(
    table: tuple[Description | None, ...], codes: np.ndarray, exposed: bool
) -> Any:
    """The label with these descriptions of units, or `None`s, and these codes."""
    return label_from([x if x is None else unit_v1(x) for x in table], codes, exposed)


def mixed_arguments(
    label: Mixed,
) -> tuple[tuple[Description | None, ...], np.ndarray, bool]:
    """What `mixed_v1` takes."""
    table = tuple(unit and describe(unit) for unit in label.table)
    return table, label.codes.copy(), label.exposed


def quantity_arguments(
    magnitude: Magnitude, unit: Units
) -> tuple[Magnitude, str, Description | Mixed]:
    """What `quantity_v1` takes. An array is stored as NumPy's, to outlive JAX's."""
    label = unit if isinstance(unit, Mixed) else describe(unit)
    if not isinstance(magnitude, jax.Array):
        return magnitude, "object", label
    form = "weak" if magnitude.weak_type and not magnitude.ndim else "array"
    return np.asarray(magnitude), form, label


def quantity_v1(magnitude: Any, form: str, label: Description | Mixed) -> Quantity:
    """The Quantity that `quantity_arguments` described."""
    if form != "object":
        magnitude = jnp.asarray(magnitude.item() if form == "weak" else magnitude)
    return labelled(magnitude, unit_v1(label) if isinstance(label, tuple) else label)


copyreg.pickle(Unit, lambda unit: (unit_v1, (describe(unit),)))
copyreg.pickle(Mixed, lambda label: (mixed_v1, mixed_arguments(label)))
copyreg.pickle(
    Quantity, lambda q: (quantity_v1, quantity_arguments(q.magnitude, label_in(q)))
)
