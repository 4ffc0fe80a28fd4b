"""`Interval`: bounds on each entry. It has two leaves, and refuses to materialise."""

import itertools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

import quax

__all__ = ["Interval"]


class Interval(quax.Operators, quax.ArrayValue):
    """An array that lies, up to rounding, between the arrays `lo` and `hi`."""

    lo: jax.Array
    hi: jax.Array

    def aval(self) -> Any:
        return quax.typeof(self.lo)

    def materialise(self) -> NoReturn:
        raise ValueError("An Interval has no one value. Use its `lo` or its `hi`.")

    def leaf_axes(self, axis: int) -> tuple[int, int]:
        return axis, axis

    def join(self, other: Any) -> tuple[Any, Any]:
        return self, Interval(*_bounds(other))


def _bounds(x: Any) -> tuple[Any, Any]:
    return (x.lo, x.hi) if isinstance(x, Interval) else (quax.materialise(x),) * 2


_RISING = lax.add_p, lax.exp_p, lax.logistic_p, lax.max_p, lax.min_p, lax.tanh_p
_JOINING = lax.concatenate_p, lax.dynamic_update_slice_p, lax.scatter_p, lax.select_n_p


@quax.register(quax.families.REARRANGING, _RISING, _JOINING, lax.reduce_sum_p)
def _each_bound(*xs: Interval | ArrayLike, primitive: Any, **params: Any) -> Any:
    # A result need not rise with an index, nor with `x` in `x.at[i].apply(f)`.
    is_index = any(isinstance(x, Interval) and x.dtype.kind in "biu" for x in xs)
    if is_index or getattr(params.get("update_jaxpr"), "eqns", None):
        return NotImplemented
    lo, hi = (primitive.bind(*side, **params) for side in zip(*map(_bounds, xs)))
    return jax.tree.map(Interval, lo, hi)


@quax.register(lax.mul_p, lax.neg_p, lax.sub_p)
def _corners(*xs: Interval | ArrayLike, primitive: Any, **params: Any) -> Interval:
    corners = itertools.product(*map(_bounds, xs))
    results = jnp.stack([primitive.bind(*corner, **params) for corner in corners])
    return Interval(results.min(0), results.max(0))
