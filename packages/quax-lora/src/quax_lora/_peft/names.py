"""Finding the tensor of a model that a key in an adapter's file means."""

import collections
import functools
import re
from collections.abc import Collection, Iterable

from .._model import families
from .._model.sites import Model, Site, enclosing
from .tensors import Rename, torch_name


class Names:
    """A model's tensors, under the names that one file has for them."""

    def __init__(
        self, tree: Model, rename: Rename | None, keys: Collection[str]
    ) -> None:
        self.tree = tree
        self._rename = rename or (lambda module: module)
        self._roots = {
            self._rename(site.parent or site.path).partition(".")[0]
            for site in tree.sites
        }
        # A checkpoint may lack the first part of its paths, as GPT-2's do.
        dropped = collections.Counter(
            first
            for first, second, *_ in (f"{key}.".split(".") for key in keys)
            if first not in self._roots and second in self._roots
            if not families.is_head(first)
        )
        self._prefix = "".join(f"{first}." for first, _ in dropped.most_common(1))
        outside = {key.partition(".")[0] for key in keys}
        self._prefixing = families.add_prefix(
            self._prefix,
            {root for root in self._roots - outside if not families.is_head(root)},
        )
        # The substitutions that give the file's names, unless the user's function does.
        self.renames: families.Renames | None = None if rename else self._prefixing

        self._weights: dict[str, list[Site]] = collections.defaultdict(list)
        self._tensors: dict[str, list[Site]] = collections.defaultdict(list)
        for site in tree.weights:
            self._weights[self._rename(site.module)].append(site)
        whole = [*tree.parameters(), *(x for x in tree.sites if x.is_statistic)]
        for site in whole:
            self._tensors[self._key(site, site.name)].append(site)
        # An adapter of ours may have trained any array, under its collection's name.
        for site in tree.sites:
            if not site.is_parameter and site.is_float:
                for path in {site.module, site.prefix + site.module}:
                    self._weights.setdefault(self._rename(path), [site])
                module = self._rename(site.prefix + site.parent)
                self._tensors.setdefault(f"{module}.{site.name}", [site])

        # Failing those: a module's only matrix, and torch's name for a tensor.
        weights, tensors = set(self._weights), set(self._tensors)
        for site in tree.weights:
            if site.parent and (module := self._rename(site.parent)) not in weights:
                self._weights[module].append(site)
        for site in whole:
            if (key := self._key(site, torch_name(site))) not in tensors:
                self._tensors[key].append(site)

    @classmethod
    def of_file(
        cls, tree: Model, rename: Rename | None, keys: Collection[str]
    ) -> "Names":
        """The user's names, or else those that fit most keys.

        PEFT names modules as transformers does once it has loaded a checkpoint, which
        for some families is not as the checkpoint does.
        """
        modules = {
            re.sub(r"(\.base_layer)*\.lora_.*", "", k) for k in keys if ".lora_" in k
        }
        best = cls(tree, rename, keys)
        known = families.KNOWN_RENAMES
        if tree.origins:
            known = [families.lost_prefix(tree, None)]
        for renames in known if rename is None else ():
            if not (unknown := best._count_unknown(modules)):
                break
            other = cls(tree, functools.partial(families.renamed, renames), keys)
            other.renames = renames + other._prefixing
            if other._count_unknown(modules) < unknown:
                best = other
        return best

    def _count_unknown(self, modules: set[str]) -> int:
        return len(modules - {p for name in self.weights() for p in enclosing(name)})

    def _key(self, site: Site, name: str) -> str:
        return (
            f"{self._rename(site.parent)}.{name}" if site.parent else self._rename(name)
        )

    def _find(self, table: dict[str, list[Site]], name: str) -> Site | None:
        found = table.get(name) or table.get(name.removeprefix(self._prefix), [])
        return found[0] if len(found) == 1 else None

    def weight(self, module: str) -> Site | None:
        return self._find(self._weights, module)

    def tensor(self, key: str) -> Site | None:
        return self._find(self._tensors, key)

    def weights(self) -> dict[str, Site]:
        """Every weight, by what the file would call its module."""
        return {self.module(site): site for site in self.tree.weights}

    def module(self, site: Site) -> str:
        """What the file would call the module whose weight this is."""
        return families.renamed(self._prefixing, self._rename(site.module))

    def key(self, site: Site) -> str:
        """What the file would call this tensor."""
        return families.renamed(self._prefixing, self._key(site, torch_name(site)))


def torch_key(site: Site, rename: Rename) -> str:
    """The key of a tensor in torch's model, before PEFT wraps any module."""
    if not site.parent:
        return rename(site.path)
    name = torch_name(site)
    is_taken = site.model.at(site.parent, name) is not None
    return f"{rename(site.parent)}.{site.name if is_taken else name}"


def unique(named: Iterable[tuple[str, Site]]) -> dict[str, Site]:
    """Tensors by the names under which to save them, which must differ."""
    result: dict[str, Site] = {}
    for name, site in named:
        if not name:
            raise ValueError('A lone array has no name: save {"weight": array}.')
        if (other := result.setdefault(name, site)) is not site:
            raise ValueError(
                f"{other.path!r} and {site.path!r} would both be saved as {name!r}. "
                "Give them different names."
            )
    return result
