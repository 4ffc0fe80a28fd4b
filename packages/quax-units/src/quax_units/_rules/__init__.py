"""What each JAX operation does to units. Importing this registers the rules."""

from . import (
    arithmetic,
    dispatch,
    functions,
    linalg,
    logarithms,
    mixed,
    products,
    selection,
    shape,
)

__all__ = [
    "arithmetic",
    "dispatch",
    "functions",
    "linalg",
    "logarithms",
    "mixed",
    "products",
    "selection",
    "shape",
]
