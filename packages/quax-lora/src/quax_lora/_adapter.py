"""`Adapter`: what all Values that change a tensor of a base model have in common.

Such a Value holds the tensor as its `base`, which is None in a trainable half. The base
may be another of these Values: of the same adapter, as for LoRA on an embedding that
has new rows, or of an earlier adapter, which is then frozen.

Pickles name the classes here.
"""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard, TypeVar

import equinox as eqx
import numpy as np
from jax.core import ShapedArray

import quax

from ._base.checksum import Checksum
from ._base.types import Array, T, Weight
from ._base.value import Stored, replace


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Note:
    """What the base model was when the adapter was put on it.

    It is static data, so it outlives an optimiser's step. Notes of different bases are
    unequal, or else `jit` would return the one for which it was traced. A note that
    has not seen its base equals any, so that a model matches its `eval_shape`.

    Attributes:
        path: Where the Value that holds this note was.
        checksums: For each path, those of its frozen arrays. None if the Value was
            built by hand.
        ties: For each array or container that is at an earlier path too, that path.
        digest: A hash of the parameters. None where the base was traced, and in a
            trainable half, which may be put on another base.
        statistics: A hash of the batch statistics, if there are some.
        has_moved_statistics: In a trainable half, whether its model had other ones.
        quantised: In a trainable half, the path and format of each quantised weight.
    """

    path: str = ""
    checksums: Mapping[str, list[Checksum]] | None = None
    ties: Mapping[str, str] = dataclasses.field(default_factory=dict)
    digest: int | None = None
    statistics: int | None = None
    has_moved_statistics: bool = False
    quantised: frozenset[tuple[str, str]] = frozenset()

    def __eq__(self, other: object) -> bool:
        # `jit` compares each tensor's note at each call, and a set remembers its hash.
        if not isinstance(other, Note) or hash(self.quantised) != hash(other.quantised):
            return False
        pairs = (self.digest, other.digest), (self.statistics, other.statistics)
        return all(x == y or None in (x, y) for x, y in pairs)

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return f"Note(base={self.digest}, quantised={len(self.quantised)})"


class Constant:
    """An array as static data, which no optimiser can reach."""

    def __init__(self, array: Array) -> None:
        self.array = np.array(array, order="C")
        self.array.flags.writeable = False
        content = f"{array.dtype}{array.shape}".encode() + self.array.tobytes()
        self._digest = hashlib.sha256(content).hexdigest()[:16]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return self._digest


DEFAULTS: dict[str, Any] = {"level": 0, "covered": 0, "tie": None, "note": Note()}


class Adapter(Stored):
    """One tensor's part of an adapter."""

    base: Weight  # None in a trainable half.
    # How many adapters lie under this one.
    level: int = eqx.field(static=True, kw_only=True, default=0, repr=False)
    # How many lie on it and leave this tensor as it is. It is then part of their base.
    covered: int = eqx.field(static=True, kw_only=True, default=0, repr=False)
    # For a tensor that is tied to another: the ends of its own path and the other's.
    tie: tuple[str, str] | None = eqx.field(
        static=True, kw_only=True, default=None, repr=False
    )
    note: Note = eqx.field(static=True, kw_only=True, default=Note(), repr=False)

    def __setstate__(self, state: tuple[int, dict[str, Any]]) -> None:
        version, fields = state
        super().__setstate__((version, DEFAULTS | fields))


A = TypeVar("A", bound=Adapter)


def is_adapter(x: object) -> TypeGuard[Adapter]:
    """Whether `x` is a part of the model's last adapter, the one that trains."""
    return isinstance(x, Adapter) and not x.covered


def depth(leaves: Iterable[object]) -> int:
    """How many adapters a model with these leaves has, one on another."""
    parts = (x for x in leaves if isinstance(x, Adapter))
    return max((x.level + x.covered + 1 for x in parts), default=0)


def own_base(x: Adapter) -> Adapter | None:
    """The base of `x`, if that is one more part of the same adapter."""
    return x.base if isinstance(x.base, Adapter) and x.base.level == x.level else None


def has_own_base(x: Adapter) -> bool:
    return own_base(x) is not None


def under(x: Adapter) -> Weight:
    """The tensor that the adapter of `x` changes."""
    own = own_base(x)
    return x.base if own is None else under(own)


def base_of(x: Weight) -> Weight:
    """What a leaf is without the model's last adapter."""
    if not isinstance(x, Adapter):
        return x
    return replace(x, covered=x.covered - 1) if x.covered else under(x)


def covered(x: T) -> T:
    """A leaf of a model, under a new adapter that leaves it as it is."""
    return replace(x, covered=x.covered + 1) if isinstance(x, Adapter) else x


def rebased(x: A, base: Weight | None) -> A:
    """The same part of an adapter, on another tensor."""
    own = own_base(x)
    return replace(x, base=base if own is None else rebased(own, base))


def root_of(x: Weight) -> Weight:
    """The tensor under all adapters."""
    return root_of(x.base) if isinstance(x, Adapter) else x


def with_root(x: Any, root: Weight) -> Any:
    return replace(x, base=with_root(x.base, root)) if isinstance(x, Adapter) else root


def base_aval(x: Adapter) -> ShapedArray:
    fields = vars(x)
    if any(fields.get(name, x) is None for name in ("base", "a", "b", "value")):
        raise ValueError(
            f"This {type(x).__name__} is one half of a partitioned model. Rejoin the "
            "halves with `quax_lora.combine(trainable, frozen)`, outside `quaxify`."
        )
    return quax.typeof(x.base)
