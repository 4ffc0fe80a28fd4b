"""The matrix of each linear primitive, by family. Importing this registers them."""

from . import elementwise, indexing, products, shape, windows  # noqa: F401
