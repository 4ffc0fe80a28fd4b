"""Functions of an array's pattern: scores at its entries, and a softmax over them.

They must also work inside `quaxify`. There a BCOO is a tracer, perhaps wrapped again by
`grad` or `vmap`, so we cannot read its indices. Each function therefore binds a
primitive: JAX unwraps the tracers, and the primitive's rule gets the stored array.
"""

import functools
import math
from collections.abc import Sequence
from types import NotImplementedType
from typing import Any, NoReturn

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

import quax

from .._bcoo import BCOO, wrap
from .._index.arrays import at_least_single, behind_barrier, masked, raise_if, take
from .._index.primitives import batch_size, result_type
from .._index.sums import spread, sum_by
from .._kernels import sample
from .._rules.linalg import as_matrix, working_dtype
from .._rules.reductions import group_numbers
from .._rules.register import rule
from .._storage.storage import Operand, Storage


def sampled_matmul(pattern: BCOO, x: ArrayLike, y: ArrayLike) -> BCOO:
    """The elements of `x @ y` at the stored entries of `pattern`.

    Time and memory follow the number of entries, in derivatives too.

    Args:
        pattern: Of shape `(*batch, m, n)`. Only its positions count: the result has an
            entry at a stored zero, and one for each set of duplicates. A zero
            that a mask may have left raises, as in `softmax`.
        x: A dense array of shape `(*batch, m, k)`.
        y: A dense array of shape `(*batch, k, n)`. The batch axes broadcast.

    Examples:
        >>> import jax.numpy as jnp
        >>> from quax_sparse import eye, sampled_matmul
        >>> h = jnp.array([[1.0, 2.0], [3.0, 4.0]])
        >>> sampled_matmul(eye(2), h, h.T).data
        Array([ 5., 25.], dtype=float32)
    """
    _check_sparse(pattern, "sampled_matmul")
    return quax.quaxify(_sampled_matmul)(pattern, x, y)


def _sampled_matmul(pattern: jax.Array, x: ArrayLike, y: ArrayLike) -> jax.Array:
    x, y = jnp.asarray(x), jnp.asarray(y)
    are_matrices = min(pattern.ndim, x.ndim, y.ndim) >= 2
    if not (
        are_matrices
        and pattern.shape[-2:] == (x.shape[-2], y.shape[-1])
        and x.shape[-1] == y.shape[-2]
    ):
        raise ValueError(
            "`sampled_matmul` needs the shapes (m, n), (m, k) and (k, n), but got "
            f"{pattern.shape}, {x.shape} and {y.shape}. For the inner products of "
            "rows, pass `y.T`."
        )
    dtype = jnp.result_type(x, y)
    operands = stored_p.bind(pattern), x.astype(dtype), y.astype(dtype)
    batch = jnp.broadcast_shapes(*(v.shape[:-2] for v in operands))
    return sampled_p.bind(
        *(jnp.broadcast_to(v, batch + v.shape[-2:]) for v in operands)
    )


def softmax(a: BCOO, axis: int | Sequence[int] | None = -1) -> BCOO:
    """A softmax over the stored entries, as if all others were minus infinity.

    A stored zero counts, and duplicates are summed first. An empty row stays empty.

    Args:
        a: The scores.
        axis: The axis or axes along which the result sums to one; `None` for all.

    Raises:
        RuntimeError: At run time, for a stored zero that may be no score: one in an
            array that has been through a traced mask, a branch or a dense block.

    Examples:
        >>> from quax_sparse import BCOO, softmax
        >>> scores = BCOO(([0.0, 0.0], [[0, 0], [0, 2]]), shape=(2, 3))
        >>> softmax(scores, axis=1).todense()
        Array([[0.5, 0. , 0.5],
               [0. , 0. , 0. ]], dtype=float32)
    """
    _check_sparse(a, "softmax")
    if jnp.issubdtype(a.dtype, jnp.complexfloating):
        raise TypeError(f"`softmax` needs real scores, not {a.dtype}. Take `a.real`.")
    axes = range(a.ndim) if axis is None else np.atleast_1d(axis).tolist()
    axes = np.lib.array_utils.normalize_axis_tuple(list(axes), a.ndim)
    return quax.quaxify(functools.partial(_softmax, axes=tuple(sorted(axes))))(a)


def _softmax(a: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    inexact = jnp.issubdtype(a.dtype, jnp.floating)
    return softmax_p.bind(a if inexact else a.astype(float), axes=axes)


def _check_sparse(a: object, name: str) -> None:
    """Refuse a dense array. A tracer may be either, so `_no_pattern` checks it."""
    if not isinstance(a, BCOO | jax.core.Tracer):
        raise TypeError(
            f"`{name}` needs a BCOO, not {type(a).__name__}. Convert it with "
            "`BCOO.from_dense` or `BCOO.from_scipy`."
        )


stored_p = Primitive("sparse_stored")
"""A mask that is true at an array's stored entries."""
sampled_p = Primitive("sparse_sampled_matmul")
"""`x @ y` at a mask from `stored_p`. All three have the same batch axes."""
softmax_p = Primitive("sparse_softmax")

stored_p.def_abstract_eval(lambda a: a.update(dtype=np.dtype(bool), weak_type=False))
sampled_p.def_abstract_eval(lambda mask, x, y: result_type(x, mask.shape))
softmax_p.def_abstract_eval(lambda a, *, axes: a)


def _no_pattern(*_: object, **__: object) -> NoReturn:
    raise TypeError(
        "`softmax` and `sampled_matmul` need a BCOO, but got a dense array, which has "
        "no pattern. If it began as a BCOO, `quax.explain` shows where it became dense."
    )


for _primitive in (stored_p, sampled_p, softmax_p):
    _primitive.def_impl(_no_pattern)
    mlir.register_lowering(_primitive, _no_pattern)


@rule(stored_p)
def _stored(a: Storage) -> Storage:
    return a.holding(a.merged()[0] != 0) if a.may_have_blanks else a.stored_mask()


def _unless_blank(result: jax.Array, a: Storage) -> jax.Array:
    """The result, with a check that no entry of `a` may be a blank."""
    if not a.may_have_blanks:
        return result
    data, live = a.merged()
    return raise_if(
        result,
        masked(live, data == 0, False).any(),
        "`softmax` and `sampled_matmul` take each stored entry for an edge. But this "
        "BCOO stores a zero that a mask, a branch or a dense block may have left. Drop "
        "its zeros with `eliminate_zeros` outside `quaxify`, or say which are edges "
        "with `jax.nn.softmax(a, where=mask)` inside.",
    )


@rule(sampled_p)
def _sampled(mask: Operand, x: Operand, y: Operand) -> Storage | NotImplementedType:
    if not isinstance(mask, Storage):
        return NotImplemented
    # Sparse factors count as dense ones, within the limit.
    x, y = (jnp.asarray(quax.materialise(wrap(v))) for v in (x, y))
    *batch, row, column = range(len(mask.shape))
    matrix, _ = as_matrix(mask, (*batch, row), (*batch, column))
    left, right = [
        v.reshape(math.prod(v.shape[:-1]), v.shape[-1]).astype(working_dtype(x.dtype))
        for v in (x, y.mT)
    ]
    data = sample(left, right, matrix).astype(x.dtype).reshape(mask.data.shape)
    return mask.holding(masked(mask.merged()[1], _unless_blank(data, mask)))


@rule(softmax_p)
def _softmax_of_entries(a: Storage, *, axes: tuple[int, ...]) -> Storage:
    data, live = a.merged()
    data = _unless_blank(data, a)
    groups, count = group_numbers(a, axes)
    values = data.ravel().astype(at_least_single(data.dtype))
    live = None if live is None else live.ravel()
    lowest = float(jnp.finfo(values.dtype).min)  # `jax_debug_infs` would stop at -inf.
    tops = jnp.full_like(values, lowest, shape=count)
    if not count or not values.size:
        return a
    counted = lax.stop_gradient(masked(live, values, lowest))
    tops = tops.at[behind_barrier(groups)].max(
        counted, mode="drop", wrap_negative_indices=False
    )
    shifted = masked(live, values - take(tops, behind_barrier(groups)))
    terms = masked(live, jnp.exp(shifted))
    totals = spread(sum_by(groups, terms, count), groups)
    return a.holding((terms / masked(live, totals, 1)).astype(data.dtype))


def _stored_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, ad.Zero]:
    out = stored_p.bind(*primals)
    return out, ad.Zero(jax.typeof(out).to_tangent_aval())


def _sampled_transpose(
    ct: Any, mask: jax.Array, x: Any, y: Any
) -> list[jax.Array | None]:
    if type(ct) is ad.Zero:
        return [None] * 3
    ct = lax.select(mask, ct, jnp.zeros_like(ct))
    if ad.is_undefined_primal(x):
        return [None, ct @ y.mT, None]
    return [None, None, x.mT @ ct]


def _sampled_batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None]
) -> tuple[jax.Array, int]:
    size = batch_size(operands, axes)
    stacked = (batching.bdim_at_front(x, axis, size) for x, axis in zip(operands, axes))
    return sampled_p.bind(*stacked), 0


def _softmax_jvp(
    tangent: jax.Array, out: jax.Array, a: jax.Array, *, axes: tuple[int, ...]
) -> jax.Array:
    change = out * tangent
    return change - out * change.sum(axes, keepdims=True)


def _softmax_batch(
    operands: Sequence[jax.Array], mapped: Sequence[int], *, axes: tuple[int, ...]
) -> tuple[jax.Array, int]:
    moved = tuple(axis + (axis >= mapped[0]) for axis in axes)
    return softmax_p.bind(*operands, axes=moved), mapped[0]


ad.primitive_jvps[stored_p] = _stored_jvp
batching.defvectorized(stored_p)
ad.defjvp(
    sampled_p,
    None,
    lambda tangent, mask, x, y: sampled_p.bind(mask, tangent, y),
    lambda tangent, mask, x, y: sampled_p.bind(mask, x, tangent),
)
ad.primitive_transposes[sampled_p] = _sampled_transpose
batching.primitive_batchers[sampled_p] = _sampled_batch
ad.defjvp2(softmax_p, _softmax_jvp)
batching.primitive_batchers[softmax_p] = _softmax_batch
