"""Library functions that stay sparse, though their steps do not.

`leaky_relu`, for one, starts with `x >= 0`, which is true at every implicit zero.
`deferred.py` follows most such steps too, but not on a mesh.
"""

import inspect
import math
from collections.abc import Callable
from types import NotImplementedType

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import quax

from .._bcoo import BCOO, wrap
from .._index.arrays import at_least_single, masked, on_device, suit_numpy
from .._index.positions import Positions, pairs
from .._index.sums import spread
from .._jacobians.tape import equations
from .._pattern import Pattern
from .._storage.assembly import Route, check_shape, rebuild
from .._storage.sharding import with_automatic_sharding
from .._storage.storage import Operand, Storage, storages, unwrap
from . import marks
from .elementwise import cast, gives_zero, on_union
from .marks import as_result
from .reductions import densely_grouped, sum_with_background
from .shape import as_storage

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


def _register(function: Callable[..., jax.Array]) -> None:
    parameters = inspect.signature(function).parameters

    def by_name(*values: ArrayLike, names: tuple[str, ...]) -> jax.Array:
        given = dict(zip(names, values))
        return function(*(given.get(name, p.default) for name, p in parameters.items()))

    def sparse_rule(
        *operands: BCOO | ArrayLike, call: quax.FunctionCall
    ) -> list[BCOO] | NotImplementedType:
        values, (out,) = list(map(unwrap, operands)), call.out_avals
        shapes = {x.shape for x in values if isinstance(x, Storage)}
        scalars = all(isinstance(x, Storage) or not np.ndim(x) for x in values)
        if shapes != {out.shape} or not scalars:
            return NotImplemented
        if not gives_zero(by_name, values, names=call.names):
            return NotImplemented
        # We call `function` on the stored values, in place of `call`. That would be
        # wrong if `call` is its `vmap` and moves an axis.
        if call.is_batched is None:
            return NotImplemented

        def apply(*sampled: jax.Array) -> jax.Array:
            # A literal goes in as it came, to keep its weak type.
            arguments = (
                s if isinstance(x, Storage) else x for s, x in zip(sampled, values)
            )
            return by_name(*arguments, names=call.names).astype(out.dtype)

        on_values = lambda *values: on_union(apply, values)
        result = with_automatic_sharding(on_values, values, lambda: out)
        return [wrap(as_result(result, function.__name__, values))]

    quax.register_function(function, batched=True)(sparse_rule)


for _function in FUNCTIONS:
    _register(_function)


@quax.register_function(jnp.var, batched=True)
def variance(
    *operands: BCOO | ArrayLike, call: quax.FunctionCall
) -> list[jax.Array] | NotImplementedType:
    """`jnp.var` forms `a - mean`, which is dense. We count the zeros instead."""
    if call.names != ("a", "correction") or call.in_avals[1].ndim:
        return NotImplemented
    (a, correction), (out,) = map(unwrap, operands), call.out_avals
    if not isinstance(a, Storage) or not jnp.issubdtype(out.dtype, jnp.floating):
        return NotImplemented
    # `axis` is static, so it shows only in the function's own sums.
    steps = list(equations(jax.make_jaxpr(call)(*call.in_avals).jaxpr))
    choices = {e.params["axes"] for e in steps if e.primitive is jax.lax.reduce_sum_p}
    moves_axes = any(e.primitive is jax.lax.transpose_p for e in steps)
    if moves_axes or len(choices) != 1 or not math.prod(a.shape):
        return NotImplemented
    (axes,) = choices
    length = math.prod(a.shape[axis] for axis in axes)
    real = at_least_single(out.dtype)
    dtype = np.result_type(real, 1j) if a.data.dtype.kind == "c" else real
    squared = lambda x: (x * x.conj()).real

    def on_entries(a: Storage, correction: ArrayLike) -> jax.Array:
        g, _ = densely_grouped(cast(a, new_dtype=dtype), axes)
        mean = g.total(g.values) / float(length)
        apart = masked(g.groups < len(mean), g.values - spread(mean, g.groups))
        total = sum_with_background(
            g._replace(values=squared(apart)), length, squared(mean)
        )
        count = float(length) - jnp.asarray(correction, total.dtype)
        result = jnp.where(count > 0, total / count, np.nan)
        return result.astype(out.dtype).reshape(out.shape)

    return [with_automatic_sharding(on_entries, [a, correction], lambda: out)]


@quax.register_function(jnp.kron)
def kron(
    *operands: BCOO | ArrayLike, call: quax.FunctionCall
) -> list[BCOO] | NotImplementedType:
    """Two cases that JAX's broadcast and product would make costly.

    It would compile again for each small concrete matrix. And it would store the zeros
    of a constant factor, such as a `jnp.eye` that is too small to be sparse.
    """
    (out,), (x, y) = call.out_avals, call.in_avals
    if (x.ndim, y.ndim) != (2, 2) or not out.size or not out.sharding.mesh.empty:
        return NotImplemented
    given = list(map(unwrap, operands))
    if out.size >= marks.LARGE:
        given = list(map(_sparse_if_constant, given))
    is_sparse = out.size >= marks.LARGE and len(storages(given)) == 2
    if not is_sparse and not suit_numpy(*jax.tree.leaves(operands)):
        return NotImplemented
    check_shape(out.shape)
    arrays = [cast(as_storage(x), new_dtype=out.dtype).unique() for x in given]
    factors = [x.data.reshape(-1) for x in arrays]
    return [wrap(as_result(rebuild(arrays, _blocks, factors=factors), "mul", given))]


def _sparse_if_constant(x: Operand) -> Operand:
    if isinstance(x, Storage) or (known := quax.known_constant(x)) is None:
        return x
    coords = tuple(coord.astype(np.int32) for coord in np.nonzero(known))
    entries = Positions(coords, np.ones(len(coords[0]), bool), known.shape)
    array = Storage.planned(on_device(known[coords]), Pattern.of(entries))
    return array._replace(is_implied=True)


def _blocks(x: Positions, y: Positions) -> Route:
    """A copy of the second matrix for each entry of the first."""
    *sources, valid = pairs(x.along([]), y.along([]), y.length, x.length)
    x, y = x.pick(sources[0]), y.pick(sources[1])
    coords = tuple(i * n + j for i, j, n in zip(x.coords, y.coords, y.shape))
    shape = tuple(m * n for m, n in zip(x.shape, y.shape))
    return Route(Positions(coords, valid, shape), tuple(sources))
