"""The operations for which torchax's own version is missing, wrong or slow.

Each takes torch's arguments under torch's names. Sums in half precision are taken in
float32, as torch takes them.
"""
# pyright: reportMissingImports=false

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from torch.nn import functional as F
from torchax.ops.mappings import t2j_dtype

aten = torch.ops.aten
# Functions of JAX's arrays; and functions of torchax's tensors, which take `env`.
ON_ARRAYS: dict[Any, Callable[..., Any]] = {}
ON_TENSORS: dict[Any, Callable[..., Any]] = {}


def _replaces(table: dict[Any, Any], *funcs: Any) -> Callable[[Any], Any]:
    def register(own: Any) -> Any:
        table.update(dict.fromkeys(funcs, own))
        return own

    return register


def _wide(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


ON_ARRAYS[aten.detach] = lax.stop_gradient


@_replaces(ON_ARRAYS, F.embedding)
def _embedding(
    input: Array,
    weight: Array,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    """torchax's has a `custom_vjp`, which would need an adapted table whole."""
    if max_norm is not None or scale_grad_by_freq:
        raise NotImplementedError(
            "An embedding with `max_norm` or `scale_grad_by_freq` cannot run in JAX."
        )
    rows = jnp.take(weight, input, axis=0)
    if padding_idx is None:
        return rows
    is_padding = input == padding_idx % len(weight)
    return jnp.where(is_padding[..., None], lax.stop_gradient(rows), rows)


@_replaces(ON_ARRAYS, F.layer_norm)
def _layer_norm(
    input: Array,
    normalized_shape: Any,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Array:
    axes = tuple(range(-len(jnp.shape(jnp.empty(normalized_shape))), 0))
    x = _wide(input)
    x = x - x.mean(axes, keepdims=True)
    x = x * lax.rsqrt(jnp.square(x).mean(axes, keepdims=True) + eps)
    return _affine(x, weight, bias).astype(input.dtype)


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@_replaces(ON_TENSORS, F.batch_norm)
def _batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    env: Any,
) -> Any:
    """torchax's never updates the running statistics."""
    x, mean, var, *affine = env.t2j_iso(
        (input, running_mean, running_var, weight, bias)
    )
    y = jnp.moveaxis(_wide(x), 1, -1)
    if training:
        axes, count = tuple(range(x.ndim - 1)), x.size // x.shape[1]
        mean, var = y.mean(axes), y.var(axes)
        unbiased = var * count / max(count - 1, 1)
        for running, new in (running_mean, mean), (running_var, unbiased):
            if running is not None:
                new = running.jax() * (1 - momentum) + momentum * lax.stop_gradient(new)
                running.apply_jax_(lambda old, x: x.astype(old.dtype), new)
    y = _affine((y - mean) * lax.rsqrt(_wide(var) + eps), *affine)
    return env.j2t_iso(jnp.moveaxis(y, -1, 1).astype(x.dtype))


@_replaces(ON_ARRAYS, F.softmax, torch.softmax, torch.Tensor.softmax)
def _softmax(input: Array, dim: int = -1, dtype: Any = None, **_: Any) -> Array:
    """torchax's ignores `dtype`."""
    result = jax.nn.softmax(_wide(input), -1 if dim is None else dim)
    return result.astype(t2j_dtype(dtype) or input.dtype)


def _dropped(x: Array, rate: float, env: Any) -> Array:
    if rate in (0, 1):
        return x * (1 - rate)
    kept = jax.random.bernoulli(env.get_and_rotate_prng_key(), 1 - rate, x.shape)
    return jnp.where(kept, x / (1 - rate), 0)


@_replaces(ON_TENSORS, F.dropout)
def _dropout(
    input: Any,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    env: Any,
) -> Any:
    if not training or p == 0:
        return input
    result = env.j2t_iso(_dropped(env.t2j_iso(input), p, env))
    return input.copy_(result) if inplace else result


@_replaces(ON_TENSORS, F.scaled_dot_product_attention)
def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    env: Any,
) -> Any:
    """torchax's gives NaN for a query that may see nothing, as left padding does."""
    q, k, v, mask = env.t2j_iso((query, key, value, attn_mask))
    if enable_gqa:
        k, v = (jnp.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    wide = jnp.promote_types(q.dtype, jnp.float32)
    scores = jnp.einsum("...qd,...kd->...qk", q * scale, k, preferred_element_type=wide)
    if is_causal:
        scores = jnp.where(jnp.tri(*scores.shape[-2:], dtype=bool), scores, -jnp.inf)
    if mask is not None:
        is_bool = mask.dtype == bool
        scores = jnp.where(mask, scores, -jnp.inf) if is_bool else scores + mask
    largest = lax.stop_gradient(scores.max(-1, keepdims=True))
    weights = jnp.exp(scores - jnp.where(largest == -jnp.inf, 0, largest))
    weights = weights / jnp.maximum(weights.sum(-1, keepdims=True), 0.5)
    if dropout_p:
        weights = _dropped(weights, dropout_p, env)
    return env.j2t_iso(weights.astype(v.dtype) @ v)


@_replaces(ON_ARRAYS, aten._grouped_mm)
def _grouped_mm(x: Array, weights: Array, offs: Array) -> Array:
    """The experts of a mixture, each on its own rows. `offs` is where those end."""
    sizes = jnp.diff(offs, prepend=0).astype(jnp.int32)
    return lax.ragged_dot(x, weights, sizes)


def put(x: Array, index: tuple[Any, ...], value: Any) -> Array:
    """`x[index] = value`, also for a mask whose entries are not known."""
    value = jnp.asarray(value).astype(x.dtype)
    mask, *rest = index
    if getattr(mask, "dtype", None) == bool and all(part is ... for part in rest):
        rows = x.reshape(mask.size, *x.shape[mask.ndim :])
        mask = mask.reshape(-1)
        if value.ndim == rows.ndim and len(value) > 1:
            value = value[jnp.cumsum(mask) - 1]
        mask = jnp.expand_dims(mask, range(1, rows.ndim))
        return jnp.where(mask, value, rows).reshape(x.shape)
    return x.at[index].set(value)
