"""Which entries of an array are known to be zero, as in `jnp.array([x, 0])`.

A fill is zero throughout, and a constant is known throughout. This covers what lies
between. As with constants, we only note how each array came about, and work out its
zeros if a rule asks.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike

from .._jax import primitives
from .._jax._compat import Aval, Equation, Jaxpr, Params, Primitive, ShapedArray, Tracer
from .._jax.context import is_staging
from .._jax.jaxprs import array_types, propagate
from .._values.base import typeof
from .._values.value import Item
from .facts import UNDECIDED, ZERO_OR_NAN, Disguise, fact_of
from .knowledge import HOST, has_fixed_shape, knowledge, record
from .masks import MASK_RULES, NONE, SCATTERS, Operand
from .recipes import (
    Recipe,
    columns_of,
    derived_recipe,
    given_recipe,
    may_be_constant,
    recipe_of,
)

T = TypeVar("T")

# An array keeps alive the constants that its zeros come from. In eager code nothing
# else would, so we follow only small ones there, and only so far back.
_EAGER_SIZE, _STAGED_SIZE, _DEPTH = 2**12, 2**22, 2**10


class Zeros:
    """How to find the zeros of one array.

    Attributes:
        compute: From `data` (see `known_zeros`) and the operands' masks, to a mask
            that broadcasts to the array's shape.
    """

    __slots__ = ("compute", "depth", "masks", "operands")

    def __init__(
        self, compute: Callable[..., np.ndarray], operands: Sequence["Zeros"] = ()
    ) -> None:
        self.compute, self.operands = compute, operands
        self.depth = 1 + max([x.depth for x in operands], default=0)
        self.masks: dict[bool, np.ndarray] = {}

    def evaluate(self, data: bool) -> np.ndarray:
        """The mask, worked out once."""
        pending: list[Zeros] = [self]
        while pending:
            node = pending[-1]
            if data in node.masks:
                pending.pop()
            elif waiting := [x for x in node.operands if data not in x.masks]:
                pending += waiting
            else:
                mask = node.compute(data, *(x.masks[data] for x in node.operands))
                node.masks[data] = mask if mask.any() else NONE
        return self.masks[data]


ALL, NO = Zeros(lambda _: ~NONE), Zeros(lambda _: NONE)


def known_zeros(x: Any, *, data: bool = False) -> np.ndarray | None:
    """In a rule or a hook: which entries of `x` are known to be zero while tracing.

    They start from literal zeros and from those of a `quax.known_constant`. Quax
    follows them through indexing, joining, sums, products and inner jits, whether
    the other entries are plain or belong to a Value. Such an entry has no tangent. It
    may be NaN instead, as `0 * inf` is.

    Args:
        x: An operand.
        data: Whether to read JAX arrays that nothing is tracing, too. Their zeros may
            be accidents of one call, so ask only where you would otherwise refuse.

    Returns:
        A read-only boolean array of the shape of `x`, or `None` if no entry is known.
    """
    if isinstance(x, Disguise):
        x = x.value
    if not has_fixed_shape(x):
        return None
    mask = zeros_of(x).evaluate(data) | _of_contents(x, data)
    return np.broadcast_to(mask, typeof(x).shape) if mask.any() else None


def _is_concrete(x: object) -> bool:
    if isinstance(x, Tracer) or not isinstance(x, jax.Array):
        return False
    readable = not x.is_deleted() and x.is_fully_addressable
    return readable and isinstance(x.dtype, np.dtype)


def zeros_of(x: Item, size: float = math.inf, *, reads: bool = True) -> Zeros:
    """The zeros of an array or a Value.

    Args:
        size: A constant with more entries than this is passed over.
        reads: Whether the result may keep a concrete `x` alive, to read it if asked.
    """
    if isinstance(fact := fact_of(x), frozenset):
        return ALL if fact - UNDECIDED <= ZERO_OR_NAN else NO
    if (zeros := knowledge(x).zeros) is not None:
        return zeros
    if not may_be_constant(x) or not has_fixed_shape(x) or getattr(x, "size", 1) > size:
        return NO
    if isinstance(x, HOST):
        # Its owner may change it before a rule asks.
        mask = np.asarray(x) == 0 if np.asarray(x).dtype != jax.dtypes.float0 else NONE
        return Zeros(lambda _: mask) if mask.any() else NO
    if (recipe := recipe_of(x)) is not None:
        return _of_constant(recipe)
    if reads and not isinstance(x, Tracer):
        return Zeros(functools.partial(_of_contents, x))
    return NO


def _of_contents(x: Item, data: bool) -> np.ndarray:
    return np.asarray(x) == 0 if data and _is_concrete(x) else NONE


def _of_constant(recipe: Recipe) -> Zeros:
    return Zeros(lambda _: NONE if (array := recipe.evaluate()) is None else array == 0)


def both(a: Zeros, b: Zeros, shape: tuple[int, ...]) -> Zeros:
    """The zeros that two arrays of this shape share."""
    return Zeros(lambda _, x, y: np.broadcast_to(x & y, shape), [a, b])


def note_zeros(x: T, zeros: Zeros) -> T:
    """Record how to find the zeros of `x` for as long as `x` lives, and return `x`."""
    if zeros is not NO:
        record(x, "zeros", zeros)
    return x


def follow_zeros(
    primitive: Primitive,
    items: Sequence[Item],
    avals: Sequence[ShapedArray],
    params: Params,
    outs: Sequence[Item],
) -> None:
    """Note the zeros of the results of a primitive that is in `FOLLOWED`."""
    staging = is_staging()
    size = _STAGED_SIZE if staging else _EAGER_SIZE
    zeros = [zeros_of(x, size, reads=staging) for x in items]
    if _has_none(primitive, zeros) or not all(map(has_fixed_shape, [*avals, *outs])):
        return
    recipes = [
        recipe_of(x) if _may_index(aval) and aval.size <= size else None
        for x, aval in zip(items, avals)
    ]
    if primitive in SCATTERS and avals[1].size <= size:
        recipes[1] = columns_of(items[1])
    for index, x in enumerate(outs):
        # A result that is one of the operands has its zeros already.
        if all(x is not item for item in items):
            found = _derive(primitive, params, index, zeros, recipes, avals)
            note_zeros(x, found if found.depth <= _DEPTH else NO)


FOLLOWED = frozenset({*MASK_RULES, primitives.JIT})


def _has_none(primitive: Primitive, zeros: Sequence[Zeros]) -> bool:
    if primitive in primitives.ADDING:
        return NO in zeros
    return primitive is not primitives.JIT and zeros.count(NO) == len(zeros)


def _may_index(aval: Aval) -> bool:
    dtype = getattr(aval, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in "biu"


def _derive(
    primitive: Primitive,
    params: Params,
    index: int,
    zeros: Sequence[Zeros],
    recipes: Sequence[Recipe | None],
    avals: Sequence[ShapedArray],
) -> Zeros:
    """The zeros of one result of a primitive, from what is known of its operands."""
    if primitive is primitives.JIT:

        def through(data: bool, *_: np.ndarray) -> np.ndarray:
            return of_results(params["jaxpr"], zeros, recipes)[index].evaluate(data)

        return Zeros(through, zeros)

    def compute(_: bool, *masks: np.ndarray) -> np.ndarray:
        if all(mask is NONE for mask in masks):
            return NONE
        operands = [
            Operand(mask, aval, recipe.evaluate if recipe else lambda: None)
            for mask, aval, recipe in zip(masks, avals, recipes)
        ]
        out = MASK_RULES[primitive](primitive, operands, params)
        return np.asarray(out[index] if isinstance(out, list | tuple) else out)

    return Zeros(compute, zeros)


def of_results(
    closed: Jaxpr, zeros: Sequence[Zeros], recipes: Sequence[Recipe | None]
) -> list[Zeros]:
    """The zeros of a jaxpr's results, from what is known of its arguments."""
    inputs = [(zeros_of(const), recipe_of(const)) for const in closed.consts]
    inputs += zip(zeros, recipes, strict=True)
    results = propagate(closed.jaxpr, inputs, _of_literal, _of_equation, (NO, None))
    return [found for found, _ in results]


_Pair = tuple[Zeros, Recipe | None]
"""A variable's zeros, and its recipe, since it may be another step's indices."""


def _of_literal(value: ArrayLike) -> _Pair:
    recipe = given_recipe(value, False)
    return _of_constant(recipe) if np.any(value == 0) else NO, recipe


def _of_equation(eqn: Equation, operands: list[_Pair]) -> list[_Pair]:
    if not all(has_fixed_shape(var.aval) for var in (*eqn.invars, *eqn.outvars)):
        return []
    primitive, params, avals = eqn.primitive, eqn.params, array_types(eqn.invars)
    zeros, recipes = [pair[0] for pair in operands], [pair[1] for pair in operands]
    is_followed = primitive in FOLLOWED and not _has_none(primitive, zeros)
    results = []
    for index in range(len(eqn.outvars)):
        recipe = derived_recipe(primitive, params, index, recipes)
        if is_followed:
            found = _derive(primitive, params, index, zeros, recipes, avals)
        else:
            found = NO if recipe is None else _of_constant(recipe)
        results.append((found, recipe))
    return results


@dataclasses.dataclass(frozen=True)
class Mask:
    """The zeros of one array, in a form that can be part of a cache's key."""

    shape: tuple[int, ...]
    entries: bytes

    @classmethod
    def of(cls, zeros: Zeros, data: bool = False) -> "Mask | None":
        """The mask of some zeros; `None` if there turn out to be none."""
        mask = zeros.evaluate(data)
        return None if mask is NONE else cls(mask.shape, mask.tobytes())

    @functools.cached_property
    def zeros(self) -> Zeros:
        """The reverse of `of`."""
        return Zeros(lambda _: np.frombuffer(self.entries, bool).reshape(self.shape))
