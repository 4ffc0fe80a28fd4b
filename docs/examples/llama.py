"""Llama and Qwen in plain JAX, on the flat dict of a Hugging Face checkpoint.

Qwen 2 is a Llama with biases on its queries, keys and values. Qwen 3 is one that
normalises each head's queries and keys.
"""

import functools

import jax
import jax.numpy as jnp

LAYOUT = "out_in"  # Which way round the matrices are.

# The fields of the config that this file reads.
FIELDS = {
    "attention_bias",
    "head_dim",
    "hidden_act",
    "hidden_size",
    "intermediate_size",
    "layer_types",
    "max_position_embeddings",
    "mlp_bias",
    "num_attention_heads",
    "num_hidden_layers",
    "num_key_value_heads",
    "partial_rotary_factor",
    "rms_norm_eps",
    "rope_parameters",
    "tie_word_embeddings",
    "vocab_size",
}

ACTIVATIONS = {
    **dict.fromkeys(["silu", "swish"], jax.nn.silu),
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], jax.nn.gelu),
    "relu": jax.nn.relu,
}
ROPE_TYPES = ["default", "linear", "llama3"]


def check(config):
    """Raise ValueError if one of `FIELDS` has a value that `forward` cannot honour."""
    if (name := config.get("hidden_act", "silu")) not in ACTIVATIONS:
        raise ValueError(f"hidden_act is {name!r}, not in {[*ACTIVATIONS]}")
    rope = rope_parameters(config)
    if rope["rope_type"] not in ROPE_TYPES:
        raise ValueError(f"rope_type is {rope['rope_type']!r}, not in {ROPE_TYPES}")
    if any(isinstance(value, dict) for value in rope.values()):
        raise ValueError("rope_parameters depends on the type of layer")
    if rope["partial_rotary_factor"] not in (None, 1):
        raise ValueError(f"partial_rotary_factor is {rope['partial_rotary_factor']}")
    # transformers works out `layer_types` from `use_sliding_window`.
    if types := config.get("layer_types"):
        if others := sorted(set(types) - {"full_attention"}):
            raise ValueError(f"layer_types or use_sliding_window asks for {others[0]}")
    elif config.get("use_sliding_window"):
        raise ValueError("use_sliding_window is set")


def rope_parameters(config):
    """The rotary embedding's settings, as transformers 4 or 5 writes them."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return {
        "rope_type": rope.get("type", "default"),
        "rope_theta": config.get("rope_theta", 1e4),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
    } | rope


def head_size_of(config):
    return config.get("head_dim") or (
        config["hidden_size"] // config["num_attention_heads"]
    )


def rotary_frequencies(config):
    """The angle by which each pair of a head's features turns, for each position."""
    rope, size = rope_parameters(config), head_size_of(config)
    frequencies = rope["rope_theta"] ** -(jnp.arange(0, size, 2) / size)
    if rope["rope_type"] == "default":
        return frequencies
    slowed = frequencies / rope["factor"]
    if rope["rope_type"] == "linear":
        return slowed
    # Llama 3 slows the pairs that turned only a few times over the context that it was
    # first trained on, keeps those that turned many times, and blends those between.
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * jnp.pi)
    few, many = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = jnp.clip((turns - few) / (many - few), 0, 1)
    return kept * frequencies + (1 - kept) * slowed


def forward(params, tokens, config, *, cache=None):
    """The logits of each next token.

    With a `sampling.Cache`, the tokens follow those that the cache has seen.
    """
    check(config)
    activation = ACTIVATIONS[config.get("hidden_act", "silu")]
    head_size = head_size_of(config)
    positions = jnp.arange(tokens.shape[-1]) + (0 if cache is None else cache.start)
    angles = jnp.outer(positions, rotary_frequencies(config))[:, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)

    def linear(name, x):
        y = jnp.einsum("...i,oi->...o", x, params[f"{name}.weight"])
        return y + params.get(f"{name}.bias", 0)

    def norm(name, x):
        mean_square = (x * x).mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt(mean_square + config["rms_norm_eps"])
        return x * params[f"{name}.weight"]

    def rotate(x):
        left, right = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([left * cos - right * sin, right * cos + left * sin], -1)

    def attention(name, x):
        q, k, v = (
            linear(f"{name}.{part}_proj", x).reshape(*x.shape[:-1], -1, head_size)
            for part in "qkv"
        )
        if config.get("model_type") == "qwen3":
            q, k = norm(f"{name}.q_norm", q), norm(f"{name}.k_norm", k)
        q, k = rotate(q), rotate(k)
        if cache is None:
            attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        else:
            attended = cache.attend(name, q, k, v)
        return linear(f"{name}.o_proj", attended.reshape(*x.shape[:-1], -1))

    def mlp(name, x):
        gate = activation(linear(f"{name}.gate_proj", x))
        return linear(f"{name}.down_proj", gate * linear(f"{name}.up_proj", x))

    x = params["model.embed_tokens.weight"][tokens]
    for i in range(config["num_hidden_layers"]):
        name = f"model.layers.{i}"
        x = x + attention(f"{name}.self_attn", norm(f"{name}.input_layernorm", x))
        x = x + mlp(f"{name}.mlp", norm(f"{name}.post_attention_layernorm", x))
    head = "lm_head" if "lm_head.weight" in params else "model.embed_tokens"
    return linear(head, norm("model.norm", x))


def shapes(config):
    """The name and shape of each parameter."""
    d, inner = config["hidden_size"], config["intermediate_size"]
    family, head_size = config["model_type"], head_size_of(config)
    queries = config["num_attention_heads"] * head_size
    keys = config["num_key_value_heads"] * head_size
    qkv = {"q_proj": (queries, d), "k_proj": (keys, d), "v_proj": (keys, d)}
    out = {"o_proj": (d, queries)}
    mlp = {"gate_proj": (inner, d), "up_proj": (inner, d), "down_proj": (d, inner)}
    layer = {"input_layernorm.weight": (d,), "post_attention_layernorm.weight": (d,)}
    for part, matrices, has_bias in (
        ("self_attn", qkv, family == "qwen2" or config.get("attention_bias")),
        ("self_attn", out, family != "qwen2" and config.get("attention_bias")),
        ("mlp", mlp, family == "llama" and config.get("mlp_bias")),
    ):
        for name, shape in matrices.items():
            layer[f"{part}.{name}.weight"] = shape
            if has_bias:
                layer[f"{part}.{name}.bias"] = shape[:1]
    if family == "qwen3":
        layer |= {f"self_attn.{part}_norm.weight": (head_size,) for part in "qk"}

    result = {
        f"model.layers.{i}.{name}": shape
        for i in range(config["num_hidden_layers"])
        for name, shape in layer.items()
    }
    result["model.embed_tokens.weight"] = (config["vocab_size"], d)
    result["model.norm.weight"] = (d,)
    if not config.get("tie_word_embeddings"):
        result["lm_head.weight"] = (config["vocab_size"], d)
    return result
