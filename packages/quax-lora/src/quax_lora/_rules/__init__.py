"""Importing this package registers every rule."""

from . import conv, dot, elementwise, gather, quantised, ragged, shape, trainable

__all__ = [
    "conv",
    "dot",
    "elementwise",
    "gather",
    "quantised",
    "ragged",
    "shape",
    "trainable",
]
