"""The trace: it takes the disguise off each operand and dispatches the primitive."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from . import _compat, _gradients
from ._checks import (
    aval_of,
    check_nesting,
    check_static,
    checked_result,
    checked_results,
)
from ._compat import Primitive, trace_state, typeof
from ._context import LIFTING, WATCHING, annotate, operation, state
from ._facts import UNDEFINED, known, remember
from ._inference import INFERENCES
from ._lazy import LazyFill, apply_lazily, force, is_custom, is_huge
from ._registry import FUNCTION_RULES, PRIMITIVE_RULES
from ._tracer import LazyTracer, QuaxTracer
from ._value import Value, is_value, materialise

_JIT = _compat.primitive("jit")
_BROADCAST = _compat.primitive("broadcast_in_dim")
_EMPTY = _compat.primitives("empty", "empty2")


@dataclasses.dataclass(frozen=True, eq=False)
class Scope:
    """One call of `quaxify`. Its sub-programs run on new traces in the same scope.

    Attributes:
        held: The types that `filter_spec` holds back.
        outer_held: The same for the quaxified code that made this call, if any.
    """

    held: frozenset[type] | None
    outer_held: frozenset[type] | None = None


@dataclasses.dataclass(frozen=True)
class Operation:
    """One application of a primitive, as a handler sees it.

    Attributes:
        items: The operands: plain arrays, Values and lazy fills.
        avals: The type that the program gave each operand.
    """

    scope: Scope
    primitive: Primitive
    items: list[Any]
    avals: tuple[Any, ...]
    params: dict[str, Any]

    def bind(self, *leaves: Any, **changes: Any) -> list[Any]:
        """Bind the primitive to plain operands, with some parameters changed."""
        out = self.primitive.bind(*leaves, **{**self.params, **changes})
        return list(out) if self.primitive.multiple_results else [out]

    def is_plain(self) -> bool:
        """Whether no Value is among the operands or is lifted in a sub-program."""
        return not any(map(is_custom, self.items)) and not _lifts(self.params)

    def out_avals(self) -> list[Any]:
        """The types that the program expects of the results."""
        out, _ = self.primitive.abstract_eval(*self.avals, **self.params)
        return list(out) if self.primitive.multiple_results else [out]


# Core's own treatment of a primitive. It gives a list of results, or NotImplemented.
Handler = Callable[[Operation], Any]
HANDLERS: dict[Primitive, Handler] = {}
# The handlers that see plain operands too, since a body may lift a Value or fill.
ALWAYS_HANDLED: set[Primitive] = set()
# Primitives that hand over Python functions rather than jaxprs.
FUNCTION_HANDLERS: dict[str, Callable[..., Any]] = {}


def handles(*names: Primitive | str, always: bool = False) -> Callable[[Any], Any]:
    """Make a function core's handler for some of JAX's primitives, or others'."""

    def add(handler: Handler) -> Handler:
        for name in names:
            found = _compat.primitives(name) if isinstance(name, str) else [name]
            HANDLERS.update(dict.fromkeys(found, handler))
            ALWAYS_HANDLED.update(found if always else ())
        return handler

    return add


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
        tracer = LazyTracer if type(x) is LazyFill else QuaxTracer
        return tracer(self, x, aval_of(x) if aval is None else aval)

    def unwrap(self, x: Any) -> Any:
        """Take off the disguise, if this scope put it on."""
        if isinstance(x, QuaxTracer) and x._trace.scope is self.scope:
            return x.value
        return x

    def absorb(self, value: Value) -> Value:
        """Take the disguise off the leaves of a Value built in quaxified code."""
        leaves, tree = jax.tree.flatten(value)
        items = [force(self.unwrap(leaf)) for leaf in leaves]
        if all(item is leaf for item, leaf in zip(items, leaves)):
            return value
        value = jax.tree.unflatten(tree, items)
        if any(map(is_value, items)):
            check_nesting(value)
        return value

    def stage_value(self, val: Any) -> Any:
        if self.unwrap(val) is not val:
            return val
        return remember(self.parent.stage_value(val), known(val))

    def process_primitive(
        self, primitive: Primitive, tracers: Sequence[Any], params: dict[str, Any], /
    ) -> Any:
        if primitive is _JIT and _compat.is_inlined(params):
            jaxpr = params["jaxpr"]
            source = jaxpr.jaxpr.debug_info.func_src_info
            if source not in FUNCTION_RULES and _JIT not in PRIMITIVE_RULES:
                return self._inline(jaxpr, tracers)
        return self._apply(primitive, tracers, params, None)

    def _inline(self, closed: _compat.ClosedJaxpr, args: Sequence[Any]) -> list[Any]:
        """Run a jit's body on this trace. Most are one primitive, like `jnp.add`."""
        jaxpr = closed.jaxpr
        if len(jaxpr.eqns) == 1 and len(jaxpr.outvars) == 1:
            (eqn,) = jaxpr.eqns
            if (
                eqn.invars == jaxpr.invars
                and eqn.outvars == jaxpr.outvars
                and not eqn.primitive.multiple_results
                and _compat.binds_plainly(eqn.primitive)
            ):
                aval = eqn.outvars[0].aval
                return [self._apply(eqn.primitive, args, eqn.params, aval)]
        with _compat.set_current_trace(self):
            return _compat.evaluate(closed, *args, inline=True)

    def _apply(
        self,
        primitive: Primitive,
        args: Sequence[Any],
        params: dict[str, Any],
        out_aval: Any,
    ) -> Any:
        items, custom, lazy = [], False, False
        for x in args:
            kind = type(x)
            if kind is QuaxTracer and x._trace.scope is self.scope:
                x, custom = x.value, True
            elif kind is LazyTracer and x._trace.scope is self.scope:
                x, lazy = x.value, True
            items.append(x)
        infer = INFERENCES.get(primitive)
        fact = infer and infer(items, params)

        trace, lifting = trace_state.trace, LIFTING.swap_local(None)
        trace_state.set_trace(self.parent)
        try:
            apply = self._dispatch if custom else self._forward
            if WATCHING.value is not None:
                apply = _gradients.observing(apply)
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
                remember(self.unwrap(x), fact)
        return out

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

        if any(is_value(x) and type(x).is_dense for x in items):
            args = [
                dense(x, arg.aval) if is_value(x) and type(x).is_dense else arg
                for x, arg in zip(items, args)
            ]
            return self._apply(primitive, args, params, out_aval)

        if (default := _overridden_default(items)) is not None:
            if lazy:
                out = with_fills(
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
        """Apply a primitive to plain arrays, some of which may be lazy fills."""
        if (rules := PRIMITIVE_RULES.get(primitive)) is not None:
            rule = rules.choose(args, True)
            if rule is not None and not _lifts(params):
                out = rule(*map(force, items), **params)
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
        elif primitive is _BROADCAST and _is_huge_fill(items[0], params):
            return self.wrap(LazyFill(items[0], tuple(params["shape"])))
        elif (
            primitive in _EMPTY and (out := self._empty(primitive, params)) is not None
        ):
            return out
        return primitive.bind(*map(force, items), **params)

    def _empty(self, primitive: Primitive, params: dict[str, Any]) -> Any:
        """Zeros for uninitialised memory, so that it can stand for any fill."""
        aval, _ = primitive.abstract_eval(**params)
        if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended):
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
            avals = map(typeof, args)
            expected, _ = _compat.cached_abstract_eval(primitive, *avals, **params)
        if not primitive.multiple_results:
            return self.wrap(out, checked_result(rule, primitive.name, out, expected))
        avals = checked_results(rule, primitive.name, out, expected)
        return list(map(self.wrap, out, avals))

    def _handle_functions(
        self, name: str, args: Sequence[Any], *functions: Any, **params: Any
    ) -> tuple[list[Any], Any]:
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


def _is_huge_fill(operand: Any, params: dict[str, Any]) -> bool:
    return (
        not params["broadcast_dimensions"]
        and params["sharding"] is None
        and isinstance(known(operand), frozenset)
        and is_huge(params["shape"])
    )


def _lifts(params: dict[str, Any]) -> bool:
    """Whether a sub-program brings in a Value, though the operands are plain."""
    return any(
        eqn.primitive.name == "quax_lift" or _lifts(eqn.params)
        for jaxpr in _compat.jaxprs_in_params(params)
        for eqn in jaxpr.eqns
    )


def _overridden_default(items: Sequence[Any]) -> Callable[..., Any] | None:
    default, owner = None, None
    for x in items:
        kind = type(x)
        if is_value(x) and kind.default is not Value.default:
            if owner is not None and kind.default != default:
                raise TypeError(
                    f"Both {owner.__name__} and {kind.__name__} override `default`, so "
                    "neither can be chosen. Register a rule for the two together."
                )
            default, owner = kind.default, kind
    return default


def _ask_lazily(
    rules: Any, items: list[Any], params: dict[str, Any]
) -> tuple[Any, Any]:
    chosen = []

    def ask(*operands: Any) -> Any:
        chosen.append(rule := rules.choose(operands, False))
        return NotImplemented if rule is None else rule(*operands, **params)

    out = with_fills(ask, items)
    return chosen[0], out


def with_fills(fn: Callable[..., Any], items: Sequence[Any]) -> Any:
    """Call a rule or a hook, with each lazy fill looking like a plain array."""
    if not any(type(x) is LazyFill for x in items):
        return fn(*items)
    trace = QuaxTrace(trace_state.trace, Scope(None))
    with _compat.set_current_trace(trace):
        out = fn(*(trace.wrap(x) if type(x) is LazyFill else x for x in items))

    def unwrap(x: Any) -> Any:
        return trace.absorb(x) if is_value(x) else trace.unwrap(x)

    return list(map(unwrap, out)) if isinstance(out, list | tuple) else unwrap(out)


def dense(x: Any, aval: Any) -> Any:
    """`x` as a plain array of the type that the program gave it."""
    if not is_custom(x):
        return force(x)
    array = materialise(x)
    got = typeof(array)
    if not isinstance(aval, _compat.ShapedArray):
        return array
    if (got.shape, got.dtype) != (aval.shape, aval.dtype):
        raise TypeError(
            f"{type(x).__name__}.materialise() returned {got.str_short()}, but its "
            f"aval() is {aval.str_short()}. The two must agree in shape and dtype."
        )
    if got.weak_type != aval.weak_type:
        array = jax.lax.convert_element_type_p.bind(
            array, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
        )
    return remember(_compat.vary(array, _compat.varying_axes(aval)), known(x))


class running:
    """Run a block on a new trace in this scope, above the current one."""

    __slots__ = ("lifting", "outermost", "trace")

    def __init__(self, scope: Scope) -> None:
        self.trace = QuaxTrace(trace_state.trace, scope)

    def __enter__(self) -> QuaxTrace:
        self.outermost = state.facts is None
        if self.outermost:
            state.facts, state.consumed = {}, []
        self.lifting = LIFTING.swap_local(self.trace.scope.held)
        trace_state.set_trace(self.trace)
        return self.trace

    def __exit__(self, *_: object) -> None:
        trace_state.set_trace(self.trace.parent)
        LIFTING.set_local(self.lifting)
        if self.outermost and state.facts is not None:
            state.facts.clear()
            state.facts = None


def run(
    scope: Scope,
    fn: Callable[..., Sequence[Any]],
    items: Sequence[Any],
    avals: Sequence[Any],
) -> tuple[list[Any], list[Any]]:
    """Call a flat function on disguised items; give its results, and the
    type that the program gave each one that is a Value.
    """
    with running(scope) as trace:
        outs = fn(*map(trace.wrap, items, avals))
    types = [x.aval if isinstance(x, QuaxTracer) else None for x in outs]
    return list(map(trace.unwrap, outs)), types
