"""Parts of tiny models for the fine-tuner, made with no network and no torch."""

import zlib

import numpy as np
import tokenizers
import transformers

SPECIAL = ["<|bos|>", "<|start|>", "<|end|>"]
VOCABULARY = 256 + len(SPECIAL)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '<|start|>' + m.role + '\n' + m.content + '<|end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"
)

COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 256, "eos_token_id": 258}
GPT2 = COMMON | {"model_type": "gpt2", "n_embd": 16, "n_head": 2, "n_layer": 1}
LLAMA = COMMON | {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
}


def weights(shapes):
    """The stored checkpoints were trained on these, so they must not change."""

    def draw(name, shape):
        x = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        is_gain = len(shape) == 1 and name.endswith("weight")
        return (is_gain + 0.25 * x).astype(np.float32)

    return {name: draw(name, shape) for name, shape in shapes.items()}


def tokenizer(template=TEMPLATE):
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
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=result,
        bos_token="<|bos|>",
        eos_token="<|end|>",
        chat_template=template,
    )
