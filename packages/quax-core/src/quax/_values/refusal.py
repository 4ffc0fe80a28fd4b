"""Telling a type's refusal to materialise from a fault in its `materialise`."""

import dis
from collections.abc import Callable
from typing import Any

import jax

from .._state import WATCHING, setting
from .watch import BadResultError

_FAULTS = (
    AttributeError,
    BadResultError,
    ImportError,
    LookupError,
    MemoryError,
    NameError,
    RecursionError,
    ZeroDivisionError,
    jax.errors.JaxRuntimeError,
    jax.errors.UnexpectedTracerError,
)
"""The errors that mean a bug, unless `materialise` raises them on purpose."""


def attempt(fn: Callable[[], Any]) -> tuple[Any, Exception | None]:
    """Call a function that materialises a Value; give its result, or the refusal.

    A type may refuse with an error of any class, so we list those that are surely
    bugs, and let them through.
    """
    try:
        return fn(), None
    except Exception as error:
        if isinstance(error, _FAULTS) and not _is_on_purpose(error):
            raise
        return None, error


def _is_on_purpose(error: Exception) -> bool:
    """Whether an error began at a `raise` statement in a `materialise` method."""
    origin: Any = error.__traceback__
    while origin.tb_next is not None:
        origin = origin.tb_next
    code = origin.tb_frame.f_code
    is_raise = dis.opname[code.co_code[origin.tb_lasti]] == "RAISE_VARARGS"
    return is_raise and code.co_qualname.endswith(".materialise")


def unless_refused(fn: Callable[[], Any]) -> Any:
    """Call a function that materialises a Value; give `None` if the Value refuses.

    The first call has `strict` off, whose error is no refusal. If `strict` or
    `explain` is on, a second call lets it see what happens.
    """
    with setting(WATCHING, None):
        out, refusal = attempt(fn)
    return out if refusal is not None or WATCHING.value is None else fn()
