"""`in_si`, `wraps` and `Scales`, on both sides of `quaxify`."""

import math
import pickle
from typing import NamedTuple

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
from quax_units import Scales, in_si, wraps

STATE = Q([2, 36], ["km", "km/h"])


def mapped(f):
    def call(*args):
        batch = jax.tree.map(lambda x: jnp.stack([x, x]), args)
        return jax.tree.map(lambda x: x[1], jax.vmap(f)(*batch))

    return call


def looped(f):
    return lambda *args: jax.lax.cond(True, f, f, *args)


WAYS = {
    "outside": lambda f: f,
    "jit": jax.jit,
    "inside": quax.quaxify,
    "inner jit": lambda f: quax.quaxify(jax.jit(f)),
    "inner vmap": lambda f: quax.quaxify(mapped(f)),
    "inner cond": lambda f: jax.jit(quax.quaxify(looped(f))),
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@each_way
def test_in_si(way):
    given = [
        Q(2, "km"), Q(3, "g"), Q(20, "degC"), Q(9, "delta_degF"), Q(180, "deg"),
        Q(60, "rpm"), Q(5, "%"), Q(10, "dBm"), STATE, qnp.log(Q(2, "km")), jnp.ones(()),
    ]  # fmt: skip
    expected = [
        2000, 0.003, 293.15, 5, math.pi, 2 * math.pi, 0.05, 0.01, [2000, 10],
        math.log(2000), 1,
    ]  # fmt: skip
    for ours, theirs in zip(way(in_si)(given), expected, strict=True):
        assert isinstance(ours, jax.Array)
        assert_near(ours, theirs, rtol=1e-6)


def test_the_gradient_of_in_si():
    square = lambda x: (in_si(x) ** 2).sum()
    for gradient in (quax_units.grad(square), quax.quaxify(jax.grad(square))):
        assert_near(gradient(STATE).m_as(["1/m", "s/m"]), [4000, 20], rtol=1e-6)


@wraps(("m", "m/s"), ("s", "m/s^2", None))
def fall(t, g=Q(981, "cm/s^2"), times=1):  # noqa: B008
    return times * g * t**2 / 2, times * g * t


@each_way
def test_wraps_converts_and_labels(way):
    depth, speed = way(fall)(Q(0.5, "min"))
    assert_near(depth.m_as("m"), 9.81 * 450, rtol=1e-6)
    assert_near(speed.m_as("m/s"), 9.81 * 30, rtol=1e-6)
    depth, _ = way(lambda t, g: fall(g=g, t=t, times=2))(Q(3, "s"), Q(2, "km/s^2"))
    assert_near(depth.m_as("km"), 18, rtol=1e-6)


@each_way
def test_wraps_relates_units(way):
    area = wraps("=X*Y**2", ("=X", "=X", "=Y"))(lambda a, b, y: (b - a) * y**2)
    out = way(area)(Q(1, "km"), Q(1500, "m"), Q(2, "s"))
    assert_near(out.m_as("m*s^2"), 2000, rtol=1e-6)
    out = way(lambda b, y: area(0, b, y))(Q(1500, "m"), Q(20, "degC"))
    assert_near(out.m_as("m*K^2"), 1500 * 293.15**2, rtol=1e-6)
    out = way(area)(STATE, 3 * STATE, Q(1, "s"))
    assert_near(out.m_as(["m*s^2", "m*s"]), [4000, 20], rtol=1e-6)


@each_way
def test_wraps_with_several_units(way):
    flipped = wraps(["m/s", "m"], ["m", "m/s"])(lambda y: y[::-1])
    assert_near(way(flipped)(STATE).m_as(["km/h", "km"]), [36, 2], rtol=1e-6)


class Answer(NamedTuple):
    value: float
    steps: int


def test_wraps_with_pytrees_and_code_that_is_not_jax():
    solve = lambda p: Answer(math.hypot(*p["sides"]) / p["time"], 3)
    answer = wraps(("m/s", None), {"sides": "m", "time": "s"})(solve)(
        {"sides": [Q(3, "km"), Q(4000, "m")], "time": Q(2, "s")}
    )
    assert (answer.value.m_as("m/s"), answer.steps) == (2500, 3)
    assert wraps("=A", ["=A", "=A"])(math.hypot)(Q(3, "m"), Q(400, "cm")) == Q(5, "m")


def test_the_gradient_through_wraps():
    depth = lambda t: fall(t)[0]
    for gradient in (quax_units.grad(depth), quax.quaxify(jax.grad(depth))):
        assert_near(gradient(Q(0.5, "min")).m_as("m/s"), 9.81 * 30, rtol=1e-6)


@each_way
def test_wraps_names_a_wrong_unit(way):
    with pytest.raises(pint.DimensionalityError, match="argument `t` of `fall`.*in km"):
        way(fall)(Q(1, "km"))
    with pytest.raises(pint.DimensionalityError, match="argument `x` of `sin`"):
        way(wraps("", "deg")(jnp.sin))(jnp.ones(()))
    labelled = wraps("m", "s")(lambda t: Q(1, "km") * t)
    with pytest.raises(pint.DimensionalityError, match="result of `<lambda>`.*in km"):
        way(labelled)(Q(1, "s"))


def test_wraps_checks_its_own_arguments():
    with pytest.raises(pint.UndefinedUnitError, match="metr"):
        wraps("metr", "s")
    with pytest.raises(ValueError, match="'=B'"):
        wraps("=A*B", "=A")
    with pytest.raises(TypeError, match="takes 1"):
        wraps("m", ("m", "s"))(lambda x: x)
    with pytest.raises(TypeError, match="sequence of 2"):
        wraps(("m", "s"), "m")(lambda x: x)(Q(1, "m"))


SIZES = {"y": Q([100, 5], ["m", "m/s"]), "rates": Q(2, "1/min"), "T": Q(27, "degC")}
VALUES = {"y": STATE, "rates": [Q(1, "1/s"), Q([6, 12], "1/h")], "T": Q(600.3, "K")}
NUMBERS = {"y": [20, 2], "rates": [30, [0.05, 0.1]], "T": 2}


def check_numbers(numbers):
    assert all(
        isinstance(x, jax.Array) for x in jax.tree.leaves(numbers, quax.is_value)
    )
    flat = lambda tree: np.hstack(jax.tree.leaves(tree))
    assert_near(flat(numbers), flat(NUMBERS), rtol=1e-6)


@each_way
def test_scales_strip_and_attach(way):
    outer = Scales(SIZES)
    for there, back in [
        (lambda _, x: outer.strip(x), lambda _, z: outer.attach(z)),
        (lambda s, x: Scales(s).strip(x), lambda s, z: Scales(s).attach(z)),
    ]:
        check_numbers(numbers := way(there)(SIZES, VALUES))
        values = way(back)(SIZES, numbers)
        assert_near(values["y"].m_as(STATE.units), [2, 36], rtol=1e-6)
        check_numbers(outer.strip(values))


def test_scales_is_a_pytree():
    made = [Scales(SIZES), jax.jit(Scales)(SIZES), quax.quaxify(Scales)(SIZES)]
    for scales in [*made, pickle.loads(pickle.dumps(made[0]))]:
        for wrap in (jax.jit, quax.quaxify):
            check_numbers(wrap(lambda s, x: s.strip(x))(scales, VALUES))


def test_scales_attach_a_batch_of_samples():
    samples = Scales(SIZES["y"]).attach(np.ones((2, 2)))
    assert_near(samples.m_as(["m", "m/s"]), [[100, 5], [100, 5]])


def test_the_gradient_through_scales():
    scales = Scales(SIZES["y"])
    time = lambda z: in_si((y := scales.attach(z))[0] / y[1])
    for gradient in (jax.grad(time), quax.quaxify(jax.grad(time))):
        assert_near(gradient(jnp.ones(2)), [20, -20], rtol=1e-6)


def test_scales_refuse():
    for size in (0, -1, math.inf, math.nan):
        with pytest.raises(ValueError, match=r"positive and finite.*\['k'\]"):
            Scales({"k": Q(size, "m")})
    scales = Scales({"k": Q(1, "m")})
    with pytest.raises(pint.DimensionalityError, match=r"\['k'\] must be in m"):
        scales.strip({"k": Q(1, "s")})
    with pytest.raises(pint.DimensionalityError, match="bare numbers"):
        scales.attach({"k": Q(1, "deg")})
    with pytest.raises(ValueError, match="pytree like"):
        scales.strip({"j": Q(1, "m")})


@each_way
def test_a_symbol_is_one_unit_for_entries_of_one_dimension(way):
    lengths = Q([1, 500], ["km", "m"])
    assert_near(way(wraps("=X", "=X")(jnp.cumsum))(lengths).m_as("m"), [1000, 1500])
    assert_near(way(wraps("=X", "=X")(jnp.mean))(lengths).m_as("m"), 750)


def test_a_result_must_fit_the_several_units_of_its_symbol():
    with pytest.raises(ValueError, match=r"result of `mean` has shape \(\)"):
        wraps("=X", "=X")(jnp.mean)(STATE)


@each_way
def test_a_symbol_may_stand_for_a_logarithm(way):
    middle = lambda x: qnp.exp(wraps("=X", "=X")(jnp.mean)(qnp.log(x)))
    assert_near(way(middle)(Q([1, 4], "km")).m_as("km"), 2, rtol=1e-5)


def test_the_methods_of_scales_can_be_compiled():
    scales = Scales(STATE)
    assert_near(jax.jit(scales.strip)(3 * STATE), [3, 3])
    assert_near(in_si(jax.jit(scales.attach)(jnp.ones(2))), [2000, 10])


def test_a_size_need_not_fit_in_float16():
    number = Scales(Q(1e5, "Pa")).strip(Q(jnp.float16(5e4), "Pa"))
    assert number.dtype == jnp.float16
    assert_near(number, 0.5, rtol=1e-3)


def test_a_gaussian_unit_has_no_number_in_si():
    with pytest.raises(ValueError, match="Gaussian"):
        in_si(Q(1, "gauss"))
    assert_near(in_si(Q(1, "gauss").to("T", "Gaussian")), 1e-4)
