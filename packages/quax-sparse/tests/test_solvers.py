"""`SparseLU` and `Rodas4`, against dense solvers, scipy and closed forms."""

import math

import diffrax
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
import pytest
import scipy.integrate
import scipy.linalg
from tolerance import assert_near

import quax
from quax_sparse import BCOO, dense_limit, diags, spsolve
from quax_sparse.diffrax import Rodas4
from quax_sparse.lineax import SparseLU

N = 100
BAND = np.diag(np.full(N, -3.0)) + np.eye(N, k=1) + 1.5 * np.eye(N, k=-1)
START = np.cos(np.arange(N))


@pytest.fixture(autouse=True)
def _float64():
    with jax.enable_x64(True):
        yield


def near(got, expected, tolerance=1e-10):
    close = lambda x, y: assert_near(x, y, of_largest=tolerance)
    jax.tree.map(close, got, expected)


def operators(s):
    matrix = s * jnp.asarray(BAND[:3, :3])
    plain = lx.MatrixLinearOperator(matrix)
    tree = {"a": jnp.ones((2, 2)), "b": jnp.ones(())}
    mix = lambda x: {"a": x["a"].T * s + x["b"], "b": x["a"][0, 0] - 3 * x["b"]}
    return {
        "matrix": plain,
        "complex": lx.MatrixLinearOperator(matrix + 1j * jnp.eye(3, k=2)),
        "composed": plain @ plain.T + lx.DiagonalLinearOperator(matrix[0]),
        "function": lx.FunctionLinearOperator(mix, tree),
        "jacobian": lx.JacobianLinearOperator(
            lambda x, s: s * x**2 + x[::-1], matrix[1] + 9, s
        ),
    }


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name", ["matrix", "complex", "composed", "function", "jacobian"]
)
def test_sparse_lu_matches_lu_with_derivatives(name):
    def results(solver, s):
        def solution(s):
            operator = operators(s)[name]
            ramp = lambda x: jnp.arange(1, x.size + 1).reshape(x.shape).astype(x.dtype)
            b = jax.tree.map(ramp, operator.out_structure())
            state = solver.init(lx.conj(operator), {})
            if isinstance(solver, SparseLU):  # lineax's `LU.conj` transposes too.
                state, _ = solver.conj(solver.init(operator, {}), {})
            conjugate = lx.linear_solve(lx.conj(operator), b, solver, state=state)
            return lx.linear_solve(operator, b, solver).value, conjugate.value

        loss = lambda s: sum(abs(x + 1j).sum() for x in jax.tree.leaves(solution(s)))
        return solution(s), jax.grad(loss)(s), jax.hessian(loss)(s)

    near(*jax.jit(lambda s: (results(SparseLU(), s), results(lx.LU(), s)))(2.0))


def test_sparse_lu_reports_failures():
    singular = lx.MatrixLinearOperator(jnp.ones((2, 2)))
    solution = lx.linear_solve(singular, jnp.ones(2), SparseLU(), throw=False)
    assert solution.result == lx.RESULTS.singular
    tall = lx.MatrixLinearOperator(jnp.asarray(BAND[:4, :3]))
    with pytest.raises(ValueError, match="4 rows and 3 columns"):
        lx.linear_solve(tall, jnp.ones(4), SparseLU())
    got = lx.linear_solve(tall, jnp.ones(4), lx.Normal(SparseLU())).value
    near(got, np.linalg.lstsq(BAND[:4, :3], np.ones(4))[0])


def by_edges(y, edges):
    rows, columns, weights = edges
    return jax.ops.segment_sum(weights * y[columns], rows, len(y))


# Ways to multiply by BAND. Each is a function, its argument, and what to wrap the solve
# in.
plainly = lambda f: f
PRODUCTS = {
    "stencil": lambda: (
        lambda y, _: jnp.convolve(y, BAND[1, 2::-1], "same"),
        None,
        plainly,
    ),
    "edges": lambda: (by_edges, (*BAND.nonzero(), BAND[BAND != 0]), plainly),
    "dense": lambda: (lambda y, a: a @ y, BAND, plainly),
    "planned": lambda: (lambda y, a: a @ y, BCOO.from_dense(BAND).plan(), plainly),
    "listed": lambda: (lambda y, a: a @ y, BCOO.from_dense(BAND), plainly),
    "quaxified": lambda: (lambda y, a: a @ y, BCOO.from_dense(BAND), quax.quaxify),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_newton(name):
    product, data, wrap = PRODUCTS[name]()

    def root(data, s):
        residual = lambda y, data: product(y, data) - y**3 + s * START
        newton = optx.Newton(1e-12, 1e-12, linear_solver=SparseLU())
        adjoint = optx.ImplicitAdjoint(SparseLU())
        return optx.root_find(
            residual, newton, jnp.zeros(N), data, adjoint=adjoint
        ).value

    with quax.strict():
        y, slope = jax.jit(
            lambda data: jax.jvp(lambda s: wrap(root)(data, s), (1.0,), (1.0,))
        )(data)
    near(y**3 - BAND @ y, START)
    near(slope, np.linalg.solve(np.diag(3 * y**2) - BAND, START))


def integrate(field, y0, t1=1.0, args=None, *, t0=0.0, tolerance=1e-9, **options):
    options.setdefault(
        "stepsize_controller", diffrax.PIDController(tolerance, tolerance)
    )
    solver, dt0 = options.pop("solver", Rodas4()), options.pop("dt0", None)
    term = field if isinstance(field, diffrax.AbstractTerm) else diffrax.ODETerm(field)
    return diffrax.diffeqsolve(term, solver, t0, t1, dt0, y0, args, **options)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["stencil", "edges", "listed"])
def test_implicit_runge_kutta(name):
    product, data, _ = PRODUCTS[name]()
    chord = diffrax.VeryChord(1e-8, 1e-8, linear_solver=SparseLU())
    field = lambda t, y, data: product(y, data)
    solver = diffrax.Kvaerno3(root_finder=chord)
    got = integrate(field, START, args=data, solver=solver, tolerance=1e-7)
    near(got.ys[0], scipy.linalg.expm(BAND) @ START, 1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("name", PRODUCTS)
def test_rodas_and_its_gradient(name):
    product, data, wrap = PRODUCTS[name]()
    field = lambda t, y, args: args[0] * product(y, args[1])
    total = lambda s, data: integrate(field, START, args=(s, data)).ys.sum()
    with quax.strict():
        got = jax.jit(jax.value_and_grad(wrap(total)))(1.0, data)
    y = scipy.linalg.expm(BAND) @ START
    near(got, (y.sum(), (BAND @ y).sum()), 1e-6)


def test_order_of_convergence():
    """y = (cos t, exp(sin t)) solves a nonlinear system that depends on time."""
    field = lambda t, y, _: jnp.array(
        [-jnp.sin(t) + y[1] - jnp.exp(jnp.sin(t)), y[0] * y[1]]
    )

    @jax.jit
    def errors(h):
        steps, saveat = diffrax.ConstantStepSize(), diffrax.SaveAt(t1=True, dense=True)
        y0, exact = jnp.ones(2), lambda t: jnp.array([jnp.cos(t), jnp.exp(jnp.sin(t))])
        got = integrate(
            field, y0, dt0=h, stepsize_controller=steps, saveat=saveat, max_steps=64
        )
        between = got.evaluate(0.4 * h) - exact(0.4 * h)
        return abs(got.ys[0] - exact(1.0)).max(), abs(between).max()

    for coarse, fine in zip(errors(1 / 32), errors(1 / 64)):
        assert math.log2(coarse / fine) == pytest.approx(4, abs=0.25)


def robertson(t, y, _=None):
    a, b, c = 0.04 * y[0], 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
    return [b - a, a - b - c, c]


def van_der_pol(t, y, _=None):
    return [y[1], 1000 * ((1 - y[0] ** 2) * y[1]) - y[0]]


@pytest.mark.parametrize(
    ("field", "y0", "t1"),
    [(robertson, [1.0, 0.0, 0.0], 1e5), (van_der_pol, [2.0, 0.0], 1e3)],
)
def test_stiff_problems_match_scipy(field, y0, t1):
    ts = np.linspace(0, t1, 7)[1:]
    controller = diffrax.PIDController(1e-8, 1e-11)
    got = integrate(
        field, y0, t1, saveat=diffrax.SaveAt(ts=ts), stepsize_controller=controller
    )
    expected = scipy.integrate.solve_ivp(
        field, (0, t1), y0, "LSODA", ts, rtol=1e-11, atol=1e-14
    )
    np.testing.assert_allclose(got.ys, expected.y, rtol=1e-5)


def test_complex_and_real_leaves_backwards_in_time():
    def field(t, y, _):
        return {"z": 1j * abs(y["z"]) ** 2 * y["z"], "x": jnp.cos(t)}

    z = jnp.array([1 + 1j, 0.5])
    got = integrate(field, {"z": z, "x": jnp.zeros(())}, t0=0.0, t1=-1.0).ys
    near(got, {"z": (z * np.exp(-1j * abs(z) ** 2))[None], "x": np.sin([-1.0])}, 1e-7)


@pytest.mark.sweep
def test_events_under_vmap():
    event = diffrax.Event(lambda t, y, args, **_: y[0] - 0.5, optx.Newton(1e-10, 1e-10))
    half_life = lambda k: integrate(
        lambda t, y, k: -k * y, jnp.ones(2), 9.0, k, event=event
    ).ts[0]
    rates = jnp.array([1.0, 30.0])
    got = jax.vmap(jax.value_and_grad(half_life))(rates)
    near(got, (np.log(2) / rates, -np.log(2) / rates**2), 1e-6)


def test_a_jump_and_a_sum_of_terms():
    decay, push = (lambda t, y, _: -y), lambda t, y, _: jnp.where(t < 0.3, 0.0, 1.0)
    terms = diffrax.MultiTerm(diffrax.ODETerm(decay), diffrax.ODETerm(push))
    controller = diffrax.PIDController(1e-9, 1e-9, jump_ts=[0.3])
    near(
        integrate(terms, 0.0, stepsize_controller=controller).ys[0],
        1 - np.exp(-0.7),
        1e-7,
    )


def test_float32_and_forward_mode():
    with jax.enable_x64(False):
        options = {"tolerance": 1e-5, "adjoint": diffrax.ForwardMode()}
        end = lambda k: (
            integrate(lambda t, y, k: -k * y**2, jnp.ones(3), args=k, **options).ys
        )
        value, slope = jax.jvp(end, (3.0,), (1.0,))
    assert value.dtype == np.float32
    near((value, slope), (np.full((1, 3), 1 / 4), np.full((1, 3), -1 / 16)), 1e-3)


def test_a_field_with_a_while_loop():
    def cube(y):
        return jax.lax.while_loop(
            lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] * y), (0, y)
        )[1]

    near(
        integrate(lambda t, y, _: -cube(y), jnp.ones(2)).ys[0],
        np.full(2, 3**-0.5),
        1e-7,
    )


def test_the_gradient_of_a_large_problem_stays_sparse():
    size = 20_000
    a = diags([1.0, -2.0, 1.0], [-1, 0, 1], shape=(size, size))
    field = lambda t, y, s: s * (a @ y) - y**3
    total = lambda s: integrate(field, jnp.ones(size), args=s, max_steps=64).ys.sum()
    with dense_limit(2**26):
        compiled = jax.jit(jax.grad(total)).lower(1.0).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * size**2 / 50


def test_rodas_refuses_an_sde():
    path = diffrax.VirtualBrownianTree(0, 1, 0.1, (), jax.random.key(0))
    with pytest.raises(ValueError, match="ODEs.*ControlTerm"):
        integrate(
            diffrax.ControlTerm(lambda t, y, _: y, path),
            1.0,
            dt0=0.1,
            stepsize_controller=diffrax.ConstantStepSize(),
        )


def test_dense_output_of_a_very_stiff_problem_meets_the_tolerance():
    ts = np.linspace(0, 10, 201)
    field = lambda t, y, _: -1e9 * (y - jnp.sin(t))
    got = integrate(field, 0.0, 10.0, tolerance=1e-6, saveat=diffrax.SaveAt(ts=ts))
    near(got.ys, np.sin(ts), 1e-5)


def test_steps_that_start_at_kinks():
    ts = np.linspace(0, 1, 21)
    path = diffrax.LinearInterpolation(jnp.asarray(ts), jnp.asarray(START[:21]))
    field = lambda t, y, _: path.evaluate(t)
    got = integrate(field, 0.0, stepsize_controller=diffrax.StepTo(ts))
    near(got.ys[0], np.trapezoid(START[:21], ts))


@pytest.mark.sweep
def test_gradient_of_a_field_with_a_root_find():
    newton = optx.Newton(1e-12, 1e-12)
    halved = lambda y: optx.root_find(lambda x, y: 2 * x - y, newton, y, y).value
    field = lambda t, y, k: -k * halved(y)
    end = lambda k: integrate(field, jnp.ones(2), args=k).ys[0, 0]
    near(jax.grad(end)(2.0), -np.exp(-1) / 2, 1e-6)


TURN = np.array([[0.6, 0.8], [-0.8, 0.6]])


def saturating(y):
    return 2 - y / (1e-9 + y)


def turned(z):
    y = TURN @ z
    return TURN.T @ jnp.array([saturating(y[0]), -y[1]])


@pytest.mark.parametrize(
    ("field", "y0", "expected"),
    [
        (saturating, 0.0, 1),
        (lambda y: 1 - jnp.tanh(y / 1e-9) / 2, 0.0, 0.5),
        (lambda y: jnp.array([saturating(y[0]), -y[1]]), [0, 1e3], [1, 1e3 / np.e]),
        (turned, TURN.T @ [0, 1], TURN.T @ [1, 1 / np.e]),
    ],
    ids=["saturation", "switch", "beside a large entry", "in no one entry"],
)
def test_a_jacobian_that_collapses_within_a_step(field, y0, expected):
    got = integrate(lambda t, y, _: field(y), jnp.array(y0, float), tolerance=1e-5)
    np.testing.assert_allclose(got.ys[0], expected, rtol=1e-3)


def test_the_jacobian_sees_through_stop_gradient_but_a_weight_stays_frozen():
    def end(rate):
        field = lambda t, y, rate: (
            -jax.lax.stop_gradient(rate) * jax.lax.stop_gradient(y)
        )
        return integrate(field, 1.0, args=rate, max_steps=64).ys[0]

    value, slope = jax.value_and_grad(end)(1.0)
    near(value, 1 / np.e, 1e-8)
    assert slope == 0


@pytest.mark.sweep
def test_a_field_with_a_linear_solve_that_depends_on_the_state():
    def field(t, y, _):
        return -lx.linear_solve(lx.MatrixLinearOperator(jnp.diag(1 / y)), y).value

    near(integrate(field, jnp.ones(2)).ys[0], np.full(2, 0.5), 1e-7)


@pytest.mark.sweep
def test_gradient_of_a_field_with_a_sparse_solve_and_a_softmax():
    def field(t, y, k):
        return -k * spsolve(diags([1 / y], [0]), y) * jax.nn.softmax(y).sum()

    end = lambda k: integrate(field, jnp.ones(2), args=k).ys[0, 0]
    near(jax.value_and_grad(end)(1.0), (0.5, -0.25), 1e-6)


def test_a_start_where_the_field_has_no_derivative():
    drag = lambda t, v, _: jnp.array([-9.8, 0]) - 0.1 * jnp.linalg.norm(v) * v
    expected = [-math.sqrt(98) * math.tanh(math.sqrt(0.98)), 0]
    near(integrate(drag, jnp.zeros(2)).ys[0], np.array(expected), 1e-7)


def test_a_singular_stage_is_no_success():
    steps = {"dt0": 1.0, "stepsize_controller": diffrax.ConstantStepSize()}
    got = integrate(lambda t, y, _: 4 * y, 1.0, throw=False, **steps)
    assert got.result == diffrax.RESULTS.nonfinite


def reaction(u, s):
    return jnp.diff(jnp.pad(u, 1), 2) - u**3 + s


def stock_newton(s, size):
    newton = optx.Newton(1e-9, 1e-9)
    return optx.root_find(reaction, newton, jnp.full(size, 0.5), s).value[size // 2]


def stock_kvaerno(s, size):
    field, y0 = lambda t, u, s: reaction(u, 0) * s, jnp.ones(size)
    solver = diffrax.Kvaerno5()
    return integrate(field, y0, args=s, solver=solver, tolerance=1e-6).ys[0, size // 2]


def run_sparsely(program, *args):
    with dense_limit(10**6):
        compiled = jax.jit(program).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * 10**6
    return compiled(*args)


def test_stock_newton_and_its_gradient_stay_sparse():
    root = quax.quaxify(lambda s: stock_newton(s, 2000))
    near(run_sparsely(jax.value_and_grad(root), 8.0), (2.0, 1 / 12), 1e-8)


@pytest.mark.sweep
def test_stock_kvaerno_stays_sparse_and_its_gradient_names_rodas():
    end, s = lambda s: stock_kvaerno(s, 2000), np.array([1.0, 4.0])
    near(run_sparsely(quax.quaxify(jax.vmap(end)), s), (1 + 2 * s) ** -0.5, 1e-4)
    with pytest.raises(ValueError, match="Rodas4"):
        run_sparsely(jax.grad(quax.quaxify(end)), 1.0)


def test_a_matrix_operator_holds_a_bcoo(prepare):
    a, expected = prepare(BCOO.from_dense(BAND)), np.linalg.solve(BAND, START)
    solve = lambda a, b, *how: (
        lx.linear_solve(lx.MatrixLinearOperator(a), b, *how).value
    )
    with dense_limit(N * N):
        x, pullback = jax.vjp(lambda b: solve(a, b, SparseLU()), START)
        near((x, pullback(START)[0]), (expected, np.linalg.solve(BAND.T, START)))
        for how in [(), (SparseLU(),)]:
            scaled = lambda s, how=how: quax.quaxify(solve)(a * s, START, *how)
            near(jax.jvp(scaled, (1.0,), (1.0,)), (expected, -expected))
