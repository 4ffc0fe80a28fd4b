"""Jacobians and Hessians as planned sparse arrays."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import quax

from .._bcoo import BCOO, wrap
from .._index.arrays import PyTree, Shape
from .._index.positions import Positions
from .._pattern import Pattern
from .._storage.assembly import GatherPlan, Route
from .linear import LinearMap, converted, pushforward


def jacobian(
    fun: Callable[..., PyTree],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
) -> Callable[..., PyTree]:
    """Like `jax.jacfwd`, but each Jacobian is a planned `BCOO`.

    The pattern is found from the program while it is traced, and holds at every point.
    The values then take one JVP for each group of columns that share no row: about
    seven for a five-point stencil, whatever its size. Use `jax.jit` to find the pattern
    only once.

    Args:
        fun: A function of arrays, or of pytrees of them.
        argnums: The argument or arguments to differentiate with respect to.
        has_aux: Whether `fun` returns a pair, whose second part is passed on as it is.
        holomorphic: Whether `fun` is holomorphic, as complex arguments require.

    Raises:
        ValueError: If the pattern is far from sparse, or cannot be found. The message
            names the operation.

    Examples:
        >>> import jax.numpy as jnp
        >>> from quax_sparse import jacobian
        >>> jacobian(lambda x: jnp.diff(x) ** 2)(jnp.arange(1000.0))
        BCOO(float32[999, 1000], nse=1998, planned)
    """

    @functools.wraps(fun)
    def differentiated(*args: PyTree, **kwargs: Any) -> PyTree:
        chosen = _chosen(argnums, args)
        wanted = [args[i] for i in chosen]
        wanted = wanted[0] if isinstance(argnums, int) else tuple(wanted)
        inputs, in_tree = jax.tree.flatten(wanted, is_leaf=quax.is_value)
        _check_arguments(inputs, holomorphic)
        # The pattern must not depend on the values of the other float arguments either.
        others, tree = jax.tree.flatten((args, kwargs))
        floats = {i: x for i, x in enumerate(others) if _is_float_array(x)}

        def call(inputs: list[jax.Array], floats: dict[int, jax.Array]) -> PyTree:
            args, kwargs = tree.unflatten(_replaced(others, floats))
            given = in_tree.unflatten(inputs)
            given = [given] if isinstance(argnums, int) else given
            out = fun(*_replaced(args, dict(zip(chosen, given))), **kwargs)
            return out[0] if has_aux else out

        outputs, out_tree = jax.tree.flatten(
            jax.eval_shape(call, inputs, floats), is_leaf=quax.is_value
        )
        _check_results(outputs, holomorphic)

        def push(point: PyTree, tangents: list[jax.Array]) -> PyTree:
            x, floats = point
            return pushforward(lambda x: call(x, floats), x)(x, tangents)

        rows = _blocks(LinearMap(push, (inputs, floats), inputs))
        result = out_tree.unflatten(map(in_tree.unflatten, rows))
        return (result, fun(*args, **kwargs)[1]) if has_aux else result

    return differentiated


def hessian(
    fun: Callable[..., PyTree],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
) -> Callable[..., PyTree]:
    """Like `jax.hessian`, but each Hessian is a planned `BCOO`.

    It is the `jacobian` of the gradient, and takes the same arguments. If `fun` has
    many results, their first derivatives are formed as a dense array.

    Examples:
        >>> import jax.numpy as jnp
        >>> from quax_sparse import hessian
        >>> hessian(lambda x: (jnp.diff(x) ** 4).sum())(jnp.arange(1000.0))
        BCOO(float32[1000, 1000], nse=2998, planned)
    """
    options = {"has_aux": has_aux, "holomorphic": holomorphic}
    return jacobian(jax.jacrev(fun, argnums, **options), argnums, **options)


def _replaced(items: Sequence[PyTree], new: Mapping[int, PyTree]) -> list[PyTree]:
    return [new.get(i, item) for i, item in enumerate(items)]


def _chosen(argnums: int | Sequence[int], args: tuple[PyTree, ...]) -> list[int]:
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)
    chosen = [i % len(args) for i in numbers if -len(args) <= i < len(args)]
    if len(set(chosen)) != len(numbers):
        raise TypeError(
            f"`argnums={argnums}` must name distinct positional arguments, but the "
            f"function was called with {len(args)}."
        )
    return chosen


def _is_float_array(x: object) -> bool:
    is_array = isinstance(x, jax.Array | np.ndarray)
    return is_array and jnp.issubdtype(x.dtype, jnp.inexact)


def _check_arguments(leaves: list[ArrayLike], holomorphic: bool) -> None:
    _check_plain(leaves, "an argument to differentiate")
    kind = jnp.complexfloating if holomorphic else jnp.floating
    for dtype in map(jnp.result_type, leaves):
        if not jnp.issubdtype(dtype, kind):
            raise TypeError(
                f"Cannot differentiate with respect to {dtype}. Convert the argument "
                "to a real float, or to a complex one and pass `holomorphic=True`."
            )


def _check_results(leaves: list[jax.ShapeDtypeStruct], holomorphic: bool) -> None:
    _check_plain(leaves, "a result")
    kind = jnp.complexfloating if holomorphic else jnp.inexact
    wanted = "complex floats" if holomorphic else "floats"
    for x in leaves:
        if not jnp.issubdtype(x.dtype, kind):
            raise TypeError(
                f"The function must return {wanted}, but gave {x.dtype}. Return what "
                "has no derivative with `has_aux=True`."
            )


def _check_plain(leaves: Sequence[object], role: str) -> None:
    if (x := next(filter(quax.is_value, leaves), None)) is not None:
        raise TypeError(
            f"A sparse derivative needs plain arrays, but {role} is a "
            f"{type(x).__name__}. Use the array that it holds, such as `a.data`, and "
            "build it inside the function, as with `a.with_data`."
        )


def _blocks(linear: LinearMap) -> list[list[BCOO]]:
    """The Jacobian of each result with respect to each argument."""
    products, sources = linear.products(differentiable=True)
    tops = np.cumsum([0, *(y.size for y in linear.outputs)]).tolist()
    lefts = np.cumsum([0, *(x.size for x in linear.inputs)]).tolist()
    pattern, rows = linear.pattern, []
    for y, top in zip(linear.outputs, tops):
        values = converted(products, y.aval.dtype)
        plans = (
            _block_plan(pattern, sources, (top, left), (y.shape, x.shape))
            for x, left in zip(linear.inputs, lefts)
        )
        rows.append([wrap(plan.apply([values])) for plan in plans])
    return rows


def _block_plan(
    pattern: Pattern,
    sources: np.ndarray,
    corner: tuple[int, int],
    shapes: tuple[Shape, Shape],
) -> GatherPlan:
    """How to take one block, with the axes of its result and its argument."""
    height, width = map(math.prod, shapes)
    slots = slice(*np.searchsorted(pattern.coords[0], [corner[0], corner[0] + height]))
    rows, columns = pattern.coords[:, slots] - np.array(corner, np.int32)[:, None]
    inside = (columns >= 0) & (columns < width)
    coords = [
        coordinate.astype(np.int32)
        for flat, shape in zip((rows, columns), shapes)
        for coordinate in (np.unravel_index(flat[inside], shape) if shape else ())
    ]
    valid = np.ones(np.count_nonzero(inside), bool)
    positions = Positions(tuple(coords), valid, shapes[0] + shapes[1])
    return GatherPlan(Route(positions, (sources[slots][inside],)))
