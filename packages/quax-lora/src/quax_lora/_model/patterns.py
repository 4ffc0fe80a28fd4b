"""PEFT's ways of selecting modules by their paths."""

import inspect
import itertools
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from .sites import Site, listing

Selector: TypeAlias = str | re.Pattern[str] | Collection[str] | Callable[..., bool]

_T = TypeVar("_T")


def compiled(pattern: Any, what: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, TypeError) as error:
        raise ValueError(
            f"{what} must be a regular expression, got {pattern!r}: {error}."
        ) from None


def has_suffix(path: str, suffix: str) -> bool:
    suffix = suffix.replace("/", ".")
    return path == suffix or path.endswith("." + suffix)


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
    return lambda path: any(has_suffix(path, suffix) for suffix in selector)


def select(
    sites: Sequence[Site],
    selector: Selector,
    what: str,
    paths: Callable[[Site], Iterable[str]] = lambda site: site.aliases,
) -> list[Site]:
    """The sites that a user's selector picks. Warns of a suffix that picks none."""
    if callable(selector):
        count = 2 if _wants_leaf(selector) else 1
        return [site for site in sites if selector(*(site.module, site.leaf)[:count])]
    matches = matcher(selector, what)
    chosen = [site for site in sites if any(map(matches, paths(site)))]
    if chosen and not isinstance(selector, str | re.Pattern):
        seen = [path for site in chosen for path in paths(site)]
        warn_unused(
            what, [s for s in selector if not any(has_suffix(p, s) for p in seen)]
        )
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


def warn_unused(what: str, unused: Sequence[Any]) -> None:
    if unused:
        warn(f"In {what}, {list(unused)} matched nothing.")


def no_match(what: str, selector: Any, paths: Iterable[str]) -> ValueError:
    hint = ""
    if isinstance(selector, str):
        hint = f" A string must match a whole path; for a suffix, pass [{selector!r}]."
    return ValueError(
        f"{what} {selector!r} matched nothing.{hint} The model has:{listing(paths)}"
    )


def first_key(patterns: Iterable[str], paths: Sequence[str], what: str) -> str | None:
    """The first regex that matches the end of a path, from its start or a dot."""
    for key in patterns:
        compiled(key, f"Each key of {what}")
        if any(re.fullmatch(rf"(?:.*\.)?(?:{key})", path) for path in paths):
            return key
    return None


def lookup(
    patterns: Mapping[str, _T], paths: Sequence[str], default: _T, what: str
) -> _T:
    key = first_key(patterns, paths, what)
    return default if key is None else patterns[key]


def unused_keys(patterns: Iterable[str], sites: Sequence[Site], what: str) -> list[str]:
    paths = [path for site in sites for path in site.aliases]
    return [key for key in patterns if first_key([key], paths, what) is None]
