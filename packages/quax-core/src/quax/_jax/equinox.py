"""What we assume of Equinox's `error_if` and checkpointed loop.

`error_if` is a `cond`. Its first branch returns the operands. Its second, by
`on_error`, calls back to raise, or opens a debugger and calls back for NaNs, or returns
NaNs straight away.

We know these by their files and functions. Should Equinox move one, it is treated like
any other code, which refuses some programs, and a test fails.
"""

import os
import pathlib
from types import CodeType

import equinox as eqx
import jax

from . import primitives
from ._compat import Jaxpr
from .context import calling_code

_ROOT = pathlib.Path(eqx.__file__).parent
_ERRORS = str(_ROOT / "_errors.py")
_FAITHFUL = (_ERRORS, str(_ROOT / "internal" / "_loop" / "checkpointed.py"))
_GO_BETWEENS = (
    str(_ROOT / "_ad.py"),
    f"{_ROOT / '_module'}{os.sep}",
    f"{pathlib.Path(jax.__file__).parent}{os.sep}",
    f"{pathlib.Path(__file__).parent.parent}{os.sep}",
)


def has_true_derivative() -> bool:
    """Whether the custom derivative being bound is the one that JAX itself would find.

    That is so for Equinox's `error_if` and checkpointed loop, whose rules only save
    time and memory. We look for them in the call stack.
    """
    files = (code.co_filename for code in calling_code())
    return next((f for f in files if not f.startswith(_GO_BETWEENS)), "") in _FAITHFUL


def is_error_if() -> bool:
    """Whether the `cond` that is being bound now is that of `equinox.error_if`."""
    return any(_is_equinox(code, "_error") for code in calling_code())


def find_raise(jaxpr: Jaxpr) -> int | None:
    """The position in a branch of the callback that raises, if there is one."""
    return _find(jaxpr, "raises")


def find_debugger(jaxpr: Jaxpr) -> int | None:
    """The position in a branch of the callback that opens the debugger, if any."""
    before = jaxpr.eqns[: _find(jaxpr, "to_nan") or 0]
    calls = [i for i, e in enumerate(before) if e.primitive is primitives.PURE_CALLBACK]
    return max(calls, default=None)


def _find(jaxpr: Jaxpr, name: str) -> int | None:
    for position, eqn in enumerate(jaxpr.eqns):
        if eqn.primitive is primitives.PURE_CALLBACK:
            function = getattr(eqn.params["callback"], "callback_func", None)
            code = getattr(function, "__code__", None)
            if code is not None and _is_equinox(code, name):
                return position
    return None


def _is_equinox(code: CodeType, name: str) -> bool:
    return code.co_name == name and code.co_filename == _ERRORS
