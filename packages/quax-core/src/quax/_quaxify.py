"""The `quaxify` transformation."""

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax

from ._advice import advise, check_no_tracer_inside
from ._containers import Substitution, leaves_with_specs
from ._dispatch.operation import Scope
from ._dispatch.trace import QuaxTrace
from ._dispatch.tracer import QuaxTracer
from ._jax import _compat, patches
from ._jax._compat import PyTree, set_current_trace, trace_state
from ._lift import lift_value
from ._state import LIFTING, Lifting, enter, sees_leaves, setting, state
from ._values.base import is_value
from ._values.foreign import converted, is_foreign_array, is_foreign_wrapper
from ._values.value import Value
from ._values.watch import note_quaxify

T = TypeVar("T")

_KEPT = "_quaxified"
"""The attribute under which a function keeps its wrapper."""


class _Quaxified(eqx.Module):
    fn: Callable[..., Any]
    filter_spec: PyTree = eqx.field(static=True)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.fn

    def __hash__(self) -> int:
        # JAX hashes a function in order to cache its trace, for as long as it lives.
        # So from here on we live as long as `fn`, and `quaxify(fn)` returns us again.
        if _can_keep(self.fn) and self.filter_spec is True:
            vars(self.fn)[_KEPT] = _kept(self.fn) or self
        return hash(self.fn)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else eqx.Partial(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        note_quaxify()
        return call(self.fn, args, kwargs, self.filter_spec)


def _can_keep(fn: object) -> bool:
    is_function = isinstance(fn, types.FunctionType | functools.partial)
    is_jaxs = type(fn).__module__.startswith(("jax.", "jaxlib."))
    return (is_function or is_jaxs) and hasattr(fn, "__dict__")


def _kept(fn: object) -> _Quaxified | None:
    wrapper = vars(fn).get(_KEPT) if _can_keep(fn) else None
    # `functools.wraps` copies a function's attributes to another.
    return wrapper if wrapper is not None and wrapper.fn is fn else None


def quaxify(fn: Callable[..., Any], filter_spec: Any = True) -> Callable[..., Any]:
    """Make a JAX function accept Values wherever it accepts arrays.

    Every Value in `(fn, args, kwargs)` is disguised as an array while `fn` runs, and
    each primitive is dispatched on its operands' types. Dicts keep their order, and
    changes that `fn` makes to its arguments, Flax NNX objects too, reach the caller's.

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
    if filter_spec is True and (wrapper := _kept(fn)) is not None:
        return wrapper
    # Equinox would flatten and copy `fn`, which must stay the caller's own.
    wrapper = eqx.module_update_wrapper(_Quaxified(callable, filter_spec), fn)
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
    return call(fn, operands, {}, in_rule=state.known is not None)


def call(
    fn: Callable[..., Any],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    filter_spec: PyTree = True,
    in_rule: bool = False,
) -> Any:
    """`quaxify(fn, filter_spec)(*args, **kwargs)`, without building the wrapper."""
    # Lifting is in the keys of JAX's caches, so a `jit` of this call may rely on it.
    outermost = LIFTING.value is None and not in_rule
    return enter(_call, (fn, args, kwargs), filter_spec, outermost)


def _call(inputs: PyTree, filter_spec: PyTree, outermost: bool) -> Any:
    below, outer = trace_state.trace, LIFTING.value
    scope = _scope(inputs, filter_spec)
    trace = None if scope is None else QuaxTrace(below, scope)
    lifting = outer._replace(whole=True) if scope is None else scope.lifting

    def disguise(x: Any, spec: PyTree) -> object:
        if is_foreign_array(x):
            with set_current_trace(below), setting(LIFTING, outer):
                x = converted(x)
        if not is_value(x) or not _is_chosen(x, spec):
            return x
        return lift_value(x) if trace is None or _joins(x, outer) else trace.wrap(x)

    def release(x: Any, _: PyTree = None) -> object:
        if trace is None:
            return x
        if is_foreign_wrapper(x):
            with set_current_trace(trace), setting(LIFTING, lifting):
                x = converted(x)
        if isinstance(x, QuaxTracer) or is_value(x):
            return trace.release(x, outermost=outermost)
        if type(x) is not _compat.ArrayImpl:
            check_no_tracer_inside(x, trace)
        return x

    going_in, coming_out = Substitution(disguise), Substitution(release, _callable)
    try:
        with set_current_trace(trace or below), setting(LIFTING, lifting):
            fn, args, kwargs = going_in(inputs, filter_spec)
            out = fn(*args, **kwargs)
    except Exception as error:
        advise(error)
        raise
    finally:
        with setting(LIFTING, None):
            coming_out.undo(going_in)
    with setting(LIFTING, None):
        return coming_out(out)


def _scope(inputs: PyTree, filter_spec: PyTree) -> Scope | None:
    """The scope of a call; `None` if it can run on the trace of an enclosing one."""
    outer = LIFTING.value
    if filter_spec is not True:
        _check_filter_spec(inputs, filter_spec)
    elif outer is None:
        return Scope(Lifting(frozenset(), lift_value))
    taken, held = set(), set()
    for x, spec in leaves_with_specs(inputs, filter_spec, {}):
        if not is_value(x):
            continue
        if not _is_chosen(x, spec):
            held.add(type(x))
        elif not _joins(x, outer):
            taken.add(type(x))
    if outer is not None and not taken and held <= outer.held:
        return None
    outer_held = None if outer is None else outer.held | taken
    return Scope(Lifting(frozenset(held), lift_value), outer_held)


def _is_chosen(value: Value, spec: PyTree) -> bool:
    return spec if isinstance(spec, bool) else bool(spec(value))


def _joins(value: Value, outer: Lifting | None) -> bool:
    """Whether an argument goes to the trace of an enclosing call.

    One with our operators does, to meet that trace's Values as equals instead of
    taking them for plain arrays.
    """
    kind = type(value)
    return outer is not None and kind._joins_nested_calls and kind not in outer.held


@sees_leaves
def _check_filter_spec(inputs: PyTree, filter_spec: PyTree) -> None:
    specs, prefix = jax.tree.flatten(filter_spec)
    for spec in specs:
        if not isinstance(spec, bool) and not callable(spec):
            raise TypeError(
                f"`filter_spec` must hold bools or functions, not {spec!r}."
            )
    try:
        prefix.flatten_up_to(jax.tree.map(lambda _: 0, inputs, is_leaf=is_value))
    except ValueError as error:
        raise ValueError(
            "`filter_spec` must be a prefix of `(fn, args, kwargs)`, such as "
            "`(False, (True, False), False)` to take the first of two arguments."
        ) from error


def _callable(result: PyTree) -> PyTree:
    """A result that now holds Values. A closure takes arrays, so needs `quaxify`."""
    if type(result) is jax.tree_util.Partial:
        return type(result)(quaxify(result.func), *result.args, **result.keywords)
    return quaxify(result) if type(result) is _compat.Pullback else result


@patches.around("set_mesh", "get_mesh")
def _in_eager_code(original: Callable[..., T], *args: object, **kwargs: object) -> T:
    """`jax.set_mesh` refuses to run under any trace, but only ours is harmless."""
    trace = trace_state.trace
    while isinstance(trace, QuaxTrace):
        trace = trace.parent_trace
    with set_current_trace(trace):
        return original(*args, **kwargs)
