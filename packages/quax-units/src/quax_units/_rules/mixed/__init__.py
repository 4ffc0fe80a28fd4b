"""The rules for arrays with several units. Importing this fills their tables."""

from . import (
    elementwise,
    functions,
    indexing,
    linalg,
    matrix_functions,
    products,
    reductions,
    shape,
)

__all__ = [
    "elementwise",
    "functions",
    "indexing",
    "linalg",
    "matrix_functions",
    "products",
    "reductions",
    "shape",
]
