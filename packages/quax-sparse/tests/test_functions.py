"""The functions that have no dense counterpart, against scipy and dense JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal
from tolerance import assert_near

import quax
from quax_sparse import BCOO, diags, eye, sampled_matmul, softmax

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def stored(a):
    """A dense mask of the stored entries."""
    coo = a.to_scipy().tocoo()
    mask = np.zeros(a.shape, bool)
    mask[coo.coords] = True
    return mask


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


@pytest.mark.parametrize("shape", [(4, 5), (2, 4, 5)])
def test_sampled_matmul(tools, rng, prepare, shape):
    a = prepare(tools.pair(rng, shape, n_batch=len(shape) - 2)[0])
    x, y = rng.normal(size=(*shape[:-1], 3)), rng.normal(size=(3, 5))
    for got in (sampled_matmul(a, x, y), jax.jit(sampled_matmul)(a, x, y)):
        assert got.is_planned == a.is_planned
        assert_near(tools.densify(got), x @ y * stored(a), of_largest=1e-6)


@pytest.mark.parametrize("axis", [0, -1, (0, 2), None])
def test_softmax(tools, rng, prepare, axis):
    a, dense = tools.pair(rng, (3, 4, 2), nse=9)
    a = prepare(a)
    want = jax.nn.softmax(400 * dense, axis, where=stored(a))
    got = jax.jit(lambda a: softmax(400 * a, axis))(a)
    assert_near(tools.densify(got), np.where(stored(a), want, 0), of_largest=1e-6)


def test_dense_arrays_have_no_pattern():
    with pytest.raises(TypeError, match="needs a BCOO"):
        softmax(jnp.eye(2))
    with pytest.raises(TypeError, match="no pattern"):
        jax.jit(softmax)(jnp.eye(2))
    with pytest.raises(ValueError, match="pass `y.T`"):
        sampled_matmul(eye(3), jnp.ones((3, 2)), jnp.ones((3, 2)))


def attention(w, a, h):
    """Two heads, each with a projection in `w`."""

    def head(w):
        z = h @ w
        return softmax(jax.nn.leaky_relu(sampled_matmul(a, z, z.T)), 1) @ z

    return jnp.sin(jax.vmap(head)(w)).sum()


GRADIENTS = {
    "no quaxify": jax.grad(
        lambda w, a, h: sum(
            jnp.sin(
                softmax(quax.quaxify(jax.nn.leaky_relu)(sampled_matmul(a, z, z.T))) @ z
            ).sum()
            for z in h @ w
        )
    ),
    "grad outside": jax.grad(quax.quaxify(attention)),
    "grad inside": quax.quaxify(jax.grad(attention)),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_attention_gradient(tools, rng, prepare, name):
    a = prepare(tools.pair(rng, (6, 6), nse=8)[0])
    w, h, mask = rng.normal(size=(2, 3, 2)), rng.normal(size=(6, 3)), stored(a)

    def dense(w):
        z = h @ w
        weights = jax.nn.softmax(jax.nn.leaky_relu(z @ z.mT), where=mask[None])
        return jnp.sin(jnp.where(mask, weights, 0) @ z).sum()

    want = jax.jit(jax.grad(dense))(w)
    assert_near(jax.jit(GRADIENTS[name])(w, a, h), want, of_largest=1e-4)


@pytest.mark.parametrize("name", ["no quaxify", "grad outside"])
def test_attention_builds_nothing_dense(name):
    n = 40_000
    a = diags([1.0, 1.0], [-1, 1], (n, n))
    with quax.strict():
        program = jax.jit(GRADIENTS[name]).lower(
            jnp.ones((2, 3, 2)), a, jnp.ones((n, 3))
        )
    assert f"{n}x{n}" not in program.as_text()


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


@pytest.mark.parametrize("n_batch", [0, 1])
def test_eliminate_zeros(tools, rng, prepare, n_batch):
    a, dense = tools.pair(rng, (4, 5), n_batch=n_batch, nse=30 - 24 * n_batch)
    a = prepare(a)
    assert a.nnz == a.to_scipy().nnz > np.count_nonzero(dense)
    for got in (a.eliminate_zeros(), jax.jit(lambda a: a.eliminate_zeros())(a)):
        assert got.nnz == np.count_nonzero(dense)
        assert_array_equal(tools.densify(got), dense)
    assert a.eliminate_zeros().is_planned == a.is_planned
    assert (a - a).eliminate_zeros().nse == 0


def test_eliminate_zeros_under_eager_grad(prepare):
    a = prepare(BCOO(([2.0, 0.0, 3.0], [[0, 0], [0, 1], [1, 1]]), shape=(2, 2)))
    loss = lambda data: (a.with_data(data).eliminate_zeros() @ jnp.ones(2)).sum()
    assert_array_equal(jax.grad(loss)(a.data), [1, 0, 1])


def test_checkpoint_of_a_transpose():
    """Its leaf is in its parent's order, so only `data` and `indices` describe it."""
    dense = np.float32([[1, 2, 0], [3, 0, 4], [5, 6, 7]])
    a = BCOO.from_dense(dense).plan().T
    assert_array_equal(
        BCOO((a.data, a.indices), shape=a.shape).plan().toarray(), dense.T
    )
    assert_array_equal(jax.tree.leaves(a)[0], np.arange(1, 8))
