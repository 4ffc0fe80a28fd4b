"""How a Value's leaves relate to its entries, as far as `materialise` shows."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Literal
from jax.typing import ArrayLike

from .._jax import _compat
from .._jax._compat import Jaxpr, PyTree, ShapedArray
from .._jax.jaxprs import stage
from .._jax.programs import is_elementwise_program, only_copies
from .._state import LIFTING, setting
from .base import (
    BaseValue,
    children,
    is_static,
    is_value,
    materialise,
    materialise_as,
    same_type,
    typeof,
)
from .pytrees import overrides
from .refusal import attempt, unless_refused


def leaves_line_up(value: BaseValue, parts: Sequence[ArrayLike | BaseValue]) -> bool:
    """Whether each entry of a value depends only on its leaves' entries there.

    Having the value's shape does not show that: so do the factors of a square matrix.
    """
    if len(parts) == 1 and is_value(parts[0]):
        return True  # The inner Value answers for itself.
    program = _dense_program(value)
    if program is None:
        # The type refuses, so there is no dense form to compare with. If it has one
        # leaf, as a Quantity does, that leaf can only be its entries.
        return len(parts) == 1
    jaxpr, consts = program
    has_arrays = any(typeof(const).ndim for const in consts)
    if has_arrays or not is_elementwise_program(jaxpr):
        return False
    # A size that `materialise` reads off a leaf looks like a literal. So try another.
    shape = typeof(value).shape
    other = _dense_program(value, shape=(sum(shape) + 2, *(n + 1 for n in shape)))
    return other is None or _literals(other[0]) == _literals(jaxpr)


def _literals(jaxpr: Jaxpr) -> list[str]:
    found = []
    for eqn in jaxpr.eqns:
        found += [str(var.val) for var in eqn.invars if isinstance(var, Literal)]
        for inner in _compat.jaxprs_in_params(eqn.params):
            found += _literals(inner)
    return found


def _dense_program(
    value: BaseValue, *, nested: bool = True, shape: tuple[int, ...] | None = None
) -> tuple[Jaxpr, list[Array]] | None:
    """`materialise` as a jaxpr of the leaves, and its constants; `None` if refused.

    Unless `nested`, a plain array takes the place of each Value among the leaves.
    Given a `shape`, every leaf has that.
    """
    is_leaf = None if nested else lambda x: x is not value and is_value(x)
    leaves, tree = jax.tree.flatten(value, is_leaf)

    def dense(*arrays: Array) -> list[Array]:
        rest = iter(arrays)
        parts = [leaf if is_static(leaf) else next(rest) for leaf in leaves]
        return [materialise_as(tree.unflatten(parts), None)]

    avals = [typeof(leaf) for leaf in leaves if not is_static(leaf)]
    if shape is not None:
        avals = [ShapedArray(shape, aval.dtype) for aval in avals]
    with setting(LIFTING, None):
        return attempt(lambda: stage(dense, avals))[0]


def wraps_one_array(value: BaseValue) -> bool:
    """Whether a value is one leaf of its own shape and dtype, however wrapped."""
    parts = [part for part in children(value) if not is_static(part)]
    if len(parts) != 1 or not same_type(typeof(parts[0]), typeof(value)):
        return False
    return not is_value(parts[0]) or wraps_one_array(parts[0])


def may_hold_entries(value: BaseValue) -> bool:
    """Whether a Value's one leaf is its entries, as far as `materialise` shows.

    It might hold their logarithms instead. A type that says what its tangents mean may
    scale the leaf there, as by a unit. One that refuses passes this test, so
    `linearity.py` looks further.
    """
    if not wraps_one_array(value):
        return False
    # A Value as the leaf answers for itself, unless `materialise` needs it to be one.
    program = _dense_program(value, nested=False) or _dense_program(value)
    may_scale = overrides(type(value), "to_tangent")
    if program is not None and not only_copies(program[0], may_scale):
        return False
    return all(map(may_hold_entries, filter(is_value, children(value))))


def entries(tangent: Any, *, relabel: bool) -> Array:
    """A tangent or a cotangent as a plain array.

    A Value such as a Quantity refuses to become one. JAX labels a gradient with its
    primal's unit in any case, so with `relabel` we then take the magnitude.
    """
    if not (relabel and is_value(tangent) and wraps_one_array(tangent)):
        return materialise(tangent)
    array = unless_refused(lambda: materialise(tangent))
    return only_leaf(tangent) if array is None else array


def only_leaf(value: PyTree) -> Array:
    """The array in a Value for which `wraps_one_array` holds."""
    (leaf,) = [x for x in jax.tree.leaves(value) if not is_static(x)]
    return leaf


def inexact_part(value: PyTree) -> PyTree:
    def is_inexact(x: Any) -> bool:
        return not is_static(x) and jnp.issubdtype(jnp.result_type(x), jnp.inexact)

    return eqx.filter(value, is_inexact)


def dense_form(value: BaseValue) -> tuple[Callable[[PyTree], Array], PyTree]:
    """`materialise` as a function of the differentiable leaves, and those leaves."""
    return lambda part: materialise(eqx.combine(part, value)), inexact_part(value)
