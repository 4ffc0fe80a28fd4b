"""When `scan` may slice and stack the leaves of a type that has no hook for it."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from sample_types import Bare, assert_close, dense, normal

import quax
from quax.examples.unitful import Unitful, meters

X, M = normal(0, 3), normal(1, 3, 3)


def test_materialise_that_reads_a_size_is_not_sliced():
    class Mean(Bare):
        def materialise(self):
            return self.array / self.array.shape[0]

    x = Mean(normal(0, 2, 4))
    assert_close(quax.quaxify(lambda x: lax.map(jnp.sin, x))(x), jnp.sin(x.array / 2))


class Named(Bare):
    names: tuple = eqx.field(static=True)


@quax.register(lax.neg_p)
def _(x: Named):
    return Named(-x.array, x.names)


def test_scan_reuses_static_fields_only_if_the_type_says_so():
    x = Named(M, ("time", "space"))
    for fn in (lambda x: lax.map(lax.neg, x), lambda x: lax.map(lambda _: -x, X)):
        assert_close([quax.quaxify(fn)(x)], [fn(M)])
        assert isinstance(quax.quaxify(fn)(x), jax.Array)
    # Its rules for indexing and broadcasting say that the unit stays.
    lengths = quax.quaxify(lambda x: lax.map(lax.neg, x))(Unitful(M, meters))
    assert lengths.units == {meters: 1}


def test_leaves_of_the_value_s_shape_need_not_be_its_entries():
    class Factors(quax.ArrayValue):
        left: jax.Array
        right: jax.Array

        def aval(self):
            return jax.typeof(self.left)

        def materialise(self):
            raise ValueError("Factors refuses.")

    class Transposed(Bare):
        def materialise(self):
            return self.array.T

    rows = quax.quaxify(lambda x: lax.map(lambda row: row, x))
    with pytest.raises(ValueError, match="Factors refuses") as error:
        rows(Factors(M, M))
    assert any("leaf_axes" in note for note in error.value.__notes__)
    assert_close(dense(rows(Transposed(M))), M.T)
