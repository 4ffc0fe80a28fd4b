"""How known zeros pass from a primitive's operands to its results.

A mask is a boolean NumPy array that is true where an entry is known to be zero. Each
rule gives one that broadcasts to the result's shape, and `NONE` when in doubt.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from .._jax import host, primitives
from .._jax._compat import Params, Primitive, ShapedArray
from .._jax.primitives import table

NONE: Any = np.False_
SCATTERS = primitives.named("scatter", "scatter-add", "scatter-sub")


class Operand(NamedTuple):
    """What is known of one operand. `constant()` gives its entries, or `None`."""

    mask: np.ndarray
    aval: ShapedArray
    constant: Callable[[], np.ndarray | None]

    @property
    def full(self) -> np.ndarray:
        """The mask at the operand's own shape."""
        return np.broadcast_to(self.mask, self.aval.shape)


Operands = Sequence[Operand]
Rule = Callable[[Primitive, Operands, Params], Any]


def _first(_: Primitive, xs: Operands, params: Params) -> np.ndarray:
    # A power that is not positive turns a zero into one, or into infinity.
    return xs[0].mask if params.get("y", 1) > 0 else NONE


def _each(_: Primitive, xs: Operands, params: Params) -> list[np.ndarray]:
    return [x.mask for x in xs]


def _all(_: Primitive, xs: Operands, params: Params) -> np.ndarray:
    return functools.reduce(np.logical_and, [x.mask for x in xs])


def _any(_: Primitive, xs: Operands, params: Params) -> np.ndarray:
    return xs[0].mask | xs[1].mask


def _moving(count: int | None) -> Rule:
    """The first `count` operands give the entries, and the rest say where they go."""

    def rule(primitive: Primitive, xs: Operands, params: Params) -> Any:
        if count == 1 and xs[0].mask.all() and primitive is not lax.gather_p:
            return np.True_
        indices = [x.constant() for x in xs[count or len(xs) :]]
        if any(index is None for index in indices):
            return NONE
        if "fill_value" in params:
            params = {**params, "fill_value": False}
        masks = [x.full for x in xs[:count]]
        return host.bind_now(primitive, [*masks, *indices], params)

    return rule


def _select(primitive: Primitive, xs: Operands, params: Params) -> np.ndarray:
    which, masks = xs[0].constant(), [x.full for x in xs[1:]]
    if which is None or not ((which >= 0) & (which < len(masks))).all():
        return _all(primitive, xs[1:], params)
    return np.select([which == i for i in range(len(masks))], masks, False)


def _reduce(_: Primitive, xs: Operands, params: Params) -> Any:
    return xs[0].full.all(axis=tuple(params["axes"]))


def _dot(_: Primitive, xs: Operands, params: Params) -> np.ndarray:
    (a_sum, b_sum), (a_batch, b_batch) = params["dimension_numbers"]
    a, b = (~x.full for x in xs)
    a_axes, b_axes = list(range(a.ndim)), list(range(a.ndim, a.ndim + b.ndim))
    for i, j in zip((*a_sum, *a_batch), (*b_sum, *b_batch)):
        b_axes[j] = i
    free = [i for i in a_axes if i not in b_axes] + [j for j in b_axes if j >= a.ndim]
    a, b = a.astype(np.float32), b.astype(np.float32)
    return np.einsum(a, a_axes, b, b_axes, [*a_batch, *free], optimize=True) == 0


def _scatter(primitive: Primitive, xs: Operands, params: Params) -> np.ndarray:
    buffer, indices, updates = xs[0].full, xs[1].constant(), xs[2].full
    overwrites = primitive is lax.scatter_p
    if indices is None or (overwrites and not primitives.replaces_entries(params)):
        return NONE
    # An axis whose index is traced may be written anywhere: we take it as one entry.
    numbers, unknown = params["dimension_numbers"], np.ma.getmaskarray(indices)
    axes = enumerate(numbers.scatter_dims_to_operand_dims)
    traced = {axis for k, axis in axes if unknown[..., k].any()}
    if not traced <= set(numbers.inserted_window_dims):
        return NONE
    shape = [1 if axis in traced else n for axis, n in enumerate(buffer.shape)]
    with host.on_host():
        # 0 where nothing is written, 1 where only zeros are, and 2 elsewhere.
        written = lax.scatter_max(
            np.zeros(shape, np.int8),
            np.ma.filled(indices, 0),
            (2 - updates).astype(np.int8),
            numbers,
            mode=params["mode"],
        )
    written, clears = np.asarray(written), overwrites and not traced
    # Of several updates to one entry, any may be the last.
    return np.where(written == 0, buffer, (written == 1) & (clears | buffer))


def _cast(_: Primitive, xs: Operands, params: Params) -> np.ndarray:
    # A known zero may be NaN, which no integer holds.
    from_float = jnp.issubdtype(xs[0].aval.dtype, jnp.inexact)
    kind = jnp.inexact if from_float else jnp.number
    return xs[0].mask if jnp.issubdtype(params["new_dtype"], kind) else NONE


def _quotient(_: Primitive, xs: Operands, params: Params) -> np.ndarray:
    # Integer division by zero gives -1.
    return xs[0].mask if jnp.issubdtype(xs[0].aval.dtype, jnp.inexact) else NONE


MASK_RULES: dict[Primitive, Rule] = {
    **dict.fromkeys(primitives.ADDING, _all),
    **dict.fromkeys(primitives.IDENTITIES | primitives.PLACING, _first),
    **dict.fromkeys(primitives.REARRANGING, _moving(1)),
    **table(_first, "abs", "conj", "imag", "integer_pow", "neg", "real"),
    **table(_first, "sqrt", "square"),
    **table(_quotient, "div"),
    **table(_all, "complex"),
    **table(_cast, "convert_element_type"),
    **table(_each, "device_put", "optimization_barrier"),
    **table(_any, "mul"),
    **table(_moving(1), "gather"),
    **table(_moving(2), "dynamic_update_slice"),
    **table(_moving(None), "concatenate", "pad", "stack"),
    **table(_select, "select_n"),
    **table(_reduce, "reduce_sum"),
    **table(_dot, "dot_general"),
    **dict.fromkeys(SCATTERS, _scatter),
}
