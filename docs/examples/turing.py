"""Turing patterns: a stiff reaction-diffusion problem with units and 20,000 unknowns.

Two chemicals react on a periodic square, by Schnakenberg's scheme. The substrate
diffuses much faster than the activator, so that slight noise grows into spots.
"""

import argparse

import diffrax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt

from quax_sparse.diffrax import Rodas4
from quax_units import Quantity
from quax_units.diffrax import diffeqsolve

WIDTH = Quantity(1.0, "mm")
DIFFUSION = Quantity(5, "µm^2/s"), Quantity(2e-6, "cm^2/s")
SUPPLY = Quantity(0.1, "mM/min"), Quantity(0.9, "mM/min")
DECAY = Quantity(1, "1/min")
REACTION = Quantity(1, "1/(mM^2 min)")


def laplacian(c):
    neighbours = sum(jnp.roll(c, k, axis) for k in (1, -1) for axis in (0, 1))
    return (neighbours - 4 * c) / (WIDTH / len(c)) ** 2


def rates(t, state, args):
    activator, substrate = state
    made = REACTION * activator**2 * substrate
    return (
        SUPPLY[0] + made - DECAY * activator + DIFFUSION[0] * laplacian(activator),
        SUPPLY[1] - made + DIFFUSION[1] * laplacian(substrate),
    )


def simulate(grid, times):
    noise = 0.05 * jax.random.normal(jax.random.key(0), (2, grid, grid))
    return diffeqsolve(
        diffrax.ODETerm(rates),
        Rodas4(),
        t0=0,
        t1=times[-1],
        dt0=None,
        y0=(Quantity(1 + noise[0], "mM"), Quantity(0.9 + noise[1], "mM")),
        saveat=diffrax.SaveAt(ts=times),
        stepsize_controller=diffrax.PIDController(rtol=1e-4, atol=Quantity(0.1, "µM")),
        progress_meter=diffrax.TqdmProgressMeter(refresh_steps=1),
    )


def draw(times, activator, path):
    figure, axes = plt.subplots(1, len(times), figsize=(9, 2.9), layout="constrained")
    values, width = activator.to("mM").magnitude, float(WIDTH.to("mm").magnitude)
    for ax, time, value in zip(axes, times, values):
        image = ax.imshow(value, vmin=0, vmax=values.max(), extent=(0, width) * 2)
        ax.set(title=f"{time:.0f~P}", xlabel="mm")
    figure.colorbar(image, label="activator (mM)")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--grid", type=int, default=100, help="points along each side")
    parser.add_argument("--output", default="turing.png", help="the picture to write")
    args = parser.parse_args()
    if args.grid < 2:
        parser.error("--grid must be at least 2")

    times = Quantity([10.0, 16.0, 60.0], "min")
    solution = simulate(args.grid, times)
    activator = solution.ys[0]
    print(f"{2 * args.grid**2:,} unknowns, in {solution.stats['num_steps']} steps")
    print(f"Activator at the end: mean {activator[-1].mean():.3f~P}", end=", ")
    print(f"highest {activator[-1].max():.2f~P}")
    draw(times, activator, args.output)
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    main()
