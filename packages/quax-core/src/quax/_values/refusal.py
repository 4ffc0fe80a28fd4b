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
    """Whether an error began at a `raise` in `materialise`, or in a helper of it.

    A helper is a function from the method's own package. Special methods are none:
    `__getattr__`, for one, raises because its caller misspelt a name.
    """
    owner, origin = None, error.__traceback__
    while origin is not None:
        code = origin.tb_frame.f_code
        package = origin.tb_frame.f_globals.get("__name__", "").partition(".")[0]
        if code.co_qualname.endswith(".materialise"):
            owner = package
        if origin.tb_next is None:
            return (
                package == owner
                and dis.opname[code.co_code[origin.tb_lasti]] == "RAISE_VARARGS"
                and not code.co_name.endswith("__")
                and not isinstance(error, BadResultError)
            )
        origin = origin.tb_next
    return False


def unless_refused(fn: Callable[[], Any]) -> Any:
    """Call a function that materialises a Value; give `None` if the Value refuses.

    The first call has `strict` off, whose error is no refusal. If `strict` or
    `explain` is on, a second call lets it see what happens.
    """
    with setting(WATCHING, None):
        out, refusal = attempt(fn)
    return out if refusal is not None or WATCHING.value is None else fn()
