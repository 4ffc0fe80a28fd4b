"""Finding the tensor of a model that a key in an adapter's file means."""

import collections
from collections.abc import Iterable

from .. import _transformers
from .._sites import Model, Site
from .tensors import Rename, torch_name


class Names:
    """A model's tensors, under the names that one file has for them."""

    def __init__(self, tree: Model, rename: Rename | None, keys: Iterable[str]) -> None:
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
            if not _transformers.is_head(first)
        )
        self._prefix = "".join(f"{first}." for first, _ in dropped.most_common(1))

        self._weights: dict[str, list[Site]] = collections.defaultdict(list)
        self._tensors: dict[str, list[Site]] = collections.defaultdict(list)
        for site in tree.weights:
            self._weights[self._rename(site.module)].append(site)
        for site in tree.parameters():
            self._tensors[self._key(site, site.name)].append(site)

        # Failing those: a module's only matrix, and torch's name for a tensor.
        weights, tensors = set(self._weights), set(self._tensors)
        for site in tree.weights:
            if site.parent and (module := self._rename(site.parent)) not in weights:
                self._weights[module].append(site)
        for site in tree.parameters():
            if (key := self._key(site, torch_name(site))) not in tensors:
                self._tensors[key].append(site)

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

    def module(self, site: Site) -> str:
        """What the file would call the module whose weight this is."""
        return self._prefix + self._rename(site.module)

    def key(self, site: Site) -> str:
        """What the file would call this tensor."""
        return self._prefix + self._key(site, torch_name(site))
