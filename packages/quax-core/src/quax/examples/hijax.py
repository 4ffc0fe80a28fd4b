"""`Unitful` again, with its units in a hijax type.

The arithmetic is that of `quax.examples.unitful`. What the type adds is that JAX
knows the units: a gradient has the inverse ones, and a jaxpr prints them.

Examples:
    >>> import jax, quax
    >>> from quax.examples.hijax import Unitful, meters
    >>> area = lambda x: quax.quaxify(lambda y: y * y)(x).array
    >>> jax.grad(area)(Unitful(3.0, meters)).units
    {m: -1}
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
from jax.experimental import hijax
from jax.extend.core import Primitive
from jax.typing import ArrayLike

import quax
from quax.examples import unitful
from quax.examples.unitful import Dimension, kilograms, meters, seconds
from quax.experimental.hijax import HiPrimitive, HiValue, MappingSpec, register_rules

__all__ = ["Dimension", "LeadingAxis", "Unitful", "kilograms", "meters", "seconds"]

Powers = tuple[tuple[Dimension, float], ...]


@dataclasses.dataclass(frozen=True, eq=False)
class _Measured:
    """The hijax value. It is no pytree: JAX sees it whole."""

    array: jax.Array
    powers: Powers


@dataclasses.dataclass(frozen=True)
class LeadingAxis(MappingSpec):
    """For `in_axes` and `out_axes`: a `vmap` outside maps a Unitful's first axis."""


@dataclasses.dataclass(frozen=True)
class _MeasuredType(hijax.HiType):
    """An array's type, sharding included, with units."""

    array: Any
    powers: Powers

    shape = property(lambda self: self.array.shape)
    dtype = property(lambda self: self.array.dtype)
    sharding = property(lambda self: self.array.sharding)
    mat = property(lambda self: self.array.mat)
    memory_space = property(lambda self: self.array.memory_space)

    def str_short(
        self, short_dtypes: bool = False, *args: object, **kwargs: object
    ) -> str:
        units = " ".join(f"{d}" if p == 1 else f"{d}^{p}" for d, p in self.powers)
        return f"{self.array.str_short(short_dtypes)}{{{units}}}"

    def __repr__(self) -> str:
        return self.str_short()

    def lo_ty(self) -> list[Any]:
        return [self.array]

    def lower_val(self, value: _Measured, /) -> list[jax.Array]:
        return [value.array]

    def raise_val(self, *arrays: jax.Array) -> _Measured:
        return _Measured(arrays[0], self.powers)

    def to_tangent_aval(self) -> "_MeasuredType":
        return _MeasuredType(self.array.to_tangent_aval(), self.powers)

    def to_ct_aval(self) -> "_MeasuredType":
        return _MeasuredType(self.array.to_ct_aval(), _inverse(self.powers))

    def vspace_zero(self) -> Any:
        return _wrap(hijax.instantiate_zeros(hijax.Zero(self.array)), self.powers)

    def vspace_add(self, x: Any, y: Any) -> Any:
        return _wrap(_unwrap(x) + _unwrap(y), self.powers)

    def leading_axis_spec(self) -> LeadingAxis:
        return LeadingAxis()

    def dec_rank(self, size: Any, spec: object) -> "_MeasuredType":
        return _MeasuredType(
            jax.extend.core.mapped_aval(size, 0, self.array), self.powers
        )

    def inc_rank(self, size: Any, spec: object) -> "_MeasuredType":
        return _MeasuredType(
            jax.extend.core.unmapped_aval(size, 0, self.array), self.powers
        )


def _type_of(value: _Measured) -> _MeasuredType:
    return _MeasuredType(jax.typeof(value.array).update(weak_type=False), value.powers)


hijax.register_hitype(_Measured, _type_of)


def _inverse(powers: Powers) -> Powers:
    return tuple((dimension, -power) for dimension, power in powers)


class _Linear(HiPrimitive):
    """A linear primitive of one operand: it is its own derivative."""

    def backward(self, cotangent: Any) -> Any:
        raise NotImplementedError

    def jvp(self, primals: Any, tangents: Any) -> Any:
        return self(*primals), self(hijax.instantiate_zeros(tangents[0]))

    def lin(self, nonzeros: object, x: Any) -> Any:
        return self(x), None

    def linearized(self, residuals: None, tangent: Any) -> Any:
        return self(hijax.instantiate_zeros(tangent))

    vjp_fwd = lin

    def vjp_bwd_retval(self, residuals: None, cotangent: Any) -> tuple[Any]:
        return (self.backward(hijax.instantiate_zeros(cotangent)),)

    def transpose(self, cotangent: Any, accumulator: Any) -> None:
        accumulator.accum(*self.vjp_bwd_retval(None, cotangent))


class _Wrap(_Linear):
    def __init__(self, array: Any, powers: Powers) -> None:
        self.in_avals, self.params = (array,), {"powers": powers}
        self.out_aval = _MeasuredType(array.update(weak_type=False), powers)
        super().__init__()

    def expand(self, array: Any) -> _Measured:
        return _Measured(array, self.powers)

    def backward(self, cotangent: Any) -> Any:
        return _unwrap(cotangent)

    def batch(self, axis_data: object, args: Any, dims: Any) -> Any:
        if dims[0] is None:
            return self(*args), None
        return _wrap(jnp.moveaxis(args[0], dims[0], 0), self.powers), LeadingAxis()


class _Unwrap(_Linear):
    def __init__(self, kind: _MeasuredType) -> None:
        self.in_avals, self.out_aval, self.params = (kind,), kind.array, {}
        super().__init__()

    def expand(self, value: _Measured) -> Any:
        return value.array

    def backward(self, cotangent: Any) -> Any:
        return _wrap(cotangent, _inverse(self.in_avals[0].powers))

    def batch(self, axis_data: object, args: Any, dims: Any) -> Any:
        return _unwrap(args[0]), None if dims[0] is None else 0


def _wrap(array: ArrayLike, powers: Powers) -> Any:
    array = jnp.asarray(array, jnp.result_type(array))
    return _Wrap(jax.typeof(array), powers)(array)


def _unwrap(value: Any) -> Any:
    return _Unwrap(jax.typeof(value))(value)


def _to_leaf(x: unitful.Unitful) -> Any:
    return _wrap(x.array, tuple(sorted(x.units.items())))


class Unitful(HiValue):
    """An array with units, built like `quax.examples.unitful.Unitful`."""

    def __init__(self, array: ArrayLike, units: Dimension | unitful.Units) -> None:
        self.leaf = _to_leaf(unitful.Unitful(array, units))

    @property
    def array(self) -> jax.Array:
        """The magnitudes."""
        return _unwrap(self.leaf)

    @property
    def units(self) -> dict[Dimension, float]:
        """The power of each dimension."""
        return dict(jax.typeof(self.leaf).powers)


def _apply(primitive: Primitive, *operands: Any, **params: Any) -> Any:
    """Apply a primitive to hijax values, by the rules of the plain `Unitful`."""
    operands = tuple(
        unitful.Unitful(_unwrap(x), dict(kind.powers))
        if isinstance(kind := jax.typeof(x), _MeasuredType)
        else x
        for x in operands
    )
    out = quax.quaxify(functools.partial(primitive.bind, **params))(*operands)
    is_unitful = lambda x: isinstance(x, unitful.Unitful)
    return jax.tree.map(
        lambda x: _to_leaf(x) if is_unitful(x) else x, out, is_leaf=is_unitful
    )


_NAMES = (
    *unitful._PRIMITIVES,
    "copy",
    "name",
    "reshard",
    "sharding_constraint",
    "stop_gradient",
)
register_rules(
    Unitful,
    {
        p: functools.partial(_apply, p)
        for p in map(quax.primitive, _NAMES)
        if p is not None
    },
)
