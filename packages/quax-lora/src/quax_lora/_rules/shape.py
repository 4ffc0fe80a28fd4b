"""Transposes, reshapes, slices and splits of a LoraArray."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from types import NotImplementedType
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike

import quax

from .._array import PARTS, RANK, LoraArray, labels_of, resolve, roles_of, shape_of
from .._base.contract import Labelled, Placement
from .._base.types import Weight
from .._base.value import bind, replace
from .._quantised import QuantisedArray
from .parts import pick, rebuild, unless_vector, with_parts


def _relabelled(part: Labelled, new_axes: Sequence[Hashable]) -> Labelled:
    return Labelled(part.array, tuple(pick(part, new_axes, RANK)))


@quax.register(lax.transpose_p)
def transpose(w: LoraArray, *, permutation: tuple[int, ...]) -> LoraArray:
    roles = roles_of(w)
    new_axes = [permutation.index(axis) for axis in range(len(roles))]
    return rebuild(
        w,
        bind(lax.transpose_p, {"permutation": permutation}, w.base),
        "".join(roles[axis] for axis in permutation),
        lambda part: _relabelled(part, new_axes),
    )


@quax.register(lax.rev_p)
def reverse(w: LoraArray, *, dimensions: tuple[int, ...]) -> LoraArray:
    def change(part: Labelled) -> Labelled:
        own = [i for i, axis in enumerate(part.labels) if axis in dimensions]
        return Labelled(lax.rev(part.array, own), part.labels)

    base = bind(lax.rev_p, {"dimensions": dimensions}, w.base)
    return rebuild(w, base, roles_of(w), change)


@quax.register(lax.squeeze_p)
def squeeze(w: LoraArray, *, dimensions: tuple[int, ...]) -> LoraArray | jax.Array:
    roles = roles_of(w)
    kept = [axis for axis in range(len(roles)) if axis not in dimensions]
    new_axes = [kept.index(i) if i in kept else f"gone{i}" for i in range(len(roles))]
    return unless_vector(
        rebuild(
            w,
            bind(lax.squeeze_p, {"dimensions": dimensions}, w.base),
            "".join(roles[axis] for axis in kept),
            lambda part: _relabelled(part, new_axes),
        )
    )


@quax.register(lax.broadcast_in_dim_p)
def broadcast(w: LoraArray, **params: Any) -> LoraArray:
    w = resolve(w)
    shape, new_axes = params["shape"], params["broadcast_dimensions"]
    given = dict(zip(new_axes, roles_of(w)))
    added = [axis for axis in range(len(shape)) if axis not in given]
    base = bind(lax.broadcast_in_dim_p, params, w.base)
    placement = Placement.of(Labelled(base, tuple(range(len(shape)))))

    def change(part: Labelled) -> Labelled:
        part = _relabelled(part, new_axes)
        sizes = {**part.sizes(), **dict(enumerate(shape))}
        labels = (*added, *part.labels)
        array = lax.broadcast_in_dim(
            part.array,
            [sizes[label] for label in labels],
            range(len(added), len(labels)),
            out_sharding=placement.sharding(labels),
        )
        return Labelled(array, labels)

    roles = "".join(given.get(axis, "b") for axis in range(len(shape)))
    return rebuild(w, base, roles, change)


@quax.register(lax.reshape_p)
def reshape(w: LoraArray, **params: Any) -> LoraArray | jax.Array | NotImplementedType:
    if params["dimensions"] is not None:
        w = transpose(w, permutation=params["dimensions"])
    old_roles, shape = roles_of(w), params["new_sizes"]
    roles = _reshaped_roles(quax.typeof(w.base).shape, old_roles, shape)
    if roles is None:
        return NotImplemented
    base = bind(lax.reshape_p, params | {"dimensions": None}, w.base)
    placement = Placement.of(Labelled(base, tuple(range(len(shape)))))

    # Axes keep their order within each role, so each part is simply reshaped.
    fields = {}
    for name in PARTS:
        if (part := vars(w).get(name)) is not None:
            labels = labels_of(name, roles)
            sizes = shape_of(name, shape, roles, 2 if name == "seed" else w.rank)
            fields[name] = lax.reshape(
                part, sizes, out_sharding=placement.sharding(labels)
            )
    return unless_vector(with_parts(w, base, roles, fields))


def _reshaped_roles(
    old: tuple[int, ...], roles: str, new: tuple[int, ...]
) -> str | None:
    """The roles after a reshape, or None if one of its axes would have two."""
    if math.prod(old) == 0:
        return None
    long_axes = [(role, size) for role, size in zip(roles, old) if size > 1]
    # Neighbours of one role, each run with the size that is still to be handed out.
    runs = [
        (role, math.prod(size for _, size in run))
        for role, run in itertools.groupby(long_axes, key=lambda axis: axis[0])
    ]
    # A weight with one input or output keeps that role on an axis of size 1.
    spare = [role for role in "io" if role in roles and role not in dict(long_axes)]
    result = ""
    for size in new:
        if size == 1:
            result += spare.pop(0) if spare else "b"
            continue
        role, left = runs[0]
        if left % size:
            return None
        result += role
        runs[0] = role, left // size
        if left == size:
            runs.pop(0)
    return result


def _window(
    w: LoraArray, base: Weight, cut: Callable[[Labelled], jax.Array]
) -> LoraArray:
    """The part of `w` whose base is `base`, and whose other arrays `cut` gives."""
    roles, old, new = roles_of(w), quax.typeof(w.base).shape, quax.typeof(base).shape
    if any(role == "i" and m != n for role, m, n in zip(roles, old, new)):
        w = resolve(w)
        if w.kind == "embedding":
            w = replace(w, kind="rows")
    return rebuild(w, base, roles, lambda part: Labelled(cut(part), part.labels))


@quax.register(lax.slice_p)
def static_slice(w: LoraArray, **params: Any) -> LoraArray:
    starts, limits = params["start_indices"], params["limit_indices"]
    strides = params["strides"] or (1,) * len(starts)

    def cut(part: Labelled) -> jax.Array:
        return lax.slice(
            part.array,
            pick(part, starts, 0),
            pick(part, limits, part.sizes().get(RANK, 0)),
            pick(part, strides, 1) if params["strides"] else None,
        )

    return _window(w, bind(lax.slice_p, params, w.base), cut)


@quax.register(lax.dynamic_slice_p)
def dynamic_slice(w: LoraArray, *starts: ArrayLike, **params: Any) -> LoraArray:
    def cut(part: Labelled) -> jax.Array:
        return lax.dynamic_slice(
            part.array,
            pick(part, starts, lax.full_like(starts[0], 0)),
            pick(part, params["slice_sizes"], part.sizes().get(RANK, 0)),
            allow_negative_indices=False,
        )

    return _window(w, bind(lax.dynamic_slice_p, params, w.base, *starts), cut)


def _pieces(w: jax.Array, sizes: Sequence[int], axis: int) -> list[jax.Array]:
    ends = itertools.accumulate(map(int, sizes))
    return [
        lax.slice_in_dim(w, end - int(size), end, axis=axis)
        for size, end in zip(sizes, ends)
    ]


@quax.register(lax.split_p)
def split(
    w: LoraArray | QuantisedArray, *, sizes: Sequence[int], axis: int
) -> list[Weight]:
    return quax.apply(lambda w: _pieces(w, sizes, axis), w)


if (unstack_p := quax.primitive("unstack")) is not None:

    @quax.register(unstack_p)
    def unstack(w: LoraArray | QuantisedArray, *, axis: int) -> list[Weight]:
        def layers(w: jax.Array) -> list[jax.Array]:
            pieces = _pieces(w, [1] * w.shape[axis], axis)
            return [lax.squeeze(piece, [axis]) for piece in pieces]

        return quax.apply(layers, w)
