"""A `torch.autograd.Function` as a `jax.custom_vjp`.

torchax would differentiate its `forward`, and never call its `backward`.
"""
# pyright: reportMissingImports=false

from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array

from .._base.types import PyTree
from .tensors import array_of, is_on_jax, map_tensors


class _Context(torch.autograd.function.FunctionCtx):
    @property
    def saved_tensors(self) -> tuple[torch.Tensor, ...]:
        return self.to_save


def apply_function(
    cls: type[torch.autograd.Function], *args: Any, **kwargs: Any
) -> Any:
    places = [i for i, x in enumerate(args) if is_on_jax(x)]
    if not places:  # Such as a call in another thread.
        return torch._C._FunctionBase.__dict__["apply"](cls, *args, **kwargs)
    env = args[places[0]]._env
    others = [None if is_on_jax(x) else x for x in args]
    is_float = [torch.is_tensor(x) and x.is_floating_point() for x in args]

    def forward(arrays: dict[int, Array]) -> tuple[_Context, Any]:
        inputs = [env.j2t_iso(arrays.get(i, x)) for i, x in enumerate(others)]
        context = _Context()
        context.needs_input_grad = tuple(is_float)
        if cls.setup_context is torch.autograd.Function.setup_context:
            return context, cls.forward(context, *inputs, **kwargs)
        result = cls.forward(*inputs, **kwargs)
        cls.setup_context(context, tuple(inputs), result)
        return context, result

    # JAX may call these two after the module has returned.
    @jax.custom_vjp
    def function(arrays: dict[int, Array], key: Array | None) -> PyTree:
        with env.running(key):
            return map_tensors(array_of, forward(arrays)[1])

    def backward(
        inputs: tuple[dict[int, Array], Array | None], cotangents: PyTree
    ) -> tuple[dict[int, Array | None], None]:
        arrays, key = inputs
        cotangents = cotangents if isinstance(cotangents, tuple) else (cotangents,)
        with env.running(key):
            # A context is no pytree, so it is made again. XLA shares the work.
            context, _ = forward(arrays)
            cotangents = env.j2t_iso(tuple(map(_or_zeros, cotangents)))
            grads = cls.backward(context, *cotangents)
            grads = map_tensors(array_of, grads if type(grads) is tuple else (grads,))
        own: dict[int, Array | None] = dict.fromkeys(arrays)  # None stands for zeros.
        for i, x in arrays.items():
            if is_float[i] and grads[i] is not None:
                own[i] = grads[i].astype(x.dtype)
        return own, None

    function.defvjp(lambda *inputs: (function(*inputs), inputs), backward)
    key = None if env.prng_key is None else env.get_and_rotate_prng_key()
    result = function({i: array_of(args[i]) for i in places}, key)
    if not torch.is_grad_enabled():
        result = jax.lax.stop_gradient(result)
    return env.j2t_iso(result)


def _or_zeros(x: Array) -> Array:
    """The cotangent of an integer has a type that torch lacks."""
    is_void = getattr(x, "dtype", None) == jax.dtypes.float0
    return jnp.zeros(x.shape) if is_void else x
