"""A huge `jnp.eye`, which `jnp.diag` and JAX's Jacobians start from too.

JAX writes it as `iota + k == iota`. Core keeps each huge `iota` as the one row or
column that it repeats, so the comparison reaches us with those two as its operands.
"""

from types import NotImplementedType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

import quax

from .._bcoo import Eye, wrap
from .._index.arrays import is_traced
from .._index.limit import fits_dense
from .._pattern import Pattern
from .._storage.storage import Storage, unwrap
from . import marks
from .elementwise import cast


@quax.register(lax.eq_p)
def diagonal_mask(x: ArrayLike, y: ArrayLike, **_: object) -> Eye | NotImplementedType:
    """A column and a row of consecutive integers are equal along one diagonal."""
    if np.ndim(x) != 2 or np.ndim(y) != 2:
        return NotImplemented
    column, row = (x, y) if np.shape(x)[1] == 1 else (y, x)
    (n, width), (height, m) = np.shape(column), np.shape(row)
    if {type(n), type(m)} != {int} or (width, height) != (1, 1) or min(n, m) < 2:
        return NotImplemented
    is_small = n * m < marks.LARGE and fits_dense((n, m), bool)
    if is_small or not jax.sharding.get_abstract_mesh().empty:
        return NotImplemented
    if (top := _start(column)) is None or (left := _start(row)) is None:
        return NotImplemented
    k = top - left
    rows = np.arange(max(0, -k), min(n, m - k))
    pattern = Pattern(np.stack([rows, rows + k]), (n, m))
    mask = Storage.planned(jnp.ones(len(rows), bool), pattern)
    return wrap(mask._replace(is_implied=True), Eye)


def _start(x: ArrayLike) -> int | None:
    """The first of some integers, if they are known to be consecutive."""
    aval = jax.typeof(x)
    if not jnp.issubdtype(aval.dtype, jnp.integer) or not aval.sharding.mesh.empty:
        return None
    if (known := quax.known_constant(x) if is_traced(x) else np.asarray(x)) is None:
        return None
    known = known.ravel()
    is_run = int(known[-1]) - int(known[0]) == len(known) - 1
    return int(known[0]) if is_run and (known[1:] > known[:-1]).all() else None


@quax.register(lax.convert_element_type_p)
def cast_eye(x: Eye, **params: Any) -> Eye:
    """The last step of `jnp.eye`."""
    return wrap(cast(unwrap(x), **params), Eye)
