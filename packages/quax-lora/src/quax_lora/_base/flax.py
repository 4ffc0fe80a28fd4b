"""What Flax needs in order to train our Values.

Flax is optional. Nothing here runs unless the user has imported it.
"""

import functools
import operator
import sys
import weakref
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NoReturn

import jax
import wrapt
from jax.tree_util import KeyPath

import quax

from .checksum import checksum
from .types import PyTree, T
from .value import Stored


def _keep_values_in_optimizer_state(nnx: ModuleType) -> None:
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
            value = _with_arrays(old, value)
        store(self, value, **options)

    nnx.OptVariable.set_raw_value = set_raw_value


def _keep_placement_of_moments(nnx: ModuleType) -> None:
    """Stop `nnx.Optimizer` from sharding each factor's moments as the whole weight.

    A parameter's `out_sharding` is for the weight's axes, and would split a factor
    along its rank. The moments are made like the factors, and so are placed already.
    """
    initialise = nnx.OptVariable.__init__

    @functools.wraps(initialise)
    def __init__(self: Any, value: object, *args: Any, **options: Any) -> None:
        if isinstance(value, Stored):
            options["eager_sharding"] = False
        initialise(self, value, *args, **options)

    nnx.OptVariable.__init__ = __init__


wrapt.register_post_import_hook(_keep_placement_of_moments, "flax.nnx")
wrapt.register_post_import_hook(_keep_values_in_optimizer_state, "flax.nnx")


@quax.sees_leaves
def _with_arrays(value: quax.Value, arrays: Mapping[str, PyTree]) -> quax.Value:
    if jax.tree.leaves(vars(value).get("base")):
        raise ValueError(
            "`nnx.Optimizer` was given a whole adapted model, and would train its "
            "base. Give it the trainable half from `quax_lora.partition`, or wrap the "
            "optax optimiser in `quax_lora.freeze`."
        )

    def find(path: KeyPath, _: object) -> PyTree:
        return functools.reduce(operator.getitem, (key.name for key in path), arrays)

    return jax.tree.map_with_path(find, value)


def share_state(new: PyTree, old: PyTree) -> PyTree:
    """`new`, with the NNX variables of `old` that a model changes as it runs.

    These are its dropout counts, batch statistics and caches.
    """
    nnx: Any = sys.modules.get("flax.nnx")
    if nnx is None:
        return new

    def is_leaf(x: object) -> bool:
        return x is None or quax.is_value(x) or isinstance(x, nnx.Variable)

    def is_state(x: Any) -> bool:
        is_variable = isinstance(x, nnx.Variable) and not isinstance(x, nnx.Param)
        return is_variable and not quax.is_value(x.get_raw_value())

    def choose(ours: T, theirs: T) -> T:
        return theirs if is_state(ours) and is_state(theirs) else ours

    return jax.tree.map(choose, new, old, is_leaf=is_leaf)


def _instances(tree: PyTree, name: str) -> list[Any]:
    """The outermost nodes of a pytree that are of this class of NNX's."""
    kind = getattr(sys.modules.get("flax.nnx"), name, ())
    nodes = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, kind))
    return [x for x in nodes if isinstance(x, kind)]


# For a trainable half's module: the frozen half's statistics, and their checksums.
_watched: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def watch_statistics(trainable: PyTree, frozen: PyTree) -> None:
    """Remember that two halves belong together, since NNX trains both in place."""
    start = [(x, checksum(x.get_raw_value())) for x in _instances(frozen, "BatchStat")]
    for module in _instances(trainable, "Module"):
        _watched[module] = [(x, own) for x, own in start if own]


def statistics_have_moved(trainable: PyTree) -> bool:
    """Whether those of the frozen half have, since `watch_statistics`."""
    return any(
        checksum(x.get_raw_value()) != start
        for module in _instances(trainable, "Module")
        for x, start in _watched.get(module, [])
    )


def lock_loaded_statistics(model: PyTree) -> None:
    """Make a write to an adapter's own batch statistics raise, where it would be lost.

    Those are in neither half's variables, so a training step could not return them.
    """
    for x in _instances(model, "BatchStat"):
        if isinstance(x.get_raw_value(), Stored):
            x.set_metadata("on_set_value", _refuse_write)


def _refuse_write(*_: object) -> NoReturn:
    raise ValueError(
        "These batch statistics were loaded with the adapter, and do not train. Call "
        "`eval()` on both halves to keep them. To update them, train the whole model "
        "with `quax_lora.freeze`."
    )
