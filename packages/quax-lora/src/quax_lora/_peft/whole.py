"""Reading the tensors that an adapter's file holds whole, rather than as factors."""

from typing import Any

import numpy as np

import quax

from .._adapt.merge import merged
from .._adapter import Constant, root_of
from .._model.layout import of_layer, of_name
from .._model.sites import Site
from .._quantised import QuantisedArray
from .._trainable import FixedArray
from .config import Config
from .processes import on_host
from .storage import TENSORS, AdapterError
from .tensors import PREFIX, torch_axes


def as_in_model(
    key: str, tensor: np.ndarray, site: Site, config: Config, is_ours: bool
) -> np.ndarray:
    """A tensor from the file, in the model's own order of axes."""
    shape, where = site.shape, f"In {config.path.with_name(TENSORS)}, {PREFIX}{key}"
    if site.is_bias and tensor.ndim == 1 and tensor.size == np.prod(shape):
        return tensor.reshape(shape)
    value = tensor
    if tensor.ndim == len(shape) and key.endswith(".weight"):
        value = tensor.transpose(np.argsort(torch_axes(site)))
        known = of_layer(site) or of_name(site)
        if len(shape) == 2 and known and known.kind == "linear" and not is_ours:
            # The file may hold one of GPT-2's Conv1D layers, which are (in, out).
            if shape[0] != shape[1]:
                value = value if value.shape == shape else value.T
            elif config.fan_in_fan_out:
                raise AdapterError(
                    f"{where} is square, and nothing says whether it is (in, out) or "
                    "(out, in). Load the adapter onto the checkpoint's own dict, and "
                    "convert that to your model."
                )
    if value.shape != shape:
        raise AdapterError(
            f"{where} has shape {tensor.shape}, which does not fit {site.path!r}, of "
            f"shape {shape}. Check that this is the adapter's base model, with the "
            "same vocabulary."
        )
    return value


def entries(site: Site) -> np.ndarray:
    return on_host(quax.materialise(merged(site.leaf)))


def matches(site: Site, theirs: np.ndarray, ours: np.ndarray) -> np.ndarray:
    """Which entries from the file are the model's own, up to rounding."""
    ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
    # Either side may have been rounded to bfloat16, and ours may be quantised.
    slack = 2**-7 * np.abs(theirs) + 1e-7
    if isinstance(root := root_of(site.leaf), QuantisedArray):
        step = 0.16 if root.format == "nf4" else 0.004
        slack = slack + step * np.abs(theirs).max()
    return np.abs(ours - theirs) <= slack


def fixed(site: Site, value: np.ndarray) -> Any:
    """The leaf for a tensor that the file replaces, but that is not to be trained."""
    ours = entries(site)
    if np.array_equal(ours, value.astype(ours.dtype)):
        return site.leaf
    return FixedArray(site.leaf, Constant(value))
