"""Refusing a backward rule that reads a sparse result's cotangent everywhere.

With `grad` outside `quaxify`, a sparse result has a cotangent only at its entries. That
is all that a true derivative needs. But a straight-through rule hands the cotangent to
a dense input whole, and would get zeros for the rest. To find such a rule, we trace it
once more on a dense cotangent, and follow that until a sparse operand masks it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ..._constants.lazy import is_custom
from ..._dispatch.operation import Scope
from ..._dispatch.run import run
from ..._errors import source_line
from ..._jax import primitives
from ..._jax._compat import Params, Primitive, ShapedArray
from ..._jax.jaxprs import stage
from ..._quaxify import apply
from ..._state import WATCHING, changed, setting
from ..._subprograms.specs import OperandSpec
from ..._values.array_value import ArrayValue
from ..._values.base import is_value, typeof
from ..._values.value import Item, has_implicit_entries
from .backward import Backward


class _Unmasked(ArrayValue):
    """An array that may depend on the cotangent where the result stores nothing.

    Attributes:
        is_pooled: Whether a sum or a maximum, such as a norm, has brought those entries
            to bear on all the others.
    """

    array: Array
    is_pooled: bool = eqx.field(static=True, default=False)

    def aval(self) -> ShapedArray:
        return typeof(self.array)

    def materialise(self) -> Array:
        return self.array

    def join(self, other: Item) -> tuple["_Unmasked", "_Unmasked"]:
        is_pooled = self.is_pooled or (type(other) is _Unmasked and other.is_pooled)
        # Only the types of the results are used.
        zeros = jnp.zeros_like(self.array)
        return _Unmasked(self.array, is_pooled), _Unmasked(zeros, is_pooled)

    @staticmethod
    def default(primitive: Primitive, values: Sequence[Any], params: Params) -> Any:
        own = [x for x in values if isinstance(x, _Unmasked)]
        is_pooled = (
            any(x.is_pooled for x in own)
            or primitive in primitives.REDUCTIONS
            or (primitive is jax.lax.dot_general_p and len(own) == 2)
        )
        values = [x.array if isinstance(x, _Unmasked) else x for x in values]
        out = apply(functools.partial(primitive.bind, **params), *values)
        follow = lambda x: x if is_value(x) else _Unmasked(x, is_pooled)
        return list(map(follow, out)) if primitive.multiple_results else follow(out)


def refuse_if_read_everywhere(
    scope: Scope,
    name: str,
    backward: Backward,
    items: Sequence[Item],
    avals: Sequence[Any],
    primals: Sequence[Item | None],
    n_residuals: int,
) -> None:
    """Check `backward(*items)`, whose arguments are as for `backward_on_leaves`."""
    sparse = {
        i: x
        for i, x in enumerate(items)
        if i >= n_residuals and has_implicit_entries(x)
    }
    if not sparse:
        return
    layout = lambda x: OperandSpec.of(x).knowing(None) if is_custom(x) else None
    layouts = set(map(layout, sparse.values()))
    # An input that is laid out like the result needs no more than the result has,
    # unless the rule pools the cotangent's entries.
    exposed = [x is not None and {layout(x)} != layouts for x in primals]
    reads = []

    def probe(*cotangents: Array) -> list[Array]:
        given = dict(enumerate(items)) | dict(zip(sparse, map(_Unmasked, cotangents)))
        results = run(scope, lambda *xs: backward(*xs)[0], [*given.values()], avals)[0]
        for x, primal, is_exposed in zip(results, primals, exposed):
            if isinstance(x, _Unmasked) and primal is not None:
                reads.append(is_exposed or x.is_pooled)
        return []

    try:
        with setting(WATCHING, None), changed(probing=True, uses={}):
            stage(probe, [avals[i] for i in sparse])
    except (IndexError, TypeError, ValueError):
        # The rule needs concrete numbers, or would make a huge operand dense.
        reads.extend(exposed)
    if any(reads):
        kind = type(next(iter(sparse.values()))).__name__
        raise TypeError(
            f"`{name}` returns a {kind}, whose cotangent is known only at its stored "
            "entries, but its backward rule may read the others (at "
            f"{source_line()}). Put `grad` inside `quaxify`, or give the function "
            "dense operands."
        )
