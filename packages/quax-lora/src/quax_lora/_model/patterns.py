"""PEFT's ways of selecting modules by their paths."""

import collections
import inspect
import itertools
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from .._base.types import T
from .sites import Site, listing

Selector: TypeAlias = str | re.Pattern[str] | Collection[str] | Callable[..., bool]

_PATH_KEY = re.compile(
    r"(?P<start>\^|\(\?!\)\|\^|\.\*)?(?P<path>(?:[\w./-]|\\[.-])+)\$?"
)


def compiled(pattern: str | re.Pattern[str], what: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, TypeError) as error:
        raise ValueError(
            f"{what} must be a regular expression, got {pattern!r}: {error}."
        ) from None


def has_suffix(path: str, suffix: str) -> bool:
    suffix = suffix.replace("/", ".")
    return path == suffix or path.endswith("." + suffix)


def suffixes(path: str) -> list[str]:
    """Each ending that `has_suffix` finds in a path."""
    names = path.split(".")
    return [".".join(names[start:]) for start in range(len(names))]


def matcher(selector: Selector, what: str) -> Callable[[str], bool]:
    """Whether a path fully matches a regex, or has one of a list of suffixes."""
    if isinstance(selector, str | re.Pattern):
        regex = compiled(selector, what)
        return lambda path: regex.fullmatch(path) is not None
    if not isinstance(selector, Collection) or not all(
        isinstance(suffix, str) for suffix in selector
    ):
        raise TypeError(
            f"{what} must be a list of path suffixes, a regular expression or a "
            f"predicate, got {selector!r}."
        )
    wanted = {suffix.replace("/", ".") for suffix in selector}
    return lambda path: not wanted.isdisjoint(suffixes(path))


def select(
    sites: Sequence[Site],
    selector: Selector,
    what: str,
    paths: Callable[[Site], Iterable[str]] = lambda site: site.aliases,
) -> list[Site]:
    """The sites that a user's selector picks. Warns of a suffix that picks none."""
    if callable(selector):
        if _wants_leaf(selector):
            return [site for site in sites if selector(site.module, site.leaf)]
        return [site for site in sites if selector(site.module)]
    matches = matcher(selector, what)
    chosen = [site for site in sites if any(map(matches, paths(site)))]
    if chosen and not isinstance(selector, str | re.Pattern):
        seen = {x for site in chosen for path in paths(site) for x in suffixes(path)}
        warn_unused(what, [x for x in selector if x.replace("/", ".") not in seen])
    return chosen


def _wants_leaf(predicate: Callable[..., bool]) -> bool:
    try:
        inspect.signature(predicate).bind("path")
    except TypeError:
        return True
    except ValueError:  # A built-in with no signature.
        pass
    return False


def warn(message: str) -> None:
    """Warn at the line that called into this package."""
    stack = (frame.f_globals for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = itertools.takewhile(
        lambda g: str(g.get("__package__")).partition(".")[0] in ("quax", "quax_lora"),
        stack,
    )
    warnings.warn(message, stacklevel=1 + len(list(ours)))


def warn_unused(what: str, unused: Sequence[object]) -> None:
    if unused:
        warn(f"In {what}, {list(unused)} matched nothing.")


def no_match(what: str, selector: object, paths: Iterable[str]) -> ValueError:
    hint = ""
    if isinstance(selector, str):
        hint = f" A string must match a whole path; for a suffix, pass [{selector!r}]."
    return ValueError(
        f"{what} {selector!r} matched nothing.{hint} The model has:{listing(paths)}"
    )


class Patterns(Mapping[str, T]):
    """A dict whose keys are regexes for the end of a path, from its start or a dot.

    A config may have a key for each of a thousand modules, so trying each key on each
    path would be slow. Such keys are paths, in which only a dot is special: it stands
    for any character. We group those by where their dots are, and look a path up in
    each group.
    """

    def __init__(self, entries: Mapping[str, T], what: str) -> None:
        self._entries = dict(entries)
        self._order = {key: index for index, key in enumerate(entries)}
        self._regexes: dict[str, re.Pattern[str]] = {}
        # By length and places of wildcards, and then by text: each key, and its start.
        self._groups = collections.defaultdict(dict)
        for key in entries:
            found = _PATH_KEY.fullmatch(key) if isinstance(key, str) else None
            if found is None:
                compiled(key, f"Each key of {what}")
                self._regexes[key] = re.compile(rf"(?:.*\.)?(?:{key})")
                continue
            characters = re.findall(r"\\?.", found["path"])
            wildcards = tuple(i for i, x in enumerate(characters) if x == ".")
            text = "".join(x[-1] for x in characters)
            group = self._groups[len(text), wildcards]
            group.setdefault(text, []).append((key, found["start"] or ""))

    def __getitem__(self, key: str) -> T:
        return self._entries[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def matching(self, path: str) -> Iterator[str]:
        """The keys that match a path, in no order."""
        yield from (key for key, x in self._regexes.items() if x.fullmatch(path))
        for (length, wildcards), group in self._groups.items():
            if length > len(path):
                continue
            before, end = path[:-length], list(path[-length:])
            for index in wildcards:
                end[index] = "."
            for key, start in group.get("".join(end), ()):
                if not before or start == ".*" or (not start and before.endswith(".")):
                    yield key

    def lookup(self, paths: Iterable[str], default: T) -> T:
        """The value of the first key that matches one of these paths."""
        keys = [key for path in paths for key in self.matching(path)]
        return self[min(keys, key=self._order.__getitem__)] if keys else default

    def unused(self, sites: Iterable[Site]) -> list[str]:
        paths = (path for site in sites for path in site.aliases)
        used = {key for path in paths for key in self.matching(path)}
        return [key for key in self if key not in used]
