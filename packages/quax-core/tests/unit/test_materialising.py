"""Where a Value is materialised, and what happens if its type refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from sample_types import (
    Bare,
    Box,
    Diagonal,
    Pair,
    Sealed,
    assert_close,
    assert_matches_dense,
    normal,
)

import quax
import quax.testing
from quax.examples.interval import Interval
from quax.examples.unitful import Unitful, meters

X, M = normal(0, 3), normal(1, 3, 3)
METRES = Unitful(X, meters)
REFUSAL = "Refusing to materialise Unitful array."


def test_buffer_from_nothing_is_plain():
    out = assert_matches_dense(lambda x: jnp.zeros((2, 3)).at[1].set(x), Pair(X, X))
    assert isinstance(out, jax.Array)
    assert type(quax.quaxify(jnp.zeros_like)(METRES)) is type(X)
    with pytest.raises(ValueError, match=REFUSAL):
        quax.quaxify(lambda x: jnp.zeros((2, 3)).at[1].set(x))(METRES)


def test_buffer_from_a_value_keeps_the_type():
    out = quax.quaxify(lambda x: jnp.broadcast_to(x, (2, 3)).at[1].set(2 * x))(METRES)
    assert out.units == {meters: 1}
    assert_close(out.array, jnp.stack([X, 2 * X]))


@pytest.mark.parametrize("index", [0, 1, 2])
def test_branches_that_disagree_materialise_that_output(index):
    def fn(box, pair):
        branches = [lambda: (box, box), lambda: (pair, -box), lambda: (X, 2 * box)]
        return lax.switch(index, branches)

    mixed, agreed = assert_matches_dense(fn, Box(X), Pair(X, X))
    assert isinstance(mixed, jax.Array) and isinstance(agreed, Box)


def test_refusal_names_the_operation_and_line():
    def model(x):
        return jnp.exp(x)

    for fn in (model, jax.jit(model), lambda x: lax.map(model, x)):
        with pytest.raises(ValueError) as caught:
            quax.quaxify(fn)(METRES)
        assert str(caught.value) == REFUSAL
        line = f"{__file__}:{model.__code__.co_firstlineno + 1}"
        assert f"`exp` to (Unitful) at {line}" in caught.value.__notes__[0]
    with pytest.raises(ValueError, match=REFUSAL):
        quax.quaxify(lambda x: lax.cond(True, lambda: x, lambda: x * x))(METRES)


def test_materialise_notices_stacked_leaves():
    with pytest.raises(TypeError, match="must agree in shape.*`vmap`"):
        np.asarray(jax.vmap(Diagonal)(M))


@pytest.mark.parametrize(
    ("fn", "hook"),
    [
        (lambda x: lax.map(lambda row: row, x), "leaf_axes"),
        (lambda x: lax.map(lambda _: x, X), "leaf_axes"),
        (lambda x: lax.cond(True, lambda: x, lambda: X), "join"),
        (lambda x: lax.fori_loop(0, 2, lambda _, c: x, X), "join"),
    ],
)
def test_error_names_the_missing_hook(fn, hook):
    class Hookless(Interval):
        leaf_axes, join = quax.Value.leaf_axes, quax.Value.join

    with pytest.raises(ValueError, match=f"needs.*`{hook}`"):
        quax.quaxify(fn)(Hookless(X, X))


@pytest.mark.parametrize(
    ("materialise", "error", "message"),
    [
        (lambda self: None, TypeError, "returned NoneType"),
        (lambda self: self.array[None], TypeError, "must agree in shape"),
    ],
)
def test_a_bad_result_of_materialise_is_no_refusal(materialise, error, message):
    """Taken for a refusal, it would let the leaf choose the branch."""
    faulty = type("Faulty", (Bare,), {"materialise": materialise})
    choose = lambda i: lax.cond_p.bind(i, branches=branches)
    branches = tuple(jax.make_jaxpr(lambda x=x: x)() for x in (1.0, 2.0))
    with pytest.raises(error, match=message):
        quax.quaxify(choose)(faulty(jnp.int32(1)))


class Wrapper(Sealed):
    """Wraps every result, booleans too."""

    @staticmethod
    def default(primitive, values, params):
        arrays = [x.array if isinstance(x, Wrapper) else x for x in values]
        return jax.tree.map(Wrapper, primitive.bind(*arrays, **params))


def test_predicate_that_refuses():
    a, b = np.array([12, 35]), np.array([18, 14])
    out = quax.quaxify(jnp.gcd)(Wrapper(jnp.array(a)), Wrapper(jnp.array(b)))
    np.testing.assert_array_equal(out.array, np.gcd(a, b))
    choose = lambda x: lax.cond(x.sum() > 100, lambda: x, lambda: -x)
    assert_close(quax.quaxify(choose)(Wrapper(X)).array, -X)


@pytest.mark.parametrize("error", [ValueError, MemoryError, KeyError, AttributeError])
def test_a_type_may_refuse_with_an_error_of_any_class(error):
    def refuse():
        raise error("too large")

    class Refusing(Bare):
        def materialise(self):
            refuse()

    @quax.register(lax.neg_p)
    def _(x: Refusing, **params):
        return Refusing(-x.array)

    x, seen = Refusing(X), []
    quax.quaxify(lambda x: jax.debug.callback(seen.append, x))(x)
    jax.effects_barrier()
    assert_close(seen[0].array, X)
    assert_close(quax.quaxify(lambda x: lax.map(jnp.negative, x))(x).array, -X)
    quax.testing.check_value(x, [jnp.negative, jnp.sin], dense=lambda x: x.array)
    with pytest.raises(error, match="too large"):
        quax.quaxify(jnp.sin)(x)
