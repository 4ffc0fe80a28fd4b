"""Infer a drug model's parameters from noisy blood samples, with blackjax's NUTS.

Usage: python infer_drug.py [PLOT]. The samples are simulated. Priors, noise and the
posterior all have units, and the sampler sees only plain numbers near 1.
"""

import sys

import blackjax
import diffrax
import jax
import jax.numpy as jnp
from jax.scipy.stats import expon, gamma, norm
from matplotlib.figure import Figure

import quax
import quax.numpy as qnp
import quax_units
from quax_units import Quantity, Scales, in_si
from quax_units.diffrax import diffeqsolve

DOSE = Quantity(500, "mg")
TIMES = Quantity([15, 30, 45, 60, 90, 120, 180, 240, 360, 480, 600, 720], "min")
TRUTH = {
    "absorption": Quantity(1.2, "1/h"),
    "clearance": Quantity(6, "L/h"),
    "volume": Quantity(30, "L"),
    "noise": Quantity(0.5, "mg/L"),
}
PRIOR_MEANS = {
    "absorption": Quantity(0.025, "1/min"),
    "clearance": Quantity(80, "mL/min"),
    "volume": Quantity(40, "L"),
    "noise": Quantity(1, "ug/mL"),
}
SCALES = Scales(PRIOR_MEANS)


def transfer(t, amounts, p):
    """A tablet is absorbed from the gut into the blood, and cleared from there."""
    gut, blood = amounts
    absorbed = p["absorption"] * gut
    return -absorbed, absorbed - p["clearance"] * blood / p["volume"]


def concentrations(p, times=TIMES):
    solution = diffeqsolve(
        diffrax.ODETerm(transfer),
        diffrax.Tsit5(),
        t0=0,
        t1=times[-1],
        dt0=Quantity(20, "min"),
        y0=(DOSE, 0 * DOSE),
        args=p,
        saveat=diffrax.SaveAt(ts=times),
        max_steps=40,
    )
    return solution.ys[1] / p["volume"]


@quax.quaxify
def log_posterior(p, samples):
    total = norm.logpdf(samples, concentrations(p), p["noise"]).sum()
    total += expon.logpdf(p["noise"], scale=PRIOR_MEANS["noise"])
    for name in ("absorption", "clearance", "volume"):
        total += gamma.logpdf(p[name], 4.0, scale=PRIOR_MEANS[name] / 4)
    return total


def parameters(position):
    """The sampler moves the logarithms of the parameters over their scales."""
    return SCALES.attach(jax.tree.map(jnp.exp, position))


def infer(samples, key, draws=1000):
    def log_density(position):
        jacobian = sum(position.values())
        return in_si(log_posterior(parameters(position), samples)) + jacobian

    adaptation = blackjax.window_adaptation(blackjax.nuts, log_density)
    start, (first, second) = dict.fromkeys(TRUTH, 0.0), jax.random.split(key)
    (state, tuned), _ = adaptation.run(first, start, 300)
    step = blackjax.nuts(log_density, **tuned).step

    def draw(state, key):
        state, _ = step(key, state)
        return state, state.position

    return parameters(jax.lax.scan(draw, state, jax.random.split(second, draws))[1])


def plot(samples, posterior, path):
    quax_units.setup_matplotlib()
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    course, histogram = figure.subplots(1, 2, width_ratios=[2, 1])
    times = Quantity(jnp.linspace(0, 12, 200), "h")
    curves = jax.vmap(lambda p: concentrations(p, times))(posterior).to("mg/L")
    low, middle, high = qnp.quantile(curves, jnp.array([0.025, 0.5, 0.975]), axis=0)
    course.plot(times, middle, label="posterior median")
    course.fill_between(times, low, high, alpha=0.3, label="95 % interval")
    course.plot(TIMES, samples, "k.", label="samples")
    course.legend()
    histogram.hist(posterior["clearance"].to("L/h"), bins=30)
    histogram.axvline(TRUTH["clearance"], color="k")
    histogram.set_title("clearance, and its true value", fontsize="medium")
    figure.savefig(path)


def main(path="infer_drug.png"):
    errors = TRUTH["noise"] * jax.random.normal(jax.random.key(0), TIMES.shape)
    samples = concentrations(TRUTH) + errors
    posterior = infer(samples, jax.random.key(1))
    for name, truth in TRUTH.items():
        x = posterior[name].to(truth.units)
        print(f"{name}: {x.mean():.2f~P} ± {x.std():.2f~P} (true: {truth:.2f~P})")
    plot(samples, posterior, path)
    print(f"Saved {path}")
    return samples, posterior


if __name__ == "__main__":
    main(*sys.argv[1:])
