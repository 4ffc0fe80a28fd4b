"""Reading and writing some entries of a mixed array.

Constant indices say which units are read or written. A traced index could point at any
entry along its axis, so all of those must have one dimension.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax.core
import numpy as np
from jax import lax
from jax.extend.core import Primitive

import quax

from ..._convert.conversion import check_linear, common_unit
from ..._quantity.value import result
from ..._types import Result
from ..._unit import errors
from ..._unit.mixed import Entries, Entry, Units, each, label_from, mapped, ranked
from ..._unit.token import ONE
from ..selection import applies_function
from .elementwise import plan
from .shape import sliced
from .table import MixedOperation, Operand, mixed_rule

_TRACED = "indexing by an array that is not a constant"
_MODES = lax.GatherScatterMode


def _starts(
    x: Operand, indices: Sequence[Operand], sizes: Sequence[int]
) -> list[slice | None]:
    """The slice that a dynamic one takes along each axis; `None` where unknown."""
    slices = []
    for index, size, whole in zip(indices, sizes, x.shape, strict=True):
        start = 0 if size == whole else quax.known_constant(index.given)
        start = None if start is None else min(max(int(start), 0), whole - size)
        slices.append(None if start is None else slice(start, start + size))
    return slices


@mixed_rule("dynamic_slice")
def _dynamic_slice(op: MixedOperation) -> Result:
    x, *indices = op.operands
    # Where the units do not vary, the index does not matter, and is not asked for.
    sizes = [
        s if n > 1 else w
        for s, n, w in zip(op.params["slice_sizes"], x.codes.shape, x.shape)
    ]
    slices = _starts(x, indices, sizes)
    x = x.merged([axis for axis, s in enumerate(slices) if s is None], _TRACED)
    return result(op.bind(x), label_from(x.table, sliced(x.codes, slices)))


def _indices(indices: Operand, axes: Sequence[int]) -> tuple[np.ndarray, list[int]]:
    """Indices into these axes, with 0 for any that is traced; and the traced axes."""
    where, traced = np.zeros(indices.shape, np.int32), []
    for k, axis in enumerate(axes):
        if (column := quax.known_constant(indices.given, column=k)) is None:
            traced.append(axis)
        else:
            where[..., k] = np.clip(column.astype(float), -1, 2**31 - 1)
    return where, traced


@mixed_rule("gather")
def _gather(op: MixedOperation) -> Result:
    (x, indices), params = op.operands, op.params
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    if params["mode"] == _MODES.FILL_OR_DROP and params["fill_value"] is not None:
        if (fill := quax.known_fill(params["fill_value"])) is None:
            return NotImplemented
        if 0.0 in fill:
            check_linear(x.label, op.name)
    cut = [a for a, n in enumerate(x.codes.shape) if n > 1 and sizes[a] < x.shape[a]]
    if cut:
        where, traced = _indices(indices, numbers.start_index_map)
        x = x.merged(set(cut) & set(traced), _TRACED)
        if set(cut) - set(traced):
            with jax.core.eval_context():
                # The units cannot vary along a symbolic axis of `jax.export`.
                fixed = [type(n) is int for n in x.shape]
                sizes = [n if flag else 1 for n, flag in zip(sizes, fixed)]
                shape = [n if flag else 1 for n, flag in zip(x.shape, fixed)]
                full = np.broadcast_to(x.codes, shape)
                codes = lax.gather(full, where, numbers, sizes, mode=_MODES.CLIP)
            return result(op.bind(x), label_from(x.table, codes))
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = dict(zip(numbers.offset_dims, x.codes.squeeze(dropped).shape))
    ndim = len(numbers.offset_dims) + len(indices.shape) - 1
    codes = x.codes.reshape([kept.get(axis, 1) for axis in range(ndim)])
    return result(op.bind(x), label_from(x.table, codes))


_Location = tuple[Sequence[int], Callable[[np.ndarray], np.ndarray]]


@dataclasses.dataclass(frozen=True)
class _Window:
    """Where in a buffer the entries of an update go.

    Attributes:
        axes: For each axis of the update, the buffer's axis that it covers whole, or
            `None` if it goes to places that the indices choose.
        locate: Gives the buffer's axes whose indices are traced, and a function that
            finds the flat position of each entry of the update, with -1 for one that
            is dropped, in a buffer whose traced axes have size 1.
    """

    axes: Sequence[int | None]
    locate: Callable[[], _Location | None]


def _positions(shape: tuple[int, ...]) -> np.ndarray:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


@mixed_rule("dynamic_update_slice")
def _update_slice(op: MixedOperation) -> Result:
    x, update, *indices = op.operands

    def locate() -> _Location | None:
        slices = _starts(x, indices, update.shape)
        traced = [axis for axis, s in enumerate(slices) if s is None]
        if any(update.shape[axis] != 1 for axis in traced):
            return None
        return traced, lambda positions: positions[tuple(s or slice(1) for s in slices)]

    axes = [a if n == x.shape[a] else None for a, n in enumerate(update.shape)]
    x, update, label = _write(lax.min_p, x, update, _Window(axes, locate))
    return result(op.bind(x, update), label)


@mixed_rule("scatter", "scatter-add", "scatter-max", "scatter-min", "scatter-sub")
def _scatter(op: MixedOperation) -> Result:
    (x, indices, update), numbers = op.operands, op.params["dimension_numbers"]
    if applies_function(op.name, op.params):
        return NotImplemented
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    kept = [a for a in range(len(x.shape)) if a not in dropped]
    windows = dict(zip(numbers.update_window_dims, kept))

    def locate() -> _Location | None:
        where, traced = _indices(indices, numbers.scatter_dims_to_operand_dims)
        sizes = {axis: update.shape[a] for a, axis in windows.items()}
        sizes = [sizes.get(axis, 1) for axis in range(len(x.shape))]
        if any(sizes[axis] != 1 for axis in traced):
            return None
        reading = lax.GatherDimensionNumbers(
            numbers.update_window_dims,
            numbers.inserted_window_dims,
            numbers.scatter_dims_to_operand_dims,
            numbers.operand_batching_dims,
            numbers.scatter_indices_batching_dims,
        )
        mode = _MODES.CLIP if op.params["mode"] == _MODES.CLIP else _MODES.FILL_OR_DROP

        def find(positions: np.ndarray) -> np.ndarray:
            with jax.core.eval_context():
                found = lax.gather(
                    positions, where, reading, sizes, mode=mode, fill_value=-1
                )
            return np.asarray(found)

        return traced, find

    axes = [
        windows[a] if a in windows and n == x.shape[windows[a]] else None
        for a, n in enumerate(update.shape)
    ]
    like = lax.add_p if op.name in ("scatter-add", "scatter-sub") else lax.min_p
    if like is lax.add_p:
        check_linear(update.label, op.name)
    x, update, label = _write(like, x, update, _Window(axes, locate))
    return result(op.bind(x, indices, update), label)


@mixed_rule("scatter-mul")
def _scale_entries(op: MixedOperation) -> Result:
    x, indices, factors = op.operands
    check_linear(x.label, op.name)
    factors = factors.to(ONE, "a factor of `.at[...].multiply`")
    return result(op.bind(x, indices, factors), x.label)


def _write(
    like: Primitive, x: Operand, update: Operand, window: _Window
) -> tuple[Operand, Operand, Units]:
    """A buffer and an update in the units where they meet, and the result's label.

    They meet as the operands of the elementwise primitive `like` do.
    """
    chosen = [a for a in range(len(x.shape)) if a not in window.axes]
    loose = [a for a, axis in enumerate(window.axes) if axis is None]
    varies = any(x.codes.shape[a] > 1 for a in chosen) or any(
        update.codes.shape[a] > 1 for a in loose
    )
    # A buffer of infinities or NaNs takes its units from the first update, throughout.
    is_placeholder = x.fill is not None and 0.0 not in x.fill
    needs_targets = (varies or None in x.table) and not is_placeholder
    if needs_targets and 0 not in update.shape and (found := window.locate()):
        traced, find = found
        shape = tuple(1 if axis in traced else n for axis, n in enumerate(x.shape))
        if set(chosen) - set(traced):
            x = x.merged(traced, _TRACED)
            return _write_at(like, x, update, find(_positions(shape)), shape)
    x, update = x.merged(chosen, _TRACED), update.merged(loose, _TRACED)
    sizes = dict(zip(window.axes, update.codes.shape))
    spread = update.codes.reshape([sizes.get(a, 1) for a in range(len(x.shape))])
    ours, theirs, label = _meet(like, x, update, label_from(update.table, spread))
    table, codes = ranked(theirs, len(x.shape))
    back = codes.reshape([1 if a is None else codes.shape[a] for a in window.axes])
    return x.to(ours), update.to(label_from(table, back)), label


def _write_at(
    like: Primitive,
    x: Operand,
    update: Operand,
    targets: np.ndarray,
    shape: tuple[int, ...],
) -> tuple[Operand, Operand, Units]:
    """As `_write`, with each entry's position known in a buffer of this shape."""
    codes, arrivals = np.broadcast_to(update.codes, targets.shape), []
    for code, unit in enumerate(update.table):
        hit = np.zeros(math.prod(shape) + 1, np.uint8)
        hit[targets[codes == code]] = 1
        arrivals.append(label_from([None, unit], hit[:-1].reshape(shape)))
    written = np.zeros(math.prod(shape) + 1, np.uint8)
    written[targets] = 1
    flags = Entries([False, True], written[:-1].reshape(shape))
    ours, theirs, label = _meet(like, x, update, mapped(_common, *arrivals), flags)
    table, codes = ranked(theirs, len(x.shape))
    back = np.broadcast_to(codes, shape).ravel()[targets].astype(int)
    # An entry that is dropped stays as it is.
    back = np.where(targets < 0, len(table) + update.codes.astype(int), back)
    return x.to(ours), update.to(label_from([*table, *update.table], back)), label


def _common(*entries: Entry) -> Entry:
    pairs = [(unit, None) for unit in entries if unit is not None]
    return common_unit(pairs, "writing twice to one entry") if pairs else None


_EVERYWHERE = Entries([True], np.zeros((), np.uint8))


def _meet(
    like: Primitive,
    x: Operand,
    update: Operand,
    arriving: Units,
    written: Entries[bool] = _EVERYWHERE,
) -> tuple[Units, Units, Units]:
    """The labels of the buffer, the update and the result, at the buffer's shape."""
    ask = functools.partial(plan, MixedOperation(like, [x, update], {}))

    def meet(old: Entry, new: Entry, is_written: bool) -> tuple[Entry, Entry, Entry]:
        if not is_written:
            return old, new, old
        has_fill = x.fill is not None or update.fill is not None
        if old and new and not has_fill and old.dimension != new.dimension:
            raise errors.incompatible(old, new, "writing into an array")
        (ours, theirs), unit, _ = ask(old, new)
        return ours, theirs, unit

    table, codes = each(meet, x.label, arriving, written)
    ours, theirs, label = (label_from(column, codes) for column in zip(*table))
    return ours, theirs, label
