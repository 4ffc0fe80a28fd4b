"""Noticing that a base has changed since its adapter was put on it.

An optimiser that is given a whole model trains the base too, and the adapter alone is
then not the model. So each part of an adapter holds a `Note` of the base. `noted`
writes it, `recalled` reads it, and the rest of this file compares it with the model.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax.core import Tracer

import quax

from .._adapter import Note, base_of, is_adapter, root_of, with_root
from .._base.checksum import Checksum, checksum
from .._base.types import PyTree, T, Weight
from .._base.value import refuse_if, replace
from .._model.disguised import on_value
from .._model.sites import Model, Site, different_starts
from .._quantised import QuantisedArray


def noted(
    model: PyTree, ties: Mapping[str, str] | None = None, *, is_new: bool = False
) -> PyTree:
    """The model, with a note of its base as it is now.

    Args:
        model: An adapted model.
        ties: Those of its base. By default the ones that were noted before.
        is_new: False for an adapter that may have been trained. Its note of the batch
            statistics stays, since training moves those in the frozen half.
    """
    tree = Model(model)
    before = recalled(tree)
    ties = before.ties if ties is None else ties
    checksums, parameters, statistics = {}, [], []
    for site in _frozen_sites(tree):
        own = _checksums(site, is_new) if is_new or site.is_parameter else None
        if own is None and not is_new:
            own = (before.checksums or {}).get(site.full_path)
        if own is not None:
            checksums[site.full_path] = own
            hashes = [x.hashes for x in own]
            if site.is_parameter:
                parameters.append((hashes, site.full_path in ties))
            else:
                statistics.append((hashes, False))
    has_seen_base = is_known([base_of(x.leaf) for x in tree.sites])
    note = Note(
        checksums=checksums,
        ties=ties,
        digest=_digest(parameters) if has_seen_base else None,
        statistics=_digest(statistics) if statistics else None,
    )
    return tree.with_leaves(
        {
            x: replace(x.leaf, note=dataclasses.replace(note, path=x.full_path))
            for x in tree.sites
            if is_adapter(x.leaf)
        }
    )


def recalled(tree: Model, among: Callable[[object], bool] = is_adapter) -> Note:
    """What a model's notes say, by the paths that it has now.

    It may be a part of the model that was noted, or hold several.
    """
    # One site for each note, by where its model was and where that is now.
    notes = {
        (id(x.leaf.note.checksums), *different_starts(x.leaf.note.path, x.full_path)): x
        for x in tree.sites
        if among(x.leaf) and x.leaf.note.checksums is not None
    }
    checksums, ties, quantised = {}, {}, {}
    for (_, old, new), site in notes.items():
        note = site.leaf.note
        checksums |= _relocated(note.checksums, old, new)
        quantised |= _relocated(dict(note.quantised), old, new)
        for path, first in _relocated(note.ties, old, new).items():
            if first.startswith(old):
                ties[path] = new + first.removeprefix(old)
    return Note(
        checksums=checksums if notes else None,
        ties=ties,
        quantised=frozenset(quantised.items()),
    )


def _relocated(by_path: Mapping[str, T], old: str, new: str) -> dict[str, T]:
    """The entries whose paths start with `old`, which becomes `new`."""
    inside = [path for path in by_path if path.startswith(old)]
    return {new + path.removeprefix(old): by_path[path] for path in inside}


def is_known(tree: PyTree) -> bool:
    """Whether the entries of a pytree's arrays can be read."""
    leaves = jax.tree.leaves(tree)
    return not any(isinstance(x, Tracer | jax.ShapeDtypeStruct) for x in leaves)


def notes_in(model: PyTree) -> list[Note]:
    return [x.note for x in jax.tree.leaves(model, quax.is_value) if is_adapter(x)]


def is_sure(x: object) -> bool:
    """Whether `x` is a part of an adapter that has seen the base that it is on."""
    return is_adapter(x) and x.note.digest is not None


def _digest(content: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(content).encode()).digest()[:8])


def _frozen_sites(tree: Model) -> list[Site]:
    return [x for x in tree.sites if x.is_parameter or x.is_statistic]


def _checksums(site: Site, reread: bool = True) -> list[Checksum] | None:
    if not is_known(base := base_of(site.leaf)):
        return None
    return [own for x in jax.tree.leaves(base) if (own := checksum(x, reread))]


def _has_moved(site: Site, note: Note) -> bool | None:
    """Whether a frozen tensor differs from its note. None if that does not tell."""
    now, before = _checksums(site), (note.checksums or {}).get(site.full_path, [])
    if now is None or [x.shape for x in now] != [x.shape for x in before]:
        return None
    return any(map(Checksum.has_become, before, now))


def _statistics(tree: Model) -> list[Site]:
    """The batch statistics, but for those that were loaded with the adapter."""
    own = (x for x in tree.sites if x.is_statistic and not quax.is_value(x.leaf))
    return [x for x in own if x.is_float]


def _refuse_moved(sites: list[Site], note: Note, caller: str) -> None:
    if moved := [x.path for x in sites if x.is_parameter and _has_moved(x, note)]:
        more = f" and {len(moved) - 1} more have" if moved[1:] else " has"
        raise ValueError(
            f"`{caller}` got a model whose frozen tensor {moved[0]!r}{more} changed "
            "since it was adapted, so the adapter alone is not this model. Give the "
            "optimiser the trainable half from `partition`, or wrap it in `freeze`; "
            "change the base only before `loraify`. To keep this model, use `merge` or "
            "`save_merged`. If it came from a checkpoint, restore that into a model of "
            "the same base, or one whose base is made inside `jax.eval_shape`. If it "
            "came from `combine` under `jit`, call that outside `jit`."
        )


def check_base(model: PyTree, caller: str, *, statistics: bool = False) -> None:
    """Raise an error if a frozen parameter or batch statistic is known to differ."""
    if not notes_in(model):
        return
    tree = Model(model)
    if is_known(model):
        note = recalled(tree, is_sure)
        if not _is_gradient(tree, note):
            _refuse_moved(tree.sites, note, caller)
    if statistics and (moved := moved_statistics(tree)):
        raise ValueError(
            f"`{caller}` got a model whose batch statistic {moved[0].path!r} has "
            "changed since it was adapted, and cannot give back the base's own. Use "
            "the base that you gave to `loraify`, or `partition(model)[1]` for the "
            "base with the statistics as they are now."
        )


def _is_gradient(tree: Model, note: Note) -> bool:
    """Whether all adapted weights have become zero, as their gradients are."""
    adapted = [x for x in tree.sites if is_adapter(x.leaf)]
    is_zero = not any(own.norm for x in adapted for own in _checksums(x) or [])
    return is_zero and any(_has_moved(x, note) for x in adapted)


def moved_statistics(tree: Model) -> list[Site]:
    note = recalled(tree)
    return [x for x in _statistics(tree) if _has_moved(x, note)]


def not_of_the_base(tree: Model) -> list[Site]:
    """The tensors that an adapter's file must hold, though they are not the adapter's.

    These are the batch statistics that have moved, and what was added to the model.

    Raises:
        ValueError: Unless the other tensors are known to be as they were.
    """
    note = recalled(tree)
    statistics = [x for x in _statistics(tree) if _has_moved(x, note) is not False]
    if note.checksums is None:  # Built by hand, or pickled by a release with no notes.
        return statistics
    _refuse_moved(tree.sites, note, "save_adapter")
    unknown = [x for x in tree.parameters() if _has_moved(x, note) is None]
    if adapted := [x.path for x in unknown if is_adapter(x.leaf)]:
        raise ValueError(
            f"`save_adapter` cannot tell whether training has moved the base of "
            f"{adapted[0]!r}: it was adapted under `jit` or `eval_shape`, or reshaped "
            "since. If the optimiser had only the adapter, or `freeze`, save "
            "`combine(partition(model)[0], base)`. Otherwise use `save_merged`."
        )
    return statistics + unknown


def with_needs(half: PyTree, model: PyTree) -> PyTree:
    """The trainable half of `model`, with a note of what it needs of a base."""
    tree, own = Model(noted(model)), Model(half)
    formats = {x.full_path: _format(x.leaf) for x in tree.sites}
    needs = {
        "digest": None,
        "quantised": frozenset((path, how) for path, how in formats.items() if how),
        "has_moved_statistics": bool(moved_statistics(tree)),
    }
    notes = (x.note for x in tree.leaves if is_adapter(x))
    return own.with_leaves(
        {
            x: replace(x.leaf, note=dataclasses.replace(note, **needs))
            for x, note in zip(own.sites, notes, strict=True)
        }
    )


def _format(x: Weight) -> str | None:
    if isinstance(root := root_of(x), QuantisedArray):
        return f"{root.format} along axis {root.axis}"
    return None


def needs_met(model: PyTree, has_moved_statistics: bool) -> PyTree:
    """A model that was just combined, whose base must have what `with_needs` noted."""
    tree = Model(model)
    note, leaves = recalled(tree), {site: site.leaf for site in tree.sites}
    wanted = dict(note.quantised)
    for site in tree.sites:
        if how := wanted.get(site.full_path):
            check = _QuantisedAs(site.path, how)
            root = on_value(check, root_of(site.leaf), if_plain=check.message)
            leaves[site] = with_root(site.leaf, root)
    adapted = {x: leaf for x, leaf in leaves.items() if is_adapter(leaf)}
    known = note.checksums or {}
    statistics = [x for x in _statistics(tree) if x.full_path in known]
    if has_moved_statistics and statistics:
        is_original = (known[x.full_path][0].is_of(x.leaf) for x in statistics)
        checked = refuse_if(
            list(adapted.values()),
            functools.reduce(jnp.logical_and, is_original),
            "`combine` got an adapter whose model had updated its batch statistics, "
            "and a base that has the original ones. Pass the frozen half from "
            "`partition`. `save_adapter` and `load_adapter` carry the statistics too.",
        )
        adapted = dict(zip(adapted, checked))
    for site, x in adapted.items():
        own = dataclasses.replace(
            x.note,
            checksums=x.note.checksums or {},
            quantised=frozenset(),
            has_moved_statistics=False,
        )
        leaves[site] = replace(x, note=own)
    return tree.with_leaves(leaves)


@dataclasses.dataclass(frozen=True)
class _QuantisedAs:
    path: str
    how: str

    @property
    def message(self) -> str:
        return (
            f"`combine` got an adapter of a base whose {self.path!r} is quantised to "
            f"{self.how}, and a base in which it is not. Pass the frozen half from "
            "`partition`, or `quantise` the base alike."
        )

    def __call__(self, x: Weight) -> Weight:
        if _format(x) != self.how:
            raise ValueError(self.message)
        return x
