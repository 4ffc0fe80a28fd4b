"""The order in which a primitive is dispatched."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from types import NotImplementedType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._constants.facts import UNDEFINED, remember
from .._constants.lazy import (
    LazyBroadcast,
    allocated,
    broadcast_lazily,
    is_custom,
    is_rearranged_scalar,
    sources_for,
    stays_lazy,
    unbroadcast,
)
from .._constants.recipes import note_closed_over, note_recipe, recipe_of
from .._constants.transfer import SOURCES, transfer
from .._constants.zeros import note_zeros, zeros_of
from .._errors import annotate, applying
from .._jax import _compat, primitives
from .._jax._compat import Aval, Jaxpr, Params, Primitive, trace_state
from .._jax.context import is_staging
from .._jax.jaxprs import evaluate
from .._jax.jits import is_inlined
from .._state import LIFTING, WATCHING, state
from .._values.base import is_value, typeof
from .._values.checks import check_static, overridden_default
from .._values.deferred import is_deferred
from .._values.stand_in import StandIn
from .._values.value import Item, Value
from .base import BaseTrace
from .deferral import is_spliced, shared_hook, with_origin
from .inlined import summarise
from .operation import (
    HANDLERS,
    SHORTCUTS,
    Operation,
    Results,
    Scope,
    dense,
    handler_for,
    lifts,
    revealed,
)
from .oversize import check_ahead, checked_array, guarding
from .registry import FUNCTION_RULES, PRIMITIVE_RULES, Rules
from .tracer import QuaxTracer, StandInTracer


class QuaxTrace(BaseTrace):
    """Dispatches each primitive, and leaves the work to the trace below."""

    __slots__ = ()

    def process_primitive(
        self, primitive: Primitive, tracers: Sequence[Item], params: Params, /
    ) -> Results:
        # Operators and most of `jax.numpy` arrive as a small inlined jit. Unless a rule
        # wants the whole call, we dispatch its steps here and skip tracing it again.
        if primitive is primitives.JIT and is_inlined(params):
            jaxpr = params["jaxpr"]
            source, only = summarise(jaxpr)
            if source not in FUNCTION_RULES and primitive not in PRIMITIVE_RULES:
                if only is not None:
                    return [self._apply(only[0], tracers, only[1], only[2])]
                return self._inline(jaxpr, tracers)
        elif primitive in SHORTCUTS and self.parent_trace is _compat.eval_trace:
            out = SHORTCUTS[primitive](self.scope, tracers, params)
            if out is not NotImplemented:
                return out
        return self._apply(primitive, tracers, params, None)

    def _inline(self, jaxpr: Jaxpr, args: Sequence[Item]) -> list[Array]:
        with _compat.set_current_trace(self):
            return evaluate(jaxpr, *args, inline=True)

    def _apply(
        self,
        primitive: Primitive,
        args: Sequence[Item],
        params: Params,
        out_aval: Aval | None,
    ) -> Any:
        """Take off the disguises, dispatch, and note what is known of the results."""
        # Every operation comes this way, so `peek` and `applying` are written out here.
        items, avals = [], []
        custom = stand_ins = 0  # How many are users' Values; how many are `StandIn`s.
        for x in args:
            if type(x) is QuaxTracer and x._trace.scope is self.scope:
                item, aval = x.value, x.aval
                custom += 1
            elif type(x) is StandInTracer and x._trace.scope is self.scope:
                if is_deferred(x.value):
                    return self._on_deferred(primitive, args, params)
                item, aval = x.value, x.aval
                if is_custom(item):
                    stand_ins += 1
            else:
                item, aval = x, _compat.array_type(x)
            items.append(item)
            avals.append(aval)
        op = Operation(self.scope, primitive, items, avals, params, out_aval)

        trace, lifting = trace_state.trace, LIFTING.swap_local(None)
        trace_state.set_trace(self.parent_trace)
        try:
            if not custom and is_staging():
                note_closed_over(items)
            apply = self._on_values if custom or stand_ins else self._on_arrays
            if custom and stand_ins and overridden_default(items) is not None:
                # That type's rules are written for the array, or for an ordinary Value.
                apply = functools.partial(self._again, kind=StandIn)
            if WATCHING.value is not None:
                apply = WATCHING.value.observe(apply)
            if state.budgets:
                apply = guarding(apply)
            out: Any = apply(op)
            # Most steps on Values alone have nothing to pass on.
            if state.known or custom < len(items) or not custom or primitive in SOURCES:
                outs = map(self.peek, out if primitive.multiple_results else [out])
                transfer(primitive, items, avals, params, list(outs), plain=not custom)
            return out
        except Exception as error:
            if custom or stand_ins:
                check_static(items)
                annotate(error, primitive.name, list(map(_kind, items)))
            raise
        finally:
            trace_state.set_trace(trace)
            LIFTING.set_local(lifting)

    def _on_values(self, op: Operation) -> Results:
        """Apply a primitive to operands of which some are Values."""
        primitive, params = op.primitive, op.params
        if primitive in primitives.CALLBACKS:  # Their operands leave the trace.
            op = dataclasses.replace(op, items=list(map(revealed, op.items, op.avals)))
            if not any(map(is_value, op.items)):
                return self._on_arrays(op)
        items = op.items
        if primitive is jax.lax.convert_element_type_p and _changes_nothing(op):
            return self.wrap(items[0], op.avals[0])

        # 1. The most specific rule for the operands' types.
        if (rules := PRIMITIVE_RULES.get(primitive)) is not None:
            if LazyBroadcast in map(type, items):
                rule, out = _ask_lazily(rules, items, params)
            else:
                rule = rules.choose(items, False)
                out = NotImplemented if rule is None else rule(*items, **params)
            if rule is not None and out is not NotImplemented:
                return self.accept(rule, op, out)

        # 2. Core's handler, for control flow and for what changes no value.
        if (handler := handler_for(primitive)) is not None:
            out = self.handle(handler, op)
            if out is not NotImplemented:
                return out

        # 3. The operands' `defer_elementwise`.
        if (out := self._defer(op)) is not NotImplemented:
            return out

        # 4. All this again, with each `is_dense` Value as its array.
        if any(is_custom(x) and type(x).is_dense for x in items):
            return self._again(op)

        # 5. The `default` that one of the operands' types overrides.
        if (default := overridden_default(items)) is not None:
            out = hiding_laziness(lambda *xs: default(primitive, [*xs], params), items)
            if out is not NotImplemented:
                return self.accept(default, op, out)

        # 6. JAX's own primitive, on materialised operands.
        return primitive.bind(*map(dense, items, op.avals), **params)

    def _again(self, op: Operation, kind: type[Value] = Value) -> Results:
        """Dispatch anew, with each `is_dense` Value of a kind as its array."""
        args = [
            self.wrap(_as_array(op, x, aval), aval)
            if isinstance(x, kind) and type(x).is_dense
            else self.wrap(x, aval)
            for x, aval in zip(op.items, op.avals)
        ]
        return self._apply(op.primitive, args, op.params, op.out_aval)

    def _on_arrays(self, op: Operation) -> Results:
        """Apply a primitive to plain arrays, some of which may be lazy broadcasts."""
        primitive, items, params = op.primitive, op.items, op.params
        lazy = LazyBroadcast in map(type, items)

        if lazy and (sources := sources_for(primitive, items, params)) is not None:
            out = self._apply(primitive, sources, params, None)
            return self._broadcast(out, op.out_avals()[0].shape)

        # 1. A rule that names no Value.
        if (rules := PRIMITIVE_RULES.get(primitive)) is not None:
            rule = rules.choose(list(map(self.wrap, items)) if lazy else items, True)
            if rule is not None and not lifts(params):
                out = rule(*map(allocated, items), **params)
                if out is not NotImplemented:
                    return self.accept(rule, op, out)

        # 2. Core's handler, if a sub-program may hold Values; or a lazy result.
        if (handler := HANDLERS.get(primitive)) is not None and handler.always:
            out = self.handle(handler, op)
            if out is not NotImplemented:
                return out
        elif lazy and is_rearranged_scalar(primitive, items, params):
            scalar = unbroadcast(items[0])
            outs = [broadcast_lazily(scalar, x.shape) for x in op.out_avals()]
            outs = list(map(self.wrap, outs))
            return outs if primitive.multiple_results else outs[0]
        elif (
            primitive in _BROADCASTING
            and not lazy
            and stays_lazy(primitive, items, params)
        ):
            return self._broadcast(self._source(op), tuple(params["shape"]))
        elif primitive in primitives.UNINITIALISED:
            # Nothing reads these entries, so we may choose zeros, which suit any type.
            aval, _ = primitive.abstract_eval(**params)
            if not jnp.issubdtype(aval.dtype, jax.dtypes.extended):
                return remember(_compat.zeros_like_aval(aval), UNDEFINED)

        # 3. JAX's own primitive.
        if state.budgets:
            lazies = [typeof(x) for x in items if type(x) is LazyBroadcast]
            check_ahead(primitive.name, lambda: [*lazies, *op.out_avals()])
        return primitive.bind(*map(allocated, items), **params)

    def _source(self, op: Operation) -> Item:
        """The result of an `iota` or a broadcast, with no axis that only repeats."""
        if op.primitive is jax.lax.iota_p:
            axis = op.params["dimension"]
            lengths = {axis: op.params["shape"][axis]}
        else:
            lengths = dict(zip(op.params["broadcast_dimensions"], op.avals[0].shape))
        if not lengths:
            return op.items[0]
        shape = tuple(lengths.get(axis, 1) for axis in range(len(op.params["shape"])))
        return self._apply(op.primitive, op.items, op.params | {"shape": shape}, None)

    def _broadcast(self, source: Item, shape: tuple[int, ...]) -> Item:
        """Broadcast axes of length one, lazily unless a rule has made a Value."""
        if typeof(source).shape == shape:
            return source
        if not self.owns(source):
            return self.wrap(LazyBroadcast(source, shape))
        with _compat.set_current_trace(self):
            return jnp.broadcast_to(source, shape)

    def _on_deferred(
        self, primitive: Primitive, args: Sequence[Item], params: Params
    ) -> Results:
        """Take one more deferred step, or else go on with plain arrays."""
        op = self.operation(primitive, args, params)
        if any(map(is_deferred, op.items)):
            with _compat.set_current_trace(self.parent_trace), applying(primitive.name):
                out = self._defer(op, args)
            if out is not NotImplemented:
                return out
            # A function's rules never see a deferred operand, so its steps may.
            inlines = primitive is primitives.JIT and is_inlined(params)
            alone = all(is_deferred(x) or not is_custom(x) for x in op.items)
            if inlines and alone and primitive not in PRIMITIVE_RULES:
                return self._inline(params["jaxpr"], args)
        return self._apply(primitive, list(map(self.undeferred, args)), params, None)

    def _defer(
        self, op: Operation, args: Sequence[Item] | None = None
    ) -> Results | NotImplementedType:
        """Offer a step to `defer_elementwise`, or to `Deferred.reduce`.

        `args` are the operands' tracers, if some hold an array once it is computed.
        """
        primitive, items, params = op.primitive, op.items, op.params
        if primitive in primitives.REDUCTIONS and is_deferred(items[0]):
            reduce = type(items[0]).reduce
            out = reduce(items[0], primitive, params)
            return out if out is NotImplemented else self.accept(reduce, op, out)
        if primitive is primitives.JIT and is_spliced(items, params):
            args = args or list(map(self.wrap, items, op.avals))
            return self._inline(params["jaxpr"], args)
        hook = shared_hook(items)
        if hook is None or not primitives.is_elementwise(primitive, op.avals, params):
            return NotImplemented
        out = hiding_laziness(lambda *xs: hook(primitive, list(xs), params), items)
        if out is NotImplemented:
            return out
        return self.accept(hook, op, with_origin(out, primitive.name, items))


_BROADCASTING = primitives.named("broadcast_in_dim", "iota")


def _as_array(op: Operation, x: Item, aval: Aval) -> Item:
    """The array of an `is_dense` Value, which a `StandIn` has yet to allocate."""
    if not isinstance(x, StandIn):
        return dense(x, aval)
    # Another type's `default` may get by without that array.
    has_default = overridden_default(op.items) is not None
    if has_default and (out := type(x).for_other_types(x)) is not NotImplemented:
        return out
    check_ahead(op.primitive.name, lambda: [aval])
    array = checked_array(dense(x, aval), op.primitive.name)
    return note_zeros(note_recipe(array, recipe_of(x)), zeros_of(x, reads=False))


def _changes_nothing(cast: Operation) -> bool:
    """JAX leaves out such a cast, except on a tracer whose entries can be read."""
    (aval,), params = cast.avals, cast.params
    is_same = (aval.dtype, aval.weak_type) == (params["new_dtype"], params["weak_type"])
    return is_same and params["sharding"] is None


def _kind(x: Item) -> str:
    return type(x).__name__ if is_custom(x) else "array"


def _ask_lazily(rules: Rules, items: list[Item], params: Params) -> tuple[Any, Any]:
    """The rule for operands that include a lazy broadcast, and its result."""
    rule = None

    def ask(*operands: Item) -> object:
        nonlocal rule
        rule = rules.choose(operands, False)
        return NotImplemented if rule is None else rule(*operands, **params)

    out = hiding_laziness(ask, items)
    return rule, out


def hiding_laziness(fn: Callable[..., Any], items: Sequence[Item]) -> Any:
    """Call a rule or a hook, with each lazy broadcast looking like a plain array.

    The call runs on a trace of its own, which allocates one only if it is used.
    """
    if LazyBroadcast not in map(type, items):
        return fn(*items)
    trace = QuaxTrace(trace_state.trace, Scope(None))
    with _compat.set_current_trace(trace):
        out = fn(*(trace.wrap(x) if type(x) is LazyBroadcast else x for x in items))

    def unwrap(x: Item) -> Item:
        return trace.release(x) if is_value(x) else trace.unwrap(x)

    return list(map(unwrap, out)) if isinstance(out, list | tuple) else unwrap(out)
