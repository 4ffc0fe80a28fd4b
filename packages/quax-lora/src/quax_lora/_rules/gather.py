"""Indexing a LoraArray with arrays: embedding lookups, and picking stacked weights."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

import quax

from .._array import RANK, LoraArray, compute_dtype, parts_of, resolve, roles_of
from .._base.contract import Labelled, Placement, contract
from .._base.types import Params
from .._base.value import bind, no_gradient, replace
from .parts import rebuild, unless_vector


@quax.register(lax.gather_p)
def gather(w: LoraArray, indices: ArrayLike, **params: Any) -> LoraArray | jax.Array:
    w = resolve(w)
    roles = roles_of(w)
    lookup = _Lookup(quax.typeof(w.base).shape, jnp.asarray(indices), params)
    base = bind(lax.gather_p, params, no_gradient(w.base), indices)
    axes = tuple(range(quax.typeof(base).ndim))
    placement = Placement.of(Labelled(base, axes))
    fills = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP

    if lookup.batch_axes and any(roles[axis] != "b" for axis in lookup.starts):
        # Looked-up rows are activations, so they come out as an array.
        base = quax.materialise(base)
        dtype = compute_dtype(w, base.dtype)
        parts = {
            name: lookup.take(part, placement).astype(dtype)
            for name, part in parts_of(replace(w, seed=None)).items()
        }
        # A lookup rounds nothing, on any device.
        update = contract(parts["a"], parts["b"], axes, placement, precision="highest")
        total = base.astype(dtype) + w.scale * update.along(axes)
        if "gain" in parts:
            total = total * parts["gain"].along(axes)
        total = total.astype(base.dtype)
        return (
            jnp.where(lookup.in_bounds().along(axes), total, base) if fills else total
        )

    new_roles = {new: roles[old] for old, new in lookup.window_axes.items()}
    w = rebuild(
        replace(w, kind="rows") if w.kind == "embedding" and "b" not in roles else w,
        base,
        "".join(new_roles.get(axis, "b") for axis in axes),
        lambda part: lookup.take(part, placement),
    )
    if fills:
        # Where the base holds the fill value, nothing may change it.
        parts, inside = parts_of(w), lookup.in_bounds()
        neutral = {
            name: jnp.where(inside.along(parts[name].labels), parts[name].array, value)
            for name, value in (("a", 0), ("gain", 1))
            if name in parts
        }
        w = replace(w, **neutral)
    return unless_vector(w)


class _Lookup:
    """One gather of a weight, restated so that it applies to each of its parts."""

    def __init__(
        self, shape: tuple[int, ...], indices: jax.Array, params: Params
    ) -> None:
        numbers = params["dimension_numbers"]
        self.shape, self.sizes = shape, params["slice_sizes"]
        self.batch_shape = indices.shape[:-1]
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        kept = [axis for axis in range(len(shape)) if axis not in dropped]
        # Where the weight's axes, and the axes of the indices, go in the result.
        self.window_axes = dict(zip(kept, numbers.offset_dims))
        self.batch_axes = tuple(
            axis
            for axis in range(len(kept) + len(self.batch_shape))
            if axis not in numbers.offset_dims
        )
        # The first position of each window, along each indexed axis of the weight.
        self.starts: dict[Any, jax.Array] = {
            axis: lax.index_in_dim(indices, i, -1, keepdims=False)
            for i, axis in enumerate(numbers.start_index_map)
        }
        for axis, along in zip(
            numbers.operand_batching_dims, numbers.start_indices_batching_dims
        ):
            self.starts[axis] = lax.broadcasted_iota(jnp.int32, self.batch_shape, along)
        if numbers.operand_batching_dims:
            self.starts = {k: v.astype(jnp.int32) for k, v in self.starts.items()}

    def take(self, part: Labelled, placement: Placement) -> Labelled:
        """Gather from a part, which gains the indices' axes only if they index it."""
        indexed = [i for i, axis in enumerate(part.labels) if axis in self.starts]
        batch_axes = self.batch_axes if indexed else ()
        window: dict[Hashable, Hashable] = {**self.window_axes, RANK: RANK}
        labels = (*batch_axes, *(window[x] for x in part.labels if x in window))
        if indexed:
            indices = jnp.stack([self.starts[part.labels[i]] for i in indexed], -1)
        else:
            indices = jnp.zeros((0,), jnp.int32)
        sizes = part.sizes() | dict(enumerate(self.sizes))
        numbers = lax.GatherDimensionNumbers(
            offset_dims=tuple(range(len(batch_axes), len(labels))),
            collapsed_slice_dims=tuple(
                i for i, axis in enumerate(part.labels) if axis not in window
            ),
            start_index_map=tuple(indexed),
        )

        def take(array: jax.Array, indices: jax.Array) -> jax.Array:
            window_sizes = [sizes[label] for label in part.labels]
            if not indexed:
                cut = lax.slice(array, [0] * array.ndim, window_sizes)
                return lax.squeeze(cut, numbers.collapsed_slice_dims)
            return lax.gather(array, indices, numbers, window_sizes, mode="clip")

        sharding = placement.sharding(labels)
        placed: Any = take
        if sharding is not None:
            placed = jax.sharding.auto_axes(take, out_sharding=sharding)
        return Labelled(placed(part.array, indices), labels)

    def in_bounds(self) -> Labelled:
        inside = jnp.ones(self.batch_shape, bool)
        for axis, start in self.starts.items():
            last = min(self.shape[axis] - self.sizes[axis], jnp.iinfo(start.dtype).max)
            inside &= (start >= 0) & (start <= start.dtype.type(last))
        return Labelled(inside, self.batch_axes)
