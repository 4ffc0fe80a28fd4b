"""`jax.numpy`, with every function quaxified. So are `linalg` and `fft`.

Examples:
    >>> import quax.numpy as qnp
    >>> from quax.examples.unitful import Unitful, meters
    >>> qnp.square(Unitful(3.0, meters)).units
    {m: 2}
"""

import functools as _functools
import sys as _sys
import types as _types
import typing as _typing

import jax.numpy as _jnp

from ._quaxify import call as _call
from ._values.watch import note_quaxify as _note_quaxify

_UFUNC_METHODS = ("accumulate", "at", "outer", "reduce", "reduceat")


def _quaxified(fn: _typing.Any) -> _typing.Any:
    @_functools.wraps(fn, updated=())
    def wrapper(*args: _typing.Any, **kwargs: _typing.Any) -> _typing.Any:
        _note_quaxify()
        return _call(fn, args, kwargs)

    if isinstance(fn, _jnp.ufunc):
        vars(wrapper).update({m: _quaxified(getattr(fn, m)) for m in _UFUNC_METHODS})
    return wrapper


def _mirror(source: _types.ModuleType, target: dict[str, _typing.Any]) -> None:
    """Make a module's namespace look up, and quaxify, the names of another."""

    def lookup(name: str) -> _typing.Any:
        if name.startswith("_"):
            raise AttributeError(name)
        item = getattr(source, name)
        if callable(item) and not isinstance(item, type):
            item = _quaxified(item)
        return target.setdefault(name, item)

    target["__getattr__"] = lookup
    target["__dir__"] = lambda: [n for n in dir(source) if not n.startswith("_")]


def _submodule(name: str) -> _types.ModuleType:
    module = _types.ModuleType(f"{__name__}.{name}", f"`jax.numpy.{name}`, quaxified.")
    _mirror(getattr(_jnp, name), vars(module))
    return _sys.modules.setdefault(module.__name__, module)


if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Any: ...


__path__: list[str] = []  # Lets `import quax.numpy.linalg` find the modules below.
fft = _submodule("fft")
linalg = _submodule("linalg")
_mirror(_jnp, globals())
