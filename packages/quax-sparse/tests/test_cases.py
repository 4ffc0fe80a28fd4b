"""Small inputs on which sparse libraries have been known to fail."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal
from tolerance import assert_near

import quax
from quax_sparse import BCOO


@pytest.fixture(autouse=True)
def never_dense():
    with quax.strict():
        yield


def test_duplicates_are_summed_before_squaring(prepare):
    a = prepare(BCOO(([1.0, 2.0, 5.0], [[0], [1], [1]]), shape=(2,)))
    assert_array_equal((a**2).todense(), [1, 49])
    assert_array_equal(jax.jit(lambda a: a * a)(a).todense(), [1, 49])


def test_row_maximum_counts_implicit_zeros(prepare):
    a = prepare(BCOO.from_dense(np.array([[-2.0, 0], [-3, -1]])))
    assert_array_equal(a.max(axis=1), [0, -1])


def test_planned_product_of_diagonals_has_three_entries():
    a = BCOO.from_dense(np.diag([1.0, 2, 3])).plan()
    product = jax.jit(quax.quaxify(jnp.matmul))(a, a)
    assert product.nse == 3
    assert_array_equal(product.data, [1, 4, 9])


@pytest.mark.parametrize("loop", ["fori", "while"])
def test_carry_added_to_itself(prepare, loop):
    def run(v):
        if loop == "fori":
            return lax.fori_loop(0, 3, lambda _, c: c + c, v)
        return lax.while_loop(lambda c: c.sum() < 8, lambda c: c + c, v)

    out = quax.quaxify(run)(prepare(BCOO.from_dense(np.array([1.0, 0]))))
    assert out.nse == 1
    assert_array_equal(out.todense(), [8, 0])


def test_jacfwd_through_the_constructor(prepare):
    f = lambda t: (prepare(BCOO((t[None], np.array([[1]])), shape=(2,))) ** 2).todense()
    assert_array_equal(jax.jacfwd(f)(2.0), [0, 4])


def test_gradient_of_a_diagonal_product(prepare):
    m = np.array([[1.0, 5], [0, 8]], np.float32)
    diagonal = lambda d: prepare(BCOO((d, [[0, 0], [1, 1]]), shape=(2, 2)))
    for right in (m, prepare(BCOO.from_dense(m))):
        gradient = jax.grad(lambda d, m=right: (diagonal(d) @ m).sum())(jnp.ones(2))
        assert_array_equal(gradient, [6, 8])


@pytest.mark.parametrize("order", ["reverse", "forward over reverse"])
def test_gradient_with_a_three_dimensional_operand_is_small(prepare, rng, order):
    n, nse = 4_000, 200_000
    a = prepare(BCOO((np.ones(nse), rng.integers(n, size=(nse, 2))), shape=(n, n)))
    x = jax.ShapeDtypeStruct((4, 16, n), np.float32)
    loss = lambda data, a, x: quax.quaxify(lambda a: ((x @ a.T) ** 2).sum())(
        a.with_data(data)
    )
    fn = grad = jax.grad(loss, (0, 2))
    if order != "reverse":
        fn = lambda data, a, x: jax.jvp(lambda d: grad(d, a, x), (data,), (data,))
    memory = jax.jit(fn).lower(a.data, a, x).compile().memory_analysis()
    # The dense matrix takes 64 MB, and a term for each entry and column 51 MB.
    assert memory.temp_size_in_bytes < 10 * (4 * nse + 4 * x.size) < 20e6


def test_cg(prepare):
    a = prepare(BCOO.from_dense(np.diag([2.0, 4.0])))
    x, _ = quax.quaxify(jax.scipy.sparse.linalg.cg)(a, jnp.array([2.0, 8.0]))
    assert_near(x, [1, 2], rtol=1e-5)


def test_nse_too_small():
    with pytest.raises(ValueError, match="nse=2 is too small: 3 entries"):
        BCOO.from_dense(np.eye(3), nse=2)
    convert = jax.jit(lambda x: BCOO.from_dense(x, nse=2).todense())
    assert_array_equal(convert(np.diag([1.0, 0, 2])), np.diag([1, 0, 2]))
    with pytest.raises(Exception, match="nse=2 is too small"):
        convert(np.eye(3)).block_until_ready()


@pytest.mark.parametrize("index", [[0, 3], [-1, 0], [3, 3], [2**32, 0]])
def test_index_out_of_range(index):
    with pytest.raises(ValueError, match=r"Entry 1 has the index .* out of range"):
        BCOO(([1.0, 2.0], [[0, 0], index]), shape=(3, 3))


def test_narrow_indices_do_not_wrap(prepare):
    a = prepare(BCOO(([7.0], np.array([[200]], np.uint8)), shape=(250,)))
    out = jax.jit(quax.quaxify(lambda a: jnp.concatenate([a, a])))(a)
    assert_array_equal(np.flatnonzero(out.todense()), [200, 450])


def test_reshape_past_int32(prepare):
    a = prepare(BCOO(([7.0], [[99_999, 99_998]]), shape=(100_000, 100_000)))
    assert_array_equal(a.reshape(50_000, 200_000).indices, [[49_999, 199_998]])
    split = jax.jit(lambda a: a.reshape(100, 1_000, 100_000))(a)
    assert_array_equal(split.indices, [[99, 999, 99_998]])
    with pytest.raises(ValueError, match="no axis may be longer than 2,147,483,647"):
        a.ravel()


def test_traced_reshape_past_int32_is_refused():
    a = BCOO(([7.0], [[99_999, 99_998]]), shape=(100_000, 100_000))
    with pytest.raises(ValueError, match=r"would overflow them. Call `.plan\(\)`"):
        jax.jit(lambda a: a.reshape(50_000, 200_000))(a)
