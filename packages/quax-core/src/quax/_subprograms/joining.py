"""Giving one structure to values that meet at a branch or a loop's carry."""

from collections.abc import Sequence
from types import NotImplementedType
from typing import Any

from .._constants.facts import UNDEFINED, either, fact_of, remember
from .._constants.lazy import allocated, is_custom
from .._dispatch.operation import dense
from .._dispatch.trace import hiding_laziness
from .._jax import _compat
from .._jax._compat import Aval
from .._values.base import materialise
from .._values.leaves import leaves_of
from .._values.value import Item, needing_hook
from .cache import LRUCache
from .retrace import Program, ask_about, trace
from .specs import OperandSpec, is_custom_spec

_joined = LRUCache(256)
_JOINING = (
    "the hook `join`, or `leaf_axes` and `with_shape` if a scan stacks it",
    "a branch, a loop or a scan's results",
)


def _ask_hooks(a: Item, b: Item) -> tuple[Item, Item] | NotImplementedType:
    """Both values converted by the first `join` hook to answer, or NotImplemented."""
    if (pair := _ask_hook(a, b)) is not NotImplemented:
        return pair
    if (pair := _ask_hook(b, a)) is not NotImplemented:
        return pair[1], pair[0]
    return NotImplemented


def _ask_hook(x: Item, other: Item) -> tuple[Item, Item] | NotImplementedType:
    """`x.join(other)`, checked."""
    if not is_custom(x):
        return NotImplemented
    pair = hiding_laziness(type(x).join, (x, other))
    if pair is NotImplemented:
        return NotImplemented
    name = f"{type(x).__name__}.join"
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise TypeError(f"{name} must return two values, or NotImplemented.")
    first, second = map(allocated, pair)
    left, right = OperandSpec.of(first), OperandSpec.of(second)
    if not left.matches(right):
        raise TypeError(
            f"{name} must give its two results one structure, but returned "
            f"{left} and {right}."
        )
    return first, second


def join(a: Any, b: Any) -> tuple[Any, Any]:
    """Convert two arrays or Values to one structure, as a branch would.

    For the `join` hook of a type whose leaves may themselves be Values. Two that
    neither share a structure nor have a hook that finds one are materialised.
    """
    if OperandSpec.of(a).matches(OperandSpec.of(b)):
        return a, b
    if (pair := _ask_hooks(a, b)) is not NotImplemented:
        return pair
    with needing_hook(a if is_custom(a) else b, *_JOINING):
        return materialise(a), materialise(b)


def common_spec(a: OperandSpec, b: OperandSpec, aval: Aval) -> OperandSpec | None:
    """The spec that two have in common; `None` if only materialising gives one."""
    fact = either(a.fact, b.fact)
    if a.matches(b):
        return a.knowing(fact)
    if not (is_custom_spec(a) or is_custom_spec(b)):
        return OperandSpec.plain(aval, fact)

    def ask(x: Item, y: Item) -> list[Item]:
        pair = _ask_hooks(x, y)
        return [] if pair is NotImplemented else [pair[0]]

    outputs = _joined.get((a, b), lambda: trace(ask, (a, b)).outputs)
    return outputs[0].knowing(fact) if outputs else None


def convert(x: Item, spec: OperandSpec) -> Item:
    """Bring `x` to a spec that `common_spec` found for it, or to a plain array."""
    if (converted := try_convert(x, spec)) is NotImplemented:
        raise TypeError(
            f"Could not convert {OperandSpec.of(x)} to {spec}. Joining a value with "
            "the result of an earlier `join` must give that result's structure again."
        )
    return converted


def try_convert(x: Item, spec: OperandSpec) -> Item | NotImplementedType:
    """As `convert`, but NotImplemented where no hook leads to that spec."""
    if OperandSpec.of(x).matches(spec):
        return x
    if spec.tree is None:
        with needing_hook(x, *_JOINING):
            return dense(x, spec.avals[0])
    if fact_of(x) == UNDEFINED:
        return spec.dummy()
    pair = _ask_hooks(x, spec.dummy())
    if pair is NotImplemented or not OperandSpec.of(pair[0]).matches(spec):
        return NotImplemented
    return remember(_vary_like(pair[0], spec), fact_of(x))


def _vary_like(x: Item, spec: OperandSpec) -> Item:
    """Inside `shard_map`, leaves that meet must vary over the same mesh axes."""
    if not any(map(_compat.varying_axes, spec.avals)):
        return x
    axes = map(_compat.varying_axes, spec.avals)
    return spec.build(list(map(_compat.vary, leaves_of([x]), axes)))


def conform(program: Program, outputs: Sequence[OperandSpec]) -> Program:
    """A program with its results converted to these specs."""
    if all(map(OperandSpec.matches, program.outputs, outputs)):
        return program
    outputs = tuple(outputs)
    return program.then(outputs, lambda outs: list(map(convert, outs, outputs)))


def can_fit(spec: OperandSpec, capacity: OperandSpec) -> bool:
    """Whether `fit_into` takes a value of the one spec to the other."""
    if spec.kind is not capacity.kind or spec.matches(capacity):
        return False
    return ask_about(spec, lambda x: _fit(x, capacity) is not NotImplemented)


def _fit(x: Any, capacity: OperandSpec) -> Item | NotImplementedType:
    out = type(x).fit_into(x, capacity.dummy())
    if out is not NotImplemented and not OperandSpec.of(out).matches(capacity):
        raise TypeError(
            f"{type(x).__name__}.fit_into must return the structure that it is given, "
            f"{capacity}, but returned {OperandSpec.of(out)}."
        )
    return out if out is NotImplemented else _vary_like(out, capacity)


def fitted(program: Program, capacities: Sequence[OperandSpec | None]) -> Program:
    """A program with its first results fitted into these specs, where they can be."""
    chosen = {
        i: capacity
        for i, (spec, capacity) in enumerate(zip(program.outputs, capacities))
        if capacity is not None and can_fit(spec, capacity)
    }
    if not chosen:
        return program
    return program.then(
        ("fitted", *chosen.items()),
        lambda outs: [
            _fit(x, chosen[i]) if i in chosen else x for i, x in enumerate(outs)
        ],
    )
