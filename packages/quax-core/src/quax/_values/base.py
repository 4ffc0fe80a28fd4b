"""What makes an object a Value, and what core asks of every one."""

import functools
import inspect
from collections.abc import Iterator, Sequence
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax.typing import ArrayLike

from .._jax import _compat, patches
from .._jax._compat import Aval, ShapedArray, Tracer
from .._state import LIFTING, sees_leaves
from . import pytrees as pytrees
from .serialization import allow_in_flax
from .watch import BadResultError, watched

T = TypeVar("T")


class BaseValue(eqx.Module):
    """The part of `Value` that is no hook: how its subclasses are built."""

    # True for `Operators`. When quaxified code passes such a Value to another
    # `quaxify`, it goes on the trace that is already running, not on a new one.
    _joins_nested_calls: ClassVar[bool] = False
    # True for lazy broadcasts, `Deferred` and `StandIn`, which users see as arrays.
    _poses_as_array: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        # A rule may call `materialise` itself; `explain` and `strict` must see that.
        if callable(method := vars(cls).get("materialise")):

            @functools.wraps(method)
            def materialise(self: BaseValue, *args: Any, **kwargs: Any) -> Any:
                return watched(self, lambda: method(self, *args, **kwargs))

            cls.materialise = materialise
        _let_methods_see_leaves(cls)
        allow_in_flax(cls)

    if not TYPE_CHECKING:

        def __new__(cls, *_: object, **__: object) -> Self:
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
            # Another callable, such as plum's, has methods that a wrapper would hide.
            if type(member.__func__) is FunctionType:
                setattr(kind, name, type(member)(sees_leaves(member.__func__)))
        elif type(member) is property and member.fget is not None:
            setattr(kind, name, member.getter(sees_leaves(member.fget)))


def materialise(x: "ArrayLike | BaseValue") -> Any:
    """The plain array that a Value stands for; an array is returned as it is."""
    return materialise_as(x, typeof(x)) if isinstance(x, BaseValue) else x


def materialise_as(x: Any, aval: Aval | None) -> Any:
    """Materialise a Value whose `aval()` has been read already."""
    while isinstance(x, BaseValue):
        value: Any = x
        x = watched(value, functools.partial(type(value).materialise, value))
        if x is value or not (isinstance(x, BaseValue) or _compat.valid_jaxtype(x)):
            raise BadResultError(
                f"{type(value).__name__}.materialise() returned {type(x).__name__}. "
                "It must return an array, or raise to refuse."
            )
        check_same_type(x, aval, value, "materialise")
    return x


def check_same_type(
    out: ArrayLike | BaseValue, aval: Aval | None, value: object, hook: str
) -> None:
    """Check that what a hook made of a Value has that Value's shape and dtype."""
    got = typeof(out)
    if isinstance(aval, ShapedArray) and not same_type(got, aval):
        raise BadResultError(
            f"{type(value).__name__}.{hook}() returned {got.str_short()}, but its "
            f"aval() is {aval.str_short()}. The two must agree in shape and dtype, "
            "even once a `vmap` or a `scan` outside `quaxify` has stacked the leaves."
        )


def is_value(x: object) -> bool:
    """Whether `x` is a Value: a fast `is_leaf` that keeps Values whole in a pytree."""
    return BaseValue in type(x).__mro__


def typeof(x: "ArrayLike | BaseValue") -> Any:
    """The abstract value of an array or a Value: `jax.typeof`, or `x.aval()`.

    Examples:
        >>> import quax
        >>> from quax.examples.zero import Zero
        >>> quax.typeof(Zero((2, 3), "float32")).shape, quax.typeof(1.0).shape
        ((2, 3), ())
    """
    kind: Any = type(x)
    return kind.aval(x) if BaseValue in kind.__mro__ else _compat.array_type(x)


def family(base: type) -> Iterator[type]:
    """A class and all its subclasses."""
    yield base
    for kind in base.__subclasses__():
        yield from family(kind)


_TRACEABLE = (Tracer, jax.Array, np.ndarray, BaseValue, jax.ShapeDtypeStruct)


def is_static(leaf: object) -> bool:
    """Whether a leaf is something, like a string, that JAX cannot trace."""
    if isinstance(leaf, _TRACEABLE):
        return False
    return not _compat.valid_jaxtype(leaf)


def children(value: object) -> list[Any]:
    """A value's leaves, with nested Values left whole."""
    return jax.tree.leaves(value, is_leaf=lambda x: x is not value and is_value(x))


def with_children(value: T, parts: Sequence[object]) -> T:
    tree = jax.tree.structure(value, is_leaf=lambda x: x is not value and is_value(x))
    return jax.tree.unflatten(tree, parts)


def same_type(a: Aval, b: Aval) -> bool:
    """Whether two types are arrays' of one shape and dtype."""
    if not isinstance(a, ShapedArray) or not isinstance(b, ShapedArray):
        return False
    return a.shape == b.shape and a.dtype == b.dtype
