"""Making a Value that stays whole a leaf of its pytree, as an argument's tracer is.

Flattening lifts such a Value (`_values/pytrees.py`), but JAX still counts it as a node
with one child. Then a closed-over weight would differ in structure from its gradient,
and `jvp`, `jacrev` or `tree.map` would refuse the two. JAX has no hook for this.
"""

from collections.abc import Callable
from typing import Any

import jax

from ._jax import patches
from ._jax._compat import PyTree
from ._lift import lift_value
from ._state import LIFTING, sees_leaves, state
from ._values.base import is_value
from ._values.leaves import leaves_of
from ._values.pytrees import stays_whole
from ._values.value import Value


def _is_whole(x: object) -> bool:
    return is_value(x) and stays_whole(x)


@patches.around("flatten")
def _flatten(
    original: Callable[..., Any],
    registry: object,
    tree: PyTree,
    leaf_predicate: Callable[..., bool] | None = None,
) -> tuple[list[object], object]:
    count = state.flattened_whole
    leaves, structure = original(registry, tree, leaf_predicate)
    if state.flattened_whole == count:
        return leaves, structure
    is_leaf = lambda x: (leaf_predicate and leaf_predicate(x)) or _is_whole(x)
    return leaves, original(registry, tree, is_leaf)[1]


@patches.around("flatten_with_path")
def _flatten_with_path(
    original: Callable[..., Any],
    registry: object,
    tree: PyTree,
    leaf_predicate: Callable[..., bool] | None = None,
) -> tuple[list[object], object]:
    count = state.flattened_whole
    pairs, structure = original(registry, tree, leaf_predicate)
    # Flax opens each node by itself in this way, and expects it to have children.
    if state.flattened_whole == count or (leaf_predicate and is_value(tree)):
        return pairs, structure
    is_leaf = lambda p, x: (leaf_predicate and leaf_predicate(p, x)) or _is_whole(x)
    places, structure = original(registry, tree, is_leaf)
    return [(path, leaf) for (path, _), (_, leaf) in zip(places, pairs)], structure


@patches.around("jvp")
def _jvp(
    original: Callable[..., Any],
    fun: Callable[..., PyTree],
    *args: PyTree,
    **options: object,
) -> PyTree:
    """`jvp` flattens its results where no trace is current, too late to lift them."""
    if LIFTING.value is None:
        return original(fun, *args, **options)
    lifting = lambda *xs: jax.tree.map(lambda x: x, fun(*xs))
    return original(lifting, *args, **options)


@patches.around("tree_map")
def _map(
    original: Callable[..., Any],
    f: Callable[..., object],
    tree: PyTree,
    *rest: PyTree,
    is_leaf: Callable[[object], bool] | None = None,
) -> PyTree:
    """JAX flattens only the first tree, so here we lift the Values of the others."""
    if not rest or LIFTING.value is None or not LIFTING.value.whole:
        return original(f, tree, *rest, is_leaf=is_leaf)
    is_kept = is_leaf or (lambda _: False)
    is_open = lambda x: is_value(x) and not is_kept(x)

    def apply(*xs: Any) -> object:
        values = list(filter(is_open, xs))
        if is_open(xs[0]) and (_are_halves(values) or not all(map(_is_whole, values))):
            return sees_leaves(original)(f, *xs, is_leaf=is_leaf)
        if isinstance(xs[0], jax.Array):
            for x in values:
                _check_not_a_half(x)
        return f(*(lift_value(x) if is_open(x) and _is_whole(x) else x for x in xs))

    return original(apply, tree, *rest, is_leaf=lambda x: is_value(x) or is_kept(x))


@sees_leaves
def _are_halves(values: list[Value]) -> bool:
    """Whether Values differ only in where they hold `None`, as from `eqx.partition`."""
    with_nones = {jax.tree.structure(x, lambda y: y is None) for x in values}
    return len(with_nones) == 1 and len(set(map(jax.tree.structure, values))) > 1


def _check_not_a_half(value: Value) -> None:
    """`eqx.combine` would drop the arrays of a half whose partner has been lifted."""
    if _is_whole(value) or type(value) in LIFTING.value.held:
        return
    if any(isinstance(x, jax.Array) for x in sees_leaves(leaves_of)([value])):
        raise TypeError(
            f"`tree.map` got an array and part of a {type(value).__name__}. In "
            "quaxified code its other part looks like a whole array. Combine the two "
            "outside `quaxify`, or wrap this code in `quax.sees_leaves`."
        )
