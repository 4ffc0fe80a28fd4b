"""Replacing the Values in a function's arguments and results, and nothing else.

`jax.tree.map` would sort each dict, and copy every container, so that the caller would
miss the function's changes to them. Here a container is copied only if something in it
is replaced, and changes to such a copy are repeated on the original.
"""

import copy
import dataclasses
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax

from . import _nnx
from ._jax import _compat
from ._jax._compat import PyTree
from ._values.base import is_value
from ._values.foreign import is_foreign_array

Contents = dict[Any, Any]

_DICTS = frozenset({dict, OrderedDict, defaultdict})


def _children(x: PyTree) -> Contents | None:
    """A container's children, by key or position; `None` for a leaf or a Value."""
    kind = type(x)
    if kind in _DICTS:
        return dict(x)
    if _nnx.is_stateful(x):
        return _nnx.contents(x)
    if is_value(x) or is_foreign_array(x):
        return None
    if (node := _compat.flatten_one_level(x)) is None:
        return None
    return dict(enumerate(node[0]))


def _with_children(x: PyTree, children: Contents) -> PyTree:
    if type(x) in _DICTS:
        new = copy.copy(x)
        new.update(children)
        return new
    if _nnx.is_stateful(x):
        _store(new := _nnx.local_copy(x), children)
        return new
    if type(x) in (list, tuple):
        return type(x)(children.values())
    return jax.tree.structure(x, lambda y: y is not x).unflatten(children.values())


def _specs_for(children: Contents, spec: PyTree) -> Contents:
    """The part of a filter spec that applies to each child."""
    parts = None if spec is True else _children(spec)
    if parts is None:
        return dict.fromkeys(children, spec)
    return {name: parts.get(name, True) for name in children}


def leaves_with_specs(
    x: PyTree, spec: PyTree, seen: dict[tuple[int, int], PyTree]
) -> Iterator[tuple[Any, PyTree]]:
    """Each leaf and Value of a tree, with the part of a filter spec that is for it."""
    if (children := _children(x)) is None:
        yield x, spec
    elif (id(x), id(spec)) not in seen:
        seen[id(x), id(spec)] = x
        for name, part in _specs_for(children, spec).items():
            yield from leaves_with_specs(children[name], part, seen)


def _state(x: PyTree) -> Contents | None:
    """All that code could change in a container; `None` if it is frozen."""
    if type(x) is list:
        return dict(enumerate(x))
    if type(x) in _DICTS or _nnx.is_stateful(x):
        return _children(x)
    if x is None or isinstance(x, tuple) or eqx.Module in type(x).__mro__:
        return None
    return attributes(x)


def attributes(x: object) -> Contents:
    """The attributes that an object holds itself."""
    if dataclasses.is_dataclass(x) and not hasattr(x, "__dict__"):
        return {f.name: getattr(x, f.name, None) for f in dataclasses.fields(x)}
    return dict(getattr(x, "__dict__", ()))


def _store(x: PyTree, state: Contents) -> None:
    """Give a container this state, writing only if it has another."""
    old = _state(x) or {}
    if _is_same(state, old):
        return
    changed = {k: v for k, v in state.items() if k not in old or old[k] is not v}
    if type(x) is list:
        x[:] = state.values()
    elif type(x) in _DICTS:
        x.clear()
        x.update(state)
    elif _nnx.is_stateful(x):
        _nnx.store(x, changed, old.keys() - state.keys())
    else:
        for name, content in changed.items():
            object.__setattr__(x, name, content)
        for name in old.keys() - state.keys():
            object.__delattr__(x, name)


def _is_same(a: Contents, b: Contents) -> bool:
    return list(a) == list(b) and all(map(operator.is_, a.values(), b.values()))


class _Copy(NamedTuple):
    """A container and what took its place, perhaps itself, with their first states."""

    original: PyTree
    result: PyTree
    original_state: Contents
    result_state: Contents


class Substitution:
    """Applies a function to the leaves and Values of trees. Sharing is kept."""

    def __init__(
        self,
        replace: Callable[[object, PyTree], object],
        finish: Callable[[PyTree], PyTree] = lambda x: x,
    ) -> None:
        """Take `replace(leaf, spec)`, and a last step for each container copied."""
        self._replace, self._finish = replace, finish
        # By the `id` of a container and of its spec: that container, and its result.
        self._seen: dict[tuple[int, int], tuple[Any, Any]] = {}
        self._met_again: set[int] = set()
        self._mutable: list[_Copy] = []

    def __call__(self, x: PyTree, spec: PyTree = True) -> PyTree:
        if (children := _children(x)) is None:
            return self._replace(x, spec)
        is_stateful = _nnx.is_stateful(x)
        key = id(x), id(True if is_stateful else spec)
        if key in self._seen:
            self._met_again.add(id(x))
            return self._seen[key][1]
        out = _nnx.local_copy(x) if is_stateful and not _nnx.can_change(x) else x
        self._seen[key] = x, out
        self._met_again.discard(id(x))
        specs = _specs_for(children, spec)
        new = {name: self(child, specs[name]) for name, child in children.items()}
        if out is not x:
            _store(out, new)
        elif not _is_same(new, children):
            if id(x) in self._met_again:
                raise TypeError(
                    f"`quaxify` cannot copy a {type(x).__name__} that holds both a "
                    "Value and itself. Pass the Value separately."
                )
            out = self._finish(_with_children(x, new))
            self._seen[key] = x, out
        self._watch(x, out)
        return out

    def _watch(self, original: PyTree, result: PyTree) -> None:
        if (state := _state(result)) is None:
            return
        first = state if original is result else _state(original) or {}
        self._mutable.append(_Copy(original, result, first, state))
        if type(result) is list or type(result) in _DICTS:
            return
        # A class may flatten the entries of a list that it holds, and not that list.
        for name, part in first.items():
            is_hidden = (id(part), id(True)) not in self._seen
            if (
                is_hidden
                and type(part) in (dict, list)
                and type(state.get(name)) is type(part)
            ):
                self._watch(part, state[name])

    def undo(self, forward: "Substitution") -> None:
        """Map another's copies back to their originals, and repeat their changes."""
        for original, result in forward._seen.values():
            self._seen[id(result), id(True)] = result, original
        for pair in forward._mutable:
            now = _state(pair.result) or {}
            if not _is_same(now, pair.result_state):
                _store(pair.original, self._merged(pair, now))

    def _merged(self, pair: _Copy, now: Contents) -> Contents:
        """The original's state, with the changes that were made to its copy."""
        before, own = pair.result_state, _state(pair.original) or {}
        changed, also = _changed(before, now), _changed(pair.original_state, own)
        clash = also if type(pair.original) is list else also & changed
        if clash and pair.original is not pair.result:
            raise TypeError(
                f"Quaxified code changed a {type(pair.original).__name__} both as its "
                "argument, which is a copy as it holds Values, and by another route. "
                "Change it by one route only."
            )
        own |= {name: self(now[name]) for name in now if name in changed}
        deleted = changed - now.keys()
        return {k: own[k] for k in [*now, *own] if k in own and k not in deleted}


def _changed(before: Contents, now: Contents) -> set[Hashable]:
    """The names that have been added, deleted or given other contents."""
    same = {name for name in before.keys() & now.keys() if before[name] is now[name]}
    return (before.keys() | now.keys()) - same
