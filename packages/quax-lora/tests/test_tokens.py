"""New tokens. `integration/peft/check_tokens.py` trades them with PEFT itself."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import quax
import quax_lora
from quax_lora import combine, load_adapter, loraify, merge, partition, save_adapter

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
ROWS = "model.embed_tokens.token_adapter.trainable_tokens_delta"


@pytest.fixture
def base(normal):
    return {
        TABLE: normal(6, 4),
        "model.q.weight": normal(4, 4),
        HEAD: normal(6, 4, seed=1),
    }


def logits(p):
    return p[TABLE][np.array([0, 5, 4])] @ p["model.q.weight"].T @ p[HEAD].T


@pytest.mark.parametrize("tied", [False, True])
def test_only_the_chosen_rows_train(tied, base, key, trained, close, tmp_path):
    base[HEAD] = base[TABLE] if tied else base[HEAD]
    model = loraify(
        base, rank=1, key=key, targets=["q"], trainable_token_indices=[5, 2]
    )
    close(merge(model), base, 0)
    half, frozen = partition(model := trained(model))
    assert quax_lora.summary(model).trainable == 2 * 4 + 8

    def by_hand(rows):
        table = base[TABLE].at[np.array([5, 2])].set(rows)
        return logits(
            merge(model) | dict.fromkeys([TABLE, HEAD][: 1 + tied], table)
        ).sum()

    ours = lambda t: quax.quaxify(logits)(combine(t, frozen)).sum()
    value, grads = jax.value_and_grad(ours)(half)
    rows = next(x for x in (TABLE, HEAD) if hasattr(half[x], "value"))
    close((value, grads[rows].value), jax.value_and_grad(by_hand)(half[rows].value))
    save_adapter(model, tmp_path, task_type="CAUSAL_LM")
    close(load_adapter(base, tmp_path), model, 0)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [([6], "add their rows"), ([1, 1], "once"), ([], "once"), ({"x": [1]}, "nothing")],
)
def test_tokens_that_are_refused(tokens, message, base, key):
    with pytest.raises(ValueError, match=message):
        loraify(base, rank=1, key=key, trainable_token_indices=tokens)


@pytest.mark.parametrize("size", [5, 8])
@pytest.mark.parametrize("how", ["frozen", "in full", "tokens", "lora"])
def test_file_with_a_resized_embedding(how, size, base, normal, close, tmp_path):
    resize = lambda x: np.concatenate([x, normal(2, 4)])[:size]
    wanted = {name: resize(base[name]) for name in (TABLE, HEAD)}
    tensors = {k: x.copy() for k, x in wanted.items()}
    tensors |= {
        "model.q.lora_A.weight": normal(1, 4),
        "model.q.lora_B.weight": jnp.zeros((4, 1)),
    }
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["q"]}
    if how == "in full":
        config["modules_to_save"] = ["embed_tokens"]
        wanted[TABLE] = tensors[TABLE] = normal(size, 4, seed=3)
    elif how == "tokens":
        config["trainable_token_indices"] = [size - 1]
        tensors["model.embed_tokens.token_adapter.base_layer.weight"] = tensors.pop(
            TABLE
        )
        wanted[TABLE][-1:] = tensors[ROWS] = normal(1, 4, seed=3)
    elif how == "lora":
        config["target_modules"] += ["embed_tokens"]
        tensors["model.embed_tokens.base_layer.weight"] = tensors.pop(TABLE)
        a = tensors["model.embed_tokens.lora_embedding_A"] = normal(1, size)
        b = tensors["model.embed_tokens.lora_embedding_B"] = normal(4, 1)
        wanted[TABLE] += np.asarray(b @ a).T
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    file = tmp_path / "adapter_model.safetensors"
    save_file(
        {f"base_model.model.{k}": np.asarray(x) for k, x in tensors.items()}, file
    )
    keys = set(load_file(file))

    for _ in range(2):
        half, frozen = partition(load_adapter(base, tmp_path))
        close(frozen, base, 0)
        model = combine(half, base)
        close(merge(model), base | wanted, 1e-6)
        close(quax.quaxify(logits)(model)[0], logits(base | jax.device_put(wanted))[0])
        save_adapter(model, tmp_path, task_type="CAUSAL_LM")
        assert set(load_file(file)) == keys
