"""Long sums over entries, forwards and backwards, against NumPy in higher precision.

The terms are all alike, which is the worst case for adding one after another.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal
from tolerance import assert_near

import quax
from quax_sparse import BCOO

pytestmark = pytest.mark.usefixtures("optimised")

N = 20_000
DTYPES = ["bfloat16", "float16", "float32", "complex64", "float64"]


@pytest.fixture(params=DTYPES)
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield jnp.dtype(request.param)


def assert_sum(got, count, dtype):
    """`got` is `count` tenths, to within a few roundings."""
    assert got.dtype == dtype
    tenth = np.longdouble(np.asarray(0.1, dtype).real.item())
    want = (np.asarray(count) * tenth).astype(float)
    got = np.asarray(got).astype(complex)
    assert_near(got, want, rtol=4 * float(jnp.finfo(dtype).eps), of_largest=0)


def arrow(dtype):
    """A full first row and a full first column, and the length of each row."""
    steps, zeros = np.arange(1, N), np.zeros(N - 1, int)
    indices = np.c_[np.r_[0, zeros, steps], np.r_[0, steps, zeros]]
    lengths = np.r_[N, np.ones(N - 1)]
    return BCOO((np.full(2 * N - 1, 0.1, dtype), indices), shape=(N, N)), lengths


@pytest.mark.sweep
def test_long_rows_and_columns(prepare, dtype):
    a, lengths = arrow(dtype)

    def sums(a, x):
        def backward(fn, x):
            out, pullback = jax.vjp(lambda x: quax.quaxify(fn)(a, x), x)
            return pullback(jnp.ones_like(out))[0]

        columns = jnp.stack([x, x], axis=1)
        by_row = lambda a, x: (a * x[:, None]).sum()
        return [
            a.sum(0),
            quax.quaxify(lambda a: jax.lax.reduce_sum(a, (1,)))(a),
            a @ x,
            x @ a,
            (a @ columns)[:, 1],
            backward(jnp.matmul, x),
            backward(jnp.matmul, columns)[:, 1],
            backward(by_row, x),
            jax.vmap(lambda x: backward(by_row, x))(columns.T)[1],
        ]

    for got in jax.jit(sums)(prepare(a), jnp.ones(N, dtype)):
        assert_sum(got, lengths, dtype)


def test_many_columns_of_a_long_row():
    a, lengths = arrow(np.float32)
    got = a.plan() @ jnp.ones((N, 128))
    assert_near(got[:, 5], lengths * np.float32(0.1), rtol=1e-6, of_largest=0)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["float32", "complex64", "float64"])
def test_many_columns_of_rows_of_every_length(prepare, rng, name):
    lengths = np.r_[rng.integers(0, 12, 3000), 128, 129, 1031, 1500, 9001, N, N - 3]
    lengths = rng.permutation(lengths)
    rows = np.repeat(np.arange(len(lengths)), lengths)
    cols = np.concatenate([rng.choice(N, n, replace=False) for n in lengths])
    data = (0.1 + rows / 1000).astype(name)
    data[rows == np.argmax(lengths == 1500)] = np.nan
    x = np.broadcast_to(np.arange(1.0, 65), (N, 64))
    want = scipy.sparse.csr_array((data, (rows, cols))).astype(complex) @ x
    order = rng.permutation(len(data))
    entries = data[order], np.c_[rows, cols][order]
    with jax.enable_x64(name == "float64"):
        a = prepare(BCOO(entries, shape=(len(lengths), N)))
        got = a @ jnp.asarray(x, name)
    assert got.dtype == name
    np.testing.assert_allclose(got, want, rtol=1e-11 if name == "float64" else 4e-6)


@pytest.mark.sweep
def test_many_duplicates(dtype):
    a = BCOO((np.full(N, 0.1, dtype), np.zeros((N, 2), int)), shape=(2, 2))
    traced = lambda a: [a.todense(), a.sum_duplicates().todense(), abs(a).todense()]
    planned = jax.jit(lambda data: a.with_data(data).plan().data)(a.data)
    results = [a.todense(), *jax.jit(traced)(a), a.plan().data, planned]
    for got in [*results, a.to_scipy().data]:
        assert_sum(got.ravel()[0].astype(dtype), N, dtype)


def test_sparse_products_and_broadcasts(prepare):
    indices = np.c_[np.zeros(N, int), np.arange(N)]
    row = prepare(BCOO((np.full(N, 0.1, np.float32), indices), shape=(1, N)))
    assert_sum((row @ (row != 0).T.astype(np.float32)).todense(), N, np.float32)
    one = prepare(BCOO(([1.0], [[0, 0]]), shape=(1, 1)))
    gradient = jax.grad(lambda v: (one.with_data(v) * row).sum())(one.data)
    assert_sum(gradient, N, np.float32)


def test_batches_of_traced_indices():
    rows = np.stack([np.zeros(N, int), np.arange(N) % 2])
    indices = np.stack([rows, np.broadcast_to(np.arange(N), (2, N))], axis=-1)
    a = BCOO((np.full((2, N), 0.1, np.float32), indices), shape=(2, 2, N))
    scaled = jax.grad(lambda s, a: (a * s[:, None]).sum())
    fn = jax.vmap(lambda a: [a.sum(1), scaled(jnp.ones(2), a)])
    for got in jax.jit(fn)(a):
        assert_sum(got, [[N, 0], [N / 2, N / 2]], np.float32)


def test_infinities_in_a_long_sum(dtype):
    data = np.r_[np.ones(300), np.inf, 1].astype(dtype)
    a = BCOO((data, np.c_[[0] * 301 + [1], np.arange(302)]), shape=(2, 302))
    assert_array_equal(jax.jit(lambda a: a.sum(1))(a).astype(complex), [np.inf, 1])


def test_scipy_duplicates_do_not_wrap():
    matrix = scipy.sparse.coo_array((np.int8([100, 100]), ([0, 0], [0, 0])))
    assert_array_equal(BCOO.from_scipy(matrix, dtype=float).data, [200])
    with pytest.raises(ValueError, match="200 does not fit in int8"):
        BCOO.from_scipy(matrix)
    matrix.data = np.full(2, 2**63 - 1)
    with pytest.raises(ValueError, match="does not fit in int64"):
        BCOO.from_scipy(matrix)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex64"])
def test_a_program_for_a_tpu_has_no_64_bit_floats(prepare, dtype):
    a = prepare(BCOO.from_dense(np.ones((2, 300)))).astype(dtype)
    sums = jax.jit(lambda a, x: (a @ x, a.sum(1))).trace(a, jnp.ones(300, dtype))
    assert "f64" not in sums.lower(lowering_platforms=("tpu",)).as_text()
