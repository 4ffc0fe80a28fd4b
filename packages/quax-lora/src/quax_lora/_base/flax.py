"""What Flax needs in order to train our Values.

Flax is optional. Nothing here runs unless the user has imported it.
"""

import functools
import operator
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import wrapt

import quax


def _keep_values_in_optimizer_state(nnx: Any) -> None:
    """Let `nnx.Optimizer` keep its moments for a parameter that holds a Value.

    After each step it turns the new moments into nested mappings, and stores what it
    finds at a parameter's path as that parameter's moment. A Value is a pytree, so it
    would come back as a mapping of its arrays, and the next step would fail. Flax has
    no hook for this, so we wrap the method that stores the moment.
    """
    store = nnx.OptVariable.set_raw_value

    @functools.wraps(store)
    def set_raw_value(self: Any, value: Any, **options: Any) -> None:
        if isinstance(value, Mapping) and quax.is_value(old := self.get_raw_value()):
            value = _refilled(old, value)
        store(self, value, **options)

    nnx.OptVariable.set_raw_value = set_raw_value


wrapt.register_post_import_hook(_keep_values_in_optimizer_state, "flax.nnx")


@quax.sees_leaves
def _refilled(value: Any, arrays: Mapping[Any, Any]) -> Any:
    if vars(value).get("base") is not None:
        raise ValueError(
            "`nnx.Optimizer` was given a whole adapted model, and would train its "
            "base. Give it the trainable half from `quax_lora.partition`, or wrap the "
            "optax optimiser in `quax_lora.freeze`."
        )

    def find(path: Any, _: Any) -> Any:
        return functools.reduce(operator.getitem, (key.name for key in path), arrays)

    return jax.tree.map_with_path(find, value)


def share_state(new: Any, old: Any, *, copy: bool) -> Any:
    """Restore the identity of the NNX variables that a model changes as it runs.

    These are its dropout counts, batch statistics and caches. Rebuilding a pytree
    makes a new variable at each path, so two layers that drew from one stream of keys
    would each draw the same keys.

    Args:
        new: The model that was built from `old`, with the same structure.
        old: The original.
        copy: Whether `new` keeps variables of its own, or takes those of `old` where
            Flax would let it change them.
    """
    nnx: Any = sys.modules.get("flax.nnx")
    if nnx is None:
        return new
    chosen: dict[int, Any] = {}
    stranded, training = [], []

    def is_leaf(x: Any) -> bool:
        if isinstance(x, nnx.Module) and _changes_its_state(x):
            training.append(x)
        return x is None or quax.is_value(x) or isinstance(x, nnx.Variable)

    def is_state(x: Any) -> bool:
        is_variable = isinstance(x, nnx.Variable) and not isinstance(x, nnx.Param)
        return is_variable and not quax.is_value(x.get_raw_value())

    def choose(ours: Any, theirs: Any) -> Any:
        if not (is_state(ours) and is_state(theirs)):
            return ours
        if not copy and _can_change(theirs):
            return theirs
        stranded.append(theirs)
        return chosen.setdefault(id(theirs), ours)

    result = jax.tree.map(choose, new, old, is_leaf=is_leaf)
    if stranded and training and not copy:
        warnings.warn(
            "An enclosing `grad` or `jit` closes over this NNX model, so its dropout "
            "counts, batch statistics and caches change only in the model that is "
            "returned here. Pass it, or its frozen half, to `nnx.grad` and `nnx.jit` "
            "as an argument.",
            stacklevel=4,
        )
    return result


def _changes_its_state(layer: Any) -> bool:
    """Whether one of Flax's layers is set to train or to decode."""
    flags = {"deterministic": False, "use_running_average": False, "decode": True}
    return any(vars(layer).get(name) is value for name, value in flags.items())


def _can_change(variable: Any) -> bool:
    """Flax lets a variable change only under the JAX transformation that made it."""
    errors = sys.modules["flax.errors"]
    try:
        variable.set_raw_value(variable.get_raw_value())
    except (errors.TraceContextError, errors.ImmutableVariableError):
        return False
    return True
