"""What the sparse pages of the manual say in prose, where no other test shows it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import quax
import quax.numpy as qnp
from quax_sparse import BCOO, eye, spsolve

DENSE = np.float32([[2, 1, 0], [0, 3, 0], [-1, 0, 4]])
A, MATRIX = BCOO.from_dense(DENSE).plan(), scipy.sparse.csr_array(DENSE)


def test_names_from_scipy():
    zero, with_diagonal = BCOO.from_dense(np.zeros((3, 3))), MATRIX.copy()
    with_diagonal.setdiag([7, 8, 9])
    for got, want in [
        (qnp.block([[A, zero], [zero, A]]), scipy.sparse.block_diag([MATRIX] * 2)),
        (A.at[np.diag_indices(3)].set(np.float32([7, 8, 9])), with_diagonal),
        (qnp.triu(A), scipy.sparse.triu(MATRIX)),
    ]:
        assert got.nnz == want.nnz
        assert_array_equal(got.toarray(), want.toarray())


@pytest.mark.parametrize(
    "fn",
    [
        jnp.cumsum,
        jnp.prod,
        jnp.sort,
        jnp.linalg.cholesky,
        lambda a: a / a,
        lambda a: jax.scipy.special.owens_t(1.0, a),
        lambda a: jax.scipy.signal.convolve2d(DENSE, a),
        lambda a: jax.lax.scan(lambda total, row: (total + row.sum(), None), 0.0, a),
    ],
)
def test_what_is_made_dense(fn):
    assert quax.explain(fn)(A)


def test_where_sparse_and_dense_differ():
    twice = BCOO(([2.0, -1.0], [[0, 0], [0, 0]]), shape=(1, 2))
    infinite = jnp.full(2, np.inf)
    assert_array_equal(twice @ infinite, [np.nan])
    assert_array_equal(twice.sum_duplicates() @ infinite, [np.inf])
    assert_array_equal((twice.plan() / jnp.zeros(2)).toarray(), [[np.inf, 0]])
    assert not np.signbit((-twice).toarray()[0, 1])


def test_gradient_inside_quaxify():
    a, s = eye(40_000), jnp.ones(40_000)
    inside = lambda loss: quax.explain(jax.grad(loss))(s, a)
    assert inside(lambda s, a: ((a * s) @ s).sum())
    assert not inside(lambda s, a: (a @ s).sum())


def test_patterns_of_branches():
    choose = jax.jit(
        quax.quaxify(lambda c, a, b: jax.lax.cond(c, lambda: a, lambda: b))
    )
    assert choose(True, eye(3), A).nnz == MATRIX.nnz
    unplanned = BCOO.from_dense(np.eye(3)), BCOO.from_dense(DENSE)
    assert choose(True, *unplanned).nnz == 3


def test_dense_factors_and_inverses_past_the_limit():
    a = eye(40_000)
    with pytest.raises(ValueError, match="Refusing"):
        jax.eval_shape(quax.quaxify(jax.scipy.linalg.lu), a)
    with pytest.raises(ValueError, match="6,400,000,000 bytes"):
        jax.eval_shape(quax.quaxify(jnp.linalg.inv), a)


def test_a_solve_cannot_be_exported():
    with pytest.raises(NotImplementedError, match="host_callbacks"):
        jax.export.export(jax.jit(lambda b: spsolve(A, b)))(jnp.ones(3))
