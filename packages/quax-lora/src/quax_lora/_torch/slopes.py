"""The operations whose values torchax has right, but whose gradients are not torch's.

Its formulas overflow in a branch that is not taken, or take another slope at a kink.
That matters where training starts on the kink, as a loss against the base model does.
"""
# pyright: reportMissingImports=false

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import torch
from jax import Array
from jax.typing import ArrayLike
from torch.nn import functional as F

aten = torch.ops.aten
# Our function for each of torch's.
Operations: TypeAlias = dict[Callable, Callable]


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


SLOPES: Operations = {
    aten.abs.default: _abs,
    aten.clamp.default: _clamp,
    aten.elu.default: _elu,
    aten.leaky_relu.default: _leaky_relu,
    aten.mish.default: lambda x: x * jnp.tanh(_softplus(x)),
    aten.softplus.default: _softplus,
    F.logsigmoid: lambda input: jax.nn.log_sigmoid(input),
}
