"""Spotting the dense gradient of a sparse or factored Value, for `explain`/`strict`.

`grad` inside `quaxify` forms that gradient from plain arrays, and never calls
`materialise`. But JAX gives a backward operation the source position of its forward
one. So we note where each array and Value is consumed, and look for a backward
operation at the same position that builds a plain array of its size.

The layers of a model share a position, and a dense one may be as large as a sparse
one. They differ in what they were multiplied by, which the gradient is built from.
Where even that does not tell them apart, the gradient is reported.
"""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .._constants.lazy import is_compact
from .._dispatch.operation import Dispatch, Operation, Results
from .._dispatch.tracer import QuaxTracer
from .._errors import applying, user_frames
from .._jax import primitives
from .._jax._compat import Primitive
from .._jax.context import Traceback, current_traceback, is_transposing
from .._state import changed, state
from .._values.base import typeof
from .._values.value import Item, Value
from .._values.watch import describe, mark_p

Position = tuple[tuple[str, int, int], ...]
"""The file, line and column of each of the user's frames."""


@dataclasses.dataclass(eq=False)
class _Use:
    """One operand of a forward operation.

    Attributes:
        kind: Its class if it is a compact Value, and otherwise `None`.
        partners: Weak references to the operation's other operands.
    """

    kind: type | None
    extent: tuple[int, int]
    primitive: Primitive
    traceback: Traceback | None
    partners: Sequence[Callable[[], object]]

    @functools.cached_property
    def position(self) -> Position:
        return _position(self.traceback)

    def met_any(self, operands: Sequence[Item]) -> bool:
        return any(partner() is x for partner in self.partners for x in operands)


def observing(apply: Dispatch) -> Dispatch:
    """Wrap the trace's application of one primitive."""

    def observed(op: Operation) -> Results:
        primitive, items = op.primitive, op.items
        backward = state.transposing or is_transposing()
        with changed(transposing=backward), applying(primitive.name):
            out = apply(op)
        compact = list(filter(is_compact, items))
        if not backward and not primitive.multiple_results:
            _note_uses(primitive, compact or items, items)
        elif backward and not compact and primitive in primitives.ENLARGING:
            return _report(primitive, items, out)
        return out

    return observed


def _note_uses(
    primitive: Primitive, used: Sequence[Item], items: Sequence[Item]
) -> None:
    traceback = current_traceback()
    arrays = [x for x in items if isinstance(x, jax.Array | np.ndarray | Value)]
    for x in used:
        if is_compact(x) or getattr(x, "shape", ()):
            partners = [weakref.ref(y) for y in arrays if y is not x]
            kind = type(x) if is_compact(x) else None
            state.uses[_Use(kind, _extent(x), primitive, traceback, partners)] = None


def _report(primitive: Primitive, items: Sequence[Item], out: Any) -> Any:
    if isinstance(out, QuaxTracer):
        return out
    extent, traceback = _extent(out), current_traceback()
    uses = [use for use in state.uses if use.extent == extent]
    if not any(use.kind for use in uses):
        return out
    position = _position(traceback)
    uses = [use for use in uses if use.position == position]
    consumers = {use.primitive for use in uses if use.kind}
    uses = [use for use in uses if use.primitive in consumers]
    uses = [use for use in uses if use.met_any(items)] or uses
    # Differentiating a jaxpr gives both passes of an equation its one traceback.
    uses = [use for use in uses if use.traceback is traceback] or uses
    if (kind := next((use.kind for use in uses if use.kind), None)) is None:
        return out
    remedy = "Put `grad` outside `quaxify` to differentiate the stored leaves"
    entry = describe(kind, typeof(out), primitive.name, remedy, gradient=True)
    return mark_p.bind(out, entry=entry)


def _extent(x: Any) -> tuple[int, int]:
    """A shape's size and longest axis, which a transposed gradient shares."""
    if not all(type(n) is int for n in x.shape):
        return -1, -1
    return math.prod(x.shape), max(x.shape, default=1)


def _position(traceback: Traceback | None) -> Position:
    frames = user_frames(traceback)
    return tuple((f.file_name, f.start_line, f.start_column) for f in frames)
