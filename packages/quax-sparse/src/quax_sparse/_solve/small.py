"""Dense factorisations on the device, for matrices too small to send to the host.

They are in 64 bits, like the host's. A result counts only if its matrix is clearly
regular, so the host alone decides what is singular.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax import lax

from .._index.arrays import Index, Pair
from .factors import Kind

MOST_ROWS = 64

_AT_ONCE = 2**17
"""A batch with more elements than this is solved in turns, which stay in cache."""


def attempt(
    job: str, size: int, kind: Kind, b: jax.Array, values: jax.Array, indices: Index
) -> Pair:
    """The result of one of the jobs of `Factors`, and whether it can be trusted."""
    dtype = jnp.result_type(values, b, np.float64)
    inside = ((indices >= 0) & (indices < size)).all(axis=1)
    places = jnp.where(inside, indices[:, 0] * size + indices[:, 1], size * size)
    zeros = jnp.zeros(size * size, dtype)
    matrix = zeros.at[places].add(values.astype(dtype), mode="drop")
    matrix = matrix.reshape(size, size)
    if job == "solve_transposed":
        matrix = matrix.T
    given = jnp.eye(size, dtype=dtype) if job == "slopes" else b.astype(dtype)
    if job == "slogdet":
        given = jnp.zeros((size, 0), dtype)

    # For a random right-hand side that is scaled like the rows, the solution's size
    # estimates the condition number, and its residual shows if pivoting was stable.
    magnitudes = abs(matrix)
    trial = magnitudes.sum(1) * np.random.default_rng(0).normal(size=size)
    lu, pivots = jax.scipy.linalg.lu_factor(matrix)
    columns = jnp.column_stack([given, trial.astype(dtype)])
    solutions = jax.scipy.linalg.lu_solve((lu, pivots), columns)
    x, probe = solutions[:, :-1], solutions[:, -1:].T
    residual = abs((matrix * probe).sum(1) - trial.astype(dtype))
    is_stable = residual <= 1e-13 * (magnitudes * abs(probe)).sum(1)
    is_sound = is_stable.all() & (abs(probe) < 1e8).all()
    if kind == "positive":
        is_sound &= jnp.isfinite(jnp.linalg.cholesky(matrix)).all()

    if job == "slogdet":
        diagonal = jnp.diagonal(lu)
        exchanges = jnp.where(pivots == np.arange(size, dtype=pivots.dtype), 1, -1)
        sign = jnp.sign(diagonal).prod() * exchanges.prod().astype(dtype)
        logarithm = jnp.log(abs(diagonal)).sum()
        x = jnp.stack([sign, logarithm.astype(dtype)])[:, None]
        is_sound &= jnp.isfinite(logarithm)
    elif job == "slopes":
        x = x.T.ravel().at[places].get(mode="fill", fill_value=0)[:, None]
    return (x if jnp.iscomplexobj(b) else x.real).astype(b.dtype), is_sound


def over_batch(
    member: Callable[..., Pair],
    operands: Sequence[jax.Array],
    mapped: Sequence[Sequence[bool]],
    size: int,
) -> Pair:
    """`member` of each matrix. The first operand has every batch axis."""
    if not mapped:
        return member(*operands)
    has_axis = True, *mapped[0]

    def one(sliced: Sequence[jax.Array | None]) -> Pair:
        own = [whole if x is None else x for x, whole in zip(sliced, operands)]
        return over_batch(member, own, mapped[1:], size)

    inner = math.prod(operands[0].shape[1:-2]) * size * size
    sliced = [x if has else None for x, has in zip(operands, has_axis)]
    if len(operands[0]) * inner <= _AT_ONCE:
        return jax.vmap(one)(sliced)
    return lax.map(one, sliced, batch_size=max(1, _AT_ONCE // inner))
