"""`eye` and `diags`, against scipy and dense JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import quax
from quax_sparse import BCOO, diags, eye

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("args", [(3,), (3, 5), (4, 3, -2), (2, 2, 5), (0,)])
def test_eye(args):
    a = jax.jit(lambda: eye(*args))()
    assert (a.is_planned, a.dtype, a.nnz) == (True, np.float32, np.eye(*args).sum())
    assert_array_equal(a.toarray(), np.eye(*args))


@pytest.mark.parametrize(
    ("diagonals", "offsets", "shape"),
    [
        ([1.0, 2.0, 3.0], 0, None),
        (np.arange(3.0), -2, None),
        ([[1.0, 2.0]], [1], None),
        ([np.ones(3), np.arange(4.0), [7.0]], [-1, 0, 2], None),
        ([1.0, -2.0, 1.0], (-1, 0, 1), (4, 5)),
        (np.array([[1.0, 2.0], [3.0, 4.0]]), np.array([0, 1]), (2, 3)),
    ],
)
def test_diags(diagonals, offsets, shape):
    want = scipy.sparse.diags_array(diagonals, offsets=offsets, shape=shape).toarray()
    make = lambda diagonals: diags(diagonals, offsets, shape)
    for a in (make(diagonals), jax.jit(make)(diagonals)):
        assert a.is_planned
        assert_array_equal(a.toarray(), want)


def test_dtypes_and_sparse_diagonals():
    assert eye(2, dtype=None).dtype == jnp.eye(2, dtype=None).dtype
    assert_array_equal(eye(2, dtype=bool).toarray(), np.eye(2, dtype=bool), strict=True)
    assert_array_equal(diags(BCOO.from_dense([1, 0, 2])).toarray(), np.diag([1, 0, 2]))


def test_diags_under_transforms():
    def loss(d, diag):
        return (diag(d) @ (diag(d) + 2 * diag(jnp.ones(3))) @ jnp.arange(3.0)).sum()

    d = jnp.arange(6.0).reshape(2, 3)
    gradient = lambda diag: jax.vmap(jax.grad(lambda d: loss(d, diag)))
    for run in (jax.jit, lambda f: jax.jit(quax.quaxify(f))):
        assert_array_equal(run(gradient(diags))(d), gradient(jnp.diag)(d))
    assert diags([d[0].astype(jnp.bfloat16), 1.5], [0, 1]).dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (([[1, 2], [1, 2]], [0, 1]), "Diagonal 1 of a 2 by 2 matrix has 1 entries"),
        (([1, 2], [0, 1]), "give `diags` a `shape`"),
        (([[1], [2]], [0, 0]), "repeat"),
        (([[1], [2]], 0), "1 offsets and 2 diagonals"),
        (([np.uint8([1, 2]), -1], [0, 1]), "-1 does not fit in uint8"),
        (([np.float16([1, 2]), 1e6], [0, 1]), "does not fit in float16"),
    ],
)
def test_bad_diagonals(args, message):
    with pytest.raises(ValueError, match=message):
        diags(*args)
