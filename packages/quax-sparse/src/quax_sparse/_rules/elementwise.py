"""Elementwise primitives. The result is sparse wherever zeros give zero."""

import functools
import math
from collections.abc import Callable, Sequence
from types import NotImplementedType
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.typing import DTypeLike

import quax

from .._index.arrays import (
    Index,
    Shape,
    behind_barrier,
    masked,
    namespace,
    on_device,
    on_host,
    padding_row,
    suit_numpy,
)
from .._storage.alignment import is_zero, places_in, sample, stretched, total, union
from .._storage.assembly import Route, assemble
from .._storage.storage import Operand, Overlay, Storage, are_planned, storages
from .contraction import contract
from .register import rule

# Whether one of these keeps zeros zero is found by trying it, so the list need only
# be of elementwise primitives: `x > 0` does, and `x > -1` does not.
POINTWISE = (
    "abs", "acos", "acosh", "acospi", "asin", "asinh", "asinpi", "atan", "atan2",
    "atan2pi", "atanh", "atanpi", "bessel_i1e", "cbrt", "ceil", "clamp", "complex",
    "eq", "eq_to", "erf", "erf_inv", "exp2m1", "expm1", "floor", "fma", "fmuladd", "ge",
    "gt", "integer_pow", "le", "le_to", "log1p", "log2p1", "lt", "lt_to", "max", "min",
    "mulhi", "ne", "nextafter", "or", "population_count", "pow", "reduce_precision",
    "rem", "round", "shift_left", "shift_right_arithmetic", "shift_right_logical",
    "sign", "sin", "sinh", "sinpi", "sqrt", "square", "tan", "tanh", "tanpi", "xor",
)  # fmt: skip


def broadcast_shape(operands: Sequence[Operand | Overlay]) -> Shape:
    """The shape of an elementwise primitive's result."""
    return jax.lax.broadcast_shapes(*map(np.shape, operands))


def _sparse(operands: Sequence[Operand | Overlay]) -> list[Storage]:
    return [x for x in operands if isinstance(x, Storage)]


def _dtype(x: Operand | Overlay) -> np.dtype:
    x = x.stored if isinstance(x, Overlay) else x
    return jax.typeof(x.data if isinstance(x, Storage) else x).dtype


def evaluate(
    function: Callable[..., jax.Array],
    operands: Sequence[Operand | Overlay],
    target: Storage,
    *,
    linear: bool = False,
    only: Index | None = None,
) -> Storage:
    """Apply a function at the target's positions, or at `only` some of them.

    Unless it is `linear` in the target's values, duplicates are summed first.
    """
    data, live = (target.data, target.occupied()) if linear else target.merged()
    if only is not None:
        live = only if live is None else only & live
    # Slots that are not live get ones, so that neither the function nor its
    # derivative gives a NaN there.
    values = [
        masked(live, data if x is target else sample(x, target), 1) for x in operands
    ]
    return target.holding(masked(live, function(*values)))


def common(arrays: Sequence[Storage], shape: Shape) -> Storage:
    """An array of this shape with a slot wherever any of these has one."""
    return union([stretched(array, shape) for array in arrays])


def on_union(
    function: Callable[..., jax.Array], operands: Sequence[Operand]
) -> Storage:
    """Apply a function wherever any sparse operand has an entry."""
    return evaluate(
        function, operands, common(_sparse(operands), broadcast_shape(operands))
    )


def gives_zero(
    function: Callable[..., jax.Array], operands: Sequence[Operand], **params: Any
) -> bool:
    """Whether all operands are sparse or literals, and implicit zeros give zero."""
    literals = [
        0 if isinstance(x, Storage) else quax.known_literal(x) for x in operands
    ]
    if any(literal is None for literal in literals):
        return False
    scalars = [np.asarray(v).astype(_dtype(x)) for v, x in zip(literals, operands)]
    return bool(on_scalars(function, scalars, params) == 0)


def on_scalars(
    function: Callable[..., jax.Array],
    scalars: Sequence[np.generic | np.ndarray],
    params: dict[str, Any],
) -> np.generic:
    """A function of NumPy scalars, worked out now even if we are being traced."""
    key = tuple((x.tobytes(), x.dtype) for x in scalars)
    return _on_bytes(function, key, tuple(params.items()))


@functools.lru_cache(1024)
def _on_bytes(
    function: Callable[..., jax.Array], operands: tuple, params: tuple
) -> np.generic:
    scalars = [np.frombuffer(raw, dtype).reshape(()) for raw, dtype in operands]
    with jax.core.eval_context(), jax.debug_nans(False), jax.debug_infs(False):
        return np.asarray(function(*scalars, **dict(params))).flat[0]


@rule(*POINTWISE, with_primitive=True)
def pointwise(
    primitive: Primitive, *operands: Operand, **params: Any
) -> Storage | NotImplementedType:
    """Any function of sparse arrays and literals that is zero where they all are."""
    if not gives_zero(primitive.bind, operands, **params):
        return NotImplemented
    return on_union(functools.partial(primitive.bind, **params), operands)


@rule("neg", "real", "imag", "conj", with_primitive=True)
def linear(primitive: Primitive, x: Storage, **params: Any) -> Storage:
    """These commute with a sum, so duplicates need not be added up first."""
    return x.holding(primitive.bind(x.data, **params))


@rule("convert_element_type")
def cast(x: Storage, *, new_dtype: DTypeLike, **_: object) -> Storage:
    """Only among floats is the cast of a sum the sum of the casts."""
    old = x.data.dtype
    if old == new_dtype:
        return x
    convert = lambda data: jax.lax.convert_element_type(data, new_dtype)
    inexact = all(jnp.issubdtype(dtype, jnp.inexact) for dtype in (old, new_dtype))
    if inexact and jnp.finfo(new_dtype).bits >= jnp.finfo(old).bits:
        return x.holding(convert(x.data))
    return evaluate(convert, [x], x)


@rule("add", "add_any", "sub", with_primitive=True)
def add(
    primitive: Primitive, x: Operand, y: Operand, **params: Any
) -> Storage | NotImplementedType:
    """A traced sum lists both operands' entries, which needs no sort."""
    arrays = _sparse([x, y])
    if not all(isinstance(v, Storage) or is_zero(v) for v in (x, y)):
        return NotImplemented
    shape = broadcast_shape([x, y])
    bind = functools.partial(primitive.bind, **params)
    if isinstance(x, Storage) and isinstance(y, Storage):
        if x.is_aligned(y):
            return x.holding(bind(x.data, y.data))
        if are_planned(arrays) and not suit_numpy(x.data, y.data):
            return evaluate(bind, arrays, common(arrays, shape))
    if primitive.name == "sub" and isinstance(y, Storage):
        arrays[-1] = y.holding(jax.lax.neg(y.data))
    arrays = [stretched(array, shape) for array in arrays]
    return arrays[0] if len(arrays) == 1 else total(arrays)


@rule("mul", "and", with_primitive=True)
def multiply(primitive: Primitive, x: Any, y: Any, **params: Any) -> Storage:
    """An implicit zero in either operand gives zero, even against inf or NaN."""
    bind = functools.partial(primitive.bind, **params)
    shape, arrays, dtype = broadcast_shape([x, y]), _sparse([x, y]), _dtype(x)
    # Casting the operands up, as `out_dtype` asks, does not commute with their sum.
    keeps_dtype = params.get("out_dtype") in (None, dtype)
    distributes = keeps_dtype and (primitive.name == "mul" or dtype.kind == "b")
    if len(arrays) == 1:
        target = stretched(arrays[0], shape)
        operands = [target if isinstance(v, Storage) else v for v in (x, y)]
        return evaluate(bind, operands, target, linear=distributes)
    if x.is_aligned(y):
        return evaluate(bind, arrays, x)
    whole = [array for array in arrays if array.shape == shape]
    if (
        distributes
        and len(x.shape) == len(y.shape)
        and (are_planned(arrays) or not whole)
    ):
        return _outer_product(x, y, shape)
    target = min(whole, key=lambda a: a.data.size) if whole else stretched(x, shape)
    other = x if target is y else y
    meet = places_in(other, target) < other.data.size
    return _keeping(evaluate(bind, arrays, target, only=behind_barrier(meet)), meet)


def _keeping(array: Storage, keep: Index) -> Storage:
    """The array with padding in the slots not kept, or else blanks. Those hold zero."""
    if array.indices is None or array.dense_shape or not array.sparse_shape:
        return array._replace(may_have_blanks=True)
    indices = on_host(array.indices)
    padding = padding_row(array.sparse_shape, indices.ndim)
    indices = namespace(keep, indices).where(keep[..., None], indices, padding)
    return array._replace(indices=on_device(indices))


def _outer_product(x: Storage, y: Storage, shape: Shape) -> Storage:
    """A product of sparse arrays that meets only entries that lie on each other."""
    axes = range(len(shape))
    shared = tuple(axis for axis in axes if x.shape[axis] == y.shape[axis])
    result = tuple((int(x.shape[axis] != shape[axis]), axis) for axis in axes)
    return contract(x, y, shared, shared, result)


@rule("div", with_primitive=True)
def divide(
    primitive: Primitive, x: Any, y: Operand | Overlay, **params: Any
) -> Storage | NotImplementedType:
    """Division by a dense array is a product with its reciprocal."""
    if isinstance(y, Storage):
        return NotImplemented
    target = stretched(x, broadcast_shape([x, y]))
    bind = functools.partial(primitive.bind, **params)
    inexact = jnp.issubdtype(_dtype(x), jnp.inexact)
    return evaluate(bind, [target, y], target, linear=bool(inexact))


@rule("select_n")
def select(
    which: Operand | Overlay, *cases: Operand | Overlay
) -> Storage | NotImplementedType:
    """Sparse if no dense case is chosen outside the positions of a sparse operand."""
    dense = [not (isinstance(case, Storage) or is_zero(case)) for case in cases]
    support = _sparse(cases)
    if any(dense):
        if dense[0] or not isinstance(which, Storage):
            return NotImplemented
        support.append(which)
    elif isinstance(which, Storage) and is_zero(cases[0]):
        support = support if support and not are_planned([which]) else [which]
    target = common(support, broadcast_shape(cases))
    if not any(dense) and len(cases) == 2 and len(_sparse(cases)) == 1:
        keeps_true = isinstance(cases[1], Storage)
        if (kept := _without_masked(target, which, keeps_true)) is not None:
            return kept
    return selected([which, *cases], target)


def selected(operands: Sequence[Operand | Overlay], target: Storage) -> Storage:
    """`select_n` at the target's positions. A case that lacks one leaves a blank."""
    cases = storages(operands[1:])
    is_whole = len(cases) == len(operands) - 1 and all(map(target.is_aligned, cases))
    out = evaluate(jax.lax.select_n, operands, target)
    return out._replace(may_have_blanks=not is_whole)


def _without_masked(
    array: Storage, mask: Operand | Overlay, keeps_true: bool
) -> Storage | None:
    """The entries that a dense mask keeps, if the array can drop the others."""
    if isinstance(mask, Storage | Overlay) or _dtype(mask).kind != "b":
        return None
    if array.dense_shape or not array.sparse_shape or not math.prod(array.shape):
        return None
    entries, known = array.positions(), None
    if entries.is_known:
        at = [np.where(entries.valid, coord, 0) for coord in entries.coords]
        known = quax.known_constant(quax.unbroadcast(mask), at=at)
    if array.indices is not None:
        keep = sample(mask, array) if known is None else known.reshape(array.data.shape)
        keep = keep == keeps_true
        return _keeping(array.holding(masked(behind_barrier(keep), array.data)), keep)
    if known is None or array.n_batch:
        return None
    if (keep := known == keeps_true).all():
        return array
    return assemble([array.data], Route(entries._replace(valid=keep)), planned=True)
