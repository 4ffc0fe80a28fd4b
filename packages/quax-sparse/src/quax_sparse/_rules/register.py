"""Registering rules that are written for storage, not for the BCOO around it."""

import functools
from collections.abc import Callable
from typing import Any

from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.typing import ArrayLike

import quax

from .._bcoo import BCOO, wrap
from .._storage.sharding import with_automatic_sharding
from .._storage.storage import storages, unwrap
from .marks import as_result, is_better_dense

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
            first = [primitive] if with_primitive else []
            bound = functools.partial(function, *first)
            quax.register(primitive)(_on_storage(primitive, bound))
        return function

    return add


def _on_storage(primitive: Primitive, function: Rule) -> Rule:
    def sparse_rule(*operands: BCOO | ArrayLike, **params: Any) -> Any:
        def types() -> ShapedArray | list[ShapedArray]:
            avals = map(quax.typeof, operands)
            return primitive.abstract_eval(*avals, **params)[0]

        stored = list(map(unwrap, operands))
        is_implied = all(x.is_implied for x in storages(stored))
        if is_implied and is_better_dense(primitive.name, stored):
            return NotImplemented
        call = functools.partial(function, **params)
        try:
            out = with_automatic_sharding(call, stored, types)
        except ValueError:
            if is_implied:  # It has met a limit that the plain array may not.
                return NotImplemented
            raise
        if isinstance(out, list):
            return [wrap(as_result(x, primitive.name, stored)) for x in out]
        return wrap(as_result(out, primitive.name, stored))

    return sparse_rule
