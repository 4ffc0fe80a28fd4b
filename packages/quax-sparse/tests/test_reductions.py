"""Reductions count the implicit zeros, and make nothing dense to do so."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal
from tolerance import assert_near

import quax
from quax_sparse import BCOO


@pytest.mark.usefixtures("never_dense")
def test_row_maximum_counts_implicit_zeros(prepare):
    a = prepare(BCOO.from_dense(np.array([[-2.0, 0], [-3, -1]])))
    assert_array_equal(a.max(axis=1), [0, -1])


def test_first_nan_is_the_extreme(prepare):
    dense = np.array([[0, np.nan, 5, np.nan], [-1, -1, 0, 0]], np.float32)
    assert_array_equal(prepare(BCOO.from_dense(dense)).argmax(1), [1, 2])


def test_questions_are_answered_from_the_entries():
    n, diagonals = 40_000, np.float32([-1, 3, -2])
    matrix = scipy.sparse.diags_array(diagonals, offsets=[-1, 0, 1], shape=(n, n))
    a, matrix = BCOO.from_scipy(matrix).plan(), matrix.tocsr()

    def ask(a):
        flags = jnp.allclose(a, a.T), jnp.allclose(a, a), jnp.isfinite(a).all()
        return flags, a.argmax(1), a.argmin(), a.var(1), a.std()

    with quax.strict():
        flags, places, place, variance, deviation = jax.jit(quax.quaxify(ask))(a)
    assert_array_equal(flags, [False, True, True])
    assert_array_equal(places, np.arange(n))
    assert place == 1
    squares = matrix.astype(float).power(2)
    assert_near(variance, squares.mean(1) - matrix.mean(1) ** 2, rtol=1e-5)
    assert_near(deviation, (squares.mean() - matrix.mean() ** 2) ** 0.5, rtol=1e-5)
