"""Other libraries' array types, which quaxified code must not read as bare numbers."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import wrapt

from .._jax import patches
from .._jax._compat import Tracer
from .._state import LIFTING
from .base import family, is_value

Convert = Callable[[Any], Any]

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

    def adopt(imported: ModuleType) -> None:
        kind = getattr(imported, name)
        _converters[kind] = convert
        _converter.cache_clear()
        kind.__jax_array__ = property(_as_array)
        for owner in family(kind) if issubclass(kind, np.ndarray) else ():
            if original := vars(owner).get("__array_ufunc__"):
                owner.__array_ufunc__ = _yielding_to_tracers(original)
        patches.check_arguments_of_type(kind, _refuse)

    wrapt.register_post_import_hook(adopt, module)


def _lifted(x: object) -> object:
    """A foreign object as what quaxified code takes for an array; others unchanged."""
    x = converted(x)
    return LIFTING.value.lift(x) if is_value(x) else x


def _as_array(x: object) -> Callable[[], object]:
    if LIFTING.value is None:
        raise AttributeError("__jax_array__")
    return functools.partial(_lifted, x)


def _yielding_to_tracers(original: Callable[..., object]) -> Callable[..., object]:
    """An `__array_ufunc__` that leaves `foreign * tracer` to JAX in quaxified code."""

    def apply(
        self: object, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object
    ) -> object:
        is_ours = LIFTING.value is not None and method == "__call__" and not kwargs
        if is_ours and any(isinstance(x, Tracer) for x in inputs):
            return getattr(jnp, ufunc.__name__)(*map(_lifted, inputs))
        return original(self, ufunc, method, *inputs, **kwargs)

    return apply


def _refuse(x: object) -> None:
    if LIFTING.value is not None:
        kind = type(x)
        raise TypeError(
            f"JAX would read this {kind.__module__}.{kind.__name__} as bare numbers. "
            "Convert it to a Quax value first, or pass it to `quaxify` as an argument."
        )


@functools.lru_cache(256)
def _converter(kind: type) -> Convert | None:
    return next((_converters[k] for k in kind.__mro__ if k in _converters), None)


def is_foreign_array(x: object) -> bool:
    """Whether `x` is of a registered class, and JAX would take it for an array."""
    return _converter(type(x)) is not None and isinstance(x, np.ndarray)


def is_foreign_wrapper(x: object) -> bool:
    """Whether `x` is of another registered class, and has wrapped a tracer."""
    if _converter(type(x)) is None or isinstance(x, np.ndarray):
        return False
    return any(isinstance(y, Tracer) for y in jax.tree.leaves(vars(x)))


def converted(x: object) -> Any:
    """A foreign object as a Value or an array; anything else as it is."""
    convert = _converter(type(x))
    return x if convert is None else convert(x)
