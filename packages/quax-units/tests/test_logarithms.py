"""Logarithms of quantities, against plain JAX in SI."""

import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pint
import pytest
from coherent import numbers, plain
from jax import lax
from jax.scipy import stats
from jax.scipy.special import logsumexp, xlogy
from tolerance import assert_near

import quax
import quax.numpy as qnp
import quax_units
from quax_units import Quantity as Q
from quax_units import in_si

X, Y, T = Q([1.5, 2, 4], "km"), Q([30, 70, 110], "cm"), Q([2, 3, 5], "min")
STATE = Q([2, 3, 5], ["km", "min", "g"])
MASK = np.array([True, False, True])
REFUSED = pint.DimensionalityError
WAYS = {
    "eager": quax.quaxify,
    "outer jit": lambda f: jax.jit(quax.quaxify(f)),
    "inner jit": lambda f: quax.quaxify(jax.jit(f)),
}
log = jnp.log


def label(x):
    return str(x.units) if isinstance(x, Q) else ""


def si(x):
    """Magnitudes are in SI already for a logarithm, and pint converts the rest."""
    return x.magnitude if "log" in label(x) else numbers(x)


def close(ours, theirs):
    assert_near(si(ours), theirs, rtol=1e-4, of_largest=2e-5)


def added_in_a_scan(x, y, t):
    return lax.scan(lambda total, x: (total + log(x), None), 0.0, x)[0]


def largest_in_a_scan(x, y, t):
    return lax.scan(lambda m, x: (jnp.maximum(m, log(x)), None), -jnp.inf, x)[0]


def written_in_a_loop(x, y, t):
    return lax.fori_loop(0, 3, lambda i, b: b.at[i].set(log(x[i])), jnp.zeros(3))


PROGRAMS = [
    (lambda x, y, t: log(x), "log(m)"),
    (lambda x, y, t: log(x) - log(y), ""),
    (lambda x, y, t: log(x) - 2 * log(t) + 1, "log(m/s²)"),
    (lambda x, y, t: -log(x) / 2, "log(1/m^(1/2))"),
    (lambda x, y, t: log(x).sum(), "log(m³)"),
    (lambda x, y, t: log(x).mean(), "log(m)"),
    (lambda x, y, t: jnp.median(log(x)), "log(m)"),
    (lambda x, y, t: jnp.std(log(x)), ""),
    (lambda x, y, t: jnp.diff(log(x)) / jnp.diff(log(t)), ""),
    (lambda x, y, t: jnp.polyfit(log(t), log(x), 1)[0], ""),
    (lambda x, y, t: jnp.polyfit(log(t), log(x), 1)[1], "log(?)"),
    (lambda x, y, t: jnp.polyfit(t, log(x), 1)[0], "1 / minute"),
    (lambda x, y, t: jnp.exp(jnp.interp(log(t[1]), log(t[::2]), log(x[:2]))),
     "kilometer"),
    (lambda x, y, t: jnp.exp(jnp.linspace(log(x[0]), log(x[1]), 4)), "kilometer"),
    (lambda x, y, t: jnp.log10(x) - jnp.log10(y), ""),
    (lambda x, y, t: 10 ** jnp.log10(x), "kilometer"),
    (lambda x, y, t: jnp.exp2(jnp.log2(x) + jnp.log2(x)), "kilometer ** 2"),
    (lambda x, y, t: jnp.exp(np.array([0.2, 0.3, 0.5]) @ log(x)), "kilometer"),
    (lambda x, y, t: np.array([[1, -1, 0], [0, 1, -1]]) @ log(x), ""),
    (lambda x, y, t: (MASK * log(x)).sum(), "log(m²)"),
    (lambda x, y, t: jnp.cumsum(log(x)), "['log(m)', 'log(m²)', 'log(m³)']"),
    (lambda x, y, t: jnp.stack([log(x[0]), log(t[0]), 1.0]).sum(), "log(m·s)"),
    (lambda x, y, t: jnp.maximum(log(x), log(y)), "log(m)"),
    (lambda x, y, t: 1.0 * (log(x) > log(y)), ""),
    (lambda x, y, t: 1.0 * jnp.isclose(log(x), log(x[0])), ""),
    (lambda x, y, t: jnp.where(x > x[1], log(x), -jnp.inf).max(), "log(m)"),
    (lambda x, y, t: logsumexp(log(x)), "log(m)"),
    (lambda x, y, t: logsumexp(log(x), b=MASK / 2), "log(m)"),
    (lambda x, y, t: logsumexp(log(x[:, None] / t), axis=0).sum(), "log(m³/s³)"),
    (lambda x, y, t: jax.nn.softmax(log(x)), ""),
    (lambda x, y, t: jax.nn.log_softmax(log(x)), ""),
    (lambda x, y, t: jnp.where(x > x[0], log(x), 0), "log(?)"),
    (lambda x, y, t: jnp.where(x > x[0], log(x), log(t)), "log(?)"),
    (lambda x, y, t: jnp.where(jnp.isfinite(log(x)), log(x), 0).sum(), "log(?)"),
    (lambda x, y, t: jnp.nansum(log(x)), "log(?)"),
    (lambda x, y, t: (x / y / 1e4) * log(t), "log(?)"),
    (lambda x, y, t: xlogy(x / y / 1e4, t), "log(?)"),
    (lambda x, y, t: jax.ops.segment_sum(log(x), np.array([0, 1, 1]), 2), "log(?)"),
    (lambda x, y, t: lax.cond(x[0] > y[0], lambda: log(x), lambda: log(y)), "log(m)"),
    (lambda x, y, t: lax.cond(x[0] > y[0], lambda: log(x), lambda: log(t)), "log(?)"),
    (lambda x, y, t: lax.map(log, x), "log(m)"),
    (added_in_a_scan, "log(?)"),
    (largest_in_a_scan, "log(m)"),
    (written_in_a_loop, "log(?)"),
]  # fmt: skip


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("program", "expected"), PROGRAMS)
def test_value_and_label(program, expected, way):
    out = WAYS[way](program)(X, Y, T)
    assert label(out) == expected
    close(out, program(*plain((X, Y, T))))


def check_gradients(function, *args, count=None):
    """Both ways to differentiate give JAX's numbers in SI, in the inverse unit."""
    total = lambda *xs: function(*xs).sum()
    argnums = tuple(range(count or len(args)))
    expected = jax.grad(total, argnums)(*plain(args))
    for derive in (quax_units.grad, lambda *how: quax.quaxify(jax.grad(*how))):
        for ours, theirs in zip(derive(total, argnums)(*args), expected):
            assert_near(si(ours), theirs, rtol=2e-3, of_largest=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("index", [0, 1, 2, 4, 5, 8, 14, 15, 22, 26, 28, 31, 38, 41])
def test_gradients(index):
    check_gradients(PROGRAMS[index][0], X, Y, T)


def test_a_derivative_is_an_ordinary_quantity():
    expected = 1 / np.array([1500, 2000, 4000])
    total = lambda x: added_in_a_scan(x, None, None)
    for gradient in (quax_units.grad(total), quax.quaxify(jax.grad(total))):
        assert_near(gradient(X).m_as("1/m"), expected, rtol=1e-6)
    assert_near(quax.quaxify(jax.jvp)(log, (X,), (Y,))[1], expected * [0.3, 0.7, 1.1])
    curvature = quax_units.hessian(total)(X)
    assert_near(curvature.m_as("1/m^2"), -np.diag(expected**2), rtol=1e-5)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "program",
    [
        lambda x, t: jnp.exp(log(x) + 1) + t,
        lambda x, t: log(x) + x,
        lambda x, t: log(x) * t,
        lambda x, t: log(x) * log(t),
        lambda x, t: log(x) / log(x[0]),
        lambda x, t: 1 / log(x),
        lambda x, t: log(x) ** 2,
        lambda x, t: log(log(x)),
        lambda x, t: jnp.log1p(x),
        lambda x, t: abs(log(x)),
        lambda x, t: jnp.sin(log(x)),
        lambda x, t: jnp.floor(log(x)),
        lambda x, t: log(x).astype(int),
        lambda x, t: log(x) > 0,
        lambda x, t: log(x) > log(t),
        lambda x, t: jnp.maximum(log(x), 0),
        lambda x, t: logsumexp(jnp.stack([log(x), log(t)])),
        lambda x, t: jnp.logaddexp(log(x), log(t)),
        lambda x, t: jnp.where(x > x[0], log(x), x),
        lambda x, t: jnp.exp(jnp.where(x > x[0], log(x), 0)),
        lambda x, t: jnp.exp(jnp.where(jnp.isfinite(log(x)), log(x), 0)),
        lambda x, t: jnp.exp(added_in_a_scan(x, x, t)),
        lambda x, t: added_in_a_scan(x, x, t) > added_in_a_scan(t, t, t),
        lambda x, t: jnp.argmax(jnp.where(x > x[0], log(x), log(t))),
        lambda x, t: stats.norm.logpdf(x, x[0], t),
    ],
)
def test_refusals(program, way):
    with pytest.raises(REFUSED):
        WAYS[way](program)(X, T)


def test_a_temperature_on_a_scale_has_no_logarithm():
    with pytest.raises(pint.OffsetUnitCalculusError):
        qnp.log(Q(20, "degC"))


def test_an_unknown_label_can_be_tested_for_nan_and_infinity():
    total = quax.quaxify(added_in_a_scan)(X * jnp.array([0, 1, 1]), Y, T)
    assert not qnp.isnan(total) and not qnp.isfinite(total) and total == -jnp.inf


def test_logaddexp():
    out = qnp.logaddexp(qnp.log(X), qnp.log(Y))
    assert_near(qnp.exp(out).m_as("m"), [1500.3, 2000.7, 4001.1], rtol=1e-5)


@pytest.mark.parametrize("way", WAYS)
def test_several_units(way):
    logs = WAYS[way](log)(STATE)
    assert label(logs) == "['log(m)', 'log(s)', 'log(kg)']"
    assert_near(in_si(logs), np.log([2000, 180, 0.005]))
    assert_near(qnp.exp(logs).m_as(STATE.units), [2, 3, 5], rtol=1e-5)
    assert label(WAYS[way](lambda x: log(x).sum())(STATE)) == "log(kg·m·s)"


def test_a_million_terms():
    total = qnp.sum(qnp.log(Q(jnp.full(10**6, 2.0), "km")))
    assert label(total) == "log(m¹⁰⁰⁰⁰⁰⁰)"
    assert_near(in_si(total), 10**6 * math.log(2000), rtol=1e-2)
    assert label(total - 999_999 * qnp.log(Q(1, "m"))) == "log(m)"
    assert label(qnp.cumsum(qnp.log(Q(jnp.ones(1000), "km")))) == "log(?)"


@pytest.mark.parametrize("way", WAYS)
def test_a_density_that_float32_cannot_hold_in_si(way):
    x, covariance = Q(jnp.zeros(3), "kpc"), Q(jnp.eye(3), "kpc^2")
    density = WAYS[way](stats.multivariate_normal.pdf)(x, x, covariance)
    assert_near(density.m_as("kpc^-3"), (2 * np.pi) ** -1.5, rtol=1e-4)
    logarithm = WAYS[way](stats.multivariate_normal.logpdf)(x, x, covariance)
    with pytest.raises((FloatingPointError, RuntimeError, ValueError), match="x64"):
        jax.block_until_ready(WAYS[way](jnp.exp)(logarithm))


def test_outside_quaxify():
    a, b = qnp.log(Q(2, "km")), qnp.log(Q(2000, "m"))
    assert jax.tree.structure(a) == jax.tree.structure(b)
    assert repr(a) == "Quantity(7.6009026, 'log(m)')"
    assert f"{a:.2f}" == f"{a:.2f~P}" == "7.60 log(m)"
    for same in (pickle.loads(pickle.dumps(a)), Q(a.m, a.units), Q(a.m, "log(m)")):
        assert same == a
    with pytest.raises(ValueError, match="taken in SI"):
        Q(1, "log(km)")
    for leave in (float, np.asarray, Q.to_pint, Q.to_astropy, lambda x: x.m_as("m")):
        with pytest.raises(REFUSED, match="in_si"):
            leave(a)


FAMILIES = {
    "cauchy": (), "chi2": (3.0,), "expon": (), "gamma": (2.5,), "gumbel_l": (),
    "gumbel_r": (), "laplace": (), "logistic": (), "norm": (), "pareto": (1.5,),
    "t": (4.0,), "uniform": (), "beta": (2.0, 3.0), "truncnorm": (-1.0, 3.0),
}  # fmt: skip


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["pdf", "logpdf", "cdf"])
@pytest.mark.parametrize("family", FAMILIES)
def test_location_and_scale_families(family, name, request):
    is_guarded = family == "truncnorm" or (family, name) == ("cauchy", "cdf")
    if is_guarded and jax.__version_info__ >= (0, 12, 2):
        reason = "JAX now replaces a scale that is not positive by a bare 1"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=REFUSED))
    if (function := getattr(getattr(stats, family), name, None)) is None:
        assert (family, name) == ("t", "cdf")  # JAX has none.
        return
    call = lambda x, loc, scale: function(x, *FAMILIES[family], loc, scale)
    width = Q(0.5 if family == "pareto" else 3.5, "km")
    args = X, Q(75_000, "cm"), width
    for way in WAYS.values():
        out = way(call)(*args)
        close(out, call(*plain(args)))
        if name == "pdf":
            assert out.check("1/[length]")
        else:
            assert label(out) == ("log(1/m)" if name == "logpdf" else "")
    # JAX cannot differentiate a Gumbel density by its scale.
    check_gradients(call, *args, count=2 if "gumbel" in family else 3)


def covariance_of(sizes):
    correlations = np.array([[1, 0.3, 0.1], [0.3, 1, -0.2], [0.1, -0.2, 1]])
    return sizes[:, None] * correlations * sizes


@pytest.mark.parametrize(
    ("x", "expected"), [(X, "log(1/m³)"), (STATE, "log(1/(kg·m·s))")]
)
def test_multivariate_normal(x, expected):
    def by_determinant(x, mean, covariance):
        distance = (x - mean) @ jnp.linalg.solve(covariance, x - mean)
        return -(distance + jnp.linalg.slogdet(2 * np.pi * covariance)[1]) / 2

    args = x, 0.6 * x, covariance_of(x)
    for function in (stats.multivariate_normal.logpdf, by_determinant):
        for way in WAYS.values():
            out = way(function)(*args)
            assert label(out) == expected
            close(out, stats.multivariate_normal.logpdf(*plain(args)))
    check_gradients(stats.multivariate_normal.logpdf, *args)
    if x is STATE:
        inside = quax.quaxify(jax.grad(by_determinant, 2))
        with pytest.raises(TypeError, match=r"use `quax_units\.grad`"):
            inside(*args)
        slope = quax_units.grad(by_determinant, 2)(*args)
        close(slope, jax.grad(by_determinant, 2)(*plain(args)))
    else:
        check_gradients(by_determinant, *args)
    density = quax.quaxify(stats.multivariate_normal.pdf)(*args)
    close(density, stats.multivariate_normal.pdf(*plain(args)))


def test_a_mixture():
    def likelihood(x, means, width, weights):
        parts = stats.norm.logpdf(x[:, None], means, width) + log(weights)
        return logsumexp(parts, axis=1).sum()

    args = X, Q([1000, 3000], "m"), Q(0.5, "mile"), jnp.array([0.3, 0.7])
    assert label(quax.quaxify(likelihood)(*args)) == "log(1/m³)"
    check_gradients(likelihood, *args)


def test_a_kalman_filter_s_likelihood():
    def likelihood(readings, dt, noise, state):
        move = jnp.eye(2) + dt * jnp.array([[0.0, 1.0], [0.0, 0.0]])

        def step(carry, reading):
            x, p, total = carry
            x, p = move @ x, move @ p @ move.T
            variance = p[0, 0] + noise**2
            total += stats.norm.logpdf(reading, x[0], jnp.sqrt(variance))
            gain = p[:, 0] / variance
            return (x + gain * (reading - x[0]), p - jnp.outer(gain, p[0]), total), None

        return lax.scan(step, (state, jnp.diag(state**2), 0.0), readings)[0][2]

    args = X, Q(1, "min"), Q(300, "m"), Q([1, 50], ["km", "km/h"])
    close(quax.quaxify(likelihood)(*args), likelihood(*plain(args)))
    slope = quax_units.grad(likelihood, 2)(*args)
    assert_near(slope.m_as("1/m"), jax.grad(likelihood, 2)(*plain(args)), rtol=1e-3)


def test_a_slope_over_a_narrow_range_far_from_si():
    r = jnp.linspace(1, 1.2, 5000)
    fit = quax.quaxify(lambda r, v: jnp.polyfit(log(r), log(v), 1))
    expected = [-0.5, math.log(1000) + math.log(3.0857e19) / 2]
    assert_near(in_si(fit(Q(r, "kpc"), Q(r**-0.5, "km/s"))), expected, rtol=1e-4)


@pytest.mark.parametrize("units", ["fm^3", ["m", "fm^3"]])
def test_an_entry_that_vanishes_only_in_si_raises(units):
    with pytest.raises(FloatingPointError, match="x64"):
        qnp.exp(qnp.log(Q([1e9, 1], units)))


def test_a_density_s_tail_may_vanish():
    logs = quax.quaxify(stats.norm.logpdf)(Q([0, 50], "m"), Q(0, "m"), Q(1, "m"))
    assert_near(qnp.exp(logs).m_as("1/m"), [(2 * np.pi) ** -0.5, 0], rtol=1e-5)


@pytest.mark.parametrize(
    ("unit", "other"),
    [("kHz", "rpm"), ("W/sr", "W"), ("lm", "cd"), ("delta_degF", "degC")],
)
def test_a_logarithm_keeps_what_a_conversion_guards(unit, other):
    logs = qnp.log(Q(3, unit))
    for same in (logs, Q(logs.m, str(logs.units)), pickle.loads(pickle.dumps(logs))):
        assert_near(qnp.exp(same).m_as(unit), 3, rtol=1e-5)
        with pytest.raises(REFUSED):
            qnp.exp(same).to(other)
    if other != "degC":
        with pytest.raises(REFUSED):
            qnp.maximum(logs, qnp.log(Q(1, other)))
