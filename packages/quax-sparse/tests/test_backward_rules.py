"""A custom backward rule's dense cotangent is only ever formed at the entries."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from tolerance import assert_near

import quax
from quax_sparse import BCOO


def matmul_with(cotangent):
    """`a @ x`, whose backward rule gives `cotangent(g, x)` for `a`."""
    matmul = jax.custom_vjp(jnp.matmul)
    matmul.defvjp(
        lambda a, x: (a @ x, (a, x)),
        lambda saved, g: (cotangent(g, saved[1]), saved[0].T @ g),
    )
    return matmul


def outer(g, x):
    return jnp.einsum("i,j->ij", g, x)


def by_loop(g, x):
    x = jnp.asarray(x)

    def step(k, total):
        add = lambda: total + outer(g[:, k], x[:, k])
        return lax.cond(g[0, k] > 100, lambda: total, add)

    start = jnp.zeros((len(g), len(x)))
    more = lambda carry: carry[0] < x.shape[1]
    return lax.while_loop(more, lambda c: (c[0] + 1, step(*c)), (0, start))[1]


def by_scan(g, x):
    step = lambda total, columns: (total - jax.jit(outer)(*columns), None)
    return -lax.scan(step, jnp.zeros((len(x), len(g))), (x.T, g.T))[0].T


RULES = {
    "product": lambda g, x: g @ x.T,
    "transposed and scaled": lambda g, x: 4 * (x @ g.T).T / 2 - g @ x.T,
    "loop": by_loop,
    "scan": by_scan,
    "broadcast": lambda g, x: x[:, 1] * g[:, 1:] + jnp.outer(g[:, 0], x[:, 0]),
    "sum of slabs": lambda g, x: (g[:, None] * x).sum(-1),
}


def gradient(rule, a, x):
    loss = quax.quaxify(lambda a: jnp.sin(matmul_with(rule)(a, x)).sum())
    return lambda data: jax.grad(lambda data: loss(a.with_data(data)))(data)


def has_dense_array(jitted, a):
    program = jitted.lower(a.data).as_text()
    return any(f"<{m}x{n}xf32>" in program for m, n in (a.shape, a.shape[::-1]))


@pytest.mark.parametrize("name", RULES)
def test_matches_dense(name, prepare, rng):
    a = prepare(BCOO(([1, -2, 0.5, 3], [[2, 0], [0, 3], [2, 0], [1, 1]]), shape=(3, 4)))
    x = rng.standard_normal((4, 2), np.float32)
    want = np.cos(a.todense() @ x) @ x.T
    run = jax.jit(gradient(RULES[name], a, x))
    assert has_dense_array(run, a) == (name == "sum of slabs")
    got = run(a.data)
    assert_near(got, want[tuple(np.asarray(a.indices).T)], of_largest=1e-5)


def test_cotangent_that_is_read_whole_stays_whole(rng):
    a, x = BCOO.from_dense(np.eye(3)).plan(), rng.standard_normal((3, 2), np.float32)
    normalised = lambda g, x: (full := g @ x.T) / jnp.linalg.norm(full)
    run = jax.jit(gradient(normalised, a, x))
    assert_near(run(a.data), np.diag(normalised(np.cos(x), x)), of_largest=1e-6)


def test_second_order(rng):
    a, x = BCOO.from_dense(np.eye(3)).plan(), rng.standard_normal((3, 2), np.float32)
    hessian = jax.jit(jax.jacrev(gradient(by_scan, a, x)))(a.data)
    assert_near(hessian, np.diag((-np.sin(x) * x**2).sum(1)), of_largest=1e-5)


@pytest.mark.parametrize(
    ("rule", "jit"), [(RULES["product"], lambda f: f), (jnp.outer, jax.jit)]
)
def test_huge_matrix(rule, jit):
    n = 10**6
    a = BCOO(([2.0, 3.0], [[0, 1], [n - 1, 2]]), shape=(n, n))
    x = jnp.ones((n, 1)).at[1].set(0.5)
    got = jit(gradient(rule, a, x))(a.data)
    assert_near(got, [0.5 * np.cos(1), np.cos(3)], rtol=1e-6)
