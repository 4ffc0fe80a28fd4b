"""Small Value types of each kind that core must handle, and ways to compare them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from tolerance import assert_near

import quax


class Box(quax.Operators):
    """One leaf. Every floating result of an operation on it is boxed again."""

    array: jax.Array

    def aval(self):
        return jax.typeof(self.array)

    def materialise(self):
        return self.array

    @staticmethod
    def default(primitive, values, params):
        kind = next(type(x) for x in values if isinstance(x, Box))
        arrays = [
            x.array if isinstance(x, Box) else quax.materialise(x) for x in values
        ]
        return jax.tree.map(
            lambda y: kind(y) if jnp.issubdtype(y.dtype, jnp.inexact) else y,
            primitive.bind(*arrays, **params),
        )


class Sealed(Box):
    """A Box that refuses, so that a test passes only if the type was kept."""

    def materialise(self):
        raise RuntimeError("Sealed was materialised.")

    def join(self, other):
        return (
            NotImplemented if isinstance(other, quax.Value) else (self, Sealed(other))
        )


class Bare(quax.ArrayValue):
    """One leaf, and no rule, hook or operator."""

    array: jax.Array

    def aval(self):
        return jax.typeof(self.array)

    def materialise(self):
        return self.array


class Pair(quax.Operators):
    """The sum of two leaves."""

    left: jax.Array
    right: jax.Array

    def aval(self):
        return jax.typeof(self.left)

    def materialise(self):
        return self.left + self.right


@quax.register(lax.add_p)
def _(x: Pair, y: Pair):
    return Pair(x.left + y.left, x.right + y.right)


@quax.register(lax.add_p)
def _(x: ArrayLike, y: Pair):
    return Pair(x + y.left, jnp.broadcast_to(y.right, jnp.shape(x + y.left)))


@quax.register(lax.mul_p)
def _(x: Pair, y: ArrayLike, **params):
    return Pair(x.left * y, x.right * y)


class LowRank(quax.Operators):
    """`base + a @ b`: leaves of other shapes, which combine non-linearly."""

    base: jax.Array
    a: jax.Array
    b: jax.Array

    def aval(self):
        return jax.core.ShapedArray(self.base.shape, self.base.dtype)

    def materialise(self):
        return self.base + self.a @ self.b


@quax.register(lax.dot_general_p)
def _(w: LowRank, x: ArrayLike, *, dimension_numbers, **params):
    if dimension_numbers != (((1,), (0,)), ((), ())) or w.ndim != 2 or x.ndim > 2:
        return NotImplemented
    return w.base @ x + w.a @ (w.b @ x)


@quax.register(lax.dot_general_p)
def _(x: ArrayLike, w: LowRank, *, dimension_numbers, **params):
    if dimension_numbers != (((0,), (0,)), ((), ())) or w.ndim != 2 or x.ndim != 1:
        return NotImplemented
    return x @ w.base + (x @ w.a) @ w.b


@quax.register(lax.mul_p)
def _(w: LowRank, scale: ArrayLike, **params):
    if jnp.ndim(scale):
        return NotImplemented
    return type(w)(w.base * scale, w.a * scale, w.b)


@quax.register(lax.transpose_p)
def _(w: LowRank, *, permutation):
    return type(w)(w.base.T, w.b.T, w.a.T) if permutation == (1, 0) else NotImplemented


class Diagonal(quax.Operators):
    """A square matrix that stores its diagonal."""

    entries: jax.Array

    def aval(self):
        return jax.core.ShapedArray(self.entries.shape * 2, self.entries.dtype)

    def materialise(self):
        return jnp.diag(self.entries)


class Scaled(quax.ArrayValue):
    """An array with one scale for each entry of its last axis."""

    array: jax.Array
    scales: jax.Array

    def aval(self):
        return jax.typeof(self.array)

    def materialise(self):
        return self.array * self.scales


class HookedScaled(Scaled):
    """The same, saying how to slice it."""

    def leaf_axes(self, axis):
        return (axis, 0 if axis == self.array.ndim - 1 else None)


class Length(quax.Operators):
    """A length in multiples of a metre, with every hook that units need."""

    array: jax.Array
    metres: float = eqx.field(static=True)

    def aval(self):
        return jax.typeof(self.array)

    def materialise(self):
        raise RuntimeError("A Length has no plain form.")

    def to(self, metres):
        return Length(self.array * (self.metres / metres), metres)

    def join(self, other):
        if isinstance(other, Length):
            finer = min(self.metres, other.metres)
            return self.to(finer), other.to(finer)
        if quax.known_fill(other):
            return self, Length(other, self.metres)
        return NotImplemented

    def from_tangent(self, tangent, *, cotangent):
        return tangent.to(self.metres)


@quax.register(lax.add_p)
def _(x: Length | ArrayLike, y: Length | ArrayLike):
    x, y = quax.join(x, y)
    return Length(x.array + y.array, x.metres)


@quax.register(lax.mul_p)
def _(x: Length, y: ArrayLike, **params):
    return Length(x.array * y, x.metres)


def normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def low_rank(rank=2, size=3, seed=0):
    shapes = (size, size), (size, rank), (rank, size)
    return LowRank(*(0.5 * normal(seed + i, *shape) for i, shape in enumerate(shapes)))


def dense(tree):
    """A pytree with each Value replaced by its array, even if it refuses."""

    def array(x):
        return x.array if isinstance(x, Box) else quax.materialise(x)

    return jax.tree.map(array, tree, is_leaf=lambda x: isinstance(x, quax.Value))


def assert_close(actual, expected, tolerance=1e-5):
    actual, expected = jax.tree.leaves(actual), jax.tree.leaves(expected)
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, expected):
        assert jnp.shape(got) == jnp.shape(wanted)
        assert_near(got, wanted, rtol=tolerance, of_largest=tolerance)


def assert_matches_dense(fn, *args, transform=lambda f: f):
    """Check `quaxify(fn)` against `fn` on dense arguments, and return its result."""
    out = transform(quax.quaxify(fn))(*args)
    assert_close(dense(out), transform(fn)(*dense(args)))
    return out


def assert_gradients_match(fn, *args, transform=lambda f: f):
    """Check the gradient for every leaf, with `grad` outside `quaxify`."""

    def loss(f):
        return lambda args: sum(jnp.sum(jnp.sin(y)) for y in jax.tree.leaves(f(args)))

    ours = loss(lambda args: dense(transform(quax.quaxify(fn))(*args)))
    theirs = loss(lambda args: fn(*dense(args)))
    assert_close(jax.grad(ours)(args), jax.grad(theirs)(args), 1e-4)
