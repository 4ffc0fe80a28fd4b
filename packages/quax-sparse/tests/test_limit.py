"""What would be dense and huge is refused; what is sparse and huge just works."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tolerance import assert_near

import quax
from quax_sparse import BCOO, dense_limit, eye, get_dense_limit, set_dense_limit

N = 1_000_000


@pytest.fixture
def huge(prepare):
    """4 TB if it were dense."""
    indices = [[N - 1, 0], [5, 5], [0, N - 1], [5, 5]]
    return prepare(BCOO(([1.0, 2.0, -3.0, 2.0], indices), shape=(N, N)))


def entries(a):
    matrix = a.to_scipy().todok()
    return {key: float(value) for key, value in matrix.items() if value}


@pytest.mark.parametrize(
    ("fn", "terabytes", "name"),
    [
        (jnp.exp, 4, "exp"),
        (lambda a: 2 * (a + 1), 4, "add"),
        (lambda a: a >= 0, 1, "ge"),
        (lambda a: jnp.cumsum(a, 0), 4, "cumsum"),
        (lambda a: a / a, 4, "div"),
    ],
)
def test_dense_results_are_refused(huge, fn, terabytes, name):
    message = f"(?s){terabytes},000,000,000,000 bytes.*applying `{name}`"
    with pytest.raises(ValueError, match=message):
        quax.quaxify(fn)(huge)


def test_todense_is_refused(huge):
    with pytest.raises(ValueError, match="`todense`.*set_dense_limit"):
        huge.todense()


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_huge_arrays_stay_sparse(huge, jit):
    def fn(a):
        sparse = jnp.triu(a), jnp.tril(a, -1), jax.nn.relu(a) + jnp.zeros_like(a), a @ a
        return *sparse, jnp.trace(a), jnp.linalg.norm(a), a.mean(), jnp.diag(a)[5]

    with quax.strict():
        upper, lower, relu, square, *scalars = jit(quax.quaxify(fn))(huge)
    assert entries(upper) == {(5, 5): 4, (0, N - 1): -3}
    assert entries(lower) == {(N - 1, 0): 1}
    assert entries(relu) == {(N - 1, 0): 1, (5, 5): 4}
    assert entries(square) == {(0, 0): -3, (5, 5): 16, (N - 1, N - 1): -3}
    assert_near(scalars, [4, 26**0.5, 2e-12, 4], rtol=1e-6, of_largest=0)


def test_more_elements_than_int64_can_count():
    n = 2**31 - 1
    a = BCOO(([1.0, 2.0, 3.0], [[n - 1] * 3, [0, 1, 2], [n - 1] * 3]), shape=(n, n, n))
    assert_array_equal((a.plan() ** 2).data, [4, 16])
    assert jax.jit(lambda a: (a**2).sum())(a) == 20


def test_small_arrays_materialise(prepare):
    dense = np.array([[0, 1.0], [2, 0]], np.float32)
    a = prepare(BCOO.from_dense(dense))
    assert_near(quax.quaxify(jnp.exp)(a), np.exp(dense), rtol=1e-6)
    assert_array_equal(a + dense, 2 * dense)
    assert_array_equal(a ** jnp.zeros(2), np.ones((2, 2)))
    assert_array_equal(quax.numpy.maximum(a, 0.5), np.maximum(dense, 0.5))
    assert_array_equal(
        quax.numpy.pad(a, 1, constant_values=3), np.pad(dense, 1, constant_values=3)
    )
    assert [entry.primitive for entry in quax.explain(jnp.cos)(a)] == ["cos"]


def test_function_batched_along_another_axis():
    dense = np.array([[0, 1.0], [-2, 0]], np.float32)
    fn = jax.vmap(lambda row: jax.nn.leaky_relu(row) + row.clip(-0.5, 2), in_axes=1)
    assert_near(quax.materialise(quax.quaxify(fn)(BCOO.from_dense(dense))), fn(dense))


def test_limit_is_adjustable_and_sees_through_caches():
    a, fn = BCOO.from_dense(np.eye(4)), jax.jit(quax.quaxify(jnp.exp))
    assert get_dense_limit() == 2**30
    with dense_limit(64):
        assert fn(a).shape == (4, 4)
    assert fn(a).shape == (4, 4)
    set_dense_limit(63)
    try:
        with pytest.raises(ValueError, match="64 bytes"):
            fn(a)
    finally:
        set_dense_limit(2**30)
    with pytest.raises(ValueError, match="whole number of bytes"):
        set_dense_limit("1GB")


def test_swelling_sparse_results_are_refused(rng):
    a = BCOO((np.ones(20_000), rng.integers(N, size=(20_000, 2))), shape=(N, N))
    with pytest.raises(ValueError, match=r"400,000,000 pairs.*Call `.plan\(\)`"):
        jax.jit(lambda a: a @ a)(a)
    with pytest.raises(ValueError, match="Refusing to broadcast"):
        quax.numpy.broadcast_to(a, (N, N, N))


def test_traced_take_out_of_range_is_an_error():
    take = jax.jit(quax.quaxify(lambda a, i: jnp.take(a, i, axis=0)))
    with pytest.raises(Exception, match="out of range"):
        jax.block_until_ready(take(BCOO.from_dense(np.eye(3)), np.array([0, 3])))


@pytest.mark.usefixtures("never_dense")
def test_narrow_indices_do_not_wrap(prepare):
    a = prepare(BCOO(([7.0], np.array([[200]], np.uint8)), shape=(250,)))
    out = jax.jit(quax.quaxify(lambda a: jnp.concatenate([a, a])))(a)
    assert_array_equal(np.flatnonzero(out.todense()), [200, 450])


@pytest.mark.usefixtures("never_dense")
def test_reshape_past_int32(prepare):
    a = prepare(BCOO(([7.0], [[99_999, 99_998]]), shape=(100_000, 100_000)))
    assert_array_equal(a.reshape(50_000, 200_000).indices, [[49_999, 199_998]])
    split = jax.jit(lambda a: a.reshape(100, 1_000, 100_000))(a)
    assert_array_equal(split.indices, [[99, 999, 99_998]])
    with pytest.raises(ValueError, match="no axis may be longer than 2,147,483,647"):
        a.ravel()


@pytest.mark.usefixtures("never_dense")
def test_traced_reshape_past_int32_is_refused():
    a = BCOO(([7.0], [[99_999, 99_998]]), shape=(100_000, 100_000))
    with pytest.raises(ValueError, match=r"would overflow them. Call `.plan\(\)`"):
        jax.jit(lambda a: a.reshape(50_000, 200_000))(a)


@pytest.mark.parametrize(
    "fn",
    [
        jnp.cumsum,
        jnp.prod,
        jnp.sort,
        jnp.linalg.cholesky,
        lambda a: a / a,
        lambda a: jax.scipy.special.owens_t(1.0, a),
        lambda a: jax.scipy.signal.convolve2d(jnp.ones((3, 3)), a),
        lambda a: jax.lax.scan(lambda total, row: (total + row.sum(), None), 0.0, a),
    ],
)
def test_what_is_made_dense(fn):
    assert quax.explain(fn)(BCOO.from_dense(np.tri(3)).plan())


def test_dense_factors_and_inverses_past_the_limit():
    a = eye(40_000)
    with pytest.raises(ValueError, match="Refusing"):
        jax.eval_shape(quax.quaxify(jax.scipy.linalg.lu), a)
    with pytest.raises(ValueError, match="6,400,000,000 bytes"):
        jax.eval_shape(quax.quaxify(jnp.linalg.inv), a)


def test_gradient_inside_quaxify():
    a, s = eye(40_000), jnp.ones(40_000)
    inside = lambda loss: quax.explain(jax.grad(loss))(s, a)
    assert inside(lambda s, a: ((a * s) @ s).sum())
    assert not inside(lambda s, a: (a @ s).sum())
