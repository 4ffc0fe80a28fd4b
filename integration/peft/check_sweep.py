"""Every family, in both directions: the same logits in PEFT, or a stated remedy.

Our side of each comparison is the torch model run on our merged weights, as code
written for that dict would use them. `check_adapters.py` runs models in JAX.
"""

import copy
import functools
import re
import runpy
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import load_file

import quax_lora

pytestmark = pytest.mark.sweep

families = runpy.run_path(Path(__file__).with_name("families.py"))
FAMILIES, logits_of = families["FAMILIES"], families["logits_of"]
trained = runpy.run_path(str(Path(__file__).with_name("tiny.py")))["trained"]
build = functools.cache(families["build"])

# A checkpoint holds a tied array once, and may have older names than the loaded model.
FORMS = "checkpoint", "state_dict"
SELECTIONS = "default", "all-linear", "embeddings", "trainable"


@functools.cache
def params_of(family, form):
    if form == "state_dict":
        return {k: x.numpy().copy() for k, x in build(family).state_dict().items()}
    with tempfile.TemporaryDirectory() as folder:
        build(family).save_pretrained(folder)
        return load_file(Path(folder, "model.safetensors"))


def our_logits(model, family, form, folder):
    base = build(family)
    quax_lora.save_merged(model, folder / "model.safetensors")
    if form == "checkpoint":
        base.config.save_pretrained(folder)
        return logits_of(type(base).from_pretrained(folder), family)
    merged, weights = copy.deepcopy(base), load_file(folder / "model.safetensors")
    # Assigning gives each entry a parameter of its own, which unties them.
    merged.load_state_dict(
        {k: torch.tensor(x) for k, x in weights.items()}, assign=True
    )
    return logits_of(merged, family)


def pefts_logits(family, folder):
    model = families["load_with_peft"](copy.deepcopy(build(family)), folder)
    return logits_of(model, family)


def modules_of(family, kind):
    found = build(family).named_modules()
    return [name for name, module in found if isinstance(module, kind)]


def in_full(family):
    """The last parts of the names of a norm, the embedding, and a classifier."""
    names = [name for name, _ in build(family).named_modules()]
    wanted = r"ln_f|norm|layernorm|final_\w*norm|normalization|classifier"
    wanted += "|wte|word_embeddings|tok_embeddings|shared" + "|embed_tokens" * (
        family != "t5"
    )
    last = {name.rpartition(".")[2] for name in names}
    return sorted(name for name in last if re.fullmatch(wanted, name))


def our_options(family, form, selection):
    params = params_of(family, form)
    if selection == "default":
        # Tensors of more axes need a layout, or are no layer's weight.
        layout = {
            re.escape(name): "conv_out_in"
            if x.ndim == 4
            else {"in_axes": 1 if family == "gpt-oss" else 2, "batch_axes": 0}
            for name, x in params.items()
            if x.ndim == 4 or (x.ndim == 3 and "experts" in name)
        }
        bare = [k for k, x in params.items() if x.ndim == 3 and "experts" not in k]
        bare += [name for name in params if name.endswith("proj_bias")]
        return {"layout": layout, "exclude": bare or None}
    if selection == "embeddings":
        tables = {x.rpartition(".")[2] for x in modules_of(family, torch.nn.Embedding)}
        return {"targets": lambda path: path.rpartition(".")[2] in tables}
    if family == "resnet":
        options = {"targets": ["convolution"], "layout": {"convolution": "conv_out_in"}}
    else:
        options = {"targets": "all-linear"}
    return options | (
        {"trainable": in_full(family)} if selection == "trainable" else {}
    )


def their_options(family, selection):
    linear = {"target_modules": "all-linear"}
    if family == "resnet":
        linear = {"target_modules": ["convolution"]}
    if family == "gemma with vision":
        linear = {"target_modules": ["q_proj", "fc1", "down_proj"]}
    tables = {x.rpartition(".")[2] for x in modules_of(family, torch.nn.Embedding)}
    if selection == "default":
        if family in ("mixtral", "qwen moe", "gpt-oss"):
            return {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
        # PEFT knows no default targets for some families.
        unknown = "resnet", "modernbert", "vit", "gemma with vision"
        return linear if family in unknown else {}
    return {
        "all-linear": linear,
        "embeddings": {"target_modules": sorted(tables)},
        "tied": {"target_modules": sorted(tables), "ensure_weight_tying": True},
        "trainable": linear | {"modules_to_save": in_full(family)},
    }[selection]


def cases(selections):
    return [
        (family, form, selection)
        for family in FAMILIES
        for form in FORMS
        for selection in selections
        if family not in ("vit", "resnet") or selection not in ("embeddings", "tied")
    ]


def expected_complaint(table, *case):
    name = ", ".join(case)
    return next((v for k, v in table.items() if re.fullmatch(k, name)), None)


def strictly(fn, *args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", ".*vLLM")
        return fn(*args, **options)


def assert_same(ours, theirs, family):
    assert np.abs(theirs - logits_of(build(family), family)).max() > 1e-3
    np.testing.assert_allclose(ours, theirs, atol=1e-4 * max(1, np.abs(theirs).max()))


# The cases in which the two cannot agree, and the remedy that we must name.
ON_SAVING = {
    "(vit|gemma with vision), checkpoint, .*": "renames.*state_dict.*`rename`",
    "gemma with vision, state_dict, default": "no layer is called.*`exclude`",
    "(t5|modernbert), checkpoint, trainable": "fully trained.*an entry for each use",
}
ON_LOADING = {
    "(gpt2|bloom|t5|modernbert), checkpoint, (embeddings|trainable|tied)": "an entry",
    "(llama tied|qwen|gemma.*), checkpoint, (embeddings|trainable)": "an entry",
}
ON_SAVING_AGAIN = {
    "(mixtral|qwen moe), checkpoint, (all-linear|trainable)": "joins a layer's experts",
}


@pytest.mark.parametrize(("family", "form", "selection"), cases(SELECTIONS))
def test_peft_loads_ours(family, form, selection, tmp_path):
    params, options = params_of(family, form), our_options(family, form, selection)
    model = quax_lora.loraify(params, rank=2, alpha=3, key=jax.random.key(0), **options)
    model = trained(model)
    ours = our_logits(model, family, form, tmp_path / "merged")

    if remedy := expected_complaint(ON_SAVING, family, form, selection):
        with pytest.raises(ValueError, match=remedy):
            quax_lora.save_adapter(model, tmp_path, base_model="base")
        strictly(quax_lora.save_adapter, model, tmp_path)
    else:
        strictly(quax_lora.save_adapter, model, tmp_path, base_model="base")
        assert_same(ours, pefts_logits(family, tmp_path), family)
    again = strictly(quax_lora.load_adapter, params, tmp_path)
    assert jax.tree.structure(again) == jax.tree.structure(model)
    jax.tree.map(np.testing.assert_array_equal, again, model)


@pytest.mark.parametrize(("family", "form", "selection"), cases([*SELECTIONS, "tied"]))
def test_we_load_pefts(family, form, selection, tmp_path):
    config = peft.LoraConfig(r=2, lora_alpha=3, **their_options(family, selection))
    theirs = peft.get_peft_model(copy.deepcopy(build(family)), config)
    torch.manual_seed(1)
    for name, x in [*theirs.named_parameters(), *theirs.named_buffers()]:
        if x.requires_grad or re.search("modules_to_save.*running_", name):
            x.data += 0.1 * torch.randn_like(x)
    theirs.save_pretrained(tmp_path)
    wanted = logits_of(theirs, family)

    params = params_of(family, form)
    if remedy := expected_complaint(ON_LOADING, family, form, selection):
        with pytest.raises(quax_lora.AdapterError, match=remedy):
            strictly(quax_lora.load_adapter, params, tmp_path)
        return
    model = strictly(quax_lora.load_adapter, params, tmp_path)
    assert_same(our_logits(model, family, form, tmp_path / "merged"), wanted, family)

    if remedy := expected_complaint(ON_SAVING_AGAIN, family, form, selection):
        with pytest.raises(ValueError, match=remedy):
            quax_lora.save_adapter(model, tmp_path / "again", base_model="base")
    else:
        strictly(quax_lora.save_adapter, model, tmp_path / "again", base_model="base")
        assert_same(pefts_logits(family, tmp_path / "again"), wanted, family)


@pytest.mark.parametrize("family", FAMILIES)
def test_all_linear_takes_torchs_linear_layers(family):
    base = build(family)
    kinds = torch.nn.Linear, families["tf"].Conv1D
    wanted = {
        name
        for name in modules_of(family, kinds)
        if base.get_submodule(name) is not base.get_output_embeddings()
        # The classifier is a head, and torch's attention never calls this layer.
        if name != "classifier" and not name.endswith("head.attention.out_proj")
    }
    params = params_of(family, "state_dict")
    model = quax_lora.loraify(
        params, rank=1, key=jax.random.key(0), targets="all-linear"
    )
    assert set(quax_lora.summary(model).tensors) == {f"{x}.weight" for x in wanted}


@pytest.mark.parametrize("family", ["gpt2", "bloom", "llama tied"])
def test_checkpoint_without_its_first_part(family, tmp_path):
    params = params_of(family, "checkpoint")
    bare = {name.partition(".")[2]: x for name, x in params.items()}
    config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules="all-linear")
    theirs = peft.get_peft_model(copy.deepcopy(build(family)), config)
    theirs.save_pretrained(tmp_path)
    model = strictly(quax_lora.load_adapter, bare, tmp_path)
    strictly(quax_lora.save_adapter, model, tmp_path / "again")
    wanted = logits_of(theirs, family)
    assert_same(pefts_logits(family, tmp_path / "again"), wanted, family)


@pytest.mark.parametrize("bias", ["none", "all"])
def test_classifier_that_is_not_trained(bias, tmp_path):
    params = params_of("bert", "checkpoint")
    params = params | {"classifier.weight": 2 * params["classifier.weight"]}
    model = quax_lora.loraify(
        params, rank=2, key=jax.random.key(0), targets=["query"], bias=bias
    )
    strictly(quax_lora.save_adapter, model, tmp_path, task_type="seq_cls")
    ours = our_logits(model, "bert", "checkpoint", tmp_path / "merged")
    assert_same(ours, pefts_logits("bert", tmp_path), "bert")


def test_classifier_with_lora(tmp_path):
    params = params_of("bert", "checkpoint")
    model = trained(quax_lora.loraify(params, rank=2, key=jax.random.key(0)))
    with pytest.raises(ValueError, match="Leave out `task_type`"):
        quax_lora.save_adapter(model, tmp_path, task_type="SEQ_CLS")
    quax_lora.save_adapter(model, tmp_path)
    ours = our_logits(model, "bert", "checkpoint", tmp_path / "merged")
    assert_same(ours, pefts_logits("bert", tmp_path), "bert")


@pytest.mark.parametrize(
    ("family", "task"),
    [("llama tied", "causal_lm"), ("gpt2", "CAUSAL_LM"), ("t5", "SEQ_2_SEQ_LM")],
)
def test_ranks_and_alphas_of_their_own(family, task, tmp_path):
    model = quax_lora.loraify(
        params_of(family, "checkpoint"),
        rank=2,
        key=jax.random.key(0),
        rslora=True,
        rank_pattern={"embed_tokens|wte|shared": 3},
        alpha_pattern={r"0\..*": 5},
    )
    model = trained(model)
    strictly(quax_lora.save_adapter, model, tmp_path, task_type=task)
    ours = our_logits(model, family, "checkpoint", tmp_path / "merged")
    assert_same(ours, pefts_logits(family, tmp_path), family)


@pytest.mark.parametrize("family", ["mixtral", "qwen moe"])
@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"targets": r".*layers\.1\..*"}, None),
        ({"targets": r".*(q_proj|experts\.\d\.(w2|down_proj))", "rslora": True}, None),
        ({"targets": r".*(q_proj|\.0\.\w+\.gate)"}, None),
        ({"targets": r".*experts\.0\..*"}, "some of the layers"),
        ({"targets": r".*\.(w1|gate_proj)"}, "some of the layers"),
        ({"rslora": True}, "rsLoRA"),
        ({"dropout": 0.1}, "dropout"),
    ],
)
def test_experts_as_layers(family, options, problem, tmp_path):
    params = params_of(family, "checkpoint")
    model = trained(quax_lora.loraify(params, rank=2, key=jax.random.key(0), **options))
    ours = our_logits(model, family, "checkpoint", tmp_path / "merged")
    if problem is None:
        strictly(quax_lora.save_adapter, model, tmp_path)
        assert_same(ours, pefts_logits(family, tmp_path), family)
        return
    with pytest.raises(ValueError, match=f"joins a layer's experts.*{problem}"):
        quax_lora.save_adapter(model, tmp_path, base_model="base")
    quax_lora.save_adapter(model, tmp_path)
    # The refusal is no false alarm.
    with pytest.raises(
        (AssertionError, KeyError, RuntimeError, UserWarning, ValueError)
    ):
        assert_same(ours, pefts_logits(family, tmp_path), family)


@pytest.mark.parametrize("family", ["gpt2", "llama tied"])
@pytest.mark.parametrize("how", ["pissa", "pissa with dora", "loftq", "sum"])
def test_peft_loads_our_starts_and_sums(family, how, tmp_path):
    params = params_of(family, "checkpoint")
    options = {"rank": 2, "alpha": 3, "key": jax.random.key(0)}
    options["layout"] = "in_out" if family == "gpt2" else None
    if how in ("pissa", "sum"):  # Every weight, and so the tied embedding.
        model = trained(quax_lora.loraify(params, init="pissa", **options))
    else:
        options |= {"init": how.split()[0], "dora": "dora" in how}
        model = trained(quax_lora.loraify(params, targets="all-linear", **options))
    if how == "sum":
        other = trained(quax_lora.loraify(params, targets="all-linear", **options))
        halves = [quax_lora.partition(m)[0] for m in (model, other)]
        total = quax_lora.add_adapters(halves, [0.5, -2], rank=5)
        model = quax_lora.combine(total, params)
    ours = our_logits(model, family, "checkpoint", tmp_path / "merged")
    strictly(quax_lora.save_adapter, model, tmp_path)

    # LoftQ's adapter is for the quantised base, so PEFT is given that, decoded.
    base, held = copy.deepcopy(build(family)), quax_lora.merge(quax_lora.unload(model))
    weights = {name: torch.tensor(np.asarray(x)) for name, x in held.items()}
    assert not base.load_state_dict(weights, strict=False).unexpected_keys
    theirs = logits_of(families["load_with_peft"](base, tmp_path), family)
    assert_same(ours, theirs, family)
