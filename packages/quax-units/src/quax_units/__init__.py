"""Physical units for JAX programs, checked at trace time.

`quax_units.diffrax` and `quax_units.optax` adapt those libraries, and are imported
on their own.
"""

from . import _rules  # noqa: F401
from ._derivatives import grad, hessian, jacfwd, jacrev, value_and_grad
from ._labels import convert, magnitude
from ._quantity import Quantity

__all__ = [
    "Quantity",
    "convert",
    "grad",
    "hessian",
    "jacfwd",
    "jacrev",
    "magnitude",
    "value_and_grad",
]
