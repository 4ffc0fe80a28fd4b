"""Which axes of a weight are its inputs."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from ._array import roles_from_axes
from ._patterns import lookup, no_match, unused_keys
from ._sites import Model, Site, library_classes

LayoutOption: TypeAlias = str | Mapping[str, Any] | None


class Layout(NamedTuple):
    """A role for each axis ("b"atch, "i"nput, "o"utput), and the kind of layer."""

    roles: str
    kind: str = "linear"


IN_OUT, OUT_IN = Layout("io"), Layout("oi")
EMBEDDING = Layout("io", "embedding")
_MATRICES = {"in_out": IN_OUT, "out_in": OUT_IN, "embedding": EMBEDDING}
_KINDS = [*_MATRICES, "conv_in_out", "conv_out_in"]


def conv_in_out(ndim: int) -> Layout:
    return Layout("i" * (ndim - 1) + "o", "conv")


def conv_out_in(ndim: int) -> Layout:
    return Layout("o" + "i" * (ndim - 1), "conv")


def check_layout(layout: LayoutOption, model: Model) -> None:
    if isinstance(layout, Mapping):
        # A misspelt key would silently leave a square weight the wrong way round.
        if unused := unused_keys(layout, model.weights, "`layout`"):
            raise no_match("`layout`", unused, (site.module for site in model.weights))
    elif layout not in (None, "in_out", "out_in"):
        raise ValueError(
            '`layout` must be "in_out", "out_in", or a dict from path patterns to '
            f"kinds or axes, got {layout!r}."
        )


def layout_of(site: Site, layout: LayoutOption) -> Layout:
    """The layout in which to adapt a weight."""
    found = stated(site, layout) or of_layer(site) or of_name(site)
    if found is None and len(site.shape) > 2:
        raise ValueError(
            f"The weight {site.path!r} has shape {site.shape} and no layer type, so "
            "nothing says which axes are its inputs. State them, as in "
            f'layout={{{site.module!r}: {{"in_axes": 0, "batch_axes": ()}}}}, give a '
            f"kind out of {_KINDS}, or leave it out with `targets` or `exclude`."
        )
    return found or OUT_IN


def stated(site: Site, layout: LayoutOption) -> Layout | None:
    """What the user's `layout` says of this weight."""
    if isinstance(layout, Mapping):
        entry = lookup(layout, site.aliases, None, "`layout`")
        try:
            return None if entry is None else _parse(entry, len(site.shape))
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"`layout` gives {entry!r} for {site.path!r}, of shape {site.shape}. "
                f"{error}"
            ) from None
    if layout is None or len(site.shape) != 2:
        return None
    return None if (of_layer(site) or of_name(site)) == EMBEDDING else _MATRICES[layout]


def _parse(entry: Any, ndim: int) -> Layout:
    if entry == "conv_in_out":
        return conv_in_out(ndim)
    if entry == "conv_out_in":
        return conv_out_in(ndim)
    if isinstance(entry, str):
        if entry not in _MATRICES:
            raise ValueError(f"The kinds are {_KINDS}.")
        if ndim != 2:
            raise ValueError('That is for matrices: give "in_axes" and "batch_axes".')
        return _MATRICES[entry]
    if not isinstance(entry, Mapping):
        entry = {"in_axes": entry}
    if "in_axes" not in entry or set(entry) - {"in_axes", "batch_axes"}:
        raise ValueError('A dict must have "in_axes", and may have "batch_axes".')
    return Layout(roles_from_axes(ndim, entry["in_axes"], entry.get("batch_axes", ())))


def of_name(site: Site) -> Layout | None:
    if len(site.shape) != 2:
        return None
    return {"kernel": IN_OUT, "embedding": EMBEDDING}.get(site.name)


def layer_type(site: Site) -> str | None:
    """The nearest library class of the layer, if it is one whose layout is known."""
    known = (cls for cls in library_classes(site.layer) if (cls, site.name) in _LAYERS)
    return next(known, None)


def of_layer(site: Site) -> Layout | None:
    """What the layer's type says. Extra leading axes are those of stacked layers."""
    if (cls := layer_type(site)) is None:
        return None
    roles, kind = _LAYERS[cls, site.name](site.layer)
    if len(roles) > len(site.shape) or not {"i", "o"} <= set(roles):
        return None
    return Layout(roles.rjust(len(site.shape), "b"), kind)


def _linear_general(layer: Any) -> Layout:
    return Layout("i" * len(layer.in_features) + "o" * len(layer.out_features))


def _conv_transpose(layer: Any) -> Layout:
    ndim = len(layer.kernel_shape)
    return (
        Layout("i" * (ndim - 2) + "oi") if layer.transpose_kernel else conv_in_out(ndim)
    )


def _einsum(layer: Any) -> Layout:
    operands, result = layer.einsum_str.replace(" ", "").split("->")
    x, kernel = operands.split(",")
    roles = ("o" if c not in x else "b" if c in result else "i" for c in kernel)
    return Layout("".join(roles))


_LAYERS = {
    ("equinox.Linear", "weight"): lambda _: OUT_IN,
    ("equinox.Embedding", "weight"): lambda _: EMBEDDING,
    ("equinox.Conv", "weight"): lambda m: conv_out_in(m.num_spatial_dims + 2),
    ("equinox.ConvTranspose", "weight"): lambda m: conv_out_in(m.num_spatial_dims + 2),
    ("equinox.GRUCell", "weight_ih"): lambda _: OUT_IN,
    ("equinox.GRUCell", "weight_hh"): lambda _: OUT_IN,
    ("equinox.LSTMCell", "weight_ih"): lambda _: OUT_IN,
    ("equinox.LSTMCell", "weight_hh"): lambda _: OUT_IN,
    ("flax.Linear", "kernel"): lambda _: IN_OUT,
    ("flax.Embed", "embedding"): lambda _: EMBEDDING,
    ("flax.LinearGeneral", "kernel"): _linear_general,
    ("flax.Conv", "kernel"): lambda m: conv_in_out(len(m.kernel_shape)),
    ("flax.ConvTranspose", "kernel"): _conv_transpose,
    ("flax.Einsum", "kernel"): _einsum,
}
