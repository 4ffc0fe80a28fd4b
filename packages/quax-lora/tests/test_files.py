"""Damaged, unsupported and unusual adapter files, and saves that go wrong."""

import itertools
import json
import os
import shutil
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file
from tolerance import assert_near

import quax_lora
from quax_lora import AdapterError, load_adapter, save_adapter

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
BLOCK = "base_model.model.transformer.h.0"
A, B = (f"{BLOCK}.attn.c_attn.lora_{x}.weight" for x in "AB")


@pytest.fixture
def base(fixtures):
    return load_file(fixtures / "base/model.safetensors")


@pytest.fixture
def edited(fixtures, tmp_path):
    """A copy of a PEFT adapter with other options and tensors. None removes one."""

    def edited(name="plain", tensors=(), **options):
        folder = shutil.copytree(
            fixtures / name / "adapter", tmp_path / "copy", dirs_exist_ok=True
        )
        config = json.loads((folder / CONFIG).read_text()) | options
        (folder / CONFIG).write_text(json.dumps(config, indent=2))
        arrays = load_file(folder / TENSORS) | dict(tensors)
        save_file({k: x for k, x in arrays.items() if x is not None}, folder / TENSORS)
        return folder

    return edited


@pytest.mark.parametrize(
    "option",
    [
        {"peft_type": "IA3"},
        {"lora_bias": True},
        {"layer_replication": [[0, 1]]},
        {"trainable_token_indices": [0]},
        {"target_parameters": "mlp.experts"},
        {"layers_pattern": "("},
        {"alora_invocation_tokens": [1]},
        {"use_qalora": True},
        {"use_bdlora": {"nblocks": 2}},
        {"arrow_config": {"top_k": 3}},
        {"kasa_config": {}},
        {"monteclora_config": {"num_samples": 8}},
        {"megatron_config": {"tensor_model_parallel_size": 2}},
        *(
            {"init_lora_weights": x}
            for x in ["pissa_niter_4", "olora", "corda", "loftq"]
        ),
        {"an_option_from_the_future": 1},
        {"r": "4"},
        {"r": 0},
        {"lora_alpha": None},
        {"use_dora": "false"},
        {"rank_pattern": {"(": 2}},
        {"target_modules": 3},
    ],
    ids=str,
)
def test_unsupported_option(option, base, edited):
    with pytest.raises(AdapterError, match=f'{CONFIG}.*"{next(iter(option))}"'):
        load_adapter(base, edited(**option))


ONES = np.ones(32, np.float32)


@pytest.mark.parametrize(
    ("name", "tensors", "options", "message"),
    [
        ("plain", {B: None}, {}, f"{B} is missing"),
        ("plain", {A: None, B: None}, {}, f"{A} is missing"),
        ("plain", {}, {"use_dora": True}, "lora_magnitude_vector is missing"),
        ("plain", {}, {"bias": "lora_only"}, r"base_layer\.bias is missing"),
        ("plain", {}, {"modules_to_save": ["ln_f"]}, r"ln_f\.bias is missing"),
        ("plain", {}, {"r": 8}, f"{A}.*do not fit.*rank of 8"),
        ("plain", {}, {"target_modules": ["c_attn"]}, "c_proj.lora_A.weight is unused"),
        ("plain", {}, {"exclude_modules": ["c_fc"]}, "c_fc.lora_A.weight is unused"),
        ("plain", {}, {"layers_to_transform": 0}, r"h\.1.*is unused"),
        ("plain", {f"{BLOCK}.ln_1.bias": ONES}, {}, "ln_1.bias is unused"),
        ("plain", {f"{BLOCK}.extra": ONES}, {}, "extra is unused"),
        ("plain", {"extra": ONES}, {}, "extra is unused"),
        ("plain", {A: np.ones((4, 32), int)}, {}, f"{A} must be floating-point"),
        ("plain", {A: np.ones((4, 31), np.float32)}, {}, f"{A}.*do not fit"),
        ("dora", {}, {"use_dora": False}, "lora_magnitude_vector is unused"),
        (
            "dora",
            {f"{BLOCK}.attn.c_attn.lora_magnitude_vector": ONES},
            {},
            r"shape \(96,\)",
        ),
        ("modules_to_save", {}, {}, "lm_head.weight is unused.*tied"),
    ],
)
def test_tensors_that_do_not_fit(name, tensors, options, message, base, edited):
    with pytest.raises(AdapterError, match=f"{TENSORS}.*{message}"):
        load_adapter(base, edited(name, tensors, **options))


def test_spare_copies_of_a_bias_are_passed_over(base, edited):
    prefix = "base_model.model.transformer"
    tensors = {
        f"base_model.model.{key}": x for key, x in base.items() if "bias" in key
    } | {
        f"{prefix}.ln_f.{name}": i * ONES
        for i, name in enumerate(["weight", "original_module.bias", "bias"])
    }
    folder = edited(tensors=tensors, bias="all", modules_to_save=["ln_f"])
    merged = quax_lora.merge(load_adapter(base, folder))
    np.testing.assert_array_equal(merged["transformer.ln_f.bias"], 2 * ONES)


def test_wrong_base(base, edited, fixtures):
    others = {
        "is unused": {k: x for k, x in base.items() if ".h.1." not in k},
        r"h\.2.*is missing": base
        | {k.replace("h.1", "h.2"): x for k, x in base.items()},
        "do not fit": {k: x[..., 1:] for k, x in base.items()},
        "the model has no tensor": load_file(fixtures / "conv_base/model.safetensors"),
    }
    for message, other in others.items():
        with pytest.raises(AdapterError, match=f"{TENSORS}.*{message}"):
            load_adapter(other, edited())
    with pytest.raises(ValueError, match="already adapted"):
        load_adapter(load_adapter(base, edited()), edited())


def test_stored_embedding_must_be_the_bases(base, edited):
    key, table = (
        "base_model.model.transformer.wte.base_layer.weight",
        base["transformer.wte.weight"],
    )
    base["lm_head.weight"] = table
    plain = load_adapter(base, edited("embedding_tied"))
    assert eqx.tree_equal(
        load_adapter(base, edited("embedding_tied", {key: table})), plain
    )
    with pytest.raises(AdapterError, match=f"{key} differs"):
        load_adapter(base, edited("embedding_tied", {key: table * 1.1}))


@pytest.mark.parametrize("file", [CONFIG, TENSORS])
@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_truncated_file(file, length, base, edited):
    path = edited() / file
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(AdapterError, match=file):
        load_adapter(base, path.parent)


def test_missing_files(base, edited, tmp_path):
    with pytest.raises(FileNotFoundError, match="not a folder"):
        load_adapter(base, tmp_path / "nowhere")
    folder = edited()
    (folder / TENSORS).rename(folder / "adapter_model.bin")
    with pytest.raises(AdapterError, match="is a pickle.*safe_serialization"):
        load_adapter(base, folder)
    (folder / "adapter_model.bin").unlink()
    with pytest.raises(FileNotFoundError, match=TENSORS):
        load_adapter(base, folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_as_windows_saves_it(encoding, base, edited):
    folder = edited("rank_alpha_pattern")
    before = load_adapter(base, folder)
    text = (folder / CONFIG).read_text()
    (folder / CONFIG).write_text(text, encoding, newline="\r\n")
    assert eqx.tree_equal(load_adapter(base, str(folder)), before)


@pytest.mark.parametrize(
    "targets", [["c_attn", "c_proj", "c_fc"], r".*\.c_.*", "all-linear"]
)
def test_smallest_config(targets, base, edited):
    folder = edited()
    before = load_adapter(base, folder)
    config = {
        "peft_type": "LORA",
        "r": 4.0,
        "lora_alpha": 12,
        "target_modules": targets,
    }
    (folder / CONFIG).write_text(json.dumps(config))
    assert eqx.tree_equal(load_adapter(base, folder), before)
    assert eqx.tree_equal(load_adapter(base, folder, layout="in_out"), before)


@pytest.mark.parametrize(
    ("leaf", "flag", "layout", "in_axes"),
    [
        ("weight", False, None, (1,)),
        ("weight", True, None, (0,)),
        ("kernel", False, None, (0,)),
        ("kernel", True, "out_in", (1,)),
        ("w", False, {"fc": "in_out"}, (0,)),
    ],
)
def test_square_weight(leaf, flag, layout, in_axes, normal, close, tmp_path):
    a, b = np.array(normal(2, 4)), np.array(normal(4, 2))
    save_file(
        {
            "base_model.model.fc.lora_A.weight": a,
            "base_model.model.fc.lora_B.weight": b,
        },
        tmp_path / TENSORS,
    )
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["fc"]}
    (tmp_path / CONFIG).write_text(json.dumps(config | {"fan_in_fan_out": flag}))
    model = load_adapter({"fc": {leaf: jnp.zeros((4, 4))}}, tmp_path, layout=layout)
    close(quax_lora.merge(model)["fc"][leaf], b @ a if in_axes == (1,) else (b @ a).T)


@pytest.mark.parametrize(
    "options",
    [
        {"layout": {"h.0.*": "in_out"}, "rank_pattern": {"c_fc": 1}, "alpha": 0.1},
        {
            "targets": ["0.attn.c_proj"],
            "layout": "in_out",
            "rslora": True,
            "dropout": 0.1,
        },
        {"targets": ["c_attn"], "trainable": ["ln_f.weight", "c_proj"], "bias": "all"},
        {"targets": ["c_attn"], "trainable": ["0.attn.c_attn.bias", "wte"]},
    ],
)
def test_round_trip(options, base, key, trained, tmp_path):
    model = trained(quax_lora.loraify(base, rank=3, key=key, **options))
    save_adapter(model, tmp_path / "new/folder")
    assert eqx.tree_equal(load_adapter(base, tmp_path / "new/folder"), model)


def test_layer_type_outranks_an_embeddings_name(key, tmp_path):
    base = {"wte": eqx.nn.Linear(3, 4, key=key), "wpe": {"weight": jnp.ones((4, 3))}}
    save_adapter(quax_lora.loraify(base, rank=1, key=key), tmp_path)
    keys = set(load_file(tmp_path / TENSORS))
    assert {
        "base_model.model.wte.lora_A.weight",
        "base_model.model.wpe.lora_embedding_A",
    } < keys


def test_rename(key, normal, trained, tmp_path):
    base = {"query": {"kernel": normal(4, 4)}}
    model = trained(quax_lora.loraify(base, rank=2, key=key))
    rename = lambda path: path.replace("query", "model.attn.q_proj")
    save_adapter(model, tmp_path, rename=rename)
    assert eqx.tree_equal(load_adapter(base, tmp_path, rename=rename), model)
    in_torch = load_adapter({"model.attn.q_proj.weight": normal(4, 4).T}, tmp_path)
    [ours], [theirs] = (jax.tree.leaves(quax_lora.merge(m)) for m in (model, in_torch))
    assert_near(ours, theirs.T, of_largest=1e-6)


def test_later_format_is_refused(base, edited):
    folder = edited()
    save_file(
        load_file(folder / TENSORS), folder / TENSORS, {"quax_lora": '{"format": 2}'}
    )
    with pytest.raises(AdapterError, match="format 2.*Upgrade"):
        load_adapter(base, folder)


@pytest.mark.parametrize("alpha", [1, 5], ids=["same config", "new config"])
@pytest.mark.parametrize("killed", [False, True], ids=["fails", "is killed"])
def test_save_that_stops_at_any_step(
    killed, alpha, key, normal, trained, tmp_path, monkeypatch
):
    base = {"fc.weight": normal(4, 4)}
    old = trained(quax_lora.loraify(base, rank=2, alpha=1, key=key), 1)
    new = trained(quax_lora.loraify(base, rank=2, alpha=alpha, key=key), 2)
    (tmp_path / "README.md").write_text("mine")

    def failing(real):
        def call(*args):
            # A killed process gets no chance to put things back.
            if (count := next(calls)) == stop or (killed and count > stop):
                raise KeyboardInterrupt
            return real(*args)

        return call

    for stop in itertools.count():  # noqa: B007
        save_adapter(old, tmp_path)
        calls = itertools.count()
        with monkeypatch.context() as patch:
            for name in "replace", "fsync":
                patch.setattr(os, name, failing(getattr(os, name)))
            try:
                save_adapter(new, tmp_path)
                break
            except KeyboardInterrupt:
                pass
        assert eqx.tree_equal(load_adapter(base, tmp_path), old)
        assert killed or set(os.listdir(tmp_path)) == {"README.md", CONFIG, TENSORS}
    assert stop >= 3 and eqx.tree_equal(load_adapter(base, tmp_path), new)
    assert set(os.listdir(tmp_path)) == {"README.md", CONFIG, TENSORS}
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_what_cannot_be_saved(base, key, tmp_path):
    dora = quax_lora.loraify(base, rank=1, key=key, targets=["wte"], dora=True)
    mistakes = {
        "no LoraArray": base,
        "half of a partitioned": quax_lora.partition(dora)[0],
        "named as an embedding": dora,
        "cannot mix DoRA": [dora, quax_lora.loraify(base, rank=1, key=key)],
        "no name": dora["transformer.wte.weight"],
    }
    for message, model in mistakes.items():
        with pytest.raises(ValueError, match=message):
            save_adapter(model, tmp_path)
    assert not os.listdir(tmp_path)


def test_merged_file(base, edited, fixtures, close, tmp_path):
    half = {k: x.astype(jnp.bfloat16) for k, x in base.items()} | {"t": np.eye(3, 2).T}
    quax_lora.save_merged(load_adapter(half, edited()), tmp_path / "model.safetensors")
    merged = load_file(tmp_path / "model.safetensors")
    expected = {
        key: x.astype(jnp.bfloat16)
        for key, x in load_file(fixtures / "plain/expected.safetensors").items()
    }
    close(merged, {k: expected.get(f"merged.{k}", x) for k, x in half.items()}, 1e-2)


@pytest.mark.parametrize("dtype", [jnp.float32, "float16"])
def test_merged_file_in_another_type(dtype, tmp_path):
    ones = jnp.ones((2, 2), jnp.bfloat16)
    # An update of 2⁻¹⁰, which is an eighth of bfloat16's step at 1.
    w = quax_lora.LoraArray(ones, jnp.ones((2, 1)), jnp.ones((1, 2)), scale=2**-10)
    model, path = {"w": w, "x": ones, "step": np.array(3)}, tmp_path / "merged"
    with pytest.raises(ValueError, match="loses 100% of the update.*dtype="):
        quax_lora.save_merged(model, path)
    with warnings.catch_warnings(action="error"):
        quax_lora.save_merged(model, path, dtype=dtype)
    merged = load_file(path)
    for name, value in ("w", 1 + 2**-10), ("x", 1):
        expected = np.full((2, 2), value, dtype)
        np.testing.assert_array_equal(merged[name], expected, strict=True)
    np.testing.assert_array_equal(merged["step"], model["step"], strict=True)


@pytest.mark.parametrize(
    ("dtype", "message"), [("int8", "floating-point"), ("float16", "'x'.*range")]
)
def test_type_that_cannot_hold_the_merged_model(dtype, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        quax_lora.save_merged({"x": jnp.array(1e6)}, tmp_path / "merged", dtype=dtype)
    assert not os.listdir(tmp_path)


def test_merged_file_whose_head_is_no_longer_tied(base, fixtures, tmp_path):
    base["lm_head.weight"] = base["transformer.wte.weight"]
    model = load_adapter(base, fixtures / "embedding_tied/adapter")
    with pytest.warns(UserWarning, match="tie_word_embeddings"):
        quax_lora.save_merged(model, tmp_path / "merged")


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444], ids=oct)
def test_saving_again_keeps_a_files_mode(mode, key, normal, tmp_path):
    for alpha in 1, 2, 2:
        model = quax_lora.loraify({"w": normal(4, 4)}, rank=2, alpha=alpha, key=key)
        save_adapter(model, tmp_path)
        quax_lora.save_merged(model, tmp_path / "merged")
        for path in tmp_path.iterdir():
            assert alpha == 1 or path.stat().st_mode & 0o777 == mode
            path.chmod(mode)


@pytest.mark.parametrize(("first", "last"), [*itertools.combinations(range(6), 2)])
def test_load_during_a_save(first, last, key, normal, trained, tmp_path, monkeypatch):
    """The config is read after `first` renames of a save, the tensors after `last`."""
    base = {"fc.weight": normal(4, 4)}
    old, new = (
        trained(quax_lora.loraify(base, rank=2, alpha=i, key=key), i) for i in (1, 5)
    )
    folder = tmp_path / "adapter"
    save_adapter(old, folder)
    states, replace, safe_open = [], os.replace, safetensors.safe_open

    def remember():
        states.append({path.name: path.read_bytes() for path in folder.iterdir()})

    def restore(state):
        for path in folder.iterdir():
            path.unlink()
        for name, content in state.items():
            (folder / name).write_bytes(content)

    def open_later(*args, **options):
        monkeypatch.undo()
        restore(states[last])
        return safe_open(*args, **options)

    remember()
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", lambda *args: (replace(*args), remember()))
        save_adapter(new, folder)
    remember()
    restore(states[first])
    monkeypatch.setattr(safetensors, "safe_open", open_later)
    assert eqx.tree_equal(load_adapter(base, folder), old if last < 4 else new)


def test_full_disk_is_an_os_error(key, normal, tmp_path):
    resource = pytest.importorskip("resource")
    model = quax_lora.loraify({"weight": normal(600, 600)}, rank=4, key=key)
    save_adapter(model, tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    # Python ignores the signal, so a write past this size fails as on a full disk.
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            save_adapter(model, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(os.listdir(tmp_path)) == [CONFIG, TENSORS]
