"""Units with libraries that know nothing of them: samplers, quadrature and splines."""

import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pint
import pytest
import scipy.stats
from jax.scipy.stats import norm
from tolerance import assert_near

import quax
import quax_units
from quax_units import Quantity as Q
from quax_units import Scales, in_si, wraps

UNITS = [("m", "s"), ("mile", "h")]

# A speed is inferred from distances at known times. Prior and noise are normal, so
# the posterior is too. These are in metres and seconds.
TIMES, DISTANCES = np.arange(1.0, 6.0), np.array([3.4, 5.7, 9.5, 11.6, 15.3])
PRIOR, WIDTH, NOISE = 2.0, 1.0, 2.0
PRECISION = 1 / WIDTH**2 + TIMES @ TIMES / NOISE**2
MEAN = (PRIOR / WIDTH**2 + TIMES @ DISTANCES / NOISE**2) / PRECISION


def speed_model(length, time):
    """The scales, and the log-density of the numbers that they give."""
    speed = lambda x: Q(x, "m/s").to(f"{length}/{time}")
    times, distances = Q(TIMES, "s").to(time), Q(DISTANCES, "m").to(length)
    scales, prior, width = Scales({"v": speed(3.0)}), speed(PRIOR), speed(WIDTH)

    @quax.quaxify
    def log_posterior(p):
        likelihood = norm.logpdf(distances, p["v"] * times, Q(NOISE, "m"))
        return likelihood.sum() + norm.logpdf(p["v"], prior, width)

    return scales, lambda numbers: in_si(log_posterior(scales.attach(numbers)))


def by_blackjax(log_density):
    blackjax = pytest.importorskip("blackjax")
    adaptation = blackjax.window_adaptation(blackjax.nuts, log_density)
    (state, tuned), history = adaptation.run(jax.random.key(0), {"v": 1.0}, 200)
    step = blackjax.nuts(log_density, **tuned).step
    draw = lambda state, key: (new := step(key, state)[0], new.position)
    keys = jax.random.split(jax.random.key(1), 2000)
    return history.state.position, jax.lax.scan(draw, state, keys)[1]


def by_numpyro(log_density):
    infer = pytest.importorskip("numpyro.infer")
    kernel = infer.NUTS(potential_fn=lambda numbers: -log_density(numbers))
    run = infer.MCMC(kernel, num_warmup=200, num_samples=2000, progress_bar=False)
    run.warmup(jax.random.key(0), init_params={"v": 1.0}, collect_warmup=True)
    warmup = run.get_samples()
    run.run(jax.random.key(1))
    return warmup, run.get_samples()


@pytest.mark.sweep
@pytest.mark.parametrize("sample", [by_blackjax, by_numpyro])
def test_nuts(sample):
    first_steps = []
    for length, time in UNITS:
        scales, log_density = speed_model(length, time)
        warmup, draws = sample(log_density)
        speeds = scales.attach(draws)["v"]
        assert speeds.units == pint.Unit(f"{length}/{time}")
        assert abs(speeds.mean().m_as("m/s") - MEAN) < 0.15 * PRECISION**-0.5
        assert_near(speeds.std().m_as("m/s"), PRECISION**-0.5, rtol=0.12)
        first_steps.append(warmup["v"][:8])
    assert len(np.unique(first_steps[0])) > 2
    assert_near(*first_steps, rtol=1e-3)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    ("name", "build", "reference"),
    [
        ("Normal", lambda a, b: (a, b), lambda a, b: scipy.stats.norm(a, b)),
        ("Uniform", lambda a, b: (a, b), lambda a, b: scipy.stats.uniform(a, b - a)),
        ("Exponential", lambda a, b: (1 / b,), lambda a, b: scipy.stats.expon(0, b)),
        ("StudentT", lambda a, b: (4.0, a, b), lambda a, b: scipy.stats.t(4, a, b)),
    ],
)
def test_numpyro_s_log_prob(name, build, reference, jit):
    family = getattr(pytest.importorskip("numpyro.distributions"), name)
    total = lambda x, a, b: family(*build(a, b)).log_prob(x).sum()
    total = jax.jit(total) if jit else total
    args = Q([1.5, 2], "km"), Q(90_000, "cm"), Q(2, "mile")
    x, a, b = np.array([1500.0, 2000]), 900.0, 3218.688
    exact = lambda a, b: reference(a, b).logpdf(x).sum()
    out = quax.quaxify(total)(*args)
    assert str(out.units) == "log(1/m²)"
    assert_near(in_si(out), exact(a, b), rtol=1e-5)
    slope = (exact(a, b + 0.01) - exact(a, b - 0.01)) / 0.02
    for gradient in (quax_units.grad(total, 2), quax.quaxify(jax.grad(total, 2))):
        assert_near(gradient(*args).m_as("1/m"), slope, rtol=1e-3)
    with pytest.raises(pint.DimensionalityError):
        quax.quaxify(lambda *xs: jnp.exp(total(*xs)))(*args[:2], Q(2, "s"))


@pytest.mark.sweep
@pytest.mark.parametrize(("length", "time"), UNITS)
def test_an_adaptive_integral(length, time):
    quadax = pytest.importorskip("quadax")
    start = Q(20, "m/s").to(f"{length}/{time}")

    def braking_distance(decay, end):
        speed = quax.quaxify(lambda t: start * jnp.exp(-t / decay))
        on_numbers = lambda t: in_si(speed(Q(t, "s")))
        integrate = wraps("m", "s")(lambda end: quadax.quadgk(on_numbers, [0, end])[0])
        return integrate(end)

    decay, end = Q(3, "s").to(time), Q(0.1, "min")
    assert_near(
        braking_distance(decay, end).m_as("m"), 60 * (1 - np.exp(-2)), rtol=1e-4
    )
    slope = quax_units.grad(braking_distance)(decay, end)
    assert_near(slope.m_as("m/s"), 20 * (1 - 3 * np.exp(-2)), rtol=1e-4)


@pytest.mark.parametrize(("length", "time"), UNITS)
def test_a_cubic_spline(length, time):
    interpax = pytest.importorskip("interpax")
    spline = wraps("=Y", ("=X", "=X", "=Y"))(interpax.interp1d)
    knots, at = np.linspace(0, 4, 9), np.array([0.3, 1.7, 3.1])
    heights = Q(4.9 * knots**2, "m").to(length)
    height = lambda t: spline(t, Q(knots, "s").to(time), heights, method="cubic2")
    for run in (height, jax.jit(height), quax.quaxify(height)):
        assert_near(run(Q(1000 * at, "ms")).m_as("m"), 4.9 * at**2, rtol=1e-4)
    speeds = jax.vmap(quax_units.grad(height))(Q(at, "s"))
    assert_near(speeds.m_as("m/s"), 9.8 * at, rtol=1e-4)
    with pytest.raises(pint.DimensionalityError, match="argument `x` of `interp1d`"):
        height(Q(at, "kg"))


@pytest.mark.sweep
def test_the_drug_example(repository, tmp_path):
    pytest.importorskip("blackjax")
    example = runpy.run_path(str(repository / "docs/examples/infer_drug.py"))
    samples, posterior = example["main"](tmp_path / "picture.png")

    # The same posterior from the model's closed form, on a grid, in mg, L and h.
    units = {"absorption": "1/h", "clearance": "L/h", "volume": "L", "noise": "mg/L"}
    ranges = (0.6, 2.4), (4, 8), (22, 42), (0.15, 1.5)
    grid = np.meshgrid(*(np.linspace(*r, 36) for r in ranges), sparse=True)
    rate, clearance, volume, noise = grid
    logs = scipy.stats.expon.logpdf(noise)
    for x, mean in zip(grid, (1.5, 4.8, 40)):
        logs = logs + scipy.stats.gamma.logpdf(x, 4, scale=mean / 4)
    decay = clearance / volume
    for t, y in zip(*map(np.array, (example["TIMES"].m_as("h"), samples.m_as("mg/L")))):
        curve = (np.exp(-decay * t) - np.exp(-rate * t)) * rate / (rate - decay)
        logs = logs + scipy.stats.norm.logpdf(y, 500 * curve / volume, noise)
    weights = np.exp(logs - logs.max())
    weights /= weights.sum()
    for (name, unit), x in zip(units.items(), grid):
        mean = (weights * x).sum()
        deviation = np.sqrt((weights * (x - mean) ** 2).sum())
        draws = np.asarray(posterior[name].m_as(unit))
        assert abs(draws.mean() - mean) < 0.3 * deviation
        assert_near(draws.std(), deviation, rtol=0.25)


def test_a_prior_in_a_wrong_unit_raises_before_sampling():
    scales = Scales({"v": Q(1, "m/s")})
    prior = quax.quaxify(lambda p: norm.logpdf(p["v"], Q(2, "m"), Q(1, "m/s")))
    with pytest.raises(pint.DimensionalityError, match=r"'meter / second'.*'meter'"):
        by_blackjax(lambda numbers: in_si(prior(scales.attach(numbers))))
