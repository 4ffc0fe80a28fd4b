"""Each layout's kernels against scipy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal
from tolerance import assert_near

import quax
from quax_sparse import BCOO, _kernels

pytestmark = [pytest.mark.sweep, pytest.mark.usefixtures("optimised")]


def banded(rng, shape=(40, 40), offsets=(-7, -1, 0, 2)):
    full = scipy.sparse.diags_array(
        [1.0] * len(offsets), offsets=offsets, shape=shape
    ).toarray()
    return full * (rng.random(shape) < 0.9)


def skewed(rng):
    """Empty rows, short rows, and rows of several chunks."""
    return rng.random((40, 30)) < rng.choice([0, 0.05, 0.2, 1], (40, 1))


PATTERNS = {
    "banded": banded,
    "banded, wide": lambda rng: banded(rng, (30, 50), (3, 4, 9)),
    "banded, tall": lambda rng: banded(rng, (45, 40), (-5, -2)),
    "even rows": lambda rng: rng.random((40, 50)).argsort(axis=1) < 3,
    "nearly even rows": lambda rng: (
        rng.random((40, 50)).argsort(axis=1) < np.c_[[3, 2, 0, 3, 1] + [3] * 35]
    ),
    "skewed": skewed,
}


@pytest.fixture(params=PATTERNS)
def dense(request, rng, large_kernels):
    pattern = PATTERNS[request.param](rng)
    return (pattern * rng.integers(1, 9, pattern.shape)).astype(np.float32)


def test_products_and_gradients(dense, rng, tools):
    a = BCOO.from_dense(dense).plan()
    x, y = (rng.integers(-3, 4, (n, 3)).astype(np.float32) for n in dense.shape[::-1])

    def products(a):
        gradient = jax.grad(lambda a: y[:, 0] @ (a @ x[:, 0]) + (y * (a @ x)).sum())(a)
        return a @ x[:, 0], a.T @ y[:, 0], a @ x, y.T @ a, gradient

    *got, gradient = jax.jit(products)(a)
    for result, want in zip(
        got, [dense @ x[:, 0], y[:, 0] @ dense, dense @ x, y.T @ dense]
    ):
        assert_array_equal(result, want)
    want = (np.outer(y[:, 0], x[:, 0]) + y @ x.T) * (dense != 0)
    assert_array_equal(tools.densify(gradient), want)
    (leaf,) = jax.tree.leaves(gradient)
    assert abs(leaf).sum() == abs(want).sum()
    assert a.nse == len(a.data) == np.count_nonzero(dense)


def test_transpose_with_totals_too_large_for_the_cache(rng, large_kernels, monkeypatch):
    monkeypatch.setattr(_kernels.rows, "_CACHE", 0)
    monkeypatch.setattr(_kernels.rows, "_PIECE", 256)
    dense, y = np.float32(skewed(rng)), np.arange(40, dtype=np.float32)
    assert_array_equal(y @ BCOO.from_dense(dense).plan(), y @ dense)


def test_infinity_stays_in_its_rows(dense, tools):
    x, y = (
        np.where(np.arange(n) % 9, 1, np.inf).astype("f4") for n in dense.shape[::-1]
    )
    matrix, a = scipy.sparse.csr_array(dense), BCOO.from_dense(dense, nse=dense.size)
    for a in (a, a.plan()):  # noqa: B020
        got = jax.jit(lambda a: (a @ x, y @ a, (a * x).sum(1)))(a)
        for result, want in zip(got, [matrix @ x, y @ matrix, matrix @ x]):
            assert_array_equal(result, want)


def test_many_tiles_and_a_remainder(rng, prepare):
    matrix = scipy.sparse.random_array(
        (300, 200), density=0.3, rng=rng, dtype=np.float32
    )
    a = prepare(BCOO.from_scipy(matrix))
    x, y = rng.random((200, 40), np.float32), rng.random((300, 40), np.float32)
    assert_near(a @ x, matrix @ x, rtol=1e-5)
    assert_near(a @ x[:, 0], matrix @ x[:, 0], rtol=1e-5)
    gradient = jax.jit(jax.grad(lambda d: (y * (a.with_data(d) @ x)).sum()))(a.data)
    assert_near(gradient, (y @ x.T)[tuple(np.asarray(a.indices).T)], rtol=1e-5)


@pytest.mark.parametrize("order", ["even", "one long row", "unsorted"])
def test_many_columns(rng, prepare, large_kernels, order):
    """Enough columns for several tiles, with empty rows, padding and an infinity."""
    rows = np.repeat(np.arange(1, 139), rng.integers(2, 4, 138))
    rows = np.r_[rows, [139] * 40] if order == "one long row" else rows
    rows = rng.permutation(rows) if order == "unsorted" else rows
    entries = (
        rng.integers(1, 5, len(rows)).astype("f4"),
        rng.integers(49, size=len(rows)),
    )
    matrix = scipy.sparse.coo_array((entries[0], (rows, entries[1])), shape=(140, 50))
    indices = np.r_[np.stack(matrix.coords, axis=1), [[140, 50]] * 5]
    a = prepare(BCOO((np.r_[matrix.data, [0] * 5], indices), shape=(140, 50)))
    x, y = (rng.integers(-3, 4, (n, 2**15)).astype("f4") for n in (50, 140))
    x[[0, 49], 0] = np.inf

    def products(a, x, y):
        product, pullback = jax.vjp(lambda d, x: a.with_data(d) @ x, a.data, x)
        return product, *pullback(y.at[:, 0].set(1))

    product, to_values, to_x = jax.jit(products)(a, x, y)
    y[:, 0] = 1
    assert_array_equal(product, matrix @ x)
    assert_array_equal(to_x, matrix.T @ y)
    assert_array_equal(
        to_values, np.pad(y @ x.T, (0, 1))[tuple(np.asarray(a.indices).T)]
    )


def test_half_precision_accumulates_in_single(prepare):
    a = prepare(BCOO.from_dense(jnp.ones((2, 1024), jnp.bfloat16)))
    out = a @ jnp.ones(1024, jnp.bfloat16)
    assert out.dtype == jnp.bfloat16
    assert_array_equal(out.astype(np.float32), [1024, 1024])


def test_planned_sums_and_products_have_exactly_the_needed_entries(dense, tools):
    other = np.roll(dense, 1, axis=1)
    a, b = (BCOO.from_dense(x).plan() for x in (dense, other))
    fn = lambda a, b: (a + b, a * b, a @ b.T)
    for got, want in zip(jax.jit(quax.quaxify(fn))(a, b), fn(dense, other)):
        assert got.is_planned
        assert got.nse == np.count_nonzero(want)
        assert_array_equal(tools.densify(got), want)


def test_order_of_a_planned_leaf_never_changes(rng):
    """Checkpoints that store leaves alone depend on it."""
    for n, width in [(12_000, 8), (60_000, 16)]:
        rows = np.repeat(np.arange(n), lengths := rng.integers(20, size=n))
        within = np.arange(len(rows)) - (np.cumsum(lengths) - lengths)[rows]
        values = np.arange(len(rows), dtype=np.float32)
        indices = np.stack([rows, 3 * within], axis=1)
        (leaf,) = jax.tree.leaves(BCOO((values, indices), shape=(n, 60)).plan())
        chunk_widths = np.minimum(width, lengths[rows] - within // width * width)
        assert_array_equal(leaf, values[np.argsort(chunk_widths, kind="stable")])

    diagonals = rng.random((2, 10_000), np.float32)
    band = scipy.sparse.diags_array([diagonals[0, 1:], diagonals[1]], offsets=[-1, 0])
    (leaf,) = jax.tree.leaves(BCOO.from_scipy(band).plan())
    assert_array_equal(leaf, diagonals.ravel()[1:])
    (leaf,) = jax.tree.leaves(BCOO.from_scipy(band.tocsr()[:3]).plan())
    assert_array_equal(leaf, band.tocsr()[:3].data)
