"""Spotting the dense gradient of a sparse or factored Value, for `explain`/`strict`.

`grad` inside `quaxify` forms that gradient from plain arrays, and never calls
`materialise`. But JAX gives a backward operation the source position of its forward
one. So we note where each such Value is consumed, and look for a backward operation
at the same position that builds a plain array of its size.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from .._constants.lazy import is_custom
from .._dispatch.tracer import QuaxTracer
from .._errors import operation, user_frames
from .._jax import _compat, primitives
from .._state import state
from .._values.value import ArrayValue, wraps_one_array
from .._values.watch import describe, mark_p


def observing(apply: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the trace's application of one primitive."""

    def observed(
        primitive: _compat.Primitive, args: Any, items: Sequence[Any], *rest: Any
    ) -> Any:
        outer = state.transposing
        state.transposing = backward = outer or _compat.is_transposing()
        try:
            with operation(primitive.name):
                out = apply(primitive, args, items, *rest)
        finally:
            state.transposing = outer
        compact = [x for x in items if _is_compact(x)]
        if compact and not backward and not primitive.multiple_results:
            state.consumed += [(_position(), _extent(x), type(x)) for x in compact]
        elif backward and not compact and primitive in primitives.ENLARGING:
            return _report(primitive, out)
        return out

    return observed


def _report(primitive: _compat.Primitive, out: Any) -> Any:
    if state.consumed and not isinstance(out, QuaxTracer):
        here = _position(), _extent(out)
        for position, extent, kind in state.consumed:
            if (position, extent) == here:
                entry = describe(kind, _compat.typeof(out), primitive.name, True)
                return mark_p.bind(out, entry=entry)
    return out


def _is_compact(x: Any) -> bool:
    stored = is_custom(x) and isinstance(x, ArrayValue) and not x.is_dense
    return stored and not wraps_one_array(x)


def _extent(x: Any) -> tuple[int, int]:
    """A shape's size and longest axis, which a transposed gradient shares."""
    return math.prod(x.shape), max(x.shape, default=1)


def _position() -> tuple[Any, ...]:
    return tuple((f.file_name, f.start_line, f.start_column) for f in user_frames())
