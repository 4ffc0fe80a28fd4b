"""Run existing JAX programs on custom array-like values."""

from . import _handlers as _handlers
from . import numpy
from ._compat import primitive
from ._deferred import Deferred
from ._explain import Explanation, explain, strict
from ._facts import Equality, known_equality, known_fill, known_literal
from ._handlers.calls import FunctionCall
from ._join import join
from ._lift import lift
from ._operators import Operators
from ._quaxify import apply, quaxify
from ._registry import register, register_function
from ._value import ArrayValue, Value, is_lifting, is_value, materialise
from ._watch import Materialisation, MaterialisationError

__all__ = [
    "ArrayValue",
    "Deferred",
    "Equality",
    "Explanation",
    "FunctionCall",
    "Materialisation",
    "MaterialisationError",
    "Operators",
    "Value",
    "apply",
    "explain",
    "is_lifting",
    "is_value",
    "join",
    "known_equality",
    "known_fill",
    "known_literal",
    "lift",
    "materialise",
    "numpy",
    "primitive",
    "quaxify",
    "register",
    "register_function",
    "strict",
]
