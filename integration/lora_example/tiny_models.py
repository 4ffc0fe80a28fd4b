"""Tiny model folders for the fine-tuning example, made with no network and no torch.

The example's own folder must be on `sys.path`.
"""

import json
import zlib

import model_folder
import numpy as np
import tokenizers
from safetensors.numpy import save_file

SPECIAL = ["<|bos|>", "<|start|>", "<|end|>"]
VOCABULARY = 256 + len(SPECIAL)
TOKENS = np.random.RandomState(0).randint(VOCABULARY, size=(1, 12))
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '<|start|>' + m.role + '\n' + m.content + '<|end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"
)

COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 256, "eos_token_id": 258}
GPT2 = COMMON | {"model_type": "gpt2", "n_embd": 16, "n_head": 2, "n_layer": 2}
LLAMA = COMMON | {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "torch_dtype": "bfloat16",
}
# With a `rope_theta` of 100, one frequency is kept, one blended and two slowed.
LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 48,
}
CONFIGS = {
    "gpt2": GPT2,
    "gpt2-relu": GPT2 | {"activation_function": "relu", "scale_attn_weights": False},
    "gpt2-untied": GPT2
    | {
        "activation_function": "gelu",
        "scale_attn_by_inverse_layer_idx": True,
        "reorder_and_upcast_attn": True,
        "n_inner": 24,
        "layer_norm_epsilon": 0.1,
        "tie_word_embeddings": False,
    },
    "llama": LLAMA | {"num_hidden_layers": 1, "tie_word_embeddings": True},
    "llama-3": LLAMA | {"rope_theta": 100.0, "rope_scaling": LLAMA_3},
    "llama-biased": LLAMA
    | {
        "hidden_act": "gelu",
        "attention_bias": True,
        "mlp_bias": True,
        "head_dim": 6,
        "rms_norm_eps": 0.1,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0},
    },
    # As in Qwen's own configs, the window is given and not used.
    "qwen2": LLAMA
    | {"model_type": "qwen2", "sliding_window": 4, "max_window_layers": 1},
    "qwen3": LLAMA
    | {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
}


def weights(shapes):
    def draw(name, shape):
        x = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        is_gain = len(shape) == 1 and name.endswith("weight")
        return (is_gain + 0.25 * x).astype(np.float32)

    return {name: draw(name, shape) for name, shape in shapes.items()}


def tokenizer():
    """A token for each byte. Like Llama's, it starts each text with a special token."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {letter: i for i, letter in enumerate(alphabet)}
    result = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    result.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    result.decoder = tokenizers.decoders.ByteLevel()
    result.add_special_tokens(SPECIAL)
    result.post_processor = tokenizers.processors.TemplateProcessing(
        "<|bos|> $A", special_tokens=[("<|bos|>", 256)]
    )
    return result


def write(folder, config, template=TEMPLATE):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    family, config = model_folder.read_config(folder)
    save_file(weights(family.shapes(config)), folder / "model.safetensors")
    tokenizer().save(str(folder / "tokenizer.json"))
    options = {
        "bos_token": "<|bos|>",
        "eos_token": "<|end|>",
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    return folder
