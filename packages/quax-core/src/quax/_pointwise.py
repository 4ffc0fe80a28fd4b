"""Whether a function combines its operands entry by entry."""

from collections.abc import Callable, Sequence
from typing import Any

from . import _compat
from ._context import WATCHING, setting

_POINTWISE = frozenset(
    _compat.primitives(
        "abs", "add", "and", "atan2", "complex", "conj", "convert_element_type", "copy",
        "cos", "custom_jvp_call", "div", "eq", "exp", "exp2", "expm1", "ge", "gt",
        "imag", "integer_pow", "jit", "le", "log", "log1p", "logistic", "lt", "max",
        "min", "mul", "ne", "neg", "not", "or", "pow", "pvary", "real", "rsqrt",
        "select_n", "sign", "sin", "sqrt", "square", "stop_gradient", "sub", "tanh",
    )
)  # fmt: skip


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
    return any(_compat.typeof(const).ndim for const in consts) or _mixes(jaxpr)


def _mixes(jaxpr: Any) -> bool:
    for eqn in jaxpr.eqns:
        spreads = (
            eqn.primitive.name == "broadcast_in_dim" and not eqn.invars[0].aval.ndim
        )
        if not spreads and eqn.primitive not in _POINTWISE:
            return True
        if any(map(_mixes, _compat.jaxprs_in_params(eqn.params))):
            return True
    return False
