"""Importing this package registers every rule."""

from . import conv, dot, elementwise, gather, quantised, ragged, shape, trainable  # noqa: F401
