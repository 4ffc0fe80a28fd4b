"""Groups of JAX's primitives, for a rule that serves them all.

Examples:
    >>> from jax import lax
    >>> from quax import families
    >>> lax.sin_p in families.ELEMENTWISE, lax.transpose_p in families.REARRANGING
    (True, True)
"""

from ._jax import primitives as _primitives

__all__ = ["ELEMENTWISE", "REARRANGING"]

ELEMENTWISE = _primitives.ELEMENTWISE
"""Each entry of the result depends only on the operands' entries at that position.

Comparisons, casts and `select_n` are among them. An operand may be a scalar.
"""

REARRANGING = _primitives.REARRANGING
"""The results hold only entries of the first operand. Any others are indices.

`split` and `unstack` return a list of results.
"""
