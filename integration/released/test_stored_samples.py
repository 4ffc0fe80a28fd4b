"""Small stored files whose meaning is spelt out here. Never write them again."""

import pickle
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file
from tolerance import assert_near

import quax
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


# Runs on a GPT-2 layer whose (in, out) matrices that release adapted as (out, in). Each
# folder has an adapter with `transposed` in its record, the leaves of the trainable
# half, and the merged model.
TRANSPOSED = Path(__file__).parent / "eba7bf3/transposed"
TARGETS = {"both": ["c_attn", "c_proj"], "square": ["c_proj"]}
SHAPES = {"c_attn.weight": (4, 12), "c_attn.bias": (12,), "c_proj.weight": (4, 4)}
GPT2 = {
    f"attn.{name}": np.cos(np.arange(np.prod(shape)) ** 1.5).reshape(shape).astype("f4")
    for name, shape in SHAPES.items()
}


def halves(run, layout):
    key = jax.random.key(0)
    model = quax_lora.loraify(
        GPT2, rank=2, key=key, targets=TARGETS[run], layout=layout
    )
    return quax_lora.partition(model)


def assert_is_model_of(run, model):
    wanted = load_file(TRANSPOSED / run / "merged.safetensors")
    for name, x in quax_lora.merge(model).items():
        assert_near(x, wanted[name])


@pytest.mark.parametrize("run", TARGETS)
@pytest.mark.parametrize("layout", [None, "in_out", "out_in"])
def test_transposed_adapter(run, layout, tmp_path):
    model = quax_lora.load_adapter(GPT2, TRANSPOSED / run, layout=layout)
    assert_is_model_of(run, model)
    quax_lora.save_adapter(model, tmp_path)
    assert_is_model_of(run, quax_lora.load_adapter(GPT2, tmp_path, layout=layout))


@pytest.mark.parametrize("run", TARGETS)
def test_transposed_leaves_resume_with_their_layout(run, tmp_path):
    like, frozen = halves(run, "out_in")
    trainable = eqx.tree_deserialise_leaves(TRANSPOSED / run / "leaves.eqx", like)
    model = quax_lora.combine(trainable, frozen)
    assert_is_model_of(run, model)
    quax_lora.save_adapter(model, tmp_path)
    assert_is_model_of(run, quax_lora.load_adapter(GPT2, tmp_path))


def test_transposed_leaves_are_refused_without_their_layout():
    with pytest.raises(ValueError, match='layout="out_in" to restore a checkpoint'):
        halves("square", None)

    path = TRANSPOSED / "both/leaves.eqx"
    like, frozen = halves("both", None)
    with pytest.raises(RuntimeError, match="changed shape"):
        eqx.tree_deserialise_leaves(path, like)

    # Some libraries restore leaves without a look at their shapes.
    leaves = jax.tree.leaves(
        eqx.tree_deserialise_leaves(path, halves("both", "out_in")[0])
    )
    model = quax_lora.combine(
        jax.tree.unflatten(jax.tree.structure(like), leaves), frozen
    )
    forward = quax.quaxify(lambda m: jnp.ones(4) @ m["attn.c_attn.weight"])
    for use in quax_lora.merge, forward:
        with pytest.raises(ValueError, match="as the shape of `a`"):
            use(model)
