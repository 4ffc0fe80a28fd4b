"""Noticing that a base has changed since its adapter was put on it.

An optimiser that is given a whole model trains the base too, and the adapter alone is
then not the model. So each adapted tensor holds checksums of the frozen ones.
"""

import collections
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

import quax

from .._adapter import Note, base_of, is_adapter
from .._base.checksum import Checksum, checksum
from .._base.value import replace
from .._model.sites import Model, Site, different_starts

Checksums = Mapping[str, list[Checksum]]
Pairs = Mapping[str, list[tuple[Checksum, Checksum]]]

# `jit` takes all notes for equal, so its result may hold that of the model for which
# it was traced. The latest bases are therefore accepted whatever the note says.
_recent: collections.deque[Checksums] = collections.deque(maxlen=16)


def noted(model: Any, *, is_new: bool) -> Any:
    """The model, with a note of its base as it is now.

    Args:
        model: An adapted model.
        is_new: False for an adapter that may have been trained. Its note of the batch
            statistics stays, since training moves those in the frozen half.
    """
    if any(isinstance(x, Tracer) for x in jax.tree.leaves(model)):
        return model
    tree = Model(model)
    parameters = _checksums(tree, reread=is_new)
    if parameters not in _recent:
        _recent.append(parameters)
    statistics = frozenset(_key(x) for x in tree.sites if is_new and x.is_statistic)

    def with_note(site: Site) -> Any:
        own = statistics if is_new else site.leaf.note.statistics
        return replace(site.leaf, note=Note(site.path, parameters, own))

    return tree.with_leaves({x: with_note(x) for x in tree.sites if is_adapter(x.leaf)})


def _checksums(tree: Model, reread: bool) -> Checksums:
    def of(site: Site) -> list[Checksum]:
        arrays = jax.tree.leaves(base_of(site.leaf))
        return [own for x in arrays if (own := checksum(x, reread))]

    return {site.path: of(site) for site in tree.sites if site.is_parameter}


def _key(statistic: Site) -> Any:
    own = checksum(statistic.leaf)
    return own and (statistic.name, own.hashes)


def moved_statistics(tree: Model) -> list[Site]:
    """The batch statistics that are not known to be those of the base."""
    notes = {x.note.statistics for x in tree.leaves if is_adapter(x)}
    before = frozenset().union(*notes)
    statistics = (x for x in tree.sites if x.is_statistic and x.is_float)
    return [x for x in statistics if _key(x) not in before]


def check_base(model: Any, caller: str) -> None:
    """Raise an error if something has moved a frozen parameter."""
    is_adapted = any(map(is_adapter, jax.tree.leaves(model, is_leaf=quax.is_value)))
    if not is_adapted or any(isinstance(x, Tracer) for x in jax.tree.leaves(model)):
        return
    tree = Model(model)
    adapted = [site for site in tree.sites if is_adapter(site.leaf)]
    # This may be a part of the noted model, or hold several, so match the paths up.
    notes = {
        (id(x.leaf.note.parameters), *different_starts(x.leaf.note.path, x.path)): x
        for x in adapted
        if x.leaf.note.parameters
    }
    now = _checksums(tree, reread=True) if notes else {}
    for (_, old, new), site in notes.items():
        own = site.leaf.note.parameters
        pairs = _paired(own, now, old, new)
        if not (moved := _moved(pairs)):
            continue
        others = (x for x in _recent if _shapes(x) == _shapes(own))
        if any(not _moved(_paired(x, now, old, new)) for x in others):
            continue
        if _is_same_model([pair for x in adapted for pair in pairs.get(x.path, [])]):
            more = f" and {len(moved) - 1} more have" if moved[1:] else " has"
            raise ValueError(
                f"`{caller}` got a model whose frozen tensor {moved[0]!r}{more} "
                "changed since it was adapted, so the adapter alone is not this model. "
                "Give the optimiser the trainable half from `partition`, or wrap it in "
                "`freeze`; change the base only before `loraify`. To keep this model, "
                "use `merge` or `save_merged`."
            )


def _paired(before: Checksums, now: Checksums, old: str, new: str) -> Pairs:
    """Each tensor's checksums then and now. Paths began with `old`, now `new`."""
    paths = {new + x.removeprefix(old): x for x in before if x.startswith(old)}
    return {
        path: list(zip(before[was], now[path]))
        for path, was in paths.items()
        if path in now and len(before[was]) == len(now[path])
    }


def _moved(pairs: Pairs) -> list[str]:
    return [path for path, own in pairs.items() if any(x.has_become(y) for x, y in own)]


def _shapes(checksums: Checksums) -> Any:
    return {path: [x.shape for x in own] for path, own in checksums.items()}


def _is_same_model(adapted: list[tuple[Checksum, Checksum]]) -> bool:
    """Whether the adapted tensors' bases still resemble what they were.

    They have no gradient, so an optimiser only shrinks them, or adds noise. Where they
    are something else, the pytree was refilled, as with gradients or from a checkpoint,
    and its note is about another base.
    """
    pairs = [(x.sums, y.sums) for x, y in adapted if len(x.sums) == len(y.sums) > 0]
    if not pairs:
        return True
    before, now = (np.concatenate(sums) for sums in zip(*pairs))
    varying = [np.concatenate([x - np.mean(x) for x in sums]) for sums in zip(*pairs)]
    if varying[0].any():
        before, now = varying
    if not before.any():
        return not now.any()
    return not before @ now <= np.linalg.norm(before) * np.linalg.norm(now) / 2
