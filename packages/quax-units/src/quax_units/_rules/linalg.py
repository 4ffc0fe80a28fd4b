"""Factorisations and solves."""

import numpy as np

import quax

from .._quantity.value import bare, labelled, result, unit_in
from .._types import Item, Result
from .._unit import errors
from .._unit.mixed import Units, label_from
from .._unit.token import ONE, Unit, packed_unit
from .products import product_result
from .table import UnitOperation, rule


def _factorisation(name: str, position: int) -> None:
    """A factorisation in which one result has the unit, and the rest are numbers."""

    @rule(name)
    def _(op: UnitOperation) -> Result:
        unit = op.linear_unit(0)
        outs = list(op.bind({0: unit}))
        outs[position] = result(outs[position], unit)
        return outs


_factorisation("eig", 0)
_factorisation("eigh", 1)
_factorisation("qr", 1)
_factorisation("schur", 0)
_factorisation("svd", 0)


def _packed(unit: Unit) -> Unit:
    """The label of `lu`'s one array, which holds a plain L and a U in `unit`."""
    return packed_unit(f"LU({unit})", unit)


def unit_of_upper(label: Units) -> Unit | None:
    """The reverse of `_packed`; `None` for any other label."""
    payload = label.payload if isinstance(label, Unit) else None
    return payload if isinstance(payload, Unit) else None


def unpacked(factors: Item) -> Item:
    """Packed LU factors as an array with two units, one for each triangle."""
    is_lower = np.tri(*quax.typeof(factors).shape[-2:], k=-1, dtype=np.uint8)
    label = label_from([unit_of_upper(unit_in(factors)), ONE], is_lower)
    return labelled(bare(factors), label)


@rule("lu")
def _lu(op: UnitOperation) -> Result:
    unit = op.linear_unit(0)
    factors, *pivoting = op.bind({0: unit})
    return [factors if unit.is_number else labelled(factors, _packed(unit)), *pivoting]


@rule("triangular_solve")
def _triangular_solve(op: UnitOperation) -> Result:
    b = op.linear_unit(1)
    if (upper := unit_of_upper(op.unit(0))) is not None:
        out = op.bind({0: op.unit(0), 1: b})
        if op.params["unit_diagonal"]:
            return result(out, b)
        return product_result(out, b, upper**-1)
    a = op.linear_unit(0)
    if op.params["unit_diagonal"]:
        if a.dimension:
            raise errors.needs_number(a, "a triangular matrix with a unit diagonal")
        return result(op.bind({1: b}), b)
    return product_result(op.bind({0: a, 1: b}), b, a**-1)


@rule("tridiagonal_solve")
def _tridiagonal_solve(op: UnitOperation) -> Result:
    a, b = op.common([0, 1, 2], linear=True), op.linear_unit(3)
    return product_result(op.bind({0: a, 1: a, 2: a, 3: b}), b, a**-1)
