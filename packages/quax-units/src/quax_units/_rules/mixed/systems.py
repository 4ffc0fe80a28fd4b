"""Coherent systems of units, in which a plain program needs no conversions.

In SI, a newton is exactly a kilogram metre per second squared, so any consistent
formula can run on the bare numbers. The same holds for any choice of base units. We
choose them from among the units typed, which keeps the numbers near their typed sizes.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction

import jax.numpy as jnp
import numpy as np

import quax

from ..._convert.conversion import converted
from ..._quantity.value import result
from ..._types import Item, Magnitude
from ..._unit.algebra import bits_between, dependence, log2, log2_in_si
from ..._unit.errors import X64
from ..._unit.limits import COHERENT, SOLVABLE
from ..._unit.mixed import Units, mapped, units_of
from ..._unit.token import ONE, Exponents, Unit
from .table import Operand


class System:
    """A system that covers some labels. `base` may begin with units already chosen."""

    def __init__(self, labels: Iterable[Units], base: Sequence[Unit] = ()) -> None:
        units = {unit for label in labels for unit in units_of(label)}
        self.base = _chosen(tuple(base), tuple(sorted(units, key=_simplest_first)))

    def exponents(self, unit: Unit) -> tuple[Fraction, ...]:
        """The powers of the base units whose product has a unit's dimension."""
        found = _exponents(self.base, unit.dimension)
        assert found is not None, f"{unit} is outside the system {self.base}."
        return found

    def unit(self, exponents: Iterable[Fraction]) -> Unit:
        """The product of these powers of the base units."""
        return math.prod((u**p for u, p in zip(self.base, exponents)), start=ONE)

    def label(self, label: Units) -> Units:
        """The system's units for the dimensions of a label."""
        return mapped(lambda unit: unit and self.unit(self.exponents(unit)), label)

    def too_far(self, x: Operand, bits: int) -> tuple[Unit, Unit] | None:
        """A unit of `x` that is over 2^`bits` from this system's, paired with that one.

        It is `None` if there is no such unit, or if `x` is float64 and can take it.
        """
        dtype = quax.typeof(x.magnitude).dtype
        is_inexact = jnp.issubdtype(dtype, jnp.inexact)
        if x.fill or not is_inexact or jnp.finfo(dtype).bits >= 64:
            return None
        for unit in units_of(x.label):
            ours = self.unit(self.exponents(unit))
            if abs(bits_between(unit, ours)) > bits:
                return unit, ours
        return None

    def enter(self, x: Operand) -> Operand:
        """An operand in this system."""
        if far := self.too_far(x, SOLVABLE):
            raise ValueError(
                f"This matrix has entries in {far[0]}, which is so far from "
                f"{far[1]} that {quax.typeof(x.magnitude).dtype} cannot hold both. "
                "Convert the entries of each dimension to units of like size, or set "
                f"{X64}."
            )
        return x.to(self.label(x.label))

    def leave(self, magnitude: Magnitude, label: Units) -> Item:
        """A result that was computed in this system, in the units of a label."""
        return result(converted(magnitude, self.label(label), label), label)

    @property
    def log_sizes(self) -> np.ndarray:
        """The binary logarithm of each base unit's size in SI."""
        return np.array([log2_in_si(unit) for unit in self.base])


def _simplest_first(unit: Unit) -> tuple[object, ...]:
    return sum(abs(p) for _, p in unit.dimension), unit.preference, unit.shift


@functools.lru_cache(256)
def _chosen(base: tuple[Unit, ...], units: tuple[Unit, ...]) -> tuple[Unit, ...]:
    """The first units that are independent; or others, if those need large factors."""

    def extended(start: int) -> tuple[Unit, ...]:
        found = base
        for unit in units[start:] + units[:start]:
            if _exponents(found, unit.dimension) is None:
                found += (unit,)
        return found

    def worst_factor(found: tuple[Unit, ...]) -> float:
        sizes = [log2(unit.scale) for unit in found]

        def ours(unit: Unit) -> float:
            powers = _exponents(found, unit.dimension) or ()
            return sum(power * size for power, size in zip(powers, sizes))

        return max((abs(log2(unit.scale) - ours(unit)) for unit in units), default=0)

    if worst_factor(first := extended(0)) <= COHERENT:
        return first
    return min(map(extended, range(min(len(units), 16))), key=worst_factor)


@functools.lru_cache(4096)
def _exponents(
    base: tuple[Unit, ...], dimension: Exponents
) -> tuple[Fraction, ...] | None:
    """Solve for the powers of independent units that give a dimension, if any do."""
    weights = dependence([*(unit.dimension for unit in base), dimension])
    return None if weights is None else tuple(-weight for weight in weights[:-1])
