"""Differential equations with units, solved by diffrax.

`diffeqsolve` takes diffrax's own terms, solvers and controllers. Importing this module
also lets `diffrax.SaveAt` and diffrax's controllers take times with units.
"""

from ._constructors import accept_quantities as _accept_quantities
from ._solve import diffeqsolve

__all__ = ["diffeqsolve"]

_accept_quantities()
