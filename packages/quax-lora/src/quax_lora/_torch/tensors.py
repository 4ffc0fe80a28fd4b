"""torchax's tensors as JAX's arrays: reading them, indexing them, and writing to them.

torchax writes through a slice to the tensor that it is cut from, but every other kind
of view is a copy. So we keep a list of the tensors that share memory in torch, and a
write to one of them marks the others as stale.
"""
# pyright: reportMissingImports=false

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from jax.core import Tracer
from jax.typing import ArrayLike
from torchax.tensor import Tensor
from torchax.view import NarrowInfo, View

from .._base.types import PyTree, T
from .arrays import to_jax

Index: TypeAlias = tuple[Any, ...]
# The most entries of a table of positions or a mask that Python may want to read.
_MOST_KNOWN = 2**17


def map_tensors(fn: Callable[[torch.Tensor], object], x: PyTree) -> PyTree:
    if isinstance(x, dict):
        return {name: map_tensors(fn, y) for name, y in x.items()}
    if type(x) in (list, tuple):
        return type(x)(map_tensors(fn, y) for y in x)
    if isinstance(x, slice):
        return slice(*map_tensors(fn, (x.start, x.stop, x.step)))
    return fn(x) if isinstance(x, torch.Tensor) else x


def is_on_jax(x: object) -> bool:
    return isinstance(x, Tensor | View)


def array_of(x: torch.Tensor) -> Any:
    """A tensor's entries. One of torch's own with no axes acts as a Python number."""
    if not is_on_jax(x):
        with torch.utils._mode_utils.no_dispatch(), torch._C.DisableTorchFunction():
            return x.item() if x.ndim == 0 else to_jax(x)
    if getattr(_root(x), "is_stale", False):
        raise NotImplementedError(
            "This module changes a tensor in place, and then reads another view of the "
            "same memory, which torchax does not update. Write by index, as in "
            "`x[i] = y`, or make a new tensor."
        )
    return x.jax()


def run(fn: Callable, *args: Any, **kwargs: Any) -> PyTree:
    """One operation. Under `jit`, a small result of known operands stays known.

    A model branches in Python on its positions, or on a mask that is a constant.
    """
    result = fn(*args, **kwargs)
    arrays = [x for x in jax.tree.leaves((args, kwargs)) if isinstance(x, Array)]
    if any(isinstance(x, Tracer) for x in arrays):
        return result
    most = max([_MOST_KNOWN, *(x.size for x in arrays)])

    def is_small(x: Array) -> bool:
        is_float = jnp.issubdtype(x.dtype, jnp.inexact)
        return x.size <= (1 if is_float else most) and sum(n > 1 for n in x.shape) <= 2

    traced = [x for x in jax.tree.leaves(result) if isinstance(x, Tracer)]
    if traced and all(map(is_small, traced)):
        with jax.ensure_compile_time_eval():
            return fn(*args, **kwargs)
    return result


def constant(x: T) -> T:
    return lax.stop_gradient(x) if isinstance(x, Tracer) else x


@jax.custom_jvp
def _only_gradient(x: Array) -> Array:
    """Zeros, through which the gradient reaches `x`, even where that is infinite."""
    return jnp.zeros_like(x)


_only_gradient.defjvps(lambda tangent, _, x: tangent)


def stop_gradient_of(x: PyTree) -> None:
    if isinstance(x, View):
        x.view_info.is_constant = True
    elif isinstance(x, Tensor):
        x._elem = constant(x._elem)


def _root(x: torch.Tensor) -> torch.Tensor:
    return _root(x.parent) if isinstance(x, View) else x


def note_views(x: torch.Tensor, result: PyTree) -> None:
    root = _root(x)
    sharing = vars(root).setdefault("sharing", [weakref.ref(root)])
    for view in result if isinstance(result, list | tuple) else [result]:
        if isinstance(view, Tensor) and view is not root:
            view.sharing = sharing
            sharing.append(weakref.ref(view))


def _write(x: torch.Tensor, array: Array) -> torch.Tensor:
    old = array_of(x)
    is_differentiated = isinstance(old, Tracer) and x.dtype.is_floating_point
    if is_differentiated and not torch.is_grad_enabled():
        # Autograd does not see this write, so the gradient is that of the old entries.
        array = constant(array) + _only_gradient(old)
    if isinstance(x, View):
        x.update(array)
    else:
        x._elem = array
    for reference in getattr(_root(x), "sharing", ()):
        if (other := reference()) is not None and other is not _root(x):
            other.is_stale = True
    return x


class _Slice(NarrowInfo):
    is_constant = False

    def transform_tensor(self, jax_array: Array) -> Array:
        result = run(lambda x: x[self.slices], jax_array)
        return constant(result) if self.is_constant else result


def _as_slices_and_arrays(x: torch.Tensor, index: Any) -> tuple[torch.Tensor, Index]:
    """A tensor and an index in which no integer stands beside an array.

    torch takes the integers first. NumPy counts them as arrays, and moves their axes.
    """
    parts = map_tensors(array_of, index if isinstance(index, tuple) else (index,))
    parts = [jnp.array(p) if isinstance(p, list | range) else p for p in parts]
    is_integer = lambda p: type(p) is int
    if not (_has_arrays(parts) and any(map(is_integer, parts))):
        return x, tuple(parts)
    first = []
    for part in parts:
        if is_integer(part) or part is ...:
            first.append(part)
        elif part is not None:
            is_mask = isinstance(part, Array) and part.dtype == bool
            first += [slice(None)] * (part.ndim if is_mask else 1)
    rest = tuple(part for part in parts if not is_integer(part))
    return get_item(x, tuple(first)) if is_on_jax(x) else x[tuple(first)], rest


def _has_arrays(index: Sequence[object]) -> bool:
    return any(isinstance(part, Array) for part in index)


def get_item(x: torch.Tensor, index: Any) -> torch.Tensor:
    env = next(y._env for y in jax.tree.leaves((x, index)) if is_on_jax(y))
    x, index = _as_slices_and_arrays(x, index)
    if _has_arrays(index):
        return Tensor(run(lambda y, i: y[i], array_of(x), index), env)
    return View(x, _Slice(index), env)


def split(x: torch.Tensor, size: int, dim: int = 0) -> list[torch.Tensor]:
    """As slices, so that each part can be written to, as an LSTM's gates are."""
    before = (slice(None),) * (dim % x.ndim)
    starts = range(0, x.shape[dim], size)
    return [get_item(x, (*before, slice(i, i + size))) for i in starts]


def set_item(x: torch.Tensor, index: Any, value: torch.Tensor | float) -> None:
    x, index = _as_slices_and_arrays(x, index)
    _write(x, run(_put, array_of(x), index, map_tensors(array_of, value)))


def _put(x: Array, index: Index, value: ArrayLike) -> Array:
    """`x[index] = value`, also for a mask whose entries are not known."""
    value = jnp.asarray(value).astype(x.dtype)
    is_mask = index and isinstance(index[0], Array) and index[0].dtype == bool
    if is_mask and all(part is ... for part in index[1:]):
        mask = index[0].reshape(-1)
        rows = x.reshape(mask.size, *x.shape[index[0].ndim :])
        if value.ndim == rows.ndim and len(value) > 1:
            value = value[jnp.cumsum(mask) - 1]
        mask = jnp.expand_dims(mask, range(1, rows.ndim))
        return jnp.where(mask, value, rows).reshape(x.shape)
    if not (_has_arrays(index) and jnp.issubdtype(x.dtype, jnp.floating)):
        return x.at[index].set(value)
    # Where an index repeats, torch gives the gradient to each value, and JAX to one.
    return x.at[index].set(constant(value)).at[index].add(_only_gradient(value))


def copy_into(
    x: torch.Tensor, source: torch.Tensor, non_blocking: bool = False
) -> torch.Tensor:
    if not is_on_jax(x):
        raise NotImplementedError(
            "This module writes into a tensor that it made on the CPU. Make that one "
            "with the `device` of the module's inputs."
        )
    old = array_of(x)
    broadcast = lambda y: jnp.broadcast_to(jnp.asarray(y, old.dtype), old.shape)
    return _write(x, run(broadcast, map_tensors(array_of, source)))


def replace_entries(x: torch.Tensor, source: torch.Tensor) -> None:
    """`x.data = source`."""
    with torch.no_grad():
        copy_into(x, source)
