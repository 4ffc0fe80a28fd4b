"""Finding out whether a type refuses to materialise."""

from collections.abc import Callable
from typing import TypeVar

from .._state import WATCHING, setting
from .watch import BadResultError

T = TypeVar("T")


def attempt(fn: Callable[[], T]) -> tuple[T | None, Exception | None]:
    """Call a function that materialises a Value; give its result, or the refusal.

    A type may refuse with an error of any class, so a fault in its `materialise` looks
    like a refusal too. It is not lost: the same error is raised wherever the array is
    needed, and `check_value` prints it. `strict` is off, since its error is no refusal.
    """
    try:
        with setting(WATCHING, None):
            return fn(), None
    except BadResultError:
        raise
    except Exception as error:
        return None, error


def unless_refused(fn: Callable[[], T]) -> T | None:
    """Call a function that materialises a Value; give `None` if the Value refuses."""
    out, refusal = attempt(fn)
    # A second call lets `strict` or `explain` see what happens.
    return out if refusal is not None or WATCHING.value is None else fn()
