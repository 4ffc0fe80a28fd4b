"""Indexing and updates stay sparse at any size, and agree with scipy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import quax
from quax_sparse import BCOO, diags

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

N = 40_000
FIXED = np.array([0, 7, N - 1])
FREE = np.setdiff1d(np.arange(N), FIXED)
KEEP = scipy.sparse.diags_array(np.isin(np.arange(N), FREE).astype("f4"))
MATRIX = scipy.sparse.diags_array(
    [-1.0, 3.0, -2.0], offsets=[-1, 0, 1], shape=(N, N), dtype="f4", format="csr"
)
BLOCK = MATRIX[FREE][:, FREE]
JITS = pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["eager", "jit"])


@pytest.fixture(scope="module")
def a():
    return BCOO.from_scipy(MATRIX).plan()


PLANNED = {
    "rows, then columns": (lambda a: a[FREE][:, FREE], BLOCK),
    "ix_": (lambda a: a[np.ix_(FREE, FREE)], BLOCK),
    "ix_ by hand": (lambda a: a[FREE[:, None], FREE - N], BLOCK),
    "rows set": (lambda a: a.at[FIXED].set(0), KEEP @ MATRIX),
    "rows scaled": (lambda a: a.at[FIXED].multiply(0), KEEP @ MATRIX),
    "zeros set": (lambda a: jnp.zeros((3, N, N)).at[1].set(a).sum(0), MATRIX),
    "segment_sum": (
        lambda a: jax.ops.segment_sum(a, np.arange(N) // 2, N // 2),
        MATRIX[::2] + MATRIX[1::2],
    ),
}


@JITS
@pytest.mark.parametrize("name", PLANNED)
def test_constant_indices_keep_the_plan(a, name, jit):
    fn, want = PLANNED[name]
    with quax.strict():
        got = jit(quax.quaxify(fn))(a)
    assert got.is_planned
    assert abs(got.to_scipy() - want).max() == 0


def test_jax_arrays_that_jit_closes_over_are_constants(a):
    free, fixed = jnp.asarray(FREE), jnp.asarray(FIXED)
    fn = lambda a: (a[free][:, free], a.at[fixed].set(0))
    for run in (fn, quax.quaxify(fn)):
        for got, want in zip(jax.jit(run)(a), [BLOCK, KEEP @ MATRIX]):
            assert got.is_planned
            assert abs(got.to_scipy() - want).max() == 0
    block = jax.eval_shape(quax.quaxify(lambda a: a[jnp.ix_(free, free)]), a)
    assert (block.is_planned, block.nse) == (True, BLOCK.nnz)


@JITS
def test_indexing_needs_no_quaxify(a, jit):
    got = jit(lambda a: (a[np.ix_(FREE, FREE)], a[FREE][:, FREE]))(a)
    for block in got:
        assert block.is_planned
        assert abs(block.to_scipy() - BLOCK).max() == 0


@pytest.mark.parametrize("kind", ["planned", "known", "traced"])
@pytest.mark.parametrize(("n_batch", "n_dense"), [(0, 0), (1, 0), (0, 1)])
@pytest.mark.parametrize("rows", [[3, 0, 3, -1], [2], []], ids=str)
def test_small_block_is_sparse(kind, n_batch, n_dense, rows, tools, rng):
    a, dense = tools.pair(rng, (5, 6), n_batch=n_batch, n_dense=n_dense)
    block = np.ix_(np.array(rows, int), [4, 1, 1])
    got = tools.evaluate(lambda a: a[block], kind, a)
    if len(rows) > 1:
        assert isinstance(got, BCOO) and got.is_planned == (kind == "planned")
    else:  # The columns of a single row are elements, which are dense.
        assert isinstance(got, jax.Array)
    assert_array_equal(tools.densify(got), dense[block])


@pytest.mark.parametrize("layout", [{}, {"n_batch": 1}, {"n_dense": 1}])
def test_take_rows(tools, rng, prepare, layout):
    a, dense = tools.pair(rng, (6, 4), **layout)
    a, rows = prepare(a), np.array([5, 0, -1, 2, 2])
    traced = jax.jit(lambda a, rows: a.take_rows(rows, nse=40))
    results = [
        a.take_rows(rows),
        traced(a, rows),
        jax.jit(lambda r: a.take_rows(r))(rows),
    ]
    for got in results:
        assert_array_equal(tools.densify(got), dense[rows])
    assert results[1].nse == 40
    with pytest.raises(Exception, match="out of range for 6 rows"):
        jax.block_until_ready(traced(a, rows + 1))
    assert a.take_rows([]).shape == (0, 4)


def test_take_rows_gradient_and_errors():
    a, rows = diags([1.0, 2.0, 3.0]), jnp.array([2, 2, 0])
    loss = lambda a, rows: (a.take_rows(rows, nse=3) @ jnp.arange(1.0, 4)).sum()
    assert_array_equal(jax.jit(jax.grad(loss))(a, rows).data, [1, 0, 6])
    with pytest.raises(ValueError, match="these rows have 3 entries"):
        a.take_rows(rows, nse=2)
    with pytest.raises(Exception, match="nse=2 is too small"):
        jax.block_until_ready(jax.jit(lambda rows: a.take_rows(rows, nse=2))(rows))
    with pytest.raises(IndexError, match="Row 3 is out of range"):
        a.take_rows([3])
