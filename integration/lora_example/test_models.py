"""How the fine-tuning example reads, runs and samples a model's folder."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

LOGITS = load_file(Path(__file__).parent / "logits.safetensors")


@pytest.mark.parametrize("name", LOGITS)
def test_logits_are_those_of_transformers(example, write_model, name):
    lm = example.language_model.pretrained(write_model(name))
    logits = jax.jit(lm.forward)(lm.params, example.tiny_models.TOKENS)
    wanted = LOGITS[name]
    np.testing.assert_allclose(logits[0, -1], wanted, atol=1e-4)


@pytest.mark.parametrize("name", ["gpt2-untied", "qwen3"])
def test_cache_gives_the_tokens_of_a_whole_pass(example, write_model, name):
    lm = example.language_model.pretrained(write_model(name))._replace(context=20)
    prompt = example.tiny_models.TOKENS[0].tolist()
    new = example.sampling.generate(lm, lm.params, prompt, 50)
    logits = jax.jit(lm.forward)(lm.params, np.array([prompt + new]))
    assert new == logits[0, 11:19].argmax(-1).tolist()
    stopped = example.sampling.generate(lm, lm.params, prompt, 50, stop={new[3]})
    assert stopped == new[: new.index(new[3])]


def change_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("gpt2", {"activation_function": "mish"}, "activation_function is 'mish'"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention is True"),
        ("gpt2", {"n_layer": 3}, r"h\.2\..* is absent"),
        ("llama", {"model_type": "gemma"}, "is a gemma"),
        ("llama", {"hidden_act": "relu2"}, "hidden_act is 'relu2'"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        ("llama", {"rope_scaling": {"rope_type": "llama3"}}, "transformers refuses"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config is"),
        ("llama", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map is"),
        ("llama", {"is_causal": False}, "is_causal is False"),
        ("llama", {"hidden_size": "wide"}, "transformers refuses"),
        ("llama", {"tie_word_embeddings": False}, "lm_head.weight is absent"),
        ("llama", {"num_key_value_heads": 4}, r"k_proj.weight is \(16, 32\)"),
        ("llama-biased", {"mlp_bias": False}, "down_proj.bias .* should be absent"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
    ],
)
def test_config_that_is_not_honoured(example, write_model, name, fields, message):
    change_config(folder := write_model(name), **fields)
    with pytest.raises(SystemExit, match=message):
        example.language_model.pretrained(folder)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", "[]", 'has no "model_type"'),
        ("config.json", "{", "Cannot read .*config.json"),
        ("tokenizer.json", "{}", "Cannot read the tokenizer"),
        ("model.safetensors.index.json", "{}", 'has no "weight_map"'),
        ("model.safetensors", "A pointer of Git LFS", "Cannot read .*safetensors"),
    ],
)
def test_damaged_file_is_named(example, write_model, file, content, message):
    folder = write_model()
    (folder / file).write_text(content)
    with pytest.raises(SystemExit, match=message):
        example.language_model.pretrained(folder)


def test_field_that_transformers_ignores_is_named(example, write_model, capsys):
    folder = write_model("qwen2")
    assert not capsys.readouterr().out
    change_config(folder, made_with="a script", use_mrope=False)
    example.language_model.pretrained(folder)
    assert "Ignoring {'made_with': 'a script'}" in capsys.readouterr().out


def test_tokenizer_saved_with_truncation_and_padding(example, write_model):
    folder, tokenizer = write_model(), example.tiny_models.tokenizer()
    texts = "Hi .", "word " * 200
    wanted = [tokenizer.encode(text).ids for text in texts]
    tokenizer.enable_truncation(512)
    tokenizer.enable_padding(length=64, pad_id=258, pad_token="<|end|>")
    tokenizer.save(str(folder / "tokenizer.json"))
    lm = example.language_model.pretrained(folder)
    assert [*map(lm.encode, texts)] == wanted and lm.decode(wanted[0]) == "Hi ."


def test_token_that_has_no_embedding(example, write_model):
    folder, tokenizer = write_model(), example.tiny_models.tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    with pytest.raises(SystemExit, match="no embedding for '<new>'"):
        example.language_model.pretrained(folder).encode("a <new> word")


def test_other_weights_beside_the_model(example, write_model):
    folder = write_model()
    single, index = (
        folder / "model.safetensors",
        folder / "model.safetensors.index.json",
    )
    wanted = load_file(single)
    other = {name: x + 1 for name, x in wanted.items()}
    read = lambda: jax.device_get(example.language_model.pretrained(folder).params)
    save_file(other, folder / "model-merged.safetensors")
    np.testing.assert_equal(read(), wanted)

    shards = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(wanted)}
    for shard in set(shards.values()):
        save_file(
            {k: x for k, x in wanted.items() if shards[k] == shard}, folder / shard
        )
    single.unlink()
    with pytest.raises(SystemExit, match="Keep one version"):
        read()
    index.write_text(json.dumps({"weight_map": shards}))
    save_file(other, single)
    np.testing.assert_equal(read(), wanted)
    (folder / "model-1.safetensors").unlink()
    with pytest.raises(SystemExit, match="Cannot read .*model-1"):
        read()
