"""Reading a model with transformers, and writing it back."""
# pyright: reportMissingImports=false

import contextlib
import json
import os
import shutil
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import tokenizers
import torch
import transformers
from safetensors import safe_open
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.utils import cached_file

import quax

from .._base.types import Weight
from .task import Vocabulary

# Families differ in what they call the longest sequence that they take.
CONTEXT_FIELDS = "max_position_embeddings", "max_seq_len", "max_target_positions"
SMALL_FILES = [
    "generation_config.json",
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
]


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """transformers and the libraries below it raise many types for a bad file."""
    try:
        yield
    except Exception as error:
        sys.exit(f"Cannot read {what}: {type(error).__name__}: {error}")


def folder_of(name: str) -> Path:
    """The model's folder. One from the Hub holds the files that were read so far."""
    return Path(cached_file(name, "config.json") or name).parent


def read_vocabulary(name: str) -> Vocabulary:
    """This reads only small files, so bad data is named before the weights come."""
    with reading(f"{name} as a folder or as a model on the Hub"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if (
        config.is_encoder_decoder
        or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        sys.exit(
            f"{name} is a {config.model_type}, which is not a causal language model. "
            "Train it in a program of your own, with quax_lora.torch.from_torch."
        )
    if getattr(config, "quantization_config", None):
        sys.exit(f"{name} is already quantised. Give the original, with --quantise.")
    with reading(f"the tokenizer of {name}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, trust_remote_code=False
        )
        # `AutoTokenizer` rebuilds it from the name of its class, and can lose a rule of
        # tokenizer.json on the way, such as SmolLM2's for digits.
        if (folder_of(name) / "tokenizer.json").exists():
            tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    # With no files, transformers makes up a tokenizer that knows no words.
    if len(tokenizer) - len(tokenizer.get_added_vocab()) < 2:
        sys.exit(f"{name} has no tokenizer. Put the model's tokenizer.json in it.")
    tokenizer.clean_up_tokenization_spaces = False
    config = config.get_text_config()
    limits = [getattr(config, field, None) or 0 for field in CONTEXT_FIELDS]
    context = next((n for n in limits if n > 0), sys.maxsize)
    return Vocabulary(tokenizer, config.vocab_size, context)


def checksums(name: str, vocabulary: Vocabulary) -> dict[str, int]:
    """What, beside its weights, tells this model from another."""
    config = json.loads((folder_of(name) / "config.json").read_bytes())
    config.pop("transformers_version", None)
    parts = {"config": config, "vocabulary": vocabulary.tokenizer.get_vocab()}
    return {
        k: zlib.crc32(json.dumps(x, sort_keys=True).encode()) for k, x in parts.items()
    }


def read_module(name: str, compact: bool = False) -> transformers.PreTrainedModel:
    """The module in float32. If `compact`, a matrix that fits in 16 bits has those."""
    with reading(f"the weights of {name}"), contextlib.ExitStack() as stack:
        if compact:
            # Otherwise transformers' threads convert every tensor ahead of the hook.
            os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")
            stack.enter_context(register_module_parameter_registration_hook(shrink))
        module, report = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
        )
    if missing := sorted(report["missing_keys"]):
        sys.exit(
            f"{name} has no {missing[0]}, which transformers would make up at random. "
            "Give a whole language model, with the config that was saved with it."
        )
    return module


def shrink(layer: torch.nn.Module, name: str, weight: torch.nn.Parameter) -> None:
    if weight.ndim > 1 and weight.dtype == torch.float32 and not weight.is_meta:
        for dtype in torch.bfloat16, torch.float16:
            if torch.equal(small := weight.data.to(dtype), weight.data):
                weight.data = small
                return


def stored_tensors(name: str) -> Iterator[tuple[str, jax.Array]]:
    """The tensors in the safetensors files that transformers has read."""
    folder = folder_of(name)
    single = folder / "model.safetensors"
    index = folder / "model.safetensors.index.json"
    with reading(f"the weights of {name}"):
        if single.exists():
            files = {single.name}
        else:
            files = set(json.loads(index.read_bytes())["weight_map"].values())
    for path in files:
        with safe_open(folder / path, "flax") as file:
            yield from ((key, file.get_tensor(key)) for key in file.offset_keys())


def write_merged(
    name: str, params: dict[str, Weight], vocabulary: Vocabulary, folder: Path
) -> None:
    """Write the model `name` in float32, with the Values of `params` as its weights."""
    module = read_module(name)
    for key, x in params.items():
        if quax.is_value(x):
            weight = torch.from_numpy(np.array(quax.materialise(x)))
            module.get_parameter(key).data = weight
    # The small files are copied. transformers refuses to save some generation settings
    # that it loads, and would give the tokenizer another class, with other defaults.
    module.generation_config = transformers.GenerationConfig.from_model_config(
        module.config
    )
    draft = folder.with_suffix(".tmp")
    shutil.rmtree(draft, ignore_errors=True)  # Left by a run that was killed here.
    module.save_pretrained(draft)
    source = folder_of(name)
    for pattern in *SMALL_FILES, *vocabulary.tokenizer.vocab_files_names.values():
        for path in source.glob(pattern):
            copy = draft / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
    move_in(draft, folder)


def move_in(draft: Path, folder: Path) -> None:
    """Move a model's files. Nothing loads without a config, so that goes last."""
    config = Path("config.json")
    files = {path.relative_to(draft) for path in draft.rglob("*") if path.is_file()}
    (folder / config).unlink(missing_ok=True)
    for file in *(files - {config}), config:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(draft / file, folder / file)
    shutil.rmtree(draft)


def write_tiny(folder: Path) -> None:
    """An untrained GPT-2 over bytes. Checkpoints depend on its exact weights."""
    sizes = {"n_positions": 64, "n_embd": 64, "n_head": 4, "n_layer": 2}
    config = transformers.GPT2Config(
        vocab_size=256, bos_token_id=None, eos_token_id=None, **sizes
    )
    module, rng = transformers.GPT2LMHeadModel(config), np.random.default_rng(0)
    for weight in module.parameters():
        if weight.ndim == 2:
            drawn = rng.standard_normal(weight.shape, np.float32)
            weight.data = torch.from_numpy(drawn * weight.shape[-1] ** -0.5)
    module.save_pretrained(folder)
    names = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(names, [], byte_fallback=True)
    )
    tokenizer.decoder = tokenizers.decoders.ByteFallback()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(
        folder
    )
