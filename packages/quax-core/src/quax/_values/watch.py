"""Reporting each materialisation to `explain` and `strict`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jax.interpreters import ad

from .._errors import applying, source_line
from .._jax import _compat, primitives
from .._state import WATCHING, changed, state


class MaterialisationError(RuntimeError):
    """A Value was materialised inside `quax.strict()`."""


class BadResultError(TypeError):
    """A hook returned something other than the array that its Value stands for."""


class Materialisation(NamedTuple):
    """One place where a program forms a Value's dense array, or its dense gradient.

    It may also be a plain array of the same size: see `Value.dense_budget`.

    Attributes:
        type: The Value's class.
        primitive: The name of the operation that needed the dense form.
        bytes: The size of the dense array.
        source: The user's file and line.
        gradient: Whether the array is the Value's gradient rather than the Value.
    """

    type: type
    primitive: str
    bytes: int
    source: str
    gradient: bool = False

    def __str__(self) -> str:
        what = "has a dense gradient from" if self.gradient else "is materialised for"
        return (
            f"{self.type.__name__} {what} `{self.primitive}` "
            f"({self.bytes:,} bytes) at {self.source}"
        )


class PlainArray(Materialisation):
    """A plain array as large as a Value that is over its `dense_budget`."""

    __slots__ = ()

    def __str__(self) -> str:
        step = f"`{self.primitive}`"
        if self.gradient:
            step = f"the backward pass of {step}"
        return (
            f"A plain array as large as a dense {self.type.__name__} is built for "
            f"{step} ({self.bytes:,} bytes) at {self.source}"
        )


@dataclasses.dataclass(frozen=True)
class Origin:
    """The type, operation and line at which a `Deferred` began, for reports.

    It is a static field. All Origins are equal, so that two values which differ only
    in where they came from have the same tree structure.
    """

    kind: type = dataclasses.field(compare=False)
    name: str = dataclasses.field(compare=False)
    line: str = dataclasses.field(compare=False)


def note_quaxify() -> None:
    """Tell `explain` that the function it is tracing calls `quaxify` itself."""
    if (watch := WATCHING.value) is not None and state.operation is None:
        watch.saw_quaxify = True


# `explain` reads entries from the finished jaxpr, where this identity marks them.
# So each call of a function counts, and a discarded trace of a loop body does not.
mark_p = primitives.identity("quax_materialised")
ad.primitive_jvps[mark_p] = lambda xs, ts, **kw: (mark_p.bind(*xs, **kw), ts[0])
ad.primitive_transposes[mark_p] = lambda ct, _, **kw: [
    ct if type(ct) is _compat.Zero else mark_p.bind(ct, **kw)
]


def describe(
    kind: type, aval: Any, name: str, remedy: str, *, gradient: bool = False
) -> Materialisation:
    """The entry for a dense array formed here; inside `strict`, raise it instead."""
    size = math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0
    entry = Materialisation(kind, name, size, source_line(), gradient)
    if WATCHING.value.strict:
        raise MaterialisationError(f"{entry}, inside `quax.strict()`. {remedy}.")
    return entry


def watched(value: object, materialise: Callable[[], Any]) -> Any:
    """Materialise a value, and report it once if that is part of an operation."""
    if type(origin := vars(value).get("_origin")) is not Origin:
        return _reported(type(value), value, materialise)
    with changed(line=origin.line), applying(origin.name):
        return _reported(origin.kind, value, materialise)


def _reported(kind: Any, value: Any, materialise: Callable[[], Any]) -> Any:
    if WATCHING.value is None or state.operation is None:
        return materialise()
    if state.materialising or kind.is_dense:  # Reported already, or free of cost.
        return materialise()
    remedy = "Register a rule for it, or avoid that operation"
    entry = describe(kind, value.aval(), state.operation, remedy)
    with changed(materialising=True):
        dense = materialise()
    return mark_p.bind(dense, entry=entry) if _compat.valid_jaxtype(dense) else dense
