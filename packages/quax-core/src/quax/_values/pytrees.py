"""How JAX takes a Value apart.

Outside quaxified code, a Value's children are its fields, as for any Equinox module.
Inside, that would let `tree.map`, `grad` or `scan` work on the leaves of a closed-over
Value, and on the entries of one that is an argument. So there a Value has one child:
itself, lifted. Unflattening gives back that child, which looks like an array.
"""

import dataclasses
import enum
import pickle
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any

import jax

from .._jax import patches
from .._state import LIFTING, sees_leaves, state


@jax.tree_util.register_static
class _Mark(enum.Enum):
    WHOLE = "the static data of a Value whose one child is itself"
    UNSET = "a field that the constructor left at its class's default"


_WHOLE, _UNSET = _Mark.WHOLE, _Mark.UNSET
_KEYED = "_keyed"
"""The child that `checkpoint_key` names is an empty dict, so adds no leaf. Orbax maps
over such children too, and we hold what it puts there under this name."""
_attribute, _set_attribute = object.__getattribute__, object.__setattr__


def stays_whole(value: Any) -> bool:
    """Whether flattening this Value here lifts it."""
    lifting, kind = LIFTING.value, type(value)
    if lifting is None or not lifting.whole or kind in lifting.held:
        return False
    return not kind._poses_as_array and _stands_for_an_array(value)


@sees_leaves
def _stands_for_an_array(value: Any) -> bool:
    """False for a template, a mask, or half of a partitioned Value: mere containers."""
    kinds = set(map(type, jax.tree.leaves(value)))
    if jax.ShapeDtypeStruct in kinds or kinds == {bool}:
        return False
    for field in dataclasses.fields(value):
        if field.type is jax.Array and vars(value).get(field.name, _UNSET) is None:
            return False
    try:
        type(value).aval(value)
    except (AttributeError, TypeError, ValueError):
        return False
    return True


@patches.around("register_module")
def _functions_for(
    original: Callable[..., object],
    kind: type,
    fields: Sequence[dataclasses.Field[object]],
) -> object:
    """Equinox registers the three functions that this gives for each new class."""
    if not hasattr(kind, "_poses_as_array"):  # It is no Value.
        return original(kind, fields)
    patches.allow_in_exports(kind, pickle.dumps, pickle.loads)
    return _pytree_functions(kind, fields)


def _pytree_functions(
    kind: type, fields: Sequence[dataclasses.Field[object]]
) -> tuple[Callable[..., object], ...]:
    dynamic = [field.name for field in fields if not field.metadata.get("static")]
    static = [field.name for field in fields if field.metadata.get("static")]
    keys = list(map(jax.tree_util.GetAttrKey, dynamic))
    has_key = overrides(kind, "checkpoint_key")

    def flatten(value: object) -> tuple[list[object], object]:
        if LIFTING.value is not None and stays_whole(value):
            state.flattened_whole += 1
            return [LIFTING.value.lift(value)], _WHOLE
        # No comprehensions, since every call of a jitted function comes this way.
        stored, children, data = _attribute(value, "__dict__"), [], ()
        for name in dynamic:
            children.append(stored.get(name, _UNSET))
        for name in static:
            data += (stored.get(name, _UNSET),)
        if has_key:
            children.append(stored.get(_KEYED, {}))
        return children, data

    def flatten_with_keys(value: object) -> tuple[list[tuple[object, object]], object]:
        children, data = flatten(value)
        if data is _WHOLE:
            return [(jax.tree_util.SequenceKey(0), children[0])], data
        last = [jax.tree_util.GetAttrKey(kind.checkpoint_key(value))] if has_key else []
        return list(zip([*keys, *last], children)), data

    def unflatten(kind: type, data: Any, children: Sequence[object]) -> object:
        if data is _WHOLE:
            return children[0]
        value = object.__new__(kind)
        for name, child in zip(dynamic, children):
            if child is not _UNSET:
                _set_attribute(value, name, child)
        for name, field in zip(static, data):
            if field is not _UNSET:
                _set_attribute(value, name, field)
        if has_key and type(children[-1]) not in (dict, NoneType):
            _set_attribute(value, _KEYED, children[-1])
        return value

    return flatten, flatten_with_keys, unflatten


def overrides(kind: type, hook: str) -> bool:
    """Whether a class has its own version of one of `Value`'s hooks."""
    return sum(hook in vars(base) for base in kind.__mro__) > 1
