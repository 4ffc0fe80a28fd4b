"""optimistix with units, against closed forms and scipy."""

import runpy

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optax
import optimistix as optx
import pint
import pytest
import scipy.linalg
import scipy.optimize
from coherent import numbers
from tolerance import assert_near

import quax
import quax_units
from quax_units import Quantity as Q
from quax_units.diffrax import diffeqsolve
from quax_units.optax import scaled
from quax_units.optimistix import fixed_point, least_squares, minimise, root_find

NEWTON, LM = optx.Newton(1e-5, 1e-5), optx.LevenbergMarquardt(1e-5, 1e-5)
SIDES = pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, quax.quaxify], ids=["eager", "jit", "quaxify"]
)


@pytest.mark.parametrize("unit", ["m", "nm", "km"])
def test_least_squares_weighs_a_metre_as_a_metre(unit):
    gaps = lambda x, _: (x - Q(1, "m"), x - Q(300, "cm"))
    value = least_squares(gaps, LM, Q(5, "m").to(unit)).value
    assert value.units == pint.Unit(unit)
    assert_near(value.m_as("m"), 2, rtol=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("unit", ["m", "mm"])
@pytest.mark.parametrize(("offset", "x64"), [(0, False), (1e4, False), (1e9, True)])
def test_a_constant_does_not_move_the_minimum(offset, x64, unit):
    with jax.enable_x64(x64):
        start, gap = Q(1, "m").to(unit), lambda x: x - Q(2, "m")
        energy = lambda x, _: Q(offset, "J") + Q(1, "J/m^2") * gap(x) ** 2
        found = minimise(energy, optx.BFGS(1e-5, 1e-5), start).value
        assert_near(found.m_as("m"), 2, rtol=0.02)
        found = least_squares(lambda x, _: (gap(x), Q(offset**0.5, "m")), LM, start)
        assert_near(found.value.m_as("m"), 2, rtol=0.02)


def test_residuals_of_several_dimensions_need_weights():
    gaps = lambda x, t: jnp.array([x - Q(1, "m"), x / t - Q(3, "m/s")])
    with pytest.raises(pint.DimensionalityError, match="value_scales"):
        least_squares(gaps, LM, Q(5, "m"), Q(1, "s"))
    weights = Q([100, 1.8], ["cm", "km/h"])
    value = least_squares(gaps, LM, Q(5, "m"), Q(1, "s"), value_scales=weights).value
    assert_near(value.m_as("m"), (1 + 4 * 3) / 5, rtol=1e-4)


def circuit(y, source):
    """A voltage and a current, for a resistor and a square-law device in series."""
    return jnp.array(
        [source - y[0] - Q(2, "kohm") * y[1], y[1] - y[0] ** 2 * Q(1, "mA/V^2")]
    )


@pytest.mark.sweep
@SIDES
def test_root_of_a_mixed_array_and_its_derivative(wrap):
    start = Q([2000, 4], ["mV", "mA"])  # The second equation holds here.
    solve = lambda source: root_find(circuit, NEWTON, start, source).value
    assert_near(wrap(solve)(Q(3, "V")).m_as(["V", "mA"]), [1, 1], rtol=1e-4)
    slopes = wrap(quax_units.jacrev(solve))(Q(3, "V"))
    assert_near(slopes.m_as(["", "mA/V"]), [1 / 5, 2 / 5], rtol=1e-3)


def test_batches_aux_and_tags():
    fn = lambda y, source: (circuit(y, source), y[0] * y[1])
    tags = frozenset({lineax.symmetric_tag})  # Not so once it is scaled.
    solve = lambda v: root_find(
        fn, NEWTON, Q([2, 1], ["V", "mA"]), v, has_aux=True, tags=tags
    )
    powers = jax.vmap(lambda v: solve(v).aux)(Q([3, 10], "V"))
    assert_near(powers.m_as("mW"), [1, 8], rtol=1e-3)
    slope = quax_units.grad(lambda v: solve(v).value[0])(Q(3, "V"))
    assert_near(slope, 1 / 5, rtol=1e-3)


@pytest.mark.parametrize("start", [Q(0, "degC"), Q(50, "degF")])
def test_bounds_and_temperatures(start):
    balance = lambda T, _: (
        Q(5.67e-8, "W/m^2/K^4") * quax_units.convert(T, "K") ** 4 - Q(400, "W/m^2")
    )
    bounds = {"lower": Q(-100, "degC"), "upper": Q(400, "K")}
    value = root_find(balance, optx.Bisection(1e-5, 1e-5), start, options=bounds).value
    assert value.units == start.units
    assert_near(value.m_as("K"), (400 / 5.67e-8) ** 0.25, rtol=1e-4)
    with pytest.raises(pint.DimensionalityError, match="bound"):
        root_find(balance, NEWTON, start, options={"lower": 200.0})


@SIDES
def test_a_bound_on_degrees_needs_a_unit(wrap):
    def solve(start, upper):
        gap = lambda x, _: jnp.sin(x) - 0.5
        return root_find(gap, NEWTON, start, options={"lower": 0, "upper": upper}).value

    assert_near(wrap(solve)(Q(10, "deg"), Q(90, "deg")).m_as("deg"), 30, rtol=1e-4)
    with pytest.raises(pint.DimensionalityError, match="bound, a bare number"):
        wrap(solve)(Q(10, "deg"), 90.0)


@pytest.mark.sweep
@SIDES
def test_minimum_and_fixed_point(wrap):
    def pair(r, depth):
        ratio = (Q(3.4, "angstrom") / r["gap"]) ** 6
        return 4 * depth * (ratio**2 - ratio)

    solve = lambda depth: (
        minimise(pair, optx.BFGS(1e-5, 1e-5), {"gap": Q(4e-10, "m")}, depth).value
    )
    assert_near(
        wrap(solve)(Q(1.65e-21, "J"))["gap"].m_as("nm"), 0.34 * 2 ** (1 / 6), 1e-3
    )
    heron = lambda x, area: (x + area / x) / 2
    solver = optx.FixedPointIteration(1e-5, 1e-5)
    side = wrap(lambda area: fixed_point(heron, solver, Q(1, "km"), area).value)
    assert_near(wrap(side)(Q(4, "hectare")).m_as("m"), 200, rtol=1e-4)


def test_a_start_at_zero():
    gap = lambda x, _: x - Q([1, 2], "nm")
    with pytest.raises(ValueError, match="starts at zero.*`scales`"):
        root_find(gap, NEWTON, Q([0, 0], "m"))
    with pytest.raises(ValueError, match="hardly change.*`scales`"):
        least_squares(gap, LM, Q([1, 1], "ym"))
    with pytest.raises(ValueError, match="positive"):
        root_find(gap, NEWTON, Q([0, 0], "m"), scales=Q(0, "m"))
    for start, scales in [(Q([0, 0], "m"), Q(1, "nm")), (Q([0, 5], "nm"), None)]:
        assert_near(
            root_find(gap, NEWTON, start, scales=scales).value.m_as("nm"), [1, 2], 1e-4
        )
    assert_near(root_find(lambda x, _: (x - 2) * Q(1, "m"), NEWTON, 0.0).value, 2, 1e-4)


@pytest.mark.sweep
def test_drug_model(repository, tmp_path):
    example = runpy.run_path(str(repository / "docs/examples/fit_drug.py"))
    samples, best, covariance = example["main"](tmp_path / "picture.png")
    hours, data = (
        np.array(example["TIMES"].m_as("h"), float),
        np.array(samples.m_as("mg/L"), float),
    )

    def model(hours, v1, v2, clearance, flow):
        rates = np.array(
            [[-(clearance + flow) / v1, flow / v2], [flow / v1, -flow / v2]]
        )
        return np.array([scipy.linalg.expm(rates * t)[0, 0] * 500 / v1 for t in hours])

    theirs, spread = scipy.optimize.curve_fit(
        model, hours, data, [20, 20, 10, 10], 0.05 * data, absolute_sigma=True
    )
    units = example["UNITS"]
    assert_near(best.m_as(units), theirs, rtol=2e-3)
    products = [[f"({a}) * ({b})" for b in units] for a in units]
    assert_near(covariance.m_as(products), spread, rtol=1e-2, of_largest=1e-3)


def test_gradient_of_a_norm_with_a_guard():
    slope = quax.quaxify(jax.grad(optx.rms_norm))
    assert_near(slope(Q([3, 4], "km")), np.array([0.6, 0.8]) / 2**0.5)
    assert_near(slope(Q([0, 0], "km")), [0, 0])
    assert_near(
        quax_units.grad(optx.rms_norm)(Q([3, 4], "km")), np.array([0.6, 0.8]) / 2**0.5
    )


@pytest.mark.sweep
def test_gradient_through_a_steady_state():
    def steady(supply):
        term = diffrax.ODETerm(lambda t, y, supply: supply - y / Q(2, "s"))
        event = diffrax.Event(
            diffrax.steady_state_event(Q(1e-5, "1/s"), Q(1e-5, "m/s"), optx.rms_norm)
        )
        return diffeqsolve(
            term,
            diffrax.Heun(),
            0,
            Q(100, "s"),
            Q(0.5, "s"),
            Q([0, 1], "m"),
            supply,
            event=event,
        ).ys[-1, 0]

    assert_near(quax_units.grad(steady)(Q(3, "m/s")).m_as("s"), 2, rtol=1e-3)


def test_cubic_interpolation():
    def fn(ts, ys, t):
        path = diffrax.CubicInterpolation(
            ts, diffrax.backward_hermite_coefficients(ts, ys)
        )
        return path.evaluate(t), path.derivative(t)

    args = Q([0, 1, 2, 4], "min"), Q([[1, 0], [3, 1], [2, 5], [0, 2]], "km"), Q(90, "s")
    expected = fn(*(jnp.asarray(numbers(x)) for x in args))
    for ours, theirs in zip(quax.quaxify(fn)(*args), expected):
        assert_near(numbers(ours), theirs, rtol=1e-4)


def test_gradient_of_an_equinox_model():
    mlp = eqx.nn.MLP(2, "scalar", 4, 1, key=jax.random.key(0))
    loss = lambda model, x, unit: model(x / unit) ** 2 * unit
    ours = quax_units.grad(loss)(mlp, Q([100, 200], "cm"), Q(1, "m"))
    theirs = eqx.filter_grad(loss)(mlp, jnp.array([1.0, 2.0]), 1.0)
    assert ours.activation is None
    assert_near(ours.layers[0].weight.m_as("m"), theirs.layers[0].weight, rtol=1e-5)
    with pytest.raises(TypeError, match="int"):
        quax_units.grad(lambda p: p["k"] * Q(1, "m"))({"k": 2})


@pytest.mark.parametrize("name", ["grad", "jacfwd", "hessian"])
def test_derivative_at_zeros_inside_quaxify(name):
    energy = lambda d, x: jnp.sum((d - x) ** 2 * x)
    fn = lambda module, x: getattr(module, name)(energy)(jnp.zeros_like(x), x)
    ours = quax.quaxify(lambda x: fn(quax_units, x))(Q([100, 200], "cm"))
    unit = "m" if name == "hessian" else "m^2"
    assert_near(ours.m_as(unit), fn(jax, jnp.array([1.0, 2.0])), rtol=1e-5)


@pytest.mark.sweep
def test_lbfgs_with_extra_arguments_and_its_saved_gradient():
    def loss(x, target):
        return jnp.sum((x - target) ** 2 * np.array([1, 5]))

    def steps(optimiser, x, target, wrap):
        state = optimiser.init(x)
        for _ in range(3):
            saved = wrap(optax.value_and_grad_from_state(loss))
            value, gradient = saved(x, target, state=state)
            updates, state = optimiser.update(
                gradient,
                state,
                x,
                value=value,
                grad=gradient,
                value_fn=loss,
                target=target,
            )
            x = optax.apply_updates(x, updates)
        return x

    expected = steps(
        optax.lbfgs(), jnp.array([4.0, -3.0]), jnp.array([1.0, 2.0]), lambda f: f
    )
    optimiser = scaled(optax.lbfgs(), Q(1, "m"), Q(1, "m^2"))
    ours = steps(optimiser, Q([400, -300], "cm"), Q([1, 2], "m"), quax.quaxify)
    assert_near(ours.m_as("m"), expected, rtol=1e-3)
    optimiser = scaled(optax.lbfgs(), 100.0, 1e4)
    plain = steps(
        optimiser, jnp.array([400.0, -300.0]), jnp.array([100.0, 200.0]), lambda f: f
    )
    assert_near(plain / 100, expected, rtol=1e-3)


@SIDES
def test_maximum_likelihood(wrap):
    def cost(p, data):
        return -jax.scipy.stats.norm.logpdf(data, *p).sum()

    fit = lambda p, data: minimise(cost, optx.BFGS(1e-5, 1e-5), p, data).value
    mean, width = wrap(fit)((Q(2, "km"), Q(900, "m")), Q([1, 2, 4], "km"))
    assert_near(mean.m_as("km"), np.mean([1, 2, 4]), rtol=2e-3)
    assert_near(width.m_as("km"), np.std([1, 2, 4]), rtol=2e-3)
