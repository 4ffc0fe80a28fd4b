"""What our own JAX primitives have in common."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from ._arrays import Shape


def varying_alike(operands: Sequence[Any]) -> list[Any]:
    """Under `shard_map`, JAX expects all operands to vary over the same mesh axes."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in operands]
    missing = [tuple(frozenset().union(*varying) - axes) for axes in varying]
    return [
        jax.lax.pcast(x, axes, to="varying") if axes else x
        for x, axes in zip(operands, missing)
    ]


def result_type(like: Any, shape: Shape) -> Any:
    """An operand's type with another shape, and its sharding left to the compiler."""
    sharding = like.sharding.update(spec=jax.P())
    return like.update(shape=shape, weak_type=False, sharding=sharding)


def batch_size(operands: Sequence[Any], axes: Sequence[Any]) -> int:
    """The length of the axis that `vmap` maps over."""
    return next(x.shape[axis] for x, axis in zip(operands, axes) if axis is not None)


def lowering(kernel: Callable[..., jax.Array]) -> Callable[..., Any]:
    """A lowering rule whose kernel may use float64, whether or not the program may."""
    rule = mlir.lower_fun(kernel, multiple_results=False)

    def lower(*args: Any, **params: Any) -> Any:
        with jax.enable_x64(True):
            return rule(*args, **params)

    return lower
