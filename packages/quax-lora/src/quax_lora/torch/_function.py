import copy
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torchax

import quax


def _array(t: Any) -> Any:
    t = t.detach().cpu()
    if t.dtype == torch.bfloat16:
        return jax.device_put(t.view(torch.int16).numpy().view(jnp.bfloat16))
    return jax.device_put(t.numpy())


def from_torch(module: Any) -> Any:
    """A torch module as `(params, apply)`."""
    params = {k: _array(v) for k, v in module.named_parameters()}
    buffers = {k: _array(v) for k, v in module.named_buffers()}
    memo = {
        id(p): torch.nn.Parameter(torch.empty_like(p, device="meta"))
        for p in module.parameters()
    }
    skeleton = copy.deepcopy(module, memo)
    env = torchax.default_env()
    has_cache = "use_cache" in inspect.signature(module.forward).parameters

    def apply(params: Any, *args: Any, key: Any = None, **kwargs: Any) -> Any:
        if any(map(quax.is_value, params.values())):
            return quax.quaxify(apply)(params, *args, key=key, **kwargs)
        if has_cache:
            kwargs.setdefault("use_cache", False)
        inputs = jax.tree.map(
            lambda x: torchax.tensor.Tensor(jnp.asarray(x), env)
            if isinstance(x, jax.Array | np.ndarray)
            else x,
            (buffers | dict(params), args, kwargs),
        )
        skeleton.train(key is not None)
        with env, env.override_property(prng=key), torch.no_grad():
            out = torch.func.functional_call(skeleton, *inputs)
        out = out if isinstance(out, Mapping) else {"output": out}
        return {k: x.jax() for k, x in out.items() if isinstance(x, torch.Tensor)}

    return params, apply
