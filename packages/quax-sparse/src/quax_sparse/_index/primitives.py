"""What our own JAX primitives have in common."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from .arrays import Shape

HAS_FLOAT64 = contextvars.ContextVar("HAS_FLOAT64", default=True)
"""Whether the kernel that is being lowered may add in float64. A TPU cannot."""


def varying_alike(operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Under `shard_map`, JAX expects all operands to vary over the same mesh axes."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in operands]
    missing = [tuple(frozenset().union(*varying) - axes) for axes in varying]
    return [
        jax.lax.pcast(x, axes, to="varying") if axes else x
        for x, axes in zip(operands, missing)
    ]


def result_type(like: ShapedArray, shape: Shape) -> ShapedArray:
    """An operand's type with another shape, and its sharding left to the compiler."""
    sharding = like.sharding.update(spec=jax.P())
    return like.update(shape=shape, weak_type=False, sharding=sharding)


def batch_size(operands: Sequence[jax.Array], axes: Sequence[int | None]) -> int:
    """The length of the axis that `vmap` maps over."""
    return next(x.shape[axis] for x, axis in zip(operands, axes) if axis is not None)


def compile_eager_calls(primitive: Primitive, *params: str) -> None:
    """Outside `jit`, run a primitive with these parameters by its lowering rule."""
    compiled = jax.jit(primitive.bind, static_argnames=params)

    @primitive.def_impl
    def _(*operands: jax.Array, **params: object) -> jax.Array:
        with jax.disable_jit(False):
            return compiled(*operands, **params)


def lowering(kernel: Callable[..., jax.Array]) -> Callable[..., Any]:
    """A lowering rule whose kernel may use float64, whether or not the program may."""
    rule = mlir.lower_fun(kernel, multiple_results=False)

    def lower(
        context: mlir.LoweringRuleContext, *args: mlir.ir.Value, **params: Any
    ) -> Any:
        if context.dim_var_values and not jax.config.jax_enable_x64:  # pyright: ignore[reportAttributeAccessIssue]
            context = _with_wide_dimensions(context)
        platforms = context.platforms or context.module_context.platforms
        token = HAS_FLOAT64.set("tpu" not in platforms)
        try:
            with jax.enable_x64(True):
                return rule(context, *args, **params)
        finally:
            HAS_FLOAT64.reset(token)

    return lower


def _with_wide_dimensions(
    context: mlir.LoweringRuleContext,
) -> mlir.LoweringRuleContext:
    """With 64 bits on, JAX passes the symbolic sizes of an export around as int64."""
    wide = mlir.ir.RankedTensorType.get((), mlir.ir.IntegerType.get_signless(64))
    sizes = [stablehlo.convert(wide, size) for size in context.dim_var_values]
    # What JAX has lowered so far takes them as int32, so must not be used again.
    module = context.module_context.replace(
        lowering_cache={}, cached_primitive_lowerings={}
    )
    return context.replace(dim_var_values=sizes, module_context=module)
