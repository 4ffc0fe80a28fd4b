"""The cost of `quaxify` itself, beside plain JAX and beside PyPI's quax.

PyPI's quax cannot share an environment with ours. Give the interpreter of one that
has it as `--pypi-python`; it runs the first four measurements against its own plain
JAX.
"""

import argparse
import contextlib
import gc
import json
import subprocess
import time
import tracemalloc

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import set_current_trace, take_current_trace
from timing import race, report

import quax


class Wrapped(quax.ArrayValue):
    array: jax.Array

    def aval(self):
        return jax.typeof(self.array)

    def materialise(self):
        return self.array


class Other(Wrapped):
    pass


class Joining(Wrapped):
    def materialise(self):
        raise TypeError("A Joining refuses.")

    def join(self, other):
        return self, other if isinstance(other, Joining) else Joining(other)


@quax.register(lax.add_p)
def add(x: Wrapped, y: Wrapped):
    return Wrapped(lax.add(x.array, y.array))


@quax.register(lax.dot_general_p)
def _(x: Wrapped, y: Wrapped, **params):
    return Wrapped(lax.dot_general_p.bind(x.array, y.array, **params))


X = jnp.ones(8)
V = Wrapped(X)


def additions(count):
    def fn(a, b):
        for _ in range(count):
            a = a + b
        return a

    return fn


def tracing(fn, *args):
    return lambda: jax.make_jaxpr(lambda *xs: fn(*xs))(*args) and None


def ratio(ours, plain, **options):
    times = race({"ours": ours, "plain": plain}, **options)
    return times["ours"] / times["plain"]


def overheads():
    fn = additions(1000)
    ours = quax.quaxify(fn)
    step, leaves = jax.jit(lambda xs: [x + 1 for x in xs]), [X + i for i in range(100)]
    steps = lambda: [step(leaves) and None for _ in range(30)]
    warm, warm_plain = jax.jit(quax.quaxify(additions(1))), jax.jit(additions(1))
    return [
        ratio(tracing(ours, V, V), tracing(fn, X, X), rounds=10),
        ratio(lambda: ours(V, V), lambda: fn(X, X)),
        ratio(lambda: warm(V, V).array, lambda: warm_plain(X, X), rounds=30),
        ratio(quax.quaxify(steps), steps),
    ]


def eager_without_quax():
    """What any tracer costs: one that runs the same rule, and decides nothing."""

    class Tracer(jax.core.Tracer):
        def __init__(self, trace, value):
            self._trace, self.value, self.aval = trace, value, Wrapped.aval(value)

    class Trace(jax.core.Trace):
        def process_primitive(self, primitive, tracers, params):
            with set_current_trace(below):
                return [Tracer(self, add(*(x.value for x in tracers)))]

    with take_current_trace() as below:
        fn, trace = additions(1000), Trace()

    def bare():
        with set_current_trace(trace):
            return fn(Tracer(trace, V), Tracer(trace, V)).value

    ours = quax.quaxify(fn)
    times = race({"ours": lambda: ours(V, V), "bare": bare, "plain": lambda: fn(X, X)})
    report("eager a + b on a bare tracer / plain JAX", times["bare"] / times["plain"])
    report("eager a + b inside quaxify / a bare tracer", times["ours"] / times["bare"])


def warm_call_without_quax():
    """What it costs to pass Equinox modules through `jit`, with no `quaxify` at all."""

    class Module(eqx.Module):
        array: jax.Array

    by_hand = jax.jit(lambda a, b: Module(a.array + b.array))
    warm, module = jax.jit(quax.quaxify(additions(1))), Module(X)
    ours, theirs = lambda: warm(V, V).array, lambda: by_hand(module, module).array
    report("warm jit(quaxify(f)) / jit on plain Equinox modules", ratio(ours, theirs))


def compiled_costs():
    def program(w, x):
        return lax.scan(lambda c, _: (w @ c + x, None), x, length=5)[0]

    w = jnp.ones((256, 256))
    ours = jax.jit(quax.quaxify(program)).lower(Wrapped(w), Wrapped(w)).compile()
    plain = jax.jit(program).lower(w, w).compile()
    flops = [c.cost_analysis()["flops"] for c in (ours, plain)]
    memory = [c.memory_analysis().temp_size_in_bytes for c in (ours, plain)]
    report("compiled FLOPs / hand-written", flops[0] / flops[1], 1)
    report("compiled temporaries / hand-written", memory[0] / memory[1], 1)


def nested(depth):
    """Loops of which every carry starts as one wrapper and comes back as another."""

    def level(depth, start, step):
        if not depth:
            return step + step
        return lax.fori_loop(0, 2, lambda _, c: level(depth - 1, start, step), start)

    return tracing(quax.quaxify(lambda *xs: level(depth, *xs)), Other(X), V)


def delay_line(length):
    """A loop that hands a Value from each of its carries to the next."""

    def fn(x):
        shift = lambda line, _: ([x, *line[:-1]], None)
        return lax.scan(shift, [jnp.zeros(8)] * length, length=length)[0]

    return tracing(quax.quaxify(fn), Joining(X))


def refusal(depth):
    """Nested loops that start from zeros, with a step at the centre that is refused."""

    def level(x, depth):
        if not depth:
            return jnp.sin(x)
        step = lambda c, _: (c + level(x, depth - 1), None)
        return lax.scan(step, jnp.zeros(8), length=2)[0]

    def refused():
        with contextlib.suppress(TypeError):
            tracing(quax.quaxify(lambda x: level(x, depth)), Joining(X))()

    return refused


def scaling():
    report(
        "trace time per carry, 300 / 30", ratio(delay_line(300), delay_line(30)) / 10
    )
    report(
        "time to refuse per loop, six deep / three", ratio(refusal(6), refusal(3)) / 2
    )
    long, short = (tracing(quax.quaxify(additions(n)), V, V) for n in (10_000, 1000))
    report(
        "trace time per operation, 10,000 / 1,000", ratio(long, short, rounds=3) / 10
    )
    report(
        "trace time per loop, six deep / three deep", ratio(nested(6), nested(3)) / 2
    )


def memory_growth():
    fn = quax.quaxify(lambda a, b, k: lax.cond(True, jnp.add, jnp.add, a, b) * k)

    def held_after(calls):
        for i in range(calls):
            fn(V, V, time.time() + i)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after(10)
    tracemalloc.start()
    before, after = held_after(100), held_after(10_000)
    tracemalloc.stop()
    print(f"  Python memory gained over 10,000 eager calls: {after - before:,} bytes")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pypi-python", help="an interpreter that has PyPI's quax")
    parser.add_argument("--json", action="store_true", help="print only the overheads")
    options = parser.parse_args()
    if options.json:
        print(json.dumps(overheads()))
        return
    notes = [""] * 4
    if options.pypi_python:
        command = [options.pypi_python, __file__, "--json"]
        theirs = json.loads(subprocess.check_output(command))
        notes = [f"PyPI's quax: {x:.2f}x" for x in theirs]
    print(f"Core, on jax {jax.__version__}")
    labels = (
        "tracing 1,000 x a + b",
        "eager a + b inside quaxify",
        "warm jit(quaxify(f))",
        "warm jit of 100 plain leaves, inside quaxify",
    )
    for label, ours, target, note in zip(labels, overheads(), (2.0, 9, 1.6, 5), notes):
        report(f"{label} / plain JAX", ours, target, note)
    eager_without_quax()
    warm_call_without_quax()
    compiled_costs()
    scaling()
    memory_growth()


if __name__ == "__main__":
    main()
