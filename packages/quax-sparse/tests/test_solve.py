"""Direct solves and determinants, against dense JAX and scipy."""

import concurrent.futures
import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import scipy.sparse.linalg
from tolerance import assert_near

import quax
from quax_sparse import BCOO, dense_limit, diags, eye, read_matrix_market, spsolve
from quax_sparse._solve import cholmod, factors, host, ordering, small, store

N = 6
pytestmark = pytest.mark.filterwarnings("ignore:A sparse solve gives NaN")


@pytest.fixture
def on_host(monkeypatch):
    """Sends small matrices to the host too."""
    monkeypatch.setattr(small, "MOST_ROWS", 0)
    jax.clear_caches()  # The threshold is no part of their keys.
    yield
    jax.clear_caches()


@pytest.fixture
def system(rng, tools):
    """Makes a regular matrix with duplicates and padding, and its dense twin."""

    def make(*batch, dtype=np.float32, **layout):
        a, dense = tools.pair(rng, (*batch, N, N), dtype=dtype, **layout)
        # Far from the diagonal, so that the factorisation has to pivot.
        shift = np.broadcast_to(9 * np.roll(np.eye(N, dtype=dtype), 1, 0), dense.shape)
        return a + BCOO.from_dense(shift, **layout), dense + shift

    return make


@pytest.fixture
def factorisations(monkeypatch, on_host):
    """The matrices that are factorised from now on."""
    seen = []
    monkeypatch.setattr(host, "factorisations", store.Store())
    monkeypatch.setattr(
        host, "Factors", lambda *x, **k: seen.append(x) or factors.Factors(*x, **k)
    )
    return seen


def near(got, expected):
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert x.dtype == y.dtype
        assert_near(x, y, of_largest=2e-5)


solve, linalg = jnp.linalg.solve, jax.scipy.linalg
PROGRAMS = {
    "vector": lambda a, b: solve(a, b[:, 0]),
    "columns": solve,
    "transposed": lambda a, b: solve(a.T, b),
    "scipy": jax.scipy.linalg.solve,
    "vmap": lambda a, b: jax.vmap(solve, (None, 1), 1)(a, b),
    "vmap_matrix": lambda a, b: jax.vmap(lambda s: solve(a * s, b))(jnp.arange(1, 3)),
    "scan": lambda a, b: jax.lax.scan(lambda x, _: (solve(a, 9 * x), x), b, length=3),
    "grad": lambda a, b: jax.grad(lambda b: abs(solve(a, b) ** 2).sum())(b),
    "jvp": lambda a, b: jax.jvp(lambda s: solve(a * s, b), (2.0,), (1.0,)),
    "slogdet": lambda a, b: jnp.linalg.slogdet(a),
}


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["planned", "traced"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_unmodified_programs_stay_sparse(name, kind, system, rng, tools):
    a, dense = system(dtype=np.complex64 if kind == "traced" else np.float32)
    b = jnp.asarray(rng.normal(size=(N, 2)), a.dtype)
    near(tools.evaluate(PROGRAMS[name], kind, a, b), jax.jit(PROGRAMS[name])(dense, b))


def cholesky_solve(a, b, lower):
    return linalg.cho_solve(linalg.cho_factor(a, lower=lower), b)


def in_a_loop(a, b):
    step = lambda _, x: (x[0], linalg.lu_solve(x[0], 9 * x[1]))
    return jax.lax.fori_loop(0, 3, step, (jax.jit(linalg.lu_factor)(a), b))[1]


FACTORED = {
    "lu": in_a_loop,
    "lu_adjoint": lambda a, b: linalg.lu_solve(linalg.lu_factor(a), b[:, 0], trans=2),
    "lower": lambda a, b: cholesky_solve(a, b, True),
    "upper": lambda a, b: cholesky_solve(a, b[:, 0], False),
    "positive": lambda a, b: linalg.solve(a, b, assume_a="pos"),
    "triangular": lambda a, b: linalg.solve_triangular(a, b, lower=True),
    "unit": lambda a, b: linalg.solve_triangular(a, b, "C", unit_diagonal=True),
    "tall": lambda a, b: jnp.linalg.lstsq(a[:, :40], b[:, 0])[:2],
    "wide": lambda a, b: jnp.linalg.lstsq(a[:40], b[:40, 0])[0],
}


def dominant(rng, size, dtype):
    """Its two triangles differ, so that reading the wrong one shows."""
    dense = rng.normal(size=(size, size)) + 1j * rng.normal(size=(size, size))
    dense = dense * (rng.random(dense.shape) < 3 / size) + 12 * np.eye(size)
    return (dense if dtype == np.complex64 else dense.real).astype(dtype)


@pytest.mark.sweep
@pytest.mark.parametrize("name", FACTORED)
@pytest.mark.parametrize(("kind", "size"), [("planned", 50), ("traced", 70)])
def test_factorisations_and_their_gradients(name, kind, size, rng, tools):
    dense = dominant(rng, size, np.complex64 if kind == "traced" else np.float32)
    a, b = BCOO.from_dense(dense), jnp.asarray(rng.normal(size=(size, 2)), dense.dtype)
    a = a.plan() if kind == "planned" else a

    def loss(s, a):
        out = FACTORED[name](a * s, b * s**5)
        return sum((abs(x) ** 2).sum() for x in jax.tree.leaves(out)), out

    with quax.strict():
        got = jax.jit(jax.grad(quax.quaxify(loss), has_aux=True))(1.5, a)
    if name in ("lower", "upper"):  # JAX 0.10's derivative reads both triangles.
        part = np.tril(dense, -1) if name == "lower" else np.triu(dense, 1)
        dense = part + part.conj().T + np.diag(dense.diagonal().real)
    near(got, jax.jit(jax.grad(loss, has_aux=True))(1.5, dense))


@pytest.mark.sweep
@pytest.mark.parametrize("name", FACTORED)
def test_factorisations_under_vmap(name, rng, tools):
    dense, b = dominant(rng, 70, np.float32), jnp.asarray(rng.normal(size=(2, 70, 2)))

    def program(a, b):
        scaled = lambda s: FACTORED[name](a * s, b[0])
        one_matrix = jax.vmap(FACTORED[name], (None, 0))(a, b)
        return jax.vmap(scaled)(jnp.array([1.0, 2])), one_matrix

    got = tools.evaluate(program, "planned", BCOO.from_dense(dense), b)
    near(got, jax.jit(program)(dense, b))


@pytest.mark.parametrize("size", [10, 100])
@pytest.mark.parametrize("middle", [1.9, -3.0, 0.0])
def test_a_matrix_that_is_not_positive_definite_gives_nan(size, middle):
    a = diags([-1.0, middle, -1.0], [-1, 0, 1], shape=(size, size))
    with pytest.warns(match="not positive definite"):
        assert np.isnan(quax.quaxify(cholesky_solve)(a, jnp.ones(size), True)).all()


def test_a_huge_factor_is_returned_and_handed_back_but_not_read():
    a, b = diags([1.0, 4.0], [-1, 0], shape=(100, 100)), jnp.ones(100)
    with dense_limit(1000):
        factor = quax.quaxify(linalg.lu_factor)(a)
        near(a @ quax.quaxify(linalg.lu_solve)(factor, b), b)
        with pytest.raises(ValueError, match="Refusing to factorise.*lu_solve"):
            quax.quaxify(jnp.diag)(factor[0])


def test_the_pivots_of_another_matrix_are_not_ignored(prepare):
    x, y = np.float32([[4, 1], [1, 3]]), np.float32([[1, 3], [4, 1]])

    def mixed(a, other):
        factors = linalg.lu_factor(a)[0], linalg.lu_factor(other)[1]
        return linalg.lu_solve(factors, jnp.array([1.0, 2.0]))

    run, a = jax.jit(quax.quaxify(mixed)), prepare(BCOO.from_dense(x))
    near(run(a, a), np.linalg.solve(x, np.float32([1, 2])))
    with pytest.raises(Exception, match="pivots of another"):
        jax.block_until_ready(run(a, prepare(BCOO.from_dense(y))))
    for one, other in (([[1, 2], [3, 1e6]], [[3, 2], [1, 1e6]]), (1j * x, 1j * y)):
        pair = (prepare(BCOO.from_dense(np.complex64(m))) for m in (one, other))
        with pytest.raises(Exception, match="pivots of another"):
            jax.block_until_ready(run(*pair))
    swap = np.float32([[0, 1], [1, 0]])  # With another pattern, both are made dense.
    near(run(a, prepare(BCOO.from_dense(swap))), jax.jit(mixed)(x, swap))


def test_least_squares_fits_again_only_for_a_derivative():
    dense, b = np.float32([[1, 2], [2, 4], [3, 6]]), jnp.array([1.0, 0, 2])
    a = BCOO.from_dense(dense).plan()
    # The columns stay dependent, but the null space turns.
    fit = lambda a, s: jnp.linalg.lstsq(a * jnp.array([1, s]), b)[0]
    sparse = lambda s: quax.quaxify(fit)(a, s)
    assert str(jax.make_jaxpr(sparse)(1.0)).count("custom_linear_solve") == 1
    # For the columns u and 2 s u, the solution is [1, 2 s] (u @ b) / 14 / (1 + 4 s²).
    near(jax.jit(jax.jacrev(sparse))(1.0), np.float32([-8, -6]) / 50)


@pytest.mark.parametrize("shape", [(7, 3), (3, 7)])
def test_gradient_of_least_squares_in_the_readings_alone(shape, prepare, rng):
    dense, b = np.float32(rng.normal(size=shape)), jnp.ones(shape[0])
    a = prepare(BCOO.from_dense(dense))
    total = lambda b: quax.quaxify(jnp.linalg.lstsq)(a, b)[0].sum()
    assert_near(jax.grad(total)(b), np.linalg.pinv(dense).sum(0), of_largest=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("rows", "groups"), [(6, 2), (12, 3), (200, 5)])
def test_an_intercept_beside_one_hot_columns(rows, groups, dtype, rng):
    fit = jax.jit(quax.quaxify(lambda a, b: jnp.linalg.lstsq(a, b)[0]))
    for _ in range(20):
        dense = np.c_[np.ones(rows), np.eye(groups)[rng.integers(groups, size=rows)]]
        b = rng.normal(size=rows)
        with jax.enable_x64(True):
            a = BCOO.from_scipy(scipy.sparse.coo_array(dense.astype(dtype)))
            got = fit(a, b.astype(dtype))
        expected = np.linalg.lstsq(dense, b)[0]
        assert_near(got, expected, of_largest=1000 * np.finfo(dtype).eps)


def hard_fits():
    t, noise = np.linspace(0, 1, 100), np.random.default_rng(0).normal(size=100)
    turns = np.pi * np.arange(100)
    return {
        **{f"degree {n - 1}": np.vander(t, n) for n in (8, 11, 13, 15)},
        **{f"{e} apart": np.c_[t**0, t, t + e * noise] for e in (1e-7, 3e-8, 1e-8)},
        "a column of rounding": np.c_[t**0, np.cos(turns), np.sin(turns)],
        "tiny": 1e-200 * np.vander(t, 3),
    }


def test_ill_conditioned_least_squares():
    b = np.cos(np.arange(100) / 9)
    fit = jax.jit(quax.quaxify(lambda a: jnp.linalg.lstsq(a, b)[0]))
    for name, dense in hard_fits().items():
        with jax.enable_x64(True):
            got = fit(BCOO.from_scipy(scipy.sparse.coo_array(dense)))
        expected = np.linalg.lstsq(dense, b)[0]
        assert abs(np.asarray(got) - expected).max() < 1e-5 * abs(expected).max(), name


def test_least_squares_by_iteration_in_float32():
    weights = 2.0 ** np.linspace(0, 7, 60).round()[:, None]
    dense, x = (
        (weights * np.diff(np.eye(61), axis=0)).astype("f4"),
        np.cos(np.arange(61)),
    )
    dense = np.vstack([dense, dense])
    with dense_limit(1000):
        fit = quax.quaxify(lambda a, b: jnp.linalg.lstsq(a, b)[0])
        got = fit(BCOO.from_dense(dense), (dense @ x).astype("f4"))
    np.testing.assert_allclose(got, x - x.mean(), atol=1e-5)


@pytest.mark.parametrize("limit", [2**30, 1000])
def test_least_squares_with_dependent_columns_is_the_shortest(limit, rng):
    differences = np.diff(np.eye(30), axis=0)
    dense, b = np.vstack([differences, 2 * differences]), rng.normal(size=58)
    with jax.enable_x64(True), dense_limit(limit):
        got = quax.quaxify(lambda a: jnp.linalg.lstsq(a, b)[0])(BCOO.from_dense(dense))
    assert_near(got, np.linalg.lstsq(dense, b)[0], of_largest=1e-9)


@pytest.mark.parametrize("kind", ["planned", "known", "traced"])
@pytest.mark.parametrize("n_batch", [0, 1])
def test_batches(kind, n_batch, system, rng, tools):
    (a, dense), b = system(3, n_batch=n_batch), jnp.asarray(rng.normal(size=(3, N, 2)))

    def program(a, b):
        moved = jax.vmap(solve, (2, 0))(jnp.moveaxis(a, 0, 2), b[..., 0])
        return (
            solve(a, b),
            moved,
            jnp.linalg.slogdet(a),
            jax.vmap(jnp.linalg.slogdet)(a),
        )

    near(tools.evaluate(program, kind, a, b), jax.jit(program)(dense, b))


def test_slogdet_of_small_integer_matrices(rng):
    dense = rng.choice([-3.0, -1, 0, 0, 0, 1, 3], size=(200, 3, 3))
    dense[0] = [[3, 0, -3], [-1, 3, 1], [0, 3, 0]]  # Rounding leaves it a tiny pivot.
    a = BCOO.from_dense(dense, n_batch=1)
    sign, logarithm = jax.jit(quax.quaxify(jnp.linalg.slogdet))(a)
    exact = np.linalg.det(dense).round()
    assert (exact == 0).sum() > 50
    assert_near(sign * np.exp(logarithm), exact, of_largest=1e-6)


def test_slogdet_mapped_over_another_axis(rng):
    dense = jnp.asarray(rng.normal(size=(3, 3, 3)))
    program = jax.vmap(jax.jit(jnp.linalg.slogdet), 2)
    near(quax.quaxify(program)(BCOO.from_dense(dense)), program(dense))


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_derivatives_to_second_order(dtype, system, prepare, rng, tools):
    a = prepare(system(dtype=dtype)[0].sum_duplicates())
    b = jnp.asarray(rng.normal(size=N), dtype)

    def derivatives(convert):
        def loss(point):
            scale, shift = point[N:], point[:N]
            matrix = convert(a.with_data(a.data * scale))
            sign, size = quax.quaxify(jnp.linalg.slogdet)(matrix)
            x = quax.quaxify(solve)(matrix, b + shift)
            return (9 * x**2).real.sum() + size + sign.imag

        return tools.to_second_order(loss, np.float32([0] * N + [1] * a.nse))

    with quax.strict():
        got = derivatives(lambda a: a)
    near(got, derivatives(BCOO.todense))


def test_other_uses_of_lu_still_get_the_dense_factors(system, prepare):
    a, dense = system()
    b = jnp.ones(N)

    def program(a):
        factors = jax.jit(linalg.lu_factor)(a)
        inside = jax.grad(lambda s: jnp.linalg.slogdet(a * s)[1])(2.0)
        return factors, linalg.lu_solve(factors, b), jnp.linalg.inv(a), inside

    near(jax.jit(quax.quaxify(program))(prepare(a)), jax.jit(program)(dense))


def test_only_a_second_derivative_of_slogdet_needs_the_whole_inverse():
    size = lambda s: quax.quaxify(jnp.linalg.slogdet)(s * eye(100))[1]
    with dense_limit(1000):
        near(jax.value_and_grad(size)(2.0), tuple(np.float32([100 * np.log(2), 50])))
        with pytest.raises(ValueError, match="second derivative of `slogdet`"):
            jax.hessian(size)(2.0)


def test_slogdet_where_a_solve_overflows():
    a = diags([1.0, -3.0], [0, 1], shape=(1100, 1100))
    np.testing.assert_allclose(quax.quaxify(jnp.linalg.slogdet)(a), (1, 0), atol=1e-6)


def test_dtypes():
    a = BCOO.from_dense(np.array([[2, 1], [0, 4]]))
    near(spsolve(a, [4, 8]), np.float32([1, 2]))
    run = jax.jit(spsolve)
    near(run(a, np.array([4j, 8])), np.complex64([2j - 1, 2]))
    half = lambda x: np.array(x, jnp.bfloat16)
    near(run(a.astype("bfloat16"), half([4, 8])), half([1, 2]))
    near(run(a, a), np.eye(2, dtype=np.float32))
    near(jax.jit(quax.quaxify(spsolve))(a, np.float32([4, 8])), np.float32([1, 2]))
    assert run(a, jnp.zeros((2, 0))).shape == (2, 0)


def laplacian(size):
    line = scipy.sparse.diags_array(
        [-1.0, 2, -1], offsets=[-1, 0, 1], shape=(size, size)
    )
    return scipy.sparse.kronsum(line, line).tocsr()


@functools.cache
def hard_matrices():
    poisson, size = laplacian(40), 1600
    band = lambda rows, k=0: scipy.sparse.eye_array(rows, size, k=k)
    constraints, border = band(50) + band(50, 7), np.ones((1, size))
    blocks = lambda c, d: scipy.sparse.block_array([[poisson, c.T], [c, d]])
    return {
        "poisson": poisson,
        "negative": -poisson,
        "hermitian": poisson + 0.1j * (band(size, 1) - band(size, -1)) + band(size),
        "solid": scipy.sparse.kronsum(laplacian(12), laplacian(3) + laplacian(3)),
        "helmholtz": poisson - (3.7 + 0.01j) * band(size),
        "saddle": blocks(constraints, None),
        "bordered": blocks(scipy.sparse.csr_array(border), [[9e3]]),
        "shuffled": poisson[np.random.default_rng(0).permutation(size)],
    }


@pytest.mark.parametrize("name", hard_matrices())
def test_matches_scipy_in_float64(name, prepare):
    matrix = hard_matrices()[name].tocsc()
    b = np.cos(np.arange(matrix.shape[0]))
    with jax.enable_x64(True):
        x = spsolve(prepare(BCOO.from_scipy(matrix)), b)
    assert_near(x, scipy.sparse.linalg.spsolve(matrix, b), of_largest=1e-9)


@pytest.mark.sweep
@pytest.mark.parametrize("name", hard_matrices())
def test_the_gradient_of_slogdet_is_the_inverse(name):
    matrix = hard_matrices()[name]
    with jax.enable_x64(True):
        a = BCOO.from_scipy(matrix).plan()
        got = jax.grad(lambda a: quax.quaxify(jnp.linalg.slogdet)(a)[1])(a)
        expected = np.linalg.inv(matrix.toarray()).T[tuple(np.asarray(a.indices).T)]
        assert_near(got.data, expected, of_largest=1e-8)


@pytest.mark.parametrize("has_metis", [True, False])
def test_a_solid_with_either_ordering(has_metis, monkeypatch):
    if not has_metis:
        monkeypatch.setattr(ordering, "pymetis", None)
    chain = laplacian(24)[:24, :24]
    matrix = scipy.sparse.kronsum(laplacian(24 + has_metis), chain).tocoo()
    found, x = factors.Factors.of(matrix, "general"), np.cos(np.arange(matrix.shape[0]))
    assert found._structure.is_thick
    assert isinstance(found._method, cholmod.Cholesky) == (cholmod.cvxopt is not None)
    assert_near(found.solve(matrix @ x), x, of_largest=1e-12)


def test_the_ordering_hands_on_its_elimination_tree():
    structure = ordering.Structure(np.stack(laplacian(9).tocoo().coords, 1), 81, True)
    order = structure.order
    factor = np.linalg.cholesky(laplacian(9).toarray()[order][:, order])
    below = np.vstack([np.tril(factor, -1) != 0, np.ones(81, bool)])
    np.testing.assert_array_equal(structure._parents, below.argmax(0))


@pytest.mark.parametrize("scaled", [(1, 0), (0, 1), (1, 1)])
@pytest.mark.parametrize("name", ["poisson", "saddle", "shuffled"])
def test_badly_scaled_rows_and_columns(name, scaled, rng):
    """scipy alone loses every digit to such rows, so it solves the unscaled system."""
    plain = hard_matrices()[name].tocsc()
    b = np.cos(np.arange(plain.shape[0]))
    reach = 30 if name == "poisson" or not all(scaled) else 6
    rows, columns = (10.0 ** (k * rng.uniform(-reach, reach, len(b))) for k in scaled)
    lu = scipy.sparse.linalg.splu(plain)
    with jax.enable_x64(True):
        a = BCOO.from_scipy(plain * rows[:, None] * columns)
        x, pullback = jax.vjp(lambda b: spsolve(a, rows * b) * columns, b)
        assert_near(x, lu.solve(b), of_largest=1e-9)
        assert_near(pullback(b)[0], lu.solve(b, "T"), of_largest=1e-9)
        size = np.log(abs(lu.U.diagonal())).sum() + np.log(rows * columns).sum()
        assert_near(quax.quaxify(jnp.linalg.slogdet)(a)[1], size, of_largest=1e-9)


def singular_matrices():
    weights = abs(laplacian(20)) * 0.1
    return {
        "empty": np.zeros((3, 3)),
        "empty_row": np.diag([1.0, 0, 1]),
        "equal_rows": np.ones((3, 3)),
        "rounded_pivot": np.arange(1.0, 10).reshape(3, 3) / 10,
        "no_boundary": (scipy.sparse.diags_array(weights.sum(1)) - weights).toarray(),
        "nan": np.diag([1, np.nan, 1]),
        "infinite": np.diag([1, np.inf, 1]),
    }


@pytest.mark.parametrize("name", singular_matrices())
def test_a_singular_or_non_finite_matrix_gives_nan(name, prepare):
    dense = singular_matrices()[name]
    with jax.enable_x64(True):
        a = prepare(BCOO.from_dense(dense))
        assert np.isnan(spsolve(a, np.ones(len(dense)))).all()
        size = quax.quaxify(jnp.linalg.slogdet)(a)[1]
    # As for a dense matrix, rounding may leave a determinant that is not quite zero.
    assert size < -30 if np.isfinite(dense).all() else np.isnan(size)


def test_small_systems_need_no_host(monkeypatch):
    monkeypatch.setattr(host, "factorisations", None)
    monkeypatch.setattr(small, "_AT_ONCE", 1000)
    scales = np.arange(1, 41, dtype=np.float32)[:, None]
    got = jax.vmap(lambda s: spsolve(eye(11) * s, jnp.ones(11)))(scales)
    near(got, np.tile(1 / scales, 11))


def test_one_singular_member_leaves_the_others():
    got = jax.vmap(lambda d: spsolve(diags(d), jnp.ones(2)))(
        jnp.array([[2.0, 4], [0, 1]])
    )
    np.testing.assert_array_equal(got, [[0.5, 0.25], [np.nan, np.nan]])


@pytest.mark.parametrize(
    ("a", "b", "error", "message"),
    [
        (np.ones((2, 3)), np.ones(2), ValueError, r"square.*\(2, 3\)"),
        (np.ones((2, 2)), np.ones(3), ValueError, r"\(2,\).*has \(3,\)"),
        (np.ones((2, 2)), 1.0, ValueError, r"has \(\)"),
        (scipy.sparse.eye_array(2), np.ones(2), TypeError, "from_scipy"),
    ],
)
def test_bad_arguments(a, b, error, message):
    with pytest.raises(error, match=message):
        spsolve(BCOO.from_dense(a) if isinstance(a, np.ndarray) else a, b)


def test_the_same_values_are_factorised_once(system, prepare, factorisations):
    a = prepare(system()[0])
    steps = lambda b: jax.lax.fori_loop(0, 5, lambda _, x: spsolve(a, x), b).sum()
    jax.grad(steps)(jnp.ones(N)).block_until_ready()
    jax.block_until_ready(quax.quaxify(jnp.linalg.slogdet)(a))
    assert len(factorisations) == 1
    spsolve(a.with_data(2 * a.data), jnp.ones(N)).block_until_ready()
    assert len(factorisations) == 2


def test_a_batch_is_factorised_once(factorisations):
    twice = lambda d: spsolve(diags(d), spsolve(diags(d), jnp.ones(2)))
    jax.jit(jax.vmap(twice))(jnp.arange(1.0, 41).reshape(20, 2)).block_until_ready()
    assert len(factorisations) == 20


def test_the_host_keeps_few_factorisations(factorisations, monkeypatch):
    solve = jax.jit(lambda s: spsolve(eye(50) * s, jnp.ones(50)))
    jax.block_until_ready([solve(s) for s in np.arange(1.0, 100)])
    assert len(host.factorisations.entries) == store.SPARE_ENTRIES
    monkeypatch.setattr(store, "MOST_BYTES", 10)
    near(solve(np.float64(500)).block_until_ready(), np.full(50, 0.002, np.float32))
    assert len(host.factorisations.entries) == 1


@pytest.mark.parametrize("loop", [jax.vmap, lambda f: lambda x: jax.lax.map(f, x)])
def test_a_loop_keeps_its_factors_however_full_the_store(
    loop, factorisations, monkeypatch
):
    monkeypatch.setattr(store, "SPARE_BYTES", 0)

    def step(s, _):
        fixed = loop(lambda s: spsolve(eye(5) * s, jnp.ones(5)))(jnp.arange(1.0, 31))
        return s + 1, spsolve(eye(5) * s, fixed.sum(0))

    jax.block_until_ready(jax.lax.scan(step, 100.0, length=10))
    assert len(factorisations) <= 2 * 30 + 10  # The first round may teach it.


@pytest.mark.parametrize("most_bytes", [store.MOST_BYTES, 10])
def test_a_factorisation_is_freed_on_the_thread_that_made_it(
    monkeypatch, most_bytes, on_host
):
    """On any other, scipy never gives its memory back."""
    on_own_thread = []

    class Watched(factors.Factors):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.thread = threading.get_ident()

        def __del__(self):
            on_own_thread.append(self.thread == threading.get_ident())

    monkeypatch.setattr(host, "factorisations", store.Store())
    monkeypatch.setattr(host, "Factors", Watched)
    monkeypatch.setattr(store, "MOST_BYTES", most_bytes)
    solve = lambda s: spsolve(eye(50) * s, spsolve(eye(50) * s, jnp.ones(50)))
    jax.lax.map(solve, jnp.arange(1.0, 100)).block_until_ready()
    assert on_own_thread == [True] * (99 - len(host.factorisations.entries))


def test_threads():
    a, scales = (
        BCOO.from_scipy(laplacian(12)).plan(),
        np.arange(1.0, 65, dtype=np.float32),
    )
    solve = jax.jit(lambda s: spsolve(a * s, a @ jnp.ones(144)))
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        got = list(pool.map(lambda s: np.asarray(solve(s)), scales))
    near(np.stack(got) * scales[:, None], np.ones((64, 144), np.float32))


def test_on_a_mesh(system):
    (a, dense), mesh = system(), jax.make_mesh((2,), ("x",))
    b, spec = jnp.arange(4.0 * N).reshape(N, 4), jax.P(None, "x")
    with jax.set_mesh(mesh):
        a, sharded = jax.device_put(a, jax.P()), jax.device_put(b, spec)
        near(jax.jit(spsolve)(a, sharded), np.linalg.solve(dense, b))
        each = jax.shard_map(spsolve, in_specs=(jax.P(), spec), out_specs=spec)
        near(jax.jit(each)(a, sharded), np.linalg.solve(dense, b))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_operands_are_factorised_once(kind, factorisations):
    matrix, b = laplacian(10).astype("f4"), np.cos(np.arange(100, dtype="f4"))
    expected = scipy.sparse.linalg.spsolve(matrix.tocsc(), b)
    scales = np.float32([1, 2, 3, 4]) + len(kind)
    with jax.set_mesh(
        jax.make_mesh((2,), ("x",), (getattr(jax.sharding.AxisType, kind),))
    ):
        split = lambda x: jax.device_put(x, jax.P("x"))
        a = jax.device_put(BCOO.from_scipy(matrix).plan(), jax.P())
        rows = split(BCOO.from_scipy(matrix, n_batch=1))
        near(jax.jit(spsolve)(a, split(b)), expected)
        near(jax.jit(spsolve)(rows, split(b)), expected)
        each = jax.jit(jax.vmap(lambda s: spsolve(a * s, b)))(split(scales))
        near(each, expected / scales[:, None])
    assert len(factorisations) <= 2 + 4


def test_compliance_of_a_bar_assembled_under_jit():
    """Springs in series, held at one end and pulled at the other: sum(1 / k)."""
    size = 2000
    ends = np.stack([np.arange(size), np.arange(1, size + 1)], 1)

    def compliance(stiffness, ends):
        blocks = stiffness[:, None, None] * jnp.array([[1.0, -1], [-1, 1]])
        pairs = jnp.stack(jnp.broadcast_arrays(ends[:, :, None], ends[:, None, :]), -1)
        matrix = BCOO((blocks.ravel(), pairs.reshape(-1, 2)), shape=(size + 1,) * 2)
        load = jnp.zeros(size).at[-1].set(1)
        return load @ spsolve(matrix[1:, 1:], load)

    with jax.enable_x64(True):
        k = jnp.linspace(1, 3, size)
        value, gradient = jax.jit(jax.value_and_grad(compliance))(k, ends)
        assert_near(value, (1 / k).sum(), of_largest=1e-9)
        assert_near(gradient, -1 / k**2, of_largest=1e-8)


@pytest.mark.parametrize("name", ["494_bus", "west0067", "west0479", "young1c"])
def test_suitesparse_matrices(name, prepare, repository):
    path = repository.parent / "shared" / "matrices" / f"{name}.mtx"
    if not path.exists():
        pytest.skip("the SuiteSparse matrices are not beside this checkout")
    matrix = scipy.sparse.csc_array(scipy.io.mmread(path))
    b = np.cos(np.arange(matrix.shape[0]))
    with jax.enable_x64(True):
        a = prepare(read_matrix_market(path))
        x, size = spsolve(a, b), quax.quaxify(jnp.linalg.slogdet)(a)
    assert_near(x, scipy.sparse.linalg.spsolve(matrix, b), of_largest=1e-8)
    np.testing.assert_allclose(size, np.linalg.slogdet(matrix.toarray()), rtol=1e-9)


@pytest.mark.usefixtures("never_dense")
def test_cg(prepare):
    a = prepare(BCOO.from_dense(np.diag([2.0, 4.0])))
    x, _ = quax.quaxify(jax.scipy.sparse.linalg.cg)(a, jnp.array([2.0, 8.0]))
    assert_near(x, [1, 2], rtol=1e-5)


def test_a_solve_cannot_be_exported():
    with pytest.raises(NotImplementedError, match="host_callbacks"):
        jax.export.export(jax.jit(lambda b: spsolve(eye(3), b)))(jnp.ones(3))
