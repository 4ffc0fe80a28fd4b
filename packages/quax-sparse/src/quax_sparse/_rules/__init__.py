"""The rules for BCOO, by family. Importing this registers them."""

from . import elementwise, indexing, linalg, reductions, shape

__all__ = ["elementwise", "indexing", "linalg", "reductions", "shape"]
