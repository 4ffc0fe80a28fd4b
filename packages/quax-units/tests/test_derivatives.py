"""Derivatives in true units, against plain JAX on SI magnitudes."""

import jax
import jax.numpy as jnp
import numpy as np
import pint
import pytest
from tolerance import assert_near

import quax
import quax_units as qu
from quax_units import Quantity as Q

MATRIX = np.array([[4, 1, 0, 0], [1, 5, 1, 0], [0, 1, 3, 1], [0, 0, 1, 7.0]])


def close(quantity, expected, unit):
    assert_near(qu.magnitude(quantity, unit), expected, 1e-4, 1e-6)


def energy(body, mass):
    return 0.5 * mass * jnp.sum(body["v"] ** 2) + mass * Q(9.8, "m/s^2") * body["h"]


BODY = {"h": Q(0.002, "km"), "v": Q([3.6, 7.2], "km/h")}
WHERE = pytest.mark.parametrize(
    "wrap",
    [lambda f: f, jax.jit, quax.quaxify, lambda f: quax.quaxify(jax.jit(f))],
    ids=["eager", "jit", "quaxify", "jit inside quaxify"],
)


@WHERE
def test_value_and_grad_of_pytrees(wrap):
    value, (body, mass) = wrap(qu.value_and_grad(energy, (0, -1)))(BODY, Q(2000, "g"))
    close(value, 44.2, "J")
    close(body["h"], 19.6, "N")
    close(body["v"], [2, 4], "kg m/s")
    close(mass, 22.1, "J/kg")


@WHERE
def test_hessian(wrap):
    by_body, (mass_by_body, twice) = wrap(qu.hessian(energy, (0, 1)))(
        BODY, Q(2000, "g")
    )
    close(by_body["v"][0]["v"], 2 * np.eye(2), "kg")
    close(by_body["h"][0]["v"], [0, 0], "kg/s")
    close(by_body["h"][1], 9.8, "m/s^2")
    close(mass_by_body["v"], [1, 2], "m/s")
    close(twice, 0, "J/kg^2")


@pytest.mark.parametrize("derivative", [qu.grad, qu.jacfwd, qu.jacrev])
@WHERE
def test_aux_and_keywords(wrap, derivative):
    fn = lambda x, *, k: (k * x**2, {"twice": 2 * x})
    slope, aux = wrap(derivative(fn, has_aux=True))(Q(3, "cm"), k=Q(1, "N/m"))
    close(slope, 0.06, "N")
    close(aux["twice"], 6, "cm")


def test_derivatives_of_derivatives():
    close(qu.grad(qu.grad(lambda x: x**3))(Q(2, "km")), 12, "km")
    close(qu.jacfwd(qu.grad(lambda x: x**3))(Q(2, "km")), 12, "km")


def test_plain_inputs_and_outputs():
    assert isinstance(qu.grad(lambda x: x**2)(3.0), jax.Array)
    close(qu.grad(lambda k, x: k * x)(3.0, Q(2, "m")), 2, "m")
    close(qu.grad(jnp.sin)(Q(60, "deg")), 0.5, "1/rad")
    close(qu.grad(lambda share: share * Q(2, "m"))(Q(5, "%")), 2, "m")
    slope = qu.grad(lambda x: qu.convert(x, "m"))(Q(1, "km"))
    assert isinstance(slope, jax.Array)
    assert slope == 1


def test_a_function_written_for_quantities():
    close(qu.grad(lambda x: (x**2).m_as("m^2"))(Q(3, "km")), 6000, "1/m")
    with pytest.raises(AttributeError, match="no_such"):
        qu.grad(lambda x: x.no_such)(Q(3, "km"))


@WHERE
def test_temperatures(wrap):
    radiance = lambda t: qu.convert(t, "K") ** 2
    close(wrap(qu.grad(radiance))(Q(80.33, "degF")), 600, "K")


def test_cotangents_pass_through_convert_and_magnitude():
    area = lambda x: qu.magnitude(qu.convert(x, "mm") ** 2, "m^2")
    close(quax.quaxify(jax.grad(area))(Q(3, "km")), 6000, "1/m")


def test_a_custom_jvp_with_grad_outside():
    @jax.custom_jvp
    def total(x, y):
        return x + y

    total.defjvp(lambda primals, tangents: (total(*primals), 7 * tangents[0]))
    in_m = lambda x: quax.quaxify(total)(x, Q(1, "m")).m_as("m")
    close(jax.grad(in_m)(Q(1, "km")), 7000, "km")


@pytest.mark.parametrize(
    ("fn", "unit"),
    [
        (lambda a: jnp.linalg.solve(a, jnp.ones(4)), "1/m^2"),
        (jnp.linalg.inv, "1/m^2"),
        (jnp.linalg.det, "m^3"),
        (jnp.linalg.cholesky, "m^-0.5"),
        (lambda a: jnp.linalg.qr(a)[1], ""),
        (lambda a: jnp.linalg.svd(a)[1], ""),
        (lambda a: jnp.linalg.eigvals(a).real.max(), ""),
        (lambda a: jnp.linalg.eigh(a)[1] ** 2, "1/m"),
        (lambda a: jnp.linalg.lstsq(a[:, :2], jnp.ones(4))[0], "1/m^2"),
    ],
)
def test_linear_algebra(fn, unit):
    first = lambda a: fn(a).ravel()[0]
    expected = jax.grad(first)(jnp.asarray(MATRIX))
    close(qu.grad(first)(Q(100 * MATRIX, "cm")), expected, unit)


def test_bad_requests():
    with pytest.raises(TypeError, match="argnums=1"):
        qu.grad(jnp.sum, 1)(Q(1, "m"))
    with pytest.raises(TypeError, match="scalar"):
        qu.grad(lambda x: x)(Q([1, 2], "m"))
    with pytest.raises(TypeError, match="has_aux"):
        qu.grad(jnp.sum, has_aux=True)(Q(1, "m"))
    with pytest.raises(pint.LogarithmicUnitCalculusError):
        qu.grad(lambda x: qu.convert(x, "W"))(Q(1, "dBm"))


@pytest.mark.parametrize("jacobian", [qu.jacfwd, qu.jacrev])
def test_jacobian_blocks(jacobian):
    fn = lambda x, t: (x / t, x)
    (speed_x, speed_t), (x_x, x_t) = jacobian(fn, (0, 1))(Q(15, "m"), Q(1, "s"))
    assert_near(speed_x.m_as("1/s"), 1, rtol=1e-5)
    assert_near(speed_t.m_as("m/s^2"), -15, rtol=1e-5)
    assert_near(x_t.m_as("m/s"), 0, rtol=1e-5)
    assert isinstance(x_x, jax.Array)
    assert x_x == 1


def test_grad_outside_a_custom_vjp_on_mixed_units():
    add = jax.custom_vjp(lambda x, y: x + y)
    add.defvjp(lambda x, y: (x + y, None), lambda _, g: (g, g))
    in_km = lambda x, y: quax.quaxify(add)(x, y).m_as("km")
    dx, dy = jax.grad(in_km, (0, 1))(Q(1, "km"), Q(1, "m"))
    assert_near(dx.m_as("km"), 1, rtol=1e-5)
    assert_near(dy.m_as("m"), 0.001, rtol=1e-5)


def spring_energy(x, stiffness):
    return 0.5 * stiffness * jnp.sum(x**2)


def test_grad_inside_quaxify_gives_true_units():
    force = quax.quaxify(jax.grad(spring_energy))(Q([100, 200], "cm"), Q(4, "N/m"))
    assert_near(force.m_as("N"), [4, 8], rtol=1e-6)
