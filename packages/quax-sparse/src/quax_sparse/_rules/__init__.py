"""The rules for BCOO, by family. Importing this registers them."""

from . import (
    deferred,
    elementwise,
    functions,
    identity,
    indexing,
    linalg,
    reductions,
    shape,
    solve,
    updates,
)

__all__ = [
    "deferred",
    "elementwise",
    "functions",
    "identity",
    "indexing",
    "linalg",
    "reductions",
    "shape",
    "solve",
    "updates",
]
