"""The tracers that disguise Values as arrays."""

from typing import Any

import jax

from .._constants.facts import Disguise
from .._errors import operation
from .._jax import _compat
from .._values.value import Value
from .operation import dense


class QuaxTracer(_compat.Tracer, Disguise):
    """A Value inside quaxified code. Plain arrays are never wrapped."""

    __slots__ = ("value",)

    def __init__(self, trace: Any, value: Value, aval: Any) -> None:
        self._trace = trace
        self.aval = aval
        self.value = value

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "value" or name not in dir(self.value):
                raise
        kind = type(self.value).__name__
        message = (
            f"Inside `quaxify` a {kind} looks like an array, so it has no `.{name}`. "
            "Use that outside the quaxified function, or in a rule."
        )
        raise AttributeError(message, name=name, obj=self)

    def _origin_msg(self) -> str:
        kind = type(self.value).__name__
        return f"\nIt stands for a {kind}, whose entries JAX cannot read in `quaxify`."

    def _concrete(self, name: str) -> Any:
        """The array that this stands for, if no transformation is tracing it."""
        if any(isinstance(x, _compat.Tracer) for x in jax.tree.leaves(self.value)):
            return None
        with _compat.set_current_trace(_compat.eval_trace), operation(name):
            return dense(self.value, self.aval)


class LazyTracer(QuaxTracer):
    """A huge fill. In eager code it acts as the concrete array that it stands for."""

    __slots__ = ()

    def _origin_msg(self) -> str:
        return ""

    def to_concrete_value(self) -> Any:
        return self._concrete("fill")

    def full_lower(self) -> Any:
        # So that one which outlives its `quaxify`, in a cache say, still works.
        array = self._concrete("fill")
        return self if array is None else array


class DeferredTracer(LazyTracer):
    """A `Deferred`, which is the plain array `settled` once anything has needed it."""

    __slots__ = ("settled",)

    def __init__(self, trace: Any, value: Value, aval: Any) -> None:
        super().__init__(trace, value, aval)
        self.settled = None

    def settle(self) -> Any:
        """The plain array, formed where the deferred steps would have formed it."""
        if self.settled is None:
            trace: Any = self._trace
            with _compat.set_current_trace(trace.parent), operation("deferred"):
                self.settled = dense(self.value, self.aval)
        return self.settled

    def _concrete(self, name: str) -> Any:
        if any(isinstance(x, _compat.Tracer) for x in jax.tree.leaves(self.value)):
            return None
        return None if isinstance(array := self.settle(), _compat.Tracer) else array


def _from_concrete(kind: type[QuaxTracer], name: str) -> Any:
    """An attribute that eager code can have of an array, but not of other tracers."""

    def get(self: QuaxTracer) -> Any:
        if (array := self._concrete(name)) is not None:
            return getattr(array, name)
        if hasattr(_compat.Tracer, name):
            return getattr(super(kind, self), name)
        return self.__getattr__(name)

    return get


def _converter(name: str) -> Any:
    get = _from_concrete(QuaxTracer, name)
    return lambda self, *args, **kwargs: get(self)(*args, **kwargs)


for _name in (
    "__array__", "__bool__", "__complex__", "__float__", "__int__", "item", "tobytes",
    "tolist",
):  # fmt: skip
    setattr(QuaxTracer, _name, _converter(_name))
for _name in (
    "addressable_data", "addressable_shards", "block_until_ready", "device", "devices",
):  # fmt: skip
    setattr(LazyTracer, _name, property(_from_concrete(LazyTracer, _name)))
