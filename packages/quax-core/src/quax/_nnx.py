"""Flax NNX modules and variables, as containers that quaxified code may change.

Flax lets one change only under the JAX trace that made it. So quaxified code gets a
copy, and `_containers.py` repeats on the original what was done to that.

Flax is optional. Nothing here runs unless the user has imported it.
"""

import copy
import sys
from typing import Any

import equinox as eqx
import jax
import jax.core
import wrapt

from ._jax._compat import PyTree

_KINDS: set[type] = set()
_VALUE = "value"
_STATE = "_pytree__state"  # A module's record of the trace that made it.

wrapt.register_post_import_hook(
    lambda nnx: _KINDS.update({nnx.Pytree, nnx.Variable}), "flax.nnx"
)


def is_stateful(x: object) -> bool:
    """Whether `x` is an NNX module or variable."""
    return not _KINDS.isdisjoint(type(x).__mro__)


def _is_variable(node: object) -> bool:
    return isinstance(node, sys.modules["flax.nnx"].Variable)


def contents(node: Any) -> dict[str, object]:
    """A variable's value and metadata, or a module's attributes."""
    if _is_variable(node):
        return {_VALUE: node.get_raw_value(), **node.get_metadata()}
    return {name: x for name, x in vars(node).items() if name != _STATE}


def can_change(node: Any) -> bool:
    """Whether a node was made under the current trace."""
    return (node if _is_variable(node) else vars(node)[_STATE])._trace_state.is_valid()


def local_copy(node: Any) -> Any:
    """A shallow copy that may change under the current trace."""
    if _is_variable(node):
        leaves, tree = jax.tree.flatten(node, lambda x: x is not node)
        return tree.unflatten(leaves)
    new, state = object.__new__(type(node)), copy.copy(vars(node)[_STATE])
    state._trace_state = type(state.trace_state)()
    vars(new).update(vars(node), **{_STATE: state})
    return new


def store(node: Any, changed: dict[str, object], deleted: set[str]) -> None:
    """Change a node. Flax raises if it belongs to an enclosing transformation."""
    try:
        if not _is_variable(node):
            node._check_valid_context(lambda: f"Cannot mutate {type(node).__name__}")
            vars(node).update(changed)
        else:
            for name, content in changed.items():
                if name == _VALUE:
                    node.set_raw_value(content)
                else:
                    node.set_metadata(name, content)
        for name in deleted:
            delattr(node, name)
    except sys.modules["flax.errors"].TraceContextError as error:
        # Flax's own transformations write every variable back, changed or not.
        if not deleted and _is_same(
            changed, {k: contents(node).get(k) for k in changed}
        ):
            return
        error.add_note(
            "The quaxified function wrote to an NNX object that an enclosing `jit`, "
            "`grad` or `vmap` closes over. Make that an `nnx` transformation, and pass "
            "the object to it as an argument."
        )
        raise


def _is_same(new: PyTree, old: PyTree) -> bool:
    is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((new, old)))
    with jax.core.eval_context():
        return not is_traced and bool(eqx.tree_equal(new, old))
