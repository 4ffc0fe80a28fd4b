"""Random nests of control flow and transformations, to compare with dense JAX.

Set QUAX_PROGRAMS to run more of them, and QUAX_FIRST_PROGRAM to start elsewhere.
"""

import contextlib
import functools
import os
import random

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from sample_types import normal

import quax

C = normal(9, 3, 3)

LINEAR_STEPS = [
    lambda x, y: x,
    lambda x, y: y,
    lambda x, y: x + y,
    lambda x, y: x * 0.5,
    lambda x, y: y.T,
    lambda x, y: jnp.zeros_like(x),
    lambda x, y: x + lax.stop_gradient(y),
]
STEPS = [
    *LINEAR_STEPS,
    lambda x, y: jnp.sin(x) * y,
    lambda x, y: jnp.tanh(x @ y),
    lambda x, y: C + y,
]


def seeds(count):
    """The seeds of a property test that runs `count` cases by default."""
    first = int(os.environ.get("QUAX_FIRST_PROGRAM", 0))
    return range(first, first + int(os.environ.get("QUAX_PROGRAMS", count)))


class Generator:
    """Builds a program from a seed, using only what JAX can differentiate as asked."""

    def __init__(self, seed, steps, unit=1.0, sparse=False):
        """Each step maps two 3 x 3 arrays in `unit` to one.

        With `sparse`, a custom derivative is zero wherever its function is, since a
        sparse result has derivatives only at its stored entries.
        """
        self.mask = (lambda out: out) if sparse else (lambda out: 1.0)
        self.random, self.steps, self.unit = random.Random(seed), steps, unit

    def program(self, depth, forward, reverse):
        if not depth:
            return self.random.choice(self.steps)
        builders = [self.chain, self.jit, self.cond, self.scan, self.rows]
        builders += [self.checkpoint, self.custom_jvp, self.vmap, self.grad]
        builders += [self.tree_map, self.ravel, self.jvp]
        builders += [self.custom_vjp] * (not forward) + [self.while_loop] * (
            not reverse
        )
        builder = self.random.choice(builders)
        reverse = reverse or builder == self.grad
        forward = forward or builder == self.jvp
        inner = lambda: self.program(
            self.random.randrange(depth // 2, depth), forward, reverse
        )
        return builder(inner)

    def chain(self, inner):
        f, g = inner(), inner()
        return lambda x, y: g(f(x, y), x)

    def tree_map(self, inner):
        f = inner()
        return lambda x, y: jax.tree.map(f, {"w": x}, {"w": y})["w"]

    def ravel(self, inner):
        f = inner()

        def program(x, y):
            flat, unravel = ravel_pytree(x)
            return f(unravel(flat[::-1]), y)

        return program

    def jvp(self, inner):
        f = inner()
        return lambda x, y: jax.jvp(lambda x: f(x, y), (x,), (y,))[1]

    def jit(self, inner):
        return jax.jit(inner())

    def checkpoint(self, inner):
        return jax.checkpoint(inner())

    def cond(self, inner):
        f, g = inner(), inner()
        return lambda x, y: lax.cond(jnp.sum(y * C) > 0.123 * self.unit, f, g, x, y)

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
        gradient = jax.grad(lambda x, y: jnp.sum(jnp.sin(f(x, y) / self.unit)))
        return lambda x, y: gradient(x, y) * self.unit * self.unit

    def custom_jvp(self, inner):
        f = inner()
        program = jax.custom_jvp(f)

        @program.defjvp
        def _(p, t):
            out = f(*p)
            return out, (t[0] * 0.5 + jnp.cos(p[0] / self.unit) * t[1]) * self.mask(out)

        return program

    def custom_vjp(self, inner):
        f = inner()
        program = jax.custom_vjp(f)

        def forward(x, y):
            out = f(x, y)
            return out, (y, self.mask(out))

        def backward(saved, g):
            y, mask = saved
            return g * mask * 0.5, g * mask * jnp.cos(y / self.unit)

        program.defvjp(forward, backward)
        return program


MODES = ["value", "jvp", "grad", "grad", "vmap of grad"]


def measure(mode, f, args):
    """A function's value or derivative, with respect to each floating leaf."""
    if mode == "value":
        return f(args)
    if mode == "jvp":
        return jax.jvp(f, (args,), (jax.tree.map(jnp.cos, args),))
    gradient = jax.value_and_grad(lambda xs: jnp.sum(f(xs) * C))
    if mode == "grad":
        return gradient(args)
    return jax.vmap(gradient)(jax.tree.map(lambda x: jnp.stack([x, -x]), args))


def draw(seed, steps, make_args, dense, **options):
    """A seed that plain JAX can run, its mode, its arguments and the dense result.

    JAX itself fails on a few nests of `vmap` and `custom_jvp`; those are drawn again.
    """
    if seed % 25 == 24:
        jax.clear_caches()
    for attempt in range(seed, 10**7, 10**6):
        choose = random.Random(attempt).choice
        mode = choose(MODES)
        args, fn = make_args(attempt, choose), program(attempt, mode, steps, **options)
        with contextlib.suppress(TypeError, ValueError, AssertionError):
            plain = jax.jit(lambda xs, fn=fn: fn(*dense(xs)))
            return attempt, mode, args, measure(mode, plain, args)
    raise AssertionError("Plain JAX ran none of the programs.")


def program(seed, mode, steps, **options):
    generator = Generator(seed, steps, **options)
    return generator.program(3, forward=mode == "jvp", reverse="grad" in mode)


def both_ways(fn):
    """`fn` quaxified twice: given its Values as arguments, and closing over them."""

    def closed_over(*xs):
        # The steps use operators, so a type with none needs `lift`.
        ready = lambda x: x if isinstance(x, quax.Operators) else quax.lift(x)
        return quax.quaxify(functools.partial(lambda xs: fn(*map(ready, xs)), xs))()

    return quax.quaxify(fn), closed_over


def eager_or_jit(seed):
    return jax.jit if seed % 2 else lambda f: f
