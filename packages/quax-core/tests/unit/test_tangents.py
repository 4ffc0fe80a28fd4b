"""What the tangents of a Value's leaves mean, with and without the tangent hooks."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.typing import ArrayLike
from sample_types import Bare, Box, assert_close, assert_gradients_match, dense, normal

import quax
import quax.testing
from quax.examples.interval import Interval
from quax.examples.unitful import Unitful, meters, seconds

X, M = normal(0, 3), normal(1, 3, 3)
METRES = Unitful(X, meters)


@jax.custom_vjp
def product(x, t):
    return x * t, x


product.defvjp(
    lambda x, t: ((x * t, x), (x, t)),
    lambda saved, g: (g[0] * saved[1] + g[1], g[0] * saved[0]),
)


@pytest.mark.parametrize("fn", [lambda x, t: (x * t, x), product])
def test_cotangent_wears_the_primal_metadata(fn):
    def loss(x, t):
        return sum(y.array.sum() for y in quax.quaxify(fn)(x, t))

    dx, dt = jax.grad(loss, (0, 1))(METRES, Unitful(2 * X, seconds))
    assert (dx.units, dt.units) == ({meters: 1}, {seconds: 1})
    assert_close((dx.array, dt.array), (2 * X + 1, X))


class Positive(Bare):
    def materialise(self):
        return jnp.exp(self.array)


class Tenfold(Bare):
    def materialise(self):
        return 10 * self.array


class Holder(quax.ArrayValue):
    inner: quax.ArrayValue

    def aval(self):
        return quax.typeof(self.inner)

    def materialise(self):
        return self.inner


@pytest.mark.unchecked_leaks
@pytest.mark.parametrize("x", [Positive(X), Tenfold(X), Holder(Positive(X))], ids=repr)
def test_one_leaf_that_is_not_the_entries(x):
    quax.testing.check_value(x, [jax.nn.relu])
    assert_gradients_match(lambda b: jnp.linalg.solve(M, b), x)


@jax.custom_vjp
def passing(x):
    return x


passing.defvjp(lambda x: (x, None), lambda _, g: (g,))


@pytest.mark.parametrize("fn", [jax.nn.relu, passing])
def test_differentiating_a_custom_rule_needs_the_tangent_hooks(fn):
    x = Interval(X - 1, X + 1)
    assert_close(jax.jit(quax.quaxify(fn))(x).hi, fn(X + 1))
    scaled = lambda s: quax.quaxify(lambda x: s * fn(x))(x).hi.sum()
    assert_close(jax.grad(scaled)(1.0), fn(X + 1).sum())
    with pytest.raises(
        (TypeError, ValueError), match="`to_tangent` and `from_tangent`"
    ):
        jax.grad(lambda x: quax.quaxify(fn)(x).hi.sum())(x)


def test_an_error_in_a_backward_rule_is_raised_once():
    calls = []

    def backward(_, g):
        calls.append(g)
        raise KeyError("mine")

    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), backward)
    with pytest.raises(KeyError, match="mine"):
        jax.grad(lambda x: dense(quax.quaxify(identity)(x)).sum())(Box(X))
    assert len(calls) == 1


class Logs(Bare):
    """Stores the logarithms of its entries, and refuses to materialise."""

    def materialise(self):
        raise ValueError("Logs refuses.")


@quax.register(lax.add_p)
def _(x: Logs, y: Logs):
    return type(x)(jnp.logaddexp(x.array, y.array))


@quax.register(lax.mul_p)
def _(factor: ArrayLike, x: Logs, **params):
    return type(x)(jnp.log(factor) + x.array)


class HookedLogs(Logs):
    def to_tangent(self, leaves, *, cotangent):
        return leaves.array * jnp.exp(-self.array if cotangent else self.array)

    def from_tangent(self, tangent, *, cotangent):
        return HookedLogs(tangent * jnp.exp(self.array if cotangent else -self.array))


class Shifted(Logs):
    """Stores one less than each entry, so its sums are affine but not linear."""


@quax.register(lax.add_p)
def _(x: Shifted, y: Shifted):
    return Shifted(x.array + y.array + 1)


class Unpacking(Logs):
    """Its products are plain arrays: linear in the factor, but not in the leaf."""


@quax.register(lax.mul_p)
def _(factor: ArrayLike, x: Unpacking, **params):
    return factor * jnp.exp(x.array)


class Differences(Logs):
    """Stores the steps from entry to entry, which add up as the entries do."""


@quax.register(lax.add_p)
def _(x: Differences, y: Differences):
    return Differences(x.array + y.array)


@quax.register(lax.mul_p)
def _(factor: ArrayLike, x: Differences, **params):
    return Differences(jnp.diff(factor * jnp.cumsum(x.array), prepend=0.0))


class Scalable(Logs):
    """Stores its entries, which only its rule for a product shows."""


@quax.register(lax.mul_p)
def _(factor: ArrayLike, x: Scalable, **params):
    return Scalable(factor * x.array)


@jax.custom_jvp
def doubled_forwards(x):
    return 2.0 * x


doubled_forwards.defjvp(lambda xs, ts: (doubled_forwards(*xs), 2.0 * ts[0]))
doubled_backwards = jax.custom_vjp(lambda x: 2.0 * x)
doubled_backwards.defvjp(lambda x: (2.0 * x, None), lambda _, g: (2.0 * g,))
DOUBLED = pytest.mark.parametrize("doubled", [doubled_forwards, doubled_backwards])


def slope_of_leaf(fn, kind):
    return jax.grad(lambda x: quax.quaxify(fn)(kind(x)).array.sum())(X)


@DOUBLED
@pytest.mark.parametrize("kind", [Logs, Shifted, Unpacking, Differences])
def test_a_leaf_that_is_not_linear_in_its_rules_needs_the_hooks(kind, doubled):
    with pytest.raises(ValueError, match="`to_tangent` and `from_tangent`"):
        jax.grad(lambda x: jax.tree.leaves(quax.quaxify(doubled)(kind(x)))[0].sum())(X)


def test_logarithms_are_refused_only_where_they_are_differentiated():
    doubled = jax.jit(quax.quaxify(doubled_forwards))
    assert_close(doubled(Logs(X)).array, X + jnp.log(2))
    with pytest.raises(ValueError, match="linear in its leaf"):
        jax.jvp(doubled, (Logs(X),), (Logs(X),))


@DOUBLED
def test_a_refusing_leaf_has_its_true_derivative(doubled):
    assert_close(slope_of_leaf(doubled, HookedLogs), jnp.ones(3))  # Of log(2 exp(x)).
    assert_close(slope_of_leaf(doubled, Scalable), jnp.full(3, 2.0))


@pytest.mark.parametrize("kind", [Logs, HookedLogs])
def test_logarithms_built_under_an_inner_derivative_are_refused(kind):
    slope = lambda x: jax.jvp(lambda y: quax.lift(kind(y)), (x,), (x,))[1]
    with pytest.raises(ValueError, match="Logs refuses"):
        quax.quaxify(slope)(X)


def test_logarithms_inside_a_type_that_passes_its_hooks_on():
    class Passing(Holder):
        def to_tangent(self, leaves, *, cotangent):
            return self.inner.to_tangent(leaves.inner, cotangent=cotangent)

    x = Passing(Logs(X))
    with pytest.raises(ValueError, match="materialise a Logs for a derivative"):
        jax.jvp(quax.quaxify(doubled_forwards), (x,), (x,))
