"""Reaching a model's Values inside `quaxify`, where they look like plain arrays.

There a `LoraArray` is a tracer, and inside a further `jit` or `scan` nothing at all
tells it from an array. Only a rule sees it as it is. So we send each tracer through a
primitive that returns an array unchanged, and whose rule calls a function on a Value.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray, Tracer
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

import quax

from .._adapter import Adapter
from .._base.types import PyTree, T, Weight


def _on_array(x: T, *, if_plain: str | None, **_: object) -> T:
    if if_plain:
        raise ValueError(if_plain)
    return x


_on_value_p = Primitive("quax_lora_on_value")
_on_value_p.def_impl(_on_array)
_on_value_p.def_abstract_eval(lambda x, **_: x)
batching.defvectorized(_on_value_p)
mlir.register_lowering(_on_value_p, lambda _, x, **params: [_on_array(x, **params)])


def _jvp(
    xs: Sequence[jax.Array], tangents: Sequence[jax.Array], **params: Any
) -> tuple[jax.Array, jax.Array]:
    return _on_value_p.bind(*xs, **params | {"fn": params["under_grad"]}), tangents[0]


ad.primitive_jvps[_on_value_p] = _jvp
ad.primitive_transposes[_on_value_p] = lambda cotangent, _, **__: [cotangent]


@quax.register(_on_value_p)
def _call(x: quax.Value, *, fn: Callable[[quax.Value], Weight], **_: object) -> Weight:
    return fn(x)


def on_value(
    fn: Callable[[Any], Any],
    x: Any,
    under_grad: Callable[[Any], Any] | None = None,
    if_plain: str | None = None,
) -> Any:
    """`fn(x)` if `x` is a Value or stands for one, and otherwise `x`.

    Args:
        fn: Keeps the shape and dtype.
        x: A leaf of a model.
        under_grad: Takes the place of `fn` if `x` is differentiated inside `quaxify`,
            where its tangent is dense and passes through unchanged.
        if_plain: An error to raise if `x` turns out to be a plain array.
    """
    if quax.is_value(x):
        return fn(x)
    if not isinstance(x, Tracer) or not isinstance(jax.typeof(x), ShapedArray):
        return _on_array(x, if_plain=if_plain)
    return _on_value_p.bind(x, fn=fn, under_grad=under_grad or fn, if_plain=if_plain)


@dataclasses.dataclass(frozen=True)
class Refusal:
    """A function for `on_value` that raises an error for Values of some types."""

    kinds: tuple[type, ...]
    message: str

    def __call__(self, x: T) -> T:
        if isinstance(x, self.kinds):
            raise ValueError(self.message)
        return x


def refuse_disguised(
    tree: PyTree, caller: str, kinds: tuple[type, ...] = (Adapter,)
) -> None:
    """Raise an error if a leaf that looks like an array is a Value of these types."""
    refusal = Refusal(
        kinds,
        f"{caller} got a model that was passed into `quaxify`, where its adapted and "
        "quantised weights look like plain arrays. Call it outside `quaxify`.",
    )
    for x in jax.tree.leaves(tree, is_leaf=quax.is_value):
        if not quax.is_value(x):
            on_value(refusal, x)
