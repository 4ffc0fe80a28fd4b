"""Checks on what a type's author gives us, with errors that say what to change."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._jax import _compat
from .._jax._compat import Aval, Params, Primitive, ShapedArray, Tracer
from .array_value import ArrayValue
from .base import is_value, typeof
from .value import Item, Value

_shape_is_static: set[type] = set()


def aval_of(value: Value) -> Any:
    """A Value's abstract value."""
    kind = type(value)
    try:
        aval = kind.aval(value)
    except Exception as error:
        if fields := _integer_fields(value):
            raise _not_static(kind, fields[0]) from error
        raise
    if kind not in _shape_is_static or type(aval) is not ShapedArray:
        _check_aval(value, aval)
    return aval


def check_static(items: Sequence[Item]) -> None:
    """After an error: raise a clearer one if a Value's shape field was traced."""
    for x in items:
        if isinstance(x, Value) and _integer_fields(x):
            _check_aval(x, aval_of(x))


def _check_aval(value: Value, aval: Aval) -> None:
    kind = type(value)
    wanted = ShapedArray if ArrayValue in kind.__mro__ else Aval
    if not isinstance(aval, wanted):
        raise TypeError(
            f"{kind.__name__}.aval() returned {type(aval).__name__}, which is not "
            "the abstract value that it needs. Return "
            "`jax.core.ShapedArray(shape, dtype)` or `jax.typeof(array)`."
        )
    if shape := getattr(aval, "shape", ()):
        for name in _integer_fields(value):
            stored = getattr(value, name)
            traced = any(isinstance(n, Tracer) for n in shape)
            if traced or (isinstance(stored, tuple | list) and tuple(stored) == shape):
                raise _not_static(kind, name)
        _shape_is_static.add(kind)


def _integer_fields(value: Value) -> list[str]:
    """The non-static fields that hold only Python integers, or once did."""

    def is_size(leaf: object) -> bool:
        if isinstance(leaf, Tracer):
            return leaf.shape == () and jnp.issubdtype(leaf.dtype, jnp.integer)
        return type(leaf) is int

    return [
        field.name
        for field in dataclasses.fields(value)
        if not field.metadata.get("static")
        and (leaves := jax.tree.leaves(getattr(value, field.name, None)))
        and all(map(is_size, leaves))
    ]


def _not_static(kind: type, name: str) -> TypeError:
    return TypeError(
        f"{kind.__name__}.aval() takes its shape from the field `{name}`, which is "
        f"not static, so JAX would trace it. Declare it as "
        f"`{name}: ... = equinox.field(static=True)`."
    )


def overridden_default(items: Sequence[Item]) -> Callable[..., Any] | None:
    """The `default` that one type among the operands overrides, if any."""
    default, owner = None, None
    for x in items:
        kind: Any = type(x)
        if is_value(x) and kind.default is not Value.default:
            if owner is not None and kind.default != default:
                raise TypeError(
                    f"Both {owner.__name__} and {kind.__name__} override `default`, so "
                    "neither can be chosen. Register a rule for the two together."
                )
            default, owner = kind.default, kind
    return default


def expected_results(
    primitive: Primitive, avals: Sequence[ShapedArray], params: Params
) -> Any:
    """The types that a primitive gives on plain arrays."""
    try:
        return _compat.cached_abstract_eval(primitive, *avals, **params)[0]
    except TypeError:
        # An earlier rule may have widened integers that the program did not.
        floats = [a.dtype for a in avals if jnp.issubdtype(a.dtype, jnp.inexact)]
        if not floats:
            raise
    avals = [
        a.update(dtype=floats[0]) if jnp.issubdtype(a.dtype, jnp.integer) else a
        for a in avals
    ]
    return _compat.cached_abstract_eval(primitive, *avals, **params)[0]


def checked_results(
    rule: Callable[..., object], name: str, results: object, expected: Sequence[Aval]
) -> list[Aval]:
    """The type to give each of a rule's results, which must be the primitive's."""
    if not isinstance(results, list | tuple) or len(results) != len(expected):
        got = len(results) if isinstance(results, list | tuple) else "no list"
        raise TypeError(
            f"{_title(rule, name)} must return a list of {len(expected)} results, but "
            f"returned {got}."
        )
    return [checked_result(rule, name, x, aval) for x, aval in zip(results, expected)]


def checked_result(
    rule: Callable[..., object], name: str, result: Any, wanted: Aval
) -> Aval:
    """The type to give one result of a rule."""
    if is_value(result):
        got = aval_of(result)
    elif _compat.valid_jaxtype(result):
        got = typeof(result)
    else:
        raise TypeError(
            f"{_title(rule, name)} returned {type(result).__name__}. It must return "
            "an array, a Value or NotImplemented."
        )
    if got is wanted or type(got) is not ShapedArray or type(wanted) is not ShapedArray:
        return got
    if got.shape == wanted.shape:
        if got.dtype == wanted.dtype:
            return wanted
        # Converting the units of integers gives floats, and loses nothing.
        widened = jnp.issubdtype(wanted.dtype, jnp.integer) and is_value(result)
        if widened and jnp.issubdtype(got.dtype, jnp.inexact):
            return got
    what = "dtype" if got.shape == wanted.shape else "shape"
    raise TypeError(
        f"{_title(rule, name)} returned the wrong {what}: expected shape "
        f"{wanted.shape} and dtype {wanted.dtype}, got shape {got.shape} and dtype "
        f"{got.dtype}. A rule must give what the primitive gives on plain arrays."
    )


def _title(rule: Callable[..., object], name: str) -> str:
    return f"The rule `{getattr(rule, '__qualname__', rule)}` for `{name}`"


def check_nesting(value: Value) -> None:
    """Let a Value that has gained another as a leaf refuse it, as when constructed."""
    for kind in type(value).__mro__:
        if (check := vars(kind).get("__check_init__")) is not None:
            check(value)
