"""The order in which a primitive is dispatched."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._constants.facts import UNDEFINED, remember
from .._constants.inference import infer, remember_results
from .._constants.lazy import (
    LazyBroadcast,
    allocated,
    apply_lazily,
    is_custom,
    stays_lazy,
)
from .._constants.recipes import (
    are_constants,
    note_closed_over,
    note_columns,
    note_results,
)
from .._constants.zeros import FOLLOWED, follow_zeros
from .._errors import annotate, operation
from .._jax import _compat, primitives
from .._jax._compat import Primitive, trace_state
from .._state import LIFTING, WATCHING, state
from .._values.checks import check_static, overridden_default
from .._values.deferred import is_deferred
from .._values.value import is_value, typeof
from .base import BaseTrace
from .deferral import is_spliced, shared_hook, with_origin
from .inlined import summarise
from .operation import HANDLERS, Operation, Scope, dense, handler_for, lifts, revealed
from .oversize import guarding
from .registry import FUNCTION_RULES, PRIMITIVE_RULES, Rules
from .tracer import QuaxTracer, StandInTracer

Params = dict[str, Any]


class QuaxTrace(BaseTrace):
    """Dispatches each primitive, and leaves the work to the trace below.

    Throughout, `args` are the operands as JAX gave them, `items` are the same without
    their disguises, and `out_aval` is the result's type if that is already known.
    """

    __slots__ = ()

    def process_primitive(
        self, primitive: Primitive, tracers: Sequence[Any], params: Params, /
    ) -> Any:
        # Operators and most of `jax.numpy` arrive as a small inlined jit. Unless a rule
        # wants the whole call, we dispatch its steps here and skip tracing it again.
        if primitive is primitives.JIT and _compat.is_inlined(params):
            jaxpr = params["jaxpr"]
            source, only = summarise(jaxpr)
            if source not in FUNCTION_RULES and primitive not in PRIMITIVE_RULES:
                if only is not None:
                    return [self._apply(only[0], tracers, only[1], only[2])]
                return self._inline(jaxpr, tracers)
        return self._apply(primitive, tracers, params, None)

    def _inline(self, jaxpr: _compat.ClosedJaxpr, args: Sequence[Any]) -> list[Any]:
        with _compat.set_current_trace(self):
            return _compat.evaluate(jaxpr, *args, inline=True)

    def _apply(
        self, primitive: Primitive, args: Sequence[Any], params: Params, out_aval: Any
    ) -> Any:
        """Take off the disguises, dispatch, and note what is known of the results."""
        items, custom, lazy = [], 0, False
        for x in args:
            kind = type(x)
            if kind is QuaxTracer and x._trace.scope is self.scope:
                x = x.value
                custom += 1
            elif kind is StandInTracer and x._trace.scope is self.scope:
                if is_deferred(x.value):
                    return self._on_deferred(primitive, args, params, out_aval)
                x, lazy = x.value, True
            items.append(x)

        trace, lifting = trace_state.trace, LIFTING.swap_local(None)
        trace_state.set_trace(self.parent_trace)
        try:
            if not custom and _compat.is_staging():
                note_closed_over(items)
            # A shortcut: if every operand is a Value and the table of facts is empty,
            # only a comparison can give a new fact.
            informed = (
                state.facts
                or custom < len(items)
                or primitive in primitives.COMPARISONS
            )
            fact = infer(primitive, items, params) if informed else None
            apply = self._on_values if custom else self._on_arrays
            if WATCHING.value is not None:
                apply = WATCHING.value.observe(apply)
            if state.budgets:
                apply = guarding(apply)
            out = apply(primitive, args, items, params, out_aval, lazy)
        except Exception as error:
            if custom:
                check_static(items)
                annotate(error, primitive.name, list(map(_kind, items)))
            raise
        finally:
            trace_state.set_trace(trace)
            LIFTING.set_local(lifting)

        constant = not custom and are_constants(items)
        # A result can have known zeros only if a jit makes them, if an operand is
        # plain, or if some array has them already.
        follows = primitive is primitives.JIT or (
            (state.zeros or custom < len(items)) and primitive in FOLLOWED
        )
        if constant or follows or fact is not None:
            outs = list(map(self.peek, out if primitive.multiple_results else [out]))
            if fact is not None:
                remember_results(outs, fact, items)
            if constant:
                note_results(primitive, items, params, outs)
            elif follows and not isinstance(fact, frozenset):
                follow_zeros(primitive, items, args, params, outs)
                if primitive is jax.lax.concatenate_p:
                    note_columns(outs[0], items, params["dimension"])
        return out

    def _on_values(
        self,
        primitive: Primitive,
        args: Sequence[Any],
        items: list[Any],
        params: Params,
        out_aval: Any,
        lazy: bool,
    ) -> Any:
        """Apply a primitive to operands of which some are Values."""
        if primitive in primitives.CALLBACKS:  # Their operands leave the trace.
            items = [revealed(x, typeof(arg)) for x, arg in zip(items, args)]
            args, lazy = list(map(self.wrap, items, map(typeof, args))), False
            if not any(map(is_value, items)):
                return self._on_arrays(primitive, args, items, params, out_aval, lazy)

        # 1. The most specific rule for the operands' types.
        if (rules := PRIMITIVE_RULES.get(primitive)) is not None:
            rule, out = (
                _ask_lazily(rules, items, params) if lazy else rules.ask(items, params)
            )
            if out is not NotImplemented:
                return self.accept(rule, primitive, args, params, out, out_aval)

        # 2. Core's handler, for control flow and for what changes no value.
        if (handler := handler_for(primitive)) is not None:
            out = self.handle(handler, primitive, args, items, params)
            if out is not NotImplemented:
                return out

        # 3. The operands' `defer_elementwise`.
        out = self._defer(primitive, args, items, params, out_aval)
        if out is not NotImplemented:
            return out

        # 4. All this again, with each `is_dense` Value as its array.
        if any(is_value(x) and type(x).is_dense for x in items):
            args = [
                dense(x, arg.aval) if is_value(x) and type(x).is_dense else arg
                for x, arg in zip(items, args)
            ]
            return self._apply(primitive, args, params, out_aval)

        # 5. The `default` that one of the operands' types overrides.
        if (default := overridden_default(items)) is not None:
            if lazy:
                out = hiding_laziness(
                    lambda *xs: default(primitive, list(xs), params), items
                )
            else:
                out = default(primitive, items, params)
            if out is not NotImplemented:
                return self.accept(default, primitive, args, params, out, out_aval)

        # 6. JAX's own primitive, on materialised operands.
        arrays = [dense(x, typeof(arg)) for x, arg in zip(items, args)]
        return primitive.bind(*arrays, **params)

    def _on_arrays(
        self,
        primitive: Primitive,
        args: Sequence[Any],
        items: list[Any],
        params: Params,
        out_aval: Any,
        lazy: bool,
    ) -> Any:
        """Apply a primitive to plain arrays, some of which may be lazy broadcasts."""
        # 1. A rule that names no Value.
        if (rules := PRIMITIVE_RULES.get(primitive)) is not None:
            rule = rules.choose(args, True)
            if rule is not None and not lifts(params):
                out = rule(*map(allocated, items), **params)
                if out is not NotImplemented:
                    return self.accept(rule, primitive, args, params, out, out_aval)

        # 2. Core's handler, if a sub-program may hold Values; or a lazy result.
        if (handler := HANDLERS.get(primitive)) is not None and handler.always:
            out = self.handle(handler, primitive, args, items, params)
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
        elif primitive in primitives.UNINITIALISED:
            # Nothing reads these entries, so we may choose zeros, which suit any type.
            aval, _ = primitive.abstract_eval(**params)
            if not jnp.issubdtype(aval.dtype, jax.dtypes.extended):
                return remember(_compat.zeros_like_aval(aval), UNDEFINED)

        # 3. JAX's own primitive.
        return primitive.bind(*map(allocated, items), **params)

    def _on_deferred(
        self, primitive: Primitive, args: Sequence[Any], params: Params, out_aval: Any
    ) -> Any:
        """Take one more deferred step, or else go on with plain arrays."""
        items = list(map(self.peek, args))
        if any(map(is_deferred, items)):
            with (
                _compat.set_current_trace(self.parent_trace),
                operation(primitive.name),
            ):
                out = self._defer(primitive, args, items, params, out_aval)
            if out is not NotImplemented:
                return out
            # A function's rules never see a deferred operand, so its steps may.
            is_inlined = primitive is primitives.JIT and _compat.is_inlined(params)
            alone = all(is_deferred(x) or not is_custom(x) for x in items)
            if is_inlined and alone and primitive not in PRIMITIVE_RULES:
                return self._inline(params["jaxpr"], args)
        args = list(map(self.undeferred, args))
        return self._apply(primitive, args, params, out_aval)

    def _defer(
        self,
        primitive: Primitive,
        args: Sequence[Any],
        items: list[Any],
        params: Params,
        out_aval: Any,
    ) -> Any:
        """Offer a step to `defer_elementwise`, or to `Deferred.reduce`."""
        if primitive in primitives.REDUCTIONS and is_deferred(items[0]):
            reduce = type(items[0]).reduce
            if (out := reduce(items[0], primitive, params)) is NotImplemented:
                return out
            return self.accept(reduce, primitive, args, params, out, out_aval)
        if primitive is primitives.JIT and is_spliced(items, params):
            return self._inline(params["jaxpr"], args)
        hook, avals = shared_hook(items), map(typeof, args)
        if hook is None or not primitives.is_elementwise(
            primitive, list(avals), params
        ):
            return NotImplemented
        out = hiding_laziness(lambda *xs: hook(primitive, list(xs), params), items)
        if out is NotImplemented:
            return out
        out = with_origin(out, primitive.name, items)
        return self.accept(hook, primitive, args, params, out, out_aval)


def _kind(x: Any) -> str:
    return type(x).__name__ if is_custom(x) else "array"


def _ask_lazily(rules: Rules, items: list[Any], params: Params) -> tuple[Any, Any]:
    chosen = []

    def ask(*operands: Any) -> Any:
        rule, out = rules.ask(operands, params)
        chosen.append(rule)
        return out

    out = hiding_laziness(ask, items)
    return chosen[0], out


def hiding_laziness(fn: Callable[..., Any], items: Sequence[Any]) -> Any:
    """Call a rule or a hook, with each lazy broadcast looking like a plain array.

    The call runs on a trace of its own, which allocates one only if it is used.
    """
    if not any(type(x) is LazyBroadcast for x in items):
        return fn(*items)
    trace = QuaxTrace(trace_state.trace, Scope(None))
    with _compat.set_current_trace(trace):
        out = fn(*(trace.wrap(x) if type(x) is LazyBroadcast else x for x in items))

    def unwrap(x: Any) -> Any:
        return trace.release(x) if is_value(x) else trace.unwrap(x)

    return list(map(unwrap, out)) if isinstance(out, list | tuple) else unwrap(out)
