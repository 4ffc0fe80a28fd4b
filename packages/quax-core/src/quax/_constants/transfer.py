"""Passing what is known of a primitive's operands on to its results."""

from collections.abc import Sequence

import jax

from .._jax import primitives
from .._jax._compat import Params, Primitive, ShapedArray
from .._values.value import Item
from .inference import infer, remember_results
from .recipes import are_constants, note_columns, note_results
from .residuals import note_residuals
from .zeros import FOLLOWED, follow_zeros


def transfer(
    primitive: Primitive,
    items: Sequence[Item],
    avals: Sequence[ShapedArray],
    params: Params,
    outs: Sequence[Item],
    *,
    plain: bool,
) -> None:
    """Record what follows for the results; `plain` if no operand is a Value."""
    fact = infer(primitive, items, params)
    if fact is not None:
        remember_results(outs, fact, items)
    if plain and are_constants(items):
        note_results(primitive, items, params, outs)
    elif primitive in FOLLOWED and not isinstance(fact, frozenset):
        follow_zeros(primitive, items, avals, params, outs)
        if primitive is jax.lax.concatenate_p:
            note_columns(outs[0], items, params["dimension"])
        elif primitive is primitives.JIT and len(outs) > 1:
            note_residuals(params["jaxpr"], outs)


SOURCES = primitives.COMPARISONS | {primitives.JIT}
"""Something may be known of their results, even if nothing is of the operands."""
