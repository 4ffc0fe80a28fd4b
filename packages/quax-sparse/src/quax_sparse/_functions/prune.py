"""Pruning a model's weights by magnitude."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import quax

from .._bcoo import BCOO
from .._index.arrays import is_traced

Model = TypeVar("Model")
Targets = str | Sequence[str] | Callable[[str, jax.Array | BCOO], bool] | None


@quax.sees_leaves
def prune(
    model: Model,
    sparsity: float,
    *,
    targets: Targets = None,
    scope: Literal["layer", "global"] = "layer",
) -> Model:
    """Replace a model's weights with planned `BCOO`s of their largest elements.

    Run the result under `quax.quaxify`, and train it with any optimiser: the kept
    values are its only leaves. Pruning a pruned model prunes it further.

    Args:
        model: Any pytree, such as an Equinox module or a dict of parameters.
        sparsity: The fraction of the weights' elements to drop, from 0 to 1. Among
            elements of equal magnitude the earlier ones are kept.
        targets: Which floating-point arrays to prune. By default, all with two or
            more axes. Else dotted paths, each matching a run of a leaf's path, such
            as `"layers.0"` or `"kernel"`; or a function of the path and the leaf.
        scope: `"layer"` drops that fraction of each weight. `"global"` drops the
            smallest elements of all the weights together.

    Raises:
        ValueError: If nothing matches, or a weight has a NaN.

    Examples:
        >>> import jax.numpy as jnp
        >>> from quax_sparse import prune
        >>> layer = {"weight": jnp.array([[1.0, -4.0], [3.0, 2.0]])}
        >>> prune(layer, 0.5)["weight"].todense()
        Array([[ 0., -4.],
               [ 3.,  0.]], dtype=float32)
    """
    if not 0 <= sparsity <= 1:
        raise ValueError(
            f"`sparsity` is the fraction to drop, from 0 to 1, but is {sparsity}."
        )
    if scope not in ("layer", "global"):
        raise ValueError(f'`scope` must be "layer" or "global", not {scope!r}.')
    is_value = lambda x: isinstance(x, quax.Value)
    keyed, tree = jax.tree.flatten_with_path(model, is_leaf=is_value)
    leaves = [leaf for _, leaf in keyed]
    paths = {
        i: jax.tree_util.keystr(path, simple=True, separator=".")
        for i, (path, leaf) in enumerate(keyed)
        if (eqx.is_array(leaf) or isinstance(leaf, BCOO))
        and jnp.issubdtype(leaf.dtype, jnp.inexact)
    }
    chosen = _choose(paths, leaves, targets)
    for group in [chosen] if scope == "global" else [[i] for i in chosen]:
        weights = [leaves[i] for i in group]
        entries = [_entries(paths[i], leaves[i]) for i in group]
        for i, weight in zip(group, _prune_together(weights, entries, sparsity)):
            leaves[i] = weight
    return jax.tree.unflatten(tree, leaves)


class _Entries(NamedTuple):
    """A weight's values in row-major order, and their offsets if it is sparse."""

    values: np.ndarray
    places: np.ndarray | None


def _choose(
    paths: dict[int, str], leaves: list[jax.Array | BCOO], targets: Targets
) -> list[int]:
    if callable(targets):
        groups = {"the function": [i for i in paths if targets(paths[i], leaves[i])]}
    else:
        matrices = [i for i in paths if leaves[i].ndim > 1]
        names = [targets] if isinstance(targets, str) else targets
        groups = {
            repr(name): [i for i in matrices if f".{name}." in f".{paths[i]}."]
            for name in names or ()
        }
        if not groups:
            groups = {"the targets": matrices if targets is None else []}
    for name, matches in groups.items():
        if not matches:
            listing = ", ".join(f"{p} {leaves[i].shape}" for i, p in paths.items())
            raise ValueError(
                f"There is nothing to prune: no weight matches {name}. The model's "
                f"floating-point arrays are: {listing or 'none'}."
            )
    return sorted({i for matches in groups.values() for i in matches})


def _prune_together(
    weights: list[jax.Array | BCOO], entries: list[_Entries], sparsity: float
) -> list[BCOO]:
    sizes = np.concatenate([np.abs(values).astype(np.float64) for values, _ in entries])
    total = sum(math.prod(weight.shape) for weight in weights)
    keep = _largest(sizes, total - round(sparsity * total))
    parts = np.split(keep, np.cumsum([len(values) for values, _ in entries])[:-1])
    pruned = []
    for (values, places), part, weight in zip(entries, parts, weights):
        kept = np.flatnonzero(part) if places is None else places[part]
        indices = np.stack(np.unravel_index(kept, weight.shape), axis=1)
        pruned.append(BCOO((values[part], indices), shape=weight.shape).plan())
    return pruned


def _entries(path: str, weight: jax.Array | BCOO) -> _Entries:
    if is_traced(*jax.tree.leaves(weight)):
        raise TypeError("`prune` needs to read the weights. Call it outside `jit`.")
    places = None
    if isinstance(weight, BCOO):
        coo = weight.to_scipy().tocoo()
        values = coo.data.astype(weight.dtype)
        places = np.ravel_multi_index(coo.coords, weight.shape)
    else:
        values = np.asarray(weight).ravel()
    if np.isnan(values).any():
        raise ValueError(f"Cannot rank the elements of {path}: some are NaN.")
    return _Entries(values, places)


def _largest(sizes: np.ndarray, count: int) -> np.ndarray:
    """A mask of exactly `count` of the largest sizes, or of all if there are fewer."""
    if not 0 < count < len(sizes):
        return np.full(len(sizes), count > 0)
    threshold = np.partition(sizes, -count)[-count]
    keep = sizes > threshold
    keep[np.flatnonzero(sizes == threshold)[: count - np.count_nonzero(keep)]] = True
    return keep
