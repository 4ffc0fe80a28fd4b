"""`jax.debug.print` and `jax.debug.callback`."""

import dataclasses
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from .._dispatch.operation import Operation, dense, handles
from .._jax import _compat, primitives
from .._jax._compat import Aval
from .._state import WATCHING
from .._subprograms.specs import OperandSpec, build
from .._values.base import is_value
from .._values.leaves import leaves_of
from .._values.refusal import unless_refused
from .._values.value import Item

(_PRINT,) = primitives.named("debug_print")


@handles(_PRINT, "debug_callback")
def debug(op: Operation) -> Sequence[Item]:
    """Show a Value's dense form, or the Value itself if it refuses."""
    items, prints = op.items, op.primitive is _PRINT
    # Under `strict` nothing may become dense, but printing the Value will do as well.
    if not (prints and WATCHING.value is not None and WATCHING.value.strict):
        items = list(map(_dense_if_willing, items, op.avals))
    if not any(map(is_value, items)):
        return op.bind(*items)
    specs = [OperandSpec.of(x).knowing(None) for x in items]
    primitive, params = op.primitive, op.params

    def show(*leaves: Array) -> None:
        values = build(specs, list(map(jnp.asarray, leaves)))
        if prints:
            values = list(map(_printable, values))
        primitive.impl(*values, **params)

    jax.debug.callback(show, *leaves_of(items), ordered=_compat.is_ordered(params))
    return []


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Text:
    text: str

    def __repr__(self) -> str:
        return self.text

    def __format__(self, spec: str) -> str:
        return self.text


def _printable(x: object) -> object:
    """Equinox's own repr would show the shapes of the arrays, not their numbers."""
    if is_value(x) and type(x).__repr__ is eqx.Module.__repr__:
        return _Text(eqx.tree_pformat(x, short_arrays=False))
    return x


def _dense_if_willing(x: Item, aval: Aval) -> Item:
    array = unless_refused(lambda: dense(x, aval))
    return x if array is None else array
