"""The rules for BCOO, by family. Importing this registers them."""

from . import elementwise, functions, indexing, linalg, reductions, shape, updates

__all__ = [
    "elementwise",
    "functions",
    "indexing",
    "linalg",
    "reductions",
    "shape",
    "updates",
]
