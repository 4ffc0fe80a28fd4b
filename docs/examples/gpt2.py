"""GPT-2 in plain JAX, on the flat dict of a Hugging Face checkpoint."""

import functools

import jax
import jax.numpy as jnp

LAYOUT = "in_out"  # Which way round the matrices are.

# The fields of the config that this file reads.
FIELDS = {
    "activation_function",
    "layer_norm_epsilon",
    "n_embd",
    "n_head",
    "n_inner",
    "n_layer",
    "n_positions",
    "scale_attn_by_inverse_layer_idx",
    "scale_attn_weights",
    "tie_word_embeddings",
    "vocab_size",
}

ACTIVATIONS = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], jax.nn.gelu),
    **dict.fromkeys(["silu", "swish"], jax.nn.silu),
    "relu": jax.nn.relu,
}


def check(config):
    """Raise ValueError if one of `FIELDS` has a value that `forward` cannot honour."""
    if (name := config.get("activation_function", "gelu_new")) not in ACTIVATIONS:
        raise ValueError(f"activation_function is {name!r}, not in {[*ACTIVATIONS]}")


def forward(params, tokens, config, wrap_block=lambda block: block, *, cache=None):
    """The logits of each next token. `wrap_block` may be `jax.checkpoint`.

    With a `sampling.Cache`, the tokens follow those that the cache has seen.
    """
    check(config)
    activation = ACTIVATIONS[config.get("activation_function", "gelu_new")]
    p = {name.removeprefix("transformer."): x for name, x in params.items()}

    def linear(name, x):
        return x @ p[f"{name}.weight"] + p[f"{name}.bias"]

    def norm(name, x):
        x = x - x.mean(-1, keepdims=True)
        variance = (x * x).mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt(variance + config["layer_norm_epsilon"])
        return x * p[f"{name}.weight"] + p[f"{name}.bias"]

    def attend(layer, q, k, v):
        scale = q.shape[-1] ** -0.5 if config.get("scale_attn_weights", True) else 1.0
        if config.get("scale_attn_by_inverse_layer_idx"):
            scale /= layer + 1
        if cache is not None:
            return cache.attend(layer, q, k, v, scale)
        return jax.nn.dot_product_attention(q, k, v, scale=scale, is_causal=True)

    def block(layer, x):
        name = f"h.{layer}"
        qkv = linear(f"{name}.attn.c_attn", norm(f"{name}.ln_1", x))
        heads = (*x.shape[:-1], config["n_head"], -1)
        q, k, v = (part.reshape(heads) for part in jnp.split(qkv, 3, axis=-1))
        attended = attend(layer, q, k, v)
        x = x + linear(f"{name}.attn.c_proj", attended.reshape(x.shape))
        hidden = activation(linear(f"{name}.mlp.c_fc", norm(f"{name}.ln_2", x)))
        return x + linear(f"{name}.mlp.c_proj", hidden)

    count = tokens.shape[-1]
    positions = slice(count) if cache is None else cache.start + jnp.arange(count)
    x = p["wte.weight"][tokens] + p["wpe.weight"][positions]
    for i in range(config["n_layer"]):
        x = wrap_block(lambda x, i=i: block(i, x))(x)
    head = p.get("lm_head.weight", p["wte.weight"])
    return jnp.einsum("...d,vd->...v", norm("ln_f", x), head)


def shapes(config):
    """The name and shape of each parameter."""
    d = config["n_embd"]
    inner = config.get("n_inner") or 4 * d
    result = {
        "wte.weight": (config["vocab_size"], d),
        "wpe.weight": (config["n_positions"], d),
    }
    layers = {
        "ln_1": (d,),
        "attn.c_attn": (d, 3 * d),
        "attn.c_proj": (d, d),
        "ln_2": (d,),
        "mlp.c_fc": (d, inner),
        "mlp.c_proj": (inner, d),
    }
    blocks = {
        f"h.{i}.{name}": shape
        for i in range(config["n_layer"])
        for name, shape in layers.items()
    }
    for name, shape in (blocks | {"ln_f": (d,)}).items():
        result |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    if not config.get("tie_word_embeddings", True):
        result["lm_head.weight"] = result["wte.weight"]
    return result


def init(config, rng):
    """Random parameters, drawn with a NumPy generator."""

    def draw(name, shape):
        if name.endswith("bias"):
            return jnp.zeros(shape)
        if len(shape) == 1:
            return jnp.ones(shape)
        return jnp.asarray(rng.standard_normal(shape, "float32") * shape[-1] ** -0.5)

    return {name: draw(name, shape) for name, shape in shapes(config).items()}
