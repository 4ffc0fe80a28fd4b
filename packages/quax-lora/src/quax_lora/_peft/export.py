"""One adapted weight, in the form in which PEFT would hold it."""

from typing import NamedTuple

from .._array import as_lora, roles_of
from .._model import families
from .._model.kinds import is_outside_layers, is_table, may_be_embedding
from .._model.layout import (
    EMBEDDING,
    IN_OUT,
    OUT_IN,
    Layout,
    hints,
    known_layout,
    layer_type,
    name_of,
    of_layer,
)
from .._model.origin import LAYER_KINDS, Origin
from .._model.sites import Site
from .processes import on_host
from .tensors import Tensors, key_ending, swapped, to_file

_EXPERT_LAYOUTS = Layout("bio"), Layout("boi")
_NOT_AS_PARAMETER = (
    "it adapts experts and routers only without DoRA or dropout, and on (out, in) "
    "matrices. Use `save_merged`"
)


class Export(NamedTuple):
    """The arrays of one LoraArray in the file's shapes, and how to read them."""

    site: Site
    arrays: Tensors
    layout: Layout
    is_embedding: bool = False
    # Whether PEFT reaches it through `target_parameters`.
    is_parameter: bool = False
    # Why PEFT may not compute what we do, and the remedy.
    doubt: str | None = None

    def keyed(self) -> Tensors:
        return {key_ending(k, self.is_embedding): x for k, x in self.arrays.items()}


def export(module: str, site: Site, allow_parameters: bool) -> Export:
    w = as_lora(site.leaf)
    layout = Layout(roles_of(w), "embedding" if w.kind == "rows" else w.kind)
    arrays = {
        name: to_file(name, on_host(array), site.shape, layout, w.rank)
        for name, array in (("a", w.a), ("b", w.b), ("magnitude", w.magnitude))
        if array is not None
    }
    result = Export(site, arrays, layout, layout.kind == "embedding")
    if site.origin:
        return _of_torch(result, site.origin, allow_parameters)
    if w.tie and layout == EMBEDDING and not is_table(site):
        return _as_tied_head(result)
    is_matrix = layout in (IN_OUT, OUT_IN)
    if is_matrix and families.is_embedding(module, site):
        return _as_embedding(result)
    if is_outside_layers(site):
        is_experts = families.is_experts(site) and layout in _EXPERT_LAYOUTS
        is_known = is_experts or (families.is_router(site) and layout == OUT_IN)
        if is_known and allow_parameters:
            return result._replace(is_parameter=True)
        if is_known:
            return result._replace(doubt=_NOT_AS_PARAMETER)
        if module == site.path or site.name == "weight":
            return result._replace(
                doubt="it adapts a layer's call, and no layer is called with these. "
                "Leave them out with `exclude`, or use `save_merged`"
            )
    groups = getattr(
        site.layer, "groups", getattr(site.layer, "feature_group_count", 1)
    )
    if "b" in layout.roles or groups != 1 or "Transpose" in (layer_type(site) or ""):
        return result._replace(
            doubt="it has no stacked layers, and holds grouped and transposed "
            "convolutions in another way. Use `save_merged`"
        )
    return _as_linear(result) if is_matrix and not of_layer(site) else result


def _of_torch(x: Export, origin: Origin, allow_parameters: bool) -> Export:
    """A weight of `from_torch`'s params, of which nothing need be guessed."""
    name, own = x.site.torch_name, of_layer(x.site)
    kind = origin.tensors[name].kind
    if why := origin.obstacle(name):
        remedy = "Leave them out with `exclude`, or use `save_merged`"
        return x._replace(doubt=f"{why}. {remedy}")
    if kind not in LAYER_KINDS:
        is_supported = allow_parameters and x.layout == own
        return x._replace(
            is_parameter=is_supported, doubt=None if is_supported else _NOT_AS_PARAMETER
        )
    if x.layout == own:
        return x
    if x.layout == EMBEDDING and own == OUT_IN:
        return _as_tied_head(x)
    if x.layout in (IN_OUT, OUT_IN):
        return _as_embedding(x) if kind == "embedding" else _as_linear(x)
    return x._replace(doubt="they were adapted along other axes. Leave out `layout`")


def _as_embedding(x: Export) -> Export:
    """PEFT would ignore a linear layer's keys on an embedding."""
    if x.layout == OUT_IN and "magnitude" in x.arrays:
        raise ValueError(
            f"{x.site.path!r} is named as an embedding but was adapted as a linear "
            "layer, and DoRA differs between the two. Adapt it with "
            f'layout={{{x.site.module!r}: "embedding"}}, `rename` it, or use '
            "`save_merged`."
        )
    arrays = swapped(x.arrays) if x.layout == OUT_IN else x.arrays
    return x._replace(arrays=arrays, is_embedding=True)


def _as_tied_head(x: Export) -> Export:
    """A head has its embedding's adapter, whose factors swap places for it."""
    if "magnitude" in x.arrays:
        raise ValueError(
            f"{x.site.path!r} is tied to an embedding, and PEFT's format cannot tie "
            "DoRA, whose norms differ between the two. Use `save_merged`."
        )
    return x._replace(arrays=swapped(x.arrays), layout=OUT_IN, is_embedding=False)


def _as_linear(x: Export) -> Export:
    """PEFT takes a matrix as the model stores it, whatever `layout` was stated."""
    site, other = x.site, IN_OUT if x.layout == OUT_IN else OUT_IN
    name = name_of(other)
    if (known := known_layout(site)) == other:
        if "magnitude" in x.arrays:
            raise ValueError(
                f"{site.path!r} was adapted the other way round than the shapes beside "
                "it show, so its DoRA takes other norms than PEFT's. Adapt it with "
                f'layout={{{site.module!r}: "{name}"}}, or use `save_merged`.'
            )
        # The update is the same matrix if its factors swap places.
        return x._replace(arrays=swapped(x.arrays), layout=other)
    if known is None and site.shape[0] == site.shape[1] and hints(site) == {other}:
        return x._replace(
            doubt="they were adapted the other way round than the layers beside them "
            f'are stored, and would be transposed. Adapt them with layout="{name}"'
        )
    if site.name != "kernel" and may_be_embedding(site):
        return x._replace(
            doubt="they are saved as linear layers, but named like embeddings. If they "
            'are embeddings, adapt them with layout={name: "embedding"}'
        )
    return x
