"""Names for the types that the whole package passes around."""

from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np

import quax

PyTree: TypeAlias = Any
T = TypeVar("T")
ModelT = TypeVar("ModelT")
"""A model, where the result is of the same class."""

Array: TypeAlias = jax.Array | np.ndarray
Weight: TypeAlias = Array | quax.ArrayValue
"""A tensor of a model: an array, or a Value that stands for one."""

Shape: TypeAlias = tuple[int, ...]
Params: TypeAlias = dict[str, Any]
"""A primitive's parameters."""
ParamItems: TypeAlias = tuple[tuple[str, Any], ...]
"""The same, as static data."""
