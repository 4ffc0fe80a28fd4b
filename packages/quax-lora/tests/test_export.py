"""An adapter means the same in PEFT as here, or we say why not.

`integration/peft/check_sweep.py` checks the same cases against PEFT itself.
"""

import json
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file
from tolerance import assert_near

import quax_lora
from quax_lora import AdapterError, load_adapter, save_adapter

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
random = np.random.default_rng(0)


def zeros(shapes):
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}


def normal(*shape):
    return random.standard_normal(shape, np.float32)


def read(folder):
    tensors = {
        k.removeprefix(PREFIX): x for k, x in load_file(folder / TENSORS).items()
    }
    return json.loads((folder / CONFIG).read_text()), tensors


def write(folder, tensors, **options):
    """An adapter of rank 2 and scale 1, with no note that we wrote it."""
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2} | options
    (folder / CONFIG).write_text(json.dumps(config))
    save_file({PREFIX + k: x.copy() for k, x in tensors.items()}, folder / TENSORS)
    return folder


def factors(module, outputs, inputs):
    a, b = normal(2, inputs), normal(outputs, 2)
    return {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}


def update(tensors, module):
    """PEFT's update of a linear layer, as (out, in)."""
    return tensors[f"{module}.lora_B.weight"] @ tensors[f"{module}.lora_A.weight"]


def same(actual, expected):
    assert_near(np.asarray(actual), expected, of_largest=1e-5)


def same_leaves(*trees):
    jax.tree.map(np.testing.assert_array_equal, *map(jax.tree.leaves, trees))


def refused_for_peft(model, folder, match):
    """Saving raises if the file is meant for PEFT, and is otherwise silent."""
    with pytest.raises(ValueError, match=match):
        save_adapter(model, folder / "refused", base_model="base")
    assert not (folder / "refused").exists()
    save_adapter(model, folder)


@pytest.fixture
def adapt(key, trained):
    return lambda base, **kw: trained(quax_lora.loraify(base, rank=2, key=key, **kw))


@pytest.fixture
def family(fixtures):
    def family(name):
        folder = fixtures / "families" / name
        base = zeros(json.loads((folder / "base_shapes.json").read_text()))
        return base, folder, load_file(folder / "merged.safetensors")

    return family


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name", ["gpt2", "mixtral", "gpt_oss", "gemma", "vit", "resnet"]
)
def test_pefts_adapter_on_its_own_checkpoint(name, family, tmp_path):
    base, folder, expected = family(name)
    model = load_adapter(base, folder)
    for path, x in quax_lora.merge(model).items():
        np.testing.assert_allclose(x, expected.get(path, 0), atol=1e-5, err_msg=path)

    save_adapter(model, tmp_path)
    assert eqx.tree_equal(*jax.device_put([load_adapter(base, tmp_path), model]))
    if name != "mixtral":  # Its checkpoint has the experts apart, and so do we.
        theirs = {k: x for k, x in read(folder)[1].items() if "base_layer.w" not in k}
        jax.tree.map(np.testing.assert_array_equal, read(tmp_path)[1], theirs)


def test_square_experts_alone_need_a_layout(tmp_path):
    base = zeros({"mlp.experts.down_proj": (3, 4, 4)})
    a, b = normal(3, 2, 4), normal(4, 2, 3)
    tensors = {"lora_A.weight": a.reshape(6, 4), "lora_B.weight": b.reshape(4, 6)}
    tensors = {f"mlp.experts.{k}": x for k, x in tensors.items()}
    write(tmp_path, tensors, target_parameters=["down_proj"])
    with pytest.raises(AdapterError, match="either way round.*layout="):
        load_adapter(base, tmp_path)
    layout = {"down_proj": {"in_axes": 1, "batch_axes": 0}}
    [merged] = quax_lora.merge(load_adapter(base, tmp_path, layout=layout)).values()
    same(merged, np.einsum("ore,eri->eio", b, a))


MIXTRAL = zeros(
    {
        f"layers.{layer}.block_sparse_moe.experts.{expert}.{name}.weight": (4, 4)
        for layer in range(2)
        for expert in range(2)
        for name in ("w1", "w2", "w3")
    }
)


def test_experts_of_one_layer_are_also_named_as_they_are_joined(adapt, tmp_path):
    model = adapt(MIXTRAL, targets=r"layers\.1\..*w2")
    save_adapter(model, tmp_path)
    assert "layers.1.mlp.experts.w2" in read(tmp_path)[0]["target_modules"]
    assert eqx.tree_equal(load_adapter(MIXTRAL, tmp_path), model)


@pytest.mark.parametrize(
    "options",
    [
        {"targets": ["w1"]},
        {"targets": ["0.w2"]},
        {"rslora": True},
        {"dropout": 0.1},
        {"rank_pattern": {"w2": 1}, "alpha_pattern": {"w2": 1}},
    ],
)
def test_experts_that_peft_cannot_join(options, adapt, tmp_path):
    model = adapt(MIXTRAL, **options)
    refused_for_peft(model, tmp_path, "joins a layer's experts.*state_dict")


TABLE = "model.embed_tokens"
LLAMA = zeros({f"{TABLE}.weight": (6, 4), "model.layers.0.q_proj.weight": (4, 4)})
HEAD = zeros({"lm_head.weight": (6, 4)})


@pytest.mark.parametrize("table", [TABLE, "transformer.wte"])
@pytest.mark.parametrize("kind", ["out_in", "in_out", "embedding"])
def test_update_of_a_tied_embedding_is_saved_for_the_head(table, kind, adapt, tmp_path):
    base = {k.replace(TABLE, table): x for k, x in LLAMA.items()}
    model = adapt(base, layout={table: kind})
    save_adapter(model, tmp_path)
    config, tensors = read(tmp_path)
    assert config["ensure_weight_tying"] and "embed_tokens" in config["target_modules"]
    merged = quax_lora.merge(model)[f"{table}.weight"]
    same(merged, update(tensors, "lm_head"))
    a, b = (tensors[f"{table}.lora_embedding_{x}"] for x in "AB")
    same(merged, (b @ a).T)
    assert eqx.tree_equal(load_adapter(base, tmp_path), model)
    apart = quax_lora.merge(load_adapter(base | HEAD, tmp_path))
    same(merged, np.asarray(apart["lm_head.weight"]))


def test_tied_embedding_trained_in_full(adapt, tmp_path):
    model = adapt(LLAMA, trainable=["embed_tokens"])
    save_adapter(model, tmp_path)
    config, tensors = read(tmp_path)
    assert config["ensure_weight_tying"]
    same(model[f"{TABLE}.weight"].value, tensors["lm_head.weight"])
    assert eqx.tree_equal(load_adapter(LLAMA, tmp_path), model)


@pytest.mark.parametrize(
    ("more", "task"),
    [
        (HEAD, None),
        (zeros({"output.weight": (6, 4)}), None),
        (zeros({"score.weight": (2, 4)}), None),
        ({}, "FEATURE_EXTRACTION"),
    ],
)
def test_embedding_that_is_no_head_is_not_tied(more, task, adapt, tmp_path):
    save_adapter(
        adapt(LLAMA | more, targets=["embed_tokens"]), tmp_path, task_type=task
    )
    config, tensors = read(tmp_path)
    assert "ensure_weight_tying" not in config and len(tensors) == 2


def test_tied_dora_is_not_for_peft(adapt, tmp_path):
    model = adapt(LLAMA, dora=True, layout={TABLE: "embedding"})
    refused_for_peft(model, tmp_path, "DoRA.*an entry for each use")


@pytest.mark.parametrize("table", ["wte", "tok_embeddings", "rel_embeddings"])
def test_dora_on_a_table_needs_its_layout(table, adapt, tmp_path):
    base = zeros({f"{table}.weight": (6, 4)}) | HEAD
    with pytest.raises(ValueError, match=f"layout=.*{table}.*embedding"):
        save_adapter(adapt(base, dora=True), tmp_path)
    assert not any(tmp_path.iterdir())
    model = adapt(base, dora=True, layout={table: "embedding"})
    save_adapter(model, tmp_path)
    assert f"{table}.lora_embedding_A" in read(tmp_path)[1]
    assert eqx.tree_equal(load_adapter(base, tmp_path), model)


@pytest.mark.parametrize("in_full", [False, True])
def test_adapter_of_the_lookup_alone_needs_a_head_entry(in_full, tmp_path):
    a, b = normal(2, 6), normal(4, 2)
    if in_full:
        tensors = factors("model.layers.0.q_proj", 4, 4) | {
            f"{TABLE}.weight": (b @ a).T
        }
        options = {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}
    else:
        tensors = {f"{TABLE}.lora_embedding_A": a, f"{TABLE}.lora_embedding_B": b}
        options = {"target_modules": ["embed_tokens"]}
    with pytest.raises(AdapterError, match=r'entry.*params\["lm_head.weight"\]'):
        load_adapter(LLAMA, write(tmp_path, tensors, **options))
    merged = quax_lora.merge(load_adapter(LLAMA | HEAD, tmp_path))
    same(merged[f"{TABLE}.weight"], (b @ a).T)
    assert not np.any(merged["lm_head.weight"])

    write(tmp_path, tensors, **options, task_type="FEATURE_EXTRACTION")
    same(quax_lora.merge(load_adapter(LLAMA, tmp_path))[f"{TABLE}.weight"], (b @ a).T)


def test_head_with_its_own_update_needs_an_entry(adapt, tmp_path):
    save_adapter(adapt(LLAMA), tmp_path)
    config, tensors = read(tmp_path)
    with pytest.raises(AdapterError, match="lm_head.*an entry of its own"):
        load_adapter(
            LLAMA, write(tmp_path, tensors | factors("lm_head", 6, 4), **config)
        )


def gpt2(leaf, order):
    shapes = {"attn.c_attn": (4, 12), "attn.c_proj": (4, 4), "mlp.c_proj": (16, 4)}
    return zeros({f"h.0.{k}.{leaf}": shape[::order] for k, shape in shapes.items()})


# The checkpoint, Flax's GPT-2, nanoGPT, and a port to plain Flax layers.
PORTS = [("weight", 1), ("kernel", -1), ("weight", -1), ("kernel", 1)]


@pytest.mark.parametrize(("leaf", "order"), PORTS)
@pytest.mark.parametrize("flag", [False, True])
def test_square_matrix_of_gpt2_is_loaded(leaf, order, flag, tmp_path):
    tensors = factors("h.0.attn.c_proj", 4, 4)
    write(tmp_path, tensors, target_modules=["attn.c_proj"], fan_in_fan_out=flag)
    merged = quax_lora.merge(load_adapter(gpt2(leaf, order), tmp_path))
    wanted = update(tensors, "h.0.attn.c_proj")
    same(merged[f"h.0.attn.c_proj.{leaf}"], wanted.T if order == 1 else wanted)


@pytest.mark.parametrize(("leaf", "order"), PORTS)
@pytest.mark.parametrize("stated", [None, "in_out", "out_in"])
def test_gpt2_is_saved_in_any_layout(leaf, order, stated, adapt, tmp_path):
    base = gpt2(leaf, order)
    model = adapt(base, layout=stated)
    save_adapter(model, tmp_path)
    wanted = jax.device_get(quax_lora.merge(model))
    for path, x in wanted.items():
        theirs = update(read(tmp_path)[1], path.removesuffix(f".{leaf}"))
        same(x, theirs.T if order == 1 else theirs)
    for layout in None, "in_out", "out_in":
        loaded = load_adapter(base, tmp_path, layout=layout)
        jax.tree.map(same, quax_lora.merge(loaded), wanted)
        assert jax.tree.structure(loaded) == jax.tree.structure(adapt(base))


def test_head_with_a_bias_is_saved_under_gpt2s_layout(adapt, tmp_path):
    base = gpt2("weight", 1) | zeros({"score.weight": (3, 4), "score.bias": 3})
    model = adapt(base, layout="in_out")
    save_adapter(model, tmp_path)
    same(quax_lora.merge(model)["score.weight"], update(read(tmp_path)[1], "score"))


@pytest.mark.parametrize(("leaf", "order"), PORTS)
def test_dora_is_saved_only_as_the_model_is_stored(leaf, order, adapt, tmp_path):
    base = gpt2(leaf, order)
    right, wrong = ("in_out", "out_in")[::order]
    with pytest.raises(ValueError, match=f"other way round.*{right}.*save_merged"):
        save_adapter(adapt(base, dora=True, layout=wrong), tmp_path)
    assert not any(tmp_path.iterdir())
    model = adapt(base, dora=True)
    save_adapter(model, tmp_path)
    assert read(tmp_path)[1]["h.0.attn.c_attn.lora_magnitude_vector"].shape == (12,)
    assert eqx.tree_equal(load_adapter(base, tmp_path), model)


@pytest.mark.parametrize(
    "shapes",
    [
        {"q.weight": (4, 4), "up.weight": (4, 8), "up.bias": (8,)},
        {"q.kernel": (4, 4), "up.kernel": (8, 4), "up.bias": (8,)},
    ],
)
def test_square_matrix_against_its_neighbours(shapes, adapt, tmp_path):
    with pytest.raises(AdapterError, match="contradicts. Pass layout="):
        write(tmp_path, factors("q", 4, 4), target_modules=["q"])
        load_adapter(zeros(shapes), tmp_path)
    model = adapt(zeros(shapes), targets=["q"])
    refused_for_peft(model, tmp_path, "transposed. Adapt them with layout=")


def test_square_matrix_against_the_files_other_tensors(tmp_path):
    write(
        tmp_path, factors("q", 4, 4) | factors("up", 8, 4), target_modules=["q", "up"]
    )
    with pytest.raises(AdapterError, match="up.lora_A.weight contradicts"):
        load_adapter(zeros({"q.weight": (4, 4), "up.weight": (4, 8)}), tmp_path)


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("block.projection", "exclude"), ("row_embed.weight", "layout")],
)
def test_weight_that_peft_may_not_reach(name, remedy, adapt, tmp_path):
    model = adapt(zeros({name: (4, 4), "fc.weight": (4, 4)}))
    refused_for_peft(model, tmp_path, f"(?s){remedy}.*{name}")


def test_stacked_layers_are_not_for_peft(adapt, tmp_path):
    layout = {"fc": {"in_axes": 1, "batch_axes": 0}}
    model = adapt(zeros({"fc.kernel": (2, 4, 3)}), layout=layout)
    refused_for_peft(model, tmp_path, "no stacked layers")


def in_peft(version, config, module):
    """A module's rank and alpha, by the rules of that release."""
    regex = r"(.*\.)?({})$" if version == "0.22" else r".*\.{}$"
    ranks, alphas = config["rank_pattern"], config["alpha_pattern"]

    def find(keys):
        return next((k for k in keys if re.match(regex.format(k), module)), module)

    keys = (
        [find([*ranks, *alphas])] * 2
        if version == "0.10"
        else map(find, (ranks, alphas))
    )
    rank, alpha = keys
    return ranks.get(rank, config["r"]), alphas.get(alpha, config["lora_alpha"])


@pytest.mark.parametrize("version", ["0.10", "0.14", "0.22"])
def test_patterns_hold_in_old_releases(version, key, tmp_path):
    wanted = {"fc": (1, 5), "a.fc": (2, 7), "b.a.fc": (2, 2), "b.q": (3, 2)}
    wanted |= {"c.k": (2, 9), "c.u": (2, 2), "c.v": (2, 2)}
    ranks, alphas = ({f"^{k}": v[i] for k, v in wanted.items()} for i in (0, 1))
    base = zeros({f"{name}.weight": (4, 4) for name in wanted})
    model = quax_lora.loraify(
        base, rank=2, key=key, rank_pattern=ranks, alpha_pattern=alphas
    )
    with pytest.warns(UserWarning, match="vLLM") as caught:
        save_adapter(model, tmp_path, base_model="base")
    assert caught[0].filename == __file__
    assert {m: in_peft(version, read(tmp_path)[0], m) for m in wanted} == wanted
    assert eqx.tree_equal(load_adapter(base, tmp_path), model)


BLOOM = zeros(
    {"h.0.dense.weight": (4, 4), "word_embeddings.weight": (6, 4), "ln_f.weight": 4}
)


@pytest.mark.parametrize(
    ("more", "prefix"),
    [({}, "transformer."), ({}, "other."), ({}, ""), (zeros({"wte": 1, "wpe": 1}), "")],
)
def test_loaded_adapter_keeps_its_files_names(more, prefix, adapt, tmp_path):
    base = BLOOM | more | zeros({"v_head.weight": (1, 4)})
    tensors = factors(f"{prefix}h.0.dense", 4, 4) | factors("v_head", 1, 4)
    tensors[f"{prefix}ln_f.weight"] = normal(4)
    write(
        tmp_path, tensors, target_modules=["dense", "v_head"], modules_to_save=["ln_f"]
    )
    for _ in range(2):
        trainable, frozen = quax_lora.partition(load_adapter(base, tmp_path))
        fresh = adapt(base, targets=["dense"], trainable=["ln_f"])
        stack = quax_lora.stack_adapters([trainable, quax_lora.partition(fresh)[0]])
        model = quax_lora.combine(quax_lora.select_adapter(stack, 0), frozen)
        save_adapter(model, tmp_path)
        jax.tree.map(np.testing.assert_array_equal, read(tmp_path)[1], tensors)


def test_task_says_whether_a_bare_checkpoint_has_a_prefix(adapt, tmp_path):
    model = adapt(BLOOM, targets=["dense"])
    for task, prefix in ("CAUSAL_LM", "transformer."), ("FEATURE_EXTRACTION", ""):
        save_adapter(model, tmp_path, task_type=task)
        assert f"{prefix}h.0.dense.lora_A.weight" in read(tmp_path)[1]
        assert eqx.tree_equal(load_adapter(BLOOM, tmp_path), model)
    refused_for_peft(model, tmp_path, "task_type=")


def linen_net(mean):
    norm = {"scale": jnp.ones(4), "bias": jnp.zeros(4)}
    return {
        "params": {"fc": {"kernel": jnp.ones((4, 4))}, "bn": norm},
        "batch_stats": {"bn": {"mean": mean, "var": jnp.ones(4)}},
        "cache": {"bn": {"keys": jnp.ones((4, 4))}},
    }


def nnx_net(mean):
    net = nnx.Dict(
        fc=nnx.Linear(4, 4, rngs=nnx.Rngs(0)), bn=nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    )
    net["bn"].mean[...] = mean
    return net


def pure_dict(mean):
    return nnx.to_pure_dict(nnx.state(nnx_net(mean)))


def torch_net(mean):
    shapes = {"fc.weight": (4, 4), "bn.weight": 4, "bn.bias": 4, "bn.running_var": 4}
    return zeros(shapes) | {
        "bn.running_mean": mean,
        "bn.num_batches_tracked": np.array(3),
    }


@pytest.mark.parametrize("net", [linen_net, nnx_net, pure_dict, torch_net])
def test_batch_statistics_are_saved_and_never_trained(net, adapt, tmp_path):
    model = adapt(net(jnp.arange(4.0)), trainable=["bn"])
    assert quax_lora.summary(model).trainable == 16 + 4 + 4
    save_adapter(model, tmp_path)
    config, tensors = read(tmp_path)
    assert config["modules_to_save"] == ["bn"]
    assert {"bn.running_var", "bn.num_batches_tracked"} < set(tensors)
    same(tensors["bn.running_mean"], np.arange(4.0))
    loaded = load_adapter(net(jnp.zeros(4)), tmp_path)
    same_leaves(quax_lora.merge(loaded), quax_lora.merge(model))
    same_leaves(quax_lora.unload(loaded), net(jnp.zeros(4)))

    save_adapter(adapt(net(jnp.zeros(4)), bias="all"), tmp_path)
    assert "bn.running_mean" not in read(tmp_path)[1]


BERT = zeros(
    {"bert.0.query.weight": (4, 4), "classifier.weight": (2, 4), "classifier.bias": 2}
)


def test_classifier_implied_by_the_task(tmp_path):
    head = {"classifier.weight": normal(2, 4), "classifier.bias": normal(2)}
    tensors = factors("bert.0.query", 4, 4) | head
    write(tmp_path, tensors, target_modules=["query"], task_type="SEQ_CLS")
    model = load_adapter(BERT, tmp_path)
    for name, x in head.items():
        same(model[name].value, x)


def test_frozen_classifier_is_saved_for_its_task(adapt, tmp_path):
    head = {"classifier.weight": normal(2, 4)}
    model = adapt(BERT | head, targets=["query"])
    save_adapter(model, tmp_path, task_type="seq_cls", base_model=tmp_path / "base")
    config, tensors = read(tmp_path)
    assert config["task_type"] == "SEQ_CLS"
    assert config["base_model_name_or_path"] == str(tmp_path / "base")
    same(tensors["classifier.weight"], head["classifier.weight"])
    same_leaves(quax_lora.merge(load_adapter(BERT, tmp_path)), quax_lora.merge(model))
    assert eqx.tree_equal(load_adapter(BERT | head, tmp_path), model)


@pytest.mark.parametrize(
    ("task", "remedy"),
    [("SEQ_CLS", r"trainable=\['classifier'\]"), ("QUESTION_ANS", "qa_outputs")],
)
def test_task_with_which_peft_would_fail_is_refused(task, remedy, adapt, tmp_path):
    model = adapt(BERT)
    with pytest.raises(ValueError, match=f"{task}.*{remedy}"):
        save_adapter(model, tmp_path, task_type=task)
    assert not any(tmp_path.iterdir())
    save_adapter(model, tmp_path)
    assert read(tmp_path)[0]["task_type"] is None
    assert eqx.tree_equal(load_adapter(BERT, tmp_path), model)


def test_unknown_task_is_refused(adapt, tmp_path):
    with pytest.raises(ValueError, match="one of CAUSAL_LM"):
        save_adapter(adapt(BERT), tmp_path, task_type="chat")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "options",
    [
        {"layers_pattern": "(blocks|h)"},
        {"layers_pattern": ["layers", r"\w"]},
        {"init_lora_weights": "nora"},
        {"init_lora_weights": "MiCA"},
    ],
)
def test_options_that_leave_the_update_as_it_is(options, tmp_path):
    base = zeros({f"net.h.{i}.q.weight": (3, 4) for i in range(2)})
    tensors = factors("net.h.1.q", 3, 4)
    write(tmp_path, tensors, target_modules=["q"], layers_to_transform=[1], **options)
    merged = quax_lora.merge(load_adapter(base, tmp_path))
    same(merged["net.h.1.q.weight"], update(tensors, "net.h.1.q"))


def test_default_layer_index_has_two_names_before_it(tmp_path):
    names = [f"down.0.attentions.{i}.q" for i in range(2)]
    tensors = factors(names[1], 3, 4)
    write(tmp_path, tensors, target_modules=["q"], layers_to_transform=[1])
    loaded = load_adapter(zeros({f"{x}.weight": (3, 4) for x in names}), tmp_path)
    same(quax_lora.merge(loaded)[f"{names[1]}.weight"], update(tensors, names[1]))


def test_alpha_that_is_not_a_number(tmp_path):
    write(tmp_path, factors("q", 3, 4), target_modules=["q"], lora_alpha=float("nan"))
    with pytest.raises(AdapterError, match='"lora_alpha" must be a number'):
        load_adapter(zeros({"q.weight": (3, 4)}), tmp_path)
