"""What each JAX operation does to units. Importing this registers the rules."""

from . import arithmetic, functions, linalg, products, selection, shape

__all__ = [
    "arithmetic",
    "functions",
    "linalg",
    "products",
    "selection",
    "shape",
]
