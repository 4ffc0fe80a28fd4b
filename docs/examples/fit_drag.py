"""Fit a drag coefficient and g to a ball's measured flight, through the ODE solver.

Usage: python fit_drag.py [PLOT]. The measurements are simulated, with noise.
"""

import sys

import diffrax
import jax
import jax.numpy as jnp
import optax
from matplotlib.figure import Figure

import quax_units
from quax_units import Quantity
from quax_units.diffrax import diffeqsolve
from quax_units.optax import scaled

MASS = Quantity(145, "g")
AREA = jnp.pi * Quantity(36.6, "mm") ** 2
AIR_DENSITY = Quantity(1.225, "kg/m^3")
LAUNCH = (Quantity([0, 1], "m"), Quantity([110, 90], "km/h"))
TIMES = Quantity(jnp.linspace(0, 4, 25), "s")
UP = jnp.array([0.0, 1.0])


def flight(t, state, params):
    _, velocity = state
    drag = (
        0.5 * AIR_DENSITY * params["drag"] * AREA * jnp.linalg.norm(velocity) * velocity
    )
    return velocity, -params["g"] * UP - drag / MASS


def positions(params):
    solution = diffeqsolve(
        diffrax.ODETerm(flight),
        diffrax.Heun(),
        t0=TIMES[0],
        t1=TIMES[-1],
        dt0=Quantity(50, "ms"),
        y0=LAUNCH,
        args=params,
        saveat=diffrax.SaveAt(ts=TIMES),
        max_steps=128,
    )
    return solution.ys[0]


def fit(measured, params, steps=300):
    def loss(params):
        return jnp.mean((positions(params) - measured) ** 2)

    optimizer = scaled(
        optax.adam(optax.cosine_decay_schedule(0.1, steps)),
        scales={"drag": 0.5, "g": Quantity(10, "m/s^2")},
        loss_scale=Quantity(1, "m^2"),
    )

    @jax.jit
    def step(params, state):
        value, gradient = quax_units.value_and_grad(loss)(params)
        updates, state = optimizer.update(gradient, state, params)
        return optax.apply_updates(params, updates), state, value

    state = optimizer.init(params)
    for _ in range(steps):
        params, state, value = step(params, state)
    return params, value**0.5


def plot(measured, curves, path):
    quax_units.setup_matplotlib()
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(*measured.T, "k.", label="measured")
    for label, curve in curves.items():
        axes.plot(*curve.T, label=label)
    axes.set_title("Height against distance")
    axes.legend()
    figure.savefig(path)


def main(path="fit_drag.png"):
    truth = {"drag": jnp.array(0.35), "g": Quantity(9.81, "m/s^2")}
    noise = Quantity(20 * jax.random.normal(jax.random.key(0), (len(TIMES), 2)), "cm")
    measured = (positions(truth) + noise).to("m")

    guess = {"drag": jnp.array(0.1), "g": Quantity(25, "ft/s^2")}
    fitted, error = fit(measured, guess)
    print(f"Drag coefficient: {fitted['drag']:.3f} (true: {truth['drag']:.3f})")
    print(f"g: {fitted['g'].to('m/s^2'):.2f~P} (true: {truth['g']:.2f~P})")
    print(f"RMS residual: {error.to('cm'):.0f~P} (noise: 20 cm)")

    plot(measured, {"first guess": positions(guess), "fit": positions(fitted)}, path)
    print(f"Saved {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
