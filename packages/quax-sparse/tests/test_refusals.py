"""What would silently take gigabytes, or silently lose a number, raises."""

import contextlib
import tracemalloc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import quax
from quax_sparse import BCOO, dense_limit

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

N = 40_000
MESSAGE = r"6,400,000,000 bytes\) at .*test_refusals.py:\d+.*sampled_matmul"


@pytest.fixture(scope="module")
def a():
    band = scipy.sparse.diags_array([1.0, 3.0, 2.0], offsets=[-1, 0, 1], shape=(N, N))
    return BCOO.from_scipy(band).plan()


@jax.custom_vjp
def product(a, s):
    return a @ s


product.defvjp(
    lambda a, s: (a @ s, s),
    lambda s, g: (jnp.tanh(g[:, None] @ s[None]), None),
)


def gradient(fn, argnum):
    return jax.grad(quax.quaxify(lambda a, s: fn(a, s).sum()), argnum)


def by_row(a, s):
    return jnp.where(a > 0, s[:, None], 0)


HUGE = {
    "product": quax.quaxify(lambda a, s: a * (s[:, None] @ s[None])),
    "a dense function of eye": quax.quaxify(lambda a, s: jnp.cumsum(jnp.eye(N), 1) @ s),
    "zeros returned": lambda a, s: quax.quaxify(jnp.zeros_like)(a),
    "attention": gradient(lambda a, s: a * jnp.exp(s[:, None] + s), 1),
    "loop": quax.quaxify(
        lambda a, s: jax.lax.fori_loop(0, 2, lambda _, x: jnp.outer(x, x) @ x, a @ s)
    ),
    "backward rule": gradient(product, 0),
    "grad inside": quax.quaxify(jax.grad(lambda a, s: s @ (a @ s))),
}


@pytest.mark.parametrize("name", HUGE)
def test_plain_array_of_a_huge_operands_size(a, name):
    s = jax.ShapeDtypeStruct((N,), np.float32)
    with pytest.raises(ValueError, match=MESSAGE):
        jax.eval_shape(lambda a, s: HUGE[name](a, s), a, s)
    entries = quax.explain(HUGE[name])(a, s)
    assert {(e.type, e.bytes) for e in entries} == {(BCOO, 4 * N * N)}
    assert all("test_refusals.py" in entry.source for entry in entries)


def test_jacobian_outside_quaxify(a):
    with pytest.raises(ValueError, match="40,000 vectors.*inside `quax.quaxify`"):
        jax.eval_shape(jax.jacfwd(lambda s: a @ jnp.sin(s)), jnp.ones(N))


def test_large_block_at_traced_indices():
    dense, rows = np.diag(np.arange(12, dtype="f4")), np.array([3, 1, 2, 7])
    block = lambda a, rows: a[jnp.ix_(rows, rows)]
    a = BCOO.from_dense(dense).plan()
    with dense_limit(63), pytest.raises(ValueError, match="64 bytes.*NumPy indices"):
        jax.jit(block)(a, rows)
    with dense_limit(64):
        assert_array_equal(jax.jit(block)(a, rows), dense[np.ix_(rows, rows)])


def test_block_by_traced_indices(a):
    tracemalloc.start()
    with pytest.raises(ValueError, match=f"{4 * (N - 1) ** 2:,} bytes"):
        jax.eval_shape(lambda a, i: a[jnp.ix_(i, i)], a, np.arange(1, N))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < N**2 / 10  # Tracing builds nothing for each element.


def test_masks_and_scaling_pass(a):
    @quax.quaxify
    def fn(a, s):
        masked = jnp.triu(a), jnp.where(s[:, None] > s, a, 0), a * jnp.eye(N)
        return masked, a.trace(), jnp.diag(a), s[:, None] * a * s, by_row(a, s)

    s = jax.ShapeDtypeStruct((N,), np.float32)
    jax.eval_shape(fn, a, s)
    jax.eval_shape(gradient(lambda a, s: s[:, None] * a * s, (0, 1)), a, s)
    jax.eval_shape(gradient(by_row, 1), a, s)
    assert not quax.explain(fn)(a, s)


@pytest.mark.parametrize("block", [contextlib.nullcontext, quax.strict])
def test_either_side_of_the_limit(block):
    a, s = BCOO.from_dense(np.eye(8)), jnp.arange(8.0)
    fn = quax.quaxify(lambda a, s: (a * jnp.outer(s, s)).sum())
    with dense_limit(255), block(), pytest.raises(ValueError, match="256 bytes"):
        fn(a, s)
    with dense_limit(256):
        assert fn(a, s) == 140


def test_limit_names_the_functions_to_use(a):
    with pytest.raises(ValueError, match="spsolve.*eye.*diags"):
        jax.eval_shape(quax.quaxify(lambda a: a + 1), a)


def masking(kind, straight_through):
    """`w * m`, with either its true derivative in `w` or the identity."""
    scale = lambda t, m: t if straight_through else t * m
    fn = kind(lambda w, m: w * m)
    if kind is jax.custom_jvp:
        fn.defjvp(lambda xs, ts: (fn(*xs), scale(ts[0], xs[1])))
    else:
        fn.defvjp(lambda w, m: (w * m, m), lambda m, g: (scale(g, m), None))
    return quax.quaxify(lambda w, m: fn(w, m).sum())


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("kind", [jax.custom_jvp, jax.custom_vjp])
def test_derivative_outside_the_pattern(prepare, kind, jit):
    w, m = jnp.ones(3), prepare(BCOO.from_dense(np.float32([1, 0, 1])))
    assert_array_equal(jax.grad(jit(masking(kind, False)))(w, m), [1, 0, 1])
    with pytest.raises(Exception, match="inside `quaxify`"):
        jax.grad(jit(masking(kind, True)))(w, m)
    assert_array_equal(quax.quaxify(jax.grad(masking(kind, True)))(w, m), [1, 1, 1])


def test_error_if_with_nans(prepare):
    dense = np.float32([[1, 0], [0, 0]])
    a = prepare(BCOO.from_dense(dense))
    check = lambda a, bad: eqx.error_if(a, bad, "bad", on_error="nan") @ jnp.ones(2)
    for fn in (jax.jit(check), jax.jit(quax.quaxify(check))):
        with pytest.raises(Exception, match="Check a dense result"):
            jax.block_until_ready(fn(a, True))
    assert_array_equal(jax.jit(quax.quaxify(check))(a, False), [1, 0])


def test_a_dense_step_from_an_eye_beside_a_huge_matrix(a):
    centred = quax.quaxify(lambda a, x: (jnp.eye(N) - 1 / N) @ (a @ x))
    with pytest.raises(ValueError, match=MESSAGE):
        jax.eval_shape(centred, a, jnp.ones(N))


def test_a_backward_rule_that_takes_the_norm_of_a_sparse_cotangent():
    clip = jax.custom_vjp(lambda m: m)
    clip.defvjp(lambda m: (m, None), lambda _, g: (g / jnp.linalg.norm(g),))
    total = lambda a: (clip(a) @ jnp.ones(4)).sum()
    a = BCOO.from_dense(np.eye(4)).plan()
    with pytest.raises(TypeError, match="Put `grad` inside `quaxify`"):
        jax.grad(quax.quaxify(total))(a)
    inside = quax.materialise(quax.quaxify(jax.grad(total))(a))
    assert_array_equal(inside, jax.grad(total)(jnp.eye(4)))
