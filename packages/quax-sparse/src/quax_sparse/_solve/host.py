"""The primitive that sends a matrix to the host, for a solve or another job.

We define it, and do not use `jax.pure_callback`, so that `vmap` over right-hand
sides makes one call, and so that `quaxify` can pass it a sparse operand.
"""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.typing import DTypeLike

from .._index.arrays import Shape, in_range
from .._index.primitives import (
    batch_size,
    compile_eager_calls,
    lowering,
    result_type,
    varying_alike,
)
from .._pattern import Pattern
from . import small
from .factors import Factors, Kind
from .store import Store, lock

HostArray = np.ndarray | scipy.sparse.coo_array


class Source(Protocol):
    """What the host makes of some arrays. It compares by content."""

    def prepare(self, *operands: Any) -> Any:
        """An object with `nbytes`, and a method for each job, such as `Factors`.

        The operands are NumPy arrays, or COO arrays for those that were sparse.
        """
        ...

    def takes_sparse(self, i: int) -> bool:
        """Whether an operand that is a `BCOO` may stay sparse."""
        ...


@dataclasses.dataclass(frozen=True)
class Listed:
    """A source whose operands are the values and, with no pattern, their indices."""

    size: int
    pattern: Pattern | None
    kind: Kind = "general"
    warns: bool = False

    def prepare(self, *operands: Any) -> Factors:
        where = self.pattern or operands[1]
        return Factors(operands[0], where, self.size, self.kind, warns=self.warns)

    def takes_sparse(self, i: int) -> bool:
        return False


class HostMatrix(eqx.Module):
    """A matrix for the host to factorise. Nothing here has a derivative."""

    operands: tuple[jax.Array, ...]
    source: Source = eqx.field(static=True)
    sparse: tuple[tuple[int, Shape], ...] = eqx.field(static=True, default=())

    def solve(self, b: jax.Array, transposed: bool = False) -> jax.Array:
        """The solution for a vector, or for each column of a matrix."""
        if not b.size:
            return b
        job = "solve_transposed" if transposed else "solve"
        return self.call(job, b.reshape(len(b), -1)).reshape(b.shape)

    def compute(self, job: str, size: int, dtype: DTypeLike) -> jax.Array:
        """The vector that a job gives which takes no right-hand side."""
        return self.call(job, jnp.zeros((size, 1), dtype))[:, 0]

    def call(self, job: str, b: jax.Array) -> jax.Array:
        """The result of a job on the columns of `b`. It has the type of `b`."""
        wide = b.astype(np.float32) if b.dtype.itemsize < 4 else b
        operands = varying_alike([wide, *map(lax.stop_gradient, self.operands)])
        words = factorise_p.bind(
            *operands,
            source=self.source,
            job=job,
            mapped=(),
            sparse=self.sparse,
            on_host=False,
        )
        real = jnp.finfo(wide.dtype).dtype
        words_of_a_float = (2,) if real.itemsize == 8 else ()
        parts = words.reshape(*b.shape, -1, *words_of_a_float)
        parts = lax.bitcast_convert_type(parts, real)
        if parts.shape[-1] == 2:
            return lax.complex(parts[..., 0], parts[..., 1])
        return parts[..., 0].astype(b.dtype)


# The operands are the right-hand sides, of shape (*batch, rows, columns), and those of
# `source`. For each batch axis, `mapped` says which of the latter have it. `sparse`
# gives the place and shape of each that comes as a sparse matrix's values, whose
# indices are then among the last operands. The result is bitcast to 32-bit words: the
# callback runs on another thread, where a local `enable_x64` is off, and JAX would
# narrow a float64 there.
factorise_p = Primitive("sparse_factorise")

factorisations = Store()


def _on_host(
    b: np.ndarray,
    *operands: np.ndarray,
    source: Source,
    job: str,
    mapped: Sequence[Sequence[bool]],
    sparse: tuple[tuple[int, Shape], ...],
    place: Hashable,
) -> tuple[np.ndarray]:
    batch, out = b.shape[:-2], np.empty(b.shape, b.dtype)
    get = functools.partial(factorisations.get, place=place, batch=math.prod(batch))
    label: Hashable = source, sparse
    if isinstance(source, Listed) and source.pattern is not None:
        # This lets the pattern be freed.
        label = source.pattern.digest, source.kind, source.warns
    for member in np.ndindex(batch):
        own = [
            np.asarray(x)[(*(i for i, has in zip(member, mapped) if has[k]), ...)]
            for k, x in enumerate(operands)
        ]
        prepare = lambda own=own: source.prepare(*_assembled(own, sparse))
        with lock, np.errstate(all="ignore"):
            x = getattr(get(label, own, prepare), job)(b[member])
        x = x.reshape(b.shape[-2:])
        out[member] = x if out.dtype.kind == "c" else np.real(x)
    return (out[..., None].view(np.uint32),)


def _assembled(
    operands: list[Any], sparse: Sequence[tuple[int, Shape]]
) -> list[HostArray]:
    """The operands, with each sparse matrix's values and indices put together."""
    out = operands[: len(operands) - len(sparse)]
    for (i, shape), indices in zip(sparse, operands[len(out) :]):
        inside = in_range(indices, shape)
        data = out[i][inside].astype(complex if out[i].dtype.kind == "c" else float)
        out[i] = scipy.sparse.coo_array((data, tuple(indices[inside].T)), shape)
    return out


@factorise_p.def_abstract_eval
def _type(b: ShapedArray, *_: object, **__: object) -> ShapedArray:
    words = result_type(b, (*b.shape, b.dtype.itemsize // 4))
    return words.update(dtype=np.dtype(np.uint32))


def _lower(
    context: Any,
    *operands: mlir.ir.Value,
    on_host: bool,
    **params: Any,
) -> Any:
    source = params["source"]
    is_small = isinstance(source, Listed) and source.size <= small.MOST_ROWS
    platforms = context.platforms or context.module_context.platforms
    if is_small and not on_host and "tpu" not in platforms:  # A TPU has no float64.
        return lowering(_on_device)(context, *operands, **params)
    # On a mesh, every device makes this call. If only one did, the others would wait in
    # a collective, and XLA aborts the process when that takes long.
    return mlir.emit_python_callback(
        context,
        functools.partial(_on_host, place=object(), **params),
        None,
        list(operands),
        context.avals_in,
        context.avals_out,
        has_side_effect=False,
        returns_token=False,
    )[0]


def _on_device(*operands: jax.Array, **params: Any) -> jax.Array:
    """Small matrices as dense ones, unless one of them needs the host's care."""
    source, job, mapped = params["source"], params["job"], params["mapped"]
    member = functools.partial(small.attempt, job, source.size, source.kind)
    if source.pattern is not None:
        member = functools.partial(member, indices=source.pattern.indices)
    x, is_sound = small.over_batch(member, operands, mapped, source.size)
    on_host = lambda: factorise_p.bind(*operands, on_host=True, **params)
    return lax.cond(is_sound.all(), lambda: x[..., None].view(np.uint32), on_host)


def _batch(
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    mapped: tuple[tuple[bool, ...], ...],
    **params: Any,
) -> tuple[jax.Array, int]:
    (b, *rest), size = operands, batch_size(operands, axes)
    if axes[0] is not None and all(axis is None for axis in axes[1:]):
        # There is one matrix, so these are more columns.
        b = jnp.moveaxis(b, axes[0], -1)
        columns = b.reshape(*b.shape[:-2], b.shape[-2] * size)
        words = factorise_p.bind(columns, *rest, mapped=mapped, **params)
        return words.reshape(*b.shape, words.shape[-1]), b.ndim - 1
    b = batching.bdim_at_front(b, axes[0], size)
    rest = [x if i is None else jnp.moveaxis(x, i, 0) for x, i in zip(rest, axes[1:])]
    mapped = (tuple(axis is not None for axis in axes[1:]), *mapped)
    return factorise_p.bind(b, *rest, mapped=mapped, **params), 0


compile_eager_calls(factorise_p, "source", "job", "mapped", "sparse", "on_host")
mlir.register_lowering(factorise_p, _lower, cacheable=False)
batching.primitive_batchers[factorise_p] = _batch
