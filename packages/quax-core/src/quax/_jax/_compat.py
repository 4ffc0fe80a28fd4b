"""Every private JAX import, and every difference between JAX versions."""

# pyright: reportPrivateImportUsage=false

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.extend.core
import numpy as np
from equinox._module import _module
from equinox.internal import _primitive as equinox_primitive
from jax._src import (
    ad_util,
    api,
    api_util,
    array,
    config,
    core,
    debugging,
    dtypes,
    shard_map,
    sharding_impls,
    source_info_util,
    tree_util,
    util,
)
from jax._src import linear_util as lu
from jax._src.export import _export
from jax._src.interpreters import partial_eval as pe

T = TypeVar("T")

AbstractValue = core.AbstractValue
ArrayImpl = array.ArrayImpl
Primitive = core.Primitive
ShapedArray = core.ShapedArray
SymbolicZero = ad_util.SymbolicZero
Trace = core.Trace
Tracer = core.Tracer
UNSPECIFIED = sharding_impls.UNSPECIFIED
Zero = ad_util.Zero
Pullback = api.VJP

# From 0.11 on a `Jaxpr` is its own `ClosedJaxpr`: `.jaxpr` and `.consts` work on both.
ClosedJaxpr = Any

cached_abstract_eval = pe._cached_abstract_eval
cached_by_jaxpr = functools.partial(util.weakref_lru_cache, trace_context_in_key=False)
checks_leaks = config.check_tracer_leaks
constant_folding = config.eager_constant_folding
disable_jit = config.disable_jit
equinox_module = _module
eval_trace = core.eval_trace
flatten_one_level = tree_util.default_registry.flatten_one_level
function_source = api_util.fun_sourceinfo
is_user_file = source_info_util.is_user_filename
jaxprs_in_params = core.jaxprs_in_params
shard_aval = shard_map.shard_aval
unshard_aval = shard_map.unshard_aval
sliced_aval = core.mapped_leading_aval
stacked_aval = core.unmapped_leading_aval
move_to_front = pe.move_binders_to_front
set_current_trace = core.set_current_trace
trace_context = config.trace_context
trace_state = core.trace_ctx
array_type = core.typeof
valid_jaxtype = core.valid_jaxtype
zeros_like_aval = ad_util.zeros_like_aval

EQUINOX_BATCHED = equinox_primitive._vprim_p
"""What a primitive from `equinox.internal.create_vprim` becomes under `vmap`."""


UPGRADES = [
    getattr(config, name)
    for name in ("custom_jvp3", "custom_vjp3", "remat3", "scan3")
    if hasattr(config, name)
]
"""The flags that make JAX write these four operations as hijax primitives."""

_VERSION = jax.__version_info__[:2]
_INLINE = api.Inline.JAX_EARLY if hasattr(api, "Inline") else True


# The parts of `jax._src` with primitives that any program may use. `import jax` loads
# them all. Others, such as Pallas, reuse these names for primitives of their own.
_PRIMITIVE_HOMES = frozenset({
    "ad_checkpoint", "ad_util", "callback", "checkify", "core", "cudnn",
    "custom_batching", "custom_derivatives", "custom_partitioning", "debugging",
    "dispatch", "export", "ffi", "hijax", "interpreters", "lax", "pjit", "random",
    "shard_map", "state",
})  # fmt: skip


@functools.cache
def _primitives() -> dict[str, set[Primitive]]:
    found: dict[str, set[Primitive]] = {}
    for name, module in list(sys.modules.items()):
        if name.startswith("jax._src.") and name.split(".")[2] in _PRIMITIVE_HOMES:
            for item in list(vars(module).values()):
                if issubclass(type(item), Primitive):
                    found.setdefault(item.name, set()).add(item)
    return found


def primitive(name: str) -> Primitive | None:
    """Return JAX's primitive of this name, or `None` if this version has none.

    JAX exports only some of its primitives, and the set changes between releases.

    Examples:
        >>> import jax, quax
        >>> quax.primitive("add") is jax.lax.add_p
        True
    """
    first, *others = _primitives().get(name) or [None]
    if others:
        raise LookupError(
            f"JAX {jax.__version__} has several primitives named {name!r}. Import the "
            "one that you mean from the module that defines it."
        )
    return first


def user_context(default: Any) -> Any:
    """A thread-local in every JAX cache key, with `swap_local` and `set_local`."""
    return jax.make_user_context(default)._obj


def check_arguments_of_type(kind: type, check: Callable[[Any], None]) -> None:
    """Have JAX call `check` before it takes an instance of this class for an array."""

    def checked(handler: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda x: check(x) or handler(x)

    if issubclass(kind, np.ndarray):
        core.pytype_aval_mappings[kind] = checked(core.pytype_aval_mappings[np.ndarray])
        canonical = lambda x: dtypes.canonicalize_value(np.asarray(x))
        dtypes.register_canonicalize_value_handler(kind, checked(canonical))


def held_weakly(kind: type[T]) -> type[T]:
    """A class decorator for a large parameter of a primitive.

    JAX caches what it has worked out for a primitive's parameters, and so keeps
    thousands of them alive. It lets go of an instance of this class.
    """
    util.weakref_cache_key_types.add(kind)
    return kind


def allow_in_exports(
    kind: type, dump: Callable[[Any], bytes], load: Callable[[bytes], Any]
) -> None:
    """Tell `jax.export` how to serialise a pytree class's static data.

    JAX's own function for this refuses a class that has been defined again.
    """
    name = f"{kind.__module__}.{kind.__qualname__}"
    unflatten = lambda static, children: tree_util._registry[kind].from_iter(
        static, children
    )
    _export.serialization_registry[kind] = name, dump
    _export.deserialization_registry[name] = kind, load, unflatten  # pyright: ignore[reportArgumentType]


def closed(jaxpr: Any, consts: Sequence[Any] = ()) -> ClosedJaxpr:
    """Attach constants to a jaxpr that takes them as its first inputs."""
    return jax.extend.core.ClosedJaxpr(jaxpr, list(consts))


def as_closed(jaxpr: Any) -> ClosedJaxpr:
    """The jaxpr in a primitive's parameter, whether or not that was closed."""
    return jaxpr if hasattr(jaxpr, "consts") else pe.close_jaxpr(jaxpr)


def evaluate(jaxpr: ClosedJaxpr, *args: Any, inline: bool = False) -> list[Any]:
    """Bind a jaxpr's equations in turn; inlined, they take the caller's source line."""
    return core.eval_jaxpr(
        jaxpr.jaxpr, jaxpr.consts, *args, propagate_source_info=not inline
    )


def apply_equation(eqn: Any, args: Sequence[Any]) -> list[Any]:
    """Bind one equation's primitive to other operands."""
    with eqn.ctx.manager:
        out = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(out) if eqn.primitive.multiple_results else [out]


def stage(
    fn: Callable[..., Sequence[Any]],
    avals: Sequence[AbstractValue],
    debug_info: Any = None,
) -> tuple[Any, list[Any]]:
    """Trace a function of flat arguments, giving an open jaxpr and its constants."""
    if debug_info is None:
        debug_info = core.DebugInfo("quax", "<quax>", None, None)
    wrapped = lu.wrap_init(lambda *args: list(fn(*args)), debug_info=debug_info)
    with constant_folding(False):
        jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(wrapped, list(avals))
    return jaxpr, list(consts)


def hoist_constants(jaxpr: Any) -> ClosedJaxpr:
    """An open jaxpr from `stage`, taking its constants as its first inputs."""
    return pe.close_jaxpr(pe.convert_constvars_jaxpr(jaxpr))


def prefix(jaxpr: ClosedJaxpr, count: int, outvars: Sequence[Any]) -> ClosedJaxpr:
    """A jaxpr's first `count` equations, returning these variables."""
    debug_info = jaxpr.jaxpr.debug_info.with_unknown_names()
    eqns = jaxpr.jaxpr.eqns[:count]
    return closed(
        jaxpr.jaxpr.replace(eqns=eqns, outvars=outvars, debug_info=debug_info)
    )


def with_equations(jaxpr: Any, eqns: Sequence[Any]) -> Any:
    """A jaxpr, closed or not, with other equations for the same variables."""
    if getattr(jaxpr, "jaxpr", jaxpr) is jaxpr:
        return jaxpr.replace(eqns=list(eqns))
    return closed(jaxpr.jaxpr.replace(eqns=list(eqns)), jaxpr.consts)


def is_inlined(params: dict[str, Any]) -> bool:
    """Whether JAX would splice this `jit` into its caller."""
    return params["inline"] is _INLINE and leaves_placement_alone(params)


def leaves_placement_alone(params: dict[str, Any]) -> bool:
    """Whether a `jit` asks for no sharding and no layout."""
    shardings = params["in_shardings"] + params["out_shardings"]
    if shardings.count(UNSPECIFIED) != len(shardings):
        return False
    return not any(params["in_layouts"] + params["out_layouts"])


def jitted_part(function: Callable[..., Any]) -> Callable[..., Any] | None:
    """A jitted function itself, or the private one that a JAX function wraps."""
    function = getattr(function, "_func", function)  # What a `jnp.ufunc` calls.
    if hasattr(function, "lower"):
        return function
    function = inspect.unwrap(function)
    names = getattr(function, "__globals__", {})
    if not names.get("__name__", "").startswith("jax._src."):
        return None
    return names.get(f"_{function.__name__}")


def python_function(jitted: Callable[..., Any]) -> Callable[..., Any]:
    """The Python function under a result of `jitted_part`."""
    return getattr(jitted, "_fun", jitted)


def static_parameters(jitted: Callable[..., Any]) -> Sequence[str]:
    """The names of a jitted function's static parameters."""
    return jitted._jit_info.static_argnames if hasattr(jitted, "_jit_info") else ()  # pyright: ignore[reportFunctionMemberAccess]


def comes_from(info: Any, jitted: Callable[..., Any]) -> bool:
    """Whether a jaxpr's debug information was made by this very `jax.jit` object.

    Each such object formats its function's source line once, and every jaxpr that
    comes from it holds that one string. A wrapper or a closure with the same line
    has an equal string, but not the same one.
    """
    if hasattr(jitted, "_jit_info"):
        return info.func_src_info is jitted._jit_info.fun_sourceinfo  # pyright: ignore[reportFunctionMemberAccess]
    # One of JAX's private functions, which only its public function ever jits.
    is_private = not hasattr(jitted, "lower")
    return is_private and info.func_src_info == function_source(jitted)


def original_traces(info: Any) -> Iterator[tuple[Any, Callable[[], ClosedJaxpr]]]:
    """Each call that JAX has traced of the `jax.jit` object behind a jaxpr.

    A jaxpr does not record its static arguments, but the keys of JAX's cache of
    traces do. Gives the names of a call's operands, and a function that traces it.
    """
    for reference, _, args, kwargs in pe.trace_to_jaxpr.cache_keys():  # pyright: ignore
        other = args[1] if len(args) > 1 else None
        if getattr(other, "func_src_info", None) is not info.func_src_info:
            continue
        if (function := reference()) is not None:
            trace = functools.partial(pe.trace_to_jaxpr, function, *args, **kwargs)
            yield other.arg_names, lambda trace=trace: trace()[0]  # pyright: ignore


def keeping_results(jaxpr: ClosedJaxpr, kept: Sequence[bool]) -> ClosedJaxpr:
    """A jaxpr with the same inputs, and only what these of its results need."""
    pruned, _ = pe.dce_jaxpr(jaxpr.jaxpr, list(kept), instantiate=True)
    return pruned if hasattr(pruned, "consts") else closed(pruned, jaxpr.consts)


def is_from_jax(jaxpr: ClosedJaxpr) -> bool:
    """Whether a jaxpr is that of one of JAX's own functions."""
    return not is_user_file(jaxpr.jaxpr.debug_info.func_filename or "")


def is_staging() -> bool:
    """Whether operations now go into a jaxpr, rather than running one by one."""
    trace = trace_state.trace
    while trace is not None and not isinstance(trace, pe.DynamicJaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def scan_depth() -> int:
    """How many bodies of `lax.scan`, `lax.map` or `lax.fori_loop` are being traced.

    A rule may depend on it, since Quax traces a sub-program again at each depth. JAX
    does not, so a `jit` around `quaxify` keeps the depth of its first call.
    """
    depth, trace = 0, trace_state.trace
    while trace is not None:
        if isinstance(trace, pe.DynamicJaxprTrace):
            info = trace.frame.debug_info
            depth += info is not None and info.traced_for in ("scan", "fori_loop")
        trace = getattr(trace, "parent_trace", None)
    return depth


def binds_plainly(candidate: Primitive) -> bool:
    """Whether binding this primitive just asks `process_primitive` for one result."""
    overrides = {"bind", "bind_with_trace", "get_bind_params"}
    simple = type(candidate) is Primitive and overrides.isdisjoint(vars(candidate))
    return simple and not candidate.multiple_results


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "ft_in" not in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def scan_params(
    params: dict[str, Any], jaxpr: ClosedJaxpr, num_consts: int, num_carry: int
) -> dict[str, Any]:
    """A scan's parameters, for a new body."""
    if "ft_in" not in params:
        return dict(params, jaxpr=jaxpr, num_consts=num_consts, num_carry=num_carry)
    flat = sys.modules["jax._src.flattree"]
    num_xs = len(jaxpr.in_avals) - num_consts - num_carry
    num_ys = len(jaxpr.out_avals) - num_carry
    ft_in = flat.pack(tuple(map(flat.nones, (num_consts, num_carry, num_xs))))
    ft_out = flat.pack(tuple(map(flat.nones, (num_carry, num_ys))))
    return dict(params, jaxpr=jaxpr, ft_in=ft_in, ft_out=ft_out)


def flat_tree(leaves: Sequence[Any]) -> Any:
    """A list as the container that `shard_map`'s body returns."""
    if _VERSION < (0, 11):
        return sys.modules["jax._src.tree_util"].FlatTree.flatten(list(leaves))
    return sys.modules["jax._src.flattree"].flatten(list(leaves))


def varying_axes(aval: AbstractValue) -> frozenset[Any]:
    """The mesh axes over which a value inside `shard_map` differs between devices."""
    return getattr(getattr(aval, "mat", None), "varying", frozenset())


def vary(x: Any, axes: Iterable[Any]) -> Any:
    """Mark `x` as varying over those of these mesh axes that it does not yet."""
    return core.pvary(x, tuple(set(axes) - varying_axes(core.typeof(x))))


def call_afresh(fn: lu.WrappedFun) -> Callable[..., Any]:
    """A derivative rule that may run again: JAX's wrappers fill write-once stores."""

    def call(*args: Any) -> Any:
        for store in fn.stores:
            if store:
                store.reset()
        return fn.call_wrapped(*args)

    return call


_HAS_BACKWARD_LOGS = hasattr(jax.custom_vjp, "defvjp_with_logs")


def call_backward(bwd: lu.WrappedFun, *args: Any) -> tuple[Sequence[Any], Any]:
    """Run the backward rule of a `custom_vjp`, giving its cotangents and its logs."""
    result = bwd.call_wrapped(*args)
    return result if _HAS_BACKWARD_LOGS else (result, None)


def define_vjp(fn: Any, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
    """`fn.defvjp` with symbolic zeros, for a `bwd` that also returns logs."""
    if _HAS_BACKWARD_LOGS:
        fn.defvjp_with_logs(fwd, bwd, symbolic_zeros=True)
    else:
        fn.defvjp(fwd, lambda *args: bwd(*args)[0], symbolic_zeros=True)


def frames(traceback: Any) -> Iterator[Any]:
    """The frames of a traceback that lie outside JAX, innermost first."""
    return source_info_util.user_frames(traceback)


def calling_code() -> Sequence[Any]:
    """The code of each function that led to the current operation, innermost first."""
    traceback = current_traceback()
    return () if traceback is None else traceback.raw_frames()[0]


def current_traceback() -> Any:
    """JAX's record of the current operation's origin; one object for each equation."""
    return source_info_util.current().traceback


def is_ordered(params: dict[str, Any]) -> bool:
    """Whether a `debug_print` or `debug_callback` was asked to keep its order."""
    if "ordered" in params:
        return params["ordered"]
    return params["effect"] is debugging.ordered_debug_effect


def is_transposing() -> bool:
    """Whether the current operation was made by a backward pass."""
    return any(
        isinstance(entry, source_info_util.Transform) and entry.name == "transpose"
        for entry in source_info_util.current_name_stack().stack
    )


def python_implementation(candidate: Primitive) -> Callable[..., Any] | None:
    """The JAX function that an Equinox-style primitive, like lineax's, lowers to."""
    if candidate is EQUINOX_BATCHED:
        return candidate.impl
    return equinox_primitive._vprim_impl_registry.get(candidate)


def hijax() -> Any:
    """JAX's hijax module, imported on first use."""
    return importlib.import_module("jax._src.hijax")


def hijax_primitive_class() -> Any:
    """The base class of hijax primitives."""
    return getattr(hijax(), "HiPrim", None) or hijax().VJPHiPrimitive


def is_ldexp(prim: Any) -> bool:
    """Whether a hijax primitive is that of `jax.numpy.ldexp`."""
    return type(prim) is getattr(sys.modules["jax._src.numpy.ufuncs"], "Ldexp", None)


_HYPOT = getattr(sys.modules["jax._src.lax.lax"], "hypot", None)
_HYPOT_SOURCE = _HYPOT and function_source(_HYPOT.fun)


def is_lax_hypot(fun: lu.WrappedFun) -> bool:
    """Whether a `custom_jvp` is JAX's private `hypot`, which only JAX ever wraps."""
    return fun.debug_info.func_src_info == _HYPOT_SOURCE


def is_library_hijax(prim: Any) -> bool:
    """Whether a hijax primitive is that of a `jax.numpy` function, like `einsum`."""
    return type(prim).__module__.startswith("jax._src.numpy.")


def hijax_derivatives(prim: Any) -> tuple[bool, bool]:
    """Whether a hijax primitive has a JVP, and a VJP that is not derived from it."""
    kind, base = type(prim), hijax_primitive_class()
    has_jvp = kind.jvp is not base.jvp
    derived = any(
        kind.vjp_fwd is getattr(hijax(), name, None)
        for name in ("_vjp_fwd_from_jvp", "_vjp_fwd_from_lin")
    )
    return has_jvp, kind.vjp_fwd is not base.vjp_fwd and not (has_jvp and derived)
