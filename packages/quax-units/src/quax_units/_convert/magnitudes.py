"""What a magnitude may be: an inexact array, or another Value."""

import numbers
from fractions import Fraction
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

import quax

from .._foreign.read import is_foreign
from .._types import Magnitude
from .._unit.errors import X64


def is_concrete(x: object) -> bool:
    """Whether a magnitude is an array or a number whose entries we can read now."""
    if isinstance(x, jax.core.Tracer):
        return False
    if isinstance(x, jax.Array):
        return x.is_fully_addressable
    return isinstance(x, np.ndarray | np.generic | int | float | complex)


def broadcast(magnitude: Magnitude, shape: tuple[int, ...]) -> Magnitude:
    """A magnitude broadcast to a shape."""
    if quax.typeof(magnitude).shape == shape:
        return magnitude
    return quax.apply(lambda x: jnp.broadcast_to(x, shape), magnitude)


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
        check_integers(magnitude)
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
        if masked := [entry for entry in entries if _is_masked(entry)]:
            raise _has_mask(masked[0])
        if any(isinstance(entry, jax.Array) for entry in entries):
            return floating(jnp.asarray(magnitude))
    host = on_host(magnitude)
    # A Python number stays weakly typed.
    return jnp.asarray(magnitude if type(magnitude) in (float, complex) else host)


def _has_unit(x: object) -> bool:
    return any(getattr(x, name, None) is not None for name in ("unit", "units"))


def _is_masked(x: object) -> bool:
    """Whether this is a masked array, of NumPy's or astropy's."""
    return isinstance(x, np.ndarray) and hasattr(x, "mask")


def _has_mask(x: object) -> TypeError:
    return TypeError(
        f"A Quantity's magnitude must be a number or an array with no mask, but got a "
        f"{type(x).__name__}. Fill the masked entries first, with `.filled`."
    )


def on_host(magnitude: object) -> np.ndarray:
    """A magnitude as an inexact NumPy array, which JAX can hold."""
    if _is_masked(magnitude):
        raise _has_mask(magnitude)
    host = np.asarray(magnitude)
    check_integers(host)
    if not host.dtype.isnative:  # As FITS files give.
        host = host.astype(host.dtype.newbyteorder())
    if host.dtype == object and all(isinstance(x, numbers.Real) for x in host.flat):
        host = host.astype(float)
    if host.dtype.kind in "OSUMm":
        raise TypeError(
            "A Quantity's magnitude must be a number, an array of numbers or a "
            f"`quax.Value`, but got {type(magnitude).__name__} {magnitude!r:.40}."
        )
    host = host if jnp.issubdtype(host.dtype, jnp.inexact) else host.astype(float)
    _check_range(host)
    return host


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
            f"unit nearer its size, or set {X64}."
        )


def check_integers(x: object) -> None:
    """Refuse integers, like timestamps, whose differences would be lost as floats.

    Anything but a concrete array of whole numbers passes.
    """
    if isinstance(x, jax.core.Tracer) or not isinstance(x, jax.Array | np.ndarray):
        return
    if x.size < 2 or not getattr(x, "is_fully_addressable", True):
        return
    # NumPy holds integers past 64 bits as objects.
    is_huge = x.dtype == object and all(type(n) is int for n in np.ravel(x))
    dtype = jnp.result_type(float)
    is_narrowed = x.dtype == np.float64 and dtype != np.float64
    if is_narrowed and 2**23 < abs(x).max() < 2**63 and not (x % 1).any():
        x = x.astype(np.int64)  # astropy holds whole numbers as floats.
    if not (is_huge or jnp.issubdtype(x.dtype, jnp.integer)):
        return
    host = np.asarray(x).ravel()
    low, high = int(host.min()), int(host.max())
    if not 2 ** jnp.finfo(dtype).nmant < max(-low, high) <= float(jnp.finfo(dtype).max):
        return
    # Unsigned integers wrap round, so these distances from the least entry are exact.
    exact = host if is_huge else host.astype(np.uint64)
    distances = (exact - exact[[host.argmin()]]).astype(float)
    rounded = host.astype(dtype).astype(float)
    error = np.abs(rounded - rounded.min() - distances).max()
    if error > (high - low) / 1000:
        x64 = "" if dtype == np.float64 else f", or set {X64}"
        raise ValueError(
            f"A magnitude is stored as {dtype}, which would change the differences "
            f"between these integers, from {low} to {high}, by up to {error:g}. "
            f"Subtract an origin first, as in `x - x[0]`{x64}."
        )
