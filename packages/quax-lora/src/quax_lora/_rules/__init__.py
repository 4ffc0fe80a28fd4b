"""Importing this package registers every rule."""

from . import conv, dot, elementwise, gather, quantised, shape

__all__ = ["conv", "dot", "elementwise", "gather", "quantised", "shape"]
