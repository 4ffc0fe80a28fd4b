"""Other libraries' array types, which quaxified code must not read as bare numbers."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._jax import _compat
from .._state import LIFTING
from .value import family, is_value

Convert = Callable[[Any], Any]

_pending: dict[tuple[str, str], Convert] = {}
_converters: dict[type, Convert] = {}


def register_foreign(module: str, name: str, convert: Convert) -> None:
    """Have quaxified code treat another library's class as a Value.

    JAX takes any subclass of `numpy.ndarray` for a plain array, and so drops the unit
    of an astropy quantity. Once the class is registered, such an argument of `quaxify`
    is converted. One that the code closes over is converted by operators, and converted
    or refused by JAX's functions. Outside `quaxify` nothing changes.

    Args:
        module: The module that defines the class. It need not have been imported.
        name: The class's name there.
        convert: From an instance to a Value or an array.
    """
    _pending[module, name] = convert


def _adopt_imported() -> None:
    for (module, name), convert in list(_pending.items()):
        if (kind := getattr(sys.modules.get(module), name, None)) is not None:
            _converters[kind] = convert
            kind.__jax_array__ = property(_as_array)
            for owner in family(kind) if issubclass(kind, np.ndarray) else ():
                if original := vars(owner).get("__array_ufunc__"):
                    owner.__array_ufunc__ = _yielding_to_tracers(original)
            _compat.check_arguments_of_type(kind, _refuse)
            _pending.pop((module, name), None)
            _converter.cache_clear()


def _lifted(x: Any) -> Any:
    """A foreign object as what quaxified code takes for an array; others unchanged."""
    if (convert := _converter(type(x))) is None:
        return x
    x = convert(x)
    return LIFTING.value.lift(x) if is_value(x) else x


def _as_array(x: Any) -> Callable[[], Any]:
    if LIFTING.value is None:
        raise AttributeError("__jax_array__")
    return functools.partial(_lifted, x)


def _yielding_to_tracers(original: Callable[..., Any]) -> Callable[..., Any]:
    """An `__array_ufunc__` that leaves `foreign * tracer` to JAX in quaxified code."""

    def apply(self: Any, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        is_ours = LIFTING.value is not None and method == "__call__" and not kwargs
        if is_ours and any(isinstance(x, _compat.Tracer) for x in inputs):
            return getattr(jnp, ufunc.__name__)(*map(_lifted, inputs))
        return original(self, ufunc, method, *inputs, **kwargs)

    return apply


def _refuse(x: Any) -> None:
    if LIFTING.value is not None:
        kind = type(x)
        raise TypeError(
            f"JAX would read this {kind.__module__}.{kind.__name__} as bare numbers. "
            "Convert it to a Quax value first, or pass it to `quaxify` as an argument."
        )


@functools.lru_cache(256)
def _converter(kind: type) -> Convert | None:
    return next((_converters[k] for k in kind.__mro__ if k in _converters), None)


def converted_arguments(leaves: list[Any]) -> list[Any]:
    """Convert the foreign ones that JAX would take for arrays."""
    if _pending:
        _adopt_imported()
    return [
        convert(x)
        if (convert := _converter(type(x))) and isinstance(x, np.ndarray)
        else x
        for x in leaves
    ]


def converted_result(x: Any) -> Any:
    """A result, converted if it is a foreign object that has wrapped a tracer."""
    if (convert := _converter(type(x))) is None or isinstance(x, np.ndarray):
        return x
    holds = any(isinstance(y, _compat.Tracer) for y in jax.tree.leaves(vars(x)))
    return convert(x) if holds else x
