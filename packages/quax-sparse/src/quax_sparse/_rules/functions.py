"""Elementwise library functions that keep zeros zero, though their steps do not.

`leaky_relu`, for one, starts with `x >= 0`, which is true at every implicit zero.
"""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import quax

from .._bcoo import BCOO, wrap
from .._sharding import with_automatic_sharding
from .._storage import Storage, unwrap
from .elementwise import gives_zero, on_union

FUNCTIONS = (
    jax.nn.hard_silu,
    jax.nn.leaky_relu,
    jax.nn.mish,
    jax.nn.silu,
    jax.nn.soft_sign,
    jnp.clip,
    jnp.copysign,
    jnp.floor_divide,
    jnp.fmax,
    jnp.fmin,
    jnp.fmod,
    jnp.hypot,
    jnp.remainder,
    jnp.signbit,
)


def _moves_axes(jaxpr: Any) -> bool:
    inner = (p for eqn in jaxpr.eqns for p in eqn.params.values() if hasattr(p, "eqns"))
    names = (eqn.primitive.name for eqn in jaxpr.eqns)
    return "transpose" in names or any(map(_moves_axes, inner))


def _register(function: Callable[..., Any]) -> None:
    parameters = inspect.signature(function).parameters

    def by_name(*values: Any, names: tuple[str, ...]) -> Any:
        given = dict(zip(names, values))
        return function(*(given.get(name, p.default) for name, p in parameters.items()))

    def sparse_rule(*operands: BCOO | ArrayLike, call: quax.FunctionCall) -> Any:
        values, (out,) = list(map(unwrap, operands)), call.out_avals
        shapes = {x.shape for x in values if isinstance(x, Storage)}
        scalars = all(isinstance(x, Storage) or not np.ndim(x) for x in values)
        if shapes != {out.shape} or not scalars:
            return NotImplemented
        if not gives_zero(by_name, values, names=call.names):
            return NotImplemented
        # The function can be called afresh on the values only if `call` is no batched
        # form of it that puts the axes in another order.
        if _moves_axes(jax.make_jaxpr(call)(*call.in_avals)):
            return NotImplemented

        def apply(*sampled: jax.Array) -> jax.Array:
            # A literal goes in as it came, to keep its weak type.
            arguments = (
                s if isinstance(x, Storage) else x for s, x in zip(sampled, values)
            )
            return by_name(*arguments, names=call.names).astype(out.dtype)

        on_values = lambda *values: on_union(apply, values)
        return [wrap(with_automatic_sharding(on_values, values, lambda: out))]

    quax.register_function(function)(sparse_rule)


for _function in FUNCTIONS:
    _register(_function)
