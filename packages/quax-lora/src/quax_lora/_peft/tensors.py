"""The names and shapes of an adapter's tensors in PEFT's file."""

import dataclasses
import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias, TypedDict

import numpy as np

from .._array import axes_with, shape_of
from .._base.types import Shape
from .._model.layout import IN_OUT, Layout, layer_type, of_layer, of_name
from .._model.sites import STATISTICS, Site
from .storage import AdapterError

Rename: TypeAlias = Callable[[str], str]
Tensors: TypeAlias = dict[str, np.ndarray]
# A weight's name, shape and layer type, in the form that JSON gives back.
Fingerprint: TypeAlias = list[str | list[int] | None]

PREFIX = "base_model.model."
LINEAR_KEYS = {"a": "lora_A.weight", "b": "lora_B.weight"}
EMBEDDING_KEYS = {"a": "lora_embedding_A", "b": "lora_embedding_B"}
MAGNITUDE_KEY = "lora_magnitude_vector"
# What PEFT puts after the name of a module in which some tokens train.
TOKEN_WRAPPER = "token_adapter"
TOKENS_KEY = f"{TOKEN_WRAPPER}.trainable_tokens_delta"
# An integer beside the statistics of torch's batch norm, with no effect on its result.
COUNTER_KEY = "num_batches_tracked"

# Our entry in the header's metadata, which PEFT ignores.
RECORD = "quax_lora"
_RECORD_FORMAT = 1


def without_wrappers(key: str) -> str:
    """A whole tensor's key as it is in the base, where PEFT has wrapped no module."""
    return re.sub(r"\.base_layer(?=\.)", "", key)


def key_ending(name: str, is_embedding: bool) -> str:
    """What follows a module's name in the key of `a`, `b` or `magnitude`."""
    return (EMBEDDING_KEYS if is_embedding else LINEAR_KEYS).get(name, MAGNITUDE_KEY)


def file_shape(name: str, shape: Shape, layout: Layout, rank: int) -> Shape:
    """The shape in the file of `a`, `b` or `magnitude`, for a weight of `shape`."""
    batch, inputs, outputs = (
        [shape[axis] for axis in axes_with(layout.roles, role)] for role in "bio"
    )
    if layout.kind != "conv":
        inputs = [math.prod(inputs)]
    elif layout.roles.endswith("o"):
        inputs = [inputs[-1], *inputs[:-1]]
    count, ones = math.prod(outputs), [1] * (len(inputs) - 1)
    own = {
        "a": [rank, *inputs],
        "b": [count, rank, *ones],
        "magnitude": [1, count, *ones] if layout.kind == "conv" else [count],
    }
    return (*batch, *own[name])


def to_file(
    name: str, x: np.ndarray, shape: Shape, layout: Layout, rank: int
) -> np.ndarray:
    """One of a LoraArray's arrays, as the file holds it."""
    start = layout.roles.count("b")
    if name == "a":
        if layout.kind == "conv" and layout.roles.endswith("o"):
            x = np.moveaxis(x, -2, start)
        x = np.moveaxis(x, -1, start)
    elif name == "b":
        x = np.moveaxis(x, start, -1)
    return x.reshape(file_shape(name, shape, layout, rank))


def from_file(
    name: str, x: np.ndarray, shape: Shape, layout: Layout, rank: int
) -> np.ndarray:
    """The inverse of `to_file`, found by following where that sends each entry."""
    own = shape_of(name, shape, layout.roles, rank)
    places = to_file(name, np.arange(x.size).reshape(own), shape, layout, rank)
    result = np.empty(x.size, x.dtype)
    result[places.ravel()] = x.ravel()
    return result.reshape(own)


def swapped(factors: Tensors) -> Tensors:
    """The file's factors for the same update, with inputs and outputs exchanged."""
    return {"a": factors["b"].T, "b": factors["a"].T}


def torch_name(site: Site) -> str:
    """What torch calls this tensor within its module."""
    if site.is_statistic:
        return STATISTICS.get(site.name, site.name)
    if site.name in ("scale", "embedding") or _is_kernel(site):
        return "weight"
    return "bias" if site.is_bias else site.name


def _is_kernel(site: Site) -> bool:
    layout = of_layer(site) or of_name(site)
    return (
        site.name == "kernel"
        and layout is not None
        and (layout == IN_OUT or (layout.kind == "conv" and "b" not in layout.roles))
    )


def torch_axes(site: Site) -> tuple[int, ...]:
    """The transposition that puts a whole tensor in torch's order."""
    ndim = len(site.shape)
    return (
        (ndim - 1, ndim - 2, *range(ndim - 2)) if _is_kernel(site) else (*range(ndim),)
    )


def fingerprint(site: Site) -> Fingerprint:
    """What must be the same for a saved layout to hold for a weight."""
    return [site.name, list(site.shape), layer_type(site)]


class Quantisation(TypedDict):
    format: str
    axis: int | None  # That of the blocks. None if the weight was rearranged since.
    shape: list[int]


class Entry(TypedDict):
    """One entry of a tensor that an earlier adapter has changed."""

    index: int
    value: float
    change: float


@dataclasses.dataclass
class Record:
    """What `save_adapter` notes in the header. See docs/lora/files.md."""

    # For each module: its weight's fingerprint, and its layout in the file.
    layouts: dict[str, tuple[Fingerprint, Layout]] = dataclasses.field(
        default_factory=dict
    )
    in_full: list[str] = dataclasses.field(default_factory=list)
    # The keys of whole tensors that are saved without being trained.
    frozen: list[str] = dataclasses.field(default_factory=list)
    # Modules for which the saved layout overrules a stated one. Saving lists none.
    transposed: list[str] = dataclasses.field(default_factory=list)
    # Whether the names are those that saving gives to the model's paths by default.
    default_names: bool = False
    # For each path that is tied to another, that one.
    tied: dict[str, str] = dataclasses.field(default_factory=dict)
    # What the adapter needs of its base: see `base.py`.
    quantised: dict[str, Quantisation] = dataclasses.field(default_factory=dict)
    earlier: dict[str, Entry] | None = None
    loftq: bool = False

    def as_metadata(self) -> dict[str, str]:
        layouts = {
            module: {"weight": weight, **layout._asdict()}
            for module, (weight, layout) in self.layouts.items()
        }
        fields = {"format": _RECORD_FORMAT, **vars(self), "layouts": layouts}
        return {RECORD: json.dumps(fields)}


def _quantisation(format: str, axis: int | None, shape: list[int]) -> Quantisation:
    if format not in ("int8", "nf4") or axis not in (None, *range(len(shape))):
        raise ValueError(format, axis)
    return {"format": format, "axis": axis, "shape": shape}


def _entry(index: int, value: float, change: float) -> Entry:
    return {"index": int(index), "value": float(value), "change": float(change)}


def read_record(metadata: dict[str, str], path: Path) -> Record | None:
    """What `save_adapter` noted in the header, or None for a file of PEFT's."""
    if RECORD not in metadata:
        return None
    try:
        record = json.loads(metadata[RECORD])
        if (version := record["format"]) <= _RECORD_FORMAT:
            layouts = {
                module: (entry["weight"], Layout(entry["roles"], entry["kind"]))
                for module, entry in record["layouts"].items()
            }
            earlier = record.get("earlier")
            return Record(
                layouts,
                list(record["in_full"]),
                list(record.get("frozen", [])),
                list(record.get("transposed", [])),
                bool(record.get("default_names")),
                {str(k): str(x) for k, x in record.get("tied", {}).items()},
                {k: _quantisation(**x) for k, x in record.get("quantised", {}).items()},
                earlier and {k: _entry(**x) for k, x in earlier.items()},
                bool(record.get("loftq")),
            )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise AdapterError(
            f'{path} has a damaged "{RECORD}" entry in its header. Save it again.'
        ) from error
    raise AdapterError(
        f"{path} is in format {version}, and this release reads formats up to "
        f"{_RECORD_FORMAT}. Upgrade quax-lora."
    )
