"""Naming the operation and the user's line in an error."""

import inspect
import itertools
import re
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from ._jax.context import (
    Frame,
    Traceback,
    current_traceback,
    frames_outside_jax,
    is_user_file,
)
from ._state import LIFTING, enter, state

T = TypeVar("T")

NOTE = "Quax was applying"
_OURS = re.compile(r"[/\\](quax(_\w+)?|equinox|plum)[/\\]")
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_STANDARD = (sysconfig.get_path("stdlib"), "<frozen")


class applying:
    """Run a block as part of one operation: lifting is off and errors name it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> None:
        self.previous, state.operation = state.operation, self.name
        self.lifting = LIFTING.swap_local(None)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        LIFTING.set_local(self.lifting)
        state.operation = self.previous
        if isinstance(error, Exception):
            annotate(error, self.name)


def as_operation(name: str, fn: Callable[..., T]) -> Callable[..., T]:
    """Wrap a function that JAX may call after `quaxify` has returned.

    A derivative rule is one: under `grad(jit(quaxify(f)))` it runs long after `f`.
    """

    def within(args: Sequence[object]) -> T:
        with applying(name):
            return fn(*args)

    def call(*args: object) -> T:
        return enter(within, args)

    call.__name__ = call.__qualname__ = name
    return call


def _is_ours(path: str) -> bool:
    """Whether a file is inside Quax, a `quax_*` package or a library under them."""
    in_package = re.split(r"[/\\](?:src|site-packages|dist-packages)(?=[/\\])", path)
    if len(in_package) == 1:
        return path.startswith(_STANDARD)
    return _OURS.match(in_package[-1]) is not None


def user_frames(traceback: Traceback | None) -> Iterator[Frame]:
    """The frames of a JAX traceback that lie outside Quax, innermost first."""
    return (f for f in frames_outside_jax(traceback) if not _is_ours(f.file_name))


def source_line() -> str:
    """The user's line behind an operation, and the library's line if one is between."""
    if state.line is not None:
        return state.line
    frames = user_frames(current_traceback())
    recorded = ((f.file_name, f.start_line, f.function_name) for f in frames)
    # JAX's record stops at the function being traced, which may be a library's.
    live = (
        (frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_stack(inspect.currentframe())
        if is_user_file(frame.f_code.co_filename)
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
