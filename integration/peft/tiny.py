"""Tiny random models of many families of transformers, and inputs for them."""

import jax
import numpy as np
import torch
import transformers as tf

import quax_lora

# A config gets whichever of these it has.
_SMALL = {
    32: "hidden_size d_model n_embd dim embed_dim hidden_dim word_embed_proj_dim "
    "embedding_size emb_dim pooler_hidden_size mamba_d_ssm image_size",
    24: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner dff "
    "shared_expert_intermediate_size ffn_hidden_size intermediate_size_mlp",
    12: "moe_intermediate_size kv_lora_rank q_lora_rank",
    8: "head_dim d_kv v_head_dim patch_size num_mel_bins state_size "
    "num_conv_pos_embeddings max_source_positions",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_local_experts num_experts n_routed_experts "
    "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers "
    "num_decoder_layers depth num_key_value_heads num_experts_per_tok "
    "num_conv_pos_embedding_groups eos_token_id",
    1: "n_group topk_group first_k_dense_replace bos_token_id decoder_start_token_id",
    0: "pad_token_id",
    64: "vocab_size max_position_embeddings n_positions",
}
_SIZES = {name: size for size, names in _SMALL.items() for name in names.split()}


def _small(cls, options):
    default = cls()
    own = {k: _SIZES[k] for k in default.to_dict() if k in _SIZES}
    own = {k: x for k, x in own.items() if k in cls.__dataclass_fields__}
    for name in cls.sub_configs:
        if (part := getattr(default, name)) is not None:
            own[name] = _small(type(part), options.get(name, {}))
    return cls(
        **options | own | {k: options[k] for k in options.keys() - cls.sub_configs}
    )


_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
_AUDIO = {"conv_dim": [8, 8], "conv_stride": [5, 4], "conv_kernel": [10, 4]}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}


def _usual(names):
    return {name: {} for name in names.split()}


# Each class, and what its config needs beside the sizes above.
FAMILIES = {
    # Decoders.
    **_usual(
        "BioGptForCausalLM BloomForCausalLM CohereForCausalLM FalconForCausalLM "
        "Gemma2ForCausalLM Gemma3ForCausalLM GPT2LMHeadModel GPTBigCodeForCausalLM "
        "GPTJForCausalLM GPTNeoXForCausalLM GraniteForCausalLM LlamaForCausalLM "
        "MambaForCausalLM MistralForCausalLM MptForCausalLM Olmo2ForCausalLM "
        "OPTForCausalLM PhiForCausalLM Phi3ForCausalLM Qwen2ForCausalLM "
        "Qwen3ForCausalLM SmolLM3ForCausalLM StableLmForCausalLM "
        "Starcoder2ForCausalLM "
    ),
    # Mixtures of experts.
    **_usual(
        "GptOssForCausalLM GraniteMoeForCausalLM MixtralForCausalLM OlmoeForCausalLM "
        "Qwen2MoeForCausalLM Qwen3MoeForCausalLM "
    ),
    "DeepseekV3ForCausalLM": {"num_key_value_heads": 4, "head_dim": 4},
    # Encoders, and encoders with decoders.
    **_usual(
        "AlbertForMaskedLM BartForConditionalGeneration BertForMaskedLM "
        "DistilBertForSequenceClassification ElectraForTokenClassification "
        "ModernBertForMaskedLM MPNetForMaskedLM RobertaForSequenceClassification "
        "T5ForConditionalGeneration "
    ),
    "MarianMTModel": {"decoder_vocab_size": 64},
    "DebertaV2ForSequenceClassification": {
        "relative_attention": True,
        "position_buckets": 8,
        "pos_att_type": ["p2c", "c2p"],
    },
    # Images.
    "BeitForImageClassification": {"use_relative_position_bias": True},
    "ConvNextForImageClassification": _STAGES | {"num_stages": 2},
    "Dinov2ForImageClassification": {},
    "MobileNetV2ForImageClassification": {"depth_multiplier": 0.1},
    "ResNetForImageClassification": _STAGES,
    "SegformerForSemanticSegmentation": _STAGES
    | {"num_encoder_blocks": 2, "num_attention_heads": [1, 2], "sr_ratios": [2, 1]}
    | {"decoder_hidden_size": 8},
    "SiglipForImageClassification": {},
    "SwinForImageClassification": {
        "depths": [2, 1],
        "num_heads": [2, 2],
        "window_size": 2,
    },
    "ViTForImageClassification": {},
    "Qwen2VLForConditionalGeneration": {
        "text_config": {"rope_parameters": _MROPE},
        "image_token_id": 63,
    },
    "LlavaForConditionalGeneration": {"image_token_index": 63},
    # Sound.
    "ASTForAudioClassification": {"max_length": 16},
    "HubertForCTC": _AUDIO,
    "Wav2Vec2ForCTC": _AUDIO,
    "WavLMForCTC": _AUDIO,
    "WhisperForConditionalGeneration": {},
}


def build(name, **options):
    """A model in evaluation mode, with no parameter at zero or one, and its inputs."""
    cls = getattr(tf, name)
    torch.manual_seed(0)
    model = cls(_small(cls.config_class, FAMILIES.get(name, {}) | options))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval(), _inputs_for(model)


def _inputs_for(model):
    random, name = np.random.default_rng(0), model.main_input_name
    normal = lambda *shape: random.standard_normal(shape, np.float32)
    if name == "input_ids":
        mask = np.arange(8) < np.array([[8], [6]])
        inputs = {name: random.integers(3, 60, (2, 8)), "attention_mask": mask * 1}
    elif name == "pixel_values":
        inputs = {name: normal(2, 3, 32, 32)}
    elif name == "input_features":
        inputs = {name: normal(2, 8, 16)}
    else:
        is_spectrum = hasattr(model.config, "num_mel_bins")
        inputs = {name: normal(2, 16, 8) if is_spectrum else normal(2, 400)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = random.integers(3, 60, (2, 5))
    if model.config.model_type == "llava":  # Each of 16 patches becomes a token.
        image = np.full((2, 16), model.config.image_token_id)
        inputs = {name: np.hstack([inputs[name], image, inputs[name]])}
        inputs["pixel_values"] = normal(2, 3, 32, 32)
    if model.config.model_type == "qwen2_vl":  # Four patches become one token.
        inputs["input_ids"][:, 1] = model.config.image_token_id
        inputs["mm_token_type_ids"] = np.tile(np.arange(8) == 1, (2, 1)) * 1
        inputs["image_grid_thw"] = np.array([[1, 2, 2]] * 2)
        inputs["pixel_values"] = normal(8, 3 * 2 * 8 * 8)
    return inputs


def as_tensors(inputs):
    return {name: torch.tensor(x) for name, x in inputs.items()}


def logits_of(model, inputs):
    with torch.no_grad():
        return model.eval()(**as_tensors(inputs)).logits.float().numpy()


def trained(model):
    trainable, frozen = quax_lora.partition(model)
    random = np.random.default_rng(0)

    def move(path, x):
        if "start_" in jax.tree_util.keystr(path[-1:]):  # PiSSA's start does not train.
            return x
        return np.asarray(x) + random.normal(0, 0.1, x.shape).astype(x.dtype)

    return quax_lora.combine(jax.tree.map_with_path(move, trainable), frozen)
