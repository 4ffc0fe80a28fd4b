"""Results of a `jit` that are constants, though its operands are not.

Differentiating a `jit` makes it return the indices and masks that its derivative needs.
"""

import functools
from collections.abc import Sequence

import jax

from .._jax import _compat, primitives
from .._jax._compat import Equation, Jaxpr
from .._jax.jaxprs import propagate
from .._values.value import Item
from .knowledge import has_fixed_shape, record
from .lazy import is_custom
from .recipes import Recipe, derived_recipe, given_recipe, note_recipe, recipe_of

_UNDEFINED = Recipe(lambda: None, (), False)
"""In a branch, the slot for a residual that only another branch computes."""


def note_residuals(closed: Jaxpr, outs: Sequence[Item]) -> None:
    """Record the recipes of those results of a `jit` that no operand can change."""
    for x, recipe in zip(outs, _of_results(closed.jaxpr)):
        if recipe in (None, _UNDEFINED) or is_custom(x) or not has_fixed_shape(x):
            continue
        if recipe_of(x) is None:
            note_recipe(x, Recipe(lambda array: array, [recipe], True))
            record(x, "zeros", None)  # The recipe tells them all.


@_compat.cached_by_jaxpr
def _of_results(jaxpr: Jaxpr) -> list[Recipe | None]:
    """The recipes of those results of a jaxpr that depend on none of its inputs."""
    return _follow(jaxpr, [])


def _follow(jaxpr: Jaxpr, inputs: list[Recipe | None]) -> list[Recipe | None]:
    of_literal = functools.partial(given_recipe, portable=False)
    return propagate(jaxpr, inputs, of_literal, _of_equation, None)


def _of_equation(
    eqn: Equation, operands: list[Recipe | None]
) -> Sequence[Recipe | None]:
    primitive, params = eqn.primitive, eqn.params
    if primitive in primitives.UNINITIALISED or (
        primitive is jax.lax.broadcast_in_dim_p and operands == [_UNDEFINED]
    ):
        return [_UNDEFINED]
    if None not in operands:
        indices = range(len(eqn.outvars))
        return [derived_recipe(primitive, params, i, operands) for i in indices]
    if primitive is primitives.JIT:
        return _of_results(params["jaxpr"].jaxpr)
    if primitive is jax.lax.cond_p:
        results = zip(*(_follow(b.jaxpr, operands[1:]) for b in params["branches"]))
        defined = [[x for x in row if x is not _UNDEFINED] for row in results]
        return [row[0] if len(row) == 1 else None for row in defined]
    return []
