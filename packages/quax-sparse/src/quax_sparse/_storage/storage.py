"""What a sparse array holds, planned or not, in the one form that the rules work on.

Words used throughout this package:

- An *entry* is a stored value with its position. All other elements are *implicit*.
- A *slot* is a place in `data`. It is *occupied* if it holds an entry.
- An array is *planned* if its positions are a static `Pattern`, and *unplanned* if they
  are a leaf. Positions are *known* if we can read them while tracing.
- An unoccupied slot is *padding*: its indices are out of range. Only unplanned arrays
  have it.
- *Duplicates* are entries at one position, which add up. Only unplanned arrays have
  them. The first is their *leader*, and is *live* once it holds their sum.
- A *blank* is a stored zero that stands for no entry. A traced mask leaves these, since
  it cannot change a pattern. Only `softmax` and `sampled_matmul` tell the difference.
- The *background* is the implicit elements' value: zero, except in an `Overlay`.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .._index.arrays import (
    Index,
    Shape,
    behind_barrier,
    in_range,
    masked,
    namespace,
    on_device,
    on_host,
)
from .._index.positions import Positions, from_matrix, leaders
from .._index.sums import is_long, sum_by
from .._pattern import Pattern

T = TypeVar("T")
Background = np.generic | jax.Array
Leaves = tuple[jax.Array, jax.Array | None]
"""The first two fields of a `Storage`."""


class Storage(NamedTuple):
    """The fields of a `BCOO`.

    Attributes:
        data: Of shape (*batch, slots, *dense). Padding may hold anything.
        indices: Of shape (*batch, slots, sparse axes); `None` if planned.
        pattern: `None` unless planned. The batch shares it, and no axis is dense.
        sparse_shape: The lengths of the sparse axes.
        may_have_blanks: Whether a stored zero may be a blank.
        is_implied: Whether it comes from `jnp.eye` and plain arrays alone, so that the
            user takes it for a plain array.
    """

    data: jax.Array
    indices: jax.Array | None
    pattern: Pattern | None
    sparse_shape: Shape
    may_have_blanks: bool = False
    is_implied: bool = False

    @staticmethod
    def planned(data: jax.Array, pattern: Pattern) -> "Storage":
        """Values for the slots of a pattern."""
        return Storage(data, None, pattern, pattern.shape)

    @property
    def n_batch(self) -> int:
        """The number of leading axes along which the leaves are stacked."""
        return self.data.ndim - 1 if self.indices is None else self.indices.ndim - 2

    @property
    def batch_shape(self) -> Shape:
        """The lengths of the batch axes."""
        return self.data.shape[: self.n_batch]

    @property
    def dense_shape(self) -> Shape:
        """The shape of the block that each entry holds."""
        return self.data.shape[self.n_batch + 1 :]

    @property
    def shape(self) -> Shape:
        """The shape of the array."""
        return self.batch_shape + self.sparse_shape + self.dense_shape

    @property
    def slots(self) -> int:
        """The length of the axis that lists the entries."""
        return self.data.shape[self.n_batch]

    def holding(self, data: jax.Array) -> "Storage":
        """The same positions with other values."""
        return self._replace(data=data.reshape(self.data.shape))

    def map_leaves(self, function: Callable[[jax.Array], jax.Array]) -> "Storage":
        """Apply a function to the values and to any indices, as along batch axes."""
        indices = None if self.indices is None else function(self.indices)
        return self._replace(data=function(self.data), indices=indices)

    def is_aligned(self, other: "Storage") -> bool:
        """Whether the two are known to have the same position in every slot."""
        return (
            self.indices is other.indices
            and self.pattern is other.pattern
            and self.shape == other.shape
        )

    def slot_indices(self) -> jax.Array:
        """A row of indices for each slot. A planned array's have no batch axes."""
        if self.pattern is not None:
            return behind_barrier(self.pattern.indices)
        assert self.indices is not None
        return behind_barrier(self.indices)

    def coordinates(self) -> list[Index]:
        """For each axis, the coordinates of `data`, shaped to broadcast to it."""
        return self._coordinates(self.slot_indices())

    def _coordinates(self, indices: Index) -> list[Index]:
        grid = np.indices((*self.batch_shape, 1, *self.dense_shape), np.int32, True)
        trailing = (1,) * len(self.dense_shape)
        sparse = [
            indices[..., axis].reshape(indices.shape[:-1] + trailing)
            for axis in range(len(self.sparse_shape))
        ]
        return [*grid[: self.n_batch], *sparse, *grid[self.n_batch + 1 :]]

    def occupied(self) -> jax.Array | None:
        """Which of `data` is not padding; `None` if all is."""
        if self.pattern is not None:
            return None
        inside = in_range(self.slot_indices(), self.sparse_shape)
        occupied = inside.reshape(inside.shape + (1,) * len(self.dense_shape))
        return jnp.broadcast_to(occupied, self.data.shape)

    def positions(self) -> Positions:
        """The position of each of `data.ravel()`, on the host if it is known."""
        if self.pattern is not None and not self.n_batch:
            return self.pattern.positions
        if self.pattern is None:
            assert self.indices is not None
            indices = on_host(self.indices)
        else:
            indices = self.pattern.coords.T
        if self.data.ndim == 1:
            return from_matrix(indices, self.shape)
        xp = namespace(indices)
        coords = [
            xp.broadcast_to(c, self.data.shape) for c in self._coordinates(indices)
        ]
        valid = np.ones(self.data.size, bool)
        return Positions(tuple(c.ravel() for c in coords), valid, self.shape).inside()

    def flattened(self) -> "Storage":
        """The same array with every axis sparse."""
        if self.data.ndim == 1:
            return self
        if self.pattern is None:
            return listed(self.data.ravel(), self.positions())
        pattern = remembered([self], "flattened", lambda: Pattern.of(self.positions()))
        return Storage.planned(self.data.ravel(), pattern)

    def unplanned(self) -> "Storage":
        """The same array with its indices as a leaf."""
        if self.pattern is None:
            return self
        indices = self.pattern.indices
        indices = on_device(np.broadcast_to(indices, self.batch_shape + indices.shape))
        return self._replace(indices=indices, pattern=None)

    def merged(self) -> tuple[jax.Array, Index | None]:
        """`data` with duplicates summed into the first of them, and which those are.

        The indices stay as they are, so that a result stays aligned with its operand.
        """
        if self.pattern is not None:
            return self.data, None
        first = leaders(self.positions())
        live = first == namespace(first).arange(self.data.size, dtype=np.int32)
        if namespace(live) is np and live.all():
            return self.data, None
        data, shape = sum_by(first, self.data.ravel(), self.data.size), self.data.shape
        return data.reshape(shape), behind_barrier(live).reshape(shape)

    def distinct(self) -> int:
        """How many positions are stored. The indices must be known."""
        if self.pattern is not None:
            return self.data.size
        first = leaders(self.positions())
        return int(np.count_nonzero(first == np.arange(len(first))))

    def _merged_by_member(self) -> jax.Array:
        """The data of `merged`, leaving each member of a batch on its own device."""

        assert self.indices is not None

        def member(data: jax.Array, indices: jax.Array) -> jax.Array:
            first = leaders(from_matrix(on_host(indices), self.sparse_shape))
            return sum_by(first, data, self.slots)

        for _ in range(self.n_batch):
            member = jax.vmap(member)
        return member(self.data, self.indices)

    def without_duplicates(self) -> "Storage":
        """The same array with every axis sparse, and padding in place of duplicates."""
        if self.pattern is not None:
            return self.flattened()
        positions = self.positions()
        first = leaders(positions)
        live = first == namespace(first).arange(self.data.size, dtype=np.int32)
        data = self.data.reshape(-1)
        if namespace(live) is not np or not live.all():
            data = sum_by(first, data, self.data.size)
        return listed(data, positions._replace(valid=live))

    def unique(self) -> "Storage":
        """`without_duplicates`, except that a planned array keeps its batch axes."""
        return self if self.pattern is not None else self.without_duplicates()

    def stored_mask(self) -> "Storage":
        """A boolean array that is true at every entry, even one that holds zero."""
        return self.holding(jnp.ones_like(self.data, dtype=bool))

    def dense(self) -> jax.Array:
        """The whole array."""
        data = masked(self.occupied(), self.data)
        zeros = jnp.zeros_like(data, shape=self.shape)
        if not math.prod(self.shape) or not data.size:
            return zeros
        if not self.sparse_shape:
            return data.sum(axis=self.n_batch, dtype=data.dtype)
        if self.pattern is None and is_long(self.slots, data.dtype):
            data = self._merged_by_member()
        coords = [jnp.broadcast_to(c, data.shape) for c in self.coordinates()]
        at = zeros.at[tuple(coords)]
        combine = at.max if data.dtype == bool else at.add
        return combine(data, mode="drop", wrap_negative_indices=False)


class Overlay(NamedTuple):
    """Entries, and the one value that every other element has.

    `cos(a)` is one: the cosines of the entries of `a`, and a background of one.

    Attributes:
        background: A NumPy scalar if it is known, else a JAX one. After a sum with a
            row or a column, it is an array that broadcasts as that did.
    """

    stored: Storage
    background: Background

    @property
    def shape(self) -> Shape:
        """The shape of the array."""
        return self.stored.shape

    @property
    def is_known(self) -> bool:
        """Whether the background is known while tracing."""
        return isinstance(self.background, np.generic)

    def simplified(self) -> "Overlay | Storage":
        """The entries alone, if the background is known to be zero."""
        return self.stored if self.is_known and self.background == 0 else self


Operand = Storage | jax.Array
"""What a rule gets. A plain operand may also be a NumPy array or a Python number."""


def listed(data: jax.Array, positions: Positions) -> Storage:
    """An unplanned array of these entries."""
    return Storage(data, on_device(positions.matrix()), None, positions.shape)


def storages(operands: Sequence[object]) -> list[Storage]:
    """The entries of those operands that are not plain."""
    stored = (x.stored if isinstance(x, Overlay) else x for x in operands)
    return [x for x in stored if isinstance(x, Storage)]


def derived_from(out: Any, operands: Sequence[object], *, blanks: bool = False) -> Any:
    """A result, marked as its operands are, and as having `blanks` of its own."""
    if isinstance(out, Overlay):
        return out._replace(stored=derived_from(out.stored, operands, blanks=blanks))
    if not isinstance(out, Storage):
        return out
    arrays = storages(operands)
    return out._replace(
        may_have_blanks=blanks or any(x.may_have_blanks for x in (out, *arrays)),
        is_implied=all(x.is_implied for x in arrays),
    )


def are_planned(operands: Sequence[Storage]) -> bool:
    """Whether every operand's pattern is static."""
    return all(operand.pattern is not None for operand in operands)


def remembered(
    operands: Sequence[Storage], key: Hashable, compute: Callable[[], T]
) -> T:
    """`compute()`, cached on the operands' patterns if they are all planned."""
    owner = operands[0].pattern
    if owner is None or not are_planned(operands):
        return compute()
    layouts = tuple((operand.pattern, operand.batch_shape) for operand in operands)
    return owner.derived((key, layouts), compute)


class Wrapper:
    """A base of the Values that hold a `Storage` or an `Overlay`."""

    def _contents(self) -> Storage | Overlay:
        raise NotImplementedError


def unwrap(x: Any) -> Any:
    """What one of our Values stores; anything else as it is."""
    kind = type(x)
    return kind._contents(x) if issubclass(kind, Wrapper) else x
