"""The tracers that disguise Values as arrays."""

import functools
import operator
from collections.abc import Callable
from typing import Any, SupportsIndex

import jax
from jax import Array

from .._constants.facts import Disguise
from .._errors import as_operation
from .._jax import _compat
from .._jax._compat import Trace, Tracer
from .._jax.context import is_staging
from .._state import sees_leaves
from .._values.base import is_value
from .._values.deferred import is_deferred
from .._values.value import Value
from .operation import dense, revealed


class QuaxTracer(Tracer, Disguise):
    """A Value inside quaxified code. Plain arrays are never wrapped."""

    __slots__ = ("value",)

    def __init__(self, trace: Trace, value: Value, aval: Any) -> None:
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

    def __getitem__(self, index: object) -> Any:
        steps = type(self.value).index_in_steps(self.value, index)
        if steps is NotImplemented:
            return super().__getitem__(index)
        return functools.reduce(operator.getitem, steps, self)

    @sees_leaves
    def _contents(self) -> list[tuple[str, Any]]:
        # `jax.closure_convert` looks here for anything that is being differentiated.
        return [("leaf", x) for x in jax.tree.leaves(self.value)]

    def _origin_msg(self) -> str:
        kind = type(self.value).__name__
        return f"\nIt stands for a {kind}, whose entries JAX cannot read in `quaxify`."

    def to_concrete_value(self) -> Any:
        # JAX often asks only whether there is one, so we answer with the tracer, which
        # NumPy can read. Not for a scalar, which JAX would then read without need.
        if not getattr(self.aval, "shape", ()) or is_staging():
            return None
        return None if _is_traced(self.value) else self

    def __index__(self) -> int:
        if getattr(self.aval, "shape", ()):
            raise TypeError("Only an integer scalar can be converted to an index.")
        return super().__index__()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if _is_traced(self.value):
            return super().__reduce_ex__(protocol)
        value = _below(_compat.eval_trace, "pickle", revealed, self)
        return operator.getitem, ((value,), 0)

    def _concrete(self, name: str) -> Array | None:
        """The array that this stands for, if no transformation is tracing it."""
        if _is_traced(self.value):
            return None
        return _below(_compat.eval_trace, name, dense, self)


class StandInTracer(QuaxTracer):
    """A Value that the user takes for a plain array.

    It is a lazy broadcast, a `Deferred` or a `StandIn`. In eager code it acts as that
    array, even once `quaxify` has returned.

    Attributes:
        array: The plain array, once anything has needed it.
    """

    __slots__ = ("array",)

    def __init__(self, trace: Trace, value: Value, aval: Any) -> None:
        super().__init__(trace, value, aval)
        self.array = None

    def as_array(self) -> Any:
        """The plain array, formed once, on the trace that would have formed it."""
        if self.array is None:
            trace: Any = self._trace
            below = trace.parent_trace
            below = below if below.is_valid() else _compat.eval_trace
            self.array = _below(below, "deferred", revealed, self)
        return self.array

    def _origin_msg(self) -> str:
        return ""

    def _concrete(self, name: str) -> Array | None:
        if _is_traced(self.value) or isinstance(self.as_array(), Tracer):
            return None
        if is_value(self.array):
            return _below(_compat.eval_trace, name, dense, self)
        return self.array

    def to_concrete_value(self) -> Any:
        # `jnp.asarray` asks only whether there is one, which must not allocate it.
        is_lazy = not is_deferred(self.value) and self.array is None
        if is_lazy and self.ndim and not is_staging():
            return None if _is_traced(self.value) else self
        return self._concrete("deferred")

    def full_lower(self) -> Any:
        if not is_deferred(self.value) and _is_running(self._trace):
            return self
        # So that one which outlives its `quaxify`, in a cache say, still works.
        array = self._concrete("deferred")
        return self if array is None else array


def _is_running(trace: Any) -> bool:
    """Whether an operation would now reach a trace of this one's scope."""
    current = _compat.trace_state.trace
    while current is not None and getattr(current, "scope", None) is not trace.scope:
        current = getattr(current, "parent_trace", None)
    return current is not None


@sees_leaves
def _is_traced(value: Value) -> bool:
    return any(isinstance(x, Tracer) for x in jax.tree.leaves(value))


def _below(trace: Trace, name: str, convert: Callable[..., Any], x: QuaxTracer) -> Any:
    """Convert a tracer's Value to an array, as an operation on another trace."""
    with _compat.set_current_trace(trace):
        return as_operation(name, convert)(x.value, x.aval)


def _from_concrete(kind: type[QuaxTracer], name: str) -> Callable[[QuaxTracer], Any]:
    """A getter for an attribute, such as `tolist`, that only a concrete array has."""

    def get(self: QuaxTracer) -> Any:
        if (array := self._concrete(name)) is not None:
            return getattr(array, name)
        if hasattr(Tracer, name):
            return getattr(super(kind, self), name)
        return self.__getattr__(name)

    return get


def _method(kind: type[QuaxTracer], name: str) -> Callable[..., object]:
    get = _from_concrete(kind, name)
    return lambda self, *args, **kwargs: get(self)(*args, **kwargs)


for _name in (
    "__array__", "__bool__", "__complex__", "__float__", "__int__", "item", "tobytes",
    "tolist",
):  # fmt: skip
    setattr(QuaxTracer, _name, _method(QuaxTracer, _name))
for _name in ("__dlpack__", "__dlpack_device__"):
    setattr(StandInTracer, _name, _method(StandInTracer, _name))
for _name in (
    "addressable_data", "addressable_shards", "block_until_ready", "committed",
    "copy_to_host_async", "device", "devices", "global_shards", "is_deleted",
    "is_fully_addressable", "is_fully_replicated", "is_ready", "sharding",
):  # fmt: skip
    setattr(StandInTracer, _name, property(_from_concrete(StandInTracer, _name)))
