"""What the package's Value types share, and working on operands of any type."""

import copy
import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import Primitive
from jax.typing import ArrayLike, DTypeLike

import quax

from .aliases import aliases, rejoined
from .types import Params, T

_PICKLE_FORMAT = 1


class Stored(quax.Operators):
    """A Value whose pickles carry a format number."""

    def __getstate__(self) -> tuple[int, dict[str, Any]]:
        return _PICKLE_FORMAT, dict(vars(self))

    def __setstate__(self, state: tuple[int, dict[str, Any]]) -> None:
        version, fields = state
        if version > _PICKLE_FORMAT:
            raise ValueError(
                f"This {type(self).__name__} was pickled in format {version}, and this "
                f"release reads formats up to {_PICKLE_FORMAT}. Upgrade quax-lora."
            )
        vars(self).update(fields)


def replace(value: T, /, **fields: Any) -> T:
    """Copy a Value with some fields changed, static ones included."""
    result = copy.copy(value)
    vars(result).update(fields)
    return result


def recast(value: quax.Value, kind: type[T], /, **fields: Any) -> T:
    """Copy a Value as one of a related class, with the fields that that one has."""
    result, given = object.__new__(kind), vars(value) | fields
    names = (field.name for field in dataclasses.fields(kind))  # pyright: ignore[reportArgumentType]
    vars(result).update({name: given[name] for name in names})
    return result


def bind(
    primitive: Primitive, params: Params, *operands: ArrayLike | quax.Value
) -> Any:
    """Apply a primitive to operands that may be Values."""
    return quax.apply(lambda *xs: primitive.bind(*xs, **params), *operands)


@quax.sees_leaves
def no_gradient(x: T) -> T:
    """`x` with no gradient."""
    return jax.tree.map(jax.lax.stop_gradient, x)


def refuse_if(x: T, is_wrong: bool | jax.Array, message: str) -> T:
    """`x`, or an error. If `is_wrong` is traced, that comes when `x` is computed."""
    if isinstance(is_wrong, Tracer):
        # An array or a layer that is at several paths must stay one.
        leaves, structure = jax.tree.flatten(x)
        distinct = {id(leaf): leaf for leaf in leaves}
        checked = eqx.error_if(list(distinct.values()), is_wrong, message)
        by_id = dict(zip(distinct, checked))
        return rejoined(structure.unflatten(by_id[id(y)] for y in leaves), aliases(x))
    if is_wrong:
        raise ValueError(message)
    return x


def working_dtype(*dtypes: DTypeLike) -> np.dtype:
    """The type in which to combine these, leaving out integers and 8-bit floats."""
    wide = [
        np.dtype(dtype)
        for dtype in dtypes
        if jnp.issubdtype(dtype, jnp.inexact) and np.dtype(dtype).itemsize > 1
    ]
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*wide or [jnp.float32])


def training_dtype(dtype: DTypeLike) -> np.dtype:
    """The type of trainable values on a base of this type: float32 at least."""
    return working_dtype(dtype, jnp.float32)
