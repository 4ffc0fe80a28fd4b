"""The torchax environment in which a module runs.

torchax turns each torch operation into JAX's. This adds what whole models need of it:
torch's own tensors among the operands, constants that Python can read under `jit`,
`torch.no_grad`, and an error wherever it would lose a write.
"""
# pyright: reportMissingImports=false

import contextlib
import dataclasses
import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import torch
import torchax
from jax.core import Tracer
from torchax.ops.op_base import InplaceOp
from torchax.ops.ops_registry import Operator
from torchax.tensor import OperatorNotFound, Tensor
from torchax.view import View

from .._base.types import PyTree
from . import operations, tensors
from .autograd import apply_function

# Otherwise torch takes JAX for the machine's accelerator, and PEFT loads onto it.
torchax.device_module.is_available = lambda: False

aten = torch.ops.aten
# A call puts its tensors into the module, and mends torchax's classes while it runs.
LOCK = threading.RLock()
# These make JAX's tensors whatever their `device`: they are random, or get written to.
_ON_JAX = {
    *(torch.empty, torch.full, torch.ones, torch.zeros),
    *(torch.rand, torch.randint, torch.randn),
}
_VIEWS = {
    torch.Tensor.__getitem__: tensors.get_item,
    aten.copy_: tensors.copy_into,
    aten.unsafe_split: tensors.split,
}
# torchax's own versions of these methods go past `dispatch`.
_METHODS = {
    "__setitem__": tensors.set_item,
    "data": property(lambda x: x.detach(), tensors.replace_entries),
    "detach": lambda x: aten.detach.default(x),
    "flatten": lambda x, *args, **kwargs: torch.flatten(x, *args, **kwargs),
    "tolist": lambda x: tensors.array_of(x).tolist(),
    "type_as": lambda x, other: x.to(other.dtype),
}


def _operator(func: Callable, own: Callable, **flags: bool) -> Operator:
    flags = {"is_jax_function": False, "needs_env": False} | flags
    return Operator(func, own, is_user_defined=True, **flags)


class Environment(torchax.tensor.Environment):
    def __init__(self, *, has_layer_drop: bool) -> None:
        super().__init__()
        self._has_layer_drop, self._is_running = has_layer_drop, False
        # What must hold of values that are not known yet, by the error if it does not.
        self.checks: dict[str, jax.Array] = {}
        for table, flags in (
            (operations.ON_ARRAYS, {"is_jax_function": True, "is_view_op": False}),
            (operations.ON_TENSORS, {"needs_env": True, "is_view_op": False}),
            (_VIEWS, {"is_view_op": True}),
        ):
            self._ops |= {f: _operator(f, own, **flags) for f, own in table.items()}

    @contextlib.contextmanager
    def running(self, key: jax.Array | None) -> Iterator[None]:
        """Inside, torch's operations are JAX's."""
        with LOCK, self.override_property(prng=key), torch.enable_grad():
            if self._is_running:
                yield
                return
            function = torch.autograd.function._SingleLevelFunction
            with (
                mock.patch.multiple(self, _is_running=True, checks={}),
                mock.patch.multiple(Tensor, **_METHODS),
                mock.patch.multiple(View, **_METHODS),
                mock.patch.object(function, "apply", classmethod(apply_function)),
                warnings.catch_warnings(),
                self,
            ):
                # torch's indices have 64 bits, and JAX's 32 unless the user chose.
                warnings.filterwarnings("ignore", "Explicitly requested dtype.*64")
                try:
                    yield
                except OperatorNotFound as error:
                    raise NotImplementedError(
                        f"torchax cannot run this module in JAX. {error}. If the model "
                        "has other implementations, such as "
                        'attn_implementation="eager", try one.'
                    ) from error

    def require(self, holds: jax.Array, message: str) -> None:
        if isinstance(holds, Tracer):
            self.checks[message] = holds & self.checks.get(message, True)
        elif not holds:
            raise ValueError(message)

    def get_and_rotate_prng_key(
        self, generator: torch.Generator | None = None
    ) -> jax.Array:
        if self.prng_key is None:
            raise ValueError("This module draws random numbers. Give `apply` a `key`.")
        return super().get_and_rotate_prng_key(generator)

    def dispatch(
        self, func: Callable, types: Sequence[type], args: Sequence, kwargs: dict | None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func in _ON_JAX:
            if self._has_layer_drop and func is torch.rand and args == ([],):
                # Python skips a layer if this is small, which `jit` could not redraw.
                return super().dispatch(torch.tensor, types, (1.0,), {})
            kwargs["device"] = "jax"
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            # Even for a tensor on the CPU, or `jit` would draw only once.
            args = tensors.map_tensors(lambda x: self._to_copy(x, None, "jax"), args)
        if getattr(func, "namespace", "aten") not in ("aten", "prim"):
            self._get_op_or_decomp(func)  # Raises for another library's operation.
        result = super().dispatch(func, types, args, kwargs)
        if getattr(func, "is_view", False) and tensors.is_on_jax(args[0]):
            tensors.note_views(args[0], result)
        if not torch.is_grad_enabled():
            operands = set(map(id, jax.tree.leaves((args, kwargs))))
            for x in jax.tree.leaves(result):
                if id(x) not in operands:
                    tensors.stop_gradient_of(x)
        return result

    def _get_op_or_decomp(self, func: Callable) -> Operator:
        try:
            op = super()._get_op_or_decomp(func)
        except OperatorNotFound:
            name = getattr(func, "overloadpacket", func).__name__
            is_in_place = getattr(func, "namespace", "") == "aten" and name[-1] == "_"
            if not (is_in_place and hasattr(aten, name[:-1])):
                raise
            op = _operator(func, InplaceOp(getattr(aten, name[:-1])), is_view_op=True)
        if op.is_jax_function and not op.needs_env:
            return dataclasses.replace(op, func=functools.partial(tensors.run, op.func))
        return op

    def _to_copy(
        self,
        the_tensor: torch.Tensor,
        new_dtype: torch.dtype | None,
        new_device: torch.device | str | None,
    ) -> torch.Tensor:
        """`x.to(...)`. A tensor of JAX's stays one, since a tracer cannot move."""
        if not tensors.is_on_jax(the_tensor):
            return super()._to_copy(the_tensor, new_dtype, new_device)
        if new_dtype in (None, the_tensor.dtype):
            return the_tensor
        array = tensors.array_of(the_tensor)
        return Tensor(tensors.run(operations.cast, array, new_dtype), self)

    def _torch_Tensor_to(self, args: Sequence, kwargs: dict) -> torch.Tensor:
        result = super()._torch_Tensor_to(args, kwargs)
        return result.clone() if kwargs.get("copy") else result

    def t2j_iso(self, torchtensors: PyTree) -> PyTree:
        return tensors.map_tensors(tensors.array_of, torchtensors)

    def v2t_iso(self, views: PyTree) -> PyTree:
        own = lambda x: Tensor(tensors.array_of(x), self) if isinstance(x, View) else x
        return tensors.map_tensors(own, views)
