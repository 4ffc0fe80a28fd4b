"""Generating tokens with a KV cache. Nothing here knows of Quax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np


class Cache:
    """Each layer's keys and values for the tokens so far, in arrays of a fixed size.

    It lives for one call of a model's `forward`, which fills in the new tokens' part.
    """

    def __init__(self, layers, start, size):
        self.layers = dict(layers)  # Empty before the first call.
        self.start = start  # How many tokens came before this call's.
        self.size = size

    def attend(self, layer, q, k, v, scale=None):
        """Causal attention of new tokens, each array (batch, tokens, heads, size)."""
        empty = jnp.zeros((len(k), self.size, *k.shape[2:]), k.dtype)
        self.layers[layer] = k, v = [
            jax.lax.dynamic_update_slice_in_dim(old, new, self.start, axis=1)
            for old, new in zip(self.layers.get(layer, [empty, empty]), [k, v])
        ]
        positions = self.start + jnp.arange(q.shape[1])
        visible = jnp.arange(self.size) <= positions[:, None]
        return jax.nn.dot_product_attention(q, k, v, mask=visible, scale=scale)


@functools.partial(
    jax.jit, static_argnames=["forward", "size", "transform"], donate_argnames="layers"
)
def advance(forward, params, tokens, layers, start, size, transform=None):
    """The logits after some more tokens, and the cache's arrays with those added."""

    def run(params, tokens, layers, start):
        cache = Cache(layers, start, size)
        return forward(params, tokens[None], cache=cache)[0, -1], cache.layers

    return (transform(run) if transform else run)(params, tokens, layers, start)


def generate(lm, params, prompt, count, transform=None, stop=()):
    """The likeliest token at each step after the prompt's, up to `count` of them.

    It ends early before a token in `stop`, or when the model's context is full.
    `transform` wraps the model's code, as `quax.quaxify` does.
    """
    tokens = [int(token) for token in prompt]
    if not 0 < len(tokens) <= lm.context:
        raise ValueError(f"A prompt needs 1 to {lm.context} tokens, not {len(tokens)}.")
    size = min(len(tokens) + count, lm.context)
    layers, seen = {}, 0
    while len(tokens) < size:
        new = np.array(tokens[seen:])
        logits, layers = advance(lm.forward, params, new, layers, seen, size, transform)
        seen = len(tokens)
        if (token := int(logits.argmax())) in stop:
            break
        tokens.append(token)
    return tokens[len(prompt) :]
