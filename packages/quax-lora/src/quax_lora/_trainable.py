"""The parts of an adapter that replace a tensor, or some of its rows."""

from types import NotImplementedType
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

import quax

from ._adapter import Adapter, Constant, base_aval, rebased
from ._array import dense
from ._base.types import Weight
from ._base.value import no_gradient


class Replacement(Adapter):
    """A part of an adapter that acts as a plain array."""

    is_dense: ClassVar[bool] = True


class TrainableArray(Replacement):
    """A bias or weight that is trained in full as part of an adapter.

    It stands for `value`, in the dtype of `base`. [`loraify`][quax_lora.loraify]
    builds these for `trainable` and `bias`.

    Attributes:
        base: The original, which [`unload`][quax_lora.unload] restores.
        value: The trained copy.
    """

    value: jax.Array

    def aval(self) -> ShapedArray:
        base = base_aval(self)
        _check_fits(self.value.shape, base.shape)
        return quax.typeof(self.value).update(dtype=base.dtype)

    def materialise(self) -> jax.Array:
        return lax.convert_element_type(self.value, quax.typeof(self.base).dtype)


class TokenArray(Replacement):
    """An embedding or a head of which only the rows of some tokens are trained.

    Attributes:
        value: The trained rows, of shape (tokens, features).
        tokens: Their indices.
        axis: The vocabulary's axis in the base.
    """

    value: jax.Array
    tokens: tuple[int, ...] = eqx.field(static=True)
    axis: int = eqx.field(static=True)

    def aval(self) -> ShapedArray:
        aval = base_aval(self)
        fits = aval.ndim == 2 and max(self.tokens) < aval.shape[self.axis]
        wanted = (len(self.tokens), aval.shape[1 - self.axis]) if fits else aval.shape
        _check_fits(self.value.shape, wanted)
        return aval

    def materialise(self) -> jax.Array:
        base = dense(no_gradient(self.base))
        rows = jnp.moveaxis(base, self.axis, 0).at[np.array(self.tokens)]
        return jnp.moveaxis(rows.set(self.value.astype(base.dtype)), 0, self.axis)

    def checkpoint_key(self) -> str:
        return f"tokens={Constant(np.array(self.tokens, '<i8'))},axis={self.axis}"


class FixedArray(Replacement):
    """A tensor that an adapter replaces or resizes, and does not train.

    It stands for the first `kept` rows of the base along `axis`, and then `constant`.
    That is no leaf, so that weight decay cannot move it.
    """

    constant: Constant = eqx.field(static=True)
    kept: int = eqx.field(static=True, default=0)
    axis: int = eqx.field(static=True, default=0)

    def aval(self) -> ShapedArray:
        aval, shape = base_aval(self), list(self.constant.array.shape)
        wanted = list(aval.shape)
        if self.kept and self.kept <= aval.shape[self.axis]:
            shape[self.axis] = wanted[self.axis] = self.kept + shape[self.axis]
        _check_fits(tuple(shape), tuple(wanted))
        return aval.update(shape=tuple(shape))

    def materialise(self) -> jax.Array:
        value = jnp.asarray(self.constant.array).astype(quax.typeof(self.base).dtype)
        if not self.kept:
            return value
        base = jnp.asarray(dense(no_gradient(self.base)))
        start = lax.slice_in_dim(base, 0, self.kept, axis=self.axis)
        return jnp.concatenate([start, value], self.axis)

    def leaf_axes(self, axis: int) -> NotImplementedType:
        return NotImplemented

    def checkpoint_key(self) -> str:
        return f"constant={self.constant},kept={self.kept},axis={self.axis}"


class ChoiceArray(Replacement):
    """A tensor that stacked adapters change in different ways.

    Attributes:
        options: A part of a trainable half for each way, or None to leave the base.
        chosen: Positive for the option that is in use, and otherwise zero.
    """

    options: tuple[Adapter | None, ...]
    chosen: jax.Array

    def aval(self) -> ShapedArray:
        base_aval(self)
        _check_fits(self.chosen.shape, (len(self.options),))
        first, *others = map(quax.typeof, self._tensors())
        for other in others:
            _check_fits(other.shape, first.shape)
        return first

    def materialise(self) -> jax.Array:
        result = jnp.nan  # For an adapter that was selected out of range.
        for index, x in enumerate(self._tensors()):
            result = jnp.where(self.chosen[index] > 0, dense(x), result)
        return jnp.asarray(result)

    def leaf_axes(self, axis: int) -> NotImplementedType:
        return NotImplemented

    def _tensors(self) -> list[Weight]:
        base = no_gradient(self.base)
        return [base if x is None else rebased(x, base) for x in self.options]


class TiedArray(Adapter):
    """In a trainable half, the place of a tensor that is tied to another one."""

    def aval(self) -> ShapedArray:
        return base_aval(self)  # Raises, since a half has no base.

    def materialise(self) -> Any:
        return self.aval()


class ComputedArray(quax.ArrayValue):
    """Inside `quaxify`, the result of arithmetic on an adapted tensor."""

    array: jax.Array
    is_dense: ClassVar[bool] = True

    def aval(self) -> ShapedArray:
        return quax.typeof(self.array)

    def materialise(self) -> jax.Array:
        return self.array

    def public_form(self) -> jax.Array:
        return self.array


def _check_fits(shape: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if shape != wanted:
        raise ValueError(
            f"An adapter's tensor of shape {shape} cannot replace one of shape "
            f"{wanted}. Check that the adapter was made for this base; from stacked "
            "adapters, pick one with `select_adapter` or `vmap`."
        )
