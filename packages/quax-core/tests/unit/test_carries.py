"""A loop's carry whose structure changes from one iteration to the next."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from sample_types import Bare, Box, Pair, assert_matches_dense, normal

import quax
from quax.examples.unitful import Unitful, meters, seconds

X = normal(0, 3)
METRES = Unitful(X, meters)
REFUSAL = "Refusing to materialise Unitful array."


def _while(body, start):
    return lax.while_loop(
        lambda s: s[0] < 3, lambda s: (s[0] + 1, body(s[1])), (0, start)
    )[1]


def _fori(body, start):
    return lax.fori_loop(0, 3, lambda _, c: body(c), start)


LOOPS = pytest.mark.parametrize(
    ("loop", "name"), [(_fori, "scan"), (_while, "while_loop")]
)


@LOOPS
def test_carry_whose_metadata_keeps_changing(loop, name):
    with pytest.raises(
        TypeError, match=f"`lax.{name}` carry changed structure"
    ) as caught:
        quax.quaxify(lambda x: loop(lambda c: c * c, x))(METRES)
    assert "{m: 1}" in str(caught.value) and "{m: 2}" in str(caught.value)


@LOOPS
def test_carry_that_changes_unit_once_is_refused(loop, name):
    with pytest.raises(TypeError, match=f"`lax.{name}` carry changed structure"):
        quax.quaxify(lambda x, t: loop(lambda c: 2 * t, x))(METRES, Unitful(X, seconds))


@LOOPS
def test_plain_carry_never_gains_a_unit(loop, name):
    with pytest.raises(ValueError, match=REFUSAL):
        quax.quaxify(lambda x: loop(lambda c: c * x, 1.0))(Unitful(2.0, meters))


@LOOPS
def test_carry_that_changes_wrapper_settles(loop, name):
    assert_matches_dense(lambda a, b: loop(lambda c: c * b, a), Bare(X), Box(X))
    out = assert_matches_dense(lambda a: loop(jnp.sin, a), Pair(X, X))
    assert isinstance(out, jax.Array)
