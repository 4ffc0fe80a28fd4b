"""`quax.testing.check_value`."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.typing import ArrayLike
from sample_types import Bare, Diagonal, HookedScaled, Scaled, low_rank, normal

import quax
import quax.testing
from quax.examples.unitful import Unitful, meters
from quax.examples.zero import Zero

X, M, W = normal(0, 3), normal(1, 3, 3), low_rank()


def test_check_value_under_an_accelerators_precision():
    class Scaling(Diagonal):
        pass

    @quax.register(lax.dot_general_p)
    def _(d: Scaling, x: ArrayLike, **params):
        return d.entries * x if d.ndim == 2 and jnp.ndim(x) == 1 else NotImplemented

    with jax.default_matmul_precision("BF16_BF16_F32"):
        quax.testing.check_value(Scaling(X), [lambda d: d @ M[0]])


@pytest.mark.unchecked_leaks
def test_check_value_says_when_nothing_was_checked():
    class Ruleless(Bare):
        def materialise(self):
            raise ValueError("Ruleless refuses.")

    for functions in (None, [], [jnp.sin]):
        with pytest.raises(AssertionError, match="Nothing was checked"):
            quax.testing.check_value(Ruleless(X), functions, dense=lambda x: x.array)


def test_check_value_prints_what_it_skips(capsys):
    class Misspelt(Bare):
        def materialise(self):
            return self.arary

    @quax.register(lax.neg_p)
    def _(x: Misspelt, **params):
        return Misspelt(-x.array)

    functions = [jnp.negative, jnp.sin]
    quax.testing.check_value(Misspelt(X), functions, dense=lambda x: x.array)
    assert "Skipped 1: sin: AttributeError: 'Misspelt'" in capsys.readouterr().out


@pytest.mark.unchecked_leaks
@pytest.mark.parametrize("value", [W, HookedScaled(M, X), Zero((2, 3), jnp.float32)])
def test_check_value_accepts_sound_types(value):
    quax.testing.check_value(value, [lambda x: x @ X])


@pytest.mark.unchecked_leaks
def test_check_value_accepts_refusals():
    quax.testing.check_value(Unitful(X, meters), dense=lambda x: x.array)


@pytest.mark.unchecked_leaks
def test_check_value_catches_a_wrong_rule_and_a_wrong_hook():
    class Wrong(Scaled):
        def leaf_axes(self, axis):
            return (axis, axis)

    @quax.register(lax.neg_p)
    def _(x: Wrong):
        return x

    with pytest.raises(AssertionError, match=r"(?s)minus: off by.*scan xs: off by"):
        quax.testing.check_value(Wrong(M, X), {"minus": jnp.negative})


@pytest.mark.unchecked_leaks
def test_check_value_catches_wrong_tangent_hooks():
    class Logarithm(Bare):
        def materialise(self):
            return jnp.exp(self.array)

        def to_tangent(self, leaves, *, cotangent):
            return leaves

        def from_tangent(self, tangent, *, cotangent):
            return Logarithm(quax.materialise(tangent))

    with pytest.raises(AssertionError, match="custom_jvp, jvp outside: off by"):
        quax.testing.check_value(Logarithm(X), [])
