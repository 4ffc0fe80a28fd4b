"""Which axes of a weight are its inputs."""

import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from .._array import roles_from_axes
from .._base.types import PyTree
from .patterns import Patterns, no_match
from .sites import Model, Site, enclosing, library_classes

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


def checked_layout(layout: LayoutOption, model: Model) -> LayoutOption:
    """The user's option, in the form that the functions here take."""
    if isinstance(layout, Mapping):
        layout = Patterns(layout, "`layout`")
        # A misspelt key would silently leave a square weight the wrong way round.
        if unused := layout.unused(model.weights):
            raise no_match("`layout`", unused, (site.module for site in model.weights))
    elif layout not in (None, "in_out", "out_in"):
        raise ValueError(
            '`layout` must be "in_out", "out_in", or a dict from path patterns to '
            f"kinds or axes, got {layout!r}."
        )
    return layout


def known_layout(
    site: Site,
    layout: LayoutOption = None,
    saved: Layout | None = None,
    fits: Callable[[Layout], bool] = lambda _: True,
) -> Layout | None:
    """A weight's layout, if more than a convention tells it.

    Adapting, quantising, saving and loading all ask here, so that they agree.

    Args:
        site: The weight.
        layout: The user's option, which comes first.
        saved: The layout that a file of ours notes for it.
        fits: Rules out layouts, such as those in which a file's factors do not fit.
    """
    # The bias beside an embedding may be that of a head which is tied to it.
    named = [EMBEDDING] if of_name(site) == EMBEDDING else []
    sources = stated(site, layout), saved, of_layer(site), *named, of_siblings(site)
    return next((x for x in sources if x is not None and fits(x)), None)


def layout_of(site: Site, layout: LayoutOption) -> Layout:
    """The layout in which to adapt a weight."""
    found = known_layout(site, layout)
    if found is None and len(site.shape) > 2:
        raise ValueError(
            f"The weight {site.path!r} has shape {site.shape} and no layer type, so "
            "nothing says which axes are its inputs. State them, as in "
            f'layout={{{site.module!r}: {{"in_axes": 0, "batch_axes": ()}}}}, give a '
            f"kind out of {_KINDS}, or leave it out with `targets` or `exclude`."
        )
    return found or _usual(site)


def _usual(site: Site) -> Layout:
    """The layout of a matrix of which only the name is known."""
    return of_name(site) or OUT_IN


def check_not_only_squares_turn(sites: list[Site], layout: LayoutOption) -> None:
    """Ask for `layout` if siblings overrule the names of square matrices alone.

    A checkpoint of leaves holds no layouts, and may come from a release that went by
    names. Any other matrix's factors then fail to fit, but a square one's fit either
    way round, and would give the transposed update.
    """
    turned = [
        site
        for site in sites
        if len(site.shape) == 2 and not (stated(site, layout) or of_layer(site))
        if layout_of(site, layout) != _usual(site)
    ]
    if turned and all(site.shape[0] == site.shape[1] for site in turned):
        site = turned[0]
        right, usual = name_of(layout_of(site, layout)), name_of(_usual(site))
        raise ValueError(
            f"The weight {site.path!r} is square, and its name and the `c_attn` beside "
            f'it disagree on which axis is its inputs. Pass layout="{right}", as '
            f'`c_attn` is stored, or layout="{usual}" to restore a checkpoint that '
            "was made with no `layout`."
        )


def name_of(layout: Layout) -> str:
    """What the option `layout` calls this layout of a matrix."""
    return next(name for name, known in _MATRICES.items() if known == layout)


def stated(site: Site, layout: LayoutOption) -> Layout | None:
    """What the user's `layout` says of this weight."""
    if isinstance(layout, Patterns):
        entry = layout.lookup(site.aliases, None)
        try:
            return None if entry is None else _parse(entry, len(site.shape))
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"`layout` gives {entry!r} for {site.path!r}, of shape {site.shape}. "
                f"{error}"
            ) from None
    if not isinstance(layout, str) or len(site.shape) != 2:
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
    """What the layer's type says. Extra axes are those of stacked layers."""
    if (facts := site.facts) and len(facts.roles) == len(site.shape) > 0:
        is_own_kind = facts.kind in ("embedding", "conv")
        return Layout(facts.roles, facts.kind if is_own_kind else "linear")
    if (cls := layer_type(site)) is None:
        return None
    roles, kind = _LAYERS[cls, site.name](site.layer)
    if len(roles) > len(site.shape) or not {"i", "o"} <= set(roles):
        return None
    places = iter(roles)
    stacked = _stacked_axes(site, len(site.shape) - len(roles))
    axes = range(len(site.shape))
    return Layout("".join("b" if i in stacked else next(places) for i in axes), kind)


def _stacked_axes(site: Site, count: int) -> tuple[int, ...]:
    """The axes that `vmap` or `scan` added to a weight. If unknown, the first."""
    if not count:
        return ()
    fitting = _possible_stacked_axes(site)
    # With as many layers as features several fit, but neighbours are stacked alike.
    for other in _nearest_first(site) if len(fitting) > 1 else ():
        theirs = _possible_stacked_axes(other) if layer_type(other) else []
        fitting = [
            axes
            for axes in fitting
            if axes in theirs and all(other.shape[i] == site.shape[i] for i in axes)
        ] or fitting
    return fitting[0] if fitting else tuple(range(count))


def _nearest_first(site: Site) -> list[Site]:
    """The model's weights, by how many modules enclose both them and this one."""
    own = set(enclosing(site.path))
    return sorted(site.model.weights, key=lambda x: -len(own & {*enclosing(x.path)}))


def _possible_stacked_axes(site: Site) -> list[tuple[int, ...]]:
    """Each choice of axes that leaves one layer's weight, and suits the bias too."""
    shape, single = site.shape, _single_shape(site)
    if single is None or len(single) > len(shape):
        return []
    fitting = [
        axes
        for axes in itertools.combinations(range(len(shape)), len(shape) - len(single))
        if tuple(n for i, n in enumerate(shape) if i not in axes) == single
    ]
    if (bias := site.bias) is None:
        return fitting
    return [
        axes
        for axes in fitting
        if all(bias.shape[i : i + 1] == (shape[i],) for i in axes)
    ] or fitting


def _single_shape(site: Site) -> tuple[int, ...] | None:
    """The shape of the weight in one layer, from the sizes that the layer keeps."""
    m = site.layer
    if hasattr(m, "kernel_shape"):
        return tuple(m.kernel_shape)
    if hasattr(m, "num_embeddings"):
        return m.num_embeddings, getattr(m, "features", None) or m.embedding_size
    if hasattr(m, "in_channels"):
        return m.out_channels, m.in_channels // m.groups, *m.kernel_size
    if not hasattr(m, "in_features"):
        return None
    inputs, outputs = (
        n if isinstance(n, tuple) else (1 if n == "scalar" else n,)
        for n in (m.in_features, m.out_features)
    )
    return inputs + outputs if site.name == "kernel" else outputs + inputs


def of_siblings(site: Site) -> Layout | None:
    """What the shapes of the tensors around a linear layer's weight leave possible."""
    if len(site.shape) == 2:
        return _of_matrix_bias(site) or _of_c_attn(site)
    if site.name != "kernel":
        return None
    return _of_attention(site) or _of_kernel_bias(site)


def hints(site: Site) -> set[Layout]:
    """The layouts that a square matrix probably has, by the conventions around it."""
    if site.name == "w" and re.fullmatch(r"(.*\.)?linear(_\d+)?", site.parent):
        return {IN_OUT}  # Haiku's names.
    alike = (
        other
        for other in site.model.siblings(site)
        if other.name == site.name and len(other.shape) == 2
    )
    return set(filter(None, map(_of_matrix_bias, alike)))


def _of_matrix_bias(site: Site) -> Layout | None:
    rows, columns = site.shape
    if rows == columns or (bias := site.bias) is None:
        return None
    if bias.shape not in ((rows,), (columns,)):
        return None
    return OUT_IN if bias.shape == (rows,) else IN_OUT


def _of_c_attn(site: Site) -> Layout | None:
    """Ports of GPT-2 store its matrices either way round, but all of them alike.

    `c_attn` joins the projections of attention, so its longer axis is its outputs.
    """
    module, _, name = site.parent.rpartition(".")
    if name not in ("c_attn", "c_fc", "c_proj", "q_attn"):
        return None
    for beside in (module,), (module.rpartition(".")[0], "attn"):
        joined = site.model.at(*beside, "c_attn", site.name)
        if joined and len(set(joined.shape)) == len(joined.shape) == 2:
            return IN_OUT if joined.shape[0] < joined.shape[1] else OUT_IN
    return None


def _of_attention(site: Site) -> Layout | None:
    """The attention layers of Linen and Keras, which give the heads an axis.

    A query's kernel is (features, heads, size), and the output's (heads, size,
    features).
    """
    block, _, name = site.parent.rpartition(".")
    outputs = ("out", "attention_output")
    query, value, *outs = (
        site.model.at(block, part, "kernel") for part in ("query", "value", *outputs)
    )
    out = outs[0] or outs[1]
    if name not in ("query", "key", "value", *outputs) or not (query and value and out):
        return None
    stacked = site.shape[:-3]
    if any(x.shape[:-3] != stacked or len(x.shape) < 3 for x in (query, value, out)):
        return None
    if out.shape[-3:-1] != (query.shape[-2], value.shape[-1]):
        return None
    # Stacked layers with no heads fit too, if there are as many of them as features.
    if query.shape[-3] == query.shape[-2] and not (
        out.bias and len(out.bias.shape) == len(stacked) + 1
    ):
        return None
    return Layout("b" * len(stacked) + ("iio" if name in outputs else "ioo"))


def _of_kernel_bias(site: Site) -> Layout | None:
    """A kernel's bias has the axes of its outputs, and those of stacked layers."""
    shape, ndim = site.shape, len(site.shape)
    # A bias of one axis fits a convolution as well as a layer of several inputs.
    if (bias := site.bias) is None or len(bias.shape) < 2:
        return None
    inputs = ndim - len(bias.shape)
    fitting = [
        ("b" * stacked + "i" * inputs).ljust(ndim, "o")
        for stacked in range(len(bias.shape))
        if bias.shape == shape[:stacked] + shape[stacked + inputs :]
    ]
    # Layers stacked on axis 1 have the bias (outputs, layers).
    elsewhere = ndim == 3 and bias.shape == (shape[2], shape[1])
    if len(fitting) != 1 or elsewhere or inputs != 1:
        return None
    return Layout(fitting[0])


def _linear_general(layer: PyTree) -> Layout:
    return Layout("i" * len(layer.in_features) + "o" * len(layer.out_features))


def _conv_transpose(layer: PyTree) -> Layout:
    ndim = len(layer.kernel_shape)
    return (
        Layout("i" * (ndim - 2) + "oi") if layer.transpose_kernel else conv_in_out(ndim)
    )


def _einsum(layer: PyTree) -> Layout:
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
