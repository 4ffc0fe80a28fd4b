"""pint's registries, contexts and odd units, and the remedies that errors name."""

import math
import pickle

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import pint
import pytest
import scipy.constants
from tolerance import assert_near

import quax
from quax_units import Quantity as Q


@pytest.fixture
def registry():
    before, fresh = pint.get_application_registry().get(), pint.UnitRegistry()
    pint.set_application_registry(fresh)
    yield fresh
    pint.set_application_registry(before)


def test_a_unit_that_is_redefined(registry):
    registry.define("step = 0.7 m")
    old = Q(0.001, "kstep")
    context = pint.Context("tall")
    context.redefine("step = 0.9 m")
    with registry.context(context):
        assert_near(Q(1, "step").m_as("m"), registry.Quantity(1, "step").m_as("m"))
        assert_near(Q(1, "kstep").m_as("m"), 900)
    assert_near(Q(1, "step").m_as("m"), 0.7)
    registry.define("step = 0.8 m")
    assert_near(Q(1, "step").m_as("m"), registry.Quantity(1, "step").m_as("m"))
    assert_near(Q(1, "kstep").m_as("m"), 800)
    assert_near(old.m_as("m"), 0.7)


def test_base_units_of_another_system():
    cgs = pint.UnitRegistry(system="cgs")
    force = cgs.Quantity(2.0, "N")
    for ours, theirs in [
        (Q(force), force),
        (Q(force).to("dyn") * Q(1, "m"), force * cgs.Quantity(1, "m")),
    ]:
        ours, theirs = ours.to_base_units(), theirs.to_base_units()
        assert str(ours.units) == str(theirs.units)
        assert_near(ours.magnitude, theirs.magnitude)
    assert isinstance(Q(force) / Q(1, "N"), jax.Array)
    assert Q(2, "N").to_base_units().magnitude == 2


def test_contexts():
    assert_near(Q(500, "nm").to("THz", "sp").m_as("THz"), 599.585, rtol=1e-5)
    assert_near(Q(1, "eV").to("nm", "sp", n=1.0).magnitude, 1239.84, rtol=1e-5)
    with pytest.raises(TypeError, match="before `jit`"):
        jax.jit(lambda q: q.to("THz", "sp"))(Q(500, "nm"))


def test_whole_exponents_stay_whole():
    rate = Q(1, "N*s/m") / Q(2, "kg")
    assert rate.magnitude == 0.5 and rate.units == pint.Unit("N*s/(m*kg)")
    assert (rate * Q(4, "s")) == 2


def test_product_of_many_names():
    names = [
        "m",
        "km",
        "cm",
        "mm",
        "ft",
        "inch",
        "yd",
        "mile",
        "au",
        "pc",
        "ly",
        "angstrom",
        "nm",
        "um",
        "furlong",
        "fathom",
    ]
    names += ["1/s", "1/min"]
    total = quax.quaxify(lambda *xs: math.prod(xs))(*(Q(1, n) for n in names))
    assert total.units == pint.Unit(" * ".join(f"({name})" for name in names))


def test_odd_magnitudes_and_units():
    assert Q(np.array([1.5, 2], ">f4"), "km").m_as("m").tolist() == [1500, 2000]
    assert Q(np.array([3], ">i2"), "s").magnitude.tolist() == [3]
    assert round(Q(12.6, "km")) == Q(13, "km") and round(Q(12.64, "km"), 1) == Q(
        12.6, "km"
    )
    g = pint.Quantity(1, "g_e").m_as("")
    assert_near(float(Q(1, "g_e")), g)
    energies = Q([1, 2], "g_e * J")
    assert_near(energies.max().m_as("J"), g)
    assert_near(abs(energies + energies).m_as("J"), [-2 * g, -4 * g])
    assert (energies < 0).all()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["top", "inner jit"])
def test_pint_s_quantities_in_quaxified_code(wrap):
    ureg = pint.UnitRegistry()
    ratio = quax.quaxify(wrap(lambda x: x / (2 * ureg.m)))(Q(1, "km"))
    assert isinstance(ratio, jax.Array) and ratio == 500
    assert quax.quaxify(wrap(lambda x: x + 2 * ureg.m))(Q(1, "km")).m_as("m") == 1002
    for fn in (lambda x: (2 * ureg.m) / x, lambda x: 2 / x * ureg.m):
        assert_near(quax.quaxify(fn)(Q(1, "km")), 0.002)


def test_errors_name_the_remedy():
    q = Q(1, "km")
    with pytest.raises(TypeError, match="Quantity"):
        jnp.sin(q)
    for wrap in (lambda f: f, jax.jit):
        with pytest.raises(AttributeError, match=r"quax_units\.convert"):
            quax.quaxify(wrap(lambda x: x.to("m")))(q)


def test_numpy_s_functions():
    x, y = Q([1, 4], "km^2"), Q([2e6, 3e6], "m^2")
    assert np.sqrt(x).m_as("km").tolist() == [1, 2]
    assert np.concatenate([x, y]).m_as("km^2").tolist() == pytest.approx([1, 4, 2, 3])
    assert np.allclose(x, x.to("m^2")) and not np.allclose(x, y)
    assert np.array_equal(x, x) and np.shape(x) == (2,) and np.mean(x).m == 2.5
    assert np.maximum(x, y).m_as("km^2").tolist() == pytest.approx([2, 4])
    assert_near(np.linalg.norm(np.sqrt(x)).m_as("km"), 5**0.5)
    assert np.add.reduce(x) == np.sum(x) == Q(5, "km^2")
    assert np.where([True, False], x, 0).m_as("km^2").tolist() == [1, 0]
    assert (np.array([2, 3]) * x).m_as("km^2").tolist() == [2, 12]
    assert_near(np.sin(Q(30, "deg")), 0.5)
    plain = np.ones(2)
    with pytest.raises(TypeError, match="a = a"):
        plain *= x
    for refused in (
        lambda: np.exp(x),
        lambda: np.add(x, 1),
        lambda: np.copyto(plain, x),
    ):
        with pytest.raises(pint.DimensionalityError):
            refused()


def test_a_second_registry_and_a_pickle():
    other = pint.UnitRegistry()
    add = jax.jit(lambda a, b: a + b)
    assert_near(add(Q(1, "m"), Q(1, "m")).m_as("m"), 2, rtol=1e-5)
    assert_near(
        add(Q(1, other.m), Q(other.Quantity(1, "km"))).m_as("m"), 1001, rtol=1e-5
    )
    assert_near(
        add(pickle.loads(pickle.dumps(Q(1, "km"))), Q(1, "m")).m_as("m"),
        1001,
        rtol=1e-5,
    )


@pytest.mark.parametrize(
    ("name", "unit", "value"),
    [
        ("c", "m/s", scipy.constants.c),
        ("k_B", "J/K", scipy.constants.k),
        ("hbar", "J*s", scipy.constants.hbar),
        ("m_p", "kg", scipy.constants.m_p),
        ("gravitational_constant", "m^3/kg/s^2", scipy.constants.G),
        ("G", "gauss", 1),
    ],
)
def test_constants(name, unit, value):
    np.testing.assert_allclose(Q(1, name).m_as(unit), value, rtol=1e-5)
