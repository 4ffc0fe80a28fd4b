"""A torch tensor's entries as a JAX array."""
# pyright: reportMissingImports=false

import jax
import jax.numpy as jnp
import torch


def to_jax(x: torch.Tensor) -> jax.Array:
    """An array on JAX's default device. On the CPU it may share the tensor's memory."""
    x = x.detach().cpu().contiguous()
    # By way of bytes, since torch gives NumPy no bfloat16.
    dtype = jnp.dtype(str(x.dtype).removeprefix("torch."))
    host = x.reshape(-1).view(torch.uint8).numpy().view(dtype).reshape(x.shape)
    if host.size and jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(jax.dtypes.canonicalize_dtype(dtype))
        if host.min() < limits.min or host.max() > limits.max:
            raise OverflowError(
                f"The module or its input has integers that {limits.dtype} cannot "
                "hold. Turn on `jax_enable_x64`."
            )
    with jax.ensure_compile_time_eval():
        return jax.device_put(host)


def widened(x: jax.Array) -> jax.Array:
    """`x` in float32 at least, in which torch sums half precision."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def sharing_memory(x: torch.Tensor) -> jax.Array:
    """An array of a module's tensor, which no later write to the module can change.

    The tensor moves to new memory, aligned as JAX needs it. The module keeps a lazy
    clone of that, which torch copies only if something writes to it.
    """
    if x.device.type != "cpu":
        return to_jax(x)
    own = x.detach().clone(memory_format=torch.contiguous_format)
    array = to_jax(own)
    x.data = torch.ops.aten._lazy_clone(own)
    return array
