"""astropy's quantities are converted or refused, and never read as bare numbers."""

import contextlib
import pickle

import astropy.constants as constants
import astropy.units as u
import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from astropy.coordinates import Angle, Distance, SkyCoord
from astropy.table import Column, QTable, Table
from astropy.utils.masked import Masked
from tolerance import assert_near

import quax
import quax.numpy as qnp
import quax_units
from quax_units import Quantity as Q
from quax_units.diffrax import diffeqsolve


@pytest.mark.parametrize(
    "text",
    ["km / s", "Msun", "Jy", "deg", "mas / yr", "erg / (s cm2 AA)", "kpc", "%", "deg_C",
     "1e-17 erg / s", "pix", "ct / s", "G", "a", "ph", "Mbit", "Rsun", "m(1/2)", ""],
)  # fmt: skip
def test_both_ways(text):
    theirs = np.array([1.5, 2.0]) * u.Unit(text)
    ours = pickle.loads(pickle.dumps(Q(theirs)))
    assert_near(ours.to_astropy().to_value(text), [1.5, 2], rtol=1e-6)
    with contextlib.suppress(u.UnitsError):  # Not all of them have a size in SI.
        si = theirs.decompose([u.m, u.s, u.kg, u.A, u.K, u.rad])
        units = " * ".join(f"{b}^({p})" for b, p in zip(si.unit.bases, si.unit.powers))
        assert_near(ours.m_as(units), si.value * si.unit.scale, rtol=1e-6)


def test_names_are_kept():
    flux = Q(2 * u.Jy) * Q(3 * u.Msun)
    assert repr(flux) == "Quantity(6., 'Jy·Msun')"
    assert flux.to_astropy().unit == u.Jy * u.Msun
    assert Q(3 * u.km).units == Q(1, "km").units
    assert_near(Q(1 * u.Msun).to("kg").to(u.Msun).magnitude, 1, 1e-6)
    assert_near(Q(constants.M_sun * 1e12, "Yg").magnitude, 1.98841e21, rtol=1e-5)
    assert_near(Q(2, "furlong").to_astropy().to_value("m"), 402.336, rtol=1e-5)


def test_what_has_no_counterpart():
    for theirs in (3 * u.mag, 3 * u.ABmag, 2 * u.dex(u.m)):
        with pytest.raises(ValueError, match="linear"):
            Q(theirs)
    with pytest.raises(TypeError, match="list of quantities"):
        Q([1 * u.m, 2 * u.km], "m")


def test_operators():
    assert_near((Q(2, "kg") * constants.c**2).m_as("J"), 2 * 299792458**2, rtol=1e-6)
    for total in (
        Q(30, "deg") + 30 * u.deg,
        30 * u.deg + Q(30, "deg"),
        Q(30, "deg") + Angle("30d"),
    ):
        assert_near(total.m_as("deg"), 60)
    for area in (Q(2, "m") * u.km, (1 * u.km) * Q(2, "m"), u.km * Q(2, "m")):
        assert area.m_as("m^2") == 2000
    assert Q(1, "km") > 999 * u.m
    assert quax_units.magnitude(2 * u.km, "m") == 2000


def test_astropy_does_not_take_radians_for_degrees():
    for fn in (
        lambda q: u.Quantity(q, "deg"),
        lambda q: Angle(q, "deg"),
        lambda q: u.Quantity([q], "deg"),
        lambda q: SkyCoord(q, q, unit="deg"),
        lambda q: Column(data=q, unit="deg"),
    ):
        for angle in (Q(90, "deg"), Q(1.57, "rad"), Q(50, "%")):
            with pytest.raises(TypeError, match="to_astropy"):
                fn(angle)


def test_masks_are_not_dropped():
    masked = Masked(np.array([1.0, -999]), mask=[False, True])
    for numbers in (masked, [masked, masked], masked * u.m):
        with pytest.raises(TypeError, match="filled"):
            Q(numbers, "m")


def test_scaled_units():
    unit = u.Unit("1e-17 erg / s")
    power = pickle.loads(pickle.dumps(Q(2, unit)))
    assert_near(power.m_as("W") * 1e24, 2, rtol=1e-6)
    assert_near(power.to_astropy().to_value(unit), 2, rtol=1e-6)
    assert_near(Q(3e-24, "W").m_as(unit), 3, rtol=1e-6)
    assert power.check("[power]") and power.units == Q(1, unit).units
    assert_near(Q([1, 2], [u.km, u.Unit(10 * u.s)]).m_as(["m", "s"]), [1000, 20])


def test_tenths_of_a_degree_celsius_are_a_temperature():
    tenths = u.Unit(0.1 * u.deg_C)
    assert_near(Q(200 * tenths).m_as("K"), 293.15, rtol=1e-6)
    with pytest.raises(ValueError, match="factor in the magnitude"):
        Q(200, tenths)


def test_columns_with_no_unit():
    assert Q(Column([1.0, 2]), "km").m_as("m").tolist() == [1000, 2000]
    assert quax.quaxify(lambda names: str(names[1]))(Column(["a", "b"])) == "b"


def test_equivalencies():
    light = Q(500, "nm")
    assert_near(light.to(u.THz, u.spectral()).magnitude, 599.585, rtol=1e-6)
    assert_near(light.to("eV", equivalencies=u.spectral()).magnitude, 2.47968, 1e-5)
    with pytest.raises(TypeError, match="traced"):
        jax.jit(lambda x: x.to("THz", u.spectral()))(light)


def test_arguments_of_quaxify():
    assert_near(quax.quaxify(jnp.sin)(30 * u.deg), 0.5)
    assert_near(qnp.concatenate([Q([1], "km"), [2] * u.m]).m_as("m"), [1000, 2])
    for table in (QTable, Table):
        column = table({"d": [1, 2] * u.km})["d"]
        assert quax.quaxify(jnp.sum)(column).m_as("m") == 3000
    assert quax.quaxify(jnp.sum)(Table({"n": [1, 2]})["n"]) == 3
    assert quax_units.grad(lambda x: x**2)(3 * u.m).m_as("m") == 6


ANGLES = np.array([30.0, 90.0]) * u.deg
CLOSED_OVER = [
    lambda x: x * ANGLES,
    lambda x: ANGLES * x,
    lambda x: jnp.multiply(x, ANGLES),
    lambda x: jnp.asarray(ANGLES),
    lambda x: jnp.asarray(ANGLES, float),
    lambda x: jnp.array([ANGLES[0], ANGLES[1]]),
    lambda x: jnp.concatenate([ANGLES[:1], ANGLES[1:]]),
    lambda x: jnp.stack([ANGLES, ANGLES])[0],
    lambda x: jnp.where(x > 0, ANGLES, 0),
    lambda x: (0 * x).at[:].set(ANGLES),
    lambda x: jnp.full(2, ANGLES),
    lambda x: jax.lax.mul(x, ANGLES.astype("f4")),
    lambda x: jax.lax.map(lambda y: y, ANGLES),
    lambda x: jax.device_put(ANGLES),
]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["top", "inner jit"])
@pytest.mark.parametrize("index", range(len(CLOSED_OVER)))
def test_closed_over(index, wrap):
    try:
        out = quax.quaxify(lambda x: jnp.sin(wrap(CLOSED_OVER[index])(x)))(jnp.ones(2))
    except TypeError:
        assert index > 0
    else:
        assert_near(out, [0.5, 1])


class Depth(u.Quantity):
    """A subclass that is defined after `quax_units` was imported."""


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, eqx.filter_jit])
@pytest.mark.parametrize(
    "kilometres",
    [[1, 2] * u.km, Distance([1, 2] * u.km), Depth([1, 2], "km"),
     Column([1, 2], unit="km"), [10, 20] * u.Unit(100 * u.m)],
    ids=lambda x: type(x).__name__,
)  # fmt: skip
def test_transformations_keep_the_unit(transform, kilometres):
    total = transform(quax.quaxify(jnp.add))(kilometres, [1, 2] * u.m)
    assert_near(total.m_as("m"), [1001, 2002])


def test_as_a_pytree():
    tree = {"g": constants.g0, "n": Column([1, 2]), "x": (1 + 1e-12) * u.m}
    assert_near(jax.jit(lambda tree: tree["g"])(tree).m_as("m/s^2"), 9.80665)
    assert jax.jit(lambda tree: tree["n"])(tree).tolist() == [1, 2]
    assert jax.tree.leaves(tree)[-1] == 1 + 1e-12
    with pytest.raises(ValueError, match="range of float32"):
        jax.jit(lambda x: x)(1e42 * u.kg)
    with pytest.raises(TypeError):
        jnp.multiply(2, ANGLES)


def test_diffeqsolve():
    term = diffrax.ODETerm(lambda t, y, _: constants.g0 * t)
    solution = diffeqsolve(
        term, diffrax.Heun(), 0, 0.05 * u.min, 1 * u.s, 0 * u.km,
        saveat=diffrax.SaveAt(ts=[1, 3] * u.s),
    )  # fmt: skip
    assert_near(solution.ys.m_as("m"), [9.80665 / 2, 9.80665 * 4.5], rtol=1e-5)
