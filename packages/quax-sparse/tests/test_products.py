"""Products of two sparse arrays, and with infinities. See also `test_kernels.py`."""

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


@pytest.mark.usefixtures("never_dense")
def test_planned_product_of_diagonals_has_three_entries():
    a = BCOO.from_dense(np.diag([1.0, 2, 3])).plan()
    product = jax.jit(quax.quaxify(jnp.matmul))(a, a)
    assert product.nse == 3
    assert_array_equal(product.data, [1, 4, 9])


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["eager", "jit"])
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


def test_where_sparse_and_dense_differ():
    twice = BCOO(([2.0, -1.0], [[0, 0], [0, 0]]), shape=(1, 2))
    infinite = jnp.full(2, np.inf)
    assert_array_equal(twice @ infinite, [np.nan])
    assert_array_equal(twice.sum_duplicates() @ infinite, [np.inf])
    assert_array_equal((twice.plan() / jnp.zeros(2)).toarray(), [[np.inf, 0]])
    assert not np.signbit((-twice).toarray()[0, 1])
