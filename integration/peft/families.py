"""Tiny, randomly initialised models of transformers' families, and running them."""

import warnings

import numpy as np
import peft
import torch
import transformers as tf

_random = np.random.default_rng(0)
TOKENS = {"input_ids": _random.integers(3, 64, size=(2, 8))}
PAIRS = TOKENS | {"decoder_input_ids": _random.integers(3, 64, size=(2, 5))}
PIXELS = {"pixel_values": _random.standard_normal((2, 3, 8, 8), np.float32)}
# A square patch of Gemma 3's image becomes one token, whose number is 2.
CAPTIONS = PIXELS | {"input_ids": np.insert(TOKENS["input_ids"], 1, 2, axis=1)}

_SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_TEXT = _SIZES | {"vocab_size": 64, "pad_token_id": 0, "max_position_embeddings": 32}
_DECODER = _TEXT | {"num_key_value_heads": 2, "head_dim": 4}
_VISION = _SIZES | {"image_size": 8, "patch_size": 4}
_GPT2 = {"vocab_size": 64, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32}
_TIED = {"tie_word_embeddings": True}
_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}

# The class, its config's options, and its inputs.
FAMILIES = {
    "gpt2": ("GPT2LMHeadModel", _GPT2, TOKENS),
    "gpt2 untied": ("GPT2LMHeadModel", _GPT2 | {"tie_word_embeddings": False}, TOKENS),
    "llama": ("LlamaForCausalLM", _DECODER, TOKENS),
    "llama tied": ("LlamaForCausalLM", _DECODER | _TIED, TOKENS),
    "qwen": ("Qwen2ForCausalLM", _DECODER | _TIED, TOKENS),
    "mixtral": ("MixtralForCausalLM", _DECODER | _EXPERTS, TOKENS),
    "qwen moe": (
        "Qwen2MoeForCausalLM",
        _DECODER
        | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
        | {"shared_expert_intermediate_size": 12},
        TOKENS,
    ),
    "gpt-oss": ("GptOssForCausalLM", _DECODER | _EXPERTS, TOKENS),
    "gemma": ("Gemma3ForCausalLM", _DECODER, TOKENS),
    "gemma with vision": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": _DECODER,
            "vision_config": _VISION,
            "mm_tokens_per_image": 1,
            "image_token_index": 2,
        },
        CAPTIONS,
    ),
    "bert": ("BertForSequenceClassification", _TEXT, TOKENS),
    "modernbert": ("ModernBertForMaskedLM", _TEXT, TOKENS),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 64, "d_model": 16, "d_kv": 4, "d_ff": 24}
        | {"num_layers": 2, "num_heads": 4},
        PAIRS,
    ),
    "vit": ("ViTForImageClassification", _VISION, PIXELS),
    "bloom": ("BloomForCausalLM", {"vocab_size": 64, "hidden_size": 16}, TOKENS),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 4, "hidden_sizes": [4], "depths": [1]},
        PIXELS,
    ),
}


def build(family):
    """A model in evaluation mode, with no parameter left at zero or one."""
    name, options, _ = FAMILIES[family]
    cls = getattr(tf, name)
    torch.manual_seed(0)
    model = cls(cls.config_class(**options))
    for parameter in model.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    return model.eval()


def load_with_peft(base, folder, **options):
    """PEFT only warns of a tensor that it cannot find, so that is an error here."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(?si).*(missing|unexpected)")
        return peft.PeftModel.from_pretrained(base, folder, **options)


def logits_of(model, family):
    inputs = {name: torch.tensor(x) for name, x in FAMILIES[family][2].items()}
    with torch.no_grad():
        return model.eval()(**inputs).logits.numpy()
