"""Run existing JAX programs on custom array-like values."""

from . import _handlers as _handlers
from . import _whole as _whole
from . import families, numpy
from ._constants.facts import Equality, known_equality, known_fill, known_literal
from ._constants.lazy import unbroadcast
from ._constants.recipes import known_constant
from ._constants.zeros import known_zeros
from ._dispatch.registry import register, register_function
from ._explain.reports import Explanation, explain, strict
from ._handlers.calls import FunctionCall
from ._jax.context import scan_depth
from ._jax.patches import held_weakly
from ._jax.primitives import primitive
from ._lift import lift
from ._operators import Operators
from ._quaxify import apply, quaxify
from ._state import sees_leaves
from ._subprograms.joining import join
from ._values.array_value import ArrayValue, is_lifting
from ._values.base import is_value, materialise, typeof
from ._values.deferred import Deferred
from ._values.foreign import register_foreign
from ._values.stand_in import StandIn
from ._values.value import Value
from ._values.watch import Materialisation, MaterialisationError

# `quax_core` looks for this name, to tell our package from PyPI's `quax`.
_IS_QUAX_CORE = True

__all__ = [
    "ArrayValue",
    "Deferred",
    "Equality",
    "Explanation",
    "FunctionCall",
    "Materialisation",
    "MaterialisationError",
    "Operators",
    "StandIn",
    "Value",
    "apply",
    "explain",
    "families",
    "held_weakly",
    "is_lifting",
    "is_value",
    "join",
    "known_constant",
    "known_equality",
    "known_fill",
    "known_literal",
    "known_zeros",
    "lift",
    "materialise",
    "numpy",
    "primitive",
    "quaxify",
    "register",
    "register_foreign",
    "register_function",
    "scan_depth",
    "sees_leaves",
    "strict",
    "typeof",
    "unbroadcast",
]
