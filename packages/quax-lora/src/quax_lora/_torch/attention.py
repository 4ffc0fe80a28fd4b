"""Attention that keeps no large matrix of scores for the backward pass."""

import jax
import jax.numpy as jnp
from jax import Array, lax

# From this many scores in a head, computing them again is faster than storing them.
_MANY_SCORES = 2**18


def dropped(x: Array, rate: float, key: Array) -> Array:
    if rate == 1:
        return x * 0
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    is_causal: bool,
    dropout: float,
    key: Array | None,
) -> Array:
    """Of arrays (..., heads, positions, features). `q` is scaled already."""
    wide = jnp.promote_types(q.dtype, jnp.float32)

    def attend(
        q: Array, k: Array, v: Array, mask: Array | None, key: Array | None
    ) -> Array:
        scores = jnp.einsum("...qd,...kd->...qk", q, k, preferred_element_type=wide)
        if is_causal:
            is_earlier = jnp.tri(*scores.shape[-2:], dtype=bool)
            scores = jnp.where(is_earlier, scores, -jnp.inf)
        if mask is not None:
            is_bool = mask.dtype == bool
            scores = jnp.where(mask, scores, -jnp.inf) if is_bool else scores + mask
        largest = lax.stop_gradient(scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - jnp.where(largest == -jnp.inf, 0, largest))
        # The total is at least 1, unless the query may see nothing.
        total = jnp.maximum(weights.sum(-1, keepdims=True), 0.5)
        if key is not None:
            weights = dropped(weights, dropout, key)
        sums = jnp.matmul(weights.astype(v.dtype), v, preferred_element_type=wide)
        return (sums / total).astype(v.dtype)

    if q.ndim < 4 or q.shape[-3] == 1 or q.shape[-2] * k.shape[-2] < _MANY_SCORES:
        return attend(q, k, v, mask, key)

    # One head at a time. An array that all heads share is not copied for each.
    arrays = {"q": q, "k": k, "v": v, "mask": mask}
    by_head = {
        name: jnp.moveaxis(x[..., None, :, :], -4, 0)
        for name, x in arrays.items()
        if x is not None and x.ndim > 2 and x.shape[-3] > 1
    }
    if key is not None:
        by_head["key"] = jax.random.split(key, q.shape[-3])
    one_head = jax.checkpoint(lambda own: attend(**arrays | {"key": key} | own))
    return jnp.moveaxis(lax.map(one_head, by_head).squeeze(-3), 0, -3)
