"""Arrays that are computed from constants alone, and working out their entries.

Under `jit` even `jnp.eye(3)` is a tracer. So for each result whose operands are all
constants we note a recipe, the primitive and its operands' recipes, and follow it on
the host only if a rule asks.
"""

import functools
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .._jax import _compat, host, primitives
from .._jax._compat import Params, Primitive, ShapedArray, Tracer
from .._jax.context import is_staging
from .._jax.hijax import is_library_hijax
from .._values.base import is_value, typeof
from .._values.stand_in import StandIn
from .._values.value import Item
from .facts import Disguise, fact_of, known_literal, portable
from .knowledge import HOST, has_fixed_shape, knowledge, record
from .lazy import is_custom

T = TypeVar("T")

HUGE = 2**24
"""A rule that wants a few entries of a constant never makes us compute this many."""


class Recipe:
    """How to compute one array.

    Attributes:
        compute: From the operands' NumPy arrays to this one, or to `None` if it
            turns out to be no constant.
        is_portable: Whether only `iota` and literals such as 0 and 1 went into it, so
            that it cannot be an argument that changes from call to call.
        is_huge: Whether it, or an array that it comes from, has `HUGE` entries.
        is_elementwise: Whether `compute` works entry by entry.
    """

    __slots__ = (
        "array",
        "compute",
        "is_elementwise",
        "is_huge",
        "is_portable",
        "operands",
    )

    def __init__(
        self,
        compute: Callable[..., np.ndarray | None],
        operands: Sequence["Recipe"],
        portable: bool,
    ) -> None:
        self.compute: Callable[..., np.ndarray | None] | None = compute
        self.operands, self.is_portable = operands, portable
        self.array: np.ndarray | None = None
        self.is_huge = self.is_elementwise = False

    def evaluate(self) -> np.ndarray | None:
        """The entries, worked out once. A chain of recipes may be very long."""
        pending = [self]
        while pending:
            recipe = pending[-1]
            if waiting := [x for x in recipe.operands if x.compute is not None]:
                pending += waiting
                continue
            pending.pop()
            if recipe.compute is not None:
                arrays = [x.array for x in recipe.operands]
                if all(array is not None for array in arrays):
                    recipe.array = recipe.compute(*arrays)
                recipe.compute, recipe.operands = None, ()
        return self.array

    def entries_at(self, coords: Sequence[np.ndarray]) -> np.ndarray | None:
        """Some entries. Of a huge array, only those are computed."""

        @functools.cache
        def entries(recipe: Recipe) -> np.ndarray | None:
            if recipe.compute is None or not recipe.is_huge:
                if (array := recipe.evaluate()) is None:
                    return None
                index = (c if n > 1 else 0 for c, n in zip(coords, array.shape))
                return np.broadcast_to(array[tuple(index)], coords[0].shape)
            if not recipe.is_elementwise:
                return None
            parts = list(map(entries, recipe.operands))
            return None if any(x is None for x in parts) else recipe.compute(*parts)

        return entries(self)

    def digest(self) -> Hashable:
        """A short key that is equal for equal entries."""
        if (array := self.evaluate()) is None:
            return None
        return hashlib.sha256(array.tobytes()).digest()


def known_constant(
    x: Any, *, column: int | None = None, at: Sequence[np.ndarray] | None = None
) -> np.ndarray | None:
    """In a rule or a hook: the entries of `x`, if they are known while tracing.

    They are known for a NumPy array, a Python number and `iota`, and for whatever is
    computed from those alone, such as `jnp.eye(3)` or the indices of `.at[0, 1]`. They
    stay known inside inner jits, branches and loop bodies. A sub-program in which a
    rule asks is traced again for other entries.

    So that nothing is compiled for each value of an argument, a NumPy array or a
    number that eager code passes to its own `jit` or `cond` is not known there. Nor
    is a loop's carry, a slice of its `xs`, or a JAX array that comes from outside,
    unless it holds integers and a function under `jit` closes over it.

    Args:
        x: An operand.
        column: Ask only for `x[..., column]`. JAX joins the indices of `a[i, 0]` into
            one array, of which the second column is known even if `i` is traced.
        at: Ask only for `x[at]`, with a vector of coordinates for each axis. Then a
            huge mask, such as that of `jnp.tril`, is never computed whole.

    Returns:
        A read-only array of the shape and dtype of `x` or of that part, or `None`.
    """
    if column is not None:
        return _column(x, column)
    if isinstance(x, Disguise):
        x = x.value
    if is_custom(x) or not has_fixed_shape(x):
        return None
    array = None
    if (recipe := recipe_of(x)) is not None:
        array = recipe.evaluate() if at is None else recipe.entries_at(at)
    if array is None:
        # A literal may be known instead, but does not tell 0.0 from -0.0.
        literal, dtype = known_literal(x), typeof(x).dtype
        if literal is None or (literal == 0 and jnp.issubdtype(dtype, jnp.inexact)):
            return None
        array = np.asarray(literal).astype(dtype)
    return np.broadcast_to(array, typeof(x).shape if at is None else at[0].shape)


def _column(x: Item, column: int) -> np.ndarray | None:
    recipe = columns_of(x)
    if recipe is None or (array := recipe.evaluate()) is None:
        return None
    part = array[..., column]
    return None if np.ma.is_masked(part) else np.asarray(np.ma.getdata(part))


def columns_of(x: Item) -> Recipe | None:
    """The recipe of an array of indices, in which unknown columns are masked."""
    found = knowledge(x).columns
    if found is not None or (recipe := recipe_of(x)) is None:
        return found
    shape = typeof(x).shape
    return Recipe(lambda array: np.broadcast_to(array, shape), [recipe], False)


def note_columns(x: Item, operands: Sequence[Item], axis: int) -> None:
    """If `x` joins index arrays along its last axis, record how to compute it."""
    aval = typeof(x)
    is_index = jnp.issubdtype(aval.dtype, jnp.integer) and has_fixed_shape(aval)
    if not is_index or is_value(x):
        return
    if axis != aval.ndim - 1 or aval.shape[-1] > _MAX_RANK:
        return
    parts = [(recipe_of(y), typeof(y).shape) for y in operands]

    def entries(recipe: Recipe | None, shape: tuple[int, ...]) -> np.ndarray:
        array = None if recipe is None else recipe.evaluate()
        return np.ma.masked_all(shape, aval.dtype) if array is None else array

    def join() -> np.ndarray:
        return np.ma.concatenate([entries(*part) for part in parts], axis)

    record(x, "columns", Recipe(join, (), False))


_MAX_RANK = 32
"""An array of indices has a column for each axis, so a wider one is something else."""


def recipe_of(x: Item) -> Recipe | None:
    """How to compute a plain array or a lazy broadcast, if it is a constant."""
    if (entry := _entry(x)) is not None:
        return entry if type(entry) is Recipe else given_recipe(x, bool(entry))
    if issubclass(type(x), HOST):
        return given_recipe(x, _is_portable(x))
    return None


def as_arguments(operands: Sequence[Item]) -> list[Recipe | None]:
    """The recipes that pass with these operands into a `jit`, `cond` or `checkpoint`.

    In eager code each such call is compiled, and would be compiled again for each new
    value of a constant that it knew. So there we pass only those that cannot change.
    """
    if is_staging():
        return list(map(recipe_of, operands))
    return [recipe_of(x) if _is_portable(x) else None for x in operands]


def _entry(x: Item) -> Recipe | bool | None:
    """What the table holds for a constant: a tracer's recipe, or else a bool.

    A concrete array needs no recipe, so we keep only its `Recipe.is_portable`.
    """
    return knowledge(x).constant


def _is_portable(x: Item) -> bool:
    entry = _entry(x)
    if entry is None:
        return issubclass(type(x), HOST) and portable(fact_of(x)) is not None
    return entry.is_portable if type(entry) is Recipe else bool(entry)


def given_recipe(x: Item, portable: bool) -> Recipe:
    """The recipe of an array whose entries are at hand."""
    if isinstance(x, np.ndarray) and x.flags.writeable and is_staging():
        x = x.copy()  # Its owner may change it before a rule asks.
    return Recipe(lambda: _on_host(x), (), portable)


def _on_host(x: Item) -> np.ndarray | None:
    aval = typeof(x)
    is_array = type(aval) is ShapedArray and isinstance(aval.dtype, np.dtype)
    if not is_array or aval.dtype == jax.dtypes.float0:
        return None
    with np.errstate(all="ignore"):
        return np.asarray(x).astype(aval.dtype, copy=False)


def note_recipe(x: T, recipe: Recipe | None) -> T:
    """Record how to compute `x` for as long as `x` lives, and return `x`."""
    if recipe is not None:
        record(x, "constant", recipe)
    return x


def note_closed_over(operands: Sequence[Item]) -> None:
    """While staging: count concrete JAX arrays of integers as constants.

    They are often indices, which JAX turns into tracers before any rule sees them.
    """
    for x in operands:
        if isinstance(x, Tracer) or not isinstance(x, jax.Array):
            continue
        is_index = jnp.issubdtype(x.dtype, jnp.integer) and x.is_fully_addressable
        if is_index and _entry(x) is None:
            record(x, "constant", False)


def may_be_constant(x: Item) -> bool:
    """Whether `x` is plain, or stands in for an array that we can afford."""
    return not is_custom(x) or (isinstance(x, StandIn) and x.size < HUGE)


def are_constants(operands: Sequence[Item]) -> bool:
    """Whether all of these have recipes."""
    for x in operands:
        if not issubclass(type(x), HOST) and _entry(x) is None:
            return False
    return True


def note_results(
    primitive: Primitive | None,
    operands: Sequence[Item],
    params: Params,
    outs: Sequence[Item],
) -> None:
    """Record recipes for the results of a primitive on constants.

    A `primitive` of `None` means that the results are copies of the operands.
    """
    is_portable, recipes = all(map(_is_portable, operands)), None
    for index, x in enumerate(outs):
        if isinstance(x, HOST) or not may_be_constant(x) or not has_fixed_shape(x):
            continue
        if not isinstance(x, Tracer) and not is_value(x):
            # It is its own recipe, so a long eager loop builds no chain of them.
            if primitive is None or _is_foldable(primitive, params):
                record(x, "constant", is_portable)
        elif _entry(x) is None:
            if recipes is None:
                recipes = list(filter(None, map(recipe_of, operands)))
            compute = functools.partial(_compute, primitive, params, index)
            recipe = Recipe(compute, recipes, is_portable)
            recipe.is_elementwise = primitive in primitives.ELEMENTWISE
            recipe.is_huge = getattr(x, "size", 1) >= HUGE or any(
                operand.is_huge for operand in recipe.operands
            )
            record(x, "constant", recipe)


def derived_recipe(
    primitive: Primitive, params: Params, index: int, operands: Sequence[Recipe | None]
) -> Recipe | None:
    """The recipe of one result of a primitive, if all its operands have recipes."""
    recipes = list(filter(None, operands))
    if len(recipes) < len(operands):
        return None
    return Recipe(functools.partial(_compute, primitive, params, index), recipes, False)


def _is_foldable(primitive: Primitive, params: Params) -> bool:
    """Whether the results depend on the operands alone, on any device."""
    if primitive not in primitives.SELF_CONTAINED:
        return False
    if "_prim" in params and not is_library_hijax(params["_prim"]):
        return False
    return all(
        _is_foldable(eqn.primitive, eqn.params)
        for jaxpr in _compat.jaxprs_in_params(params)
        for eqn in jaxpr.eqns
    )


def _compute(
    primitive: Primitive | None, params: Params, index: int, *arrays: np.ndarray
) -> np.ndarray | None:
    if primitive is None or primitive in primitives.MOVING:
        return arrays[index]
    if not _is_foldable(primitive, params):
        return None
    out = host.bind_now(primitive, arrays, params)
    return _on_host(out[index] if primitive.multiple_results else out)
