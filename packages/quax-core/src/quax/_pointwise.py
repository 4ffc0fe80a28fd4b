"""Whether a function combines its operands entry by entry."""

from collections.abc import Callable, Sequence
from typing import Any

from . import _compat
from ._context import WATCHING, setting

_POINTWISE = frozenset(
    _compat.primitives(
        "abs", "acos", "acosh", "acospi", "add", "add_any", "and", "asin", "asinh",
        "asinpi", "atan", "atan2", "atan2pi", "atanh", "atanpi", "bessel_i0e",
        "bessel_i1e", "cbrt", "ceil", "clamp", "clz", "complex", "conj",
        "convert_element_type", "copy", "cos", "cosh", "cospi", "digamma", "div", "eq",
        "eq_to", "erf", "erf_inv", "erfc", "exp", "exp2", "exp2m1", "expm1", "floor",
        "fma", "fmuladd", "ge", "gt", "igamma", "igamma_grad_a", "igammac", "imag",
        "integer_pow", "is_finite", "le", "le_to", "lgamma", "log", "log1p", "log2",
        "log2p1", "logistic", "lt", "lt_to", "max", "min", "mul", "mulhi", "ne", "neg",
        "nextafter", "not", "one_minus_square", "or", "polygamma", "polynomial",
        "population_count", "pow", "real", "reduce_precision",
        "regularized_incomplete_beta", "rem", "round", "rsqrt", "select_n",
        "shift_left", "shift_right_arithmetic", "shift_right_logical", "sign", "sin",
        "sinh", "sinpi", "sqrt", "square", "stop_gradient", "sub", "tan", "tanh",
        "tanpi", "xor", "zeta",
    )
)  # fmt: skip
_WRAPPING = ("custom_jvp_call", "jit", "pvary")


def mixes_entries(fn: Callable[..., Any], operands: Sequence[Any]) -> bool:
    """Whether an entry of the result may depend on its position, or on other entries.

    A function that raises, as a refusal to materialise does, is taken on trust.
    """
    try:
        with setting(WATCHING, None):
            avals = list(map(_compat.typeof, operands))
            jaxpr, consts = _compat.stage(lambda *xs: [fn(*xs)], avals)
    except Exception:
        return False
    has_arrays = any(_compat.typeof(const).ndim for const in consts)
    return has_arrays or not is_elementwise(jaxpr)


def is_pointwise(
    primitive: _compat.Primitive, avals: Sequence[Any], params: Any
) -> bool:
    """Whether each entry of the result depends only on the operands' entries there."""
    if primitive.name == "bitcast_convert_type":
        return avals[0].dtype.itemsize == params["new_dtype"].itemsize
    return primitive in _POINTWISE


def is_elementwise(jaxpr: Any, *, picking: bool = False) -> bool:
    """Whether every step of a jaxpr is pointwise, or spreads a scalar.

    With `picking`, a step may also pick one number, such as a coefficient.
    """
    for eqn in jaxpr.eqns:
        name, avals = eqn.primitive.name, [var.aval for var in eqn.invars]
        if name == "broadcast_in_dim":
            fits = not avals[0].ndim
        elif name in ("slice", "squeeze"):
            fits = picking and eqn.outvars[0].aval.size == 1
        else:
            fits = name in _WRAPPING or is_pointwise(eqn.primitive, avals, eqn.params)
        inner = _compat.jaxprs_in_params(eqn.params)
        if not fits or not all(is_elementwise(j, picking=picking) for j in inner):
            return False
    return True
