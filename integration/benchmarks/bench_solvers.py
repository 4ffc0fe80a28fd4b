"""Sparse solves, Jacobians and stiff PDEs, against scipy. Name some, or run all.

A name that ends in 10 has ten times the unknowns. `--default` sets `[fast]` aside.
"""

import functools
import itertools
import resource
import sys
import time

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import scipy.integrate
import scipy.sparse
import scipy.sparse.linalg
from timing import race, report

import quax
from quax_sparse import BCOO, eigsh, jacobian, spsolve
from quax_sparse._jacobians.colouring import colour, count
from quax_sparse._pattern import Pattern
from quax_sparse._solve import cholmod, factors, host
from quax_sparse._solve.store import Store
from quax_sparse.diffrax import Rodas4

TOLERANCE = 1e-6
if "--default" in sys.argv:
    cholmod.cvxopt = None
FAST = cholmod.cvxopt is not None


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
    runs["Rodas4"] = forgetting(lambda: solve(start))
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
        compare(
            f"Brusselator, N = {n}",
            brusselator(n),
            {"BDF": 0.7 if FAST else 1.1, "Radau": 0.5},
        )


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


def poisson_matrix(*sides):
    lines = [
        scipy.sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(n, n))
        for n in sides
    ]
    return functools.reduce(scipy.sparse.kronsum, lines).tocsc()


def forgetting(run, patterns=False):
    """A run that finds no factorisation kept, and perhaps no ordering either."""

    def afresh():
        host.factorisations = Store()
        if patterns:
            factors._structures = Store()
        return run()

    return afresh


def timed(runs, rounds):
    """Each run's best time, and its result. The first round is timed too."""
    seconds, results = dict.fromkeys(runs, np.inf), {}
    for name, run in [*runs.items()] * rounds:
        before = time.perf_counter()
        results[name] = jax.block_until_ready(run())
        seconds[name] = min(seconds[name], time.perf_counter() - before)
    return seconds, results


def compiled(function, *args):
    return functools.partial(jax.jit(function).lower(*args).compile(), *args)


def by_cholmod(matrix, b):
    cvxopt, lower = cholmod.cvxopt, scipy.sparse.tril(matrix)
    parts = lower.data, *(x.astype(np.int64) for x in lower.coords)
    x = cvxopt.matrix(b)
    cvxopt.cholmod.linsolve(cvxopt.spmatrix(*map(cvxopt.matrix, parts)), x)
    return np.ravel(x)


def direct(sides, is_new, rival, target, rounds):
    matrix = poisson_matrix(*sides)
    exact = np.cos(np.arange(matrix.shape[0]))
    a, b = BCOO.from_scipy(matrix).plan(), matrix @ exact
    runs = {"ours": forgetting(compiled(spsolve, a, b), patterns=is_new)}
    if not is_new:
        runs["ours"]().block_until_ready()
    if rival == "splu":
        runs[rival] = lambda: scipy.sparse.linalg.splu(matrix).solve(b)
    else:
        runs[rival] = lambda: by_cholmod(matrix, b)
    seconds, results = timed(runs, rounds)
    note = ", ".join(
        f"{k} {seconds[k]:.2f} s, error {abs(results[k] - exact).max():.0e}"
        for k in runs
    )
    label = f"Poisson, {len(sides)}-D, {len(b):,} unknowns / {rival}"
    report(label, seconds["ours"] / seconds[rival], target, note)


def poisson(n=500, rounds=2):
    direct((n, n), False, "splu", 0.25 if FAST else 0.6, rounds)


def solid(sides=(40, 40, 40)):
    direct(sides, True, *(("CHOLMOD", 1.3, 2) if FAST else ("splu", 0.2, 1)))


def long_solid():
    if FAST:
        return direct((40, 40, 400), True, "CHOLMOD", 1.3, 1)
    runs = {}  # At this size `splu` needs too much memory to compare with.
    for length in (40, 400):
        a = BCOO.from_scipy(poisson_matrix(40, 40, length)).plan()
        runs[length] = forgetting(compiled(spsolve, a, np.ones(a.shape[0])), True)
    seconds, _ = timed(runs, 1)
    note = f"{seconds[400]:.0f} s, {peak()}"
    report(
        "Poisson, 3-D, 640,000 unknowns / 64,000",
        seconds[400] / seconds[40],
        None,
        note,
    )


def logdet(n=500):
    a = BCOO.from_scipy(poisson_matrix(n, n)).plan()
    value = lambda a: quax.quaxify(jnp.linalg.slogdet)(a)[1]
    runs = {"value": compiled(value, a), "gradient": compiled(jax.grad(value), a)}
    runs["value"]().block_until_ready()
    seconds, results = timed({k: forgetting(run) for k, run in runs.items()}, 1)
    trace = (results["gradient"].data * a.data).sum() / n**2
    note = f"{seconds['gradient']:.1f} s, error {abs(trace - 1):.0e}, {peak()}"
    label = f"gradient of slogdet, {n * n:,} unknowns / its value"
    report(label, seconds["gradient"] / seconds["value"], 25 if FAST else None, note)


def small(count=4000):
    a, scales = BCOO.from_scipy(poisson_matrix(20)).plan(), np.linspace(1, 2, count)
    each = lambda solve, a: jax.vmap(lambda s: solve(a * s, jnp.ones(20)))
    runs = {
        "ours": compiled(each(spsolve, a), scales),
        "dense": compiled(each(jnp.linalg.solve, a.todense()), scales),
    }
    seconds = race(runs, rounds=5)
    label = f"{count:,} systems of 20 unknowns / dense JAX"
    report(label, seconds["ours"] / seconds["dense"], 3, f"{seconds['ours']:.3f} s")


def eigenpairs(sides=(250, 400), rounds=2):
    matrix = poisson_matrix(*sides)
    ours = compiled(lambda a: eigsh(a, 10, sigma=0.0), BCOO.from_scipy(matrix).plan())
    runs = {
        "ours": forgetting(ours, patterns=True),
        "scipy": lambda: scipy.sparse.linalg.eigsh(matrix, 10, sigma=0.0),
    }
    seconds, results = timed(runs, rounds)
    apart = abs(results["ours"][0] / np.sort(results["scipy"][0]) - 1).max()
    label = f"ten eigenpairs, {matrix.shape[0]:,} unknowns / scipy"
    note = f"{seconds['ours']:.1f} s, {apart:.0e} apart"
    report(label, seconds["ours"] / seconds["scipy"], 1.0 if FAST else 1.2, note)


def stock(sizes=(100_000,)):
    field = lambda u, s: jnp.diff(jnp.pad(u, 1), 2) - u**3 + s

    def newton(s, u):
        return optimistix.root_find(
            field, optimistix.Newton(1e-8, 1e-8), u, s
        ).value.sum()

    def kvaerno(s, u):
        term, steps = (
            diffrax.ODETerm(lambda t, *x: field(*x)),
            diffrax.PIDController(1e-4, 1e-6),
        )
        return diffrax.diffeqsolve(
            term, diffrax.Kvaerno5(), 0, 1, None, u, s, stepsize_controller=steps
        ).ys

    programs = {
        "Newton's gradient": jax.grad(quax.quaxify(newton)),
        "Kvaerno5": quax.quaxify(kvaerno),
    }
    for n, (name, program) in itertools.product(sizes, programs.items()):
        analysis = jax.jit(program).lower(1.0, jnp.ones(n)).compile().memory_analysis()
        megabytes = analysis.temp_size_in_bytes / 1e6
        label = f"stock {name}, {n:,} unknowns / 300 MB"
        report(label, megabytes / 300, 1, f"{megabytes:.0f} MB")


def peak():
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return f"process's peak {gigabytes:.1f} GB"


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


def long_stiff():
    field, start, _ = problem = brusselator(202)
    ours = compiled(lambda y: rodas(field, y).ys[0], start)
    seconds, ends = timed({"ours": ours, "BDF": lambda: with_scipy("BDF", *problem)}, 1)
    note = f"{seconds['ours']:.0f} s, {abs(ends['ours'] - ends['BDF']).max():.0e} apart"
    report("Brusselator, N = 202 / BDF", seconds["ours"] / seconds["BDF"], None, note)


USUAL = (
    stiff,
    rough,
    gradient,
    stencil,
    poisson,
    solid,
    logdet,
    small,
    eigenpairs,
    stock,
)
TEN_TIMES = {
    "stiff": long_stiff,
    "gradient": lambda: gradient([316]),
    "stencil": lambda: stencil([405]),
    "poisson": lambda: poisson(1581, rounds=1),
    "solid": long_solid,
    "logdet": lambda: logdet(1581),
    "small": lambda: small(40_000),
    "eigenpairs": lambda: eigenpairs((800, 1250), rounds=1),
    "stock": lambda: stock([1_000_000]),
}

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    parts = {f.__name__: f for f in USUAL} | {f"{k}10": f for k, f in TEN_TIMES.items()}
    install = "with [fast]" if FAST else "default"
    print(
        f"Sparse solvers, {install}, JAX {jax.__version__}, scipy {scipy.__version__}"
    )
    for name in [x for x in sys.argv[1:] if x != "--default"] or parts:
        parts[name]()
