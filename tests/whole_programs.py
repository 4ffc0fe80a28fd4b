"""Functions of one 3 x 3 array in which JAX takes that array for a pytree."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from sample_types import normal

C = normal(9, 3, 3)


def energy(w):
    return jnp.sum(C * w * w)


def flat_and_back(w):
    flat, unravel = ravel_pytree({"w": w})
    return unravel(flat[::-1])["w"]


def gradient_step(w):
    return jax.tree.map(lambda p, g: p - 0.1 * g, [w], [jax.grad(energy)(w)])[0]


@jax.custom_vjp
def doubling_backwards(w):
    return w * 1


doubling_backwards.defvjp(lambda w: (w * 1, None), lambda _, g: (2 * g,))

PROGRAMS = {
    "tree.map": lambda w: jax.tree.map(lambda p: 0.5 * p, w),
    "tree.map of two": lambda w: jax.tree.map(lambda p, q: 3 * q + p, w, w),
    "tree.map after an array": lambda w: jax.tree.map(lax.mul, C, w),
    "tree.map before a gradient": gradient_step,
    "tree.leaves": lambda w: sum(jnp.sum(p * p) for p in jax.tree.leaves([w])),
    "ravel_pytree": flat_and_back,
    "grad": jax.grad(energy),
    "jacfwd": jax.jacfwd(energy),
    "jacrev": jax.jacrev(lambda w: w * w[0]),
    "pullback of it": lambda w: jax.vjp(lambda c: 2 * c, 1 * jax.tree.leaves(w)[0])[1](
        w
    )[0],
    "result of jvp": lambda w: jax.jvp(lambda _: w, (C,), (C,))[0],
    "result of linearize": lambda w: jax.linearize(lambda _: w, C)[0],
    "result of vjp": lambda w: jax.vjp(lambda _: w, C)[0],
    "result of vmap": lambda w: jax.vmap(lambda _: w)(C),
    "jvp": lambda w: jax.jvp(energy, (w,), (C,))[1],
    "jvp along itself": lambda w: jax.jvp(energy, (w,), (w,))[1],
    "linearize": lambda w: jax.linearize(energy, w)[1](C),
    "custom_vjp": lambda w: jax.vjp(doubling_backwards, w)[1](C)[0],
    "vmap": jax.vmap(lambda row: row * row[0], 1),
    "jit": jax.jit(lambda w: 2 * w),
    "checkpoint": jax.checkpoint(lambda w: 2 * w),
    "scan xs": lambda w: lax.map(jnp.sum, w),
    "scan carry": lambda w: lax.scan(lambda c, _: (C @ c, None), w, length=2)[0],
    "fori_loop carry": lambda w: lax.fori_loop(0, 2, lambda _, c: c.T + c, w),
    "branch result": lambda w: lax.cond(
        C[0, 0] > 0, lambda: w, lambda: C * jax.tree.leaves(w)[0]
    ),
    "other branch": lambda w: lax.switch(
        1, [lambda: C * jax.tree.leaves(w)[0], lambda: w]
    ),
    "stop_gradient": lambda w: 2 * lax.stop_gradient(w),
}
