"""`Unitful`: an array with physical dimensions, and a type that refuses to materialise.

It uses no hook but the one for cotangents, so it shows each of Quax's edges. For
real work with units, use `quax_units`.
"""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.typing import ArrayLike

import quax

__all__ = ["Dimension", "Unitful", "kilograms", "meters", "seconds"]


class Dimension:
    """A base dimension. Two with the same name are the same."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dimension) and self.name == other.name

    def __lt__(self, other: "Dimension") -> bool:
        return self.name < other.name  # JAX sorts the keys of a dict.

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name


kilograms = Dimension("kg")
"""Mass."""
meters = Dimension("m")
"""Length."""
seconds = Dimension("s")
"""Time."""

Units = Mapping[Dimension, float]


def _normalised(units: Dimension | Units) -> dict[Dimension, float]:
    if isinstance(units, Dimension):
        return {units: 1}
    return {d: int(p) if p == int(p) else p for d, p in units.items() if p != 0}


class Unitful(quax.Operators, quax.ArrayValue):
    """An array with units.

    Attributes:
        array: The magnitudes.
        units: The power of each dimension. A lone `Dimension` means power one.
    """

    array: jax.Array
    units: dict[Dimension, float] = eqx.field(static=True)

    def __init__(self, array: ArrayLike, units: Dimension | Units) -> None:
        self.array = (
            array if isinstance(array, jax.Array | quax.Value) else jnp.asarray(array)
        )  # pyright: ignore[reportAttributeAccessIssue]
        self.units = _normalised(units)

    def __check_init__(self) -> None:
        if isinstance(self.array, Unitful):
            raise TypeError("A Unitful cannot hold another; multiply the two instead.")

    def aval(self) -> jax.core.ShapedArray:
        return quax.typeof(self.array)

    def materialise(self) -> NoReturn:
        raise ValueError("Refusing to materialise Unitful array.")

    # A backward rule is dimensionally sound only on cotangents in inverse units.
    def to_tangent(self, leaves: Self, *, cotangent: bool) -> "Unitful":
        return Unitful(leaves.array, _power(self.units, -1 if cotangent else 1))


Operand = Unitful | ArrayLike


def _array(x: Operand) -> ArrayLike:
    return x.array if isinstance(x, Unitful) else x


def _units(x: Operand) -> Units:
    return x.units if isinstance(x, Unitful) else {}


def _power(units: Units, exponent: float) -> Units:
    return {dimension: power * exponent for dimension, power in units.items()}


def _same_units(name: str, first: Operand, *others: Operand) -> Units:
    for other in others:
        if _units(other) != _units(first):
            raise ValueError(
                f"Cannot combine units {_units(first)} and {_units(other)} in {name}."
            )
    return _units(first)


_PRIMITIVES: list[str] = []


def _rules(*names: str) -> Callable[[Callable[..., Any]], Any]:
    """Register a rule for the primitives of these names that this JAX has."""
    _PRIMITIVES.extend(names)
    return quax.register(filter(None, map(quax.primitive, names)))


@_rules(
    "abs", "broadcast_in_dim", "convert_element_type", "cumsum", "dynamic_slice",
    "gather", "neg", "reduce_max", "reduce_min", "reduce_sum", "reshape", "rev",
    "slice", "split", "squeeze", "tile", "transpose", "unstack",
)  # fmt: skip
def _keeping_units(
    x: Unitful, *indices: ArrayLike, primitive: Primitive, **params: Any
) -> Unitful | list[Unitful]:
    out = primitive.bind(x.array, *indices, **params)
    return jax.tree.map(lambda array: Unitful(array, x.units), out)


@_rules("add", "add_any", "concatenate", "max", "min", "stack", "sub")
def _needing_one_unit(*xs: Unitful, primitive: Primitive, **params: Any) -> Unitful:
    units = _same_units(primitive.name, *xs)
    return Unitful(primitive.bind(*map(_array, xs), **params), units)


@_rules("eq", "ge", "gt", "le", "lt", "ne")
def _comparing(
    x: Unitful, y: Unitful, *, primitive: Primitive, **params: Any
) -> jax.Array:
    _same_units(primitive.name, x, y)
    return primitive.bind(x.array, y.array, **params)


@_rules("div", "dot_general", "mul")
def _multiplying(
    x: Operand, y: Operand, *, primitive: Primitive, **params: Any
) -> Unitful:
    left, right = _units(x), _power(_units(y), -1 if primitive is lax.div_p else 1)
    units = {d: left.get(d, 0) + right.get(d, 0) for d in {**left, **right}}
    return Unitful(primitive.bind(_array(x), _array(y), **params), units)


@_rules("integer_pow", "rsqrt", "sqrt", "square")
def _raising(x: Unitful, *, primitive: Primitive, **params: Any) -> Unitful:
    exponents = {"rsqrt": -0.5, "sqrt": 0.5, "square": 2}
    units = _power(x.units, exponents.get(primitive.name) or params["y"])
    return Unitful(primitive.bind(x.array, **params), units)


@_rules("select_n")
def _selecting(which: ArrayLike, *cases: Unitful, primitive: Primitive) -> Unitful:
    units = _same_units(primitive.name, *cases)
    return Unitful(primitive.bind(which, *map(_array, cases)), units)


@_rules("dynamic_update_slice", "pad")
def _writing_into(
    x: Unitful, y: Unitful, *indices: ArrayLike, primitive: Primitive, **params: Any
) -> Unitful:
    units = _same_units(primitive.name, x, y)
    return Unitful(primitive.bind(x.array, y.array, *indices, **params), units)


@_rules("scatter", "scatter-add")
def _scattering(
    x: Unitful,
    indices: ArrayLike,
    update: Unitful,
    *,
    primitive: Primitive,
    **params: Any,
) -> Unitful:
    units = _same_units(primitive.name, x, update)
    return Unitful(primitive.bind(x.array, indices, update.array, **params), units)
