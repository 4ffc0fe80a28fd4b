"""Applying one rearrangement to each of a LoraArray's arrays."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax import lax

from .._array import RANK, LoraArray, labels_of, parts_of, to_dense
from .._base.contract import Labelled
from .._base.value import Weight, replace


def rebuild(
    w: LoraArray, base: Weight, roles: str, change: Callable[[Labelled], Labelled]
) -> LoraArray:
    """A LoraArray on `base`, whose other arrays are those of `w` after `change`.

    `change` labels its result with the new weight's axes, in any order. It may
    leave out axes of size 1, or keep them where the part has no such axis.
    """
    fields: dict[str, Any] = {}
    for name, part in parts_of(w).items():
        changed, wanted = change(part), labels_of(name, roles)
        fields[name] = _without(changed, set(changed.labels) - set(wanted)).along(
            wanted
        )
    return with_parts(w, base, roles, fields)


def with_parts(
    w: LoraArray, base: Weight, roles: str, fields: dict[str, Any]
) -> LoraArray:
    if w.seed is not None:
        w = replace(w, seed_depth=w.seed_depth + fields["seed"].ndim - w.seed.ndim)
    return replace(w, base=base, trailing_roles=roles.lstrip("b"), **fields)


def _without(x: Labelled, labels: set[Hashable]) -> Labelled:
    if not labels:
        return x
    array = lax.squeeze(x.array, [x.labels.index(label) for label in labels])
    return Labelled(array, tuple(label for label in x.labels if label not in labels))


def pick(part: Labelled, per_axis: Any, for_rank: Any) -> list[Any]:
    """For each axis of a part, its entry in a list over the weight's axes."""
    return [for_rank if axis == RANK else per_axis[axis] for axis in part.labels]


def unless_vector(w: LoraArray) -> LoraArray | jax.Array:
    """`w`, or its values if it is a row or column, which has no factored form."""
    return w if {"i", "o"} <= set(w.trailing_roles) else to_dense(w)
