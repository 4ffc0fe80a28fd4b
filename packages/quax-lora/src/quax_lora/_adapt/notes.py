"""Noticing that a base has changed since its adapter was put on it.

An optimiser that is given a whole model trains the base too, and the adapter alone is
then not the model. So each adapted tensor holds checksums of the frozen ones. A
trainable half holds what it needs of the base that `combine` puts it on.
"""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

import quax

from .._adapter import Adapter, Note, base_of, is_adapter, root_of
from .._base.checksum import Checksum, checksum
from .._base.value import replace
from .._model.sites import Model, Site, different_starts
from .._quantised import QuantisedArray
from .ties import shared

Checksums = Mapping[str, list[Checksum]]
Pairs = Mapping[str, list[tuple[Checksum, Checksum]]]


def noted(model: Any, *, is_new: bool) -> Any:
    """The model, with a note of its base as it is now.

    Args:
        model: An adapted model.
        is_new: False for an adapter that may have been trained. Its note of the batch
            statistics stays, since training moves those in the frozen half.
    """
    # `combine` is traced in every training step, where a note would be of no use.
    if not is_new and _is_traced(model):
        return model
    tree = Model(model)
    if _is_traced([base_of(x.leaf) for x in tree.sites]):
        return model
    adapted = [site for site in tree.sites if is_adapter(site.leaf)]
    parameters = _checksums(tree, reread=is_new)
    if is_new:
        known = ((x.name, own) for x, own in _statistics(tree).items() if own)
        statistics = frozenset(
            (name, own.shape, each)
            for name, own in known
            for each in enumerate(own.hashes)
        )
    else:
        statistics = _noted_statistics(tree)
    hashes = [[x.hashes for x in own] for own in parameters.values()]
    unadapted = (x for x in tree.sites if not isinstance(x.leaf, Adapter))
    groups = shared(x for x in unadapted if x.is_weight)
    ties = tuple((x.path, first.path) for first, *others in groups for x in others)
    content = repr((hashes, ties)).encode()
    digest = int.from_bytes(hashlib.sha256(content).digest()[:8])
    return tree.with_leaves(
        {
            x: replace(x.leaf, note=Note(x.path, parameters, digest, ties, statistics))
            for x in adapted
        }
    )


def _is_traced(tree: Any) -> bool:
    return any(isinstance(x, Tracer) for x in jax.tree.leaves(tree))


def _checksums(tree: Model, reread: bool) -> Checksums:
    def of(site: Site) -> list[Checksum]:
        arrays = jax.tree.leaves(base_of(site.leaf))
        return [own for x in arrays if (own := checksum(x, reread))]

    return {site.path: of(site) for site in tree.sites if site.is_parameter}


def _statistics(tree: Model) -> dict[Site, Checksum | None]:
    return {x: checksum(x.leaf) for x in tree.sites if x.is_statistic and x.is_float}


def _noted_statistics(tree: Model) -> frozenset[Any]:
    notes = {x.note.statistics for x in tree.leaves if is_adapter(x)}
    return next(iter(notes)) if len(notes) == 1 else frozenset().union(*notes)


def _have_moved(tree: Model) -> dict[Site, bool | None]:
    """Whether each batch statistic differs from the base's. None if we cannot tell."""
    before = _noted_statistics(tree)
    shapes = {(name, shape) for name, shape, _ in before}

    def has_moved(name: str, own: Checksum | None) -> bool | None:
        if own is None or own.kind is None or (name, own.shape) not in shapes:
            return None
        return (name, own.shape, (own.kind, own.hashes[own.kind])) not in before

    return {x: has_moved(x.name, own) for x, own in _statistics(tree).items()}


def moved_statistics(tree: Model) -> list[Site]:
    """The batch statistics that are not known to be those of the base."""
    return [x for x, has_moved in _have_moved(tree).items() if has_moved is not False]


def check_statistics(model: Any) -> None:
    """Raise an error if the model without its adapter would not be the base."""
    leaves = jax.tree.leaves(model, is_leaf=quax.is_value)
    if not any(is_adapter(x) and x.note.statistics for x in leaves):
        return
    for site, has_moved in _have_moved(Model(model)).items():
        if has_moved:
            raise ValueError(
                f"`unload` got a model whose batch statistic {site.path!r} has changed "
                "since it was adapted, and cannot give back the base's own. Use the "
                "base that you gave to `loraify`, or `partition(model)[1]` for the "
                "base with the statistics as they are now."
            )


def with_needs(half: Any, model: Any) -> Any:
    """The trainable half of `model`, with a note of what it needs of a base."""
    tree, own = Model(model), Model(half)
    quantised = frozenset(_formats(tree).items())
    has_moved = any(_have_moved(tree).values())
    if not quantised and not has_moved:
        return half

    def with_note(site: Site) -> Any:
        note = dataclasses.replace(
            site.leaf.note,
            path=site.path,
            has_moved_statistics=has_moved,
            quantised=quantised,
        )
        return replace(site.leaf, note=note)

    return own.with_leaves({x: with_note(x) for x in own.sites})


def _formats(tree: Model) -> dict[str, str]:
    roots = {site.path: root_of(site.leaf) for site in tree.sites}
    return {
        path: f"{x.format} along axis {x.axis}"
        for path, x in roots.items()
        if isinstance(x, QuantisedArray)
    }


def needs_met(model: Any) -> Any:
    """A model that was just combined, whose base must have what `with_needs` noted."""
    leaves = jax.tree.leaves(model, is_leaf=quax.is_value)
    notes = [x.note for x in leaves if is_adapter(x)]
    if not any(x.quantised or x.has_moved_statistics for x in notes):
        return model
    tree = Model(model)
    if any(x.has_moved_statistics for x in notes) and (
        set(_have_moved(tree).values()) == {False}
    ):
        raise ValueError(
            "`combine` got an adapter whose model had updated its batch statistics, "
            "and a base that has the original ones. Pass the frozen half from "
            "`partition`. `save_adapter` and `load_adapter` carry the statistics too."
        )
    adapted = [site for site in tree.sites if is_adapter(site.leaf)]
    # Inside `quaxify` a quantised weight is a tracer like any other.
    if not any(map(quax.is_lifting, (x.leaf for x in adapted))):
        _check_quantised(tree, adapted)
    return tree.with_leaves(
        {
            x: replace(x.leaf, note=Note(statistics=x.leaf.note.statistics))
            for x in adapted
        }
    )


def _check_quantised(tree: Model, adapted: list[Site]) -> None:
    formats, paths = _formats(tree), {site.path for site in tree.sites}
    needs = {
        (x.leaf.note.quantised, *different_starts(x.leaf.note.path, x.path))
        for x in adapted
    }
    for quantised, old, new in needs:
        wanted = {
            new + x.removeprefix(old): how for x, how in quantised if x.startswith(old)
        }
        for path in sorted(paths & wanted.keys()):
            if formats.get(path) != wanted[path]:
                raise ValueError(
                    f"`combine` got an adapter of a base whose {path!r} is quantised "
                    f"to {wanted[path]}, and a base in which it is not. Pass the "
                    "frozen half from `partition`, or `quantise` the base alike."
                )


def check_base(model: Any, caller: str) -> None:
    """Raise an error if something has moved a frozen parameter."""
    is_adapted = any(map(is_adapter, jax.tree.leaves(model, is_leaf=quax.is_value)))
    if not is_adapted or _is_traced(model):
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
