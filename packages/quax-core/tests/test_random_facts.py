"""Every fact and constant that core infers, checked against the array's real value."""

import contextlib
import itertools
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import random_programs as programs
from jax import lax

import quax

pytestmark = pytest.mark.sweep

DTYPES = [
    jnp.float32, jnp.float32, jnp.float32, jnp.float16, jnp.bfloat16, jnp.complex64,
    jnp.int32, jnp.int8, jnp.uint8, jnp.bool_, jnp.float8_e4m3fn,
]  # fmt: skip
NUMBERS = [
    0, 0, 0.0, -0.0, 1, 1, -1, 2.5, -128, 1e-40, 1e-30, 7e4, 3e38, 1e300, math.inf,
    math.inf, -math.inf, math.nan,
]  # fmt: skip
INDEX = np.array([2, 0, 7])
UNARY = [
    lambda x, r: -x,
    lambda x, r: abs(x),
    lambda x, r: x.astype(r.choice(DTYPES)),
    lambda x, r: x.astype(r.choice(DTYPES)),
    lambda x, r: x * r.choice(NUMBERS),
    lambda x, r: x / r.choice(NUMBERS),
    lambda x, r: x + r.choice(NUMBERS),
    lambda x, r: lax.integer_pow(x, r.choice([-2, -1, 0, 1, 2, 3])),
    lambda x, r: r.choice([jnp.sqrt, lax.square, jnp.real, jnp.imag, jnp.conj])(x),
    lambda x, r: r.choice([jnp.cumsum, jnp.flip, jnp.copy, lax.stop_gradient])(x),
    lambda x, r: r.choice([jax.device_put, lax.optimization_barrier, jnp.exp])(x),
    lambda x, r: jnp.ldexp(x, r.choice([-200, 0, 200])),
    lambda x, r: r.choice([lax.reduce_max, lax.reduce_min, lax.reduce_sum])(
        x[: r.choice([0, 3])], (0,)
    ),
    lambda x, r: jnp.tile(x, 2).reshape(2, 3).T[:, :1].squeeze(),
    lambda x, r: r.choice([lax.split(x, (1, 2))[0], jnp.unstack(x)[1]]),
    lambda x, r: lax.dynamic_slice(x, (r.choice([0, 9]),), (1,)),
    lambda x, r: x.at[INDEX].get(mode=r.choice(["clip", "fill"])),
    lambda x, r: x.at[INDEX].get(mode="fill", fill_value=r.choice(NUMBERS)),
    lambda x, r: x.at[0].apply(r.choice([jnp.exp, jnp.ones_like, lambda y: y])),
    lambda x, r: jnp.pad(x[:1], 1, constant_values=r.choice(NUMBERS)),
    lambda x, r: jnp.diag(x).at[lax.rng_uniform(1, 2, ()), 1].set(r.choice([0, 1]))[1],
    lambda x, r: jnp.diag(x)[r.choice([0, 1])],
    lambda x, r: x * np.eye(3, dtype=x.dtype)[0],
    lambda x, r: lax.dot(np.tri(3, k=-1, dtype=x.dtype), x),
    lambda x, r: lax.map(lambda y: y * 0, x),
]
BINARY = [
    lambda x, y, r: r.choice([lax.add, lax.sub, lax.mul, lax.div])(x, y),
    lambda x, y, r: r.choice([lax.add, lax.sub, lax.mul, lax.div])(x, y),
    lambda x, y, r: r.choice([lax.max, lax.min, lax.complex])(x, y),
    lambda x, y, r: lax.dot(x, y, preferred_element_type=r.choice([None, *DTYPES])),
    lambda x, y, r: lax.dot(x[:0], y[:0]),
    lambda x, y, r: jnp.where(INDEX > 1, x, y),
    lambda x, y, r: jnp.concatenate([x[:1], y[:2]]),
    lambda x, y, r: jnp.stack([x, y])[r.choice([0, 1])],
    lambda x, y, r: lax.dynamic_update_slice(x, y[:1], (1,)),
    lambda x, y, r: getattr(
        x.at[INDEX], r.choice(["set", "add", "subtract", "max", "min", "multiply"])
    )(y),
    lambda x, y, r: lax.cond(r.random() < 0.5, lambda: x, lambda: y),
    lambda x, y, r: lax.fori_loop(0, r.choice([0, 2]), lambda _, c: c * y + x, x),
    lambda x, y, r: jax.jit(lambda x, y: x * y - y)(x, y),
    lambda x, y, r: jax.jvp(lambda z: z * z, (x,), (y,))[1],
]
DATA = jnp.array([-1.5, 0.0, math.inf])


def step(arrays, seed):
    r = random.Random(seed)
    x, y = r.choice(arrays[-4:]), r.choice(arrays)
    if r.random() < 0.25:
        out = jnp.full(3, r.choice(NUMBERS), r.choice(DTYPES))
    elif r.random() < 0.5:
        out = r.choice(UNARY)(x, r)
    else:
        out = r.choice(BINARY)(x, y.astype(x.dtype), r)
    return jnp.broadcast_to(out, (3,))


def plain_run(seed, count):
    """The seeds of some steps that JAX can run, and what each of them gives."""
    seeds, arrays = [], [DATA, jnp.zeros(3)]
    for candidate in itertools.count(seed * 1000):
        # JAX has no `neg` of a boolean, for one.
        with contextlib.suppress(*NOT_IN_JAX):
            arrays.append(step(arrays, candidate))
            seeds.append(candidate)
        if len(seeds) == count:
            return seeds, arrays[2:]


NOT_IN_JAX = (TypeError, ValueError, OverflowError, RuntimeError)


def is_among(array, values):
    entries = np.asarray(array).astype(complex)
    allowed = [np.asarray(v).astype(array.dtype).astype(complex) for v in values]
    if np.issubdtype(array.dtype, np.integer):  # With no wrapping around.
        allowed = list(values)
    nan_allowed = any(value != value for value in values)
    return all(nan_allowed if x != x else x in allowed for x in entries)


@pytest.mark.unchecked_leaks
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", programs.seeds(8))
def test_claims_hold(seed):
    seeds, expected = plain_run(seed, 40)
    claims = []

    def program(data):
        arrays = [data, jnp.zeros(3)]
        for seed in seeds:
            arrays.append(x := step(arrays, seed))
            claims.append(
                (
                    quax.known_fill(x),
                    quax.known_literal(x),
                    quax.known_constant(x),
                    quax.known_zeros(x),
                )
            )

    # Tracing alone: compiled as a whole, XLA would round and simplify otherwise.
    (jax.make_jaxpr if seed % 2 else lambda f: f)(quax.quaxify(program))(DATA)
    for at, real, (fill, literal, constant, zeros) in zip(
        seeds, expected, claims, strict=True
    ):
        assert fill is None or is_among(real, fill), (at, real, fill)
        assert literal is None or is_among(real, [literal]), (at, real, literal)
        assert zeros is None or is_among(real[zeros], [0, math.nan]), (at, real, zeros)
        if constant is not None:
            assert constant.dtype == real.dtype
            np.testing.assert_array_equal(
                constant.astype(complex), np.asarray(real).astype(complex), str(at)
            )
    assert all(any(claim is not None for claim in kind) for kind in zip(*claims))
