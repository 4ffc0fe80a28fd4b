"""Dropout's masks, of which each example gets its own.

A rule sees one example at a time under `vmap`, `shard_map` or `scan`, and the same seed
for each. So we mix in the example's position. JAX does not tell that in `scan`, or with
`check_vma=False`, and there we mix in the input's bits. We do so nowhere else: a mask
then changes with the input's rounding, and a transposed product cannot find it. Nor do
we in a `while_loop`, since a solver converges only if its function stays the same.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import batching, mlir, partial_eval
from jax.typing import ArrayLike

import quax

from .contract import Labelled


def drop(x: Labelled, w: Any, order: Sequence[Hashable], is_input: bool) -> Labelled:
    """Apply dropout, drawing the mask over the labels in `order`.

    A fixed order gives a product and its transpose the same mask.

    Args:
        x: What to mask.
        w: A LoraArray that has a seed.
        order: The labels of `x`.
        is_input: False if `x` is the result of a product with the transposed weight.
    """
    seed = _own_seed(w, lax.stop_gradient(x.array), is_input)
    sizes, rate = x.sizes(), w.dropout
    mask = jax.random.bernoulli(_key(seed), 1 - rate, [sizes[name] for name in order])
    mask = Labelled(mask, tuple(order)).along(x.labels)
    return Labelled(jnp.where(mask, x.array / (1 - rate), 0), x.labels)


def _own_seed(w: Any, x: jax.Array, is_input: bool) -> jax.Array:
    seed = w.seed.reshape(-1, 2)[0]
    for name in sorted(_varying(x), key=str):
        seed = _mixed(seed, lax.axis_index(name))
    is_reused = w.seed.ndim + quax.scan_depth() > w.seed_depth
    is_manual = bool(jax.sharding.get_abstract_mesh().manual_axes)
    if is_reused or (is_manual and not _varying(x) | _varying(seed)):
        _check(is_input)
        bits = lax.bitcast_convert_type(jnp.real(x).astype(jnp.float32), jnp.uint32)
        # Round numbers differ in a few high bits, which a simple sum would lose.
        places = _scrambled(1 + jnp.arange(x.size, dtype=jnp.uint32).reshape(x.shape))
        seed = _mixed(seed, jnp.sum(_scrambled(bits ^ places), dtype=jnp.uint32))
    return _seed_p.bind(seed, x, is_input=is_input)


def _scrambled(bits: jax.Array) -> jax.Array:
    """A one-to-one map in which any bit flips about half of those of the result."""
    for factor in 0x9E3779B1, 0x85EBCA6B:
        bits = (bits ^ (bits >> 16)) * jnp.uint32(factor)
    return bits ^ (bits >> 16)


def _key(seed: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(seed, impl="threefry2x32")


def _mixed(seed: jax.Array, salt: jax.Array) -> jax.Array:
    mix = lambda one: jax.random.key_data(jax.random.fold_in(_key(one), salt))
    return jnp.vectorize(mix, signature="(k)->(k)")(seed)


def _check(is_input: bool) -> None:
    # The transposed product may be a backward pass, and cannot find the forward mask.
    if not is_input:
        raise ValueError(
            "Dropout is on for a weight that is used transposed, in a `scan`, with "
            "`check_vma=False`, or with `vmap` outside `quaxify`. If this is a "
            "gradient, take it outside `quaxify`. Otherwise give `loraify` the "
            "`layout` in which the weight is used, or call `with_dropout` for each "
            "example, with a key of its own."
        )


def _varying(x: jax.Array) -> frozenset[Hashable]:
    """The axes of a `shard_map` along which JAX knows that `x` differs."""
    return jax.typeof(x).manual_axis_type.varying


# Returns the seed. It takes the input only to learn of a `vmap` over that.
_seed_p = Primitive("quax_lora_seed")
_seed_p.def_impl(lambda seed, x, **_: seed)
_seed_p.def_abstract_eval(lambda seed, x, **_: seed)
mlir.register_lowering(_seed_p, lambda _, seed, x, **__: [seed])


@quax.register(_seed_p)
def _seed_for_value(seed: ArrayLike, x: quax.Value, **params: Any) -> jax.Array:
    """A sparse input, say, is batched as its leaves are, and need not be formed."""
    return _seed_p.bind(seed, quax.sees_leaves(jax.tree.leaves)(x)[0], **params)


def _batched_seed(
    args: Sequence[jax.Array], axes: Sequence[int | None], *, is_input: bool
) -> tuple[jax.Array, int]:
    (seed, x), (seed_axis, x_axis) = args, axes
    if seed_axis is None:
        assert x_axis is not None
        _check(is_input)
        positions = jnp.arange(x.shape[x_axis], dtype=jnp.uint32)
        seeds = jax.vmap(_mixed, (None, 0))(seed, positions)
    else:
        seeds = jnp.moveaxis(seed, seed_axis, 0)
    return _seed_p.bind(seeds, x, is_input=is_input), 0


def _saved_seed(
    _: Callable,
    unknown: Sequence[bool],
    recomputed: Sequence[bool],
    eqn: JaxprEqn,
) -> tuple:
    """Have `jax.checkpoint` save the seed: a recomputed input may round otherwise."""
    if not any(unknown):
        return eqn, None, [False], [False], []
    residuals = [x for x, is_there in zip(eqn.invars, recomputed) if not is_there]
    return None, eqn, [True], [True], residuals


batching.primitive_batchers[_seed_p] = _batched_seed
partial_eval.partial_eval_jaxpr_custom_rules[_seed_p] = _saved_seed
