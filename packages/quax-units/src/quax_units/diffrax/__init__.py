"""Differential equations with units, solved by diffrax.

`diffeqsolve` takes diffrax's own terms, solvers and controllers. Five of diffrax's
classes call `jnp.asarray` on their times, which a Quantity refuses; the functions
of the same names here build those classes with units.
"""

from ._constructors import (
    ClipStepSizeController,
    PIDController,
    SaveAt,
    StepTo,
    SubSaveAt,
)
from ._solve import diffeqsolve

__all__ = [
    "ClipStepSizeController",
    "PIDController",
    "SaveAt",
    "StepTo",
    "SubSaveAt",
    "diffeqsolve",
]
