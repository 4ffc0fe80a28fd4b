"""Operations on adapted tensors that `unload` must still know of afterwards.

A model's code may cast its parameters, or pick a layer out of a stack, before it calls
`unload`. For a replaced tensor, these operations apply to the original too. Arithmetic
leaves a mark instead, for `unload` to refuse: it would return a plain array unchanged.
"""

import functools
import math
import operator
from collections.abc import Sequence
from types import NotImplementedType
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.typing import ArrayLike

import quax

from .._adapter import Adapter, root_of, under
from .._array import LoraArray
from .._base.types import Params, Weight
from .._base.value import bind, no_gradient, refuse_if
from .._quantised import QuantisedArray
from .._trainable import ComputedArray, Replacement, TrainableArray


class _DerivedArray(TrainableArray):
    """The result of such an operation. It leaves `quaxify` as a plain array."""

    def public_form(self) -> jax.Array:
        return self.materialise()


@quax.register(quax.families.REARRANGING, lax.convert_element_type_p, lax.gather_p)
def on_both(
    w: Replacement, *indices: ArrayLike, primitive: Primitive, **params: Any
) -> Weight | Sequence[Weight] | NotImplementedType:
    if not jnp.issubdtype(params.get("new_dtype", float), jnp.inexact):
        return NotImplemented
    base = under(w)
    # An original of another type, such as a sparse one, might refuse.
    is_foreign = quax.is_value(base) and not isinstance(base, Adapter | QuantisedArray)
    if is_foreign or quax.typeof(base).shape != w.shape:
        return _marked(primitive, (w, *indices), params)
    base, value = (
        bind(primitive, params, x, *indices) for x in (base, w.materialise())
    )
    derived = functools.partial(_DerivedArray, level=w.level, covered=w.covered)
    if primitive.multiple_results:
        return list(map(derived, base, value))
    return derived(base, value)


@quax.register(quax.families.REARRANGING, lax.convert_element_type_p)
def rearrange_marked(
    x: ComputedArray, *indices: ArrayLike, primitive: Primitive, **params: Any
) -> Weight | Sequence[Weight]:
    return _marked(primitive, (x, *indices), params)


_NO_ARITHMETIC = "convert_element_type", "copy", "stop_gradient"
_ARITHMETIC = [x for x in quax.families.ELEMENTWISE if x.name not in _NO_ARITHMETIC]


@quax.register(_ARITHMETIC, precedence=-1)
def arithmetic(
    *operands: ArrayLike | Adapter | ComputedArray, primitive: Primitive, **params: Any
) -> Weight | NotImplementedType:
    """Mark the result, unless it is an activation, as `x + bias` is."""
    sizes = [(x, math.prod(quax.typeof(x).shape)) for x in operands]
    has_array = any(not quax.is_value(x) and size > 1 for x, size in sizes)
    if has_array and not any(map(_is_whole_weight, operands)):
        return NotImplemented
    suspects = [_is_gradient(x) for x in operands if isinstance(x, LoraArray)]
    return refuse_if(
        _marked(primitive, operands, params),
        functools.reduce(operator.or_, suspects, False),
        "A gradient that was taken outside `quaxify` is used inside it. It holds the "
        "gradients of the factors, and is not that of the whole weight. Apply it "
        "outside `quaxify`.",
    )


def _is_gradient(w: LoraArray) -> bool | jax.Array:
    """Whether `w` has factors, on a base that is as nothing beside the noted one.

    A gradient has zeros there, and an optimiser's update at most some weight decay.
    """
    noted = (w.note.checksums or {}).get(w.note.path, [])
    size = math.prod(w.shape)
    norms = [x.norm for x in noted if math.prod(x.shape) == size]
    base = root_of(w)
    if not any(norms) or quax.is_value(base):
        return False
    entries = quax.materialise(no_gradient(base))
    norm = jnp.linalg.norm(abs(entries).astype(jnp.float32))
    return (norm < 0.01 * max(norms)) & (jnp.any(w.a) | jnp.any(w.b))


def _is_whole_weight(x: object) -> bool:
    if not isinstance(x, Adapter) or isinstance(x, _DerivedArray):
        return False
    is_lookup = isinstance(x, LoraArray) and x.kind == "rows"
    return not is_lookup and sum(size > 1 for size in x.shape) > 1


def _marked(
    primitive: Primitive,
    operands: Sequence[ArrayLike | quax.ArrayValue],
    params: Params,
) -> Any:
    def mark(x: jax.Array) -> Weight:
        return ComputedArray(x) if jnp.issubdtype(x.dtype, jnp.floating) else x

    result = primitive.bind(*map(quax.materialise, operands), **params)
    return list(map(mark, result)) if primitive.multiple_results else mark(result)
