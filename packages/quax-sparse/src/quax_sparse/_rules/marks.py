"""What a result inherits besides its entries: see the last two fields of `Storage`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import quax

from .._index.arrays import is_traced
from .._index.limit import fits_dense
from .._storage.alignment import is_zero
from .._storage.storage import Operand, Overlay, Storage, derived_from, storages

_STORING = {
    "concatenate": slice(None),
    "stack": slice(None),
    "dynamic_update_slice": slice(1, 2),
    **dict.fromkeys(["scatter", "scatter-add", "scatter-sub"], slice(2, 3)),
}
"""For each primitive that stores every element of a dense operand, those operands."""

_SCALING = {
    **dict.fromkeys(["and", "dot_general", "mul"], slice(None)),
    "scatter-mul": slice(2, 3),
}
"""The same for the primitives that multiply entries by a dense operand's elements."""

_SETTLING = {"sparse_sampled_matmul", "sparse_softmax"}
"""These check that their operand has no blank, so their result has none."""

LARGE = 2**20
"""From this many elements on, `jnp.eye` is sparse, and a dense block is costly."""


def as_result(out: Any, name: str, operands: Sequence[Operand | Overlay]) -> Any:
    """What a primitive's rule returned, with its marks."""
    if not (arrays := storages([out])):
        return out
    if name == "select_n":  # Zeros in the mask only choose.
        which, *cases = operands
        masks = [x._replace(may_have_blanks=False) for x in storages([which])]
        return derived_from(out, [*masks, *cases])
    out = derived_from(out, operands, blanks=_leaves_blanks(name, arrays[0], operands))
    return out._replace(may_have_blanks=False) if name in _SETTLING else out


def _leaves_blanks(
    name: str, out: Storage, operands: Sequence[Operand | Overlay]
) -> bool:
    # The result of a test, such as `a > 0`, is false at some entries.
    is_test = out.data.dtype == bool and name != "sparse_stored"
    if is_test and any(x.data.dtype != bool for x in storages(operands)):
        return True
    # A boolean mask is cast before it is multiplied.
    if name == "convert_element_type":
        (source,) = storages(operands)
        return source.data.dtype == bool and _may_store_zero(source.data)
    if name == "scatter-mul" and is_zero(operands[2]):
        return True
    # As in `a - triu(a)`, one operand may cancel or cap a part of the other.
    if name in ("max", "min", "sub") and len(pair := storages(operands)) == 2:
        return not pair[0].is_aligned(pair[1])
    if name in _STORING:
        return any(map(_may_store_zero, operands[_STORING[name]]))
    for x in operands[_SCALING.get(name, slice(0))]:
        if isinstance(x, Overlay):
            if not x.stored.is_aligned(out):  # As in `a * (1 - eye)`.
                return True
        elif math.prod(np.shape(x)) > 1 and _may_store_zero(x):
            return True
    return False


def _may_store_zero(x: Operand | Overlay) -> bool:
    """Whether a dense operand may have some elements that are zero."""
    if isinstance(x, Storage) or quax.known_literal(x) is not None:
        return False
    x = quax.unbroadcast(x)
    if is_traced(x) or not getattr(x, "is_fully_addressable", True):
        return True
    return not np.all(np.asarray(x))


def is_better_dense(name: str, operands: Sequence[Operand]) -> bool:
    """Whether implied operands should be plain for this primitive.

    A plain array is faster beside a large dense block, and needs no checks at run time
    for traced indices.
    """
    if not all(fits_dense(x.shape, x.data.dtype) for x in storages(operands)):
        return False
    plain = [x for x in operands if not isinstance(x, Storage) and not is_zero(x)]
    if name in _STORING and any(math.prod(np.shape(x)) >= LARGE // 2 for x in plain):
        return True
    return name.startswith(("gather", "scatter", "dynamic_")) and any(
        jax.typeof(x).dtype.kind in "iu"
        and is_traced(x)
        and quax.known_constant(x) is None
        for x in plain
    )
