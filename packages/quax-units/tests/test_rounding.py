"""What could show the unit that was typed: rounding, and bare stand-ins for a value."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pint
import pytest
from tolerance import assert_near

import quax
import quax.numpy as qnp
import quax_units
from quax_units import Quantity as Q

ROUNDING = ["ceil", "floor", "modf", "rint", "round", "spacing", "trunc"]
INNER = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["top", "jit"])


@INNER
@pytest.mark.parametrize("name", ROUNDING)
@pytest.mark.parametrize("unit", ["km", "deg", "kB", "degC", ["m", "s"], ["deg", ""]])
def test_rounding_refuses_a_unit(name, unit, wrap):
    with pytest.raises((pint.DimensionalityError, pint.OffsetUnitCalculusError)):
        quax.quaxify(wrap(getattr(jnp, name)))(Q([1.5, 2.25], unit))


@INNER
@pytest.mark.parametrize("name", ROUNDING)
@pytest.mark.parametrize("unit", ["%", "km/m", "rad", ["%", "rad"]])
def test_rounding_takes_the_pure_number(name, unit, wrap):
    numbers = np.array([1.3, -2.7], np.float32)
    got = quax.quaxify(wrap(getattr(jnp, name)))(Q(numbers, "").to(unit))
    for ours, theirs in zip(
        jax.tree.leaves(got, quax.is_value),
        jax.tree.leaves(getattr(np, name)(numbers)),
        strict=True,
    ):
        assert_near(quax_units.magnitude(ours, ""), theirs, rtol=1e-5)


@pytest.mark.parametrize("unit", ["km", "deg", "%", "degF", "dB"])
def test_the_round_method_is_pints(unit):
    ours, theirs = Q(12.64, unit), pint.Quantity(np.float64(12.64), unit)
    for fn in (round, lambda q: round(q, 1), lambda q: q.round(-1)):
        assert fn(ours).units == theirs.units
        assert_near(fn(ours).magnitude, fn(theirs).magnitude)
    assert Q([1.4, 2.6], ["m", "s"]).round().m_as(["m", "s"]).tolist() == [1, 3]


@pytest.mark.parametrize("wrap", [lambda f: f, eqx.filter_jit], ids=["eager", "jit"])
@pytest.mark.parametrize("unit", ["km", "mm", ["km", "mm"]])
def test_nan_to_num_invents_no_largest_length(unit, wrap):
    clean = lambda x, **kwargs: wrap(quax.quaxify(jnp.nan_to_num))(x, **kwargs)
    lengths = lambda first: Q([first, 2], "m").to(unit)
    assert_near(clean(lengths(np.nan)).m_as("m"), [0, 2])
    assert_near(clean(lengths(np.inf), posinf=Q(1, "km")).m_as("m"), [1000, 2])
    with pytest.raises(
        (eqx.EquinoxRuntimeError, jax.errors.JaxRuntimeError), match="neginf"
    ):
        jax.block_until_ready(clean(lengths(-np.inf), posinf=Q(1, "km")))


def test_percentile_takes_no_quantity_for_its_rank():
    x = Q([1, 2, 3, 4], "m")
    assert_near(qnp.quantile(x, Q(25, "%")).m_as("m"), 1.75)
    for fn in (qnp.percentile, qnp.nanpercentile):
        with pytest.raises(TypeError, match="quantile"):
            fn(x, Q(25, "%"))


def guarded(x):
    return jnp.where(x == 0, 1, x)


@INNER
@pytest.mark.parametrize(
    ("si", "typed"),
    [
        ("m", "m"),
        ("m", "km"),
        ("m", "kpc"),
        ("kg", "g"),
        ("J", "eV"),
        ("rad", "deg"),
        (["m", "s"], ["km", "h"]),
    ],
)
def test_a_guard_s_literal_is_the_same_in_any_unit(si, typed, wrap):
    d = Q([0, 2], si).to(typed)
    assert_near(quax.quaxify(wrap(guarded))(d).m_as(si), [1, 2], rtol=1e-5)
    inverse = quax.quaxify(wrap(lambda d, one: one / guarded(d)))(d, Q([1, 1], si))
    assert_near(quax_units.magnitude(inverse, ""), [1, 0.5], rtol=1e-5)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: guarded(x**3),
        lambda x: x / guarded(x) ** 3,
        lambda x: x * guarded(x) ** -3,
        lambda x: x / (guarded(x) * guarded(x) * guarded(x)),
    ],
)
def test_a_guard_that_float32_cannot_hold_raises(fn):
    assert np.isfinite(quax.quaxify(fn)(Q([0, 2], "km")).magnitude).all()
    with pytest.raises(pint.DimensionalityError, match=r"Quantity\(1, unit\)"):
        quax.quaxify(fn)(Q([0, 2], "kpc"))


@pytest.mark.parametrize("unit", ["km", "deg"])
def test_constant_padding_takes_the_unit(unit):
    padding, x = np.array([0, np.nan, np.inf]), Q([1, 2, 3], unit)
    for join in (np.concatenate, np.stack):
        got = join([padding, x]).m_as(unit)
        np.testing.assert_array_equal(got, join([padding, [1, 2, 3]]))
    with pytest.raises(pint.DimensionalityError):
        qnp.concatenate([np.array([1, np.nan]), x]).sum()


def test_empty_arrays_keep_their_units():
    x, table = Q([1, 2, 3], "m"), Q(np.ones((3, 2)), ["m", "s"])
    for index in (x > Q(5, "m"), slice(2, 2)):
        assert x[index].units == pint.Unit("m") and x[index].sum().m_as("km") == 0
        assert table[index].m_as(["m", "s"]).shape == (0, 2)
    assert Q(np.ones((0, 2)), ["m", "s"]).sum(0).m_as(["m", "s"]).tolist() == [0, 0]


def test_frexp_counts_in_si():
    for length in (Q(1.5, "km"), Q(1500, "m")):
        mantissa, exponent = qnp.frexp(length)
        assert (float(mantissa.m_as("m")), int(exponent)) == np.frexp(1500)
    with pytest.raises(pint.DimensionalityError, match="jax_enable_x64"):
        qnp.frexp(Q(1, "kpc"))


def test_rounding():
    assert Q(5, "m") // Q(200, "cm") == 2
    assert qnp.floor(Q(1.5, "km/m")) == 1500
