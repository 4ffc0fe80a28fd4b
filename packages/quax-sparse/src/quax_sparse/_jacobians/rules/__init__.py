"""The matrix of each linear primitive, by family. Importing this registers them."""

from . import elementwise, indexing, products, shape, windows

__all__ = ["elementwise", "indexing", "products", "shape", "windows"]
