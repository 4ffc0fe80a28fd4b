"""A mixin that gives a Value the operators and methods of a JAX array."""

import numbers
import operator
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._quaxify import call
from ._values.array_value import ArrayValue
from ._values.base import materialise
from ._values.value import Value

_OPERANDS = (Value, jax.Array, np.ndarray, np.generic, numbers.Number)


def _binary(fn: Callable[..., object]) -> Callable[[Any, Any], Any]:
    def method(self: Value, other: object) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return call(fn, (self, other), {})

    return method


def _reflected(fn: Callable[..., object]) -> Callable[[Any, Any], Any]:
    return _binary(lambda self, other: fn(other, self))


def _apply(
    fn: Callable[..., object], self: Value, *args: object, **kwargs: object
) -> Any:
    return call(fn, (self, *args), kwargs)


def _method(name: str) -> Callable[..., Any]:
    """An array's method, called on the disguised Value."""

    def on_array(x: Array, *args: object, **kwargs: object) -> object:
        return getattr(x, name)(*args, **kwargs)

    def method(self: Value, *args: object, **kwargs: object) -> Any:
        return call(on_array, (self, *args), kwargs)

    method.__name__ = name
    method.__doc__ = f"As `jax.Array.{name}`."
    return method


def _attribute(name: str) -> Any:
    getter = operator.attrgetter(name)
    return property(lambda self: _apply(getter, self), doc=f"As `jax.Array.{name}`.")


class _At:
    """`value.at`, and `value.at[index]`."""

    def __init__(self, value: Value, *index: object) -> None:
        self._value, self._index = value, index

    def __getitem__(self, index: object) -> "_At":
        return _At(self._value, index)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or not self._index:
            raise AttributeError(name)

        def update(x: Array, index: object, *args: object, **kwargs: object) -> Array:
            return getattr(x.at[index], name)(*args, **kwargs)

        return lambda *a, **kw: _apply(update, self._value, *self._index, *a, **kw)


class Operators(ArrayValue):
    """An `ArrayValue` with an array's operators, indexing and usual methods.

    Each is the JAX operation under `quaxify`, so it follows the type's rules. List
    it first among the bases: `class Mine(quax.Operators, quax.ArrayValue)`.

    Inside quaxified code they put the value on the running trace, and so return
    what looks like an array. `==` compares entries, as it does for arrays.
    """

    _joins_nested_calls: ClassVar[bool] = True
    # NumPy then leaves `array + value` to us.
    __array_ufunc__: ClassVar[None] = None

    @classmethod
    def _lifts_implicitly(cls) -> bool:
        return True

    __add__, __radd__ = _binary(jnp.add), _reflected(jnp.add)
    __sub__, __rsub__ = _binary(jnp.subtract), _reflected(jnp.subtract)
    __mul__, __rmul__ = _binary(jnp.multiply), _reflected(jnp.multiply)
    __truediv__, __rtruediv__ = _binary(jnp.divide), _reflected(jnp.divide)
    __floordiv__, __rfloordiv__ = (
        _binary(jnp.floor_divide),
        _reflected(jnp.floor_divide),
    )
    __mod__, __rmod__ = _binary(jnp.remainder), _reflected(jnp.remainder)
    __divmod__, __rdivmod__ = _binary(jnp.divmod), _reflected(jnp.divmod)
    __pow__, __rpow__ = _binary(jnp.power), _reflected(jnp.power)
    __matmul__, __rmatmul__ = _binary(jnp.matmul), _reflected(jnp.matmul)
    __and__, __rand__ = _binary(jnp.bitwise_and), _reflected(jnp.bitwise_and)
    __or__, __ror__ = _binary(jnp.bitwise_or), _reflected(jnp.bitwise_or)
    __xor__, __rxor__ = _binary(jnp.bitwise_xor), _reflected(jnp.bitwise_xor)
    __lt__, __le__ = _binary(jnp.less), _binary(jnp.less_equal)
    __gt__, __ge__ = _binary(jnp.greater), _binary(jnp.greater_equal)
    __eq__ = _binary(jnp.equal)  # pyright: ignore[reportAssignmentType]
    __ne__ = _binary(jnp.not_equal)  # pyright: ignore[reportAssignmentType]
    __hash__ = ArrayValue.__hash__

    __abs__, __invert__ = _method("__abs__"), _method("__invert__")
    __neg__, __pos__ = _method("__neg__"), _method("__pos__")
    __getitem__, __round__ = _method("__getitem__"), _method("__round__")

    T, mT = _attribute("T"), _attribute("mT")
    real, imag = _attribute("real"), _attribute("imag")

    all, any = _method("all"), _method("any")
    argmax, argmin, argsort = _method("argmax"), _method("argmin"), _method("argsort")
    astype, copy, clip = _method("astype"), _method("copy"), _method("clip")
    conj, conjugate = _method("conj"), _method("conjugate")
    cumprod, cumsum = _method("cumprod"), _method("cumsum")
    diagonal, dot, trace = _method("diagonal"), _method("dot"), _method("trace")
    flatten, ravel, reshape = _method("flatten"), _method("ravel"), _method("reshape")
    max, min, ptp = _method("max"), _method("min"), _method("ptp")
    mean, std, var = _method("mean"), _method("std"), _method("var")
    prod, sum = _method("prod"), _method("sum")
    repeat, round, sort = _method("repeat"), _method("round"), _method("sort")
    searchsorted, take = _method("searchsorted"), _method("take")
    squeeze, swapaxes = _method("squeeze"), _method("swapaxes")
    transpose = _method("transpose")

    @property
    def at(self) -> Any:
        """As `jax.Array.at`."""
        return _At(self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"A 0-d {type(self).__name__} has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        # Without this, NumPy would take the value for a sequence of Values.
        try:
            return np.array(materialise(self), dtype, copy=copy)
        except jax.errors.TracerArrayConversionError as error:
            error.add_note(
                f"A {type(self).__name__} reached code that takes plain arrays. Call "
                "that code through `quax.quaxify`, as in `quax.quaxify(model)(x)`."
            )
            raise

    def __bool__(self) -> bool:
        # Without this, `if a == b` on a Value result would ask for its length.
        nonzero = _apply(lambda x: x if x.dtype == bool else x != 0, self)
        return bool(materialise(nonzero))
