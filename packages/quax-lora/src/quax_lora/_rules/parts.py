"""Applying one rearrangement to each of a LoraArray's arrays."""

from collections.abc import Callable, Hashable, Sequence

import jax
from jax import lax

from .._array import LoraArray, labels_of, parts_of, to_dense
from .._base.contract import Labelled
from .._base.types import T, Weight
from .._base.value import replace


def rebuild(
    w: LoraArray, base: Weight, roles: str, change: Callable[[Labelled], Labelled]
) -> LoraArray:
    """A LoraArray on `base`, whose other arrays are those of `w` after `change`.

    `change` labels its result with the new weight's axes, in any order. It may
    leave out axes of size 1, or keep them where the part has no such axis.
    """
    fields = {}
    for name, part in parts_of(w).items():
        changed, wanted = change(part), labels_of(name, roles)
        spare = set(changed.labels) - set(wanted)
        fields[name] = _without(changed, spare).along(wanted)
    return with_parts(w, base, roles, fields)


def with_parts(
    w: LoraArray, base: Weight, roles: str, fields: dict[str, jax.Array]
) -> LoraArray:
    if w.seed is not None:
        w = replace(w, seed_depth=w.seed_depth + fields["seed"].ndim - w.seed.ndim)
    return replace(w, base=base, trailing_roles=roles.lstrip("b"), **fields)


def _without(x: Labelled, labels: set[Hashable]) -> Labelled:
    if not labels:
        return x
    array = lax.squeeze(x.array, [x.labels.index(label) for label in labels])
    return Labelled(array, tuple(label for label in x.labels if label not in labels))


def pick(part: Labelled, per_axis: Sequence[T], for_rank: T) -> list[T]:
    """For each axis of a part, its entry in a list over the weight's axes."""
    return [per_axis[x] if isinstance(x, int) else for_rank for x in part.labels]


def unless_vector(w: LoraArray) -> LoraArray | jax.Array:
    """`w`, or its values if it is a row or column, which has no factored form."""
    return w if {"i", "o"} <= set(w.trailing_roles) else to_dense(w)
