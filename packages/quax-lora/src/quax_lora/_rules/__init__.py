"""Importing this package registers every rule."""

from . import conv, dot, elementwise, gather, quantised, ragged, shape

__all__ = ["conv", "dot", "elementwise", "gather", "quantised", "ragged", "shape"]
