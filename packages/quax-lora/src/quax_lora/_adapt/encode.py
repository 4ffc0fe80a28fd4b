"""Quantising one weight of a model, whatever adapters lie on it."""

import jax.numpy as jnp
from jax.core import Tracer

import quax

from .._adapter import root_of
from .._array import axes_with
from .._model.disguised import refuse_disguised
from .._model.kinds import is_convolution
from .._model.layout import LayoutOption, known_layout
from .._model.sites import Site
from .._quantised import QuantisedArray, choose_block_axis, encode


def block_axis_for(site: Site, layout: LayoutOption) -> int:
    """An axis that stacks no layers, so that those can be scanned and indexed.

    An adapter has no say, so that the order of `quantise` and `loraify` has no effect.
    """
    shape = quax.typeof(root_of(site.leaf)).shape
    if known := known_layout(site, layout):
        stacked = axes_with(known.roles, "b")
    else:
        stacked = (0,) if len(shape) > 2 and not is_convolution(site) else ()
    return choose_block_axis(shape, [i for i in range(len(shape)) if i not in stacked])


def quantised(site: Site, format: str, axis: int) -> QuantisedArray:
    """The tensor under a site's adapters, in blocks along `axis` unless it has some."""
    weight = root_of(site.leaf)
    if isinstance(weight, QuantisedArray) and weight.format == format:
        return weight
    refuse_disguised(weight, "`quantise`", (quax.Value,))
    if quax.is_value(weight):
        what = getattr(weight, "format", type(weight).__name__)
        raise TypeError(
            f"{site.path!r} is already stored as {what}. Quantise the original "
            "weights, or leave this one out with `exclude`."
        )
    encoded = encode(weight, format, axis)
    traced = isinstance(encoded.scales, Tracer)
    if not traced and not jnp.isfinite(encoded.scales).all():
        raise ValueError(
            f"{site.path!r} holds an infinity or a NaN, which would spoil its whole "
            "block. Leave it out with `exclude`."
        )
    return encoded
