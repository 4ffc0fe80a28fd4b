"""The table of rules for mixed arrays, and the view of an operation that they get."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

import quax

from ..._convert.conversion import (
    check_linear,
    common_unit,
    converted,
    is_zero_fill,
    zero_unitless_entries,
)
from ..._quantity.value import bare, label_in, labelled
from ..._types import Fill, Item, Magnitude, Params
from ..._unit import errors
from ..._unit.mixed import (
    NO_UNIT,
    Entry,
    Mixed,
    Units,
    distinct_rows,
    label_from,
    position,
    ranked,
    units_of,
    with_zeros,
)
from ..._unit.token import ONE
from ..table import RULES, Rule, decorator_for


@dataclasses.dataclass(frozen=True, slots=True)
class Operand:
    """An operand, with no unit at each entry that is known to be zero.

    Attributes:
        given: The operand as the rule got it.
        fill: Its `quax.known_fill`.
    """

    given: Item
    magnitude: Magnitude
    label: Units
    fill: Fill

    @property
    def shape(self) -> tuple[int, ...]:
        """The operand's shape."""
        return quax.typeof(self.magnitude).shape

    @property
    def codes(self) -> np.ndarray:
        """The label's codes, with an axis for each of the operand's."""
        return ranked(self.label, len(self.shape)).codes

    @property
    def table(self) -> Sequence[Entry]:
        """The label's table."""
        return ranked(self.label, 0).table

    def to(self, label: Units, what: str = "") -> "Operand":
        """This operand in other units. A fill is the same in any."""
        if self.fill is None:
            magnitude = converted(self.magnitude, self.label, label, what)
        else:
            magnitude = self.magnitude
            if 0.0 in self.fill and label != self.label:
                check_linear(label, "a literal zero")
        return Operand(self.given, magnitude, label, self.fill)

    def merged(self, axes: Iterable[int], operation: str) -> "Operand":
        """This operand with one unit along these axes."""
        codes = self.codes
        axes = tuple(axis for axis in axes if codes.shape[axis] > 1)
        if not axes:
            return self
        return self.to(merged(self.table, codes, axes, operation))

    def whole(self) -> Item:
        """A Quantity, or a plain array, under this operand's label."""
        if self.label is label_in(self.given):
            return self.given
        if self.label is ONE:
            return self.magnitude
        return labelled(self.magnitude, self.label)


def as_operand(x: Item, *, thorough: bool = False, data: bool = False) -> Operand:
    """An operand of a mixed rule.

    Known zeros get the unit `None`, which fits any other. But those of a mixed array,
    or of `0 * x`, already have units that the user meant, so they keep them unless
    `thorough`, which is for a second try after an error. `data` is passed to
    `quax.known_zeros`.
    """
    magnitude, label = zero_unitless_entries(bare(x), label_in(x))
    fill = quax.known_fill(x)
    if fill is not None and is_zero_fill(fill) and label is ONE:
        label = NO_UNIT
    elif jnp.issubdtype(quax.typeof(x).dtype, jnp.inexact) and (
        thorough or (fill is None and type(label) is not Mixed)
    ):
        label = with_zeros(label, quax.known_zeros(x, data=data))
    return Operand(x, magnitude, label, fill)


def merged(
    table: Sequence[Entry], codes: np.ndarray, axes: tuple[int, ...], operation: str
) -> Units:
    """The label in which the entries along some axes meet."""
    present = np.stack(
        [(codes == code).any(axes, keepdims=True) for code in range(len(table))], -1
    )
    groups, out = distinct_rows(present)
    units = []
    for number, group in enumerate(groups):
        codes_here = np.flatnonzero(group).tolist()
        members = [(code, unit) for code in codes_here if (unit := table[code])]
        for code, unit in members[1:]:
            if unit.dimension != members[0][1].dimension:
                line = np.zeros(out.shape, bool)
                line.flat[(out == number).argmax()] = True
                raise errors.entries_differ(
                    operation,
                    (position(line & (codes == members[0][0])), members[0][1]),
                    (position(line & (codes == code)), unit),
                )
        pairs = [(unit, None) for _, unit in members]
        units.append(common_unit(pairs, operation) if pairs else None)
    return label_from(units, out)


@dataclasses.dataclass(frozen=True, slots=True)
class MixedOperation:
    """A primitive applied to operands whose entries may have different units."""

    primitive: Primitive
    operands: Sequence[Operand]
    params: Params

    @property
    def name(self) -> str:
        """The primitive's name, for errors."""
        return self.primitive.name

    def bind(self, *operands: Operand) -> Any:
        """Apply the primitive to magnitudes: first these, then the rest as given."""
        magnitudes = [x.magnitude for x in (*operands, *self.operands[len(operands) :])]
        return quax.apply(
            lambda *xs: self.primitive.bind(*xs, **self.params), *magnitudes
        )


MIXED_RULES: dict[Primitive, Rule[MixedOperation]] = {}
"""If a rule returns NotImplemented, each operand is converted to a single unit and the
ordinary rule runs."""
mixed_rule = decorator_for(MIXED_RULES)


MixedFunction = Callable[[Sequence[Item], quax.FunctionCall], list[Item]]

MIXED_FUNCTIONS: dict[Callable[..., Any], MixedFunction] = {}
ZERO_AWARE: set[Callable[..., Any]] = set()
"""The functions whose mixed rule also takes an array of one unit that has zeros."""


def mixed_function(
    *functions: Callable[..., Any], zero_aware: bool = False
) -> Callable[[MixedFunction], MixedFunction]:
    """Make a function the mixed rule for some library functions."""

    def add(fn: MixedFunction) -> MixedFunction:
        MIXED_FUNCTIONS.update(dict.fromkeys(functions, fn))
        ZERO_AWARE.update(functions if zero_aware else ())
        return fn

    return add


def with_one_unit(x: Operand, operation: str) -> Item:
    """An operand as an ordinary Quantity or an array, if it has one dimension."""
    if type(label_in(x.given)) is not Mixed and (x.fill or x.label != NO_UNIT):
        return x.given
    primitive = quax.primitive(operation)
    takes_numbers = primitive is not None and primitive not in RULES
    units = units_of(x.label)
    if takes_numbers and units and not any(unit.dimension for unit in units):
        # `sin` converts each entry by itself, so degrees meet no bare number here.
        return x.to(ONE).magnitude
    x = x.merged(range(len(x.shape)), operation)
    return x.magnitude if type(x.label) is Mixed else x.whole()
