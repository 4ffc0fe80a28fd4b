"""Flax NNX objects, whose changes in quaxified code must reach the caller.

A pytree is rebuilt on its way into `quaxify`. A dropout count or a batch statistic
would then change only in the copy, and an object that appears twice would become two.
So we copy each NNX object once, and afterwards repeat on the original what was done to
the copy.

Flax is optional. Nothing here runs unless the user has imported it.
"""

import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.core

from ._values.value import Value, is_value


def _nnx() -> Any:
    """Flax's module, once it has been imported to its end."""
    module = sys.modules.get("flax.nnx")
    return module if hasattr(module, "Variable") and hasattr(module, "Pytree") else None


def leaf_test() -> Callable[[Any], bool]:
    """An `is_leaf` that keeps Values whole, and NNX objects too."""
    if (nnx := _nnx()) is None:
        return is_value
    kinds = frozenset({Value, nnx.Pytree, nnx.Variable})
    return lambda x: not kinds.isdisjoint(type(x).__mro__)


def is_stateful(x: Any) -> bool:
    """Whether `x` is an NNX module or variable that JAX can take apart."""
    classes, nnx = type(x).__mro__, _nnx()
    if nnx is None or (nnx.Pytree not in classes and nnx.Variable not in classes):
        return False
    return not jax.tree_util.all_leaves([x])


class _Graph:
    """A pytree taken apart so that each NNX object in it appears once.

    Attributes:
        nodes: The NNX objects: first those that were given, then the rest.
        leaves: Everything else.
        steps: How to build each new node, and lastly the whole: a tree structure, and
            for each of its children whether it is a node, and its position.
    """

    def __init__(self, tree: Any, given: Sequence[Any] = ()) -> None:
        self.nodes, self.leaves, self.steps = list(given), [], []
        self._positions = {id(node): i for i, node in enumerate(given)}
        self._visit(tree, leaf_test())

    def _visit(self, x: Any, is_leaf: Callable[[Any], bool]) -> None:
        children, structure = jax.tree.flatten(x, lambda y: y is not x and is_leaf(y))
        places = []
        for child in children:
            if not is_stateful(child):
                places.append((False, len(self.leaves)))
                self.leaves.append(child)
                continue
            if id(child) not in self._positions:
                self._visit(child, is_leaf)
                self._positions[id(child)] = len(self.nodes)
                self.nodes.append(child)
            places.append((True, self._positions[id(child)]))
        self.steps.append((structure, places))


def _build(steps: Sequence[Any], leaves: Sequence[Any], given: Sequence[Any]) -> Any:
    """The nodes of a `_Graph` with other leaves, and lastly the whole."""
    nodes = list(given)
    for structure, places in steps:
        children = [(nodes if is_node else leaves)[i] for is_node, i in places]
        nodes.append(structure.unflatten(children))
    return nodes


_VALUE, _DELETED = object(), object()


def _contents(node: Any) -> dict[Any, Any]:
    """A variable's value and metadata, or a module's attributes."""
    if isinstance(node, _nnx().Variable):
        return {_VALUE: node.get_raw_value(), **node.get_metadata()}
    return {k: v for k, v in vars(node).items() if not k.startswith("_pytree__")}


def _snapshot(node: Any) -> dict[Any, Any]:
    is_leaf = leaf_test()
    return {name: jax.tree.flatten(x, is_leaf) for name, x in _contents(node).items()}


def _changes(node: Any, before: dict[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """The name and the new content of each thing that has changed in a node."""
    yield from ((name, _DELETED) for name in before.keys() - _contents(node).keys())
    for name, (leaves, structure) in _snapshot(node).items():
        old = before.get(name)
        if not old or old[1] != structure or any(map(operator.is_not, old[0], leaves)):
            yield name, _contents(node)[name]


def _assign(node: Any, name: Any, content: Any) -> None:
    """Flax raises here if the node belongs to an enclosing JAX transformation."""
    nnx = _nnx()
    if name is _VALUE:
        node.set_raw_value(content)
    elif content is _DELETED:
        delattr(node, name)
    elif isinstance(node, nnx.Variable):
        node.set_metadata(name, content)
    else:
        parts = jax.tree.leaves(content, leaf_test())
        is_data = any(is_stateful(x) or is_value(x) or eqx.is_array(x) for x in parts)
        setattr(node, name, nnx.data(content) if is_data else content)


def _is_same(new: Any, old: Any) -> bool:
    is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((new, old)))
    with jax.core.eval_context():
        return not is_traced and bool(eqx.tree_equal(new, old))


def call_with_state(call: Callable[..., Any], inputs: Any, filter_spec: Any) -> Any:
    """Apply `call`, the body of `quaxify`, to inputs that hold NNX objects.

    Args:
        inputs: `(fn, args, kwargs)`.
        filter_spec: `True`, or a function that says whether to take a Value.
    """
    graph, steps, targets = _Graph(inputs), [], []

    def on_leaves(leaves: list[Any]) -> list[Any]:
        # Built here, since a variable may change only under the trace that made it.
        *copies, (fn, args, kwargs) = _build(graph.steps, leaves, ())
        snapshots = list(map(_snapshot, copies))
        out, contents = fn(*args, **kwargs), []
        for original, copy, before in zip(graph.nodes, copies, snapshots):
            for name, content in _changes(copy, before):
                targets.append((original, name))
                contents.append(content)
        results = _Graph((out, contents), copies)
        steps.extend(results.steps)
        return results.leaves

    leaves = call(on_leaves, (graph.leaves,), {}, filter_spec)
    out, contents = _build(steps, leaves, graph.nodes)[-1]
    for (original, name), content in zip(targets, contents):
        try:
            _assign(original, name, content)
        except sys.modules["flax.errors"].TraceContextError as error:
            # Flax's own transformations write every variable back, changed or not.
            if name is _VALUE and _is_same(content, original.get_raw_value()):
                continue
            error.add_note(
                "The quaxified function wrote to an NNX object that an enclosing "
                "`jit`, `grad` or `vmap` closes over. Make that an `nnx` "
                "transformation, and pass the object to it as an argument."
            )
            raise
    return out
