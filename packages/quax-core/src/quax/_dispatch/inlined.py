"""What the trace needs to know of a jit that JAX would splice into its caller."""

from typing import Any

from .._constants.facts import lookup, record
from .._jax import _compat

_summaries: dict[int, Any] = {}


def summarise(closed: _compat.ClosedJaxpr) -> tuple[str, Any]:
    """An inlined jit's source line, and its only step if it has just one.

    The step, as in `jnp.add`, is a primitive, its parameters and its result's type.
    Every operator on an array comes this way, so the answer is kept.
    """
    if (summary := lookup(_summaries, closed)) is not None:
        return summary
    jaxpr, only = closed.jaxpr, None
    if len(jaxpr.eqns) == 1:
        (eqn,) = jaxpr.eqns
        direct = eqn.invars == jaxpr.invars and eqn.outvars == jaxpr.outvars
        if direct and _compat.binds_plainly(eqn.primitive):
            only = eqn.primitive, eqn.params, eqn.outvars[0].aval
    summary = jaxpr.debug_info.func_src_info, only
    record(_summaries, closed, summary)
    return summary
