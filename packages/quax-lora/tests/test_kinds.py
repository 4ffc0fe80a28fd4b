"""What kind of weight an array is, and which of its axes are inputs."""

import functools

import equinox as eqx
import jax
import numpy as np
import pytest
from flax import nnx

import quax_lora
from quax_lora import LoraArray


def zeros(shapes):
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}


# Each model's linear layers, and its other tensors.
MODELS = {
    "T5": (
        {"encoder.block.0.q.weight": (4, 4)},
        {"shared.weight": (6, 4), "encoder.relative_attention_bias.weight": (6, 2)},
    ),
    "a linear layer named shared": ({"shared.weight": (4, 4)}, {}),
    "ModernBERT": (
        {"model.layers.0.Wo.weight": (4, 4), "head.dense.weight": (4, 4)},
        {"model.embeddings.tok_embeddings.weight": (6, 4), "decoder.weight": (6, 4)},
    ),
    "ViT": (
        {"layers.0.fc1.weight": (4, 4), "time_embed.weight": (4, 4)},
        {"embeddings.cls_token": (1, 1, 4), "patch.projection.weight": (4, 3, 16, 16)}
        | {"patch.projection.bias": 4, "time_embed.bias": 4},
    ),
    "Gemma 3": (
        {"layers.0.q_proj.weight": (4, 4)},
        {"projector.mm_input_projection_weight": (4, 4), "head.probe": (1, 1, 4)},
    ),
    "Keras": (
        {"dense/kernel": (4, 4), "mha/query/kernel": (4, 2, 2)}
        | {"mha/value/kernel": (4, 2, 2), "mha/attention_output/kernel": (2, 2, 4)},
        {
            "words/embeddings": (6, 4),
            "conv1d/kernel": (2, 4, 3),
            "c/kernel": (3, 3, 4, 4),
        },
    ),
    "Haiku": (
        {"mlp/~/linear_0/w": (4, 4)},
        {"embed/embeddings": (6, 4), "~/pos_embed": (5, 4), "conv1_d/w": (2, 4, 3)},
    ),
    "matrices with names of their own": ({"wq": (4, 4)}, {"tok_emb": (6, 4)}),
}


@pytest.mark.parametrize("layout", [None, "in_out"])
@pytest.mark.parametrize("name", MODELS)
def test_all_linear(name, layout, key):
    linear, others = MODELS[name]
    model = quax_lora.loraify(
        zeros(linear | others), rank=2, key=key, targets="all-linear", layout=layout
    )
    assert {k for k, x in model.items() if isinstance(x, LoraArray)} == set(linear)


@pytest.mark.parametrize("name", ["q.weight", "q.kernel", "q.w", "wq"])
def test_all_linear_never_skips_what_may_be_stacked_layers(name, key):
    params = zeros({name: (3, 4, 4), "fc.kernel": (4, 4)})
    with pytest.raises(ValueError, match="layout="):
        quax_lora.loraify(params, rank=2, key=key, targets="all-linear")


ATTENTION = {
    "query.kernel": (6, 2, 3),
    "value.kernel": (6, 2, 3),
    "out.kernel": (2, 3, 6),
}


@pytest.mark.parametrize(
    ("shapes", "axes"),
    [
        (ATTENTION, {"query": ((), (0,)), "out": ((), (0, 1))}),
        (
            {name: (5, *shape) for name, shape in ATTENTION.items()},
            {"query": ((0,), (1,)), "out": ((0,), (1, 2))},
        ),
        ({"fc.kernel": (6, 2, 3), "fc.bias": (2, 3)}, {"fc": ((), (0,))}),
        ({"fc.kernel": (6, 2, 3), "fc.bias": (6, 3)}, {"fc": ((0,), (1,))}),
        ({"fc.kernel": (2, 2, 3), "fc.bias": (2, 3)}, None),
        ({"fc.kernel": (6, 2, 3), "fc.bias": (3, 2)}, None),
        ({"fc.kernel": (6, 2, 3), "fc.bias": (3,)}, None),
        (dict.fromkeys(ATTENTION, (2, 2, 2)), None),
    ],
)
def test_axes_of_a_kernel_follow_from_its_siblings(shapes, axes, key):
    if axes is None:
        with pytest.raises(ValueError, match="layout="):
            quax_lora.loraify(zeros(shapes), rank=2, key=key)
        return
    model = quax_lora.loraify(zeros(shapes), rank=2, key=key)
    found = {name: model[f"{name}.kernel"] for name in axes}
    assert {name: (w.batch_axes, w.in_axes) for name, w in found.items()} == axes


@pytest.mark.parametrize(
    ("make", "layers"),
    [
        (lambda key: nnx.Linear(4, 6, use_bias=False, rngs=nnx.Rngs(key)), 3),
        (lambda key: nnx.Linear(4, 6, rngs=nnx.Rngs(key)), 4),
        (lambda key: nnx.Embed(4, 6, rngs=nnx.Rngs(key)), 3),
        (lambda key: eqx.nn.Linear(4, 6, key=key), 3),
    ],
)
@pytest.mark.parametrize("axis", [0, 1])
def test_layers_stacked_on_any_axis(make, layers, axis, key, trained, tmp_path):
    shapes = jax.eval_shape(
        jax.vmap(make, out_axes=axis), jax.random.split(key, layers)
    )
    base = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    model = trained(quax_lora.loraify(base, rank=2, key=key))
    assert quax_lora.summary(model).trainable == layers * 2 * (4 + 6)
    [update] = (x for x in jax.tree.leaves(quax_lora.merge(model)) if x.ndim == 3)
    assert set(np.linalg.matrix_rank(np.moveaxis(update, axis, 0), 1e-5)) == {2}
    quax_lora.save_adapter(model, tmp_path)
    assert eqx.tree_equal(quax_lora.load_adapter(base, tmp_path), model)


@pytest.mark.parametrize("axis", [0, 1])
def test_as_many_layers_as_features_are_stacked_like_their_neighbours(axis, key):
    def make(key):
        linear = functools.partial(nnx.Linear, use_bias=False, rngs=nnx.Rngs(key))
        return nnx.Dict(
            q=linear(4, 4), mlp=nnx.Dict(up=linear(4, 6), down=linear(6, 4))
        )

    shapes = jax.eval_shape(jax.vmap(make, out_axes=axis), jax.random.split(key, 4))
    base = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    model = quax_lora.loraify(base, rank=2, key=key)
    weights = jax.tree.leaves(model, is_leaf=lambda x: isinstance(x, LoraArray))
    assert [(w.batch_axes, w.in_axes) for w in weights] == [((axis,), (1 - axis,))] * 3


def test_keras_model_is_refused_with_the_remedy(key):
    layer = type("Layer", (), {"__module__": "keras.src.layers.layer"})
    with pytest.raises(ValueError, match="trainable_variables.*stateless_call"):
        quax_lora.loraify(type("Mine", (layer,), {})(), rank=2, key=key)
