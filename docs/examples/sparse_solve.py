"""Solve a sparse system with JAX's own conjugate gradients, and compare with scipy.

python docs/examples/sparse_solve.py              # Poisson, 250,000 unknowns
python docs/examples/sparse_solve.py --grid 100   # 10,000 unknowns
python docs/examples/sparse_solve.py 494_bus.mtx  # a positive definite matrix
"""

import argparse
import sys
import time

import jax
import numpy as np
import scipy.sparse
import scipy.sparse.linalg

import quax
from quax_sparse import BCOO, read_matrix_market

TOLERANCE = 1e-10


def solve(a, b):
    """Ordinary JAX, written for a dense `a`."""
    x, _ = jax.scipy.sparse.linalg.cg(a, b, tol=TOLERANCE)
    return x


def poisson(grid):
    """The five-point Laplacian on a square grid."""
    line = scipy.sparse.diags_array(
        [-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(grid, grid)
    )
    return BCOO.from_scipy(scipy.sparse.kronsum(line, line, format="csr"))


def load(path):
    """A matrix that conjugate gradients can solve, from a Matrix Market file."""
    a = read_matrix_market(path)
    if a.shape[0] != a.shape[1] or not a.nse:
        raise ValueError(f"{path} is {a.shape}; CG needs a square, non-zero matrix.")
    a = (a * 1.0).plan()
    if abs(a - a.T.conj()).max() > 1e-12 * abs(a).max():
        raise ValueError(f"{path} is not symmetric, which CG needs. Try gmres.")
    return a


def timed(fn):
    start = time.perf_counter()
    result = jax.block_until_ready(fn())
    return result, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", nargs="?", help="a Matrix Market file")
    parser.add_argument("--grid", type=int, default=500, help="points along each side")
    args = parser.parse_args()
    if args.grid < 2:
        parser.error("--grid must be at least 2")
    # Such systems are too ill-conditioned for float32.
    jax.config.update("jax_enable_x64", True)

    try:
        a = load(args.path) if args.path else poisson(args.grid).plan()
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    n = a.shape[0]
    b = np.ones(n, a.dtype)
    print(f"{args.path or 'Poisson problem'}: {n:,} unknowns, {a.nse:,} entries")
    print(f"  {a.data.nbytes / 1e6:.3g} MB of values; dense, {a.size * 8 / 1e9:.3g} GB")

    with quax.strict():  # Raises if anything would make the matrix dense.
        sparse_solve = jax.jit(quax.quaxify(solve)).lower(a, b).compile()
        x, seconds = timed(lambda: sparse_solve(a, b))

    matrix = a.to_scipy()
    (expected, _), elapsed = timed(
        lambda: scipy.sparse.linalg.cg(matrix, b, rtol=TOLERANCE)
    )
    residual = lambda x: np.linalg.norm(matrix @ np.asarray(x) - b) / np.linalg.norm(b)
    print(f"  JAX's cg:   {seconds:.3f} s, relative residual {residual(x):.1e}")
    print(f"  scipy's cg: {elapsed:.3f} s, relative residual {residual(expected):.1e}")
    difference = np.linalg.norm(x - expected) / np.linalg.norm(expected)
    print(f"  the solutions differ by {difference:.1e}, relatively")
    if not residual(x) < 1e-6:
        sys.exit("CG did not converge: the matrix may not be positive definite.")


if __name__ == "__main__":
    main()
