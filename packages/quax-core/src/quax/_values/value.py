"""`Value`, the base class of custom types: its hooks, and what they do by default."""

import abc
import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType, MethodType, NotImplementedType
from typing import TYPE_CHECKING, Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._jax import _compat, patches, primitives
from .._state import LIFTING, sees_leaves, setting
from . import pytrees as pytrees
from .refusal import attempt, unless_refused
from .serialization import allow_in_flax
from .watch import BadResultError, watched


class Value(eqx.Module):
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
    # True for `Operators`. When quaxified code passes such a Value to another
    # `quaxify`, it goes on the trace that is already running, not on a new one.
    _joins_nested_calls: ClassVar[bool] = False
    # True for lazy broadcasts and `Deferred`, which users and rules see as arrays.
    _poses_as_array: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A rule may call `materialise` itself; `explain` and `strict` must see that.
        if callable(method := vars(cls).get("materialise")):

            @functools.wraps(method)
            def materialise(self: Value, *args: Any, **kwargs: Any) -> Any:
                return watched(self, lambda: method(self, *args, **kwargs))

            cls.materialise = materialise
        _let_methods_see_leaves(cls)
        allow_in_flax(cls)

    if not TYPE_CHECKING:

        def __new__(cls, *_: Any, **__: Any) -> Self:
            self = object.__new__(cls)
            patches.allow_initialising(self)
            return self

        def __getattribute__(self, name: str, /) -> Any:
            # Equinox has work to do only for methods; fields are on every hot path.
            found = object.__getattribute__(self, name)
            if type(found) is not MethodType:
                return found
            if LIFTING.value is None:
                return super().__getattribute__(name)
            # The method may come from a mixin, or be jitted.
            return MethodType(sees_leaves(found.__func__), found.__self__)

    @abc.abstractmethod
    def aval(self) -> _compat.AbstractValue:
        """The abstract value that JAX sees in this one's place.

        It must be pure: Quax keeps what it read when it built the tracer. A stored
        shape that it uses must be a static field.
        """

    @abc.abstractmethod
    def materialise(self) -> Any:
        """The plain array that this stands for, used when no rule applies.

        Raise instead if dropping the type would lose something, such as a unit.
        """

    @staticmethod
    def default(
        primitive: _compat.Primitive,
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
        primitive: _compat.Primitive,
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
        A type that refuses to materialise needs this hook if it has several leaves.

        Returns:
            An entry for each of `jax.tree.leaves(self)`: its axis, or `None` if
            all slices share that leaf. `NotImplemented` materialises the value.
        """
        parts = children(self)
        shape = getattr(self.aval(), "shape", None)
        arrays = [part for part in parts if not is_static(part)]
        shapes = [getattr(typeof(part), "shape", None) for part in arrays]
        if set(shapes) != {shape} or not _leaves_line_up(self, arrays):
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
        return _with_children(self, parts)

    def checkpoint_key(self) -> str:
        """A short name for the static data that decides what the leaves mean.

        Such data is a unit, say, or a scale. A checkpoint stores only leaves, but
        orbax and `flax.serialization` store this name too, and refuse a template that
        has another. So it must be the same in every process and release, and must not
        read the leaves, which may be placeholders.
        """
        return ""

    def dense_budget(self) -> tuple[int, str] | None:
        """For a type that leaves most entries unstored: when to warn of plain arrays.

        Defining this is how a type says that it has such entries. If this value would
        take more than so many bytes as a plain array, then Quax warns wherever the same
        program builds one of its size, and `quax.explain` lists the place. Quax also
        warns where the unstored entries would need to change and cannot: at
        `equinox.error_if` and in a custom backward rule.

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
        return self if same else _with_children(self, public)

    def to_tangent(self, leaves: Any, *, cotangent: bool) -> Any:
        """Say what the tangents, or cotangents, of this value's leaves mean.

        Quax asks at a custom derivative rule when `grad` or `jvp` is outside
        `quaxify`: for the tangents of its inputs and the cotangents of its outputs.
        By default a type whose one leaf holds its entries is its own tangent. For any
        other, a tangent is the derivative of `materialise`.

        Args:
            leaves: Structured like `self`, holding each leaf's (co)tangent.
            cotangent: Whether they are cotangents.

        Returns:
            An array or a Value, which JAX must be able to see is linear in
            `leaves`: keep them in other arrays than `self`'s. For cotangents,
            `NotImplemented` makes Quax materialise this value wherever such a
            rule returns it.
        """
        if holds_entries(self):
            return leaves
        if cotangent:
            return NotImplemented
        dense, primals = _dense_form(self)
        with needing_hook(self, "`to_tangent` and `from_tangent`", "a derivative"):
            return jax.jvp(dense, (primals,), (_inexact_part(leaves),))[1]

    def from_tangent(self, tangent: "ArrayLike | Value", *, cotangent: bool) -> Self:
        """Turn a tangent, or cotangent, of this value into those of its leaves.

        The reverse of `to_tangent`, asked for the tangents of a rule's outputs and
        the cotangents of its inputs. `tangent` is whatever the rule computed: a
        plain array, or a Value of any structure.

        Returns:
            A value structured like `self`. Its integer leaves are ignored.
        """
        if holds_entries(self):
            if jax.tree.structure(tangent) == jax.tree.structure(self):
                leaf = only_leaf(tangent)
            else:
                leaf = entries(
                    tangent, relabel=cotangent and type(tangent) is type(self)
                )
            return jax.tree.map(lambda x: x if is_static(x) else leaf, self)
        if not cotangent:
            raise lacking_tangent_hooks(self)
        dense, primals = _dense_form(self)
        with needing_hook(self, "`to_tangent` and `from_tangent`", "a derivative"):
            (leaves,) = jax.vjp(dense, primals)[1](materialise(tangent))
        return eqx.combine(leaves, self)


def _let_methods_see_leaves(kind: type) -> None:
    """A type's own code takes it apart in the same way, wherever it is called from."""
    if kind.__module__.startswith("quax._"):
        return  # Core's own classes never flatten themselves.
    # Two types may share a static hook, which we tell by its identity.
    left = {"default", "defer_elementwise", *inspect.get_annotations(kind)}
    for name, member in list(vars(kind).items()):
        if name in left:
            continue
        if type(member) is FunctionType:
            setattr(kind, name, sees_leaves(member))
        elif type(member) in (classmethod, staticmethod):
            setattr(kind, name, type(member)(sees_leaves(member.__func__)))
        elif type(member) is property and member.fget is not None:
            setattr(kind, name, member.getter(sees_leaves(member.fget)))


def materialise(x: "ArrayLike | Value") -> Any:
    """The plain array that a Value stands for; an array is returned as it is."""
    return materialise_as(x, typeof(x)) if isinstance(x, Value) else x


def materialise_as(x: Any, aval: Any) -> Any:
    """Materialise a Value whose `aval()` has been read already."""
    while isinstance(value := x, Value):
        x = watched(value, functools.partial(type(value).materialise, value))
        if x is value or not (isinstance(x, Value) or _compat.valid_jaxtype(x)):
            raise BadResultError(
                f"{type(value).__name__}.materialise() returned {type(x).__name__}. "
                "It must return an array, or raise to refuse."
            )
        check_same_type(x, aval, value, "materialise")
    return x


def check_same_type(out: Any, aval: Any, value: Value, hook: str) -> None:
    """Check that what a hook made of a Value has that Value's shape and dtype."""
    got = typeof(out)
    if isinstance(aval, _compat.ShapedArray) and not _same_type(got, aval):
        raise BadResultError(
            f"{type(value).__name__}.{hook}() returned {got.str_short()}, but its "
            f"aval() is {aval.str_short()}. The two must agree in shape and dtype, "
            "even once a `vmap` or a `scan` outside `quaxify` has stacked the leaves."
        )


@contextlib.contextmanager
def needing_hook(value: Any, hook: str, purpose: str) -> Iterator[None]:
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


def is_value(x: Any) -> bool:
    """Whether `x` is a Value: a fast `is_leaf` that keeps Values whole in a pytree."""
    return Value in type(x).__mro__


def has_implicit_entries(x: Any) -> bool:
    """Whether `x` leaves entries unstored, which a type shows by `dense_budget`."""
    return is_value(x) and type(x).dense_budget(x) is not None


def typeof(x: "ArrayLike | Value") -> Any:
    """The abstract value of an array or a Value: `jax.typeof`, or `x.aval()`.

    Examples:
        >>> import quax
        >>> from quax.examples.zero import Zero
        >>> quax.typeof(Zero((2, 3), "float32")).shape, quax.typeof(1.0).shape
        ((2, 3), ())
    """
    kind: Any = type(x)
    return kind.aval(x) if Value in kind.__mro__ else _compat.array_type(x)


def family(base: type) -> Iterator[Any]:
    """A class and all its subclasses."""
    yield base
    for kind in base.__subclasses__():
        yield from family(kind)


def is_static(leaf: Any) -> bool:
    """Whether a leaf is something, like a string, that JAX cannot trace."""
    if isinstance(leaf, _TRACEABLE):
        return False
    return not _compat.valid_jaxtype(leaf)


_TRACEABLE = (_compat.Tracer, jax.Array, np.ndarray, Value, jax.ShapeDtypeStruct)


def children(value: Value) -> list[Any]:
    """A value's leaves, with nested Values left whole."""
    return jax.tree.leaves(value, is_leaf=lambda x: x is not value and is_value(x))


def _with_children(value: Value, parts: Sequence[Any]) -> Any:
    tree = jax.tree.structure(value, is_leaf=lambda x: x is not value and is_value(x))
    return jax.tree.unflatten(tree, parts)


def _leaves_line_up(value: Value, parts: Sequence[Any]) -> bool:
    """Whether each entry of a value depends only on its leaves' entries there.

    Having the value's shape does not show that: so do the factors of a square matrix.
    """
    if len(parts) == 1 and is_value(parts[0]):
        return True  # The inner Value answers for itself.
    program = _dense_program(value)
    if program is None:
        # The type refuses, so there is no dense form to compare with. If it has one
        # leaf, as a Quantity does, that leaf can only be its entries.
        return len(parts) == 1
    jaxpr, consts = program
    has_arrays = any(typeof(const).ndim for const in consts)
    if has_arrays or not primitives.is_elementwise_program(jaxpr):
        return False
    # A size that `materialise` reads off a leaf looks like a literal. So try another.
    shape = typeof(value).shape
    other = _dense_program(value, shape=(sum(shape) + 2, *(n + 1 for n in shape)))
    return other is None or _literals(other[0]) == _literals(jaxpr)


def _literals(jaxpr: Any) -> list[str]:
    found = []
    for eqn in jaxpr.eqns:
        found += [str(var.val) for var in eqn.invars if hasattr(var, "val")]
        for inner in _compat.jaxprs_in_params(eqn.params):
            found += _literals(inner)
    return found


def _dense_program(
    value: Value, *, nested: bool = True, shape: Any = None
) -> tuple[Any, Any] | None:
    """`materialise` as a jaxpr of the leaves, and its constants; `None` if refused.

    Unless `nested`, a plain array takes the place of each Value among the leaves.
    Given a `shape`, every leaf has that.
    """
    is_leaf = None if nested else lambda x: x is not value and is_value(x)
    leaves, tree = jax.tree.flatten(value, is_leaf)

    def dense(*arrays: Any) -> list[Any]:
        rest = iter(arrays)
        filled = [leaf if is_static(leaf) else next(rest) for leaf in leaves]
        return [materialise_as(tree.unflatten(filled), None)]

    avals = [typeof(leaf) for leaf in leaves if not is_static(leaf)]
    if shape is not None:
        avals = [_compat.ShapedArray(shape, aval.dtype) for aval in avals]
    with setting(LIFTING, None):
        return attempt(lambda: _compat.stage(dense, avals))[0]


def wraps_one_array(value: Value) -> bool:
    """Whether a value is one leaf of its own shape and dtype, however wrapped."""
    parts = [part for part in children(value) if not is_static(part)]
    if len(parts) != 1 or not _same_type(typeof(parts[0]), typeof(value)):
        return False
    return not is_value(parts[0]) or wraps_one_array(parts[0])


def holds_entries(value: Value) -> bool:
    """Whether a Value's one leaf is its entries, and not their logarithms, say.

    We look at the steps of `materialise`. A type that says what its tangents mean may
    scale the leaf there, as by a unit. Of one that refuses, we can only assume it.
    """
    if not wraps_one_array(value):
        return False
    # A Value as the leaf answers for itself, unless `materialise` needs it to be one.
    program = _dense_program(value, nested=False) or _dense_program(value)
    may_scale = type(value).to_tangent is not Value.to_tangent
    if program is not None and not primitives.only_copies(program[0], may_scale):
        return False
    return all(map(holds_entries, filter(is_value, children(value))))


def _same_type(a: Any, b: Any) -> bool:
    shaped = isinstance(a, _compat.ShapedArray) and isinstance(b, _compat.ShapedArray)
    return shaped and a.shape == b.shape and a.dtype == b.dtype


def entries(tangent: Any, *, relabel: bool) -> Any:
    """A tangent or a cotangent as a plain array.

    A Value such as a Quantity refuses to become one. JAX labels a gradient with its
    primal's unit in any case, so with `relabel` we then take the magnitude.
    """
    if not (relabel and is_value(tangent) and wraps_one_array(tangent)):
        return materialise(tangent)
    array = unless_refused(lambda: materialise(tangent))
    return only_leaf(tangent) if array is None else array


def only_leaf(value: Any) -> Any:
    """The array in a Value for which `wraps_one_array` holds."""
    (leaf,) = [x for x in jax.tree.leaves(value) if not is_static(x)]
    return leaf


def _inexact_part(value: Value) -> Any:
    def is_inexact(x: Any) -> bool:
        return not is_static(x) and jnp.issubdtype(jnp.result_type(x), jnp.inexact)

    return eqx.filter(value, is_inexact)


def _dense_form(value: Value) -> tuple[Callable[[Any], Any], Any]:
    """`materialise` as a function of the differentiable leaves, and those leaves."""
    return lambda part: materialise(eqx.combine(part, value)), _inexact_part(value)
