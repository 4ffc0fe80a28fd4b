"""Reading and writing a Hugging Face model's folder. Nothing here knows of Quax."""

import json
import os
import sys
from pathlib import Path

import gpt2
import jax.numpy as jnp
import llama
from safetensors import SafetensorError, safe_open

FAMILIES = {"gpt2": gpt2, "llama": llama, "qwen2": llama, "qwen3": llama}

INDEX = "model.safetensors.index.json"
WEIGHTS = [INDEX, "model*.safetensors"]
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]

# Fields of a config that have no bearing on the logits of a model in float32.
HARMLESS = {
    # Labels, and what is left of the programs that made the model.
    *("_name_or_path", "_num_labels", "architectures", "model_type", "n_ctx"),
    *("is_llama_config", "transformers_version", "transformers.js_config"),
    # How transformers stores, runs and samples it.
    *("chunk_size_feed_forward", "dtype", "output_attentions", "output_hidden_states"),
    *("pretraining_tp", "reorder_and_upcast_attn", "return_dict", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "task_specific_params"),
    # Pretraining. The base's dropout is off here.
    *("attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop"),
    "initializer_range",
    # Classifiers on top of it.
    *("id2label", "label2id", "problem_type", "summary_activation", "summary_type"),
    *("summary_first_dropout", "summary_proj_to_labels", "summary_use_proj"),
}
# Qwen's config class sums these up in `layer_types`, which `llama.check` reads.
WINDOW_FIELDS = {"max_window_layers", "sliding_window", "use_sliding_window"}
# transformers acts on these for any model, though no config class declares them. Each
# is given with the value that changes nothing.
UNDECLARED = {
    "auto_map": None,
    "is_causal": True,
    "per_layer_config": None,
    "quantization_config": None,
    "transformers_weights": None,
}


def import_transformers():
    """The tiny model does without this library, so it is imported on first use."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # That of no torch.
    try:
        import transformers
    except ModuleNotFoundError as error:
        sys.exit(f'--model needs `pip install "transformers>=5" jinja2`: {error}')
    return transformers


def fetch(name, files):
    """The folder of that name, or else one with these files of the model on the Hub."""
    if Path(name).is_dir():
        return Path(name)
    import_transformers()
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=files))
    except (OSError, ValueError) as error:
        sys.exit(f"{name} is not a folder, and cannot be had from the Hub: {error}")


def read_json(path, field):
    """The file's JSON object, which must have this field."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot read {path}: {error}")
    if not isinstance(content, dict) or field not in content:
        sys.exit(f'{path} has no "{field}". Use the file that came with the model.')
    return content


def read_config(folder):
    """The module that runs the model, and the config with its defaults filled in."""
    transformers = import_transformers()
    from huggingface_hub.errors import StrictDataclassError

    path = folder / "config.json"
    written = read_json(path, "model_type")
    if (kind := written["model_type"]) not in FAMILIES:
        sys.exit(f"{folder} is a {kind}, not one of {[*FAMILIES]}.")
    family, config_class = FAMILIES[kind], transformers.CONFIG_MAPPING[kind]
    try:
        config = config_class.from_dict(written).to_dict()
    except (KeyError, ValueError, StrictDataclassError) as error:
        sys.exit(f"transformers refuses {path}: {error}")

    defaults = config_class().to_dict() | UNDECLARED
    known = family.FIELDS | HARMLESS | (WINDOW_FIELDS & defaults.keys())
    others = {
        name: value
        for name, value in config.items()
        if name not in known and value not in (None, defaults.get(name, False))
    }
    try:
        family.check(config)
        if refused := [name for name in others if name in defaults]:
            raise ValueError(f"{refused[0]} is {others[refused[0]]!r}")
    except ValueError as error:
        sys.exit(
            f"{path}: {error}. The forward pass in {family.__name__}.py does not "
            "honour that. Add it there, or choose another model."
        )
    if others:
        print(f"Ignoring {others} in {path}: transformers' {kind} has no such fields.")
    return family, config


def read_tokenizer(folder):
    """The tokenizer just as `tokenizer.json` defines it, with its chat template.

    `AutoTokenizer` would rebuild it from the name of its class, and can lose a rule on
    the way, such as SmolLM2's for digits.
    """
    transformers = import_transformers()
    if not (folder / "tokenizer.json").is_file():
        sys.exit(f"{folder} has no tokenizer.json.")
    try:
        return transformers.PreTrainedTokenizerFast.from_pretrained(
            folder, clean_up_tokenization_spaces=False
        )
    except (KeyError, OSError, ValueError) as error:
        sys.exit(f"Cannot read the tokenizer in {folder}: {error!r}")


def weight_files(folder):
    """The files that hold the model, and no other version of it that lies beside."""
    single = folder / "model.safetensors"
    if (folder / INDEX).exists():
        index = read_json(folder / INDEX, "weight_map")
        shards = sorted(set(index["weight_map"].values()))
        if single.exists() and single.name not in shards:
            print(
                f"Reading the shards of {INDEX}. Move {single} away before you load "
                "the adapter in PEFT, since transformers would read that instead."
            )
        return [folder / shard for shard in shards]
    if single.exists():
        return [single]
    if files := sorted(folder.glob("model*.safetensors")):
        return files
    sys.exit(f"{folder} has no model*.safetensors.")


def read_weights(folder, shapes, store):
    """The model's tensors in float32, each passed through `store`."""
    params = {}
    for path in weight_files(folder):
        try:
            with safe_open(path, "flax") as file:
                for name in file.offset_keys():
                    if name in params:
                        sys.exit(
                            f"{name} is in {path} and in another file beside it. Keep "
                            "one version of the model in the folder."
                        )
                    params[name] = store(
                        name, file.get_tensor(name).astype(jnp.float32)
                    )
        except (OSError, SafetensorError) as error:
            sys.exit(f"Cannot read {path}: {error}")

    found = {name.removeprefix("transformer."): x.shape for name, x in params.items()}
    # The forward pass adds any bias that it finds, so one too many is an error too.
    biases = {name.removesuffix("weight") + "bias" for name in shapes}
    for name in sorted(shapes.keys() | (biases & found.keys())):
        if found.get(name) != shapes.get(name):
            sys.exit(
                f"{name} is {found.get(name, 'absent')} in {folder}, but by its "
                f"config.json should be {shapes.get(name, 'absent')}. Use the config "
                "that was saved with these weights."
            )
    return params


def write_small_files(folder, config, source):
    """Write what transformers needs beside the weights, from the folder `source`.

    A model with no source, as the tiny one is, gets `config` alone.
    """
    if source is not None:
        for path in [path for name in SMALL_FILES for path in source.glob(name)]:
            copy = folder / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            copy.write_bytes(path.read_bytes())
        config = read_json(source / "config.json", "model_type")
    # transformers loads in the config's type, and bfloat16 would round the update.
    config = config | {"dtype": "float32", "torch_dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
