"""`quax_units.optax.scaled` against optax on numbers that were scaled in advance."""

import jax
import jax.numpy as jnp
import optax
import pint
import pytest
from tolerance import assert_near

import quax
import quax_units
from quax_units import Quantity as Q
from quax_units.optax import scaled

SCALES = {"x": Q(100, "m"), "warmth": Q(10, "K"), "gain": 2.0}
LOSS_SCALE = Q(5, "J")


def loss(p):
    warmth = (quax_units.convert(p["warmth"], "K") - Q(280, "K")) / Q(10, "K")
    return Q(1, "mN/m") * jnp.sum(p["x"] ** 2) + Q(1, "J") * (warmth - p["gain"]) ** 2


def scaled_loss(p):
    return (
        1e-3 * jnp.sum((100 * p["x"]) ** 2) + (p["warmth"] - 28 - 2 * p["gain"]) ** 2
    ) / 5


def fit(optimizer, value_and_grad, fn, params):
    @jax.jit
    def step(params, state):
        value, grads = value_and_grad(fn)(params)
        updates, state = optimizer.update(
            grads, state, params, value=value, grad=grads, value_fn=fn
        )
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for _ in range(3):
        params, state = step(params, state)
    return params


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1)),
        optax.adamw(0.1, weight_decay=0.01),
        optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5)),
    ],
    ids=["clipped sgd", "adamw", "line search"],
)
def test_the_steps_are_the_same_in_any_units(optimizer):
    numbers = {
        "x": jnp.array([1.0, -2.0]),
        "warmth": jnp.array(30.0),
        "gain": jnp.array(0.25),
    }
    expected = fit(optimizer, jax.value_and_grad, scaled_loss, numbers)
    for length, temperature in [("km", "degF"), ("mm", "K")]:
        start = {
            "x": Q([100, -200], "m").to(length),
            "warmth": Q(300, "K").to(temperature),
            "gain": jnp.array(0.5),
        }
        end = fit(
            scaled(optimizer, SCALES, LOSS_SCALE),
            quax_units.value_and_grad,
            loss,
            start,
        )
        assert end["x"].units == pint.Unit(length)
        assert_near(end["x"].m_as("hm"), expected["x"], 1e-4, 1e-5)
        assert_near(end["warmth"].m_as("daK"), expected["warmth"], 1e-5)
        assert_near(end["gain"] / 2, expected["gain"], 1e-3)


def test_one_scale_may_cover_a_subtree():
    params = [Q(1, "km"), Q(1, "m")]
    sgd = scaled(optax.sgd(1.0), Q(2, "m"), Q(1, "J"))
    updates, _ = sgd.update([Q(1, "N"), Q(1, "kN")], sgd.init(params))
    assert_near(jax.tree.leaves(updates), [-0.004, -4000], rtol=1e-6, of_largest=0)


def test_bad_input():
    x = Q(1, "km")
    make = lambda scales: scaled(optax.sgd(1.0), scales, Q(1, "m^2"))
    with pytest.raises(pint.DimensionalityError, match="scale of params"):
        make(1.0).init(x)
    with pytest.raises(ValueError, match="positive"):
        make(Q(0, "m")).init(x)
    with pytest.raises(ValueError, match="pytree like `params`"):
        make([x, x]).init({"x": x})
    sgd = scaled(optax.sgd(1.0), x, Q(1, "J"))
    with pytest.raises(pint.DimensionalityError, match="quax_units.grad"):
        sgd.update(jax.grad(lambda x: x.magnitude)(x), sgd.init(x))


def spring_energy(x, stiffness):
    return 0.5 * stiffness * jnp.sum(x**2)


def test_optax_steps_a_gradient_that_wears_the_primals_unit():
    x, stiffness = Q([1, 2], "m"), Q(4, "N/m")
    gradient = jax.grad(lambda x: quax.quaxify(spring_energy)(x, stiffness).m_as("J"))(
        x
    )
    assert gradient.units == x.units
    assert_near(gradient.magnitude, [4, 8])

    sgd = optax.sgd(0.125)
    updates, _ = sgd.update(gradient, sgd.init(x))
    assert_near(optax.apply_updates(x, updates).m_as("m"), [0.5, 1])

    adam = optax.adam(0.25)
    updates, _ = adam.update(gradient, adam.init(x))
    stepped = optax.apply_updates(x, updates)
    assert_near(stepped.m_as("m"), [0.75, 1.75], rtol=1e-5)


@pytest.mark.parametrize("unit", ["degC", "degF"])
def test_a_gradient_in_a_temperature_scale_is_refused(unit):
    x, sgd = Q(30, "degC").to(unit), scaled(optax.sgd(0.1), Q(1, "K"), Q(1, "K^2"))
    loss = lambda x: (x - Q(20, "degC")) ** 2
    wrong = jax.grad(lambda x: quax.quaxify(loss)(x).m_as("K^2"))(x)
    with pytest.raises(pint.DimensionalityError, match="quax_units.grad"):
        sgd.update(wrong, sgd.init(x))
    updates, _ = sgd.update(quax_units.grad(loss)(x), sgd.init(x))
    assert_near(optax.apply_updates(x, updates).m_as("degC"), 28, rtol=1e-5)


@pytest.mark.parametrize("unit", ["deg", "%", ["deg", "%"]])
def test_a_dimensionless_gradient_from_jax_grad_is_refused(unit):
    x, sgd = Q([30, 60], unit), scaled(optax.sgd(1.0), Q(1, "rad"), 1.0)
    loss = lambda x: jnp.sum(jnp.sin(x))
    with pytest.raises(pint.DimensionalityError, match="quax_units.grad"):
        sgd.update(jax.grad(quax.quaxify(loss))(x), sgd.init(x))
    updates, _ = sgd.update(quax_units.grad(loss)(x), sgd.init(x))
    assert_near(updates.m_as(""), -jnp.cos(x.m_as("")), rtol=1e-5)
