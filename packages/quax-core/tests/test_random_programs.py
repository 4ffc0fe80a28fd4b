"""Random nests of control flow and transformations, compared with the dense program.

Set QUAX_PROGRAMS to run more of them, and QUAX_FIRST_PROGRAM to start elsewhere.
"""

import contextlib
import os
import random

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from sample_types import (
    Bare,
    Box,
    HookedScaled,
    Pair,
    assert_close,
    dense,
    low_rank,
    normal,
)

import quax

FIRST = int(os.environ.get("QUAX_FIRST_PROGRAM", 0))
COUNT = int(os.environ.get("QUAX_PROGRAMS", 30))
C = normal(9, 3, 3)

# Every program maps two 3 x 3 arrays to one.
STEPS = [
    lambda x, y: x,
    lambda x, y: y,
    lambda x, y: x + y,
    lambda x, y: x * 0.5,
    lambda x, y: y.T,
    lambda x, y: jnp.sin(x) * y,
    lambda x, y: jnp.tanh(x @ y),
    lambda x, y: C + y,
    lambda x, y: jnp.zeros_like(x),
    lambda x, y: x + lax.stop_gradient(y),
    lambda x, y: x * (Box(C) if quax.is_lifting(Box(C)) else C),
]


class Generator:
    """Builds a program from a seed, using only what JAX can differentiate as asked."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def program(self, depth, forward, reverse):
        if not depth:
            return self.random.choice(STEPS)
        builders = [self.chain, self.jit, self.cond, self.scan, self.rows]
        builders += [self.checkpoint, self.custom_jvp, self.vmap, self.grad]
        builders += [self.custom_vjp] * (not forward) + [self.while_loop] * (
            not reverse
        )
        builder = self.random.choice(builders)
        reverse = reverse or builder == self.grad
        inner = lambda: self.program(
            self.random.randrange(depth // 2, depth), forward, reverse
        )
        return builder(inner)

    def chain(self, inner):
        f, g = inner(), inner()
        return lambda x, y: g(f(x, y), x)

    def jit(self, inner):
        return jax.jit(inner())

    def checkpoint(self, inner):
        return jax.checkpoint(inner())

    def cond(self, inner):
        f, g = inner(), inner()
        return lambda x, y: lax.cond(jnp.sum(y * C) > 0.123, f, g, x, y)

    def scan(self, inner):
        f, length = inner(), self.random.choice([0, 1, 2, 2])

        def program(x, y):
            step = lambda c, _: ((c[1], f(*c)), c[0])
            (a, b), history = lax.scan(step, (x, y), length=length)
            return b + history.sum(0) if length == 1 else b

        return program

    def rows(self, inner):
        f = inner()

        def program(x, y):
            step = lambda c, row: (f(c, y) + row, row * 0.5)
            carry, rows = lax.scan(step, jnp.zeros((3, 3)), x)
            return carry + rows

        return program

    def while_loop(self, inner):
        f = inner()
        step = lambda y: lambda c: (c[0] + 1, f(c[1], y))
        return lambda x, y: lax.while_loop(lambda c: c[0] < 2, step(y), (0, x))[1]

    def vmap(self, inner):
        f = inner()
        return lambda x, y: jax.vmap(f, (0, None))(jnp.stack([x, y]), y).mean(0)

    def grad(self, inner):
        f = inner()
        return jax.grad(lambda x, y: jnp.sum(jnp.sin(f(x, y))))

    def custom_jvp(self, inner):
        f = inner()
        program = jax.custom_jvp(f)
        program.defjvp(lambda p, t: (f(*p), t[0] * 0.5 + jnp.cos(p[0]) * t[1]))
        return program

    def custom_vjp(self, inner):
        f = inner()
        program = jax.custom_vjp(f)
        program.defvjp(
            lambda x, y: (f(x, y), y), lambda y, g: (g * 0.5, g * jnp.cos(y))
        )
        return program


KINDS = [
    lambda s: normal(s, 3, 3),
    lambda s: Bare(normal(s, 3, 3)),
    lambda s: Box(normal(s, 3, 3)),
    lambda s: Pair(normal(s, 3, 3), normal(s + 1, 3, 3)),
    lambda s: low_rank(1, seed=s),
    lambda s: low_rank(3, seed=s),
    lambda s: HookedScaled(normal(s, 3, 3), normal(s + 1, 3)),
]


def draw(seed):
    """A way to measure a random program on random Values, and that program."""
    generator = Generator(seed)
    choose = generator.random.choice
    mode = choose(["value", "jvp", "grad", "grad", "vmap of grad"])
    program = generator.program(3, forward=mode == "jvp", reverse="grad" in mode)
    args = tuple(jax.tree.map(lambda x: x / 2, choose(KINDS)(seed + i)) for i in (0, 7))

    def measure(f):
        if mode == "value":
            return f(args)
        if mode == "jvp":
            return jax.jvp(f, (args,), (jax.tree.map(jnp.cos, args),))
        gradient = jax.value_and_grad(lambda xs: jnp.sum(f(xs) * C))
        if mode == "grad":
            return gradient(args)
        return jax.vmap(gradient)(jax.tree.map(lambda x: jnp.stack([x, -x]), args))

    return measure, program, choose([lambda f: f, jax.jit])


@pytest.mark.unchecked_leaks
@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_random_program(seed):
    if seed % 50 == 49:
        jax.clear_caches()
    # JAX itself fails on a few nests of vmap and custom_jvp; those are drawn again.
    for attempt in range(3):
        measure, program, wrap = draw(seed + attempt * 10**6)
        with contextlib.suppress(TypeError, ValueError, AssertionError):
            theirs = measure(jax.jit(lambda xs, f=program: f(*dense(xs))))
            break
    ours = measure(wrap(lambda xs: dense(quax.quaxify(program)(*xs))))
    assert_close(ours, theirs, 2e-3)
