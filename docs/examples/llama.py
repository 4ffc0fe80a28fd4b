"""Llama in plain JAX, on the flat dict of a Hugging Face checkpoint."""

import jax
import jax.numpy as jnp


def forward(params, tokens, config):
    """The logits of each next token."""
    rope = config.get("rope_parameters") or config
    if config.get("rope_scaling") or rope.get("rope_type", "default") != "default":
        raise ValueError("This small Llama has no scaled rotary embeddings.")
    head_size = config.get("head_dim") or (
        config["hidden_size"] // config["num_attention_heads"]
    )
    frequencies = rope.get("rope_theta", 1e4) ** -(
        jnp.arange(0, head_size, 2) / head_size
    )
    angles = jnp.outer(jnp.arange(tokens.shape[-1]), frequencies)[:, None]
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
        attended = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        return linear(f"{name}.o_proj", attended.reshape(*x.shape[:-1], -1))

    def mlp(name, x):
        gate = jax.nn.silu(linear(f"{name}.gate_proj", x))
        return linear(f"{name}.down_proj", gate * linear(f"{name}.up_proj", x))

    x = params["model.embed_tokens.weight"][tokens]
    for i in range(config["num_hidden_layers"]):
        name = f"model.layers.{i}"
        x = x + attention(f"{name}.self_attn", norm(f"{name}.input_layernorm", x))
        x = x + mlp(f"{name}.mlp", norm(f"{name}.post_attention_layernorm", x))
    head = "lm_head" if "lm_head.weight" in params else "model.embed_tokens"
    return linear(head, norm("model.norm", x))
