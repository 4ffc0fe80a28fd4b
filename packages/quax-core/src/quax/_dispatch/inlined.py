"""What the trace needs to know of a jit that JAX would splice into its caller."""

import weakref
from typing import Any

from .._jax import _compat

summaries: dict[int, tuple[str, Any]] = {}


def summarise(closed: _compat.ClosedJaxpr) -> tuple[str, Any]:
    """An inlined jit's source; and if, like `jnp.add`, it is one primitive, that.

    Every operator on an array comes this way, so the answer is kept.
    """
    jaxpr, only = closed.jaxpr, None
    if len(jaxpr.eqns) == 1:
        (eqn,) = jaxpr.eqns
        direct = eqn.invars == jaxpr.invars and eqn.outvars == jaxpr.outvars
        if direct and _compat.binds_plainly(eqn.primitive):
            only = eqn.primitive, eqn.params, eqn.outvars[0].aval
    summary = summaries[id(closed)] = jaxpr.debug_info.func_src_info, only
    weakref.finalize(closed, summaries.pop, id(closed), None)
    return summary
