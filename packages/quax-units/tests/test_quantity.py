"""Quantity outside `quaxify`: construction, pint's interface, text and pickles."""

import copy
import pickle
import subprocess
import sys
from fractions import Fraction

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pint
import pytest
from tolerance import assert_near

import quax
import quax.numpy as qnp
from quax_units import Quantity as Q
from quax_units import convert, magnitude


@pytest.mark.parametrize(
    ("magnitude", "expected"),
    [
        (3, 3),
        (2**70, 2.0**70),
        (True, 1),
        (Fraction(1, 4), 0.25),
        ([1, 2], [1, 2]),
        ([jnp.array(1), 2], [1, 2]),
        (np.array([2**40]), [2.0**40]),
        (np.int8(5), 5),
        (jnp.arange(2), [0, 1]),
    ],
)
def test_magnitudes_become_floats(magnitude, expected):
    q = Q(magnitude, "m")
    assert q.dtype == jnp.float32
    np.testing.assert_array_equal(q.magnitude, expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "complex64"])
def test_inexact_dtypes_are_kept(dtype):
    q = Q(jnp.ones(2, dtype), "km")
    assert (q.to("m").dtype, (q * Q(2, "s")).dtype) == (dtype, dtype)
    np.testing.assert_array_equal(q.m_as("m"), np.full(2, 1000, dtype))


def test_float64():
    with jax.enable_x64():
        assert Q(1, "ft").m_as("inch") == 12
        assert Q(np.pi, "km").m_as("m") == np.pi * 1000


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: Q(Q(1, "m"), "s"), TypeError, "already a Quantity"),
        (
            lambda: quax.quaxify(lambda x: Q(x, "s") * 2)(Q(1, "m")),
            TypeError,
            "already",
        ),
        (lambda: quax.quaxify(lambda x: Q(x, "s"))(Q(1, "m")), TypeError, "already"),
        (lambda: Q([Q(1, "m")], "m"), TypeError, "stack"),
        (lambda: Q(None, "m"), TypeError, "NoneType"),
        (lambda: Q("3", "m"), TypeError, "must be a number"),
        (lambda: Q(1e40, "m"), ValueError, "range of float32"),
        (lambda: Q(np.array([0, 1e-50]), "m"), ValueError, "jax_enable_x64"),
        (lambda: Q("km"), ValueError, "3 km"),
        (lambda: Q(1, 5), TypeError, "must be a string"),
        (lambda: Q(1, "m*"), ValueError, "Cannot read"),
        (lambda: Q(1, "(m"), ValueError, "Cannot read"),
        (lambda: Q(1, "2 m"), ValueError, "magnitude"),
        (lambda: Q(1, "m2"), pint.UndefinedUnitError, r"m\^2"),
        (lambda: Q(1, "kilometr"), pint.UndefinedUnitError, "'kilometer'"),
        (lambda: Q(1, "dB/m"), ValueError, "logarithmic"),
        (lambda: Q(1, "m*" * 101), ValueError, "200 characters"),
        (lambda: Q(1, "m^101"), ValueError, "100"),
        (lambda: Q(1, "(km^99)^99"), ValueError, "100"),
        (lambda: Q(1, "m**9**9**9"), ValueError, "simple exponents"),
        (lambda: Q(1, "m^(9^(9^9))"), ValueError, "simple exponents"),
        (lambda: Q(1, "9⁹⁹⁹⁹⁹⁹⁹⁹⁹⁹ m"), ValueError, "simple exponents"),
        (lambda: Q(1, "m").to("s"), pint.DimensionalityError, "meter.*second"),
    ],
)
def test_bad_input(make, kind, message):
    with pytest.raises(kind, match=message):
        make()


@pytest.mark.parametrize(
    "lose", [np.asarray, np.array, float, int, complex, jnp.asarray]
)
def test_a_unit_is_never_dropped(lose):
    with pytest.raises(pint.DimensionalityError, match="m_as"):
        lose(Q(1, "m"))


def test_numbers_and_radians_convert_to_floats():
    assert float(Q(50, "%")) == 0.5
    assert_near(np.asarray(Q([3], "rad")), [3])


OPERATIONS = [
    "a + b", "b - a", "a * b", "a / b", "a // b", "a % b", "a ** 2", "a ** 0.5", "-a",
    "abs(-a)", "a @ b", "2 / a", "a < b", "a >= b", "a == b", "a != b", "a[1]",
    "a[::-1]", "a[a > b]", "a.sum()", "a.mean()", "a.std()", "a.var()", "a.max()",
    "a.cumsum()", "a.prod()", "a.reshape(3, 1).T", "a.dot(b)", "a.clip(b[0], b[1])",
    "a.round(1)", "a.argmax()", "np.arange(3) * a", "np.float64(2) * a", "a * u.s",
    "u.s * a", "a / u.s", "u.s / a", "a + u.Quantity(3, 'ft')",
    "u.Quantity(3, 'ft') + a", "u.Quantity(3, 's') * a", "u.Quantity(1, 'mile') < a",
    "sum(a)", "list(a)[2]", "divmod(a, b)[1]", "a.to_base_units()", "a.to(b.units)",
    "2 ** (a / b)",
]  # fmt: skip


@pytest.mark.parametrize("operation", OPERATIONS)
def test_behaves_as_pint(operation):
    def run(make):
        a, b = (
            make(np.array([1.53, 0.25, 2]), "km"),
            make(np.array([400.0, 900, 700]), "m"),
        )
        return eval(
            operation, {"a": a, "b": b, "np": np, "u": pint.get_application_registry()}
        )

    got, expected = run(Q), run(pint.Quantity)
    if isinstance(expected, pint.Quantity) and not expected.dimensionless:
        assert isinstance(got, Q)
        got, expected = got.m_as(expected.units), expected.magnitude
    elif isinstance(expected, pint.Quantity):
        expected = expected.m_as("")
    assert isinstance(got, jax.Array)
    assert_near(got, expected, rtol=1e-5)


def test_at():
    q = Q([1, 2], "km")
    assert_near(q.at[0].add(Q(5, "m")).m_as("m"), [1005, 2000])
    assert_near(q.at[1].multiply(3).m_as("km"), [1, 6])
    assert_near(q.at[1].min(Q(5, "m")).m_as("m"), [1000, 5])
    assert_near(q.at[1].power(2).m_as(["km", "km^2"]), [1, 4])
    for misuse in (
        lambda: q.at[0].set(1.0),
        lambda: q.at[0].multiply(q[0]),
        lambda: q.at[0].apply(jnp.exp),
        lambda: q.at[jnp.array([5])].get(mode="fill", fill_value=7.0),
        lambda: q.astype(int),
    ):
        with pytest.raises(pint.DimensionalityError):
            misuse()


def test_questions():
    q = Q(3, "km/h")
    assert q.dimensionality == pint.Unit("m/s").dimensionality
    assert q.check("[length] / [time]") and not q.check("[length]")
    assert q.is_compatible_with("knot") and not q.is_compatible_with(Q(1, "m"))
    assert Q(1, "deg").dimensionless and not q.dimensionless
    assert (q.m, q.u) == (3, pint.Unit("km/h"))
    assert q and not Q(0, "m")
    assert q != None and q != "3 km/h"  # noqa: E711


@pytest.mark.parametrize("spec", ["", "~", ".2f", ".1e~P", "~L", "H", ">6.1f~"])
@pytest.mark.parametrize("numbers", [1.5, [1.5, 20.25]])
def test_format_specs(spec, numbers):
    theirs = pint.Quantity(np.array(numbers)[()], "km/s^2")
    assert format(Q(numbers, "km/s^2"), spec) == format(theirs, spec)


@pytest.mark.parametrize(
    "unit",
    ["N·m", "kW·h", "kg·m²", "1/s", "W/(K·m)", "m^(1/3)", "°C", "%", "Δ°F", "dBm"],
)
def test_repr_keeps_the_spelling_and_reads_back(unit):
    assert repr(Q(2, unit)) == f"Quantity(2., '{unit}')"


def test_repr_while_tracing():
    seen = []
    jax.jit(lambda q: seen.extend([repr(q), f"{q:.2f}"]))(Q(1, "km"))
    assert all("Tracer" in text and "'km'" in text for text in seen)
    assert "'km'" in repr(jax.eval_shape(lambda q: q, Q(1, "km")))


def test_text():
    assert repr(Q("3.5e2 km/h")) == "Quantity(350., 'km/h')"
    assert repr(Q("2 / s")) == "Quantity(2., '1/s')"


def test_exponents_are_exact():
    x = Q(2, "m")
    assert (x**0.1 * x**0.2).units == (x**0.3).units
    assert jax.tree.structure(x**0.1 * x**0.2) == jax.tree.structure(x**0.3)
    assert ((x ** (1 / 3)) ** 3).units == x.units


def test_equal_units_share_a_compilation():
    traces = []
    double = jax.jit(lambda q: traces.append(q) or 2 * q)
    other = pint.UnitRegistry()
    for unit in [
        "m/s",
        "meter / second",
        "s^-1 m",
        other.m / other.s,
        "J",
        "N*m",
        "m N",
    ] * 2:
        double(Q(1, unit))
    assert len(traces) == 3


def test_exchange_with_pint():
    theirs = pint.Quantity(np.array([1, 2]), "degC")
    back = Q(theirs).to_pint()
    assert back.units == theirs.units
    assert isinstance(back.magnitude, np.ndarray)
    np.testing.assert_array_equal(back.magnitude, [1, 2])
    assert_near(Q(theirs, "K").magnitude, [274.15, 275.15])


@pytest.fixture(scope="module")
def smoots():
    registry = pint.UnitRegistry()
    registry.define("smoot = 1.7018 m")
    registry.define("dollar = [money] = USD")
    return registry


def test_units_defined_in_another_registry(smoots):
    bridge = Q(364.4, smoots.smoot)
    assert_near(bridge.m_as("m"), 620.1359, rtol=1e-6)
    assert_near(bridge.m_as("kilosmoot"), 0.3644, rtol=1e-6)
    assert (bridge.to_pint() + smoots.Quantity(1, "smoot")).m == pytest.approx(365.4)
    price = Q(2, smoots.Unit("USD/m")) * bridge
    assert_near(price.m_as("USD"), 1240.2718, rtol=1e-6)
    with pytest.raises(ValueError, match="does not define 'smoot'"):
        bridge.to_pint(pint.get_application_registry().get())


def test_one_name_with_two_definitions(smoots):
    rival = pint.UnitRegistry()
    rival.define("smoot = 2 m")
    total = Q(1, smoots.smoot) + Q(1, rival.smoot)
    assert_near(total.m_as("m"), 3.7018, rtol=1e-6)


def test_units_defined_in_the_application_registry():
    pint.get_application_registry().define("double_pace = 1.48 m")
    assert_near(Q(1000, "double_pace/h").m_as("km/h"), 1.48, rtol=1e-6)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.parametrize("magnitude", [2.0, np.arange(3, dtype="float16")])
def test_copies(clone, magnitude):
    q = Q(magnitude, "km^(1/2)/s")
    assert eqx.tree_equal(clone(q), q)
    assert jax.typeof(clone(q).magnitude) == jax.typeof(q.magnitude)


def test_a_pickle_opens_where_its_unit_is_not_defined(smoots):
    code = """
import pickle, sys, jax, quax_units
assert "diffrax" not in sys.modules and "optax" not in sys.modules
jax.config.update("jax_num_cpu_devices", 2)  # Too late if the import made an array.
q = pickle.load(sys.stdin.buffer)
print(q, "=", q.to("m"))
"""
    data = pickle.dumps(Q(2, smoots.smoot))
    run = subprocess.run([sys.executable, "-c", code], input=data, capture_output=True)
    assert run.stdout.decode().strip() == "2.0 smoot = 3.4036 meter", run.stderr


def test_integers_neither_truncate_nor_overflow():
    km, m = Q(np.array([1, 3_000_000]), "km"), Q(np.array([1500, 1]), "m")
    assert_near(qnp.maximum(km, m).m_as("km"), [1.5, 3e6], rtol=1e-5)
    assert_near(qnp.concatenate([km, m]).m_as("m"), [1e3, 3e9, 1500, 1], rtol=1e-5)


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("µm", "micrometer"),
        ("°C", "degC"),
        ("℃", "degC"),
        ("m s^-1", "m/s"),
        ("m s⁻¹", "m/s"),
        ("kg·m²", "kg*m**2"),
    ],
)
def test_spellings(text, meaning):
    assert Q(1, text).units == pint.Unit(meaning)


def test_an_unknown_unit_gets_a_suggestion():
    with pytest.raises(pint.UndefinedUnitError, match="Did you mean.*'meter'"):
        Q(1, "metr")


@pytest.mark.parametrize(
    "wrap", [lambda f: f, quax.quaxify, lambda f: quax.quaxify(jax.jit(jax.vmap(f)))]
)
def test_convert_and_magnitude(wrap):
    x = Q([20, 30], "degC")
    assert repr(wrap(lambda x: convert(x, "degF"))(x)) == "Quantity([68., 86.], '°F')"
    assert_near(wrap(lambda x: magnitude(x, "K"))(x), [293.15, 303.15])
    assert_near(
        wrap(lambda x: convert(x, "deg"))(jnp.array([np.pi])).m_as("deg"),
        [180],
        rtol=2e-5,
    )
    assert_near(wrap(lambda x: magnitude(x, "%"))(jnp.arange(2)), [0, 100])
    with pytest.raises(pint.DimensionalityError, match="magnitude"):
        wrap(lambda x: magnitude(x, "m"))(x)
    with pytest.raises(pint.DimensionalityError, match="has no unit"):
        wrap(lambda x: convert(x, "m"))(jnp.ones(2))


def test_printing_shows_the_unit(capsys):
    jax.jit(quax.quaxify(lambda x: jax.debug.print("{}", x)))(Q(2, "km"))
    jax.effects_barrier()
    assert "kilometer" in capsys.readouterr().out
