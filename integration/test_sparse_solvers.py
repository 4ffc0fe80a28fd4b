"""Unmodified solvers on a sparse matrix, which is never made dense."""

import diffrax
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from jax.scipy.sparse import linalg
from tolerance import assert_near

import quax
from quax_sparse import BCOO

pytestmark = pytest.mark.sweep

N = 12
B = np.cos(np.arange(N, dtype=np.float32))


@pytest.fixture(autouse=True)
def never_dense():
    with quax.strict():
        yield


def tridiagonal(below, on, above):
    return scipy.sparse.diags_array(
        [below, on, above], offsets=[-1, 0, 1], shape=(N, N)
    )


def as_bcoo(matrix, planned):
    a = BCOO.from_scipy(matrix)
    return a.plan() if planned else a


def check_solve(solve, matrix, planned):
    """The solution, and the gradients of its sum, against their closed forms."""
    a, dense = as_bcoo(matrix, planned), matrix.toarray()

    def total(data, a, b):
        x = quax.quaxify(solve)(a.with_data(data), b)
        return x.sum(), x

    (to_data, to_b), x = jax.jit(jax.grad(total, (0, 2), has_aux=True))(
        a.data, a, B.astype(a.dtype)
    )
    want, adjoint = np.linalg.solve(dense, B), np.linalg.solve(dense.T, np.ones(N))
    rows, cols = np.asarray(a.indices).T
    assert_near(x, want, of_largest=1e-4)
    assert_near(to_b, adjoint, of_largest=1e-4)
    # A product of the two, so their errors add up.
    assert_near(to_data, -adjoint[rows] * want[cols], of_largest=2e-4)


SYMMETRIC, GENERAL = tridiagonal(-1.0, 3.0, -1.0), tridiagonal(-1.5, 4.0, -0.5)


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("name", ["cg", "gmres", "bicgstab"])
def test_jax_solvers(name, planned):
    solve = lambda a, b: getattr(linalg, name)(a, b, tol=1e-6)[0]
    check_solve(solve, SYMMETRIC if name == "cg" else GENERAL, planned)


def test_jacobi_preconditioner():
    solve = lambda a, b: linalg.cg(a, b, tol=1e-6, M=lambda r: r / jnp.diag(a))[0]
    check_solve(solve, SYMMETRIC, planned=True)


TOLERANCES = {"rtol": 1e-5, "atol": 1e-5}


@pytest.mark.parametrize(
    ("solver", "planned"),
    [
        (lineax.CG(**TOLERANCES), True),
        (lineax.CG(**TOLERANCES), False),
        (lineax.BiCGStab(**TOLERANCES), False),
        (lineax.GMRES(**TOLERANCES), True),
        (lineax.LSMR(**TOLERANCES), True),
    ],
    ids=lambda x: x if isinstance(x, bool) else type(x).__name__,
)
def test_lineax_solvers(solver, planned):
    symmetric = isinstance(solver, lineax.CG)
    tags = (lineax.positive_semidefinite_tag,) if symmetric else ()

    def solve(a, b):
        return lineax.linear_solve(
            lineax.MatrixLinearOperator(a, tags), b, solver
        ).value

    # In float32, lineax's BiCGStab breaks down on this matrix even when it is dense.
    with jax.enable_x64(isinstance(solver, lineax.BiCGStab)):
        check_solve(solve, SYMMETRIC if symmetric else GENERAL, planned)


def test_lineax_cg_on_a_diagonal():
    @quax.quaxify
    def solve(a, b):
        operator = lineax.MatrixLinearOperator(a, lineax.positive_semidefinite_tag)
        return lineax.linear_solve(operator, b, lineax.CG(**TOLERANCES)).value

    x = solve(BCOO.from_dense(np.diag([2.0, 4.0])), jnp.array([2.0, 8.0]))
    assert_near(x, [1, 2], rtol=1e-5)


@pytest.mark.parametrize(
    ("planned", "adjoint"),
    [
        (False, diffrax.RecursiveCheckpointAdjoint()),
        (True, diffrax.RecursiveCheckpointAdjoint()),
        (True, diffrax.DirectAdjoint()),
    ],
)
def test_heat_equation(planned, adjoint):
    matrix = tridiagonal(1.0, -2.0, 1.0)

    @quax.quaxify
    def final(laplacian, **options):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, u, laplacian: laplacian @ u),
            diffrax.Tsit5(),
            t0=0.0,
            t1=1.0,
            dt0=0.1,
            y0=jnp.asarray(B),
            args=laplacian,
            max_steps=16,
            stepsize_controller=diffrax.PIDController(rtol=1e-6, atol=1e-7),
            **options,
        ).ys[0]

    a, dense = as_bcoo(matrix, planned), matrix.toarray()
    total = lambda data: ((u := final(a.with_data(data), adjoint=adjoint)).sum(), u)
    program = jax.jit(jax.grad(total, has_aux=True)).lower(a.data).compile()
    assert f"f32[{N},{N}]" not in program.as_text()
    gradient, u = program(a.data)
    assert_near(u, scipy.linalg.expm(dense) @ B, of_largest=1e-5)
    want = scipy.linalg.expm_frechet(dense.T, np.outer(np.ones(N), B))[1]
    assert_near(gradient, want[tuple(np.asarray(a.indices).T)], of_largest=1e-4)
