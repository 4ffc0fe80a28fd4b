"""The least-squares solution of least norm, by the augmented system.

The solution x and its residual r satisfy `r + A x = b` and `Aᴴ r = 0`. That system is
as sparse as A. The normal equations are not, and they square A's condition number.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax
from scipy.sparse import linalg

import quax

from .._bcoo import wrap
from .._index.arrays import (
    Linear,
    Pair,
    PyTree,
    SciPyArray,
    Shape,
    masked,
    power_of_two,
)
from .._index.limit import fits_dense
from .._pattern import Pattern
from .._storage.storage import Leaves, Storage
from .factors import Factors, unknown
from .host import HostMatrix


def least_squares(a: Storage, b: jax.Array) -> jax.Array:
    """The pseudo-inverse of a matrix, times the columns of `b`."""
    # The steps below square the entries, so bring those near 1.
    size = power_of_two(abs(masked(a.occupied(), a.data)).max(initial=0))
    data, b = a.data / size.astype(b.dtype), b / size.astype(b.dtype)
    return _solution(a.pattern, a.shape, (data, a.indices), b)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _solution(
    pattern: Pattern | None, shape: Shape, leaves: Leaves, b: jax.Array
) -> jax.Array:
    forward, adjoint = _products(Storage(*leaves, pattern, shape), b)
    return _fit(b, *forward, *adjoint)[1]


@_solution.defjvp
def _solution_jvp(
    pattern: Pattern | None, shape: Shape, primals: PyTree, tangents: PyTree
) -> Pair:
    ((data, indices), b), ((data_dot, _), b_dot) = primals, tangents

    def shortest(data: jax.Array, b: jax.Array) -> jax.Array:
        forward, adjoint = _products(Storage(data, indices, pattern, shape), b)
        x = _fit(b, *forward, *adjoint)[1]
        # If the columns are dependent, that has the derivative of some solution, but
        # not of the shortest. So take off its part in the null space, which is zero.
        excess = _fit(x, *adjoint, *forward)[0]
        return x - (excess - lax.stop_gradient(excess))

    return jax.jvp(shortest, (data, b), (data_dot, b_dot))


def _products(a: Storage, b: jax.Array) -> tuple[tuple[Linear, Linear], ...]:
    """The products with A and with its pseudo-inverse; and the adjoints of those."""
    rows, columns = a.shape
    source = _Rectangular(float(jnp.finfo(b.dtype).eps), fits_dense(a.shape, b.dtype))
    host = HostMatrix((a.data, a.slot_indices()), source, ((0, a.shape),))

    def inverse(job: str, size: int) -> Linear:
        """A job's result has the shape of its operand, so both are padded."""
        padding = lambda v: ((0, max(rows, columns) - len(v)), (0, 0))
        return lambda v: host.call(job, jnp.pad(v, padding(v)))[:size]

    product = quax.quaxify(
        lambda a, v, axis: lax.dot_general(a, v, (([axis], [0]), ([], [])))
    )
    forward = lambda v: product(wrap(a), v, 1), inverse("solve", columns)
    adjoint = (
        lambda v: product(wrap(a), v.conj(), 0).conj(),
        inverse("solve_adjoint", rows),
    )
    return forward, adjoint


def _fit(
    b: jax.Array, times: Linear, inverse: Linear, adjoint: Linear, back: Linear
) -> Pair:
    """r and x, given A, its pseudo-inverse, and the adjoints of those."""

    # We stack r and x in one array, since JAX cannot transpose the solve of a pair if
    # one of its parts has no derivative.
    rows, columns = len(b), jax.eval_shape(adjoint, b).shape[0]

    def augmented(both: jax.Array) -> jax.Array:
        r, x = both[:rows], both[rows:]
        return jnp.concatenate([r + times(x), adjoint(r)])

    def solve(_: object, given: jax.Array) -> jax.Array:
        x = inverse(given[:rows] - back(given[rows:]))
        return jnp.concatenate([given[:rows] - times(x), x])

    both = lax.custom_linear_solve(
        augmented,
        jnp.pad(b, ((0, columns), (0, 0))),
        solve,
        lambda _, given: solve(None, given.conj()).conj(),
    )
    return both[:rows], both[rows:]


@dataclasses.dataclass(frozen=True)
class _Rectangular:
    """The source whose one operand is a sparse matrix of any shape."""

    epsilon: float
    may_be_dense: bool

    def prepare(self, *operands: Any) -> "_PseudoInverse":
        return _PseudoInverse(operands[0].tocsr(), self.epsilon, self.may_be_dense)

    def takes_sparse(self, i: int) -> bool:
        return False


class _PseudoInverse:
    """Multiplies by a matrix's pseudo-inverse, or by the adjoint of that."""

    def __init__(self, matrix: Any, epsilon: float, may_be_dense: bool) -> None:
        self._is_wide = matrix.shape[0] < matrix.shape[1]
        self._tall = tall = matrix.T.conj() if self._is_wide else matrix
        self._epsilon, self._dense, self._factors = epsilon, None, None
        self._is_finite = bool(np.isfinite(tall.data).all())
        self._lengths = np.reshape(linalg.norm(tall, axis=0), (-1, 1))
        # This is where the dense `lstsq` cuts the singular values off. It thus drops a
        # column that is only rounding error, but we keep any that may be more.
        cutoff = epsilon * tall.shape[0]
        shortest = (
            min(cutoff, epsilon**0.5) * self._lengths.max() if may_be_dense else 0
        )
        if self._lengths.min() > shortest:
            self._factorise()
        self.nbytes = 16 * tall.nnz + (self._factors.nbytes if self._factors else 0)
        if self._is_finite and self._factors is None and may_be_dense:
            self._dense = np.linalg.pinv(tall.toarray(), rtol=cutoff)
            self.nbytes += self._dense.nbytes

    def _factorise(self) -> None:
        """Factorise `[[weight * I, A], [Aᴴ, 0]]`, if A's columns are independent.

        With a weight near A's least singular value, that is as well conditioned as A.
        """
        rows, columns = self._tall.shape
        # Columns of one length make the pivots comparable, and change no solution.
        scaled = self._tall / self._lengths.T
        blocks = [[None, scaled], [scaled.T.conj(), None]]
        sides: Any = scipy.sparse.block_array(blocks, format="coo")
        diagonal = np.tile(np.arange(rows + columns), (2, 1))
        indices = np.concatenate([diagonal, sides.coords], axis=1).T
        # Less than this may be the rounding of the entries, or of our factors.
        noise = max(4 * self._epsilon, (rows + 100) * np.finfo(float).eps)
        for weight in (1.0, 1e-3, 1e-6, 1e-9, 1e-12):
            values = np.concatenate(
                [np.full(rows, weight), np.zeros(columns), sides.data]
            )
            kind = "indefinite" if weight == 1 else "general"
            factors = Factors(values, indices, rows + columns, kind)
            x = np.random.default_rng(0).normal(size=columns)
            for _ in range(2):  # Power iteration, with the inverse of Aᴴ A.
                x = factors.solve(np.pad(x / np.linalg.norm(x), (rows, 0)))[rows:]
            least = np.linalg.norm(scaled @ x) / np.linalg.norm(x)
            if least > 1e-3 * weight:
                self._factors = factors if least > noise else None
                return

    def solve(self, b: np.ndarray) -> np.ndarray:
        return self._times(b, is_adjoint=self._is_wide)

    def solve_adjoint(self, b: np.ndarray) -> np.ndarray:
        return self._times(b, is_adjoint=not self._is_wide)

    def _times(self, padded: np.ndarray, is_adjoint: bool) -> np.ndarray:
        """The product with the tall matrix's pseudo-inverse, or with its adjoint."""
        rows, columns = self._tall.shape
        b = (padded[:columns] if is_adjoint else padded).astype(self._tall.dtype)
        if not self._is_finite:
            return unknown(padded)
        if not b.any():
            return np.zeros_like(padded)
        if self._factors is not None and is_adjoint:
            given = np.pad(b / self._lengths, ((rows, 0), (0, 0)))
            x = self._factors.solve(given)[:rows]
        elif self._factors is not None:
            given = np.pad(b, ((0, columns), (0, 0)))
            x = self._factors.solve(given)[rows:] / self._lengths
        elif self._dense is not None:
            x = (self._dense.T.conj() if is_adjoint else self._dense) @ b
        else:
            matrix = self._tall.T.conj() if is_adjoint else self._tall
            x = np.stack([self._iterated(matrix, column) for column in b.T], axis=1)
        return np.pad(x, ((0, rows - len(x)), (0, 0)))

    def _iterated(self, matrix: SciPyArray, b: np.ndarray) -> np.ndarray:
        """LSMR finds the shortest solution at any rank. If it gives up, this is NaN."""
        options: Any = {"atol": 0, "btol": 0, "conlim": 1 / (8 * self._epsilon)}
        x, reason, *_ = linalg.lsmr(matrix, b, maxiter=10_000, **options)
        return unknown(x) if reason in (3, 6, 7) else x
