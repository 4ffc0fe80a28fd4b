"""Elementwise steps that turn the implicit zeros into something else, or back again.

The implicit elements all go through the same steps, so one scalar follows them. Where
that is known to be zero again, as in `1 - cos(a)`, the result is a `BCOO`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from types import NotImplementedType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.typing import ArrayLike

import quax

from .._bcoo import wrap
from .._index.arrays import masked
from .._storage.deferred import RULES
from .._storage.storage import Background, Operand, Overlay, Storage, storages, unwrap
from . import elementwise
from .marks import as_result


def step(
    primitive: Primitive,
    values: Sequence[ArrayLike | quax.Value],
    params: dict[str, Any],
) -> quax.Value | NotImplementedType:
    """Apply a primitive to the stored values and to the background, or decline."""
    if _on_mesh(values):
        return NotImplemented
    operands = list(map(unwrap, values))
    out = _absorbed(primitive, operands, params)
    if out is NotImplemented:
        out = _with_background(primitive, operands, params)
    return wrap(as_result(out, primitive.name, operands))


def _with_background(
    primitive: Primitive, operands: list[Operand | Overlay], params: dict[str, Any]
) -> Storage | Overlay | NotImplementedType:
    arrays, shape = storages(operands), elementwise.broadcast_shape(operands)
    if any(x.shape != shape for x in arrays):
        return NotImplemented
    bind = functools.partial(primitive.bind, **params)
    backgrounds = list(map(_background, operands))
    if primitive.name in ("add", "add_any", "sub") and len(arrays) == 1:
        background = _shifted_background(primitive, operands, backgrounds, bind)
        if background is not None:
            return Overlay(elementwise.evaluate(bind, operands, arrays[0]), background)
    is_select = primitive.name == "select_n"
    chosen = _chosen(backgrounds) if is_select else None
    wanted = backgrounds if chosen is None else [backgrounds[chosen]]
    needed = [x for x in wanted if x is not None]
    if len(needed) < len(wanted):
        return NotImplemented
    target = elementwise.common(arrays, shape)
    if is_select:
        stored = elementwise.selected(operands, target)
    else:
        stored = elementwise.evaluate(bind, operands, target)
    if chosen is not None:
        return Overlay(stored, needed[0]).simplified()
    background = _fold(primitive, operands, needed, params)
    if background is None:
        scalars = _unless_full(stored, list(map(_actual, operands, needed)))
        background = jnp.asarray(bind(*scalars), stored.data.dtype)
    return Overlay(stored, background).simplified()


def _shifted_background(
    primitive: Primitive,
    operands: list[Operand | Overlay],
    backgrounds: list[Background | None],
    bind: Callable[..., jax.Array],
) -> Background | None:
    """The background after a sum with one number for each row, as in a softmax."""
    x, y = operands
    # What a mask has set to -inf stays so, even in a row whose maximum is -inf too.
    if (
        primitive.name == "sub"
        and isinstance(x, Overlay)
        and x.is_known
        and x.background == -np.inf
        and quax.known_literal(y) is None
    ):
        return x.background
    side = 0 if storages([x]) else 1
    array, shift = operands[side], quax.unbroadcast(operands[1 - side])
    if backgrounds[side] is None or not 1 < np.size(shift) < math.prod(array.shape):
        return None
    return bind(backgrounds[0], shift) if side == 0 else bind(shift, backgrounds[1])


def _on_mesh(values: Sequence[ArrayLike | quax.Value]) -> bool:
    """Whether JAX's types hold shardings, which a scalar background cannot track."""
    leaves = [x for x in jax.tree.leaves(values) if isinstance(x, jax.Array)]
    meshes = [jax.typeof(x).sharding.mesh for x in leaves]
    meshes.append(jax.sharding.get_abstract_mesh())
    return any(mesh.explicit_axes or mesh.manual_axes for mesh in meshes)


def _absorbed(
    primitive: Primitive, operands: list[Operand | Overlay], params: dict[str, Any]
) -> Storage | NotImplementedType:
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


def _background(x: Operand | Overlay) -> Background | None:
    """An operand's value at every implicit position: a NumPy scalar if it is known."""
    if isinstance(x, Overlay):
        return None if np.ndim(x.background) else x.background
    if isinstance(x, Storage):
        return x.data.dtype.type(0)
    if (literal := quax.known_literal(x)) is not None:
        return np.asarray(literal).astype(jax.typeof(x).dtype).flat[0]
    source = quax.unbroadcast(x)
    return jnp.reshape(source, ()) if math.prod(np.shape(source)) == 1 else None


def _chosen(backgrounds: list[Background | None]) -> int | None:
    """Which operand a select takes at the implicit positions, if that is known."""
    which, *cases = backgrounds
    if not isinstance(which, np.generic):
        return None
    return 1 + min(max(int(which), 0), len(cases) - 1)


def _actual(x: Operand | Overlay, background: Background) -> Background:
    """The background; or a plain scalar itself, as a literal zero has lost its sign."""
    return background if isinstance(x, Storage | Overlay) or np.ndim(x) else x


def _unless_full(stored: Storage, scalars: list[Background]) -> Sequence[Background]:
    """The backgrounds, or ones if every element is stored.

    The background is then unused, but a function such as `log` has an infinite slope at
    zero, which would still make the gradient NaN.
    """
    size = math.prod(stored.shape)
    if stored.data.size < size:
        return scalars
    live = stored.merged()[1]
    used = live is not None and live.sum() < size
    return [masked(used, jnp.asarray(x), 1) for x in scalars]


def _fold(
    primitive: Primitive,
    operands: list[Operand | Overlay],
    backgrounds: list[Background],
    params: dict[str, Any],
) -> np.generic | None:
    """The result's background, if it is known."""
    known = [x for x in backgrounds if isinstance(x, np.generic)]
    if len(known) < len(backgrounds):
        return None
    # A literal zero may be either zero, and dividing by it tells them apart.
    choices = [
        [value, np.negative(value)] if _may_be_negative_zero(x, value) else [value]
        for x, value in zip(operands, known)
    ]
    first, *others = (
        elementwise.on_scalars(primitive.bind, scalars, params)
        for scalars in itertools.product(*choices)
    )
    agree = all(x == first or (x != x and first != first) for x in others)
    return first if agree else None


def _may_be_negative_zero(x: Operand | Overlay, background: np.generic) -> bool:
    plain = not isinstance(x, Storage | Overlay)
    return plain and background == 0 and jnp.issubdtype(background.dtype, jnp.floating)


RULES["defer_elementwise"] = step
