"""A satellite's orbit, with its units checked before the solver runs.

Position is in km, velocity in km/s, time in minutes and GM in m³/s². The vector
field is ordinary JAX, and converts nothing.
"""

import diffrax
import jax.numpy as jnp
import pint

import quax.numpy as qnp
from quax_units import Quantity
from quax_units.diffrax import diffeqsolve

GM = Quantity(3.986004418e14, "m^3/s^2")


def gravity(t, state, args):
    r = state["position"]
    return {
        "position": state["velocity"],
        "velocity": -GM * r / jnp.linalg.norm(r) ** 3,
    }


def gravity_with_a_slip(t, state, args):
    r = state["position"]
    return {
        "position": state["velocity"],
        "velocity": -GM * r / jnp.linalg.norm(r) ** 2,
    }


def propagate(field, start, duration):
    atol = {"position": Quantity(1, "m"), "velocity": Quantity(1, "mm/s")}
    return diffeqsolve(
        diffrax.ODETerm(field),
        diffrax.Tsit5(),
        t0=Quantity(0, "min"),
        t1=duration,
        dt0=Quantity(10, "s"),
        y0=start,
        stepsize_controller=diffrax.PIDController(rtol=1e-7, atol=atol),
    )


def kepler_period(state):
    r, v = qnp.linalg.norm(state["position"]), qnp.linalg.norm(state["velocity"])
    semi_major_axis = 1 / (2 / r - v**2 / GM)
    return (2 * jnp.pi * qnp.sqrt(semi_major_axis**3 / GM)).to("min")


def main():
    start = {
        "position": Quantity([7000, 0, 0], "km"),
        "velocity": Quantity([0, 7.0, 4.0], "km/s"),
    }
    period = kepler_period(start)
    solution = propagate(gravity, start, period)
    end = {name: path[-1] for name, path in solution.ys.items()}
    gap = qnp.linalg.norm(end["position"] - start["position"])

    print(f"Kepler period: {period:.2f~P}, in {solution.stats['num_steps']} steps")
    print(f"Final position: {end['position']:.2f~P}")
    print(f"Final velocity: {end['velocity']:.4f~P}")
    print(f"The orbit closes to within {gap.to('m'):.0f~P}")
    if gap > Quantity(1, "km"):
        raise SystemExit("That is too far: the orbit should close.")

    try:
        propagate(gravity_with_a_slip, start, period)
    except pint.DimensionalityError as error:
        print(f"\nWith a wrong power of r, nothing runs:\n{error}")
    else:
        raise SystemExit("The wrong power of r should have been refused.")


if __name__ == "__main__":
    main()
