"""Pruning by magnitude."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from quax_sparse import BCOO, prune

MODEL = {
    "layers": [
        {"kernel": np.array([[1.0, -4], [3, 2]], np.float32), "bias": jnp.ones(2)},
        {"kernel": jnp.array([[10.0, -40], [30, 0.5]])},
    ],
    "table": np.eye(2, dtype=int),
    "name": "model",
}


def kernels(model):
    return [layer["kernel"].todense() for layer in model["layers"]]


def test_each_layer():
    pruned = prune(MODEL, 0.5)
    assert_array_equal(kernels(pruned), [[[0, -4], [3, 0]], [[0, -40], [30, 0]]])
    assert pruned["layers"][0]["kernel"].is_planned
    assert pruned["layers"][0]["bias"] is MODEL["layers"][0]["bias"]
    assert pruned["table"] is MODEL["table"]


def test_globally():
    pruned = prune(MODEL, 0.5, scope="global")
    assert_array_equal(kernels(pruned), [[[0, -4], [0, 0]], [[10, -40], [30, 0]]])


def test_again():
    assert_array_equal(
        kernels(prune(prune(MODEL, 0.5), 0.75)), kernels(prune(MODEL, 0.75))
    )
    assert prune(prune(MODEL, 0.75), 0.25)["layers"][0]["kernel"].nse == 1


@pytest.mark.parametrize(("sparsity", "kept"), [(0, 12), (0.3, 8), (1, 0)])
def test_ties_and_extremes(sparsity, kept):
    pruned = prune(jnp.ones((2, 3, 2), jnp.bfloat16), sparsity)
    assert (pruned.nse, pruned.dtype) == (kept, jnp.bfloat16)
    assert_array_equal(pruned.todense().ravel(), np.arange(12) < kept)


@pytest.mark.parametrize(
    "targets", ["layers.1", ["1.kernel"], lambda _, w: w.max() > 9]
)
def test_targets(targets):
    pruned = prune(MODEL, 0.5, targets=targets)
    assert [isinstance(layer["kernel"], BCOO) for layer in pruned["layers"]] == [
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (MODEL, {"sparsity": 90}, "from 0 to 1"),
        (MODEL, {"sparsity": 0.5, "scope": "all"}, "scope"),
        (
            MODEL,
            {"sparsity": 0.5, "targets": ["kernel", "weight"]},
            "'weight'.*layers.0.kernel",
        ),
        ({"bias": np.ones(3)}, {"sparsity": 0.5}, "nothing to prune"),
        ({"w": np.full((2, 2), np.nan)}, {"sparsity": 0.5}, "w: some are NaN"),
    ],
)
def test_bad_input(model, options, message):
    with pytest.raises(ValueError, match=message):
        prune(model, **options)
