"""Keeping a mixed label right when JAX reshapes the magnitude outside `quaxify`.

`vmap` and `scan` take a Quantity apart, slice or stack its leaf, and put it together
again under the old label. A label broadcasts from the last axis, so adding or removing
a leading axis needs no change, and if the units varied along that axis they no longer
fit. But `vmap` and `tree.map` can use any axis, and a square array would still fit. So
we look at each mixed Quantity as it is put together.

Where two axes have one size, the shapes do not show which is new, and JAX tells an
unflattening function nothing else. We then read the axis from the frames of `vmap` or
`scan`. Refusing would fail whenever a batch is as long as the state vector.
"""

import inspect
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import jax
import numpy as np
import pint

import quax

from .._unit import errors
from .._unit.mixed import Mixed, Units, label_from, ranked
from .._unit.token import ONE


class FollowsMagnitude:
    """A descriptor for `Quantity._unit`, which lets us see each unflattening.

    Equinox sets the magnitude and then the label, so here we can compare the two.
    """

    def __set__(self, quantity: object, label: Units) -> None:
        fields = quantity.__dict__
        if type(label) is Mixed:
            label = _following(label, fields["magnitude"])
        fields["_unit"] = label


def _following(label: Mixed, leaf: Any) -> Mixed:
    old = label.shape
    new = None if quax.is_value(leaf) else getattr(leaf, "shape", None)
    if type(new) is not tuple or new == old:
        return label
    if old is None or label.codes.ndim > len(old):
        return label.on(new)
    table, codes = ranked(label, len(old))
    if len(new) == len(old) - 1 and (axis := _lost_axis(leaf, old, codes)) is not None:
        if codes.shape[axis] > 1:
            raise _sliced(label, codes, axis)
        codes = codes.squeeze(axis)
    elif len(new) == len(old) + 1:
        codes = np.expand_dims(codes, _stacked_axis(old, new, codes))
    moved = label_from(table, codes, label.exposed)
    assert type(moved) is Mixed  # It has the same entries as before.
    return moved.on(new)


def _lost_axis(leaf: Any, old: tuple[int, ...], codes: np.ndarray) -> int | None:
    """The axis that was sliced to make `leaf`; `None` leaves the label as it is."""
    axis = getattr(leaf, "batch_dim", None)
    if type(axis) is int and leaf.val.shape == old:
        return axis
    if _is_transformation():
        return None
    axes = _extra_axes(old, leaf.shape)
    if len(axes) > 1 and any(codes.shape[axis] > 1 for axis in axes):
        raise _ambiguous(old, leaf.shape)
    return axes[0] if axes else None


def _extra_axes(longer: tuple[int, ...], shorter: tuple[int, ...]) -> list[int]:
    """Each axis that one could drop from the first shape to get the second."""
    return [i for i in range(len(longer)) if longer[:i] + longer[i + 1 :] == shorter]


def _ambiguous(old: tuple[int, ...], new: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"The magnitude of a Quantity with several units went from shape {old} to "
        f"{new}, which does not show along which axis the units now lie. Stack or "
        "index the Quantity itself: use `quax.numpy`, and give `jax.tree.map` the "
        "argument `is_leaf=quax.is_value`."
    )


def _stacked_axis(old: tuple[int, ...], new: tuple[int, ...], codes: np.ndarray) -> int:
    """Where a new axis is."""
    is_transformed = _is_transformation()
    # A square result does not show `out_axes`, so we read it from `vmap` itself.
    given = [0] if is_transformed else range(len(new))
    for frame in _library_frames():
        name, names = frame.f_code.co_name, frame.f_locals
        if name == "vmap_f" and "out_axes" in names:
            given = jax.tree.leaves(names["out_axes"])
        # These two move the new axis afterwards, by a `tree.map` that we cannot see.
        moves = getattr(names.get("self"), "_out_axes", 0) if name == "__call__" else 0
        moves = [getattr(axis, "axis", axis) for axis in jax.tree.leaves(moves)]
        if name == "jacfun" or any(moves):
            raise ValueError(
                "Outside `quax.quaxify`, JAX's Jacobians and `filter_vmap` with "
                "`out_axes` move the entries of a Quantity with several units, and "
                "leave the units behind. Use `quax_units.jacfwd` and its relatives, "
                "or `jax.vmap`."
            )
    axes = {axis % len(new) for axis in given if type(axis) is int}
    axes = [axis for axis in _extra_axes(new, old) if axis in axes]
    if len({np.expand_dims(codes, axis).shape for axis in axes}) > 1:
        if not is_transformed:
            raise _ambiguous(old, new)
        raise ValueError(
            "Cannot tell along which of its `out_axes` `vmap` has stacked a square "
            "Quantity with several units. Give all results the same axis, or put the "
            "`vmap` inside `quax.quaxify`."
        )
    return axes[0] if axes else 0


def _is_transformation() -> bool:
    """Whether the magnitude has changed shape by `vmap`, a loop or Quax itself.

    Those use the first axis, or say which they use. A `tree.map` may use any.
    """
    return any(
        frame.f_code.co_name in ("scan", "vmap_f")
        or "pmap" in frame.f_code.co_qualname
        or frame.f_globals.get("__name__", "").startswith("quax._handlers")
        for frame in _library_frames()
    )


def _library_frames() -> Iterator[FrameType]:
    """The frames of JAX, Equinox and Quax that are putting a Quantity together."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in ("equinox", "jax", "quax"):
            yield frame
        elif package and frame.f_globals is not globals():
            return


def without_first_axis(label: Mixed) -> Units:
    """The label of every slice, if they differ only in where their zeros are."""
    codes = label.codes.astype(int)
    if None in label.table:
        codes[codes == label.table.index(None)] = -1
    top = codes.max(0)
    if ((codes != top) & (codes >= 0)).any():
        raise _sliced(label, label.codes, 0)
    return label_from([*label.table, None], top % (len(label.table) + 1))


def _misfits(label: Mixed, shape: tuple[int, ...]) -> list[int]:
    """The axes of the codes that vary, and that the magnitude has lost or changed."""
    sizes = label.codes.shape
    if len(sizes) > len(shape):
        return [0]
    pairs = enumerate(zip(sizes, shape[len(shape) - len(sizes) :]))
    return [axis for axis, (size, actual) in pairs if size not in (1, actual)]


def fits(label: Mixed, shape: tuple[int, ...]) -> bool:
    """Whether a label broadcasts to a magnitude's shape."""
    return not _misfits(label, shape)


def check_fit(label: Units, shape: tuple[int, ...]) -> None:
    """Raise unless a label broadcasts to a magnitude's shape."""
    if type(label) is Mixed and (axes := _misfits(label, shape)):
        raise _sliced(label, label.codes, axes[0])


def _sliced(label: Mixed, codes: np.ndarray, axis: int) -> pint.DimensionalityError:
    first = np.broadcast_to(codes.take([0], axis), codes.shape)
    at = (codes != first).argmax()
    a, b = label.table[first.flat[at]], label.table[codes.flat[at]]
    index = np.unravel_index(at, codes.shape)[axis]
    return errors.mismatch(
        a or ONE,
        b or ONE,
        f"an array in {label} was sliced along an axis on which its units vary: "
        f"entry 0 is in {a}, and entry {index} in {b}. `scan` cannot do that, and "
        "nor can `vmap` or `jax.tree.map` outside `quax.quaxify`. Index it with "
        "constants, or put the `vmap` inside `quaxify`.",
    )
