"""What each JAX operation does to units. Importing this registers the rules."""

from . import arithmetic, effects, functions, linalg, products, selection, shape

__all__ = [
    "arithmetic",
    "effects",
    "functions",
    "linalg",
    "products",
    "selection",
    "shape",
]
