"""Naming the operation and the user's line in an error."""

import contextlib
import inspect
import itertools
import re
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

from ._jax import _compat
from ._state import LIFTING, setting, state

NOTE = "Quax was applying"
_OURS = re.compile(r"[/\\](quax(_\w+)?|equinox|plum)[/\\]")
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_STANDARD = (sysconfig.get_path("stdlib"), "<frozen")


@contextlib.contextmanager
def operation(name: str) -> Iterator[None]:
    """Run a block as part of one operation: lifting is off and errors name it."""
    previous, state.operation = state.operation, name
    try:
        with setting(LIFTING, None):
            yield
    except Exception as error:
        annotate(error, name)
        raise
    finally:
        state.operation = previous


@contextlib.contextmanager
def at_line(line: str) -> Iterator[None]:
    """Blame what happens in a block on an earlier line."""
    previous, state.line = state.line, line
    try:
        yield
    finally:
        state.line = previous


def _is_ours(path: str) -> bool:
    """Whether a file is inside Quax, a `quax_*` package or a library under them."""
    in_package = re.split(r"[/\\](?:src|site-packages|dist-packages)(?=[/\\])", path)
    if len(in_package) == 1:
        return path.startswith(_STANDARD)
    return _OURS.match(in_package[-1]) is not None


def user_frames() -> Iterator[Any]:
    """The frames that led to the current operation, innermost first."""
    return (frame for frame in _compat.frames() if not _is_ours(frame.file_name))


def source_line() -> str:
    """The user's line behind an operation, and the library's line if one is between."""
    if state.line is not None:
        return state.line
    recorded = ((f.file_name, f.start_line, f.function_name) for f in user_frames())
    # JAX's record stops at the function being traced, which may be a library's.
    live = (
        (frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_stack(inspect.currentframe())
        if _compat.is_user_file(frame.f_code.co_filename)
    )
    library = None
    for path, number, function in itertools.chain(recorded, live):
        if _is_ours(path):
            continue
        line = f"{path}:{number} ({function})"
        if not _INSTALLED.search(path):
            return line if library is None else f"{line}, in {library}"
        library = library or line
    return library or "an unknown line"


def is_annotated(error: BaseException) -> bool:
    """Whether an error already says which operation it came from."""
    return any(note.startswith(NOTE) for note in getattr(error, "__notes__", ()))


def annotate(error: BaseException, name: str, kinds: Sequence[str] = ()) -> None:
    """Add the innermost failing operation and the user's line to an error."""
    if is_annotated(error):
        return
    to = f" to ({', '.join(kinds)})" if 0 < len(kinds) <= 6 else ""
    error.add_note(f"{NOTE} `{name}`{to} at {source_line()}.")
