"""What an adapter's file notes of its base: how it was quantised, and adapted before.

Either changes what the adapter was trained to correct, and PEFT's format has no place
for them. Axes and indices are in torch's order, so that they hold for a port too.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import quax

from .._adapt.encode import quantised
from .._adapt.ties import identity
from .._adapter import Adapter, base_of, depth, root_of, with_root
from .._base.types import Weight
from .._model.sites import Model, Site
from .._quantised import QuantisedArray, block_axis
from .names import Names, torch_key
from .processes import entries
from .storage import AdapterError
from .tensors import Entry, Quantisation, Record, Rename, torch_axes

# How many of an earlier adapter's tensors to note an entry of.
_ENTRIES = 8


def quantisation(tree: Model, rename: Rename) -> dict[str, Quantisation]:
    """For each quantised weight, what it takes to quantise it again."""
    return {torch_key(x, rename): how for x in tree.weights if (how := _how(x))}


def _how(site: Site) -> Quantisation | None:
    if not isinstance(root := root_of(site.leaf), QuantisedArray):
        return None
    order = torch_axes(site)
    # One that was rearranged after it was quantised cannot be made again.
    axis = None if root.pending else order.index(block_axis(root))
    return Quantisation(format=root.format, axis=axis, shape=_shape(site))


def _shape(site: Site) -> list[int]:
    shape = quax.typeof(root_of(site.leaf)).shape
    return [shape[axis] for axis in torch_axes(site)]


def quantised_as(record: Record, names: Names, path: Path) -> dict[Site, Weight]:
    """The leaves with which a model is quantised as the adapter's base was."""
    changes, wanted, made = {}, set(), {}
    for key, how in record.quantised.items():
        site = names.tensor(key)
        problem = f"{path} was trained with {key} quantised to {how['format']}, and "
        if site is None or _shape(site) != how["shape"]:
            raise AdapterError(
                f"{problem}the model has no such tensor {tuple(how['shape'])}. "
                "Check that this is the adapter's base, or map its names with `rename`."
            )
        wanted.add(site)
        if _how(site) == how:
            continue
        # An earlier adapter that is merged already would be rounded with the weights.
        is_merged = record.earlier is not None and not depth(names.tree.leaves)
        if quax.is_value(root_of(site.leaf)) or how["axis"] is None or is_merged:
            raise AdapterError(
                f"{problem}{site.path!r} is stored in another way. Pass the original "
                "weights, or the very base that the adapter was trained on."
            )
        how_made = how["format"], torch_axes(site)[how["axis"]]
        own = identity(root_of(site.leaf)), how_made  # Tied tensors stay one array.
        if own not in made:
            made[own] = quantised(site, *how_made)
        changes[site] = with_root(site.leaf, made[own])
    more = [x for x in names.tree.weights if _how(x) and x not in wanted]
    if wanted and more:
        raise AdapterError(
            f"{path} was trained on a base in which {more[0].path!r} was not "
            "quantised. Pass the original weights: loading quantises them as they were."
        )
    return changes


def earlier_adapter(tree: Model, rename: Rename) -> dict[str, Entry] | None:
    """If the adapter lies on another, some entries by which to know that one."""
    if depth(tree.leaves) < 2:
        return None
    return dict(itertools.islice(_most_changed(tree, rename), _ENTRIES))


def _most_changed(tree: Model, rename: Rename) -> Iterator[tuple[str, Entry]]:
    for site in tree.parameters():
        base, root = base_of(site.leaf), root_of(site.leaf)
        if isinstance(base, Adapter) and base.shape == root.shape:
            after = _flat(site, base)
            change = np.nan_to_num(np.abs(after - _flat(site, root)), posinf=0)
            if change.any():
                index = int(change.argmax())
                value, most = float(after[index]), float(change[index])
                yield (
                    torch_key(site, rename),
                    Entry(index=index, value=value, change=most),
                )


def _flat(site: Site, x: Weight) -> np.ndarray:
    tensor = entries(x, jnp.float32)
    return tensor.astype(np.float32).transpose(torch_axes(site)).ravel()


def check_earlier_adapter(record: Record, names: Names, path: Path) -> None:
    """The model must have the adapter that this one was put on, merged or not."""
    if record.earlier is None and depth(names.tree.leaves):
        raise ValueError(
            "`load_adapter` takes the base model, and this one is already adapted. "
            "Call `unload` or `merge` first."
        )
    for key, entry in (record.earlier or {}).items():
        if (site := names.tensor(key)) is not None:
            own, index = _flat(site, site.leaf), entry["index"]
            tolerance = entry["change"] / 8
            if 0 <= index < own.size and abs(own[index] - entry["value"]) <= tolerance:
                continue
        raise AdapterError(
            f"{path} was trained on top of another adapter, which the model lacks at "
            f"{key}. Load that one first, and then this one onto the result."
        )
