"""A Value's array leaves, apart from those that JAX cannot trace."""

from collections.abc import Iterable
from typing import Any

import jax
from jax import Array

from .._jax._compat import Aval, PyTree, ShapedArray
from .base import is_static, is_value, typeof


def leaves_of(items: Iterable[object]) -> list[Array]:
    """The traceable leaves of some arrays and Values, in order."""
    leaves = []
    for x in items:
        if is_value(x):
            leaves += [leaf for leaf in jax.tree.leaves(x) if not is_static(leaf)]
        else:
            leaves.append(x)
    return leaves


def skeleton(x: PyTree) -> PyTree:
    """An array or a Value with a `jax.ShapeDtypeStruct` for every array."""
    return jax.tree.map(lambda y: y if is_static(y) else struct(typeof(y)), x)


def struct(aval: Aval) -> Any:
    """An array's type as a `jax.ShapeDtypeStruct`; any other type as it is."""
    if type(aval) is not ShapedArray:
        return aval
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)
