"""What the trace needs to know of a jit that JAX would splice into its caller."""

from .._jax import _compat, primitives
from .._jax._compat import Aval, Jaxpr, Params, Primitive


@_compat.cached_by_jaxpr
def summarise(closed: Jaxpr) -> tuple[str, tuple[Primitive, Params, Aval] | None]:
    """An inlined jit's source line, and its only step if it has just one.

    The step, as in `jnp.add`, is a primitive, its parameters and its result's type.
    """
    jaxpr, only = closed.jaxpr, None
    if len(jaxpr.eqns) == 1:
        (eqn,) = jaxpr.eqns
        direct = eqn.invars == jaxpr.invars and eqn.outvars == jaxpr.outvars
        if direct and primitives.has_default_bind(eqn.primitive):
            only = eqn.primitive, eqn.params, eqn.outvars[0].aval
    return jaxpr.debug_info.func_src_info, only
