"""The torchax environment in which a module runs.

torchax turns each torch operation into JAX's. This adds what whole models need of it:
torch's own tensors among the operands, constants that Python can read under `jit`, and
an error wherever it would lose a write.
"""
# pyright: reportMissingImports=false

import contextlib
import dataclasses
import functools
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import torch
from jax.core import Tracer

_is_first_import = "torchax" not in sys.modules
import torchax  # noqa: E402
from torchax.ops.op_base import InplaceOp  # noqa: E402
from torchax.ops.ops_registry import Operator  # noqa: E402
from torchax.tensor import OperatorNotFound, Tensor  # noqa: E402
from torchax.view import NarrowInfo, View  # noqa: E402

from . import operations  # noqa: E402
from .arrays import to_jax  # noqa: E402

if _is_first_import:
    # Otherwise torch takes JAX for the machine's accelerator, and PEFT loads onto it.
    torchax.device_module.is_available = lambda: False

aten = torch.ops.aten
# These make JAX's tensors even with no `device`: they are random, or will be written to.
_ON_JAX = {
    *(torch.empty, torch.full, torch.ones, torch.zeros),
    *(torch.rand, torch.randint, torch.randn),
}


class Environment(torchax.tensor.Environment):
    def __init__(self, *, has_layer_drop: bool) -> None:
        super().__init__()
        self._has_layer_drop = has_layer_drop
        for func, own in operations.ON_ARRAYS.items():
            self._ops[func] = Operator(func, own, True, True, False, False)
        for func, own in operations.ON_TENSORS.items():
            self._ops[func] = Operator(func, own, False, True, True, False)
        for func, own in (torch.Tensor.__getitem__, _get), (aten.copy_, _copy):
            self._ops[func] = Operator(func, own, False, True, False, True)

    @contextlib.contextmanager
    def running(self, key: jax.Array | None) -> Iterator[None]:
        """Inside, torch's operations are JAX's. Not for two threads at once."""
        # torchax's `type_as` casts in place, and its writes by index go past `dispatch`.
        mended = {"type_as": lambda x, y: x.to(y.dtype), "__setitem__": _set}
        mended["detach"] = lambda x: aten.detach(x)
        with (
            mock.patch.multiple(Tensor, **mended),
            mock.patch.object(View, "__setitem__", _set),
            warnings.catch_warnings(),
            self.override_property(prng=key),
            torch.enable_grad(),
            self,
        ):
            # torch's indices have 64 bits, and JAX's have 32 unless the user chose.
            warnings.filterwarnings("ignore", "Explicitly requested dtype.*64")
            try:
                yield
            except OperatorNotFound as error:
                raise NotImplementedError(
                    f"torchax cannot run this module in JAX. {error}. If the model has "
                    'other implementations, such as attn_implementation="eager", try one.'
                ) from error

    def get_and_rotate_prng_key(self, generator: Any = None) -> jax.Array:
        if self.prng_key is None:
            raise ValueError("This module draws random numbers. Give `apply` a `key`.")
        return super().get_and_rotate_prng_key(generator)

    def dispatch(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        kwargs = dict(kwargs or {})
        if func in _ON_JAX and kwargs.get("device") is None:
            if self._has_layer_drop and func is torch.rand and args == ([],):
                # Python skips a layer if this is small, which `jit` could not redraw.
                return super().dispatch(torch.tensor, types, (1.0,), {})
            kwargs["device"] = "jax"
        if getattr(func, "namespace", "aten") not in ("aten", "prim"):
            self._get_op_or_decomp(func)
        result = super().dispatch(func, types, args, kwargs)
        if getattr(func, "is_view", False) and isinstance(args[0], Tensor | View):
            _note_views(args[0], result)
        return result

    def _get_op_or_decomp(self, func: Any) -> Any:
        try:
            op = super()._get_op_or_decomp(func)
        except OperatorNotFound:
            op = None
        name = getattr(func, "overloadpacket", func).__name__
        if op is None and getattr(func, "namespace", "") == "aten" and name[-1] == "_":
            op = Operator(func, InplaceOp(getattr(aten, name[:-1])), *[False] * 3, True)
        op = op or super()._get_op_or_decomp(func)
        if op.is_jax_function and not op.needs_env:
            return dataclasses.replace(op, func=functools.partial(_run, op.func))
        return op

    def t2j_iso(self, torchtensors: Any) -> Any:
        return _map_tensors(_array_of, torchtensors)

    def v2t_iso(self, views: Any) -> Any:
        return _map_tensors(
            lambda x: Tensor(_array_of(x), self) if isinstance(x, View) else x, views
        )


def _map_tensors(fn: Callable[[Any], Any], x: Any) -> Any:
    if isinstance(x, dict):
        return {name: _map_tensors(fn, y) for name, y in x.items()}
    if type(x) in (list, tuple):
        return type(x)(_map_tensors(fn, y) for y in x)
    if isinstance(x, slice):
        return slice(*_map_tensors(fn, (x.start, x.stop, x.step)))
    return fn(x) if isinstance(x, torch.Tensor) else x


def _array_of(x: Any) -> Any:
    if not isinstance(x, Tensor | View):
        with torch.utils._mode_utils.no_dispatch(), torch._C.DisableTorchFunction():
            return x.item() if x.ndim == 0 else to_jax(x)
    if getattr(_root(x), "is_stale", False):
        raise NotImplementedError(
            "This module changes a tensor in place, and then reads another view of the "
            "same memory, which torchax does not update. Write by index, as in "
            "`x[i] = y`, or make a new tensor."
        )
    return x.jax()


def _run(fn: Any, *args: Any, **kwargs: Any) -> Any:
    """One operation. Under `jit`, a small result of known operands stays known.

    A model branches in Python on its positions, or on a mask that is a constant.
    """
    result = fn(*args, **kwargs)
    arrays = [x for x in jax.tree.leaves((args, kwargs)) if isinstance(x, jax.Array)]
    if isinstance(result, Tracer) and not any(isinstance(x, Tracer) for x in arrays):
        is_float = jnp.issubdtype(result.dtype, jnp.inexact)
        most = 1 if is_float else max(2**17, *(x.size for x in arrays), 0)
        if result.size <= most and sum(n > 1 for n in result.shape) <= 2:
            with jax.ensure_compile_time_eval():
                return fn(*args, **kwargs)
    # JAX's arrays are constants to the code under `torch.no_grad()`. The `forward` of
    # an `autograd.Function` runs so too, but with forward mode off, and is differentiated.
    if not torch.is_grad_enabled() and torch._C._is_fwd_grad_enabled():
        stop = lambda x: jax.lax.stop_gradient(x) if isinstance(x, Tracer) else x
        return jax.tree.map(stop, result)
    return result


# torchax writes through a slice to the tensor that it is cut from, but every other kind
# of view is a copy. So we keep a list of the tensors that share memory in torch, and a
# write to one of them marks the others as stale.


def _root(x: Any) -> Any:
    return _root(x.parent) if isinstance(x, View) else x


def _note_views(x: Any, result: Any) -> None:
    root = _root(x)
    sharing = vars(root).setdefault("sharing", [weakref.ref(root)])
    for view in result if isinstance(result, list | tuple) else [result]:
        if isinstance(view, Tensor) and view is not root:
            view.sharing = sharing
            sharing.append(weakref.ref(view))


def _write(x: Any, array: jax.Array) -> Any:
    if isinstance(x, View):
        x.update(array)
    else:
        x._elem = array
    for reference in getattr(_root(x), "sharing", ()):
        if (other := reference()) is not None and other is not _root(x):
            other.is_stale = True
    return x


class _Slice(NarrowInfo):
    def transform_tensor(self, jax_array: jax.Array) -> jax.Array:
        return _run(lambda x: x[self.slices], jax_array)


def _index(index: Any) -> Any:
    parts = _map_tensors(_array_of, index if isinstance(index, tuple) else (index,))
    return tuple(jnp.array(x) if isinstance(x, list | range) else x for x in parts)


def _get(x: Any, index: Any) -> Any:
    env = next(y._env for y in jax.tree.leaves((x, index)) if hasattr(y, "_env"))
    index = _index(index)
    if any(isinstance(part, jax.Array) for part in index):
        return Tensor(_run(lambda y, i: y[i], _array_of(x), index), env)
    return View(x, _Slice(index), env)


def _set(x: Any, index: Any, value: Any) -> None:
    operands = _array_of(x), _index(index), _map_tensors(_array_of, value)
    _write(x, _run(operations.put, *operands))


def _copy(x: Any, source: Any, non_blocking: bool = False) -> Any:
    if not isinstance(x, Tensor | View):
        raise NotImplementedError(
            "This module writes into a tensor that it made on the CPU. Make that one "
            "with the `device` of the module's inputs."
        )
    old = _array_of(x)
    fill = lambda y: jnp.broadcast_to(jnp.asarray(y, old.dtype), old.shape)
    return _write(x, _run(fill, _map_tensors(_array_of, source)))
