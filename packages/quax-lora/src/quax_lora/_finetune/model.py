"""A causal language model as a JAX function, and sampling from it."""
# pyright: reportMissingImports=false

import inspect
import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from transformers.modeling_outputs import CausalLMOutput

import quax
import quax_lora
from quax_lora.torch import from_torch

from .._base.types import PyTree
from .checkpoints import Format, checksum
from .pretrained import read_module
from .task import Vocabulary


class LanguageModel(NamedTuple):
    params: PyTree
    # (params, tokens, positions) -> the logits that follow those places of each row.
    logits: Callable[..., jax.Array]
    generation_config: transformers.GenerationConfig
    checksum: int  # Of the weights in float32.


def load(name: str, format: Format | None) -> LanguageModel:
    """The model in float32, or with its linear layers quantised to a `format`."""
    module = read_module(name, compact=bool(format))
    can_skip_logits = "logits_to_keep" in inspect.signature(module.forward).parameters
    generation_config = module.generation_config
    # Unquantised, it may not fit on an accelerator. JAX_PLATFORMS can hide the CPU.
    has_cpu = "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    with jax.default_device("cpu" if has_cpu else None):
        params, apply = from_torch(module)
        del module
        plan = params
        if format:
            plan = jax.eval_shape(lambda p: quax_lora.quantise(p, format), params)
        total = 0
        for key in params:  # One at a time, so that each original is freed.
            params[key] = params[key].astype(jnp.float32)
            total += checksum(params[key])
            if format and quax.is_value(plan[key]):
                params |= quax_lora.quantise({key: params[key]}, format, targets=".*")

    @jax.jit
    @quax.quaxify
    def logits(params: PyTree, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        if can_skip_logits:
            return apply(params, input_ids=tokens, logits_to_keep=positions)["logits"]
        return apply(params, input_ids=tokens)["logits"][:, positions]

    return LanguageModel(params, logits, generation_config, total)


class Sampler(transformers.PreTrainedModel, transformers.GenerationMixin):
    """Lets transformers' `generate` draw from the JAX model, with the model's settings.

    Each token takes one pass over a row of a fixed `width`. Unlike a cache, that suits
    every architecture, and compiles once.
    """

    def __init__(self, lm: LanguageModel, params: PyTree, width: int) -> None:
        super().__init__(transformers.PreTrainedConfig())
        self.lm, self.params, self.width = lm, params, width
        self.generation_config = lm.generation_config
        self.anchor = torch.nn.Parameter(torch.empty(0))  # Tells `generate` the device.

    def forward(
        self, input_ids: torch.Tensor, filler: int = 0, **_: object
    ) -> CausalLMOutput:
        length = input_ids.shape[1]
        padding = (0, 0), (0, self.width - length)
        tokens = np.pad(input_ids.numpy(), padding, constant_values=filler)
        logits = self.lm.logits(self.params, tokens, np.array([length - 1]))
        return CausalLMOutput(logits=torch.tensor(np.asarray(logits)))


def sample(
    lm: LanguageModel,
    params: PyTree,
    vocabulary: Vocabulary,
    prompt: list[int],
    is_chat: bool,
) -> str:
    """The answer to a chat's prompt, or a text's prompt with its continuation."""
    if not is_chat:
        prompt = prompt[-max(1, vocabulary.context - 24) :]
    # The model never reads the last token that it draws.
    width = min(len(prompt) + (48 if is_chat else 24) - 1, vocabulary.context)
    sampler = Sampler(lm, params, width)

    first, second = (sampler(torch.tensor([[3]]), filler).logits for filler in (4, 5))
    if (first - second).abs().max() > 1e-4 * first.abs().max():
        sys.exit(
            "The model's logits depend on later tokens, so it would learn to copy "
            "them. Choose a causal language model."
        )
    ends = [lm.generation_config.eos_token_id, vocabulary.tokenizer.eos_token_id]
    ends = [int(token) for end in ends if end is not None for token in np.ravel(end)]
    tokens = sampler.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt)),
        max_new_tokens=width - len(prompt) + 1,
        max_length=None,
        eos_token_id=ends or None,
        pad_token_id=0,
        do_sample=False,
        num_beams=1,
        num_return_sequences=1,
        use_cache=False,
        cache_implementation=None,
        return_dict_in_generate=False,
        tokenizer=vocabulary.tokenizer,  # For any `stop_strings`.
    )
    return vocabulary.decode(tokens[0, len(prompt) if is_chat else 0 :].tolist())
