"""Balance a pole on a cart, with the state as one vector in four units.

We linearise the motion, design a discrete LQR controller by iterating the Riccati
equation, and estimate the state from noisy positions with an extended Kalman filter.
Everything but the constants is ordinary JAX, and every entry of every matrix has its
unit checked while it is traced.
"""

import argparse

import jax
import jax.numpy as jnp
from matplotlib.figure import Figure

import quax
import quax_units
from quax_units import Quantity

CART, BOB = Quantity(1, "kg"), Quantity(100, "g")
POLE, G = Quantity(50, "cm"), Quantity(9.81, "m/s^2")
STEP = Quantity(20, "ms")

# The cart's position and velocity, then the pole's angle and angular velocity.
UNITS = ["m", "m/s", "deg", "deg/s"]
UPRIGHT, NO_FORCE = Quantity([0, 0, 0, 0], UNITS), Quantity([0], "N")
START = Quantity([0.2, 0, 10, 0], UNITS)

# The controller's cost is 1 for an error, or a force, of these sizes.
TOLERATED, EFFORT = Quantity([0.1, 0.5, 5, 50], UNITS), Quantity([2], "N")
# The filter's uncertainty at the start, in each step, and in each measurement.
DOUBT = Quantity([0.3, 0.1, 15, 10], UNITS)
DISTURBANCE = Quantity([0.1, 2, 0.01, 0.5], ["mm", "mm/s", "deg", "deg/s"])
SENSOR_NOISE = Quantity([5, 0.5], ["mm", "deg"])


def rates(state, force):
    _, velocity, angle, spin = state
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    push = force[0] + BOB * sin * (POLE * spin**2 - G * cos)
    acceleration = push / (CART + BOB * sin**2)
    return jnp.array(
        [velocity, acceleration, spin, (G * sin - acceleration * cos) / POLE]
    )


def advance(state, force):
    """One step of the midpoint method."""
    return state + STEP * rates(state + STEP / 2 * rates(state, force), force)


def measure(state):
    return state[::2]


@jax.jit
@quax.quaxify
def design(state, force):
    """The linearised motion, and the gain that minimises the cost."""
    A, B = quax_units.jacfwd(advance, (0, 1))(state, force)
    Q, R = jnp.diag(1 / TOLERATED**2), jnp.diag(1 / EFFORT**2)
    gain = lambda P: jnp.linalg.solve(R + B.T @ P @ B, B.T @ P @ A)

    def riccati(_, P):
        K = gain(P)
        return Q + K.T @ R @ K + (A - B @ K).T @ P @ (A - B @ K)

    return A, B, gain(jax.lax.fori_loop(0, 1000, riccati, Q))


def filter_step(estimate, P, force, reading):
    F = quax_units.jacfwd(advance)(estimate, force)
    estimate = advance(estimate, force)
    P = F @ P @ F.T + jnp.diag(DISTURBANCE**2)
    H = quax_units.jacfwd(measure)(estimate)
    R = jnp.diag(SENSOR_NOISE**2)
    K = jnp.linalg.solve(H @ P @ H.T + R, H @ P).T
    # Joseph's form, which keeps P symmetric in float32.
    kept = jnp.eye(4) - K @ H
    return estimate + K @ (reading - measure(estimate)), kept @ P @ kept.T + K @ R @ K.T


@jax.jit
@quax.quaxify
def simulate(start, guess, gain, keys):
    """The true states and their estimates, with the controller acting on the latter."""

    def step(carry, key):
        state, estimate, P = carry
        noise, force = jax.random.normal(key, (6,)), -gain @ estimate
        state = advance(state, force) + DISTURBANCE * noise[:4]
        reading = measure(state) + SENSOR_NOISE * noise[4:]
        estimate, P = filter_step(estimate, P, force, reading)
        return (state, estimate, P), (state, estimate)

    return jax.lax.scan(step, (start, guess, jnp.diag(DOUBT**2)), keys)[1]


def plot(states, estimates, path):
    quax_units.setup_matplotlib()
    times = (STEP * jnp.arange(1, len(states) + 1)).to("s")
    names = ["position", "velocity", "angle", "angular velocity"]
    figure = Figure(figsize=(6, 7), layout="constrained")
    axes = figure.subplots(4, sharex=True)
    for axis, name, true, estimated in zip(
        axes, names, states.to(UNITS).T, estimates.to(UNITS).T
    ):
        axis.plot(times, true, label="true")
        axis.plot(times, estimated, "--", label="estimated")
        axis.set_title(name, loc="left", fontsize="medium")
        axis.label_outer()
    axes[0].legend()
    figure.savefig(path)


def main(picture):
    _, _, gain = design(UPRIGHT, NO_FORCE)
    print(f"Gain: {gain[0].to(['N/m', 'N*s/m', 'N/rad', 'N*s/rad']):.2f~P}")
    keys = jax.random.split(jax.random.key(0), 250)
    states, estimates = simulate(START, UPRIGHT, gain, keys)
    print(f"After {(STEP * len(keys)).to('s'):.0f~P}: {states[-1].to(UNITS):.3f~P}")
    plot(states, estimates, picture)
    print(f"Wrote {picture}")
    return gain, states, estimates


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", default="cart_pole.png")
    main(parser.parse_args().picture)
