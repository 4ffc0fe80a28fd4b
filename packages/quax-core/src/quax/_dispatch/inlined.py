"""What the trace needs to know of a jit that JAX would splice into its caller."""

from typing import Any

from .._jax import _compat


@_compat.cached_by_jaxpr
def summarise(closed: _compat.ClosedJaxpr) -> tuple[str, Any]:
    """An inlined jit's source line, and its only step if it has just one.

    The step, as in `jnp.add`, is a primitive, its parameters and its result's type.
    """
    jaxpr, only = closed.jaxpr, None
    if len(jaxpr.eqns) == 1:
        (eqn,) = jaxpr.eqns
        direct = eqn.invars == jaxpr.invars and eqn.outvars == jaxpr.outvars
        if direct and _compat.binds_plainly(eqn.primitive):
            only = eqn.primitive, eqn.params, eqn.outvars[0].aval
    return jaxpr.debug_info.func_src_info, only
