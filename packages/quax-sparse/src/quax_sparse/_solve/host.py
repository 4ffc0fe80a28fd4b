"""The primitive that sends a matrix to the host, for a solve or a determinant.

We define it, and do not use `jax.pure_callback`, so that `vmap` over right-hand
sides makes one call, and so that `quaxify` can pass it a sparse operand.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from .._index.primitives import batch_size, result_type, varying_alike
from .._pattern import Pattern
from .ordering import Structure
from .store import Store, lock
from .superlu import Factors


class Source(Protocol):
    """How the host makes a square matrix of some arrays. It compares by content."""

    @property
    def size(self) -> int:
        """The number of rows."""
        ...

    def entries(self, *operands: np.ndarray) -> tuple[np.ndarray, Pattern | np.ndarray]:
        """The values, and their pattern or their pairs of indices."""
        ...


@dataclasses.dataclass(frozen=True)
class Listed:
    """A source whose operands are the values and, with no pattern, their indices."""

    size: int
    pattern: Pattern | None

    def entries(self, *operands: np.ndarray) -> tuple[np.ndarray, Pattern | np.ndarray]:
        return operands[0], self.pattern or operands[1]


class HostMatrix(eqx.Module):
    """A square matrix for the host to factorise. Nothing here has a derivative."""

    operands: tuple[jax.Array, ...]
    source: Source = eqx.field(static=True)

    def solve(self, b: jax.Array, transposed: bool = False) -> jax.Array:
        """The solution for a vector, or for each column of a matrix."""
        if not b.size:
            return b
        job = "transposed" if transposed else "solve"
        return self._call(job, b.reshape(len(b), -1)).reshape(b.shape)

    def slogdet(self, dtype: Any) -> jax.Array:
        """The determinant's sign and the logarithm of its magnitude, in one vector."""
        return self._call("slogdet", jnp.zeros((2, 1), dtype))[:, 0]

    def _call(self, job: str, b: jax.Array) -> jax.Array:
        wide = b.astype(np.float32) if b.dtype.itemsize < 4 else b
        operands = varying_alike([wide, *map(lax.stop_gradient, self.operands)])
        words = factorise_p.bind(*operands, source=self.source, job=job, mapped=())
        real = jnp.finfo(wide.dtype).dtype
        parts = words.reshape(*b.shape, -1, *[2] * (real.itemsize == 8))
        parts = lax.bitcast_convert_type(parts, real)
        if parts.shape[-1] == 2:
            return lax.complex(parts[..., 0], parts[..., 1])
        return parts[..., 0].astype(b.dtype)


# The operands are the right-hand sides, of shape (*batch, rows, columns), and those of
# `source`. For each batch axis, `mapped` says which of the latter have it. The result
# is bitcast to 32-bit words: the callback runs on another thread, where a local
# `enable_x64` is off, and JAX would narrow a float64 there.
factorise_p = Primitive("sparse_factorise")

structures, factorisations = Store(), Store()


def _factors(source: Source, operands: Sequence[np.ndarray], batch: int) -> Factors:
    def build() -> Factors:
        values, where = source.entries(*operands)
        if isinstance(where, Pattern):
            key, indices, content = where, where.indices, []
        else:
            key, indices, content = source.size, where, [where]
        analyse = lambda: Structure(indices, source.size)
        return Factors(structures.get(key, content, analyse, max(8, batch)), values)

    return factorisations.get(source, operands, build, max(8, 2 * batch))


def _on_host(
    b: np.ndarray, *operands: np.ndarray, source: Source, job: str, mapped: Any
) -> tuple[np.ndarray]:
    batch, out = b.shape[:-2], np.empty(b.shape, b.dtype)
    for member in np.ndindex(batch):
        own = [
            x[(*(i for i, has in zip(member, mapped) if has[k]), ...)]
            for k, x in enumerate(operands)
        ]
        with lock, np.errstate(all="ignore"):
            x = _run(job, _factors(source, own, math.prod(batch)), b[member])
            out[member] = x if out.dtype.kind == "c" else np.real(x)
    return (out[..., None].view(np.uint32),)


def _run(job: str, factors: Factors, b: np.ndarray) -> np.ndarray:
    if job == "slogdet":
        return np.array(factors.slogdet)[:, None]
    return factors.solve(b, transposed=job == "transposed")


@factorise_p.def_abstract_eval
def _type(b: Any, *_: Any, **__: Any) -> Any:
    words = result_type(b, (*b.shape, b.dtype.itemsize // 4))
    return words.update(dtype=np.dtype(np.uint32))


def _lower(context: Any, *operands: Any, **params: Any) -> Any:
    return mlir.emit_python_callback(
        context,
        functools.partial(_on_host, **params),
        None,
        list(operands),
        context.avals_in,
        context.avals_out,
        has_side_effect=False,
        returns_token=False,
    )[0]


@functools.partial(jax.jit, static_argnames=("source", "job", "mapped"))
def _compiled(*operands: Any, **params: Any) -> jax.Array:
    return factorise_p.bind(*operands, **params)


@factorise_p.def_impl
def _eagerly(*operands: Any, **params: Any) -> jax.Array:
    with jax.disable_jit(False):
        return _compiled(*operands, **params)


def _batch(
    operands: Sequence[Any], axes: Sequence[Any], *, mapped: Any, **params: Any
) -> tuple[jax.Array, int]:
    (b, *rest), size = operands, batch_size(operands, axes)
    if all(axis is None for axis in axes[1:]):  # One matrix, so these are more columns.
        b = jnp.moveaxis(b, axes[0], -1)
        columns = b.reshape(*b.shape[:-2], b.shape[-2] * size)
        words = factorise_p.bind(columns, *rest, mapped=mapped, **params)
        return words.reshape(*b.shape, words.shape[-1]), b.ndim - 1
    b = batching.bdim_at_front(b, axes[0], size)
    rest = [x if i is None else jnp.moveaxis(x, i, 0) for x, i in zip(rest, axes[1:])]
    mapped = (tuple(axis is not None for axis in axes[1:]), *mapped)
    return factorise_p.bind(b, *rest, mapped=mapped, **params), 0


mlir.register_lowering(factorise_p, _lower, cacheable=False)
batching.primitive_batchers[factorise_p] = _batch
