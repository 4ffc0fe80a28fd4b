"""How large a factor between two units may be. Each limit is in bits: 12 means 2^12."""

import functools

import jax.numpy as jnp
from jax.typing import DTypeLike

MODERATE = 12
"""A factor up to this is applied at once. Its sixth power is well within float32."""

APART = 18
"""If two operands' units differ by more than this, we stop assuming that both
magnitudes are near 1. Its sixth power still fits float32."""

FOLDABLE = 20
"""XLA may move a factor up to this through a power, since its sixth fits float32."""

COHERENT = 24
"""A mixed matrix product converts its operands to one system of units if no factor is
beyond this. Otherwise it converts term by term."""

SOLVABLE = 48
"""A mixed solve multiplies two entries, so this factor for each fits float32."""

PLAIN = 64
"""A ratio such as km/m becomes a plain array at once if its factor is within this."""

WIDEST = 80
"""A sum tries not to divide its finer operand by more than this, lest it underflow. Nor
does a product cancel units if that takes a larger factor."""

DECAYED = 10
"""A number within this of the dtype's smallest has decayed, and may go on to zero."""


@functools.cache
def affordable(dtype: DTypeLike) -> int:
    """The largest factor that a result pays for its label.

    It is a quarter of the dtype's range, so that a cube still fits: 32 for float32, 256
    for float64 and 4 for float16.
    """
    is_inexact = jnp.issubdtype(dtype, jnp.inexact)
    return jnp.finfo(dtype if is_inexact else jnp.float32).maxexp // 4


def comfortable(dtype: DTypeLike) -> int:
    """How far from 1 a magnitude may be before we look for a unit that suits it better.

    Beyond a third of the dtype's range, its cube would not fit.
    """
    return max(MODERATE, jnp.finfo(dtype).maxexp // 3)


FAR = affordable(jnp.float32)
"""Where units that differ by more than this meet, the choice between them is a guess
that has to be checked. Closer units cost nothing at run time."""


def is_narrow(dtype: DTypeLike) -> bool:
    """Whether a dtype has less range than float32, as float16 has."""
    return affordable(dtype) < FAR
