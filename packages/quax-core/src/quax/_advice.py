"""Errors that only quaxified code can meet, and what to write instead."""

import gc
import types

import jax

from ._containers import attributes
from ._dispatch.base import BaseTrace
from ._dispatch.tracer import QuaxTracer
from ._values.base import family
from ._values.value import Value

_LIFT = (
    "A Value that is closed over or built in quaxified code must go through "
    "`quax.lift` to be an operand of a `jax.lax` function."
)


def advise(error: Exception) -> None:
    """Add a note to an error from quaxified code, if Quax may be its cause."""
    notes = []
    if isinstance(error, AttributeError) and isinstance(error.obj, jax.Array):
        # In a `jit`, any array may stand for a Value of any type.
        notes = [
            f"For a {kind.__name__} in quaxified code, use {advice}."
            for kind in family(Value)
            if (advice := vars(kind).get("substitutes", {}).get(error.name))
        ]
    elif "__jax_array__" in f"{error} {error.__cause__}":  # JAX's own complaint.
        notes = [_LIFT]
    for note in notes:
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)


def check_no_tracer_inside(result: object, trace: BaseTrace) -> None:
    """Refuse a result that is no pytree, and holds a disguised Value."""
    pending, seen = [result], {}
    while pending:
        x = pending.pop()
        if type(x) is QuaxTracer and trace.owns(x):
            raise TypeError(
                f"A quaxified function returned a {type(result).__name__} that holds a "
                f"tracer of a {type(x.value).__name__}, which would leak: `quaxify` "
                "can turn tracers back into Values only in pytrees. Return the value "
                "itself, register the class with `jax.tree_util.register_dataclass`, "
                "or use `jax.tree_util.Partial` in place of a closure."
            )
        if id(x) not in seen:
            seen[id(x)] = x
            pending += _held_by(x)


def _held_by(x: object) -> list[object]:
    """What an object refers to, short of whole modules and JAX's caches."""
    if isinstance(x, jax.Array | type | types.ModuleType | types.FrameType):
        return []
    if isinstance(x, types.FunctionType):
        return [x.__closure__, x.__defaults__]
    if type(x).__module__.startswith(("jax.", "jaxlib.")):
        return list(attributes(x).values())
    return gc.get_referents(x)
