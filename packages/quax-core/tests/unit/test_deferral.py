"""`defer_elementwise` and `fit_into`, on types that know nothing of sparse arrays."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from sample_types import Bare
from tolerance import assert_near

import quax


def defer(primitive, values, params):
    """Follow the zeros of a diagonal matrix through a step."""
    rests = [
        getattr(x, "rest", 0.0) if quax.is_value(x) else quax.known_literal(x)
        for x in values
    ]
    if None in rests:
        return NotImplemented
    diagonal = primitive.bind(*(getattr(x, "entries", x) for x in values), **params)
    with jax.core.eval_context():
        rest = float(primitive.bind(*map(np.float32, rests), **params))
    return OverConstant(diagonal, rest) if rest else Diagonal(diagonal)


class Diagonal(quax.ArrayValue):
    entries: jax.Array
    defer_elementwise = staticmethod(defer)

    def aval(self):
        return jax.core.ShapedArray(self.entries.shape * 2, self.entries.dtype)

    def materialise(self):
        return jnp.diag(self.entries)


class OverConstant(quax.Deferred):
    entries: jax.Array
    rest: float = eqx.field(static=True)
    defer_elementwise = staticmethod(defer)
    aval = Diagonal.aval

    def materialise(self):
        return jnp.where(np.eye(len(self.entries)), self.entries, self.rest)


class Other(Bare):
    """Has a rule for plain arrays, which must match a deferred operand."""


@quax.register(lax.mul_p)
def _(x: Other, y: jax.Array, **params):
    return Other(x.array * y)


X = Diagonal(np.float32([1, 2]))
DENSE = np.diag(X.entries)


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_deferred_steps_end_in_the_type(jit):
    fn = lambda x: jax.jit(jnp.exp)(x) - jax.nn.sigmoid(x) - 0.5
    with quax.strict():
        out = jit(quax.quaxify(fn))(X)
    assert isinstance(out, Diagonal)
    assert_near(out.materialise(), fn(DENSE), rtol=1e-6)


def test_nobody_else_sees_a_deferred_value():
    fn = lambda x, other: (other * jnp.exp(x), jnp.exp(x), jnp.exp(x).sum())
    product, *plain = quax.quaxify(fn)(X, Other(jnp.ones((2, 2))))
    assert isinstance(product, Other)
    for got, want in zip([product.array, *plain], fn(DENSE, 1)):
        assert isinstance(got, jax.Array)
        assert_near(got, want, rtol=1e-6)


def test_strict_names_the_first_step():
    message = "Diagonal is materialised for `cos`"
    with quax.strict(), pytest.raises(quax.MaterialisationError, match=message):
        quax.quaxify(lambda x: (2 * jnp.cos(x)).sum())(X)


class Terms(quax.ArrayValue):
    """A scalar, as a list of terms that grows with every sum."""

    terms: jax.Array

    def aval(self):
        return jax.core.ShapedArray((), self.terms.dtype)

    def materialise(self):
        return self.terms.sum()

    def padded(self, length):
        return type(self)(jnp.pad(self.terms, (0, length - len(self.terms))))

    def join(self, other):
        length = max(len(self.terms), len(other.terms))
        return self.padded(length), other.padded(length)


class FittingTerms(Terms):
    def fit_into(self, like):
        return FittingTerms(self.terms.sum(keepdims=True)).padded(len(like.terms))


class MisfittingTerms(Terms):
    def fit_into(self, like):
        return self


@quax.register(lax.add_p)
def _(x: Terms, y: Terms):
    return type(x)(jnp.concatenate([x.terms, y.terms]))


@pytest.mark.parametrize("steps", [20, jnp.array(20)], ids=["scan", "while"])
def test_growing_carry_is_fitted(steps):
    run = quax.quaxify(lambda x, n: lax.fori_loop(0, n, lambda _, c: c + x, x))
    run = jax.jit(run, static_argnums=[1] * isinstance(steps, int))
    out = run(FittingTerms(jnp.array([1.0, 2.0])), steps)
    assert (out.terms.shape, out.materialise()) == ((4,), 63)
    with pytest.raises(TypeError, match="still changing"):
        run(Terms(jnp.ones(2)), steps)
    with pytest.raises(TypeError, match="fit_into must return the structure"):
        run(MisfittingTerms(jnp.ones(2)), steps)
