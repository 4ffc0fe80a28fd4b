"""What a scipy user writes stays sparse at any size, and agrees with scipy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal
from tolerance import assert_near

import quax
import quax.numpy as qnp
from quax_sparse import BCOO, dense_limit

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


def test_questions_are_answered_from_the_entries(a):
    def ask(a):
        flags = jnp.allclose(a, a.T), jnp.allclose(a, a), jnp.isfinite(a).all()
        return flags, a.argmax(1), a.argmin(), a.var(1), a.std()

    with quax.strict():
        flags, places, place, variance, deviation = jax.jit(quax.quaxify(ask))(a)
    assert_array_equal(flags, [False, True, True])
    assert_array_equal(places, np.arange(N))
    assert place == 1
    squares = MATRIX.astype(float).power(2)
    assert_near(variance, squares.mean(1) - MATRIX.mean(1) ** 2, rtol=1e-5)
    assert_near(deviation, (squares.mean() - MATRIX.mean() ** 2) ** 0.5, rtol=1e-5)


def test_first_nan_is_the_extreme(prepare):
    dense = np.array([[0, np.nan, 5, np.nan], [-1, -1, 0, 0]], np.float32)
    assert_array_equal(prepare(BCOO.from_dense(dense)).argmax(1), [1, 2])


@JITS
@pytest.mark.parametrize("value", [1, np.inf])
def test_product_of_crowded_matrices(rng, prepare, jit, value):
    """It has too many terms to list, but is small as a dense matrix."""
    x, y = (
        scipy.sparse.random_array(shape, density=0.4, rng=rng, dtype="f4", format="lil")
        for shape in [(120, 110), (110, 130)]
    )
    x[3], x[0, 0] = 0, value
    operands = [prepare(BCOO.from_scipy(m)) for m in (x, y)]
    with dense_limit(2**18):
        got = jit(lambda a, b: a @ b)(*operands)
    want = x.tocsr() @ y.tocsr()
    assert (got.is_planned, got.to_scipy().nnz) == (operands[0].is_planned, want.nnz)
    assert_array_equal(np.isinf(got.todense()), np.isinf(want.toarray()))
    assert_near(got.todense()[1:], want[1:].toarray(), rtol=1e-5)


@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, scipy.sparse.coo_matrix])
def test_scipy_operands_are_refused(kind):
    a, matrix = BCOO.from_dense(np.eye(3)), kind(np.eye(3))
    for combine in [
        lambda: a @ matrix,
        lambda: matrix @ a,
        lambda: a * matrix,
        lambda: matrix * a,
        lambda: quax.quaxify(lambda a: a @ matrix)(a),
    ]:
        with pytest.raises(TypeError, match="BCOO.from_scipy"):
            combine()
    assert_array_equal(kind(np.asarray(a)).toarray(), np.eye(3))


def test_eager_kron(prepare, tools, rng):
    pairs = [tools.pair(rng, (2, 3), n_batch=1), tools.pair(rng, (3, 2), dtype="i1")]
    pairs.append(tools.pair(rng, (2, 2), dtype=np.complex64))
    factors = [prepare(a) for a, _ in pairs] + [np.float32([[1, 0, 2]])]
    got = functools.reduce(qnp.kron, factors)
    want = functools.reduce(np.kron, [x for _, x in pairs] + factors[-1:])
    assert got.is_planned == factors[0].is_planned
    assert_array_equal(tools.densify(got - got[::-1]), want - want[::-1])
    rows = quax.quaxify(jax.vmap(jnp.kron))(factors[0], factors[0])
    assert_array_equal(tools.densify(rows), [np.kron(x, x) for x in pairs[0][1]])
