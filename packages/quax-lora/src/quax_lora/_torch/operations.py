"""The operations for which torchax's own version is missing, wrong or slow.

Each takes torch's arguments under torch's names. Sums in half precision are taken in
float32, as torch takes them.
"""
# pyright: reportMissingImports=false

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from jax.core import Tracer
from torch.nn import functional as F
from torchax.ops.mappings import t2j_dtype
from torchax.ops.ops_registry import all_aten_ops
from torchax.tensor import Environment, OperatorNotFound, Tensor

from .arrays import widened
from .attention import attention, dropped
from .slopes import SLOPES, Operations, Sizes
from .tensors import array_of, run

aten = torch.ops.aten
# Functions of JAX's arrays; and functions of torchax's tensors, which take `env`.
ON_ARRAYS: Operations = dict(SLOPES)
ON_TENSORS: Operations = {}


def _replaces(table: Operations, *funcs: Callable) -> Callable:
    def register(own: Callable) -> Callable:
        table.update(dict.fromkeys(funcs, own))
        return own

    return register


def cast(x: Array, dtype: torch.dtype) -> Array:
    return x.astype(t2j_dtype(dtype))


def _in_range(indices: Array, size: int) -> Array:
    """torch refuses a negative index here, and JAX gives NaN only past the end."""
    return jnp.where(indices < 0, size, indices)


ON_ARRAYS[aten.detach.default] = lax.stop_gradient


@_replaces(ON_TENSORS, aten._is_all_true)
def _is_all_true(x: Tensor, *, env: Any) -> Tensor:
    """The condition of `torch._check`. An unknown one is checked when it is known."""
    holds = run(jnp.all, array_of(x))
    if isinstance(holds, Tracer):
        env.require(
            holds, "The inputs fail a check. Call `apply` outside `jit` for it."
        )
        return torch.tensor(True, device="cpu")
    return env.j2t_iso(holds)


def _checked(result: Array, in_floats: Callable, operands: list, env: Any) -> Tensor:
    """`result`, unless it has wrapped at 32 bits. A hash counts on torch's 64."""
    if result.dtype == jnp.int32:
        fits = lambda x, y: jnp.all(jnp.abs(in_floats(1.0 * x, y)) < 2.0**31)
        message = "The module's integers need 64 bits. Turn on `jax_enable_x64`."
        env.require(run(fits, *operands), message)
    return env.j2t_iso(result)


@_replaces(ON_TENSORS, aten.mul.Tensor, aten.mul.Scalar)
def _multiply(x: Tensor, y: Tensor | float, *, env: Environment) -> Tensor:
    operands = env.t2j_iso([x, y])
    product = run(all_aten_ops[aten.mul.Tensor].func, *operands)
    known = (np.asarray(z) for z in operands if not isinstance(z, Tracer))
    if product.dtype != jnp.int32 or any(np.all(np.abs(z) <= 1) for z in known):
        return env.j2t_iso(product)
    return _checked(product, jnp.multiply, operands, env)


@_replaces(ON_TENSORS, aten.__lshift__, aten.bitwise_left_shift)
def _shift(x: Tensor | int, y: Tensor | int, *, env: Environment) -> Tensor:
    operands = env.t2j_iso([x, y])
    return _checked(run(jnp.left_shift, *operands), jnp.ldexp, operands, env)


@_replaces(ON_TENSORS, aten.pow)
def _power(x: Tensor | float, y: Tensor | float, *, env: Environment) -> Tensor:
    """torchax's rounds a power of integers to float32."""
    operands = env.t2j_iso([x, y])
    if not jnp.issubdtype(jnp.result_type(*operands), jnp.integer):
        return env.j2t_iso(run(all_aten_ops[aten.pow].func, *operands))
    return _checked(run(jnp.power, *operands), jnp.power, operands, env)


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
    rows = jnp.take(weight, _in_range(input, len(weight)), axis=0)
    if padding_idx is None:
        return rows
    is_padding = input == padding_idx % len(weight)
    return jnp.where(is_padding[..., None], lax.stop_gradient(rows), rows)


@_replaces(ON_ARRAYS, F.linear)
def _linear(input: Array, weight: Array, bias: Array | None = None) -> Array:
    """A product of two matrices.

    With more axes, XLA transposes all the activations for the gradient of an adapter's
    factor, which takes up to a quarter of a step.
    """
    rows = input.reshape(math.prod(input.shape[:-1]), input.shape[-1])
    result = jnp.tensordot(rows, weight, (1, -1)).reshape(
        *input.shape[:-1], *weight.shape[:-1]
    )
    return result if bias is None else result + bias


def _activation(fn: Callable[[Array], Array], x: Array) -> Array:
    """It keeps only its input for the backward pass."""
    return jax.checkpoint(lambda x: fn(widened(x)).astype(x.dtype))(x)


ON_ARRAYS[aten.silu.default] = functools.partial(_activation, jax.nn.silu)


@_replaces(ON_ARRAYS, aten.gelu.default)
def _gelu(x: Array, *, approximate: str = "none") -> Array:
    """With `erf`, as in torch. JAX's takes `erfc`, which is slower."""
    exact = lambda x: x * (0.5 + 0.5 * lax.erf(x * math.sqrt(0.5)))
    return _activation(jax.nn.gelu if approximate == "tanh" else exact, x)


@_replaces(ON_ARRAYS, F.layer_norm)
def _layer_norm(
    input: Array,
    normalized_shape: Sizes,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Array:
    axes = tuple(range(-np.size(normalized_shape), 0))
    x = widened(input)
    x = x - x.mean(axes, keepdims=True)
    x = x * lax.rsqrt(jnp.square(x).mean(axes, keepdims=True) + eps)
    return _affine(x, weight, bias).astype(input.dtype)


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@_replaces(ON_TENSORS, F.batch_norm)
def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    env: Environment,
) -> Tensor:
    """torchax's never updates the running statistics."""
    x, mean, var, *affine = env.t2j_iso(
        (input, running_mean, running_var, weight, bias)
    )
    y = jnp.moveaxis(widened(x), 1, -1)
    if training:
        axes, count = tuple(range(x.ndim - 1)), x.size // x.shape[1]
        mean, var = y.mean(axes), y.var(axes)
        unbiased = var * count / max(count - 1, 1)
        for running, new in (running_mean, mean), (running_var, unbiased):
            if running is not None:
                new = running.jax() * (1 - momentum) + momentum * lax.stop_gradient(new)
                running.apply_jax_(lambda old, x: x.astype(old.dtype), new)
    y = _affine((y - mean) * lax.rsqrt(widened(var) + eps), *affine)
    return env.j2t_iso(jnp.moveaxis(y, -1, 1).astype(x.dtype))


@_replaces(ON_ARRAYS, F.softmax, torch.softmax, torch.Tensor.softmax)
def _softmax(
    input: Array, dim: int | None, dtype: torch.dtype | None = None, **_: object
) -> Array:
    """torchax's ignores `dtype`."""
    if dim is None:
        dim = 0 if input.ndim in (1, 3) else 1
    return jax.nn.softmax(widened(input), dim).astype(t2j_dtype(dtype) or input.dtype)


@_replaces(ON_ARRAYS, F.cross_entropy)
def _cross_entropy(
    input: Array,
    target: Array,
    *,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    **options: Any,
) -> Array:
    """torchax's accepts a label that is no class, and keeps arrays of logits' size."""
    if target.shape == input.shape or any(x is not None for x in options.values()):
        raise OperatorNotFound  # torch then takes it apart into simpler operations.
    axis = min(1, input.ndim - 1)
    logits, counts = widened(input), target != ignore_index
    labels = _in_range(jnp.where(counts, target, 0), input.shape[axis])
    chosen = jnp.take_along_axis(logits, jnp.expand_dims(labels, axis), axis).squeeze(
        axis
    )
    if label_smoothing:
        chosen += label_smoothing * (logits.mean(axis) - chosen)
    losses = jnp.where(counts, jax.nn.logsumexp(logits, axis) - chosen, 0)
    if reduction != "none":
        losses = losses.sum() / (counts.sum() if reduction == "mean" else 1)
    return losses.astype(input.dtype)


@_replaces(ON_ARRAYS, aten.convolution.default)
def _convolution(x: Array, kernel: Array, bias: Array | None, *options: Any) -> Array:
    """torchax's mixes up the groups of a transposed one."""
    *sizes, is_transposed, output_padding, groups = options
    sizes = [
        np.resize(size, kernel.ndim - 2).tolist() for size in (*sizes, output_padding)
    ]
    if is_transposed and groups > 1:
        # It only reshapes (groups * in, out) to (in, groups * out).
        parts = kernel.reshape(groups, -1, *kernel.shape[1:])
        kernel = parts.swapaxes(0, 1).reshape(kernel.shape)
    convolve = all_aten_ops[aten.convolution].func
    return convolve(x, kernel, bias, *sizes[:3], is_transposed, sizes[3], groups)


def _average_pool(
    rank: int,
    x: Array,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """torchax's counts the part of a window that overhangs the padding."""
    sizes, strides, pads = (
        np.resize(n, rank).tolist()
        for n in (kernel_size, stride or kernel_size, padding)
    )
    edges, counts = [], np.ones(())
    for n, size, step, pad in zip(x.shape[-rank:], sizes, strides, pads):
        end = min(n, n + pad - size + step) if ceil_mode else n + pad - size + 1
        starts = np.arange(-pad, end, step)
        edges.append((pad, int(starts[-1]) + size - n))
        margin = pad if count_include_pad else 0
        inside = np.minimum(starts + size, n + margin) - np.maximum(starts, -margin)
        counts = np.multiply.outer(counts, inside)
    ones = [1] * (x.ndim - rank)
    edges = [(0, 0)] * len(ones) + [(low, max(high, 0)) for low, high in edges]
    sums = lax.reduce_window(
        widened(x), 0.0, lax.add, ones + sizes, ones + strides, edges
    )
    return (sums / (divisor_override or counts)).astype(x.dtype)


ON_ARRAYS[aten.avg_pool2d.default] = functools.partial(_average_pool, 2)
ON_ARRAYS[aten.avg_pool3d.default] = functools.partial(_average_pool, 3)


def _resize(
    method: str, x: Array, size: Sizes, align_corners: bool, *scales: float | None
) -> Array:
    """An antialiased `interpolate`, which fails in torchax."""
    if align_corners or any(scales):
        raise NotImplementedError(
            "An antialiased `interpolate` runs in JAX only with a `size`, and without "
            "`align_corners`."
        )
    shape = (*x.shape[:-2], *np.resize(size, 2).tolist())
    return jax.image.resize(widened(x), shape, method).astype(x.dtype)


ON_ARRAYS[aten._upsample_bilinear2d_aa.default] = functools.partial(_resize, "linear")
ON_ARRAYS[aten._upsample_bicubic2d_aa.default] = functools.partial(_resize, "cubic")


@_replaces(ON_ARRAYS, F.embedding_bag)
def _embedding_bag(*_: object, padding_idx: int | None = None, **__: object) -> Array:
    if padding_idx is None:
        raise OperatorNotFound  # torch then goes on to torchax's own.
    raise NotImplementedError(
        "torchax's `embedding_bag` ignores `padding_idx`. Use an embedding and a mask."
    )


@_replaces(ON_TENSORS, F.dropout)
def _dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    env: Environment,
) -> Tensor:
    if not training or p == 0:
        return input
    result = env.j2t_iso(dropped(array_of(input), p, env.get_and_rotate_prng_key()))
    return input.copy_(result) if inplace else result


@_replaces(ON_TENSORS, F.scaled_dot_product_attention)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    env: Environment,
) -> Tensor:
    """torchax's gives NaN for a query that may see nothing, as left padding does."""
    q, k, v, mask = env.t2j_iso((query, key, value, attn_mask))
    if enable_gqa:
        k, v = (jnp.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    seed = env.get_and_rotate_prng_key() if dropout_p else None
    return env.j2t_iso(attention(q * scale, k, v, mask, is_causal, dropout_p, seed))


@_replaces(ON_ARRAYS, aten._grouped_mm)
def _grouped_mm(x: Array, weights: Array, offs: Array) -> Array:
    """The experts of a mixture, each on its own rows. `offs` is where those end."""
    sizes = jnp.diff(offs, prepend=0).astype(jnp.int32)
    return lax.ragged_dot(x, weights, sizes)
