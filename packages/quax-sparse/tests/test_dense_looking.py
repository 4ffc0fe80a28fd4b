"""`jnp.eye`, `jnp.diag`, `jnp.block` and JAX's own Jacobians, which stay sparse."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax import lax
from jax.extend.core import jaxprs_in_params
from numpy.testing import assert_array_equal
from tolerance import assert_near

import quax
from quax_sparse import BCOO


def problem(n):
    """A matrix with an empty row, as scipy's and as ours, and a vector."""
    x = np.float32(1 + np.arange(n) % 7 / 7)
    rows = np.float32(np.arange(n) != 3)
    band = scipy.sparse.diags_array([x[1:], 4 + x, -x[2:]], offsets=[-1, 0, 2])
    matrix = scipy.sparse.csr_array(band * rows[:, None])
    matrix.eliminate_zeros()
    return matrix, BCOO.from_scipy(matrix).plan(), jnp.asarray(x)


def normalised(a, x):
    loops = a + jnp.eye(len(x))
    scale = jnp.diag(loops.sum(1) ** -0.5)
    return scale @ loops @ scale @ x


def stencil(u):
    return jnp.pad(u[1:], (0, 1)) - 2 * u + jnp.roll(u, 1) * jnp.exp(-u)


def newton(a, x):
    residual = lambda u: a @ u + u**3 - 1
    return jnp.linalg.solve(jax.jacfwd(residual)(x), residual(x))


def looped(a, x):
    identity = jnp.eye(len(x))
    return lax.fori_loop(0, 2, lambda _, u: (a + identity + jnp.diag(u)) @ u / 9, x)


def blocks(a, x):
    rows = [[a, jnp.eye(len(x))], [-jnp.diag(x), jnp.zeros(a.shape)]]
    return jnp.block(rows) @ jnp.tile(x, 2)


def valley(u):
    return jnp.sum((u[1:] - u[:-1] ** 2) ** 2 + (1 - u[:-1]) ** 2)


def masked(a, x):
    full = a + jnp.eye(len(x))  # Dense JAX gives NaN for an empty row.
    return jax.nn.softmax(jnp.where(full != 0, full * x, -jnp.inf)) @ x


PROGRAMS = {
    "eye": lambda a, x: (a + 2 * jnp.eye(len(x))) @ x,
    "identity": lambda a, x: (jnp.identity(len(x), int) - x[1] * a) @ x,
    "shifts": lambda a, x: (
        jnp.eye(len(x) - 1, len(x), 1) @ a @ jnp.eye(len(x), k=-2) @ x
    ),
    "diag": lambda a, x: (jnp.diag(x) @ a + jnp.diag(x[1:], -1)) @ x,
    "laplacian": lambda a, x: (jnp.diag(a.sum(1)) - a) @ x,
    "no diagonal": lambda a, x: (a * (1 - jnp.eye(len(x)))) @ x,
    "unit diagonal": lambda a, x: jnp.where(jnp.eye(len(x), dtype=bool), 1, a) @ x,
    "scaled rows": lambda a, x: a.at[2:].multiply(x[2:, None], unique_indices=True) @ x,
    "block": blocks,
    "kron": lambda a, x: jnp.kron(a[:4, :4], jnp.eye(len(x) // 4)) @ x,
    "graph convolution": normalised,
    "jacfwd": lambda a, x: jax.jacfwd(lambda u: a @ jnp.sin(u) + stencil(u))(x) @ x,
    "jacrev": lambda a, x: (
        jax.jacrev(lambda u: jax.nn.relu(a @ u - 6) + stencil(u))(x) @ x
    ),
    "hessian": lambda a, x: jax.hessian(lambda u: u @ (a @ u) + valley(u))(x) @ x,
    "newton": newton,
    "loop": looped,
    "inner jit": lambda a, x: (jax.jit(jnp.diag)(x) + a) @ x,
    "vmap": lambda a, x: jax.vmap(lambda d: jnp.diag(d) @ a @ x)(jnp.stack([x, 1 / x])),
    "softmax where": lambda a, x: jax.nn.softmax(a * x, where=a != 0) @ x,
    "softmax of -inf": masked,
}


def with_gradients(fn):
    return jax.value_and_grad(lambda a, x: jnp.sin(fn(a, x) / 9).sum(), (0, 1))


def most_elements(jaxpr):
    """The size of the largest array that a program builds."""
    sizes = [getattr(v.aval, "size", 1) for eqn in jaxpr.eqns for v in eqn.outvars]
    inner = (x for eqn in jaxpr.eqns for x in jaxprs_in_params(eqn.params))
    return max([0, *sizes, *map(most_elements, inner)])


@pytest.mark.sweep
@pytest.mark.usefixtures("low_thresholds")
class TestAsIfHuge:
    @pytest.mark.parametrize("name", PROGRAMS)
    def test_values_and_gradients(self, name):
        (matrix, a, x), fn = problem(12), PROGRAMS[name]
        dense = matrix.toarray()
        with quax.strict():
            value, (to_a, to_x) = jax.jit(with_gradients(quax.quaxify(fn)))(a, x)
        want, (want_a, want_x) = jax.jit(with_gradients(fn))(dense, x)
        assert_near(value, want, rtol=1e-4)
        assert_near(to_a.todense(), want_a * (dense != 0), of_largest=1e-4)
        assert_near(to_x, want_x, of_largest=1e-4)

    @pytest.mark.parametrize(
        "fn",
        [
            lambda x: jnp.cumsum(jnp.diag(x), 1),
            lambda x: jnp.exp(jnp.eye(12) * x) + x,
            lambda x: jnp.eye(12)[jnp.argsort(-x)],
            lambda x: lax.scan(
                lambda c, row: (c @ jnp.diag(row + x), c), jnp.eye(12), jnp.eye(12)
            )[1],
            lambda x: lax.cond(x[0] > 0, jnp.diag, lambda x: jnp.outer(x, x), x),
            lambda x: jax.jacfwd(lambda u: jnp.cumsum(u) / u.sum())(x),
            lambda x: jax.grad(lambda m: x @ m @ x)(jnp.eye(12)),
            lambda x: jnp.linalg.slogdet(jnp.diag(x) + jnp.eye(12))[1],
            lambda x: jnp.linalg.inv(jnp.diag(x) + jnp.eye(12, k=1)),
            lambda x: jax.nn.one_hot(jnp.arange(12), 12) * x,
        ],
    )
    def test_a_program_with_no_sparse_array_is_as_it_was(self, fn):
        x = problem(12)[2]
        with quax.strict():
            got = jax.jit(quax.quaxify(fn))(x)
        assert isinstance(got, jax.Array)
        assert_near(got, jax.jit(fn)(x), of_largest=1e-5)


@pytest.fixture(scope="module")
def huge():
    return problem(100_000)


@pytest.mark.parametrize("name", PROGRAMS)
def test_nothing_dense_is_built(huge, name):
    _, a, x = huge
    program = jax.make_jaxpr(with_gradients(quax.quaxify(PROGRAMS[name])))(a, x)
    assert most_elements(program.jaxpr) < 50 * len(x)


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_huge_results(huge, prepare, jit):
    (matrix, _, x), n = huge, 100_000

    def fn(a, x):
        return a + 2 * jnp.eye(n), jnp.diag(x) @ a, jax.jacfwd(lambda u: a @ u**2)(x)

    d = scipy.sparse.diags_array(np.asarray(x))
    want = matrix + 2 * scipy.sparse.eye_array(n), d @ matrix, 2 * matrix @ d
    got = jit(quax.quaxify(fn))(prepare(BCOO.from_scipy(matrix)), x)
    for ours, theirs in zip(got, want):
        assert type(ours) is BCOO
        assert abs(ours.to_scipy() - theirs).max() < 1e-5


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("n", [1023, 1024])
def test_either_side_of_a_million_elements(n, jit):
    matrix, a, x = problem(n)
    fn = lambda a, x: (a + jnp.eye(n), jnp.eye(n), 2 * jnp.diag(x))
    total, identity, diagonal = jit(quax.quaxify(fn))(a, x)
    assert isinstance(total, BCOO) == (n == 1024)
    assert_array_equal(
        quax.materialise(total), matrix.toarray() + np.eye(n, dtype="f4")
    )
    assert isinstance(identity, jax.Array)
    assert isinstance(diagonal, jax.Array)
    assert_array_equal(identity, np.eye(n))
    assert_array_equal(diagonal, 2 * np.diag(x))


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_kron_with_a_small_identity(prepare, jit):
    matrix = problem(300)[0]
    grid = lambda a: jnp.kron(a, jnp.eye(300)) + jnp.kron(jnp.eye(300), a)
    got = jit(quax.quaxify(grid))(prepare(BCOO.from_scipy(matrix)))
    assert got.nse <= 600 * matrix.nnz
    assert abs(got.to_scipy() - scipy.sparse.kronsum(matrix, matrix)).max() < 1e-5


def test_eager_code_can_look_at_a_large_identity():
    @quax.quaxify
    def fn(a):
        identity = jnp.eye(1024)
        assert isinstance(identity, jax.Array)
        assert identity[2, 2] == 1
        return np.asarray(identity).trace(), identity[identity > 0].size

    assert fn(problem(1024)[1]) == (1024, 1024)
