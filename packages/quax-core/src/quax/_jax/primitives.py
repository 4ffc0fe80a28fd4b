"""JAX's primitives, in groups named for the property that their members share."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

import equinox.internal as eqxi
import jax
from jax import Array
from jax.interpreters import batching, mlir

from ._compat import Params, Primitive, ShapedArray, equinox_primitive

T = TypeVar("T")
Group = frozenset[Primitive]

IN_SOME_VERSIONS = frozenset({
    "acospi", "asinpi", "atan2pi", "atanpi", "closed_call", "cospi", "exp2m1", "fma",
    "fmuladd", "log2", "log2p1", "one_minus_square", "polynomial", "sinpi", "tanpi",
})  # fmt: skip
"""The names that only some of the supported releases of JAX have."""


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


def named(*names: str) -> Group:
    """The primitives of these names. One that JAX has renamed is an error."""
    found = {name: primitive(name) for name in names}
    lost = {name for name in names if found[name] is None} - IN_SOME_VERSIONS
    if lost:
        raise ImportError(
            f"JAX {jax.__version__} has no primitive named {min(lost)!r}, which Quax "
            "relies on. Install a version of JAX that quax-core's requirements allow."
        )
    return frozenset(filter(None, found.values()))


def table(entry: T, *names: str) -> dict[Primitive, T]:
    """A table that gives the same entry to each primitive of these names."""
    return dict.fromkeys(named(*names), entry)


(JIT,) = named("jit")
(PURE_CALLBACK,) = named("pure_callback")
(BITCAST,) = named("bitcast_convert_type")

ELEMENTWISE = named(
    "abs", "acos", "acosh", "acospi", "add", "add_any", "and", "asin", "asinh",
    "asinpi", "atan", "atan2", "atan2pi", "atanh", "atanpi", "bessel_i0e", "bessel_i1e",
    "cbrt", "ceil", "clamp", "clz", "complex", "conj", "convert_element_type", "copy",
    "cos", "cosh", "cospi", "digamma", "div", "eq", "eq_to", "erf", "erf_inv", "erfc",
    "exp", "exp2", "exp2m1", "expm1", "floor", "fma", "fmuladd", "ge", "gt", "igamma",
    "igamma_grad_a", "igammac", "imag", "integer_pow", "is_finite", "le", "le_to",
    "lgamma", "log", "log1p", "log2", "log2p1", "logistic", "lt", "lt_to", "max", "min",
    "mul", "mulhi", "ne", "neg", "nextafter", "not", "one_minus_square", "or",
    "polygamma", "polynomial", "population_count", "pow", "real", "reduce_precision",
    "regularized_incomplete_beta", "rem", "round", "rsqrt", "select_n", "shift_left",
    "shift_right_arithmetic", "shift_right_logical", "sign", "sin", "sinh", "sinpi",
    "sqrt", "square", "stop_gradient", "sub", "tan", "tanh", "tanpi", "xor", "zeta",
)  # fmt: skip
"""Each entry of the result depends only on the operands' entries at that position."""

REARRANGING = named(
    "broadcast_in_dim", "dynamic_slice", "reshape", "rev", "slice", "split", "squeeze",
    "tile", "transpose", "unstack",
)  # fmt: skip
"""The results hold only entries of the first operand."""

IDENTITIES = named("copy", "name", "stop_gradient") | {
    eqxi.nonbatchable_p,
    eqxi.nondifferentiable_backward_p,
    eqxi.nontraceable_p,
}
"""The result equals the operand, and the parameters do not refer to its axes."""

PLACING = named("pvary", "reshard", "sharding_constraint")
"""The result equals the operand, but may lie on other devices."""

ENLARGING = named(
    "broadcast_in_dim", "conv_general_dilated", "dot_general", "dynamic_update_slice",
    "mul", "pad", "scatter-add",
)  # fmt: skip
"""A backward pass uses these to build a gradient out of smaller arrays."""

REDUCTIONS = named("reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum")
"""These combine the entries of their one operand along some `axes`."""

ADDING = named("add", "add_any", "sub")
"""Sums of two arrays, entry by entry."""

COMPARISONS = named("eq", "ne")
"""Tests of equality."""

UNINITIALISED = named("empty", "empty2")
"""The result is memory that nothing has written to."""

CALLBACKS = named("debug_callback", "debug_print", "io_callback", "pure_callback")
"""These hand their operands to a Python function when the program runs."""

CONTROL_FLOW = named("cond", "jit", "remat2", "scan", "while")
"""These run sub-programs on their operands, and do nothing else."""

MOVING = PLACING | named("device_put")
"""Each result equals the operand at its position."""

_OTHER_FUNCTIONS = named(
    "argmax", "argmin", "bitcast_convert_type", "call_hi_primitive", "cholesky",
    "concatenate", "conv_general_dilated", "cumlogsumexp", "cummax", "cummin",
    "cumprod", "cumsum", "custom_jvp_call", "custom_linear_solve", "custom_vjp_call",
    "dot_general", "dynamic_update_slice", "fft", "gather", "iota", "lu",
    "lu_pivots_to_permutation", "optimization_barrier", "pad", "platform_index",
    "reduce", "reduce_prod", "reduce_window_max", "reduce_window_min",
    "reduce_window_sum", "reduce_xor", "scatter", "scatter-add", "scatter-max",
    "scatter-min", "scatter-mul", "scatter-sub", "sort", "stack", "top_k",
    "triangular_solve",
)  # fmt: skip
SELF_CONTAINED = _OTHER_FUNCTIONS.union(
    CONTROL_FLOW, ELEMENTWISE, IDENTITIES, MOVING, REARRANGING, REDUCTIONS
)
"""The results follow from the operands, with no callback and no other device."""


def is_elementwise(
    primitive: Primitive, avals: Sequence[ShapedArray], params: Params
) -> bool:
    """Whether each entry of the result depends only on the operands' entries there."""
    if primitive is BITCAST:
        return avals[0].dtype.itemsize == params["new_dtype"].itemsize
    return primitive in ELEMENTWISE


def replaces_entries(params: Params) -> bool:
    """Whether a `scatter` writes its updates. `.at[i].apply(f)` is a `scatter` too."""
    combine = params["update_jaxpr"]
    if combine is None:
        return True
    return not combine.eqns and list(combine.outvars) == list(combine.invars[1:])


def identity(name: str) -> Primitive:
    """A new primitive that returns its operand. The caller gives it derivatives."""
    primitive = Primitive(name)
    primitive.def_impl(lambda x, **_: x)
    primitive.def_abstract_eval(lambda x, **_: x)
    batching.defvectorized(primitive)
    mlir.register_lowering(primitive, lambda _, x, **__: [x])
    return primitive


EQUINOX_BATCHED = equinox_primitive._vprim_p
"""What a primitive from `equinox.internal.create_vprim` becomes under `vmap`."""


def has_default_bind(candidate: Primitive) -> bool:
    """Whether binding this primitive just asks `process_primitive` for one result."""
    overrides = {"bind", "bind_with_trace", "get_bind_params"}
    simple = type(candidate) is Primitive and overrides.isdisjoint(vars(candidate))
    return simple and not candidate.multiple_results


def python_implementation(
    candidate: Primitive,
) -> Callable[..., Sequence[Array]] | None:
    """The JAX function that an Equinox-style primitive, like lineax's, lowers to."""
    if candidate is EQUINOX_BATCHED:
        return candidate.impl
    return equinox_primitive._vprim_impl_registry.get(candidate)
