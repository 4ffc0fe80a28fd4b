"""The table of primitive rules, and the view of an operation that a rule gets."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any, TypeVar

import numpy as np
from jax.extend.core import Primitive

import quax

from .._convert.conversion import (
    check_linear,
    common_unit,
    converted,
    gives_plain_array,
    rescaled,
)
from .._quantity.value import Quantity, bare, label_in, magnitude_in, result, unit_in
from .._types import Fill, Item, Magnitude, Params, Result
from .._unit import angles, errors
from .._unit.mixed import Units
from .._unit.token import ONE, Unit


@dataclasses.dataclass(frozen=True, slots=True)
class UnitOperation:
    """A primitive applied to operands of which at least one is a Quantity.

    Any other operand, a sparse matrix for one, is a dimensionless magnitude.
    """

    primitive: Primitive
    operands: Sequence[Item]
    params: Params

    @property
    def name(self) -> str:
        """The primitive's name, for errors."""
        return self.primitive.name

    @property
    def dtype(self) -> np.dtype:
        """The first operand's dtype."""
        return quax.typeof(self.operands[0]).dtype

    def unit(self, index: int) -> Unit:
        """An operand's unit."""
        return unit_in(self.operands[index])

    def label(self, index: int) -> Units:
        """An operand's label, for a rule that takes mixed arrays too."""
        return label_in(self.operands[index])

    def fill(self, index: int) -> Fill:
        """An operand's `quax.known_fill`."""
        return quax.known_fill(self.operands[index])

    def linear_unit(self, index: int) -> Unit:
        """An operand's unit, which must be one that can be summed and multiplied."""
        unit = self.unit(index)
        check_linear(unit, self.name)
        return ONE if gives_plain_array(unit) else unit

    def common(self, indices: Iterable[int], *, linear: bool = False) -> Unit:
        """The unit in which some of the operands meet."""
        indices = list(indices)
        if linear:
            for index in indices:
                self.linear_unit(index)
        return common_unit([(self.unit(i), self.fill(i)) for i in indices], self.name)

    def bind(self, units: dict[int, Unit]) -> Any:
        """Apply the primitive to operands in these units, and the rest as numbers."""
        magnitudes = [
            magnitude_in(x, units[i]) if i in units else number(x, self.name)
            for i, x in enumerate(self.operands)
        ]
        return quax.apply(
            lambda *xs: self.primitive.bind(*xs, **self.params), *magnitudes
        )

    def run(
        self, units: dict[int, Unit], unit: Unit = ONE, factor: Fraction = Fraction(1)
    ) -> Any:
        """`bind`, then multiply by a factor and give every result one unit.

        An elementwise rule must end with this, so that it can serve mixed arrays too.
        """
        out = self.bind(units)
        if self.primitive.multiple_results:
            return [result(rescaled(x, factor), unit) for x in out]
        return result(rescaled(out, factor), unit)


def meeting_unit(operands: Iterable[Item], operation: str) -> Unit:
    """The unit to which these operands all convert."""
    return common_unit([(unit_in(x), quax.known_fill(x)) for x in operands], operation)


def number(x: Item, operation: str) -> Magnitude:
    """A dimensionless operand as a number; an angle is given in radians."""
    unit = unit_in(x)
    if unit is ONE or quax.known_fill(x) is not None:
        return bare(x)
    if not unit.multiplicative and (not unit.dimension or unit.kind == "packed"):
        raise errors.not_multiplicative(operation, unit)
    return converted(bare(x), unit, ONE, f"this operand of `{operation}`")


Op = TypeVar("Op")
Rule = Callable[[Op], Any]


def decorator_for(
    table: dict[Primitive, Rule[Op]],
) -> Callable[..., Callable[[Rule[Op]], Rule[Op]]]:
    """Make the decorator `@rule("add", "sub")` that enters a function in a table.

    Primitives are given by name, and one that this version of JAX lacks is skipped.
    """

    def rule(*names: str) -> Callable[[Rule[Op]], Rule[Op]]:
        def add(fn: Rule[Op]) -> Rule[Op]:
            table.update(dict.fromkeys(filter(None, map(quax.primitive, names)), fn))
            return fn

        return add

    return rule


RULES: dict[Primitive, Rule[UnitOperation]] = {}
rule = decorator_for(RULES)


def takes_numbers(op: UnitOperation) -> Result:
    """The rule for `exp`, `sin`, and anything that we have never heard of."""
    return op.bind({})


@rule("io_callback", "pure_callback")
def _callback(op: UnitOperation) -> Result:
    """Unlike `sin`, the user's function may expect degrees, so it gets no radians."""
    for x in op.operands:
        if isinstance(x, Quantity) and angles.is_non_radian(unit_in(x)):
            x.materialise()  # This raises, and says how to take the numbers.
    return takes_numbers(op)
