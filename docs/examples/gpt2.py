"""GPT-2 in plain JAX, on the flat dict of a Hugging Face checkpoint."""

import jax
import jax.numpy as jnp


def forward(params, tokens, config, wrap_block=lambda block: block):
    """The logits of each next token. `wrap_block` may be `jax.checkpoint`."""
    p = {name.removeprefix("transformer."): x for name, x in params.items()}

    def linear(name, x):
        return x @ p[f"{name}.weight"] + p[f"{name}.bias"]

    def norm(name, x):
        x = x - x.mean(-1, keepdims=True)
        variance = (x * x).mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt(variance + config["layer_norm_epsilon"])
        return x * p[f"{name}.weight"] + p[f"{name}.bias"]

    def block(layer, x):
        name = f"h.{layer}"
        qkv = linear(f"{name}.attn.c_attn", norm(f"{name}.ln_1", x))
        heads = (*x.shape[:-1], config["n_head"], -1)
        q, k, v = (part.reshape(heads) for part in jnp.split(qkv, 3, axis=-1))
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x = x + linear(f"{name}.attn.c_proj", attended.reshape(x.shape))
        hidden = jax.nn.gelu(linear(f"{name}.mlp.c_fc", norm(f"{name}.ln_2", x)))
        return x + linear(f"{name}.mlp.c_proj", hidden)

    x = p["wte.weight"][tokens] + p["wpe.weight"][: tokens.shape[-1]]
    for i in range(config["n_layer"]):
        x = wrap_block(lambda x, i=i: block(i, x))(x)
    head = p.get("lm_head.weight", p["wte.weight"])
    return jnp.einsum("...d,vd->...v", norm("ln_f", x), head)


def shapes(config):
    """The name and shape of each parameter."""
    d = config["n_embd"]
    result = {
        "wte.weight": (config["vocab_size"], d),
        "wpe.weight": (config["n_positions"], d),
    }
    layers = {
        "ln_1": (d,),
        "attn.c_attn": (d, 3 * d),
        "attn.c_proj": (d, d),
        "ln_2": (d,),
        "mlp.c_fc": (d, 4 * d),
        "mlp.c_proj": (4 * d, d),
    }
    blocks = {
        f"h.{i}.{name}": shape
        for i in range(config["n_layer"])
        for name, shape in layers.items()
    }
    for name, shape in (blocks | {"ln_f": (d,)}).items():
        result |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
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
