"""Sparse solves, Jacobians and stiff PDEs, against scipy. Name some, or run all."""

import functools
import resource
import sys
import time

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import scipy.integrate
import scipy.sparse
import scipy.sparse.linalg
from timing import race, report

from quax_sparse import BCOO, jacobian, spsolve
from quax_sparse._jacobians.colouring import colour, count
from quax_sparse._pattern import Pattern
from quax_sparse.diffrax import Rodas4

TOLERANCE = 1e-6


def laplacian(xp, u):
    """The five-point stencil on a periodic grid, over the last two axes."""
    return sum(xp.roll(u, k, axis) for k in (1, -1) for axis in (-2, -1)) - 4 * u


def stencil_pattern(n):
    offsets = [1 - n, -1, 0, 1, n - 1]
    ring = scipy.sparse.diags_array([1.0] * 5, offsets=offsets, shape=(n, n))
    return scipy.sparse.kronsum(ring, ring, format="csc")


def brusselator(n):
    """The vector field for `np` or `jnp`, the initial state and the pattern."""

    def field(xp, y, feed=3.4):
        (u, v), alpha = y, 10 * (n - 1) ** 2
        made = u**2 * v - feed * u
        return alpha * laplacian(xp, y) + xp.stack([1 - u + made, -made])

    x, y = np.meshgrid(*[np.linspace(0, 1, n)] * 2, indexing="ij")
    start = np.stack([22 * (y * (1 - y)) ** 1.5, 27 * (x * (1 - x)) ** 1.5])
    grid, same = stencil_pattern(n), scipy.sparse.eye_array(n * n)
    return field, start, scipy.sparse.block_array([[grid, same], [same, grid]])


def rough_diffusion(n):
    """Noise that diffuses and reacts. Its fast modes make for many short steps."""
    field = lambda xp, u: 0.01 * n**2 * laplacian(xp, u) + u * (1 - u)
    return field, np.random.default_rng(0).uniform(size=(n, n)), stencil_pattern(n)


def rodas(field, start, *args, tolerance=TOLERANCE):
    term = diffrax.ODETerm(lambda t, y, args: field(jnp, y, *args))
    steps = diffrax.PIDController(tolerance, tolerance)
    return diffrax.diffeqsolve(
        term, Rodas4(), 0, 1, None, start, args, stepsize_controller=steps
    )


def with_scipy(method, field, start, pattern, tolerance=TOLERANCE):
    flat = lambda t, y: field(np, y.reshape(start.shape)).ravel()
    options = {"rtol": tolerance, "atol": tolerance, "jac_sparsity": pattern}
    solution = scipy.integrate.solve_ivp(flat, (0, 1), start.ravel(), method, **options)
    return solution.y[:, -1].reshape(start.shape)


def compare(label, problem, targets):
    field, start, _ = problem
    solve, ends = jax.jit(lambda y: rodas(field, y).ys[0]), {}
    runs = {name: functools.partial(with_scipy, name, *problem) for name in targets}
    runs["Rodas4"] = lambda: solve(start)
    keeping = lambda name: lambda: ends.update({name: np.asarray(runs[name]())})
    seconds = race({name: keeping(name) for name in runs}, rounds=2)
    exact = with_scipy("Radau", *problem, tolerance=1e-9)
    for name, target in targets.items():
        note = ", ".join(
            f"{k} {seconds[k]:.2f} s, error {abs(ends[k] - exact).max():.0e}"
            for k in ("Rodas4", name)
        )
        report(f"{label} / {name}", seconds["Rodas4"] / seconds[name], target, note)


def stiff():
    for n in (32, 64):
        compare(f"Brusselator, N = {n}", brusselator(n), {"BDF": 1, "Radau": 0.5})


def rough():
    for n in (32, 64):
        label = f"rough diffusion, N = {n}"
        compare(label, rough_diffusion(n), {"BDF": 2, "Radau": 0.6})


def gradient(sizes=(100,)):
    for n in sizes:
        field, start, _ = brusselator(n)
        mean = lambda feed, y, field=field: rodas(field, y, feed).ys.mean()
        compiled = jax.jit(jax.grad(mean)).lower(3.4, start).compile()
        megabytes = compiled.memory_analysis().temp_size_in_bytes / 1e6
        label = f"gradient's temporaries, {start.size:,} unknowns / 100 MB"
        report(label, megabytes / 100, 1 if n == 100 else None, f"{megabytes:.0f} MB")


def poisson(n=500, rounds=2):
    line = scipy.sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(n, n))
    matrix = scipy.sparse.kronsum(line, line, format="csc")
    a, exact = BCOO.from_scipy(matrix).plan(), np.cos(np.arange(n * n))
    solve, errors = jax.jit(lambda a, s, b: spsolve(a * s, b * s)), {}
    b, scales = matrix @ exact, iter(1 + np.arange(100) / 100)
    runs = {
        "ours": lambda: solve(a, next(scales), b),
        "scipy": lambda: scipy.sparse.linalg.spsolve(matrix, b),
    }
    check = lambda name: lambda: errors.update({name: abs(runs[name]() - exact).max()})
    seconds = race({name: check(name) for name in runs}, rounds=rounds)
    note = ", ".join(f"{k} {seconds[k]:.2f} s, error {errors[k]:.0e}" for k in runs)
    label = f"Poisson, {n * n:,} unknowns, new values / spsolve"
    report(label, seconds["ours"] / seconds["scipy"], 0.6, note)


def stencil(sizes=(128,)):
    for n in sizes:
        field, start, _ = brusselator(n)
        field, y = functools.partial(field, jnp), jnp.asarray(start)
        whole = jax.jit(jacobian(field))
        jvp = jax.jit(lambda y, dy, field=field: jax.jvp(field, (y,), (dy,))[1])
        matrix = whole(y).reshape(y.size, y.size).to_scipy().tocsr().tocoo()
        pattern = Pattern(np.array(matrix.coords), matrix.shape)
        colours = count(colour(pattern, True).columns)
        runs = {
            "whole": functools.partial(whole, y),
            "jvp": functools.partial(jvp, y, y),
        }
        seconds = race(runs)
        label = f"Jacobian, {y.size:,} unknowns / its JVP"
        note = f"{colours} colours, {seconds['whole'] * 1e3:.2f} ms"
        report(label, seconds["whole"] / seconds["jvp"], 2 * colours, note)


def larger():
    """Ten times the unknowns, each run once."""
    gradient([316])
    stencil([405])
    field, start, _ = problem = brusselator(202)
    solve = jax.jit(lambda y: rodas(field, y).ys[0]).lower(start).compile()
    seconds, ends, peaks = [], [], []
    for run in (lambda: solve(start), lambda: with_scipy("BDF", *problem)):
        before = time.perf_counter()
        ends.append(np.asarray(run()))
        seconds.append(time.perf_counter() - before)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)
    note = f"{seconds[0]:.0f} s, process's peak {peaks[0]:.1f} GB"
    note += f", results {abs(ends[0] - ends[1]).max():.0e} apart"
    report("Brusselator, N = 202 / BDF", seconds[0] / seconds[1], None, note)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    parts = {f.__name__: f for f in (stiff, rough, gradient, stencil, poisson, larger)}
    print(f"Sparse solvers, JAX {jax.__version__}, scipy {scipy.__version__}")
    for name in sys.argv[1:] or parts:
        parts[name]()
