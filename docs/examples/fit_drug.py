"""Fit a two-compartment drug model to blood samples, with errors in units.

Usage: python fit_drug.py [PLOT]. The samples are simulated, with 5 % noise. The four
parameters are one vector, two volumes and two clearances, so their covariance has a
unit for each entry.
"""

import sys

import diffrax
import jax
import jax.numpy as jnp
import optimistix
from matplotlib.figure import Figure

import quax.numpy as qnp
import quax_units
from quax_units import Quantity
from quax_units.diffrax import diffeqsolve
from quax_units.optimistix import least_squares

DOSE = Quantity(500, "mg")
TIMES = Quantity([5, 10, 20, 40, 60, 120, 180, 240, 360, 480, 720], "min")
NOISE = 0.05

NAMES = ["central volume", "peripheral volume", "clearance", "exchange"]
UNITS = ["L", "L", "L/h", "L/h"]
TRUTH, GUESS = Quantity([12, 30, 6, 18], UNITS), Quantity([20, 20, 10, 10], UNITS)


def exchange(t, amounts, parameters):
    volumes, clearance, flow = parameters[:2], parameters[2], parameters[3]
    central, peripheral = amounts / volumes
    moved = flow * (central - peripheral)
    return jnp.array([-clearance * central - moved, moved])


def concentrations(parameters, times=TIMES):
    solution = diffeqsolve(
        diffrax.ODETerm(exchange),
        diffrax.Tsit5(),
        t0=0,
        t1=times[-1],
        dt0=Quantity(5, "min"),
        y0=DOSE * jnp.array([1.0, 0.0]),
        args=parameters,
        saveat=diffrax.SaveAt(ts=times),
        adjoint=diffrax.ForwardMode(),
    )
    return solution.ys[:, 0] / parameters[0]


def misfit(parameters, samples):
    """Each sample's error, in standard deviations."""
    return (concentrations(parameters) - samples) / (NOISE * samples)


def fit(samples, guess):
    """The best parameters, and their covariance."""
    solver = optimistix.LevenbergMarquardt(rtol=1e-4, atol=1e-4)
    best = least_squares(misfit, solver, guess, samples).value
    slopes = quax_units.jacfwd(misfit)(best, samples)
    return best, qnp.linalg.inv(slopes.T @ slopes)


def plot(samples, best, path):
    quax_units.setup_matplotlib()
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    times = Quantity(jnp.linspace(0, 12, 200), "h")
    axes.plot(times, concentrations(best, times), label="fit")
    axes.errorbar(TIMES, samples, 2 * NOISE * samples, fmt="k.", label="samples, ±2σ")
    axes.set_yscale("log")
    axes.legend()
    figure.savefig(path)


def main(path="fit_drug.png"):
    errors = NOISE * jax.random.normal(jax.random.key(0), TIMES.shape)
    samples = concentrations(TRUTH) * (1 + errors)
    best, covariance = fit(samples, GUESS)
    deviations = qnp.sqrt(covariance.diagonal()).to(UNITS)
    for name, value, deviation, truth in zip(NAMES, best, deviations, TRUTH):
        print(f"{name}: {value:.1f~P} ± {deviation:.1f~P} (true: {truth:.0f~P})")
    plot(samples, best, path)
    print(f"Saved {path}")
    return samples, best, covariance


if __name__ == "__main__":
    main(*sys.argv[1:])
