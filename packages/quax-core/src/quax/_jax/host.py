"""Running a primitive on NumPy arrays, while a program is being traced.

Through JAX that costs a compilation for each new shape, which takes longer than tracing
a hundred operations. So NumPy does the common cases in which it gives the same bits.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.core
import numpy as np

from . import primitives
from ._compat import Params, Primitive

OnHost = Callable[..., np.ndarray | None]
"""A primitive in NumPy. It gives `None` for a case that it leaves to JAX."""


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Compute now, whatever is being traced and on whatever mesh."""
    with (
        jax.core.eval_context(),
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


def bind_now(primitive: Primitive, args: Sequence[Any], params: Params) -> Any:
    """The results of a primitive on NumPy arrays."""
    fn = _MOVES.get(primitive)
    if fn is None and all(x.dtype.kind in "biu" for x in args):
        fn = _ON_INTEGERS.get(primitive)
    if fn is not None and (out := fn(*args, **params)) is not None:
        return out
    params = {
        name: None if name in ("sharding", "out_sharding") else value
        for name, value in params.items()
    }
    with on_host():
        return primitive.bind(*args, **params)


def _broadcast(
    x: np.ndarray,
    *,
    shape: Sequence[int],
    broadcast_dimensions: Sequence[int],
    **_: object,
) -> np.ndarray | None:
    if list(broadcast_dimensions) != sorted(broadcast_dimensions):
        return None
    sizes = dict(zip(broadcast_dimensions, x.shape))
    return np.broadcast_to(
        x.reshape([sizes.get(a, 1) for a in range(len(shape))]), shape
    )


def _iota(
    *, dtype: np.dtype, shape: Sequence[int], dimension: int, **_: object
) -> np.ndarray | None:
    if np.dtype(dtype) not in (np.int32, np.int64):
        return None
    steps = np.arange(shape[dimension], dtype=dtype)
    return _broadcast(steps, shape=shape, broadcast_dimensions=(dimension,))


def _convert(x: np.ndarray, *, new_dtype: object, **_: object) -> np.ndarray | None:
    if not isinstance(new_dtype, np.dtype):
        return None
    is_exact = x.dtype == new_dtype or (
        x.dtype.kind == "b" and new_dtype.kind in "iufc"
    )
    return x.astype(new_dtype) if is_exact else None


def _slice(
    x: np.ndarray,
    *,
    start_indices: Sequence[int],
    limit_indices: Sequence[int],
    strides: Sequence[int] | None,
) -> np.ndarray:
    steps = strides or itertools.repeat(1)
    return x[tuple(map(slice, start_indices, limit_indices, steps))]


def _reshape(
    x: np.ndarray,
    *,
    new_sizes: Sequence[int],
    dimensions: Sequence[int] | None,
    **_: object,
) -> np.ndarray | None:
    return x.reshape(new_sizes) if dimensions is None else None


def _select(which: np.ndarray, *cases: np.ndarray) -> np.ndarray | None:
    if which.dtype != bool or len(cases) != 2:
        return None
    if_false, if_true = cases
    return np.where(which, if_true, if_false)


def _table(**functions: OnHost) -> dict[Primitive, OnHost]:
    return {p: fn for name, fn in functions.items() for p in primitives.named(name)}


def _without_params(fn: np.ufunc) -> OnHost:
    return lambda *xs, **params: None if any(params.values()) else fn(*xs)


_MOVES = _table(
    broadcast_in_dim=_broadcast,
    concatenate=lambda *xs, dimension: np.concatenate(xs, dimension),
    convert_element_type=_convert,
    iota=_iota,
    reshape=_reshape,
    rev=lambda x, *, dimensions: np.flip(x, dimensions),
    select_n=_select,
    slice=_slice,
    squeeze=lambda x, *, dimensions: x.squeeze(tuple(dimensions)),
    stack=lambda *xs, axis: np.stack(xs, axis),
    transpose=lambda x, *, permutation: x.transpose(permutation),
)
_ON_INTEGERS = _table(
    add=_without_params(np.add),
    eq=_without_params(np.equal),
    ge=_without_params(np.greater_equal),
    lt=_without_params(np.less),
)
