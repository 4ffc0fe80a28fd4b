"""What a magnitude may be: an inexact array, or another Value."""

import numbers
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import quax

from ._foreign import is_foreign


def floating(magnitude: Any) -> Any:
    """A magnitude as the user gave it, as an inexact array or Value."""
    if isinstance(magnitude, jax.ShapeDtypeStruct):
        return magnitude
    if not isinstance(magnitude, jax.Array) and _has_unit(magnitude):
        raise TypeError(
            f"The magnitude is already a {type(magnitude).__name__} with a unit. To "
            "convert ours, use `.to(unit)`; from another library, pass the bare "
            "numbers, and their unit as a string."
        )
    if quax.is_value(magnitude) or isinstance(magnitude, jax.Array):
        if jnp.issubdtype(magnitude.dtype, jnp.inexact):
            return magnitude
        return quax.apply(lambda x: x.astype(float), magnitude)
    if isinstance(magnitude, int | Fraction):
        magnitude = float(magnitude)
    if isinstance(magnitude, list | tuple):
        is_quantity = lambda x: quax.is_value(x) or is_foreign(x)
        entries = jax.tree.leaves(magnitude, is_leaf=is_quantity)
        if any(map(is_quantity, entries)):
            raise TypeError(
                "A Quantity's magnitude cannot be a list of quantities. Put them "
                "together with `quax.numpy.stack`."
            )
        if any(isinstance(entry, jax.Array) for entry in entries):
            return floating(jnp.asarray(magnitude))
    host = _on_host(magnitude)
    _check_range(host)
    # A Python number stays weakly typed.
    return jnp.asarray(magnitude if type(magnitude) in (float, complex) else host)


def _has_unit(x: Any) -> bool:
    return hasattr(x, "unit") or hasattr(x, "units")


def _on_host(magnitude: Any) -> np.ndarray:
    host = np.asarray(magnitude)
    if not host.dtype.isnative:  # As FITS files give.
        host = host.astype(host.dtype.newbyteorder())
    if host.dtype == object and all(isinstance(x, numbers.Real) for x in host.flat):
        host = host.astype(float)
    if host.dtype.kind in "OSUMm" or isinstance(magnitude, np.ma.MaskedArray):
        raise TypeError(
            "A Quantity's magnitude must be a number, an array of numbers or a "
            f"`quax.Value`, but got {type(magnitude).__name__} {magnitude!r:.40}."
        )
    return host if jnp.issubdtype(host.dtype, jnp.inexact) else host.astype(float)


def _check_range(host: np.ndarray) -> None:
    """Refuse float64 numbers that JAX's float32 would make infinite, or all zero."""
    dtype = jax.dtypes.canonicalize_dtype(host.dtype)
    if dtype == host.dtype:
        return
    largest = float(np.abs(host).max(where=np.isfinite(host), initial=0))
    info = jnp.finfo(dtype)
    if largest and not float(info.tiny) <= largest <= float(info.max):
        raise ValueError(
            f"The magnitude {largest:g} is outside the range of {dtype}. Give it in a "
            "unit nearer its size, or set `jax.config.update('jax_enable_x64', True)`."
        )
