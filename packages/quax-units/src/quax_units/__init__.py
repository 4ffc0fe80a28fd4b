"""Physical units for JAX programs, checked at trace time.

`quax_units.diffrax`, `quax_units.optax` and `quax_units.optimistix` adapt those
libraries, and are imported when first used.
"""

# Words used throughout this package:
#
# magnitude  The numbers of a Quantity: an array, or another Value.
# label      Its static part: one `Unit` (`_unit/token.py`), or a `Mixed` that has a
#            unit for each entry (`_unit/mixed.py`).
# number     A value with no dimension and no angle. It is returned as a plain array.
# plain      Said of an array that is no Value.
# fill       An array known to hold only 0, ±inf or NaN: see `Fill` in `_types.py`.
# linear     Said of a unit that can be summed and multiplied, as °C and dB cannot.
# meet       To be converted to one unit, as the operands of a sum are.
#
# To follow an operation, start at `apply` in `_rules/dispatch.py`.

import importlib
from types import ModuleType

import quax_core as _quax_core  # noqa: F401

from . import (
    _rules,  # noqa: F401
    _stored,  # noqa: F401
)
from ._adapt.derivatives import grad, hessian, jacfwd, jacrev, value_and_grad
from ._adapt.numbers import convert, in_si, magnitude
from ._adapt.plots import setup_matplotlib
from ._adapt.scales import Scales
from ._adapt.wrapping import wraps
from ._quantity import operators as _operators  # noqa: F401
from ._quantity.value import Quantity

__all__ = [
    "Quantity",
    "Scales",
    "convert",
    "grad",
    "hessian",
    "in_si",
    "jacfwd",
    "jacrev",
    "magnitude",
    "setup_matplotlib",
    "value_and_grad",
    "wraps",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("diffrax", "optax", "optimistix"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
