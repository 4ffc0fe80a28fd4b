"""The vibration modes of a steel plate, and where thickening it would raise its pitch.

The plate is thin, simply supported along its edges, and may vary in thickness. Its
bending energy is that of Kirchhoff's theory, by finite differences on a grid.
"""

import argparse

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import scipy.sparse

import quax
from quax_sparse import BCOO, eigsh
from quax_units import Quantity

LENGTH, WIDTH = 60.0, 40.0  # In cm.
POISSON = 0.3


def differences(rows, columns):
    """Matrices that act on the deflections at the inner points of a grid.

    They give the second differences along x and y at those points, the mixed one in
    each cell, and the mean over each cell's corners.
    """

    def along(n):
        step = scipy.sparse.eye_array(n + 1, n) - scipy.sparse.eye_array(n + 1, n, k=-1)
        return (
            scipy.sparse.eye_array(n),
            step,
            -step.T @ step,
            abs(step) / abs(step).sum(1)[:, None],
        )

    (iy, dy, dyy, my), (ix, dx, dxx, mx) = along(rows), along(columns)
    pairs = (iy, dxx), (dyy, ix), (dy, dx), (my, mx), (iy, ix)
    return [BCOO.from_scipy(scipy.sparse.kron(*pair, "csr")).plan() for pair in pairs]


@quax.quaxify
def modes(thickness, operators, plate, count):
    """The lowest natural frequencies, and the shape of each."""
    (xx, yy, xy, mean, same), (length, width, young, density) = operators, plate
    rows, columns = thickness.shape
    dx, dy, h = length / (columns + 1), width / (rows + 1), thickness.ravel()
    xx, yy, xy = xx / dx**2, yy / dy**2, xy / (dx * dy)
    rigidity = young * h**3 / (12 * (1 - POISSON**2))
    bending = xx.T * rigidity @ (xx + POISSON * yy) + yy.T * rigidity @ (
        yy + POISSON * xx
    )
    twisting = 2 * (1 - POISSON) * xy.T * (mean @ rigidity) @ xy
    squares, shapes = eigsh(bending + twisting, count, same * density * h, sigma=0)
    return jnp.sqrt(squares) / (2 * jnp.pi), shapes.T.reshape(count, rows, columns)


def analyse(rows, millimetres=2.0, count=3):
    """Frequencies in Hz, their shapes, and the first one's slopes in Hz/mm."""
    grid = rows, 3 * (rows + 1) // 2 - 1
    steel = Quantity(200.0, "GPa"), Quantity(7.85, "g/cm^3")
    plate = Quantity(LENGTH, "cm"), Quantity(WIDTH, "cm"), *steel
    operators = differences(*grid)

    def lowest(millimetres):
        frequencies, shapes = modes(
            Quantity(millimetres, "mm"), operators, plate, count
        )
        hertz = frequencies.m_as("1/s")
        return hertz[0], (hertz, shapes.magnitude)

    gradient = jax.jit(jax.grad(lowest, has_aux=True))
    slopes, (hertz, shapes) = gradient(jnp.full(grid, millimetres))
    return hertz, shapes, slopes


def draw(hertz, shapes, slopes, path):
    figure, axes = plt.subplots(2, 2, figsize=(8, 5.4), layout="constrained")
    extent = 0, LENGTH, 0, WIDTH
    for ax, frequency, shape in zip(axes.flat, hertz, shapes):
        reach = abs(shape).max()
        ax.imshow(shape, cmap="RdBu_r", vmin=-reach, vmax=reach, extent=extent)
        ax.set(title=f"{frequency:.1f} Hz", ylabel="cm")
    per_area = slopes * slopes.size / (LENGTH * WIDTH)
    image = axes[1, 1].imshow(per_area, extent=extent)
    axes[1, 1].set(title="Gain of the lowest from thickening")
    figure.colorbar(image, label="Hz per mm and cm²")
    figure.savefig(path, dpi=80, bbox_inches="tight")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--grid", type=int, default=79, help="points across the width")
    parser.add_argument("--output", default="plate.png", help="the picture to write")
    args = parser.parse_args()
    if args.grid < 2:
        parser.error("--grid must be at least 2")

    jax.config.update("jax_enable_x64", True)  # Fourth differences need the digits.
    hertz, shapes, slopes = analyse(args.grid)
    print(f"{slopes.size:,} unknowns. Frequencies: {np.round(hertz, 2)} Hz")
    print(f"Thickening the whole plate raises the lowest by {slopes.sum():.2f} Hz/mm")
    draw(hertz, shapes, slopes, args.output)
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    main()
