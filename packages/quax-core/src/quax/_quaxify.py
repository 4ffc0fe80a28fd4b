"""The `quaxify` transformation."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from . import _nnx
from ._dispatch.operation import Scope
from ._dispatch.run import running
from ._dispatch.trace import QuaxTrace
from ._dispatch.tracer import QuaxTracer
from ._jax._compat import trace_state
from ._lift import lift_value
from ._state import LIFTING, Lifting, enter, setting, state
from ._values.array_value import is_lifting
from ._values.foreign import converted_arguments, converted_result
from ._values.value import Value, family, is_value
from ._values.watch import note_quaxify


class _Quaxified(eqx.Module):
    fn: Callable[..., Any]
    filter_spec: Any = eqx.field(static=True)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.fn

    def __hash__(self) -> int:
        return hash(self.fn)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else eqx.Partial(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        note_quaxify()
        return call(self.fn, args, kwargs, self.filter_spec)


def quaxify(fn: Callable[..., Any], filter_spec: Any = True) -> Callable[..., Any]:
    """Make a JAX function accept Values wherever it accepts arrays.

    Every Value in `(fn, args, kwargs)` is disguised as an array while `fn` runs, and
    each primitive is dispatched on its operands' types. As under `jax.jit`, `fn`
    gets rebuilt copies of its pytree arguments. As under `nnx.jit`, its changes to
    Flax NNX modules and variables reach the caller's.

    Args:
        fn: Any callable, which may itself be a pytree that holds Values.
        filter_spec: Which Values this call takes: a prefix of `(fn, args, kwargs)`,
            as for `equinox.partition`. The others are passed on as they are, for a
            nested `quaxify` to take.

    Returns:
        A pytree that is called like `fn`, and returns Values in place of arrays.

    Examples:
        >>> import quax
        >>> from quax.examples.unitful import Unitful, meters, seconds
        >>> speed = quax.quaxify(lambda distance, time: distance / time)
        >>> speed(Unitful(6.0, meters), Unitful(2.0, seconds)).units
        {m: 1, s: -1}
    """
    if not callable(fn):
        raise TypeError(f"`quaxify` takes a function, not {type(fn).__name__}.")
    wrapper = eqx.module_update_wrapper(_Quaxified(fn, filter_spec))
    # That made a copy of `fn`, but an NNX module must stay the caller's own.
    object.__setattr__(wrapper, "fn", fn)
    return wrapper


def apply(fn: Callable[..., Any], /, *operands: Any) -> Any:
    """Call `fn`, under `quaxify` only if one of the operands is a Value.

    For a rule that computes on leaves which may themselves be Values. Plain leaves
    then cost no second trace, and the results are not put in their public form.
    """
    if not any(map(is_value, operands)):
        return fn(*operands)
    note_quaxify()
    return call(fn, operands, {}, in_rule=state.facts is not None)


def call(
    fn: Any, args: Any, kwargs: Any, filter_spec: Any = True, in_rule: bool = False
) -> Any:
    """`quaxify(fn, filter_spec)(*args, **kwargs)`, without building the wrapper."""
    inputs, is_leaf = (fn, args, kwargs), _nnx.leaf_test()
    leaves, tree = jax.tree.flatten(inputs, is_leaf)
    if is_leaf is not is_value and any(map(_nnx.is_stateful, leaves)):
        chosen = filter_spec is True or _choices(inputs, filter_spec)
        return _nnx.call_with_state(call, inputs, chosen)
    # Lifting is in the keys of JAX's caches, so a `jit` of this call may rely on it.
    outermost = LIFTING.value is None and not in_rule
    return enter(_call, leaves, tree, filter_spec, outermost)


def _call(leaves: list[Any], tree: Any, filter_spec: Any, outermost: bool) -> Any:
    leaves = converted_arguments(leaves)
    taken = [is_value(x) for x in leaves]
    held: frozenset[type] = frozenset()
    if filter_spec is not True:
        chosen = _selected(leaves, tree, filter_spec)
        held = frozenset(
            type(x) for x, t, c in zip(leaves, taken, chosen) if t and not c
        )
        taken = [t and c for t, c in zip(taken, chosen)]

    outer_held = None
    if LIFTING.value is not None:
        outer_held = LIFTING.value.held
        # Values with our operators go to the running trace, where they can meet its
        # others as equals instead of taking them for plain arrays.
        for i, x in enumerate(leaves):
            if taken[i] and type(x)._joins_nested_calls and is_lifting(x):
                leaves[i], taken[i] = lift_value(x), False
        if not any(taken) and held <= outer_held:
            fn, args, kwargs = tree.unflatten(leaves)
            return fn(*args, **kwargs)
        outer_held |= {type(x) for x, flag in zip(leaves, taken) if flag}

    trace = QuaxTrace(trace_state.trace, Scope(Lifting(held, lift_value), outer_held))
    leaves = [trace.wrap(x) if flag else x for x, flag in zip(leaves, taken)]
    with running(trace):
        fn, args, kwargs = tree.unflatten(leaves)
        try:
            out = fn(*args, **kwargs)
        except (TypeError, ValueError) as error:
            _suggest_lift(error)
            raise
        except AttributeError as error:
            _suggest_substitute(error)
            raise
        if type(out) is not QuaxTracer:
            out = jax.tree.map(converted_result, out, is_leaf=is_value)
    release = functools.partial(trace.release, outermost=outermost)
    with setting(LIFTING, None):
        if type(out) is QuaxTracer:
            return release(out)
        return jax.tree.map(release, out, is_leaf=is_value)


def _choices(inputs: Any, filter_spec: Any) -> Callable[[Any], bool]:
    """A test of whether a filter spec selects a Value, wherever that then appears."""
    leaves, tree = jax.tree.flatten(inputs, is_leaf=is_value)
    flags = _selected(leaves, tree, filter_spec)
    held = {id(x) for x, flag in zip(leaves, flags) if not flag}
    return lambda x: id(x) not in held


def _selected(leaves: list[Any], tree: Any, filter_spec: Any) -> list[bool]:
    """Which leaves a filter spec selects."""

    def decide(spec: Any, subtree: Any) -> list[bool]:
        if not isinstance(spec, bool) and not callable(spec):
            raise TypeError(
                f"`filter_spec` must hold bools or functions, not {spec!r}."
            )
        found = [leaves[i] for i in jax.tree.leaves(subtree)]
        return [spec if isinstance(spec, bool) else bool(spec(x)) for x in found]

    specs, prefix = jax.tree.flatten(filter_spec)
    try:
        subtrees = prefix.flatten_up_to(jax.tree.unflatten(tree, range(len(leaves))))
    except ValueError as error:
        raise ValueError(
            "`filter_spec` must be a prefix of `(fn, args, kwargs)`, such as "
            "`(False, (True, False), False)` to take the first of two arguments."
        ) from error
    return [flag for pair in zip(specs, subtrees) for flag in decide(*pair)]


def _suggest_substitute(error: AttributeError) -> None:
    """Say what to write for a Value's method. In a `jit`, any array may be a Value."""
    notes = getattr(error, "__notes__", ())
    if not isinstance(error.obj, jax.Array) or any("quaxified" in n for n in notes):
        return
    for kind in family(Value):
        if (advice := vars(kind).get("substitutes", {}).get(error.name)) is not None:
            error.add_note(f"For a {kind.__name__} in quaxified code, use {advice}.")


def _suggest_lift(error: Exception) -> None:
    """Explain JAX's complaint about a Value that never joined the trace.

    JAX raises these as plain errors, so the text is all that there is to go by. At
    worst a note is missing or beside the point.
    """
    if any("quax" in note.lower() for note in getattr(error, "__notes__", ())):
        return
    text = str(error)
    for kind in family(Value):
        if (
            "__jax_array__" in text
            or f"{kind.__name__}(" in text
            or f".{kind.__name__}'" in text
        ):
            error.add_note(
                "A Value that is closed over or built in quaxified code must go "
                "through `quax.lift` to be a loop's initial carry, a branch's result, "
                "an operand of a `jax.lax` function or an argument of `grad`."
            )
            return
