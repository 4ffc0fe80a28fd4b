"""Products of a sparse matrix with dense ones: two primitives and their kernels."""

from .planned import PlannedMatrix
from .primitives import multiply, sample

__all__ = ["PlannedMatrix", "multiply", "sample"]
