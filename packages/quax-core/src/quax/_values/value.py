"""`Value`, the base class of custom types: its hooks, and what they do by default."""

import abc
import contextlib
import operator
from collections.abc import Iterator, Mapping, Sequence
from types import NotImplementedType
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
from jax.typing import ArrayLike

from .._jax._compat import Aval, Primitive
from .base import (
    BaseValue,
    children,
    is_static,
    is_value,
    materialise,
    typeof,
    with_children,
)
from .entries import (
    dense_form,
    entries,
    inexact_part,
    leaves_line_up,
    may_hold_entries,
    only_leaf,
)


class Value(BaseValue):
    """Something that `quaxify` can disguise as a JAX value.

    A subclass defines `aval` and `materialise`, and gives meaning to primitives
    with `quax.register`. Every other method here is an optional hook.

    Attributes:
        is_dense: Set this on a class that only labels an array which it stores
            whole. Where no rule names it, it then acts as that array, before any
            other operand falls back, and `explain` and `strict` say nothing.
        substitutes: For a method that a disguised value lacks, what quaxified code
            should write instead. The error then says so.
    """

    is_dense: ClassVar[bool] = False
    substitutes: ClassVar[Mapping[str, str]] = {}

    @abc.abstractmethod
    def aval(self) -> Aval:
        """The abstract value that JAX sees in this one's place.

        It must be pure: Quax keeps what it read when it built the tracer. A stored
        shape that it uses must be a static field.
        """

    @abc.abstractmethod
    def materialise(self) -> Any:
        """The plain array that this stands for, used when no rule applies.

        Raise instead if dropping the type would lose something, such as a unit.
        An exception of any class counts as that refusal.
        """

    @staticmethod
    def default(
        primitive: Primitive,
        values: Sequence["ArrayLike | Value"],
        params: dict[str, Any],
    ) -> Any:
        """Apply a primitive for which no rule matches.

        Override this to handle every primitive in one place. At most one type
        among the operands may do so. Returning `NotImplemented` does what this
        method does: materialise every operand and bind the primitive.
        """
        return primitive.bind(*map(materialise, values), **params)

    @staticmethod
    def defer_elementwise(
        primitive: Primitive,
        values: Sequence["ArrayLike | Value"],
        params: dict[str, Any],
    ) -> Any:
        """Take an elementwise step for which the type would be materialised.

        Called where no rule applies or an operand is a `quax.Deferred`, if all the
        Values among the operands have this same hook.

        Returns:
            A `quax.Deferred`; an array or a Value, to end the deferral; or
            `NotImplemented`, to go on as if there were no hook.
        """
        del primitive, values, params
        return NotImplemented

    def join(self, other: "ArrayLike | Value") -> tuple[Any, Any] | NotImplementedType:
        """Convert two values that meet at a branch or a carry to one structure.

        Called when their tree structures or leaf shapes differ. The structure must
        not depend on which of the two is `self`, and the data of each result may
        depend only on its own input, since the other may hold dummy data.

        Returns:
            `self` and `other`, both converted; or `NotImplemented`, to try the
            other's hook and then materialise both.
        """
        del other
        return NotImplemented

    def fit_into(self, like: Self) -> Self | NotImplementedType:
        """Convert to the structure of a loop's carry, where `join` only ever grows it.

        Quax then keeps the second structure that the carry had, and asks this of the
        body's result. If whether it fits depends on the data, check that at run time.

        Args:
            like: A value of the wanted structure. Its data means nothing.

        Returns:
            The same array, structured like `like`; or `NotImplemented`, to refuse the
            loop.
        """
        del like
        return NotImplemented

    def leaf_axes(self, axis: int) -> tuple[int | None, ...] | NotImplementedType:
        """Say which axis of each leaf runs along one of this value's axes.

        Quax asks in order to slice, stack or shard a value: for scan's `xs` and
        `ys`, `shard_map` and shardings. The default knows the answer only where
        every leaf has the value's own shape and `materialise` works entry by entry.
        A type that refuses to materialise needs this hook, unless it has one leaf whose
        entries line up with its own.

        Returns:
            An entry for each of `jax.tree.leaves(self)`: its axis, or `None` if
            all slices share that leaf. `NotImplemented` materialises the value.
        """
        parts = children(self)
        shape = getattr(self.aval(), "shape", None)
        arrays = [part for part in parts if not is_static(part)]
        shapes = [getattr(typeof(part), "shape", None) for part in arrays]
        if set(shapes) != {shape} or not leaves_line_up(self, arrays):
            return NotImplemented
        axes: list[int | None] = []
        for part in parts:
            if not isinstance(part, Value):
                axes.append(None if is_static(part) else axis)
            elif (inner := part.leaf_axes(axis)) is NotImplemented:
                return NotImplemented
            else:
                axes.extend(inner)
        return tuple(axes)

    def with_shape(self, shape: tuple[int, ...]) -> Self | NotImplementedType:
        """Mend static fields after Quax has sliced, stacked or sharded the leaves.

        `shape` has one axis fewer after slicing off the leading axis, one more
        after stacking (which adds a leading axis to every leaf), and as many after
        sharding. Until this returns, `self.aval()` may be stale. A type with static
        fields that lacks this hook keeps them only if its own rules, for indexing or
        for broadcasting, leave them as they are.

        Returns:
            The same leaves in a value of this shape. `NotImplemented`, or any
            other shape, materialises the original value.
        """
        parts = [
            part.with_shape(shape) if isinstance(part, Value) else part
            for part in children(self)
        ]
        if any(part is NotImplemented for part in parts):
            return NotImplemented
        return with_children(self, parts)

    def checkpoint_key(self) -> str:
        """A short name for the static data that decides what the leaves mean.

        Such data is a unit, say, or a scale. A checkpoint stores only leaves, but
        orbax and `flax.serialization` store this name too, and refuse a template that
        has another. So it must be the same in every process and release, and must not
        read the leaves, which may be placeholders.
        """
        return ""

    def dense_budget(self) -> tuple[int, str] | None:
        """For a type that leaves most entries unstored: which plain arrays to refuse.

        Defining this is how a type says that it has such entries. If this value would
        take more than so many bytes as a plain array, then Quax raises wherever the
        same program builds one of its size, and `quax.explain` lists the place. Quax
        also raises where the unstored entries would need to change and cannot: at a
        failed `equinox.error_if` and in a custom backward rule.

        Returns:
            The bytes, and a sentence that says what to write instead; or `None`.
        """
        return None

    def index_in_steps(self, index: Any) -> Sequence[Any] | NotImplementedType:
        """Split the index of `self[index]`, before JAX turns it into a gather.

        JAX spells out `x[np.ix_(rows, cols)]` as an index for each element of the
        result, which a sparse type cannot afford.

        Returns:
            Indices to apply one after another; or `NotImplemented`, to leave it whole.
        """
        del index
        return NotImplemented

    def public_form(self) -> Any:
        """The form in which code outside the trace gets this value.

        Quax asks as the value leaves the outermost `quaxify`, and as it reaches a
        callback such as `jax.debug.print`. A type can therefore put work off while
        it is traced, in a form that only its own rules ever see. The default asks
        any Values among the leaves.

        Returns:
            A Value or an array that stands for the same array as `self`.
        """
        parts = children(self)
        if not any(map(is_value, parts)):
            return self
        public = [type(x).public_form(x) if is_value(x) else x for x in parts]
        same = all(map(operator.is_, public, parts))
        return self if same else with_children(self, public)

    def to_tangent(self, leaves: Any, *, cotangent: bool) -> Any:
        """Say what the tangents, or cotangents, of this value's leaves mean.

        Quax asks at a custom derivative rule when `grad` or `jvp` is outside
        `quaxify`: for the tangents of its inputs and the cotangents of its outputs.
        By default a type whose one leaf holds its entries is its own tangent. For any
        other, a tangent is the derivative of `materialise`. If that refuses, Quax looks
        at the type's rules for sums and scalings, and raises unless they are linear in
        the leaf.

        Args:
            leaves: Structured like `self`, holding each leaf's (co)tangent.
            cotangent: Whether they are cotangents.

        Returns:
            An array or a Value, which JAX must be able to see is linear in
            `leaves`: keep them in other arrays than `self`'s. For cotangents,
            `NotImplemented` makes Quax materialise this value wherever such a
            rule returns it.
        """
        if may_hold_entries(self):
            return leaves
        if cotangent:
            return NotImplemented
        dense, primals = dense_form(self)
        with needing_hook(self, "`to_tangent` and `from_tangent`", "a derivative"):
            return jax.jvp(dense, (primals,), (inexact_part(leaves),))[1]

    def from_tangent(self, tangent: "ArrayLike | Value", *, cotangent: bool) -> Self:
        """Turn a tangent, or cotangent, of this value into those of its leaves.

        The reverse of `to_tangent`, asked for the tangents of a rule's outputs and
        the cotangents of its inputs. `tangent` is whatever the rule computed: a
        plain array, or a Value of any structure.

        Returns:
            A value structured like `self`. Its integer leaves are ignored.
        """
        if may_hold_entries(self):
            if jax.tree.structure(tangent) == jax.tree.structure(self):
                leaf = only_leaf(tangent)
            else:
                leaf = entries(
                    tangent, relabel=cotangent and type(tangent) is type(self)
                )
            return jax.tree.map(lambda x: x if is_static(x) else leaf, self)
        if not cotangent:
            raise lacking_tangent_hooks(self)
        dense, primals = dense_form(self)
        with needing_hook(self, "`to_tangent` and `from_tangent`", "a derivative"):
            (leaves,) = jax.vjp(dense, primals)[1](materialise(tangent))
        return eqx.combine(leaves, self)


Item = ArrayLike | Value
"""An operand or a result without its disguise: a plain array or a Value."""


@contextlib.contextmanager
def needing_hook(value: object, hook: str, purpose: str) -> Iterator[None]:
    """If a Value refuses to materialise in this block, name the hook that it lacks."""
    try:
        yield
    except Exception as error:
        if is_value(value):
            error.add_note(
                f"Quax had to materialise a {type(value).__name__} for {purpose}. To "
                f"keep its type there, it needs {hook}."
            )
        raise


def lacking_tangent_hooks(value: Value) -> TypeError:
    """The error for differentiating a custom rule that returns such a Value."""
    return TypeError(
        f"A function with a custom derivative returned a {type(value).__name__}, and "
        "is differentiated outside `quaxify`. For that the type needs the hooks "
        "`to_tangent` and `from_tangent`, for tangents and cotangents alike."
    )


def has_implicit_entries(x: object) -> bool:
    """Whether `x`, or a Value in it, leaves entries unstored: see `dense_budget`."""
    if not isinstance(x, Value):
        return False
    has_own = type(x).dense_budget(x) is not None
    return has_own or any(map(has_implicit_entries, children(x)))
