"""The operations whose values torchax has right, but whose gradients are not torch's.

Its formulas overflow in a branch that is not taken, or take another slope at a kink.
That matters where training starts on the kink, as a loss against the base model does.
"""
# pyright: reportMissingImports=false

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from jax.typing import ArrayLike
from torch.nn import functional as F
from torchax.ops.mappings import t2j_dtype

from .arrays import widened

aten = torch.ops.aten
# Our function for each of torch's.
Operations: TypeAlias = dict[Callable, Callable]
Sizes: TypeAlias = int | Sequence[int]


def _abs(x: Array) -> Array:
    return jnp.where(x == 0, jnp.zeros_like(abs(x)), abs(x))


def _clamp(
    x: Array, min: ArrayLike | None = None, max: ArrayLike | None = None
) -> Array:
    x = x if min is None else jnp.where(x < min, min, x)
    return x if max is None else jnp.where(x > max, max, x)


def _leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    return jnp.where(x > 0, x, negative_slope * x)


def _softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    return jnp.where(beta * x > threshold, x, jax.nn.softplus(beta * x) / beta)


def _elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    below = alpha * jnp.expm1(input_scale * jnp.where(x > 0, 0, x))
    return scale * jnp.where(x > 0, x, below)


def _axes(dim: Sizes | None) -> tuple[int, ...] | None:
    return None if dim in (None, [], ()) else tuple(np.ravel(np.array(dim)).tolist())


def _vector_norm(
    x: Array,
    ord: float = 2,
    dim: Sizes | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Array:
    """Its slope is zero at zero, as for a row of padding."""
    axes = _axes(dim)
    is_zero = jnp.all(x == 0, axes, keepdims=True)
    sizes = jnp.where(is_zero, 1, _abs(widened(x)))
    norm = jnp.linalg.vector_norm(sizes, axis=axes, keepdims=True, ord=ord)
    norm = jnp.where(is_zero, 0, norm).astype(t2j_dtype(dtype) or x.real.dtype)
    return norm if keepdim else norm.squeeze(axes)


def _root(x: Array, is_zero: Array) -> Array:
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, x)))


def _distances(x: Array, y: Array, p: float, compute_mode: str) -> Array:
    has_many_rows = max(x.shape[-2], y.shape[-2]) > 25
    if p != 2 or not has_many_rows or compute_mode.startswith("donot"):
        return _vector_norm(x[..., :, None, :] - y[..., None, :, :], p, -1)
    # As in torch, a product saves the memory of the differences.
    squares = (x * x).sum(-1)[..., :, None] + (y * y).sum(-1)[..., None, :]
    squares -= 2 * jnp.matmul(x, y.mT, precision="highest")
    return _root(squares, squares <= 0)


def _std(
    x: Array,
    dim: Sizes | None = None,
    *,
    correction: int | None = None,
    keepdim: bool = False,
) -> Array:
    axes, wide = _axes(dim), widened(x)
    # Less one of the entries, equal ones have a variance of exactly zero.
    wide -= jax.lax.stop_gradient(wide.max(axes, keepdims=True, initial=-jnp.inf))
    ddof = 1 if correction is None else correction
    variance = wide.var(axes, ddof=ddof, keepdims=keepdim)
    return _root(variance, variance == 0).astype(x.real.dtype)


def _std_mean(
    x: Array, dim: Sizes | None = None, **options: Any
) -> tuple[Array, Array]:
    std = _std(x, dim, **options)
    return std, x.mean(_axes(dim)).reshape(std.shape)


def _extreme(
    find: Callable[..., Array], x: Array, dim: int, keepdim: bool = False
) -> tuple[Array, Array]:
    """Of equal entries, the one whose index is returned gets the whole gradient."""
    if x.ndim == 0:
        return x, find(x)
    index = find(x, dim, keepdims=True)
    value = jnp.take_along_axis(x, index, dim)
    return (value, index) if keepdim else (value.squeeze(dim), index.squeeze(dim))


def _logs(p: Array) -> tuple[Array, Array]:
    return jnp.maximum(jnp.log(p), -100), jnp.maximum(jnp.log1p(-p), -100)


@jax.custom_jvp
def _surprise(p: Array, target: Array) -> Array:
    yes, no = _logs(p)
    return (target - 1) * no - target * yes


_surprise.defjvps(
    lambda dp, _, p, target: dp * (p - target) / jnp.maximum(p * (1 - p), 1e-12),
    lambda dt, _, p, target: dt * (_logs(p)[1] - _logs(p)[0]),
)


def _binary_cross_entropy(
    p: Array, target: Array, weight: Array | None = None, reduction: int = 1
) -> Array:
    losses = _surprise(widened(p), widened(target)) * (1 if weight is None else weight)
    if reduction:  # 1 is the mean, and 2 the sum.
        losses = losses.mean() if reduction == 1 else losses.sum()
    return losses.astype(p.dtype)


SLOPES: Operations = {
    aten.binary_cross_entropy.default: _binary_cross_entropy,
    aten.linalg_vector_norm.default: _vector_norm,
    aten.max.dim: functools.partial(_extreme, jnp.argmax),
    aten.min.dim: functools.partial(_extreme, jnp.argmin),
    aten.std.correction: _std,
    aten.std_mean.correction: _std_mean,
    aten.abs.default: _abs,
    aten.clamp.default: _clamp,
    aten.elu.default: _elu,
    aten.leaky_relu.default: _leaky_relu,
    aten.mish.default: lambda x: x * jnp.tanh(_softplus(x)),
    aten.softplus.default: _softplus,
    torch.cdist: _distances,
    F.logsigmoid: lambda input: jax.nn.log_sigmoid(input),
}
