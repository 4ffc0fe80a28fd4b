"""Values whose leaf is a `jax.experimental.hijax` value.

The Value lets existing code run on it. The leaf puts its metadata in JAX's own
types, so that a cotangent can have other metadata than its primal, and a jaxpr shows
it. This follows hijax, which JAX may change in any release.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self

import jax
from jax.experimental.hijax import HiType, ShapedArray
from jax.typing import ArrayLike

from .._dispatch.registry import register
from .._jax._compat import Primitive
from .._jax.hijax import hijax_module, hijax_primitive_class
from .._values.array_value import ArrayValue

__all__ = ["HiPrimitive", "HiValue", "MappingSpec", "register_rules"]

HiPrimitive: Any = hijax_primitive_class()
"""The base class of hijax primitives, under one name for all versions of JAX."""

MappingSpec: Any = hijax_module().MappingSpec
"""The base class of a hijax value's `vmap` axes, which JAX 0.10 does not export."""


class HiValue(ArrayValue):
    """An array-like Value around one hijax value. It refuses to materialise.

    Attributes:
        leaf: The hijax value. Its type must have `shape` and `dtype`, or lower to
            one array; otherwise override `aval`.
    """

    leaf: Any

    @classmethod
    def from_leaf(cls, leaf: Any) -> Self:
        """Wrap a hijax value, whatever the subclass's constructor takes."""
        value = object.__new__(cls)
        object.__setattr__(value, "leaf", leaf)
        return value

    def aval(self) -> ShapedArray:
        kind: Any = jax.typeof(self.leaf)
        first, *others = kind.lo_ty()
        shape = getattr(kind, "shape", first.shape)
        dtype = getattr(kind, "dtype", first.dtype)
        # The lowered array's own type also has its sharding.
        whole = not others and (first.shape, first.dtype) == (shape, dtype)
        return first if whole else ShapedArray(shape, dtype)

    def materialise(self) -> NoReturn:
        raise ValueError(f"Refusing to materialise {type(self).__name__} array.")

    # JAX has already given each tangent and cotangent leaf its proper type.
    def to_tangent(self, leaves: Self, *, cotangent: bool) -> Self:
        return leaves

    def from_tangent(self, tangent: Any, *, cotangent: bool) -> Self:
        primal = jax.typeof(self.leaf)
        wanted = primal.to_ct_aval() if cotangent else primal.to_tangent_aval()
        got = jax.typeof(getattr(tangent, "leaf", tangent))
        if got != wanted:
            raise TypeError(
                f"A derivative rule must give {wanted.str_short()} for a primal "
                f"{primal.str_short()}, but gave {got.str_short()}."
            )
        return tangent


def register_rules(
    cls: type[HiValue], rules: Mapping[Primitive, Callable[..., Any]]
) -> None:
    """Give a `HiValue` rules that are written as functions of hijax values.

    Each function takes the primitive's operands, with every `cls` replaced by its
    leaf, and those of the primitive's parameters that it names (or all, with
    `**params`). Each hijax value that it returns is wrapped in `cls` again.
    """
    if not (isinstance(cls, type) and issubclass(cls, HiValue)):
        raise TypeError(f"`register_rules` takes a subclass of HiValue, not {cls!r}.")
    for primitive, fn in rules.items():
        register(primitive)(_rule(cls, primitive, fn))


def _rule(
    cls: type[HiValue], primitive: Primitive, fn: Callable[..., Any]
) -> Callable[..., Any]:
    accepted = inspect.signature(fn).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in accepted.values())

    def wrap(x: object) -> object:
        return cls.from_leaf(x) if isinstance(jax.typeof(x), HiType) else x

    def rule(*operands: cls | ArrayLike, **params: Any) -> object:  # pyright: ignore[reportInvalidTypeForm]
        if not takes_all:
            params = {name: p for name, p in params.items() if name in accepted}
        out = fn(*(x.leaf if isinstance(x, cls) else x for x in operands), **params)
        if out is NotImplemented:
            return out
        return list(map(wrap, out)) if primitive.multiple_results else wrap(out)

    rule.__qualname__ = getattr(fn, "__qualname__", primitive.name)
    return rule
