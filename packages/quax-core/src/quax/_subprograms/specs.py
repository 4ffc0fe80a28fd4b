"""The static description of an array or a Value that crosses into a sub-program."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Self, TypeVar

import equinox as eqx
import jax

from .._constants.facts import ZERO_OR_NAN, Fact, fact_of, is_fill, portable, remember
from .._constants.lazy import LazyBroadcast
from .._constants.zeros import ALL, NO, Mask, Zeros, note_zeros
from .._jax import _compat
from .._jax._compat import Aval, ShapedArray
from .._values.base import is_static, is_value, same_type, typeof
from .._values.leaves import leaves_of, struct
from .._values.value import Item

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class OperandSpec:
    """Everything about an operand but its data.

    Attributes:
        tree: A Value's tree structure; `None` for a plain array.
        avals: The type of each traceable leaf.
        statics: The position and value of each leaf that JAX cannot trace.
        fact: What is known of the entries.
        zeros: Which entries are zero. Only a loop or a branch that has been refused
            sets this, for another attempt.
    """

    tree: Any
    avals: tuple[ShapedArray, ...]
    statics: tuple[tuple[int, object], ...] = ()
    fact: Fact = None
    zeros: Mask | None = None

    @classmethod
    def of(cls, x: Item) -> Self:
        """The spec of an array or a Value."""
        fact = portable(fact_of(x))
        if not is_value(x):
            return cls(None, (typeof(x),), (), fact)
        leaves, tree = jax.tree.flatten(x)
        statics = tuple((i, y) for i, y in enumerate(leaves) if is_static(y))
        return cls(tree, tuple(map(typeof, leaves_of([x]))), statics, fact)

    @classmethod
    def plain(cls, aval: Any, fact: Fact = None) -> Self:
        """The spec of a plain array."""
        return cls(None, (aval,), (), fact)

    def __hash__(self) -> int:
        return hash((self.tree, self.avals, self.fact))

    @property
    def kind(self) -> type | None:
        """The Value's class; `None` for a plain array."""
        node = None if self.tree is None else self.tree.node_data()
        return None if node is None else node[0]

    def knowing(self, fact: Fact) -> Self:
        """The same structure with another fact, and nothing else known."""
        return dataclasses.replace(self, fact=fact, zeros=None)

    def with_zeros(self, zeros: Zeros) -> Self:
        """The same spec with these zeros, unless it is a fill in any case."""
        mask = None if is_fill(self.fact) else Mask.of(zeros)
        return dataclasses.replace(self, zeros=mask)

    @property
    def known_zeros(self) -> Zeros:
        """The zeros of an operand of this spec: all, if it is a fill of zeros."""
        if is_fill(self.fact) and self.fact <= ZERO_OR_NAN:
            return ALL
        return NO if self.zeros is None else self.zeros.zeros

    def matches(self, other: "OperandSpec") -> bool:
        """Whether the leaves of the one can stand in for those of the other."""
        if self.tree is None or other.tree is None:
            return self.tree is other.tree
        return (
            self.tree == other.tree
            and self.statics == other.statics
            and all(map(_same_leaf_type, self.avals, other.avals))
        )

    def build(self, leaves: Sequence[object]) -> Any:
        """The array or Value of this spec that has these traceable leaves."""
        leaves = list(leaves)
        for position, leaf in self.statics:
            leaves.insert(position, leaf)
        x = leaves[0] if self.tree is None else jax.tree.unflatten(self.tree, leaves)
        if self.zeros is not None:
            note_zeros(x, self.zeros.zeros)
        return remember(x, self.fact)

    def dummy(self) -> Any:
        """A value of this spec whose data means nothing."""
        return self.build([_compat.zeros_like_aval(aval) for aval in self.avals])

    def __str__(self) -> str:
        if self.tree is None:
            return self.avals[0].str_short(short_dtypes=True)
        shown = self.knowing(None).build(list(map(struct, self.avals)))
        return eqx.tree_pformat(shown, width=200, struct_as_array=True)


def _same_leaf_type(a: Aval, b: Aval) -> bool:
    return same_type(a, b) or a == b


def specs_of(items: Iterable[Item]) -> tuple[OperandSpec, ...]:
    """The spec of each array or Value."""
    return tuple(map(OperandSpec.of, items))


def avals_of(specs: Iterable[OperandSpec]) -> list[ShapedArray]:
    """The types of all the leaves of some specs."""
    return [aval for spec in specs for aval in spec.avals]


def split(xs: Iterable[T], *sizes: int) -> list[list[T]]:
    """Cut a sequence into runs of these sizes, and the rest."""
    rest = iter(xs)
    return [*(list(itertools.islice(rest, size)) for size in sizes), list(rest)]


def group(specs: Sequence[OperandSpec], leaves: Iterable[T]) -> list[list[T]]:
    """Deal out one thing per leaf to the specs that they belong to."""
    return split(leaves, *(len(spec.avals) for spec in specs))[:-1]


def build(specs: Sequence[OperandSpec], leaves: Iterable[object]) -> list[Any]:
    """The inverse of `specs_of` and `leaves_of`."""
    return [spec.build(part) for spec, part in zip(specs, group(specs, leaves))]


def per_leaf(specs: Sequence[OperandSpec], settings: Iterable[T]) -> tuple[T, ...]:
    """Repeat one setting per spec for each of its leaves."""
    return tuple(s for spec, s in zip(specs, settings) for _ in spec.avals)


def is_custom_spec(spec: OperandSpec) -> bool:
    """Whether this is the spec of a Value of some user's type."""
    return spec.kind not in (None, LazyBroadcast)
