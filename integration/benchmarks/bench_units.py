"""What units cost beside plain JAX, and beside unxt where it is installed."""

import functools
import itertools
import time
import tracemalloc

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from jax.scipy.stats import norm
from matplotlib.figure import Figure
from timing import race, report

import quax
import quax_units
from quax_units import Quantity
from quax_units.diffrax import diffeqsolve

try:
    import unxt
except ImportError:
    unxt = None


def compare(label, contenders, target=None, **options):
    best = race(contenders, **options)
    plain = best.pop("plain")
    report(label, best.pop("ours") / plain, target, f"plain JAX: {plain * 1e6:,.0f} µs")
    for name, seconds in best.items():
        report(f"  {name}", seconds / plain)


def no_unit(x, unit):
    return jnp.asarray(x)


def gravity(t, state, gm):
    r, v = state
    return v, -gm * r / jnp.linalg.norm(r, axis=-1, keepdims=True) ** 3


def orbits(solve, make, satellites, mixed):
    """A day of orbits, as a function of the start, and that start."""
    time_unit, second = ("min", 1 / 60) if mixed else ("s", 1)
    gm = make(3.986e14, "m^3/s^2") if mixed else make(3.986e5, "km^3/s^2")
    atol = make(1e-3, "km"), make(1e-3, "km/s")
    controller = diffrax.PIDController(
        1e-6, 1e-3 if solve is diffrax.diffeqsolve else atol
    )
    times = [make(t * second, time_unit) for t in (0.0, 86400.0, 10.0)]
    radii = jnp.linspace(7000, 7100, satellites)[:, None]
    start = (
        make(radii * jnp.array([1.0, 0, 0]), "km"),
        make(jnp.ones_like(radii) * jnp.array([0, 7.0, 4.0]), "km/s"),
    )

    def run(start):
        term, solver = diffrax.ODETerm(gravity), diffrax.Tsit5()
        sol = solve(term, solver, *times, start, gm, stepsize_controller=controller)
        return sol.ys, sol.stats["num_steps"]

    return run, start


def compile_solve(run, start):
    """A call of the compiled solve, its number of steps, and of host callbacks."""
    compiled = jax.jit(run).lower(start).compile()
    steps = int(jax.tree.leaves(compiled(start))[-1])
    callbacks = compiled.as_text().count("python_cpu_callback")
    return lambda: compiled(start), f"{steps} steps, {callbacks} callbacks"


def on_leaves(run, start):
    """The same solve with arrays in and out, so that a call handles no Quantity."""
    leaves, structure = jax.tree.flatten(start)
    return lambda xs: jax.tree.leaves(run(structure.unflatten(xs))), leaves


def compiled_solves():
    print("Compiled solve: a day of orbits, Tsit5, adaptive")
    for satellites, mixed in [(1, False), (1, True), (256, True)]:
        plain = orbits(diffrax.diffeqsolve, no_unit, satellites, False)
        ours = orbits(diffeqsolve, Quantity, satellites, mixed)
        solves = {
            "plain": compile_solve(*plain),
            "ours": compile_solve(*ours),
            "with magnitudes in and out": compile_solve(*on_leaves(*ours)),
        }
        calls = {name: call for name, (call, _) in solves.items()}
        units = "km, min and m³/s²" if mixed else "km and s"
        compare(f"{satellites} in {units}", calls, 1.05, rounds=40)
        print(f"    plain: {solves['plain'][1]}; ours: {solves['ours'][1]}")


def eager_operators():
    print("Eager operators on 100 floats")
    x, y = jnp.linspace(1, 2, 100), jnp.linspace(2, 3, 100)
    for label, op, other, target in [
        ("m + m", lambda a, b: a + b, "m", 5),
        ("m * s", lambda a, b: a * b, "s", 5),
        ("m + km", lambda a, b: a + b, "km", 5),
        ("m * 2.0", lambda a, b: a * 2.0, "m", None),
    ]:
        pairs = {"plain": (x, y), "ours": (Quantity(x, "m"), Quantity(y, other))}
        if unxt:
            pairs["unxt"] = unxt.Quantity(x, "m"), unxt.Quantity(y, other)
        calls = {
            name: lambda op=op, pair=pair: op(*pair) for name, pair in pairs.items()
        }
        compare(label, calls, target)


def leapfrog(x, v, dt, omega):
    for _ in range(50):
        v = v - omega * omega * x * dt
        x = x + v * dt
    return x, v


def tracing():
    print("Tracing")
    numbers = [jnp.ones(3), jnp.ones(3), jnp.ones(()), jnp.ones(())]
    units = ["m", "m/s", "s", "1/s"]

    def trace(fn, *args):
        # A new function each time, or JAX would find the trace in its cache.
        return lambda: jax.make_jaxpr(lambda *xs: fn(*xs))(*args) and None

    calls = {
        "plain": trace(leapfrog, *numbers),
        "ours": trace(quax.quaxify(leapfrog), *map(Quantity, numbers, units)),
    }
    if unxt:
        calls["unxt"] = trace(
            quax.quaxify(leapfrog), *map(unxt.Quantity, numbers, units)
        )
    compare("300 operations under quaxify", calls, 3, rounds=5)

    def trace_solve(solve, make):
        def run():
            # A new shape each time, for the same reason.
            fn, start = orbits(solve, make, next(sizes), False)
            began = time.perf_counter()
            jax.make_jaxpr(fn)(start)
            return time.perf_counter() - began

        return min(run() for _ in range(3))

    sizes = iter(range(2, 100))
    plain = trace_solve(diffrax.diffeqsolve, no_unit)
    ours = trace_solve(diffeqsolve, Quantity)
    report(
        "the orbit's diffeqsolve", ours / plain, 3, f"plain JAX: {plain * 1e3:.0f} ms"
    )


def kalman(state, P, dt, noise, readings):
    """Position and velocity, from readings of the one or of both."""
    H = jnp.eye(2)[: readings.shape[1]]

    def step(carry, z):
        F = jnp.array([[1, dt], [0, 1]])
        y, P = F @ carry[0], F @ carry[1] @ F.T
        K = jnp.linalg.solve(H @ P @ H.T + jnp.diag(noise**2), H @ P).T
        return (y + K @ (z - H @ y), (jnp.eye(2) - K @ H) @ P), y

    return jax.lax.scan(step, (state, P), readings)[1]


def kalman_arguments(make, length, time, sensors):
    units = [length, f"{length}/{time}"]
    squares = [[f"({a}) * ({b})" for b in units] for a in units]
    readings = jax.random.normal(jax.random.key(0), (5000, sensors))
    return (
        make([0.0, 1.0], units),
        make([[4.0, 1.0], [1.0, 3.0]], squares),
        make(0.1, time),
        make([0.5] * sensors, units[:sensors]),
        make(readings, units[:sensors]),
    )


def pendulum(solve, make):
    g_over_l, atol = make(9.8, "1/s^2"), make([1e-7, 1e-7], ["1/s", ""])
    term = diffrax.ODETerm(lambda t, y, _: jnp.array([-g_over_l * jnp.sin(y[1]), y[0]]))
    times = [make(t, "s") for t in (0.0, 100.0, 0.01)]
    controller = diffrax.PIDController(1e-6, 1e-7 if make is no_unit else atol)

    def run(start):
        sol = solve(
            term, diffrax.Tsit5(), *times, start, stepsize_controller=controller
        )
        return sol.ys, sol.stats["num_steps"]

    return run, make([0.0, 0.5], ["1/s", ""])


def waves(state, dt, stiffness):
    """Ten steps of a wave equation, on positions and then velocities in one vector."""
    for _ in range(10):
        x, v = jnp.split(state, 2)
        force = stiffness * (jnp.roll(x, 1) - 2 * x + jnp.roll(x, -1))
        state = state + dt * jnp.concatenate([v, force])
    return state


def traced_afresh(fn, *args):
    """The time to trace a function, with none of JAX's caches or ours to help."""
    jax.clear_caches()
    began = time.perf_counter()
    jax.make_jaxpr(fn)(*args)
    return time.perf_counter() - began


def several_units():
    print("Several units in one array")
    for sensors, length, unit in [(1, "m", "s"), (2, "m", "s"), (2, "km", "h")]:
        plain = kalman_arguments(no_unit, length, unit, sensors)
        ours = kalman_arguments(Quantity, length, unit, sensors)
        calls = {
            "plain": functools.partial(jax.jit(kalman), *plain),
            "ours": functools.partial(jax.jit(quax.quaxify(kalman)), *ours),
        }
        label = f"compiled Kalman filter, {sensors} of 2 read, in {length} and {unit}"
        compare(label, calls, 1.05, rounds=40)
    solves = {
        "plain": compile_solve(*pendulum(diffrax.diffeqsolve, no_unit)),
        "ours": compile_solve(*pendulum(diffeqsolve, Quantity)),
    }
    compare("compiled pendulum", {k: v[0] for k, v in solves.items()}, 1.05, rounds=40)
    print(f"    plain: {solves['plain'][1]}; ours: {solves['ours'][1]}")

    def best(fn, *args):
        return min(traced_afresh(fn, *args) for _ in range(5))

    theirs = best(kalman, *plain)
    ratio = best(quax.quaxify(kalman), *ours) / theirs
    report("tracing that filter", ratio, 4, f"plain JAX: {theirs * 1e3:.0f} ms")
    state = jnp.ones(10**6)
    theirs = traced_afresh(waves, state, 0.1, 1.0)
    state = Quantity(state, ["m"] * 500_000 + ["m/s"] * 500_000)
    args = state, Quantity(100, "ms"), Quantity(1, "1/s^2")
    extra = traced_afresh(quax.quaxify(waves), *args) - theirs
    report("tracing a million entries: extra time, over a second", extra, 1)


def likelihoods():
    print("The gradient of a compiled log-likelihood")

    def normal(parameters, times, distances):
        speed, noise = parameters
        return norm.logpdf(distances, speed * times, noise).sum()

    def mixture(parameters, times, distances):
        speed, noise = parameters
        parts = [norm.logpdf(distances, speed * times, k * noise) for k in (1, 5)]
        return logsumexp(jnp.stack(parts), axis=0).sum()

    def arguments(make, count):
        times = jnp.linspace(1, 2, count)
        parameters = make(50.0, "km/h"), make(300.0, "m")
        return parameters, make(times, "min"), make(times + jnp.sin(times), "km")

    for count, fn in itertools.product((10**5, 10**6), (normal, mixture)):
        plain, ours = jax.jit(jax.grad(fn)), jax.jit(quax_units.grad(fn))
        calls = {
            "plain": functools.partial(plain, *arguments(no_unit, count)),
            "ours": functools.partial(ours, *arguments(Quantity, count)),
        }
        compare(f"{fn.__name__}, {count:,} readings", calls, 1.05, rounds=40)


def large_mixed_arrays():
    print("Large arrays with 12 units")
    units = ["m", "m/s", "rad", "rad/s", "kg", "K", "Pa", "A", "V", "mol", "N", "J"]
    vector = lambda n: Quantity(jnp.ones(n), (units * n)[:n])
    outer = quax.quaxify(jnp.outer)
    s = vector(1000)
    F, P = outer(s, 1 / s), outer(s, s)
    tracemalloc.start()
    jax.jit(quax.quaxify(jnp.matmul)).trace(F, P)
    peak = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    report("tracing F @ P at n = 1,000: peak memory, over 200 MB", peak / 200, 1)
    small, large = (
        traced_afresh(quax.quaxify(jnp.prod), vector(n)) for n in (10**5, 10**6)
    )
    report("tracing a prod of 10⁶ entries, over one of 10⁵", large / small, 10)


def recompilation():
    traces = []
    double = jax.jit(lambda q: traces.append(q) or 2 * q)
    spellings = ["J", "joule", "N*m", "m N", "kg*m^2/s^2", "m² kg s⁻²"]
    for unit in spellings * 10:
        double(Quantity(1, unit))
    print(f"Compilations for {len(spellings)} spellings of the joule, 10 calls each")
    report(f"{len(traces)} compilations, per spelling", len(traces) / len(spellings), 1)


def plots():
    print("Plots of 1,000 points on new axes, before rendering")
    quax_units.setup_matplotlib()
    x, y = np.arange(1000.0), np.random.default_rng(0).random(1000)

    def seconds(method, args):
        axes = Figure().add_subplot()
        began = time.perf_counter()
        getattr(axes, method)(*args)
        return time.perf_counter() - began

    for method, plain in [
        ("plot", (x, y)),
        ("scatter", (x, y)),
        ("bar", (x, y)),
        ("errorbar", (x, y, y / 9)),
        ("hist", (y,)),
    ]:
        ours = [Quantity(numbers, "m") for numbers in plain]
        turns = [[seconds(method, args) for args in (plain, ours)] for _ in range(15)]
        theirs, mine = np.min(turns, axis=0)
        report(method, mine / theirs, 3, f"plain arrays: {theirs * 1e3:.2f} ms")


if __name__ == "__main__":
    eager_operators()
    tracing()
    recompilation()
    compiled_solves()
    several_units()
    likelihoods()
    large_mixed_arrays()
    plots()
