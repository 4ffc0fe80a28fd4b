"""Running a rule where a mesh has explicit axes.

There JAX wants the sharding of every gather and scatter spelt out. A rule runs with
those axes left to the compiler instead, and its results get the types that the dense
operation would have had.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.sharding import AxisType, NamedSharding, reshard

import quax

from .._index.arrays import PyTree, is_traced
from .storage import Operand, Storage


def with_automatic_sharding(
    function: Callable[..., Any],
    operands: Sequence[Operand],
    types: Callable[[], PyTree],
) -> Any:
    """`function(*operands)`, where `types()` gives the types of its results."""
    leaves = [x.data if isinstance(x, Storage) else x for x in operands]
    arrays = [x for x in leaves if isinstance(x, jax.Array)]
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(x).sharding.mesh for x in arrays]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*operands)
    if meshes[0].empty and not is_traced(*arrays):
        # Outside `jit`, resharding needs the devices as well as the axes.
        on_mesh = (x for x in arrays if jax.typeof(x).sharding.mesh == mesh)
        sharding: Any = next(on_mesh).sharding
        with jax.set_mesh(sharding.mesh):
            return with_automatic_sharding(function, operands, types)

    automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    with jax.sharding.use_abstract_mesh(automatic):
        released: dict[int, Any] = {}
        out = function(*(_release(x, released) for x in operands))
    if out is NotImplemented:
        return out
    with jax.sharding.use_abstract_mesh(mesh):
        if isinstance(out, list):
            return [_constrain(x, aval, mesh) for x, aval in zip(out, types())]
        return _constrain(out, types(), mesh)


def _release(x: Any, released: dict[int, Any]) -> Any:
    """Move an operand to the current mesh. Indices that were one array stay so."""
    if isinstance(x, Storage):
        return x.map_leaves(lambda leaf: _release(leaf, released))
    if not isinstance(x, jax.Array) or jax.typeof(x).sharding.mesh.empty:
        return x
    if (literal := quax.known_literal(x)) is not None:
        return x if x.ndim else x.dtype.type(literal)
    if id(x) not in released:
        released[id(x)] = reshard(x, jax.P())
    return released[id(x)]


def _constrain(
    x: Operand, aval: ShapedArray, mesh: jax.sharding.AbstractMesh
) -> Operand:
    spec = tuple(aval.sharding.spec)
    if not isinstance(x, Storage):
        return reshard(x, NamedSharding(mesh, jax.P(*spec)))
    batch = NamedSharding(mesh, jax.P(*spec[: x.n_batch]))
    return x.map_leaves(lambda leaf: reshard(leaf, batch))
