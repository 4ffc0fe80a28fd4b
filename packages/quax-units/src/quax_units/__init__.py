"""Physical units for JAX programs, checked at trace time.

`quax_units.diffrax`, `quax_units.optax` and `quax_units.optimistix` adapt those
libraries, and are imported when first used.
"""

import importlib
from types import ModuleType

import quax_core as _quax_core  # noqa: F401

from . import _operators, _rules, _stored  # noqa: F401
from ._derivatives import grad, hessian, jacfwd, jacrev, value_and_grad
from ._labels import convert, magnitude
from ._matplotlib import setup_matplotlib
from ._quantity import Quantity

__all__ = [
    "Quantity",
    "convert",
    "grad",
    "hessian",
    "jacfwd",
    "jacrev",
    "magnitude",
    "setup_matplotlib",
    "value_and_grad",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("diffrax", "optax", "optimistix"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
