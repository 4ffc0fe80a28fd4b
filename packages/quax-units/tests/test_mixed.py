"""Arrays with several units, compared with plain JAX in coherent systems."""

import copy
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.linalg
import jax.scipy.linalg as jsl
import numpy as np
import pint
import pytest
from coherent import assert_lawful, numbers
from jax import lax
from jax.flatten_util import ravel_pytree
from tolerance import assert_near

import quax
import quax.numpy as qnp
import quax_units
from quax_units import Quantity as Q

COVARIANCE = [["m^2", "m^2/s"], ["m^2/s", "m^2/s^2"]]
SAMPLES = np.random.default_rng(0).normal(size=(5, 2))
# Typed in units that are far from coherent, so that every conversion counts.
NAMES = {
    "x": Q(200, "cm"),
    "v": Q(10.8, "km/h"),
    "t": Q(500, "ms"),
    "k": Q(3600, "1/min^2"),
    "y": Q([2, 3], ["m", "m/s"]).to(["mm", "km/h"]),
    "P": Q([[4, 1], [1, 3]], COVARIANCE).to(
        [["km^2", "cm*m/s"], ["m^2/h", "ft^2/s^2"]]
    ),
    "T": Q(np.arange(1, 6) / 60, "min"),
    "X": Q([100, 300, 400, 700, 900], "cm"),
    "Y": Q(SAMPLES, ["m", "m/s"]).to(["km", "cm/s"]),
    "c": Q([2, 3], "mol/m^3").to("mmol/L"),
    "rates": Q([1, 2], ["1/s", "m^3/mol/s"]).to(["1/min", "L/mol/s"]),
}
NU = np.array([[1, 0], [1, 1]])
H = jnp.array([[1.0, 0.0]])
EAGER_AND_JIT = pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit], ids=["eager", "jit"]
)


def transition(t):
    return jnp.array([[1, t], [0, 1]])


def oscillator(k):
    return jnp.array([[0, 1], [-k, 0]])


def kalman(y, P, t, positions, H=None):
    H = jnp.array([[1.0, 0.0]]) if H is None else H

    def step(carry, z):
        F = transition(t)
        y, P = F @ carry[0], F @ carry[1] @ F.T
        K = jnp.linalg.solve(H @ P @ H.T + positions[0] ** 2, H @ P).T
        return (y + K @ (z - H @ y), (jnp.eye(2) - K @ H) @ P), y

    return lax.scan(step, (y, P), positions)


def distance(y, P):
    return y @ jnp.linalg.solve(P, y)


def program(text):
    return lambda names: eval(
        text, {**globals(), **names, "ravel_pytree": ravel_pytree}
    )


WORKS = """
jnp.array([x, v]), jnp.stack([y, 2 * y], 1), jnp.concatenate([y, T]), jnp.append(y, t)
y[0], y[-1], tuple(y), Y[1:, ::-1], P[0], P[:, 1], P[1, 0], jnp.split(y, 2)
y.at[0].set(2 * x).at[1].add(v), y.at[1].set(0), y.at[:].multiply(2), Y.at[2].max(y)
y.at[np.array([1, 1, 7])].add(v), P.at[0, 1].subtract(x * v), y.at[::-1].set(y[::-1])
Y[jnp.argmax(X)], Y.at[jnp.argmin(X)].set(y), Y[jnp.argsort(-X), 1]
Y.at[jnp.argmax(X), 0].set(x), Y[jnp.argmax(X), 1], Y.at[jnp.argsort(X)[:2], 1].add(v)
lax.fori_loop(0, 3, lambda i, b: b.at[i, 0].set(x).at[i, 1].set(v), jnp.zeros((4, 2)))
lax.dynamic_slice(y, (1,), (1,)), lax.dynamic_update_slice(y, v[None], (5,))
jnp.zeros(2).at[0].set(v).at[1].set(v / t), jnp.zeros(3).at[0].set(x / x).at[1].set(v)
jnp.array([[0, 1], [-k, -k * t]]), jnp.eye(2) + t * oscillator(k), jnp.diag(y**2)
jnp.array([[jnp.cos(t / t), 0], [0, t]]) @ jnp.array([x, v]) + jnp.array([x, x])
jnp.array([x, 0]) + jnp.array([0, v]), jnp.array([x, 0])[1] + t
jnp.block([[P, jnp.zeros((2, 1))], [jnp.zeros((1, 2)), t[None, None]]])
P.T.reshape(-1), Y.reshape(2, 5), Y.reshape(5, 1, 2), jnp.tile(y, 2), jnp.pad(y, 1)
jnp.roll(y, 1), y[np.array([1, 1, 0])], jnp.diagonal(P), jnp.triu(P), jnp.kron(y, y)
ravel_pytree((x, [v, t]))[0], (lambda flat, back: back(2 * flat))(*ravel_pytree((x, v)))
jnp.where(Y > 0, Y, 0), y < 2 * y, jnp.maximum(Y, 0), abs(Y), jnp.clip(Y, -y / 4, y / 4)
jnp.where(Y > 0, Y, -jnp.inf).max(0), jnp.sqrt(y), 1 / y, y / y, Y - y, y % (0.3 * y)
jnp.isclose(y, 1.1 * y), jnp.allclose(P, P.T), jnp.hypot(Y, y), jnp.nan_to_num(y)
Y.mean(0), Y.std(0), jnp.median(Y, 0), Y.cumsum(0), jnp.sort(Y, 0), Y.argmax(0)
jnp.prod(y), jnp.cumprod(y), jnp.prod(Y, 0), x ** np.arange(3), y ** np.array([2, -0.5])
rates * jnp.prod(c**NU, axis=1)
jnp.outer(y, y), transition(t) @ y, jnp.einsum("i,ij,j", y, jnp.linalg.inv(P), y)
jnp.linalg.solve(P, y), jnp.linalg.solve(P, Y.T), jnp.linalg.inv(P), jnp.linalg.det(P)
jnp.linalg.solve(jnp.diag(jnp.array([t, 2 * t])), y), jnp.linalg.inv(jnp.diag(y))
jnp.linalg.det(jnp.kron(P, P)), jnp.linalg.inv(jnp.kron(P, transition(t)))
jnp.linalg.cholesky(P), jsl.cho_solve(jsl.cho_factor(P), y), jsl.solve(P, y, assume_a="pos")
jsl.solve_triangular(transition(t), y), jsl.solve_triangular(P, y, trans=1)
jnp.sort(jnp.linalg.eigvals(jnp.array([[0, 1], [k, -k * t]])).real)
jnp.linalg.matrix_power(transition(t), 3), jnp.linalg.matrix_power(transition(t), -2)
jsl.expm(2 * t * oscillator(k)) @ jnp.array([x, 0 * v]), jsl.expm(t * jnp.eye(2, k=1))
jnp.polyfit(T, X, 1), jnp.polyfit(T, X, 2, cov=True), jnp.polyval(jnp.polyfit(T, X, 1), T)
jnp.linalg.lstsq(jnp.stack([T, jnp.ones(5)], 1), X)[:3]
jnp.linalg.lstsq(Y, jnp.stack([T, T * T / t]).T)[:2]
jnp.cov(Y.T), jnp.corrcoef(Y, rowvar=False), jnp.linspace(y, 2 * y, 3)
kalman(y, P, t, X)
kalman(y, P, t, X, H)
kalman(jnp.array([x, 0.0]), jnp.diag(y**2), t, X), kalman(jnp.zeros(2), P, t, X)[0]
lax.cond(x > 0, lambda: jnp.array([0.0, -v]), lambda: y), lax.cond(x < 0, jnp.zeros_like, abs, y)
lax.scan(lambda c, row: (c + row, c), jnp.zeros(2), Y), lax.map(jnp.diag, jnp.pad(Y, ((1, 1), (0, 0))))
lax.fori_loop(0, 5, lambda i, b: b.at[i].set(i * y), jnp.zeros((5, 2)))
lax.fori_loop(0, 3, lambda _, b: jnp.append(b[1:], x), jnp.zeros(12))
lax.scan(lambda c, _: (c + t * jnp.array([c[1], v / t]), c), jnp.zeros(2), length=4)
jnp.linalg.solve(1j / t * jnp.eye(2) - oscillator(k), y)
lax.while_loop(lambda s: s[0] < 5 * x, lambda s: transition(t) @ s, y)
jax.vmap(lambda s: transition(t) @ s)(Y), jax.vmap(jnp.square)(y), jax.vmap(distance, (0, None))(Y, P)
jax.vmap(lambda s: jsl.expm(s * oscillator(k)), out_axes=1)(T[:2])
jax.vmap(jnp.linalg.det)(jnp.stack([P, 2 * P])), jax.vmap(jnp.hypot)(Y, 2 * Y)
jax.grad(lambda y: y[0] + y[1] * t)(y), jax.grad(distance, (0, 1))(y, P)
jax.jacfwd(lambda y: y[0] * y[1])(y), jax.jacrev(jnp.square)(y), jax.hessian(distance)(y, P)
jax.grad(lambda P: kalman(y, P, t, X)[0][0][0])(P)
jax.nn.relu(transition(-t)), eqx.error_if(transition(t), t < 0, ""), jax.checkpoint(jnp.diag)(y)
""".strip().splitlines()  # noqa: E501


@pytest.mark.sweep
@pytest.mark.parametrize("text", WORKS)
def test_is_the_plain_program(text):
    wrap = jax.jit if WORKS.index(text) % 2 else lambda f: f
    fn = program(text)
    assert_lawful(wrap(quax.quaxify(fn))(NAMES), jax.jit(fn), NAMES)


@pytest.mark.parametrize(
    "text, message",
    [
        ("y.sum()", "entry 0 is in mm and entry 1 in km/h"),
        ("jnp.sort(y)", "entry 0 is in mm and entry 1 in km/h"),
        ("jnp.argmax(y)", "entry 0 is in mm and entry 1 in km/h"),
        ("jnp.linalg.norm(y)", "entry 0 is in mm² and entry 1"),
        ("jnp.trace(P)", r"entry \[0, 0\] is in km² and entry \[1, 1\]"),
        ("y[jnp.argmax(X)]", "not a constant.*entry 0 is in mm"),
        ("y.at[jnp.argmax(X)].set(x)", "not a constant.*entry 0 is in mm"),
        ("y.at[0].set(t)", "entry 0.*mm and ms"),
        ("X.at[0].set(t)", "cm and ms"),
        ("jnp.zeros(2).at[0].set(x).at[0].set(t)", "cm and ms"),
        ("y + y[::-1]", "entry 0.*mm and km/h"),
        ("y + x", "entry 1.*km/h and cm"),
        ("y + 1", "entry 0"),
        ("jnp.where(y > 0, y, y[::-1])", "entry 0"),
        ("jnp.where(np.array([True, False]), x, t)", "ms and cm"),
        ("X + np.zeros(5)", "cm and dimensionless"),
        ("jnp.exp(y)", "entry 0 is in mm"),
        ("y @ y", "mm × mm.*km/h × km/h"),
        ("P @ y", "at entry"),
        ("lax.scan(lambda c, e: (c, e), 0.0, y)", "entry 0 is in mm, and entry 1"),
        ("lax.fori_loop(0, 2, lambda _, s: s[::-1], y)", "entry 0"),
        ("jnp.linalg.inv(jnp.array([[x, x], [x, t]]))", r"Entry \[1, 1\] is in ms"),
        ("jnp.linalg.solve(P, y[::-1])", "at entry"),
        ("jnp.linalg.cholesky(P.at[1, 0].get() * transition(t).T)", r"entry \[1, 0\]"),
        ("jsl.expm(P)", r"Entry \[0, 0\]"),
        ("jsl.expm(oscillator(k))", r"r\[i\] / r\[j\]"),
        ("jnp.linalg.eigvals(P)", r"Entry \[., .\]"),
        ("jnp.linalg.eig(oscillator(k))", "entry"),
        ("jnp.linalg.svd(P)", "entry"),
        ("jnp.linalg.lstsq(Y.T, X[:2])", "entry"),
        ("jnp.linalg.lstsq(Y[:1], X[:1])", "least norm"),
        ("jnp.linalg.lstsq(Y, X)[3] * 2", "singular values"),
    ],
)
def test_refuses_and_names_the_entries(text, message):
    with pytest.raises(pint.DimensionalityError, match=message):
        jax.eval_shape(quax.quaxify(program(text)), NAMES)


def test_outside_quaxify():
    def fn(np, y, P, t):
        F = np.eye(2) + t * np.array([[0, 1], [-1 / t**2, 0]])
        position, velocity = F @ y
        K = np.linalg.solve(P, np.array([position, velocity]))
        return position, velocity, K, F @ P @ F.T, np.outer(y, y)[1], H @ P

    args = [NAMES[name] for name in "yPt"]
    assert_lawful(fn(qnp, *args), lambda *xs: fn(jnp, *xs), *args)


def test_results_of_one_unit_are_ordinary():
    y = Q([2, 3], ["m", "m/s"])
    assert y[0].units == pint.Unit("m")
    assert (y * Q([1, 1], ["", "s"])).units == pint.Unit("m")
    assert isinstance(y / y, jax.Array)
    assert qnp.array([Q(1, "km"), Q(1, "m")]).magnitude.tolist() == [1000, 1]
    assert qnp.array([Q(1, "km"), 0]).units == pint.Unit("km")
    assert qnp.diag(y)[0].units == pint.Unit("m")
    assert isinstance(qnp.diag(y)[0, 1], jax.Array)
    assert jax.tree.structure(Q([1, 2], ["m", "m"])) == jax.tree.structure(Q(1, "m"))


def test_interface():
    y = Q([1.5, 0.0], ["km", "m/s"])
    assert repr(y) == "Quantity([1.5, 0. ], ['km', 'm/s'])"
    assert f"{y:.1f~P}" == "[1.5 km, 0.0 m/s]"
    assert y.units == [pint.Unit("km"), pint.Unit("m/s")]
    assert Q(y.magnitude, y.units).m_as(["m", "km/h"]).tolist() == [1500, 0]
    assert y.to_base_units().magnitude.tolist() == [1500, 0]
    assert y.is_compatible_with(["ft", "knot"]) and not y.is_compatible_with("m")
    assert not y.dimensionless and not y.check("[length]")
    assert Q([1, 1], ["km", "m"]).m_as("m").tolist() == [1000, 1]
    assert Q([1, 1], "m").m_as(["km", "mm"]).tolist() == pytest.approx([0.001, 1000])
    assert Q(1, [["m"], ["s"]]).shape == (2, 1)
    assert_near(np.asarray(Q([50, 3], ["%", "rad"])), [0.5, 3])
    inside = lambda y: quax_units.magnitude(quax_units.convert(y, ["m", "m/h"]), y_in)
    y_in = ["cm", "m/s"]
    assert jax.jit(quax.quaxify(inside))(y).tolist() == [150000, 0]
    assert "..." in repr(Q(np.ones(2000), ["m", "s"] * 1000))
    for refused in (y.to_pint, lambda: y.dimensionality, lambda: np.asarray(y)):
        with pytest.raises(pint.DimensionalityError, match="km"):
            refused()
    with pytest.raises(pint.DimensionalityError, match="entry 1"):
        y.to("m")


@pytest.mark.parametrize(
    "units, error, message",
    [
        (["m", "s", "kg"], ValueError, r"shape \(3,\).*shape \(2,\)"),
        (["m", "m", "m"], ValueError, r"shape \(3,\).*shape \(2,\)"),
        ([], ValueError, r"shape \(0,\)"),
        ([["m", "s"], ["m"]], ValueError, "equal length"),
        (["m", 3], TypeError, "must be a string"),
        (["m", "sekond"], pint.UndefinedUnitError, "second"),
        (["m", "dBm"], ValueError, "logarithmic"),
    ],
)
def test_bad_lists(units, error, message):
    y = Q([1, 2], ["m", "s"])
    for use in (lambda u: Q([1, 2], u), y.to, lambda u: quax_units.convert(y, u)):
        with pytest.raises(error, match=message):
            use(units)


def test_temperatures():
    state = Q([[20, 1], [30, 3]], ["degC", "mol/L"])
    assert_near(
        (Q([280, 1], ["K", "mol/L"]) - state).m_as(["K", "mol/L"])[0], [-13.15, 0], 1e-5
    )
    assert_near(
        (state + Q([9, 0], ["delta_degF", None])).m_as(["degC", "mol/L"])[0], [25, 1]
    )
    assert_near(state.mean(0).m_as(["degC", "mol/L"]), [25, 2], 1e-5)
    assert_near(state.max(0).m_as(["degF", "mol/L"]), [86, 3], 1e-6)
    twice = lambda s: jnp.zeros(2).at[np.array([0, 0, 1])].add(s[np.array([0, 0, 1])])
    for refused in (
        lambda: quax.quaxify(twice)(state[0]),
        lambda: 2 * state,
        lambda: state.sum(0),
        lambda: H @ state,
    ):
        with pytest.raises(pint.OffsetUnitCalculusError):
            refused()


@EAGER_AND_JIT
def test_the_number_stored_for_a_zero_is_never_read(wrap):
    A = qnp.diag(Q([2, 3], ["m", "s"]))
    moved = jax.tree.map(lambda x: x + 7 * (1 - jnp.eye(2)), A)
    fn = lambda A: (A @ jnp.ones(2), A[0, 1], jnp.linalg.inv(A), A == 0, A.T, A[0])
    assert_lawful(wrap(quax.quaxify(fn))(moved), fn, A)
    assert moved.m_as([["m"], ["s"]]).tolist() == [[2, 0], [0, 3]]
    assert repr(moved) == repr(A)
    total = lambda A: wrap(quax.quaxify(lambda A: A[0].sum()))(A).m_as("m")
    assert jax.grad(total)(moved).magnitude.tolist() == [[1, 0], [0, 0]]
    with pytest.raises(pint.DimensionalityError, match="literal zero"):
        Q([1, 1], "m").to(["m", None])


def test_a_zero_in_a_jax_array_keeps_its_derivative():
    state = qnp.stack([jnp.array(0.0), Q(2, "m"), Q(1, "s")])
    slope = quax_units.grad(lambda s: jnp.sin(s[0]) * s[1])(state)
    assert slope[0].m_as("m") == 2


@pytest.mark.parametrize("name", ["jacfwd", "jacrev"])
def test_derivatives_at_literal_zeros(name):
    def fn(module, y, t):
        driven = lambda y, u: jnp.array([y[1], y[1] / t * jnp.sin(u)])
        turning = lambda s: s[1] * jnp.array([jnp.cos(s[2]), jnp.sin(s[2])])
        spring = lambda y: jnp.array([y[1], -y[0] / t**2])
        derive = getattr(module, name)
        return (
            derive(driven, (0, 1))(y, 0.0),
            derive(lambda u: y * u)(jnp.array([0.0, 1.0])),
            derive(turning)(jnp.array([*y, 0.0])),
            derive(spring)(y * np.array([1, 0])),
        )

    args = NAMES["y"], NAMES["t"]
    ours = quax.quaxify(lambda *xs: fn(quax_units, *xs))(*args)
    assert_lawful(ours, lambda *xs: fn(jax, *xs), *args)
    padded = qnp.array([*args[0], 0.0])
    step = lambda y, t: y[0] + y[1] * t + y[2] * t**2
    outside = getattr(quax_units, name)(step)(padded, args[1])
    assert_lawful(outside, getattr(jax, name)(step), padded, args[1])


def test_units_too_far_apart_for_one_system():
    v, mixing = Q([2, 3, 4], ["eV", "s", "J"]), np.eye(3) + 0.25
    product = lambda v: (jnp.outer(v, 1 / v) * mixing) @ v
    assert_near(quax.quaxify(product)(v).m_as(v.units), [3.5, 5.25, 7], rtol=1e-5)
    with pytest.raises(ValueError, match="like size"):
        quax.quaxify(lambda v: jnp.linalg.solve(jnp.outer(v, v) * mixing, v))(v)


def test_a_rule_cannot_differentiate_a_zero_with_no_unit():
    pass_on = jax.custom_vjp(lambda y: y * np.array([1, 0, 1]))
    pass_on.defvjp(lambda y: (pass_on(y), None), lambda _, g: (g,))
    total = lambda y: quax.quaxify(pass_on)(y).magnitude.sum()
    with pytest.raises(pint.DimensionalityError, match="entry 1"):
        jax.grad(total)(Q([1, 2, 3], ["m", "s", "kg"]))


def test_pivots_and_squarings_do_not_depend_on_the_units_typed():
    units = [["m", "m/s"], ["s", ""]]
    A, b = Q([[1e-7, 1], [1, 1]], units), Q([1, 2], ["m", "s"])
    for row in ("fm", "Gm"):
        retyped = A.to([[row, f"{row}/s"], units[1]])
        x = qnp.linalg.solve(retyped, b.to([row, "s"]))
        assert_near(x.m_as(["", "s"]), [1, 1], rtol=1e-5)
    turn = Q([[0, 1e-9], [-1e9, 0]], [[None, "s"], ["1/s", None]])
    assert_near(quax.quaxify(jsl.expm)(turn)[0, 1].m_as("ns"), np.sin(1), rtol=1e-5)


SQUARE = Q([[1, 2], [3, 4]], ["m", "s"])


@pytest.mark.parametrize(
    "fn",
    [
        lambda f: jax.vmap(f, 1)(SQUARE),
        lambda f: jax.vmap(jax.jit(f), -1)(SQUARE),
        lambda f: jax.vmap(f)(SQUARE.T),
        lambda f: jax.vmap(f)(SQUARE[0]),
        lambda f: eqx.filter_vmap(f, in_axes=1)(SQUARE),
        lambda f: lax.map(f, SQUARE.T),
        lambda f: lax.map(f, SQUARE[0]),
        lambda f: f(jax.tree.map(lambda x: x[:, :1], SQUARE)),
    ],
)
def test_slicing_outside_along_an_axis_on_which_units_vary(fn):
    with pytest.raises(pint.DimensionalityError, match="entry 0 is in m"):
        fn(quax.quaxify(lambda x: 2 * x))


def test_slicing_and_stacking_outside_along_other_axes():
    double, expected = quax.quaxify(lambda x: 2 * x), 2 * numbers(SQUARE)
    for out in (
        jax.vmap(double)(SQUARE),
        jax.vmap(jax.jit(double), 1)(SQUARE.T),
        jax.vmap(double, out_axes=1)(SQUARE).T,
        eqx.filter_vmap(double)(SQUARE),
        lax.map(double, SQUARE),
    ):
        assert_near(out.m_as(["m", "s"]), expected)
    with pytest.raises(ValueError, match="out_axes"):
        jax.vmap(lambda x: (x, x), out_axes=(0, 1))(SQUARE)
    scaled = lambda p: quax.quaxify(jnp.multiply)(SQUARE[0], p.sum())
    for moved in (
        lambda: eqx.filter_vmap(double, out_axes=1)(SQUARE),
        lambda: jax.jacrev(scaled)(jnp.ones(2)),
        lambda: jax.jacfwd(scaled)(jnp.ones(2)),
    ):
        with pytest.raises(ValueError, match="leave the units behind"):
            moved()


@pytest.mark.sweep
@pytest.mark.parametrize("side", ["outside", "inside", "in a scan"])
@pytest.mark.parametrize("name", ["jacfwd", "jacrev", "hessian", "grad"])
def test_derivatives(name, side):
    def fn(module, y, P, t):
        vector = lambda y, P: jnp.array([y[1] * distance(y, P), 0]) + y / t
        derive = getattr(module, name)(distance if name == "grad" else vector, (0, 1))
        if side == "in a scan":
            return lax.map(lambda _: derive(y, P), jnp.ones(1))
        return derive(y, P)

    args = [NAMES[name] for name in "yPt"]
    ours = lambda *xs: fn(quax_units, *xs)
    ours = jax.jit(ours if side == "outside" else quax.quaxify(ours))
    assert_lawful(ours(*args), jax.jit(lambda *xs: fn(jax, *xs)), *args, rtol=1e-3)


def test_each_entry_of_a_jacobian_has_its_true_unit():
    y = Q([2, 3], ["m", "m/s"])
    jacobian = quax_units.jacfwd(lambda y: y * y)(y)
    assert jacobian.units == Q(1, [["m", "m*s"], ["m/s^2", "m/s"]]).units
    drift = quax_units.jacfwd(lambda y: jnp.array([y[1], 0]))(y)
    assert_near(numbers((qnp.eye(2) + Q(2, "s") * drift) @ y), [8, 3])


def test_pickles_and_copies():
    for q in (NAMES["P"], qnp.diag(NAMES["y"]), Q([20, 1], ["degC", "%"])):
        for other in (pickle.loads(pickle.dumps(q)), copy.deepcopy(q)):
            assert jax.tree.structure(other) == jax.tree.structure(q)
            assert other.magnitude.tolist() == q.magnitude.tolist()


def test_one_compilation_for_each_list_of_units():
    traces = []
    double = jax.jit(lambda q: traces.append(q) or 2 * q)
    for units in (["m", "s"], ("meter", pint.Unit("s")), np.array([["m", "s"]] * 2)):
        double(Q(np.ones((2, 2)), units))
    assert len(traces) == 1


@EAGER_AND_JIT
def test_zeros_go_from_one_scan_to_the_next(wrap):
    def program(y, t):
        _, matrices = lax.scan(lambda c, _: (c, transition(t)), 0, length=3)
        pull = lambda row, F: (row @ F, None)
        return lax.scan(pull, jnp.array([1.0, 0.0]), matrices)[0] @ y

    assert_near(wrap(quax.quaxify(program))(NAMES["y"], NAMES["t"]).m_as("m"), 6.5)


def test_what_has_no_unit_in_a_mixed_factorisation_cannot_be_used():
    with pytest.raises(TypeError, match="LU"):
        quax.quaxify(lambda a: jax.scipy.linalg.lu_factor(a)[0] * 2)(
            Q([[4, 1], [1, 9]], [["m^2", "m*s"], ["m*s", "s^2"]])
        )
    design = Q([[1, 2], [3, 5], [4, 1]], ["m", "s"])
    singular = qnp.linalg.lstsq(design, Q([1, 2, 3], "kg"))[3]
    with pytest.raises(pint.DimensionalityError, match="singular values"):
        singular * 2


@pytest.mark.parametrize(
    "fn",
    [
        jnp.linalg.det,
        lambda a: jax.scipy.linalg.expm(a)[0, 0],
        lambda a: jnp.linalg.eigvals(a).real.max(),
    ],
)
def test_grad_differentiates_functions_of_a_mixed_matrix(fn):
    numbers = jnp.array([[0.5, 0.2], [0.3, 0.1]])
    got = quax_units.grad(fn)(Q(numbers, [["", "s"], ["1/s", ""]]))
    got = got.m_as([["", "1/s"], ["s", ""]])
    np.testing.assert_allclose(got, jax.grad(fn)(numbers), rtol=1e-4)
