"""Fit a Gaussian Markov random field to noisy, patchy readings, by maximum likelihood.

The field's precision matrix is (κ² + Laplacian)² / scale², which gives it a Matérn
covariance. The likelihood of the readings takes two log-determinants and a solve.
"""

import argparse

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import scipy.optimize
import scipy.sparse

import quax
from quax_sparse import BCOO, diags, eye, spsolve

TRUTH = {"kappa": 0.2, "scale": 1.0, "noise": 0.5}


def grid_laplacian(side):
    steps = scipy.sparse.diags_array([-1.0, 1], offsets=[0, 1], shape=(side - 1, side))
    return BCOO.from_scipy(
        scipy.sparse.kronsum(steps.T @ steps, steps.T @ steps)
    ).plan()


def simulate(laplacian):
    """A field, which of its points are seen, and the readings there."""
    size, rng = laplacian.shape[0], np.random.default_rng(0)
    root = (TRUTH["kappa"] ** 2 * eye(size) + laplacian) / TRUTH["scale"]
    field, seen = spsolve(root, rng.normal(size=size)), rng.random(size) < 0.3
    return (
        field,
        seen,
        np.where(seen, field + TRUTH["noise"] * rng.normal(size=size), 0),
    )


@quax.quaxify
def misfit(logarithms, laplacian, seen, readings):
    """Minus the log-likelihood per reading, less a constant; and the field's mean."""
    kappa, scale, noise = jnp.exp(logarithms)
    root = (kappa**2 * eye(len(seen)) + laplacian) / scale
    posterior = root @ root + diags(seen / noise**2)
    mean = jnp.linalg.solve(posterior, readings / noise**2)
    volume = jnp.linalg.slogdet(posterior)[1] - 2 * jnp.linalg.slogdet(root)[1]
    squares = readings @ (readings - mean) / noise**2
    return (volume + squares) / (2 * seen.sum()) + jnp.log(noise), mean


def fit(*data):
    """The likeliest parameters, and the field's mean under them."""
    step = jax.jit(jax.value_and_grad(misfit, has_aux=True))

    def objective(logarithms):
        (value, _), slopes = step(logarithms, *data)
        return float(value), np.asarray(slopes)

    found = scipy.optimize.minimize(
        objective, np.zeros(3), jac=True, method="L-BFGS-B", bounds=[(-5, 5)] * 3
    )
    if not found.success:
        raise RuntimeError(f"The fit did not converge: {found.message}")
    return dict(zip(TRUTH, np.exp(found.x))), step(found.x, *data)[0][1]


def draw(pictures, side, path):
    figure, axes = plt.subplots(1, 3, figsize=(9, 2.9), layout="constrained")
    reach = max(np.nanmax(abs(values)) for values in pictures.values())
    for ax, (title, values) in zip(axes, pictures.items()):
        image = ax.imshow(values.reshape(side, side), vmin=-reach, vmax=reach)
        ax.set(title=title)
    figure.colorbar(image)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--grid", type=int, default=120, help="points along each side")
    parser.add_argument("--output", default="random_field.png", help="the picture")
    args = parser.parse_args()
    if args.grid < 5:
        parser.error("--grid must be at least 5")

    jax.config.update("jax_enable_x64", True)
    laplacian = grid_laplacian(args.grid)
    field, seen, readings = simulate(laplacian)
    print(f"Fitting {seen.sum():,} readings of {len(seen):,} unknowns ...", flush=True)
    estimates, mean = fit(laplacian, seen, readings)
    for name, value in estimates.items():
        print(f"{name}: {value:.3f} (truly {TRUTH[name]})")
    shown = np.where(seen, readings, np.nan)
    draw(
        {"Field": field, "Readings": shown, "Fitted mean": mean}, args.grid, args.output
    )
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    main()
