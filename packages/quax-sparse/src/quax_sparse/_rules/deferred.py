"""Elementwise steps that turn the implicit zeros into something else, or back again.

The implicit elements all go through the same steps, so one scalar follows them. Where
that is known to be zero again, as in `1 - cos(a)`, the result is a `BCOO`.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

import quax

from .._bcoo import wrap
from .._index.arrays import masked
from .._storage.filled import RULES
from .._storage.storage import Overlay, Storage, storages, unwrap
from . import elementwise
from .marks import as_result


def step(primitive: Primitive, values: Sequence[Any], params: dict[str, Any]) -> Any:
    """Apply a primitive to the stored values and to the fill, or decline."""
    if _on_mesh(values):
        return NotImplemented
    operands = list(map(unwrap, values))
    out = _absorbed(primitive, operands, params)
    if out is NotImplemented:
        out = _with_fill(primitive, operands, params)
    return wrap(as_result(out, primitive.name, operands))


def _with_fill(
    primitive: Primitive, operands: list[Any], params: dict[str, Any]
) -> Any:
    arrays, shape = storages(operands), elementwise.broadcast_shape(operands)
    if any(x.shape != shape for x in arrays):
        return NotImplemented
    bind = functools.partial(primitive.bind, **params)
    fills = list(map(_fill, operands))
    if primitive.name in ("add", "add_any", "sub") and len(arrays) == 1:
        fill = _shifted_fill(primitive, operands, fills, bind)
        if fill is not None:
            return Overlay(elementwise.evaluate(bind, operands, arrays[0]), fill)
    is_select = primitive.name == "select_n"
    chosen = _chosen(fills) if is_select else None
    if any(x is None for x in (fills if chosen is None else [fills[chosen]])):
        return NotImplemented
    target = elementwise.common(arrays, shape)
    if is_select:
        stored = elementwise.selected(operands, target)
    else:
        stored = elementwise.evaluate(bind, operands, target)
    if chosen is not None:
        fill = fills[chosen]
    elif (fill := _fold(primitive, operands, fills, params)) is None:
        scalars = _unless_full(stored, list(map(_actual, operands, fills)))
        fill = jnp.asarray(bind(*scalars), stored.data.dtype)
    return Overlay(stored, fill).simplified()


def _shifted_fill(
    primitive: Primitive, operands: list[Any], fills: list[Any], bind: Any
) -> Any:
    """The fill after the two sums in a softmax, each with one number for each row."""
    x, y = operands
    # What a mask has set to -inf stays so, even in a row whose maximum is -inf too.
    is_masked = isinstance(x, Overlay) and x.is_known and x.fill == -np.inf
    if is_masked and primitive.name == "sub" and quax.known_literal(y) is None:
        return x.fill
    side = 0 if storages([x]) else 1
    array, shift = operands[side], quax.unbroadcast(operands[1 - side])
    if fills[side] is None or not 1 < np.size(shift) < math.prod(array.shape):
        return None
    return bind(fills[0], shift) if side == 0 else bind(shift, fills[1])


def _on_mesh(values: Sequence[Any]) -> bool:
    """Whether JAX's types hold shardings here. A scalar fill cannot track those."""
    leaves = [x for x in jax.tree.leaves(values) if isinstance(x, jax.Array)]
    meshes = [jax.typeof(x).sharding.mesh for x in leaves]
    meshes.append(jax.sharding.get_abstract_mesh())
    return any(mesh.explicit_axes or mesh.manual_axes for mesh in meshes)


def _absorbed(primitive: Primitive, operands: list[Any], params: dict[str, Any]) -> Any:
    """Try the rules, such as `a * x`, that are sparse whatever the other operand."""
    if not any(isinstance(x, Storage) for x in operands):
        return NotImplemented
    if primitive.name in ("mul", "and"):
        return elementwise.multiply(primitive, *operands, **params)
    if primitive.name == "div":
        return elementwise.divide(primitive, *operands, **params)
    if primitive.name == "select_n":
        return elementwise.select(*operands)
    return NotImplemented


def _fill(x: Any) -> Any:
    """An operand's value at every implicit position: a NumPy scalar if it is known."""
    if isinstance(x, Overlay):
        return None if np.ndim(x.fill) else x.fill
    if isinstance(x, Storage):
        return x.data.dtype.type(0)
    if (literal := quax.known_literal(x)) is not None:
        return np.asarray(literal).astype(jax.typeof(x).dtype)[()]
    x = quax.unbroadcast(x)
    return jnp.reshape(x, ()) if math.prod(np.shape(x)) == 1 else None


def _chosen(fills: list[Any]) -> int | None:
    """Which operand a select takes at the implicit positions, if that is known."""
    which, *cases = fills
    if not isinstance(which, np.generic):
        return None
    return 1 + min(max(int(which), 0), len(cases) - 1)


def _actual(x: Any, fill: Any) -> Any:
    """The fill; but a plain scalar itself, as `known_literal` drops a zero's sign."""
    return fill if isinstance(x, Storage | Overlay) or np.ndim(x) else x


def _unless_full(stored: Storage, scalars: list[Any]) -> list[Any]:
    """The fills, or ones if every element is stored.

    The fill is then unused, but a function such as `log` has an infinite slope at
    zero, which would still make the gradient NaN.
    """
    size = math.prod(stored.shape)
    if stored.data.size < size:
        return scalars
    live = stored.merged()[1]
    used = live is not None and live.sum() < size
    return [masked(used, jnp.asarray(x), 1) for x in scalars]


def _fold(
    primitive: Primitive, operands: list[Any], fills: list[Any], params: dict[str, Any]
) -> Any:
    """The result's fill, if it is known."""
    if not all(isinstance(fill, np.generic) for fill in fills):
        return None
    # A literal zero may be either zero, and dividing by it tells them apart.
    choices = [
        [fill, -fill] if _may_be_negative_zero(x, fill) else [fill]
        for x, fill in zip(operands, fills)
    ]
    first, *others = (
        elementwise.on_scalars(primitive.bind, scalars, params)
        for scalars in itertools.product(*choices)
    )
    agree = all(x == first or (x != x and first != first) for x in others)
    return first if agree else None


def _may_be_negative_zero(x: Any, fill: np.generic) -> bool:
    plain = not isinstance(x, Storage | Overlay)
    return plain and fill == 0 and jnp.issubdtype(fill.dtype, jnp.floating)


RULES["defer_elementwise"] = step
