"""The example types `Zero` and `Interval`."""

import inspect

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from sample_types import assert_close, assert_matches_dense, normal

import quax
from quax.examples import interval
from quax.examples.interval import Interval
from quax.examples.zero import Zero

X, M = normal(0, 3), normal(1, 3, 3)


def test_intervals_are_short():
    assert len(inspect.getsourcelines(interval)[0]) < 60


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_intervals(wrap):
    def fn(x):
        step = lambda total, row: (total - 2 * jax.nn.relu(row), jnp.exp(row))
        return lax.scan(step, jnp.zeros(3), x)

    total, rows = wrap(quax.quaxify(fn))(Interval(M - 1, M + 1))
    assert_close([total.lo, total.hi], [fn(M + 1)[0], fn(M - 1)[0]])
    assert_close([rows.lo, rows.hi], [jnp.exp(M - 1), jnp.exp(M + 1)])


def test_interval_as_an_index_is_refused():
    either = Interval(jnp.array(False), jnp.array(True))
    with pytest.raises(ValueError, match="no one value"):
        quax.quaxify(jnp.where)(either, 1.0, 5.0)


@pytest.mark.parametrize(
    ("fn", "stays"),
    [
        (lambda z: (z @ M).T[1:].reshape(-1).astype(jnp.float16) * 3, True),
        (lambda z: -z + z - z, True),
        (lambda z: z - X, False),
        (lambda z: 1.0 + z, False),
        (jnp.cos, False),
    ],
)
def test_zero(fn, stays):
    assert (
        isinstance(assert_matches_dense(fn, Zero((2, 3), jnp.float32)), Zero) == stays
    )
