"""Every private import, and one spelling for what differs between JAX's versions."""

# pyright: reportPrivateImportUsage=false

import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
from equinox._module import _module
from equinox.internal import _primitive
from jax import Array
from jax._src import (
    ad_util,
    api,
    api_util,
    array,
    config,
    core,
    debugging,
    shard_map,
    sharding_impls,
    tree_util,
    util,
)
from jax._src import dtypes as dtypes
from jax._src import linear_util as lu
from jax._src import source_info_util as source_info_util
from jax._src.export import _export
from jax._src.interpreters import partial_eval as pe
from jaxlib._jax import Traceback as Traceback

equinox_module = _module
equinox_primitive = _primitive
export = _export

ArrayImpl = array.ArrayImpl
Atom = core.Atom
Aval = core.AbstractValue
DebugInfo = core.DebugInfo
Equation = core.JaxprEqn
Primitive = core.Primitive
ShapedArray = core.ShapedArray
SymbolicZero = ad_util.SymbolicZero
Trace = core.Trace
Tracer = core.Tracer
Unspecified = sharding_impls.UnspecifiedValue
UNSPECIFIED = sharding_impls.UNSPECIFIED
WrappedFun = lu.WrappedFun
Zero = ad_util.Zero
Pullback = api.VJP

Jaxpr = core.Jaxpr
"""A jaxpr, open or closed. They are one class from JAX 0.11 on; for 0.10, code that
needs an open one still asks for `.jaxpr`."""
Params = dict[str, Any]
"""A primitive's parameters."""
PyTree = Any

BATCHING_DROPS_RESULT_NAMES = jax.__version_info__ < (0, 12, 2)
"""If so, a jaxpr that still names its results has not been through `vmap`."""

cached_abstract_eval = pe._cached_abstract_eval
cached_by_jaxpr = functools.partial(util.weakref_lru_cache, trace_context_in_key=False)
checks_leaks = config.check_tracer_leaks
constant_folding = config.eager_constant_folding
disable_jit = config.disable_jit
eval_trace = core.eval_trace
flatten_one_level = tree_util.default_registry.flatten_one_level
function_source = api_util.fun_sourceinfo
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


UPGRADES = [
    getattr(config, name)
    for name in ("custom_jvp3", "custom_vjp3", "remat3", "scan3")
    if hasattr(config, name)
]
"""The flags that make JAX write these four operations as hijax primitives."""

_VERSION = jax.__version_info__[:2]
EARLY_INLINE = api.Inline.JAX_EARLY if hasattr(api, "Inline") else True
"""The `inline` parameter of a `jit` that JAX splices into its caller."""


def scan_counts(params: Params) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "ft_in" not in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def scan_params(
    params: Params, jaxpr: Jaxpr, num_consts: int, num_carry: int
) -> Params:
    """A scan's parameters, for a new body."""
    if "ft_in" not in params:
        return dict(params, jaxpr=jaxpr, num_consts=num_consts, num_carry=num_carry)
    flat = sys.modules["jax._src.flattree"]
    num_xs = len(jaxpr.in_avals) - num_consts - num_carry
    num_ys = len(jaxpr.out_avals) - num_carry
    ft_in = flat.pack(tuple(map(flat.nones, (num_consts, num_carry, num_xs))))
    ft_out = flat.pack(tuple(map(flat.nones, (num_carry, num_ys))))
    return dict(params, jaxpr=jaxpr, ft_in=ft_in, ft_out=ft_out)


def flat_tree(leaves: Sequence[Array]) -> Any:
    """A list as the container that `shard_map`'s body returns."""
    if _VERSION < (0, 11):
        return sys.modules["jax._src.tree_util"].FlatTree.flatten(list(leaves))
    return sys.modules["jax._src.flattree"].flatten(list(leaves))


def varying_axes(aval: Aval) -> frozenset[Hashable]:
    """The mesh axes over which a value inside `shard_map` differs between devices."""
    return getattr(getattr(aval, "mat", None), "varying", frozenset())


def vary(x: Array, axes: Iterable[Hashable]) -> Array:
    """Mark `x` as varying over those of these mesh axes that it does not yet."""
    return core.pvary(x, tuple(set(axes) - varying_axes(core.typeof(x))))


def call_afresh(fn: WrappedFun) -> Callable[..., Any]:
    """A derivative rule that may run again: JAX's wrappers have write-once stores."""

    def call(*args: Any) -> Any:
        for store in fn.stores:
            if store:
                store.reset()
        return fn.call_wrapped(*args)

    return call


_HAS_BACKWARD_LOGS = hasattr(jax.custom_vjp, "defvjp_with_logs")


def call_backward(bwd: WrappedFun, *args: object) -> tuple[Sequence[Any], Any]:
    """Run the backward rule of a `custom_vjp`, giving its cotangents and its logs."""
    result = bwd.call_wrapped(*args)
    return result if _HAS_BACKWARD_LOGS else (result, None)


def define_vjp(fn: Any, fwd: Callable[..., object], bwd: Callable[..., Any]) -> None:
    """`fn.defvjp` with symbolic zeros, for a `bwd` that also returns logs."""
    if _HAS_BACKWARD_LOGS:
        fn.defvjp_with_logs(fwd, bwd, symbolic_zeros=True)
    else:
        fn.defvjp(fwd, lambda *args: bwd(*args)[0], symbolic_zeros=True)


def is_ordered(params: Params) -> bool:
    """Whether a `debug_print` or `debug_callback` was asked to keep its order."""
    if "ordered" in params:
        return params["ordered"]
    return params["effect"] is debugging.ordered_debug_effect


_HYPOT = getattr(sys.modules["jax._src.lax.lax"], "hypot", None)
_HYPOT_SOURCE = None if _HYPOT is None else function_source(_HYPOT.fun)


def is_lax_hypot(fun: WrappedFun) -> bool:
    """Whether a `custom_jvp` is JAX's private `hypot`, which only JAX ever wraps."""
    return fun.debug_info.func_src_info == _HYPOT_SOURCE
