"""Reading the tensors that an adapter's file holds whole, rather than as factors."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

import quax

from .._model.layout import of_layer, of_name
from .._model.sites import Site
from .._quantised import QuantisedArray
from .config import Config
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


def is_copy_of(site: Site, value: np.ndarray) -> bool:
    """Whether a tensor from the file is the model's own, up to rounding."""
    ours = np.asarray(quax.materialise(site.leaf), np.float32)
    theirs = value.astype(np.float32)
    # Either side may have been rounded to bfloat16, and ours may be quantised.
    slack = 2**-7 * np.abs(theirs) + 1e-7
    if isinstance(site.leaf, QuantisedArray):
        step = 0.16 if site.leaf.format == "nf4" else 0.004
        slack = slack + step * np.abs(theirs).max()
    return bool(np.all(np.abs(ours - theirs) <= slack))


def put_in_place_of(site: Site, value: np.ndarray) -> Any:
    """The leaf for a tensor that the file replaces, but that is not to be trained."""
    leaf = site.leaf
    if isinstance(leaf, QuantisedArray) and is_copy_of(site, value):
        return leaf
    value = value.astype(leaf.dtype)
    if isinstance(leaf, np.ndarray):
        return value
    if isinstance(leaf, jax.Array) and not isinstance(leaf, Tracer) and leaf.committed:
        return jax.device_put(value, leaf.sharding)
    return jnp.asarray(value)
