"""Small models and reference answers that several files of tests use."""

import jax.numpy as jnp
import numpy as np

X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(3, 8)


def forward(p):
    return jnp.tanh(X @ p["a"]["kernel"] + p["a"]["bias"]) @ p["b"]["kernel"]


def loss(p):
    return jnp.mean(forward(p) ** 2)


def wide_base(normal):
    first = {"kernel": normal(200, 300, std=0.1), "bias": normal(300)}
    return {"in": first, "out": {"kernel": normal(300, 200, std=0.1)}}


def wide_forward(p, x):
    return jnp.tanh(x @ p["in"]["kernel"] + p["in"]["bias"]) @ p["out"]["kernel"]


def best(matrix, rank):
    """The nearest matrix of this rank."""
    u, s, vh = np.linalg.svd(np.asarray(matrix, np.float64), full_matrices=False)
    return np.float32((u[..., :rank] * s[..., None, :rank]) @ vh[..., :rank, :])
