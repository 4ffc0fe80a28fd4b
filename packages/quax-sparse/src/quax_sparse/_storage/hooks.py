"""What core asks of a sparse array at branches, carries, slices and custom rules."""

import math

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

import quax

from .._index.arrays import Index, is_traced, masked, padding_row, raise_if
from .._index.limit import check_bytes, fits_dense
from .._index.positions import find, from_matrix, leaders
from .._index.sums import sum_by
from .alignment import is_zero, sample, sample_all, union
from .storage import Operand, Overlay, Storage, are_planned, derived_from, storages


def aval(array: Storage) -> jax.core.ShapedArray:
    """The array's type. On a mesh, it is split and varies as its leaves do."""
    data = array.data
    if not isinstance(data, jax.Array) or jax.typeof(data).sharding.mesh.empty:
        dtype = jax.dtypes.canonicalize_dtype(data.dtype)
        return jax.core.ShapedArray(array.shape, dtype)
    of = jax.typeof(data)
    spec = tuple(of.sharding.spec)
    spec = (
        *spec[: array.n_batch],
        *[None] * len(array.sparse_shape),
        *spec[array.n_batch + 1 :],
    )
    varying = of.manual_axis_type.varying
    if isinstance(array.indices, jax.Array):
        varying |= jax.typeof(array.indices).manual_axis_type.varying
    return of.update(
        shape=array.shape,
        weak_type=False,
        sharding=of.sharding.update(spec=jax.P(*spec)),
        manual_axis_type=of.manual_axis_type.update(varying=varying),
    )


def leaf_axes(array: Storage, axis: int) -> tuple[int | None, ...] | None:
    """Batch and dense axes run along the leaves; a sparse axis runs along none."""
    n_sparse = len(array.sparse_shape)
    if axis < array.n_batch:
        return (axis, axis) if array.pattern is None else (axis,)
    if axis >= array.n_batch + n_sparse:
        return axis - n_sparse + 1, None
    return None


def join(array: Storage, other: Operand) -> tuple[Storage, Storage] | None:
    """Two branch results or carries in one structure; `None` to make both dense."""
    is_implied = any(x.is_implied for x in storages([array, other]))
    if is_implied and fits_dense(array.shape, array.data.dtype):
        return None
    if (pair := _on_common_slots(array, other)) is None:
        return None
    # A planned array has no padding, so holds zeros where only the other has entries.
    differ = not isinstance(other, Storage) or not array.is_aligned(other)
    blanks = pair[0].pattern is not None and differ
    a, b = (derived_from(x, [array, other], blanks=blanks) for x in pair)
    return a, b


def _on_common_slots(array: Storage, other: Operand) -> tuple[Storage, Storage] | None:
    if is_zero(other):
        return array, _empty_like(array)
    if not isinstance(other, Storage) or other.shape != array.shape:
        return None
    if are_planned([array, other]):
        common = union([array, other])
        a, b = (common.holding(sample_all(x, common)) for x in (array, other))
        return a, b
    a, b = array.unplanned(), other.unplanned()
    if (a.n_batch, a.sparse_shape) != (b.n_batch, b.sparse_shape) or not a.sparse_shape:
        a, b = a.flattened(), b.flattened()
    slots = max(a.slots, b.slots)
    if a.slots != b.slots:
        # Core joins a loop's carry again until its structure stops changing. Rounding
        # up to a power of two lets a growing one reach the array's size in few tries.
        rounded = min(1 << (slots - 1).bit_length(), math.prod(a.sparse_shape))
        slots = max(slots, rounded)
        block_bytes = math.prod(a.dense_shape) * a.data.dtype.itemsize
        entry_bytes = block_bytes + 4 * len(a.sparse_shape)
        added = math.prod(a.batch_shape) * (slots - max(a.slots, b.slots))
        check_bytes(
            2 * added * entry_bytes,
            f"grow a sparse carry or branch result to {slots:,} entries",
            "Call `.plan()` on the operands, so that a sum keeps only distinct entries",
        )
    return _padded(a, slots), _padded(b, slots)


def fit_into(array: Storage, like: Storage) -> Storage | None:
    """The distinct entries, in as many slots as `like` has. Too few is an error."""
    if like.pattern is not None or not like.sparse_shape:
        return None
    if array.may_have_blanks and not like.may_have_blanks:
        return None
    array = array.unplanned()
    array = array.flattened() if like.data.ndim == 1 else array
    if (array.n_batch, array.sparse_shape) != (like.n_batch, like.sparse_shape):
        return None
    if array.slots <= like.slots:
        return _padded(array, like.slots)

    def member(data: jax.Array, indices: jax.Array) -> tuple[jax.Array, ...]:
        first = leaders(from_matrix(indices, array.sparse_shape))
        live = first == jnp.arange(array.slots, dtype=np.int32)
        slots = jnp.where(live, jnp.cumsum(live, dtype=np.int32) - 1, like.slots)
        data = sum_by(slots, sum_by(first, data, array.slots), like.slots)
        padding = padding_row(array.sparse_shape, 2)
        indices = sum_by(slots, indices - padding, like.slots) + padding
        return data, indices, live.sum()

    for _ in range(array.n_batch):
        member = jax.vmap(member)
    data, indices, needed = member(array.data, array.slot_indices())
    data, indices = raise_if(
        (data, indices),
        (needed > like.slots).any(),
        f"A loop's sparse carry has outgrown its room of {like.slots:,} entries. Start "
        "it from an array with a larger `nse`, or call `.plan()` on the operands.",
    )
    return array._replace(data=data, indices=indices)


def _empty_like(array: Storage) -> Storage:
    """Zero, in the array's structure."""
    empty = array.holding(jnp.zeros(array.data.shape, array.data.dtype))
    if array.indices is None:
        return empty
    padding = np.array(array.sparse_shape, np.int32)
    return empty._replace(indices=jnp.broadcast_to(padding, array.indices.shape))


def _padded(array: Storage, slots: int) -> Storage:
    if slots == array.slots:
        return array
    assert array.indices is not None
    shape = (*array.batch_shape, slots - array.slots)
    zeros = jnp.zeros_like(array.data, shape=shape + array.dense_shape)
    padding = np.array(array.sparse_shape, np.int32)
    padding = jnp.broadcast_to(padding, shape + padding.shape)
    return array._replace(
        data=jnp.concatenate([array.data, zeros], array.n_batch),
        indices=jnp.concatenate([array.indices, padding], array.n_batch),
    )


def to_tangent(array: Storage, data: jax.Array, cotangent: bool) -> Storage:
    """The array that the (co)tangent of the values stands for."""
    if not cotangent:
        return array.holding(data)
    # Duplicates each get their position's whole cotangent, so only one may count.
    return array.holding(masked(array.merged()[1], data))


def from_tangent(
    array: Storage, tangent: Operand | Overlay, cotangent: bool
) -> Storage:
    """The (co)tangent of the values: the given one, read at the array's positions."""
    if cotangent:
        return array.holding(sample_all(tangent, array))
    if isinstance(tangent, Storage) and tangent.is_aligned(array):
        return array.holding(tangent.data)
    live = _unless_outside(array.merged()[1], array, tangent)
    return array.holding(masked(live, sample(tangent, array)))


def _unless_outside(
    live: Index | None, array: Storage, tangent: Operand | Overlay
) -> Index | None:
    """`live`, unless a custom rule's tangent may be non-zero where there is no entry.

    We can keep a tangent only at the entries. A true derivative is zero elsewhere, but
    a straight-through estimator's is not.
    """
    entries = array.positions()
    if entries.is_known and array.distinct() == math.prod(array.shape):
        return live
    if not isinstance(tangent, Storage):
        raise TypeError(_DROPPED_TANGENT)
    wanted = tangent.positions()
    outside = (wanted.valid & (find(entries, wanted) == entries.length)).any()
    if is_traced(outside):
        live = jnp.ones(array.data.shape, bool) if live is None else live
        return raise_if(live, outside, _DROPPED_TANGENT)
    if outside:
        raise TypeError(_DROPPED_TANGENT)
    return live


_DROPPED_TANGENT = (
    "A function with a custom derivative returns a BCOO, but its rule gives a tangent "
    "that may be non-zero where that stores no entry. Put `grad` or `jvp` inside "
    "`quaxify`, or give the function dense operands."
)


def index_in_steps(
    array: Storage, index: object
) -> list[tuple[slice | np.ndarray, ...]] | None:
    """Turn `a[np.ix_(rows, cols)]` into `a[rows][:, cols]`, which stays sparse."""
    if type(index) is not tuple or not 2 <= len(index) <= len(array.shape):
        return None
    steps, shape = [], list(array.shape)
    for axis, part in enumerate(index):
        if not isinstance(part, np.ndarray | jax.Array) or part.dtype.kind not in "iu":
            return None
        # It must run along its own axis of the result alone.
        trailing = (part.size, *[1] * (len(index) - axis - 1))
        own = [(1,) * lead + trailing for lead in range(axis + 1)]
        known = quax.known_constant(part) if is_traced(part) else np.asarray(part)
        if part.shape not in own:
            return None
        if known is not None:
            steps.append((*[slice(None)] * axis, known.ravel()))
        shape[axis] = part.size
    if len(steps) < len(index):
        check_bytes(
            math.prod(shape) * array.data.dtype.itemsize,
            f"take a dense block of shape {tuple(shape)} of a BCOO, at traced indices",
            "Use NumPy indices, which keep the block sparse, or `take_rows`",
        )
        return None
    return steps
