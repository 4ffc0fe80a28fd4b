"""The tracers that disguise Values as arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from . import _compat
from ._lazy import LazyFill, force
from ._value import Value


class QuaxTracer(_compat.Tracer):
    """A Value inside quaxified code. Plain arrays are never wrapped."""

    __slots__ = ("value",)

    def __init__(self, trace: Any, value: Value, aval: Any) -> None:
        self._trace = trace
        self.aval = aval
        self.value = value

    def _disguised(self) -> Value:
        return self.value

    def _origin_msg(self) -> str:
        return (
            f"\nIt stands for a {type(self.value).__name__} inside `quaxify`, which "
            "has no plain value there. Return it from the quaxified function first."
        )


class LazyTracer(QuaxTracer):
    """A huge fill. In eager code it acts as the concrete array that it stands for."""

    __slots__ = ()

    def _concrete(self) -> Any:
        assert isinstance(self.value, LazyFill)
        if isinstance(self.value.scalar, _compat.Tracer):
            return None
        with _compat.set_current_trace(_compat.eval_trace):
            return force(self.value)

    def to_concrete_value(self) -> Any:
        return self._concrete()

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        if (array := self._concrete()) is None:
            return super().__array__(*args, **kwargs)
        return array.__array__(*args, **kwargs)

    def _origin_msg(self) -> str:
        return ""


def _concrete_attribute(name: str) -> Callable[[LazyTracer], Any]:
    def get(self: LazyTracer) -> Any:
        array = self._concrete()
        return getattr(super(LazyTracer, self) if array is None else array, name)

    return get


for _name in (
    "addressable_data", "addressable_shards", "block_until_ready", "device",
    "devices", "tobytes", "tolist",
):  # fmt: skip
    setattr(LazyTracer, _name, property(_concrete_attribute(_name)))
