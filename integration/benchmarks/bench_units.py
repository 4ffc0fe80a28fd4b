"""What units cost beside plain JAX, and beside unxt where it is installed."""

import time

import diffrax
import jax
import jax.numpy as jnp
from timing import race, report

import quax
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
        compare(f"{satellites} in {units}", calls, 1.03, rounds=40)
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


def recompilation():
    traces = []
    double = jax.jit(lambda q: traces.append(q) or 2 * q)
    spellings = ["J", "joule", "N*m", "m N", "kg*m^2/s^2", "m² kg s⁻²"]
    for unit in spellings * 10:
        double(Quantity(1, unit))
    print(f"Compilations for {len(spellings)} spellings of the joule, 10 calls each")
    report(f"{len(traces)} compilations, per spelling", len(traces) / len(spellings), 1)


if __name__ == "__main__":
    eager_operators()
    tracing()
    recompilation()
    compiled_solves()
