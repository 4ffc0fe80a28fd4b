"""The Value types themselves, on numbers that can be worked out by hand."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quax
import quax_lora
from quax_lora import LoraArray

X = np.array([1.0, 2.0], np.float32)


MERGED = np.array([[3.0, -2.0], [2.0, -1.0]], np.float32)


@pytest.fixture
def m():
    return LoraArray(jnp.eye(2), [[1.0], [1.0]], [[1.0, -1.0]], scale=2)


def test_products(m):
    with quax.strict():
        nested = quax.quaxify(jax.jit(lambda x, m: jax.jit(jnp.matmul)(x, m)))(X, m)
        np.testing.assert_array_equal(nested, [7, -4])
        np.testing.assert_array_equal(m @ X, [-1, 0])
        np.testing.assert_array_equal(m @ m, MERGED @ MERGED)
    np.testing.assert_array_equal(quax_lora.merge(m), MERGED)


@pytest.mark.parametrize(
    "fn",
    [
        lambda w: w.T,
        lambda w: w.astype(jnp.float16),
        lambda w: jnp.split(w, 2, axis=1)[1],
        lambda w: w.reshape(2, 2, 1),
        lambda w: 3 * w,
        jax.checkpoint(lambda w: w.T),
    ],
)
def test_results_are_factored(fn, m):
    out = quax.quaxify(fn)(m)
    assert isinstance(out, LoraArray)
    np.testing.assert_array_equal(
        out.materialise(), fn(jnp.asarray(MERGED)), strict=True
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"b": jnp.ones((2, 2))}, r"needs \(1, 2\) as the shape of `b`, got \(2, 2\)"),
        ({"a": jnp.ones((3, 1))}, r"needs \(2, 1\) as the shape of `a`"),
        ({"in_axes": (0, 1)}, "leave at least one as an output"),
        ({"in_axes": 2}, "do not fit a weight of 2 axes"),
        ({"base": jnp.eye(2, dtype=int)}, "must be floating-point"),
    ],
)
def test_constructor_refuses(options, message):
    given = {"base": jnp.eye(2), "a": jnp.ones((2, 1)), "b": jnp.ones((1, 2))}
    with pytest.raises((ValueError, TypeError), match=message):
        LoraArray(**given | options)


def test_pickle(m):
    model = {
        "weight": m,
        "bias": quax_lora.TrainableArray(jnp.zeros(2), jnp.ones(2)),
        **quax_lora.quantise({"nf4": jnp.array([[2.0, 0.0, -2.0]])}, "nf4"),
    }
    loaded = pickle.loads(pickle.dumps(model))
    assert jax.tree.structure(loaded) == jax.tree.structure(model)
    assert isinstance(loaded["nf4"], quax_lora.QuantisedArray)
    merged = quax_lora.merge(loaded)
    np.testing.assert_array_equal(merged["weight"], MERGED)
    np.testing.assert_array_equal(merged["bias"], [1, 1])
    np.testing.assert_array_equal(merged["nf4"], [[2, 0, -2]])
