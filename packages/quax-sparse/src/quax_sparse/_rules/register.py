"""Registering rules that are written for storage, not for the BCOO around it."""

import functools
from collections.abc import Callable
from typing import Any

from jax.extend.core import Primitive
from jax.typing import ArrayLike

import quax

from .._bcoo import BCOO, wrap
from .._sharding import with_automatic_sharding
from .._storage import unwrap

Rule = Callable[..., Any]


def rule(
    *names: str | Primitive, with_primitive: bool = False
) -> Callable[[Rule], Rule]:
    """Use a function for those of these primitives that this JAX has.

    It gets a `Storage` for each sparse operand, after the primitive itself if
    `with_primitive`, and returns storage, plain arrays or `NotImplemented`.
    """

    def add(function: Rule) -> Rule:
        found = (quax.primitive(x) if isinstance(x, str) else x for x in names)
        for primitive in filter(None, found):
            bound = (
                functools.partial(function, primitive) if with_primitive else function
            )
            quax.register(primitive)(_on_storage(primitive, bound))
        return function

    return add


def _on_storage(primitive: Primitive, function: Rule) -> Rule:
    def sparse_rule(*operands: BCOO | ArrayLike, **params: Any) -> Any:
        def types() -> Any:
            avals = map(quax.typeof, operands)
            return primitive.abstract_eval(*avals, **params)[0]

        call = functools.partial(function, **params)
        out = with_automatic_sharding(call, list(map(unwrap, operands)), types)
        return list(map(wrap, out)) if isinstance(out, list) else wrap(out)

    return sparse_rule
