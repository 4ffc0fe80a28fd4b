"""Sparse Jacobians and Hessians, and the solvers' matrices, against dense JAX."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from tolerance import assert_near

import quax
from quax_sparse import BCOO, dense_limit, hessian, jacobian, spsolve
from quax_sparse._jacobians.linear import LinearMap
from quax_sparse._solve.operators import from_steps

N = 12
EDGES = np.random.default_rng(0).integers(N, size=(2, 20))
BAND = np.diag(np.arange(1.0, N + 1)) + np.diag(np.full(N - 1, 0.5), 1)
BAND = BAND.astype(np.float32)
LISTED = BCOO.from_dense(BAND)
PLANNED = LISTED.plan()
KERNEL = np.array([[0, 1, 0], [1, -4, 1], [0, 2, 0]], np.float32)


@jax.custom_jvp
def misleading(x):
    return x


misleading.defjvp(lambda x, dx: (x[0], jnp.roll(dx[0], 1) * x[0]))


@jax.custom_vjp
def reverse_only(x):
    return x * jnp.roll(x, 1)


reverse_only.defvjp(
    lambda x: (reverse_only(x), x),
    lambda x, ct: (ct * jnp.roll(x, 1) + jnp.roll(ct * x, -1),),
)


def grid(f):
    return lambda x: f(x.reshape(3, 4)).ravel()


def grouped_convolution(x):
    kernel = jnp.arange(1.0, 9.0).reshape(4, 1, 2)
    return lax.conv_general_dilated(
        x.reshape(1, 2, 6), kernel, (2,), [(2, 1)], (2,), (2,), feature_group_count=2
    )


def pooled(x, start, combine):
    return lax.reduce_window(x, start, combine, (3,), (2,), "SAME")


def one_by_one(x):
    return lax.fori_loop(0, N - 1, lambda i, y: y.at[i].set(x[i] * x[i + 1]), 0 * x)


def spreading_loop(x):
    step = lambda c: (c[0] + 1, c[2], jnp.sin(c[1].reshape(-1, 2)[:, ::-1]).ravel())
    return lax.while_loop(lambda c: c[0] < 3 + x[0], step, (0, x, jnp.ones(N)))[2]


# Each with the number of entries that its pattern must have.
CASES = {
    "slices": (lambda x: x[2:] - 2 * x[1:-1] * x[:-2], 30),
    "strides": (lambda x: x[::-3] * x[1::3], 8),
    "roll": (grid(lambda u: jnp.roll(u, 1, 0) * jnp.roll(u, -1, 1)), 24),
    "pad": (lambda x: jnp.diff(jnp.pad(x**2, 1), 2), 34),
    "pad_reflect": (lambda x: jnp.diff(jnp.pad(x, 1, "reflect"), 2), 34),
    "pad_interior": (lambda x: lax.pad(x[1:], x[0], [(-1, 2, 1)]), 22),
    "convolve": (lambda x: jnp.convolve(x**2, jnp.array([1.0, 0, 3]), "same"), 22),
    "convolve2d": (grid(lambda u: jax.scipy.signal.convolve2d(u, KERNEL, "same")), 46),
    "convolve_groups": (grouped_convolution, 44),
    "convolve_itself": (lambda x: jnp.convolve(x[:9], x[9:]), 54),
    "average_pool": (lambda x: pooled(x, 0.0, lax.add), 17),
    "max_pool": (lambda x: pooled(x, -np.inf, lax.max), 17),
    "mesh": (
        lambda x: jax.ops.segment_sum(x[EDGES[0]] ** 2, EDGES[1], N),
        len(set(zip(*EDGES))),
    ),
    "out_of_range": (
        lambda x: x.at[np.array([1, 50])].get(mode="fill", fill_value=0),
        1,
    ),
    "clipped": (lambda x: x.at[np.array([50])].add(x[:1] ** 2, mode="clip"), 13),
    "set": (lambda x: x.at[np.array([0, 3])].set(x[5:7] * x[7]), None),
    "set_slice": (lambda x: lax.dynamic_update_slice(x, x[:2] ** 2, (20,)), 12),
    "set_max": (lambda x: x.at[EDGES[0]].max(x[EDGES[1]]), None),
    "set_times": (lambda x: x.at[2:4].multiply(x[:2]).at[0].subtract(x[5]), 15),
    "where": (lambda x: jnp.where(x > 0, jnp.roll(x, 1), jnp.roll(x, -1) ** 2), 24),
    "where_fixed": (lambda x: jnp.where(jnp.arange(N) < 3, x, x[::-1]), 12),
    "mask": (lambda x: (np.arange(N) % 2) * x, 6),
    "relu": (lambda x: jax.nn.relu(x) * jnp.maximum(x, jnp.roll(x, 2)), 24),
    "sort_rows": (grid(lambda u: jnp.sort(u, 1)), 48),
    "argmax": (lambda x: x * x[jnp.argmax(x)], 144),
    "sums": (grid(lambda u: u.sum(0) * u.max(0)), 12),
    "cumsum": (grid(lambda u: lax.cumsum(u, 1, reverse=True).T), 30),
    "join": (lambda x: jnp.stack(jnp.split(jnp.tile(x, 2), 3), 1) ** 2, 24),
    "dense_matrix": (lambda x: jnp.sin(BAND @ x), 23),
    "einsum": (grid(lambda u: jnp.einsum("ij,ij,k->ki", u, u, jnp.ones(2))), 24),
    "planned": (lambda x: PLANNED @ x**2, 23),
    "listed": (lambda x: x @ LISTED, 23),
    "sparse_values": (lambda x: (PLANNED * x[:, None]) @ x[::-1], None),
    "sparse_solve": (lambda x: spsolve(PLANNED * (2 + x[:, None] ** 2), x), 144),
    "dense_solves": (
        lambda x: jnp.linalg.solve(x.reshape(3, 2, 2) + 5 * jnp.eye(2), jnp.ones(2)),
        24,
    ),
    "fft": (grid(lambda u: jnp.fft.irfft(jnp.fft.rfft(u) ** 2)), 48),
    "complex": (lambda x: (lax.complex(x, x[::-1]).conj() ** 2).imag, 24),
    "jit_vmap": (grid(jax.jit(jax.vmap(lambda r: r * r[np.array([1, 0, 3, 2])]))), 24),
    "checkpoint": (jax.checkpoint(lambda x: jnp.diff(x) ** 3), 22),
    "custom_jvp": (misleading, 12),
    "stop_gradient": (lambda x: x * lax.stop_gradient(x.sum()), 12),
    "error_if": (lambda x: eqx.error_if(x**2, x.sum() > 1e9, "huge"), 12),
    "cond": (lambda x: lax.cond(x[0] > 0, jnp.sin, lambda x: x[::-1], x), 24),
    "map": (grid(lambda u: lax.map(lambda r: r * r[0], u)), 21),
    "scan": (lambda x: lax.scan(lambda c, v: (v, c * v), 1.0, x, reverse=True)[1], 23),
    "fori_loop": (one_by_one, 22),
    "long_scan": (
        lambda x: lax.fori_loop(0, 9000, lambda _, y: y + 1e-4 * x**2, x),
        12,
    ),
    "while": (spreading_loop, 24),
    "constant": (lambda x: jnp.ones(3), 0),
}


def points(count=3):
    random = np.random.default_rng(1).normal(size=(count, N))
    return [jnp.zeros(N), *jnp.asarray(random, np.float32)]


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_jacobian_matches_jacfwd_at_every_point(name, tools):
    function, entries = CASES[name]
    both = jax.jit(lambda x: (jacobian(function)(x), jax.jacfwd(function)(x)))
    for x in points():
        got, expected = both(x)
        assert got.is_planned
        assert entries in (None, got.nse)
        assert_near(tools.densify(got), expected)


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_the_host_builds_the_same_matrix_from_the_steps(name):
    function, x = CASES[name][0], points()[1]
    linear = LinearMap(lambda x, dx: jax.jvp(function, (x,), (dx,))[1], x, x)
    if (matrix := from_steps(linear)) is None:
        loops = {"while", "long_scan"}
        assert name in {"max_pool", "sparse_solve", "dense_solves", "fft", *loops}
        return
    got = matrix.source.matrix(*map(np.asarray, matrix.operands)).toarray()
    expected = jax.jit(jax.jacfwd(function))(x)
    assert_near(got.astype(np.float32), expected.reshape(linear.shape))


def square(function):
    """The function with its results folded into a vector of its argument's size."""

    def folded(x):
        y = jnp.tanh(function(x)).ravel()
        return jnp.pad(y, (0, -len(y) % N)).reshape(-1, N).sum(0)

    return folded


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed, tools):
    names = sorted(set(CASES) - {"while", "long_scan", "set_times"})
    f, g, h = (
        square(CASES[k][0]) for k in np.random.default_rng(seed).choice(names, 3)
    )
    function = lambda x: f(g(x)) * h(x)
    energy = lambda x: (f(x) * h(x)).sum()
    sparse = lambda x: (jacobian(function)(x), hessian(energy)(x))
    dense = lambda x: (jax.jacfwd(function)(x), jax.hessian(energy)(x))
    both = jax.jit(lambda x: (sparse(x), dense(x)))
    for x in points()[1:]:
        for got, expected in zip(*both(x)):
            assert_near(tools.densify(got), expected)


def test_a_function_with_only_a_custom_vjp(tools):
    x = points()[1]
    got = jacobian(reverse_only)(x)
    assert got.nse == 2 * N
    assert_near(tools.densify(got), jax.jacrev(reverse_only)(x))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("sparse", "dense"), [(jacobian, jax.jacfwd), (hessian, jax.hessian)]
)
def test_pytrees_argnums_and_aux(sparse, dense, tools):
    def function(u, label, p, *, power):
        out = {
            "a": u["x"] ** power * p,
            "b": (u["s"] ** 2 * u["x"][0, 0], jnp.zeros(0)),
        }
        return out, p + len(label)

    args = {"x": jnp.arange(6.0).reshape(2, 3), "s": 2.0}, "label", jnp.ones(3)
    got, aux = sparse(function, (0, -1), has_aux=True)(*args, power=3)
    expected, expected_aux = dense(function, (0, 2), has_aux=True)(*args, power=3)
    assert_near(aux, expected_aux)
    got = jax.tree.map(tools.densify, got, is_leaf=quax.is_value)
    jax.tree.map(assert_near, got, expected)


def test_complex_and_half_precision(tools):
    function, x = CASES["slices"][0], points()[1]
    for z, options in ((x * 1j + 1, {"holomorphic": True}), (x.astype("bfloat16"), {})):
        got, expected = (
            jax.jit(d(function, **options))(z) for d in (jacobian, jax.jacfwd)
        )
        assert got.dtype == expected.dtype
        assert_near(tools.densify(got), expected)
    wave = lambda x: jnp.exp(1j * x)
    assert_near(tools.densify(jax.jit(jacobian(wave))(x)), jax.jit(jax.jacfwd(wave))(x))


def test_the_pattern_ignores_the_values_of_other_arguments():
    scaled = jacobian(lambda x, weights: x * weights)
    assert scaled(jnp.ones(4), jnp.zeros(4)).nse == 4


def test_a_comparison_of_rounded_constants_is_not_trusted():
    function = lambda x: jnp.where(jnp.arange(N) * 0.1 + 0.2 < 0.5, x, x[::-1])
    assert jacobian(function)(jnp.ones(N)).nse == 2 * N


def test_under_vmap_and_grad(tools):
    function, xs = CASES["slices"][0], jnp.stack(points())
    got = jax.jit(jax.vmap(jacobian(function)))(xs)
    assert_near(tools.densify(got), jax.jit(jax.vmap(jax.jacfwd(function)))(xs))
    size = lambda d: jax.jit(jax.grad(lambda x: (d(function)(x) @ x).sum()))(xs[1])
    assert_near(size(jacobian), size(jax.jacfwd))


def test_long_rows_and_columns_stay_cheap():
    size = 30_000
    x = jnp.linspace(1, 2, size)
    with dense_limit(2**24):
        got = jax.jit(hessian(lambda x: (x[0] * x[1:] ** 2).sum()))(x).to_scipy()
    assert got.nnz == 3 * (size - 1)
    assert_near(got[[0], 1:].toarray()[0], 2 * x[1:])
    assert_near(got[1:, [0]].toarray()[:, 0], 2 * x[1:])
    assert_near(got.diagonal()[1:], jnp.full(size - 1, 2 * x[0]))


def test_more_colours_than_fit_at_once(tools):
    function = lambda x: jnp.sin(
        x.reshape(2, -1).sum(1, keepdims=True) * x.reshape(2, -1)
    )
    x = jnp.linspace(0, 0.1, 140)
    got, expected = (jax.jit(d(function))(x) for d in (jacobian, jax.jacfwd))
    assert_near(tools.densify(got), expected)


def through_a_ref(x):
    ref = jax.new_ref(x)
    ref[0] = x[1]
    return ref[...]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, _: x - x.mean(), "`sub`.*dense"),
        (lambda x, _: x.cumsum(), "`cumsum`"),
        (lambda x, _: jnp.fft.fft(x).real, "`fft`"),
        (lambda x, i: x[i], "indices.*`gather`.*not known"),
        (lambda x, _: through_a_ref(x), "mutable"),
    ],
)
def test_the_error_names_the_operation(function, message):
    with pytest.raises(ValueError, match=message):
        jax.jit(jacobian(function))(jnp.ones(40_000), jnp.arange(40_000))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jacobian(jnp.sin)(jnp.arange(3)), "int32"),
        (lambda: jacobian(jnp.sin)(jnp.ones(3) * 1j), "holomorphic=True"),
        (lambda: jacobian(jnp.argmax)(jnp.ones(3)), "has_aux"),
        (lambda: jacobian(jnp.sin, 1)(jnp.ones(3)), "argnums=1"),
        (lambda: jacobian(lambda a: a.sum())(PLANNED), "with_data"),
        (lambda: jacobian(lambda x: PLANNED * x)(1.0), "a result is a BCOO"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.mark.parametrize("size", [3, 4])
def test_the_determinants_of_a_batch_stay_apart(size, rng):
    volumes = lambda x: jnp.linalg.det(x.reshape(-1, size, size))
    x = jnp.asarray(rng.normal(size=5 * size**2))
    got = jax.jit(jacobian(volumes))(x)
    assert got.nse == x.size
    assert_near(got.todense(), jax.jit(jax.jacfwd(volumes))(x), of_largest=1e-5)
