"""The trace: it takes the disguise off each operand and dispatches the primitive."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._constants.facts import UNDEFINED, known, remember
from .._constants.inference import INFERENCES
from .._constants.lazy import (
    LazyBroadcast,
    allocated,
    apply_lazily,
    is_custom,
    stays_lazy,
)
from .._errors import annotate, operation
from .._jax import _compat, primitives
from .._jax._compat import Primitive, trace_state, typeof
from .._state import LIFTING, WATCHING, state
from .._values.checks import (
    aval_of,
    check_nesting,
    check_static,
    checked_result,
    checked_results,
    expected_results,
    overridden_default,
)
from .._values.deferred import is_deferred
from .._values.value import Value, is_value
from .deferral import is_spliced, shared_hook, stays_deferred, with_origin
from .inlined import summaries, summarise
from .operation import (
    ALWAYS_HANDLED,
    FUNCTION_HANDLERS,
    HANDLERS,
    Operation,
    Scope,
    dense,
    lifts,
)
from .registry import FUNCTION_RULES, PRIMITIVE_RULES
from .tracer import DeferredTracer, LazyTracer, QuaxTracer


class QuaxTrace(_compat.Trace):
    """Dispatches each primitive, and leaves the work to the trace below."""

    __slots__ = ("parent", "scope")

    def __init__(self, parent: Any, scope: Scope) -> None:
        super().__init__()
        self.parent = parent
        self.scope = scope
        # Otherwise JAX expands hijax primitives for us, and drops their derivatives.
        self.requires_low = False

    def wrap(self, x: Any, aval: Any = None) -> Any:
        """Disguise `x` as an array, if it is a Value."""
        if not is_value(x):
            return x
        tracer = DeferredTracer if is_deferred(x) else QuaxTracer
        tracer = LazyTracer if type(x) is LazyBroadcast else tracer
        return tracer(self, x, aval_of(x) if aval is None else aval)

    def unwrap(self, x: Any) -> Any:
        """Take off the disguise, if this scope put it on."""
        if isinstance(x, QuaxTracer) and x._trace.scope is self.scope:
            return x.settle() if type(x) is DeferredTracer else x.value
        return x

    def peek(self, x: Any) -> Any:
        """As `unwrap`, but what is still deferred stays so."""
        deferred = type(x) is DeferredTracer and x._trace.scope is self.scope
        return x.value if deferred and x.settled is None else self.unwrap(x)

    def settled(self, x: Any) -> Any:
        """The plain array of a deferred tracer; anything else keeps its disguise."""
        return self.unwrap(x) if type(x) is DeferredTracer else x

    def absorb(self, value: Value) -> Value:
        """Take the disguise off the leaves of a Value built in quaxified code."""
        leaves, tree = jax.tree.flatten(value)
        items = [allocated(self.unwrap(leaf)) for leaf in leaves]
        if all(item is leaf for item, leaf in zip(items, leaves)):
            return value
        value = jax.tree.unflatten(tree, items)
        if any(map(is_value, items)):
            check_nesting(value)
        return value

    def stage_value(self, val: Any) -> Any:
        if self.peek(val) is not val:
            return val
        return remember(self.parent.stage_value(val), known(val))

    def process_primitive(
        self, primitive: Primitive, tracers: Sequence[Any], params: dict[str, Any], /
    ) -> Any:
        if primitive is primitives.JIT and _compat.is_inlined(params):
            jaxpr = params["jaxpr"]
            source, only = summaries.get(id(jaxpr)) or summarise(jaxpr)
            if source not in FUNCTION_RULES and primitives.JIT not in PRIMITIVE_RULES:
                if only is not None:
                    return [self._apply(only[0], tracers, only[1], only[2])]
                with _compat.set_current_trace(self):
                    return _compat.evaluate(jaxpr, *tracers, inline=True)
        return self._apply(primitive, tracers, params, None)

    def _apply(
        self,
        primitive: Primitive,
        args: Sequence[Any],
        params: dict[str, Any],
        out_aval: Any,
    ) -> Any:
        items, custom, lazy = [], 0, False
        for x in args:
            kind = type(x)
            if kind is QuaxTracer and x._trace.scope is self.scope:
                x = x.value
                custom += 1
            elif kind is LazyTracer and x._trace.scope is self.scope:
                x, lazy = x.value, True
            elif kind is DeferredTracer and x._trace.scope is self.scope:
                return self._apply_deferred(primitive, args, params, out_aval)
            items.append(x)

        trace, lifting = trace_state.trace, LIFTING.swap_local(None)
        trace_state.set_trace(self.parent)
        try:
            # Values have no facts until a literal has given some array one.
            informed = (
                custom < len(items)
                or state.facts
                or primitive in primitives.COMPARISONS
            )
            infer = INFERENCES.get(primitive) if informed else None
            fact = infer and infer(items, params)
            apply = self._dispatch if custom else self._forward
            if WATCHING.value is not None:
                apply = WATCHING.value.observe(apply)
            out = apply(primitive, args, items, params, out_aval, lazy)
        except Exception as error:
            if custom:
                check_static(items)
                annotate(error, primitive.name, list(map(_kind, items)))
            raise
        finally:
            trace_state.set_trace(trace)
            LIFTING.set_local(lifting)

        if fact is not None:
            for x in out if primitive.multiple_results else [out]:
                remember(self.peek(x), fact)
        return out

    def _apply_deferred(
        self,
        primitive: Primitive,
        args: Sequence[Any],
        params: dict[str, Any],
        out_aval: Any,
    ) -> Any:
        """Take one more deferred step, or else go on with plain arrays."""
        items = list(map(self.peek, args))
        if any(map(is_deferred, items)):
            with _compat.set_current_trace(self.parent), operation(primitive.name):
                out = self._defer(primitive, args, items, params, out_aval)
            if out is not NotImplemented:
                return out
        return self._apply(primitive, list(map(self.settled, args)), params, out_aval)

    def _defer(
        self,
        primitive: Primitive,
        args: Sequence[Any],
        items: list[Any],
        params: dict[str, Any],
        out_aval: Any,
    ) -> Any:
        """Offer an elementwise step to the operands' `defer_elementwise`."""
        if primitive is primitives.JIT and is_spliced(items, params):
            with _compat.set_current_trace(self):
                return _compat.evaluate(params["jaxpr"], *args, inline=True)
        hook = shared_hook(items)
        if hook is None or not primitives.is_elementwise(
            primitive, list(map(typeof, args)), params
        ):
            return NotImplemented
        out = hiding_laziness(lambda *xs: hook(primitive, list(xs), params), items)
        if out is NotImplemented:
            return out
        out = with_origin(out, primitive.name, items)
        return self._accept(hook, primitive, args, params, out, out_aval)

    def _dispatch(
        self,
        primitive: Primitive,
        args: Sequence[Any],
        items: list[Any],
        params: dict[str, Any],
        out_aval: Any,
        lazy: bool,
    ) -> Any:
        """Apply a primitive to Values: a rule, core's handler, `default`, or dense."""
        if (rules := PRIMITIVE_RULES.get(primitive)) is not None:
            if lazy:
                rule, out = _ask_lazily(rules, items, params)
            elif (rule := rules.choose(items, False)) is not None:
                out = rule(*items, **params)
            else:
                out = NotImplemented
            if out is not NotImplemented:
                return self._accept(rule, primitive, args, params, out, out_aval)

        if (out := self._handle(primitive, args, items, params)) is not NotImplemented:
            return out

        out = self._defer(primitive, args, items, params, out_aval)
        if out is not NotImplemented:
            return out

        if any(is_value(x) and type(x).is_dense for x in items):
            args = [
                dense(x, arg.aval) if is_value(x) and type(x).is_dense else arg
                for x, arg in zip(items, args)
            ]
            return self._apply(primitive, args, params, out_aval)

        if (default := overridden_default(items)) is not None:
            if lazy:
                out = hiding_laziness(
                    lambda *xs: default(primitive, list(xs), params), items
                )
            else:
                out = default(primitive, items, params)
            if out is not NotImplemented:
                return self._accept(default, primitive, args, params, out, out_aval)

        arrays = [dense(x, typeof(arg)) for x, arg in zip(items, args)]
        return primitive.bind(*arrays, **params)

    def _forward(
        self,
        primitive: Primitive,
        args: Sequence[Any],
        items: list[Any],
        params: dict[str, Any],
        out_aval: Any,
        lazy: bool,
    ) -> Any:
        """Apply a primitive to plain arrays, some of which may be lazy broadcasts."""
        if (rules := PRIMITIVE_RULES.get(primitive)) is not None:
            rule = rules.choose(args, True)
            if rule is not None and not lifts(params):
                out = rule(*map(allocated, items), **params)
                if out is not NotImplemented:
                    return self._accept(rule, primitive, args, params, out, out_aval)

        if primitive in ALWAYS_HANDLED:
            out = self._handle(primitive, args, items, params)
            if out is not NotImplemented:
                return out
        elif lazy:
            op = Operation(
                self.scope, primitive, items, tuple(map(typeof, args)), params
            )
            if outs := apply_lazily(primitive, items, params, op.out_avals):
                outs = list(map(self.wrap, outs))
                return outs if primitive.multiple_results else outs[0]
        elif primitive is jax.lax.broadcast_in_dim_p and stays_lazy(items[0], params):
            return self.wrap(LazyBroadcast(items[0], tuple(params["shape"])))
        elif (
            primitive in primitives.UNINITIALISED
            and (out := self._empty(primitive, params)) is not None
        ):
            return out
        return primitive.bind(*map(allocated, items), **params)

    def _empty(self, primitive: Primitive, params: dict[str, Any]) -> Any:
        """Zeros for uninitialised memory, so that it can stand for any fill."""
        aval, _ = primitive.abstract_eval(**params)
        if jnp.issubdtype(aval.dtype, jax.dtypes.extended):
            return None
        return remember(_compat.zeros_like_aval(aval), UNDEFINED)

    def _handle(
        self,
        primitive: Primitive,
        args: Sequence[Any],
        items: list[Any],
        params: dict[str, Any],
    ) -> Any:
        handler = HANDLERS.get(primitive)
        if handler is None and _compat.python_implementation(primitive) is not None:
            handler = FUNCTION_HANDLERS["python"]
        if handler is None:
            return NotImplemented
        op = Operation(self.scope, primitive, items, tuple(map(typeof, args)), params)
        if (outs := handler(op)) is NotImplemented:
            return NotImplemented
        if any(map(is_value, outs)):
            outs = list(map(self._wrap_as, outs, op.out_avals()))
        return outs if primitive.multiple_results else outs[0]

    def _wrap_as(self, x: Any, aval: Any) -> Any:
        """Disguise a handler's result, whose dtype a rule inside may have widened."""
        if is_value(x) and getattr(aval_of(x), "dtype", 0) != getattr(aval, "dtype", 0):
            aval = None
        return self.wrap(x, aval)

    def _accept(
        self,
        rule: Any,
        primitive: Primitive,
        args: Sequence[Any],
        params: dict[str, Any],
        out: Any,
        expected: Any,
    ) -> Any:
        """Check what a rule returned, and disguise it."""
        if expected is None:
            expected = expected_results(primitive, list(map(typeof, args)), params)
        if not primitive.multiple_results:
            return self.wrap(out, checked_result(rule, primitive.name, out, expected))
        if is_value(out) and not out._joins_nested_calls and hasattr(out, "__iter__"):
            out = list(out)  # unxt returns its results as one Value that yields them.
        avals = checked_results(rule, primitive.name, out, expected)
        return list(map(self.wrap, out, avals))

    def _handle_functions(
        self, name: str, args: Sequence[Any], *functions: Any, **params: Any
    ) -> tuple[list[Any], Any]:
        items = list(map(self.peek, args))
        if name != "custom_jvp_call" or not stays_deferred(items):
            items = list(map(self.unwrap, args))
        avals = tuple(map(typeof, args))
        with _compat.set_current_trace(self.parent), operation(name):
            handler = FUNCTION_HANDLERS[name]
            outs, out_avals, extra = handler(
                self.scope, items, avals, *functions, **params
            )
            return list(map(self.wrap, outs, out_avals)), extra

    def _call(self, fun: Any, args: Sequence[Any]) -> Any:
        with _compat.set_current_trace(self):
            return fun.call_wrapped(*args)

    def process_call(
        self, _: Any, fun: Any, args: Sequence[Any], params: Any, /
    ) -> Any:
        return self._call(fun, args)

    def process_custom_jvp_call(
        self, _: Any, fun: Any, jvp: Any, args: Sequence[Any], /, **params: Any
    ) -> Any:
        if self.parent is _compat.eval_trace:  # Nothing outside can differentiate.
            return self._call(fun, args)
        return self._handle_functions("custom_jvp_call", args, fun, jvp, **params)[0]

    def process_custom_vjp_call(
        self,
        _: Any,
        fun: Any,
        fwd: Any,
        bwd: Any,
        args: Sequence[Any],
        /,
        **params: Any,
    ) -> Any:
        if self.parent is _compat.eval_trace:
            return self._call(fun, args)
        return self._handle_functions("custom_vjp_call", args, fun, fwd, bwd, **params)[
            0
        ]

    def process_shard_map(
        self, primitive: Primitive, fun: Any, args: Sequence[Any], **params: Any
    ) -> Any:
        outs, tree = self._handle_functions("shard_map", args, primitive, fun, **params)
        return tree.update(outs)


def _kind(x: Any) -> str:
    return type(x).__name__ if is_custom(x) else "array"


def _ask_lazily(
    rules: Any, items: list[Any], params: dict[str, Any]
) -> tuple[Any, Any]:
    chosen = []

    def ask(*operands: Any) -> Any:
        chosen.append(rule := rules.choose(operands, False))
        return NotImplemented if rule is None else rule(*operands, **params)

    out = hiding_laziness(ask, items)
    return chosen[0], out


def hiding_laziness(fn: Callable[..., Any], items: Sequence[Any]) -> Any:
    """Call a rule or a hook, with each lazy broadcast looking like a plain array."""
    if not any(type(x) is LazyBroadcast for x in items):
        return fn(*items)
    trace = QuaxTrace(trace_state.trace, Scope(None))
    with _compat.set_current_trace(trace):
        out = fn(*(trace.wrap(x) if type(x) is LazyBroadcast else x for x in items))

    def unwrap(x: Any) -> Any:
        return trace.absorb(x) if is_value(x) else trace.unwrap(x)

    return list(map(unwrap, out)) if isinstance(out, list | tuple) else unwrap(out)
