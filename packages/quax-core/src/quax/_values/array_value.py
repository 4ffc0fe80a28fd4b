"""`ArrayValue`: a Value with a shape and a dtype, which `jax.numpy` can accept."""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._jax._compat import ShapedArray
from .._state import LIFTING
from .value import Value


class ArrayValue(Value):
    """A `Value` that looks like an array: its `aval` is a `jax.core.ShapedArray`."""

    @abc.abstractmethod
    def aval(self) -> ShapedArray:
        """The shape and dtype of the array that this stands for."""

    # `type(self).aval` skips the bound-method Module that Equinox would build.
    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array that this stands for."""
        return type(self).aval(self).shape

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the array that this stands for."""
        return type(self).aval(self).dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of entries."""
        return math.prod(self.shape)

    @property
    def __jax_array__(self) -> Callable[[], Any]:
        # JAX calls this to turn an object into an array, which is our chance to lift
        # a closed-over Value. Outside quaxified code the attribute must be missing,
        # or Equinox would treat the whole Value as one array leaf.
        if not is_lifting(self):
            raise AttributeError("__jax_array__")
        return functools.partial(LIFTING.value.lift, self)

    @classmethod
    def _lifts_implicitly(cls) -> bool:
        # A type with operators of its own expects them to be the ones that run.
        return not (hasattr(cls, "__add__") or hasattr(cls, "__mul__"))


def is_lifting(value: Value) -> bool:
    """Whether operators and `jax.numpy` would put this value on a running trace.

    That is so inside quaxified code, but not inside a rule, nor for a type that
    `filter_spec` holds back or that defines operators without `quax.Operators`.
    """
    lifting = LIFTING.value
    return (
        lifting is not None
        and type(value) not in lifting.held
        and isinstance(value, ArrayValue)
        and type(value)._lifts_implicitly()
    )
