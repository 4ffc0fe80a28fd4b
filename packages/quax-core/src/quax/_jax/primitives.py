"""JAX's primitives, in groups named for the property that their members share."""

from collections.abc import Sequence
from typing import Any, TypeVar

import equinox.internal as eqxi
import jax
from jax.interpreters import batching, mlir

from . import _compat

T = TypeVar("T")
Group = frozenset[_compat.Primitive]

IN_SOME_VERSIONS = frozenset({
    "acospi", "asinpi", "atan2pi", "atanpi", "closed_call", "cospi", "exp2m1", "fma",
    "fmuladd", "log2", "log2p1", "one_minus_square", "polynomial", "sinpi", "tanpi",
})  # fmt: skip
"""The names that only some of the supported releases of JAX have."""


def named(*names: str) -> Group:
    """The primitives of these names. One that JAX has renamed is an error."""
    found = {name: _compat.primitive(name) for name in names}
    lost = {name for name in names if found[name] is None} - IN_SOME_VERSIONS
    if lost:
        raise ImportError(
            f"JAX {jax.__version__} has no primitive named {min(lost)!r}, which Quax "
            "relies on. Install a version of JAX that quax-core's requirements allow."
        )
    return frozenset(filter(None, found.values()))


def table(entry: T, *names: str) -> dict[_compat.Primitive, T]:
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

_TRANSPARENT = named("custom_jvp_call", "jit", "pvary")
_PICKING = named("slice", "squeeze")


def is_elementwise(
    primitive: _compat.Primitive, avals: Sequence[Any], params: Any
) -> bool:
    """Whether each entry of the result depends only on the operands' entries there."""
    if primitive is BITCAST:
        return avals[0].dtype.itemsize == params["new_dtype"].itemsize
    return primitive in ELEMENTWISE


def is_elementwise_program(jaxpr: Any, *, picking: bool = False) -> bool:
    """Whether every step of a jaxpr is elementwise, or broadcasts a scalar.

    With `picking`, a step may also pick one number, such as a coefficient.
    """
    for eqn in jaxpr.eqns:
        primitive, avals = eqn.primitive, [var.aval for var in eqn.invars]
        if primitive is jax.lax.broadcast_in_dim_p:
            fits = not avals[0].ndim
        elif primitive in _PICKING:
            fits = picking and eqn.outvars[0].aval.size == 1
        else:
            fits = primitive in _TRANSPARENT
            fits = fits or is_elementwise(primitive, avals, eqn.params)
        inner = _compat.jaxprs_in_params(eqn.params)
        if not fits or not all(
            is_elementwise_program(j, picking=picking) for j in inner
        ):
            return False
    return True


_COPYING = named("convert_element_type", "copy", "name", "sharding_constraint")


def only_copies(jaxpr: Any, may_scale: bool = False) -> bool:
    """Whether a jaxpr returns its one argument; if it may, times a constant number."""
    (array,) = jaxpr.invars
    for eqn in jaxpr.eqns:
        uses = [var is array for var in eqn.invars]
        if not any(uses):
            continue
        scalars = all(var is array or not var.aval.ndim for var in eqn.invars)
        scales = (eqn.primitive is jax.lax.mul_p and sum(uses) == 1) or (
            eqn.primitive is jax.lax.div_p and uses == [True, False]
        )
        if eqn.primitive not in _COPYING and not (may_scale and scales and scalars):
            return False
        (array,) = eqn.outvars
    return jaxpr.outvars[0] is array


def replaces_entries(params: dict[str, Any]) -> bool:
    """Whether a `scatter` writes its updates. `.at[i].apply(f)` is a `scatter` too."""
    combine = params["update_jaxpr"]
    if combine is None:
        return True
    return not combine.eqns and list(combine.outvars) == list(combine.invars[1:])


def identity(name: str) -> _compat.Primitive:
    """A new primitive that returns its operand. The caller gives it derivatives."""
    primitive = _compat.Primitive(name)
    primitive.def_impl(lambda x, **_: x)
    primitive.def_abstract_eval(lambda x, **_: x)
    batching.defvectorized(primitive)
    mlir.register_lowering(primitive, lambda _, x, **__: [x])
    return primitive
