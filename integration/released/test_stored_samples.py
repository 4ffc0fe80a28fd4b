"""Small stored files whose meaning is spelt out here. Never write them again."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_array_equal
from tolerance import assert_near

import quax_lora
from quax_units import Quantity

SAMPLES = Path(__file__).parent / "addd0e2/samples"


def unpickle(name):
    return pickle.loads((SAMPLES / name).read_bytes())


def test_pickled_quantities():
    stored = unpickle("quantities-0.1.pickle")
    assert_near(stored["speed"].m_as("m/s"), [10, 20], rtol=1e-6)
    speed = Quantity(1, "km/h")
    assert jax.tree.structure(stored["speed"]) == jax.tree.structure(speed)
    assert_near(stored["temperature"].m_as("K"), 293.15)
    assert_near(stored["power"].m_as("W"), 1, rtol=1e-6)


def test_pickled_sparse_arrays():
    """One matrix unplanned and planned, and a planned tridiagonal one with holes."""
    dense = np.array([[0, 1.5, 0, 0], [0, 0, 0, 0], [-2, 0, 0, 3]], np.float32)
    wanted = dense, dense, sum(np.eye(5, k=k) for k in (-1, 0, 1))
    for a, want in zip(unpickle("release-0.1.pickle"), wanted, strict=True):
        assert_array_equal(a @ np.eye(a.shape[1], dtype="f4"), want)


def test_pickled_adapted_model():
    model = unpickle("model-1.pickle")
    for loaded in model, pickle.loads(pickle.dumps(model)):
        merged = quax_lora.merge(loaded)
        assert_array_equal(merged["weight"], [[3, -2], [2, -1]])
        assert_array_equal(merged["bias"], [1, 1])
        assert_array_equal(merged["nf4"], [[2, 0, -2]])


def test_adapter_of_stacked_layers():
    base = {"layers": {"w": jnp.zeros((2, 2, 2))}}
    merged = quax_lora.merge(quax_lora.load_adapter(base, SAMPLES / "adapter-1"))
    assert_array_equal(merged["layers"]["w"], [[[2, -2], [4, -4]]] * 2)


def test_adapter_that_trained_its_statistics():
    norm = {"scale": jnp.ones(4), "bias": jnp.zeros(4)}
    base = {
        "params": {"fc": {"kernel": jnp.ones((4, 4))}, "bn": norm},
        "batch_stats": {"bn": {"mean": jnp.zeros(4), "var": jnp.ones(4)}},
        "cache": {"bn": {"keys": jnp.ones((4, 4))}},
    }
    model = quax_lora.load_adapter(base, SAMPLES / "statistics-1")
    assert_array_equal(model["batch_stats"]["bn"]["mean"].value, np.arange(4.0))
