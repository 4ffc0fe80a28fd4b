"""The half of the trace that faces JAX: tracers going in and out, and its callbacks."""

from collections.abc import Callable, Sequence
from types import NotImplementedType
from typing import Any, TypeGuard

import jax

from .._constants.facts import fact_of, remember
from .._constants.lazy import LazyBroadcast
from .._constants.recipes import are_constants, note_closed_over, note_results
from .._errors import applying
from .._jax import _compat
from .._jax._compat import Aval, Params, Primitive, Trace, Tracer, WrappedFun
from .._state import state
from .._values.base import is_value, typeof
from .._values.checks import (
    aval_of,
    check_nesting,
    checked_result,
    checked_results,
    expected_results,
)
from .._values.deferred import is_deferred
from .._values.value import Item, Value
from . import hypot
from .deferral import stays_deferred
from .operation import (
    HANDLERS,
    Handler,
    Operation,
    Results,
    Scope,
    TypedResults,
    revealed,
)
from .oversize import check_ahead, checked_array, note_size
from .registry import TRACED, has_function_rules
from .tracer import QuaxTracer, StandInTracer


class BaseTrace(_compat.Trace):
    """Disguises Values as arrays. `QuaxTrace` adds the order of dispatch."""

    __slots__ = ("parent_trace", "scope")

    def __init__(self, parent_trace: Trace, scope: Scope) -> None:
        super().__init__()
        self.parent_trace = parent_trace
        self.scope = scope
        # Otherwise JAX expands hijax primitives for us, and drops their derivatives.
        self.requires_low = False

    def wrap(self, x: Any, aval: Aval | None = None) -> Any:
        """Disguise `x` as an array, if it is a Value."""
        if not is_value(x):
            return x
        kind = type(x)
        aval = aval_of(x) if aval is None else aval
        TRACED.add(kind)
        if kind.dense_budget is not Value.dense_budget:
            note_size(x, aval)
        if _compat.disable_jit.value and state.known is not None:
            # Without `jit`, we would never see the calls that function rules are for.
            _compat.disable_jit.set_local(not has_function_rules(kind))
        return (StandInTracer if kind._poses_as_array else QuaxTracer)(self, x, aval)

    def owns(self, x: object) -> TypeGuard[QuaxTracer]:
        """Whether `x` is a disguise that this scope put on."""
        return isinstance(x, QuaxTracer) and x._trace.scope is self.scope  # pyright: ignore[reportAttributeAccessIssue]

    def peek(self, x: Item) -> Item:
        """Take off the disguise. A `Deferred` stays so, unless it has been computed."""
        if not self.owns(x):
            return x
        if type(x) is StandInTracer and x.array is not None and is_deferred(x.value):
            return x.array
        return x.value

    def unwrap(self, x: Item) -> Item:
        """Take off the disguise, and compute a `Deferred`."""
        return self.peek(self.undeferred(x))

    def undeferred(self, x: Item) -> Item:
        """The plain array of a deferred tracer; anything else keeps its disguise."""
        if type(x) is StandInTracer and is_deferred(x.value) and self.owns(x):
            return checked_array(x.as_array(), "broadcast_in_dim")
        return x

    def release(self, x: Item, *, outermost: bool = False) -> Item:
        """What the caller of `quaxify` gets for one result."""
        if self.owns(x):
            if type(x) is StandInTracer:
                if type(x.value) is LazyBroadcast:
                    check_ahead("broadcast_in_dim", lambda: [x.aval])
                return checked_array(x.as_array(), "broadcast_in_dim")
            return revealed(x.value, x.aval) if outermost else x.value
        if not isinstance(x, Value):
            return x
        # A Value that was built in quaxified code may have tracers for leaves.
        leaves, tree = jax.tree.flatten(x)
        value, items = x, list(map(self.release, leaves))
        if any(item is not leaf for item, leaf in zip(items, leaves)):
            value = tree.unflatten(items)
        if any(map(is_value, items)):
            check_nesting(value)
        return revealed(value, None) if outermost else value

    def accept(self, rule: Callable[..., object], op: Operation, out: Any) -> Results:
        """Check what a rule returned, and disguise it."""
        primitive = op.primitive
        if not primitive.multiple_results:
            expected = op.out_aval or expected_results(primitive, op.avals, op.params)
            return self.wrap(out, checked_result(rule, primitive.name, out, expected))
        if is_value(out) and not out._joins_nested_calls and hasattr(out, "__iter__"):
            out = list(out)  # unxt returns its results as one Value that yields them.
        expected = expected_results(primitive, op.avals, op.params)
        avals = checked_results(rule, primitive.name, out, expected)
        return list(map(self.wrap, out, avals))

    def handle(self, handler: Handler, op: Operation) -> Results | NotImplementedType:
        """Run one of core's handlers, and disguise its results."""
        if (outs := handler.apply(op)) is NotImplemented:
            return NotImplemented
        if type(outs) is TypedResults:
            wrapped = list(map(self.wrap, outs.outs, outs.avals))
            return wrapped if outs.container is None else outs.container.update(wrapped)
        if any(map(is_value, outs)):
            outs = list(map(self._wrap_as, outs, op.out_avals()))
        return outs if op.primitive.multiple_results else outs[0]

    def operation(
        self, primitive: Primitive, args: Sequence[Item], params: Params
    ) -> Operation:
        """A primitive's application to these operands, as JAX gave them."""
        items, avals = list(map(self.peek, args)), tuple(map(typeof, args))
        return Operation(self.scope, primitive, items, avals, params)

    def _wrap_as(self, x: Item, aval: Aval) -> Item:
        """Disguise a handler's result, whose dtype a rule inside may have widened."""
        if not isinstance(x, Value):
            return x
        is_same = getattr(aval_of(x), "dtype", None) == getattr(aval, "dtype", None)
        return self.wrap(x, aval if is_same else None)

    def stage_value(self, val: Item) -> Item:
        if self.owns(val):
            return val
        out = remember(self.parent_trace.stage_value(val), fact_of(val))
        if out is not val:
            if isinstance(out, Tracer):
                note_closed_over([val])
            if are_constants([val]):
                note_results(None, [val], {}, [out])
        return out

    # JAX calls these in place of `process_primitive` for the primitives that take
    # Python functions. Their handlers find those in the parameter `functions`.

    def process_call(
        self, _: Primitive, fun: WrappedFun, args: Sequence[Item], params: Params, /
    ) -> Sequence[Item]:
        with _compat.set_current_trace(self):
            return _compat.call_afresh(fun)(*args)

    def process_custom_jvp_call(
        self,
        primitive: Primitive,
        fun: WrappedFun,
        jvp: WrappedFun,
        args: Sequence[Item],
        /,
        **params: Any,
    ) -> Sequence[Item]:
        def call(args: Sequence[Item]) -> Sequence[Item]:
            if self.parent_trace is _compat.eval_trace:  # Nothing can differentiate it.
                return self.process_call(primitive, fun, args, params)
            if not stays_deferred(list(map(self.peek, args))):
                args = list(map(self.undeferred, args))
            return self._handle_functions(primitive, args, params, fun, jvp)

        if _compat.is_lax_hypot(fun):
            outs = hypot.on_ratios(self, fun, args, call)
            if outs is not NotImplemented:
                return outs
        return call(args)

    def process_custom_vjp_call(
        self,
        primitive: Primitive,
        fun: WrappedFun,
        fwd: WrappedFun,
        bwd: WrappedFun,
        args: Sequence[Item],
        /,
        **params: Any,
    ) -> Sequence[Item]:
        if self.parent_trace is _compat.eval_trace:
            return self.process_call(primitive, fun, args, params)
        args = list(map(self.undeferred, args))
        return self._handle_functions(primitive, args, params, fun, fwd, bwd)

    def process_shard_map(
        self,
        primitive: Primitive,
        fun: Callable[..., object],
        args: Sequence[Item],
        **params: Any,
    ) -> Any:
        args = list(map(self.undeferred, args))
        return self._handle_functions(primitive, args, params, fun)

    def _handle_functions(
        self,
        primitive: Primitive,
        args: Sequence[Item],
        params: Params,
        *functions: object,
    ) -> Any:
        op = self.operation(primitive, args, {**params, "functions": functions})
        with _compat.set_current_trace(self.parent_trace), applying(primitive.name):
            return self.handle(HANDLERS[primitive], op)
