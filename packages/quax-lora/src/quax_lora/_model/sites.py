"""Naming the tensors of any pytree, as PEFT would name them."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath

import quax

from .._base.aliases import aliases, dotted, rejoined
from .._base.types import PyTree, Weight
from .origin import Facts, Name, Origin

# A leaf with one of these names is the weight of the module that holds it.
WEIGHT_NAMES = ("weight", "kernel", "embedding")
# Haiku's `w` is a layer's weight too, but stays in the name of its module.
LAYER_WEIGHTS = (*WEIGHT_NAMES, "w")
# A batch norm's running statistics, as Flax and Keras name them, and as torch does.
STATISTICS = {
    "mean": "running_mean",
    "var": "running_var",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
# Linen's other collections that hold no parameters.
_COLLECTIONS = ("cache.", "intermediates.", "perturbations.")


def library_classes(x: object) -> list[str]:
    """The Equinox and Flax classes of which `x` is an instance, as `flax.Linear`."""
    return [
        f"{cls.__module__.partition('.')[0]}.{cls.__name__}"
        for cls in type(x).__mro__
        if cls.__module__.startswith(("equinox.nn", "flax."))
    ]


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """One array of a model, and where it is."""

    index: int
    path: str
    leaf: Any  # An array, or a Value of any type.
    layer: PyTree  # The module or dict that holds it.
    # Linen's leading "params." or "batch_stats.", which is no part of a module's name.
    prefix: str
    # False for buffers, such as caches and batch statistics.
    is_parameter: bool
    is_statistic: bool
    model: "Model" = dataclasses.field(repr=False)
    # The NNX Variable that holds the array, if any.
    variable: object = dataclasses.field(default=None, repr=False)
    # For an entry of `from_torch`'s dict: the module, and the tensor's name in it.
    origin: Origin | None = None
    torch_name: str = ""

    @property
    def facts(self) -> Facts | None:
        return self.origin and self.origin.tensors[self.torch_name]

    @property
    def ties(self) -> list[str]:
        """The other names in torch for which this entry stands."""
        ties = self.facts.ties if self.facts else ()
        return [name for name in ties if name not in self.layer]

    @property
    def full_path(self) -> str:
        return self.prefix + self.path

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def parent(self) -> str:
        return self.path.rpartition(".")[0]

    @property
    def module(self) -> str:
        """The name of the module whose weight this is."""
        return self.parent if self.name in WEIGHT_NAMES and self.parent else self.path

    @property
    def aliases(self) -> list[str]:
        """Every path by which a pattern may select this tensor."""
        start = self.path.removesuffix(self.torch_name)
        own = self.path, *(start + name for name in self.ties)
        paths = [x for path in own for x in (path.rpartition(".")[0], path) if x]
        return paths + [self.prefix + path for path in paths if self.prefix]

    @property
    def shape(self) -> tuple[int, ...]:
        return quax.typeof(self.leaf).shape

    @property
    def is_float(self) -> bool:
        return jnp.issubdtype(quax.typeof(self.leaf).dtype, jnp.floating)

    @property
    def is_bias(self) -> bool:
        return self.name == "bias" or (self.name == "b" and len(self.shape) == 1)

    @property
    def bias(self) -> "Site | None":
        """The bias of the layer whose weight this is."""
        if self.name not in LAYER_WEIGHTS:
            return None
        return self.model.at(self.parent, "b" if self.name == "w" else "bias")

    @property
    def is_weight(self) -> bool:
        """Whether this is a matrix or kernel, rather than a bias, norm or buffer."""
        if self.facts:
            return self.facts.is_weight
        layer = library_classes(self.layer)
        return (
            self.is_parameter
            and self.is_float
            and len(self.shape) >= 2
            and self.name not in ("bias", "bias_n", "scale")
            and not any("Norm" in cls or "PReLU" in cls for cls in layer)
        )


class Model:
    """A pytree, seen as a list of named arrays."""

    def __init__(self, tree: PyTree) -> None:
        nodes: dict[KeyPath, PyTree] = {}

        def visit(keys: KeyPath, node: PyTree) -> bool:
            nodes[keys] = node
            return quax.is_value(node)

        pairs, treedef = jax.tree_util.tree_flatten_with_path(
            tree, visit, is_leaf_takes_path=True
        )
        self.tree, self._treedef = tree, treedef
        self.leaves = [leaf for _, leaf in pairs]
        self.sites = [
            _site(index, keys, nodes, self)
            for index, (keys, leaf) in enumerate(pairs)
            if eqx.is_array(leaf) or isinstance(leaf, quax.ArrayValue)
        ]
        if not self.sites:
            _refuse_keras(self.leaves)
        self.roots = {site.path.partition(".")[0] for site in self.sites}

    @functools.cached_property
    def aliases(self) -> dict[str, str]:
        return aliases(self.tree)

    @functools.cached_property
    def origins(self) -> dict[str, Origin]:
        """The torch modules whose params it holds, by the start of their paths."""
        sites = self.sites
        return {x.path.removesuffix(x.torch_name): x.origin for x in sites if x.origin}

    @functools.cached_property
    def weights(self) -> list[Site]:
        return [site for site in self.sites if site.is_weight]

    @functools.cached_property
    def _parameters_by_path(self) -> dict[str, Site]:
        return {site.path: site for site in self.sites if site.is_parameter}

    def at(self, *names: str) -> Site | None:
        """The parameter whose path is these names, joined."""
        return self._parameters_by_path.get(".".join(filter(None, names)))

    @functools.cached_property
    def _by_grandparent(self) -> dict[str, list[Site]]:
        groups = collections.defaultdict(list)
        for site in self.weights:
            groups[site.parent.rpartition(".")[0]].append(site)
        return groups

    def siblings(self, site: Site) -> list[Site]:
        """The weights of the layers beside this one's, within the same module."""
        group = self._by_grandparent[site.parent.rpartition(".")[0]]
        return [other for other in group if other.parent not in ("", site.parent)]

    @functools.cached_property
    def has_torch_names(self) -> bool:
        """Whether this is a dict that, as in torch, calls a layer's matrix `weight`."""
        return any(
            site.name == "weight" and site.parent and isinstance(site.layer, Mapping)
            for site in self.weights
        )

    def with_leaves(self, changes: Mapping[Site, Weight]) -> PyTree:
        """The pytree, with new leaves at some sites."""
        leaves = list(self.leaves)
        for site, leaf in changes.items():
            leaves[site.index] = leaf
        return rejoined(self._treedef.unflatten(leaves), self.aliases)

    def parameters(self) -> list[Site]:
        return [
            site
            for site in self.sites
            if site.is_parameter and site.is_float and not self._is_mask(site)
        ]

    def statistics(self, trained: Collection[Site]) -> list[Site]:
        """The batch statistics of the modules whose parameters are all `trained`."""
        all_trained: dict[str, bool] = {}
        for site in self.parameters():
            for module in enclosing(site.parent):
                all_trained[module] = all_trained.get(module, True) and site in trained

        def is_inside(site: Site) -> bool:
            # A norm with no parameters of its own follows the module around it.
            around = [m for m in enclosing(site.parent) if m in all_trained]
            return bool(around) and all_trained[around[-1]]

        return [site for site in self.sites if site.is_statistic and is_inside(site)]

    def biases(self, beside: Iterable[Site] | None = None) -> list[Site]:
        """The biases of the modules that hold the weights `beside`, or of all."""
        found = [site for site in self.parameters() if site.is_bias]
        if beside is not None:
            parents = {site.parent for site in beside}
            return [site for site in found if site.parent in parents]
        return found

    def _is_mask(self, site: Site) -> bool:
        """Whether this is an attention mask, which GPT-2's checkpoints call `bias`."""
        return (
            site.is_bias
            and len(site.shape) == 4
            and all(other.parent != site.parent for other in self.weights)
        )


def enclosing(path: str) -> list[str]:
    """A path, and that of each module around it."""
    names = path.split(".")
    return [".".join(names[:end]) for end in range(1, len(names) + 1)]


def different_starts(path: str, other: str) -> tuple[str, str]:
    """Two paths without the names with which both end. Each keeps its final dot."""
    first, second = path.split("."), other.split(".")
    while first and second and first[-1] == second[-1]:
        del first[-1], second[-1]
    return "".join(f"{x}." for x in first), "".join(f"{x}." for x in second)


def _refuse_keras(leaves: Iterable[object]) -> None:
    classes = (cls for leaf in leaves for cls in type(leaf).__mro__)
    if any(cls.__module__.partition(".")[0] == "keras" for cls in classes):
        raise ValueError(
            "Keras's models and variables are not pytrees, so their arrays cannot be "
            "seen. Pass `params = {v.path: v.value for v in "
            "model.trainable_variables}`, and under `quaxify` run "
            "`model.stateless_call([params[v.path] for v in "
            "model.trainable_variables], non_trainable_values, x)`."
        )


def _site(
    index: int, keys: KeyPath, nodes: Mapping[KeyPath, PyTree], model: Model
) -> Site:
    leaf, is_parameter, is_statistic = nodes[keys], True, False
    variable = None
    # Flax boxes an array in a Variable or in axis metadata, which adds no name.
    while keys:
        box = library_classes(nodes[keys[:-1]])
        if "flax.Variable" in box:
            variable = nodes[keys[:-1]]
            is_parameter = "flax.Param" in box
            is_statistic = "flax.BatchStat" in box
        elif "flax.AxisMetadata" not in box:
            break
        keys = keys[:-1]
    path = dotted(keys)
    prefix = next(filter(path.startswith, ("params.", "batch_stats.")), "")
    layer = nodes[keys[:-1]] if keys else None
    is_statistic |= _is_named_as_statistic(path, layer)
    is_parameter &= not (is_statistic or _in_collection(path, nodes[()]))
    path = path.removeprefix(prefix)
    origin, name = _origin_of(layer, keys)
    if origin:
        kind = origin.tensors[name].kind
        is_statistic = kind == "statistic"
        is_parameter = not is_statistic and kind != "buffer"
    return Site(
        index,
        path,
        leaf,
        layer,
        prefix,
        is_parameter,
        is_statistic,
        model,
        variable,
        origin,
        name,
    )


def _origin_of(layer: PyTree, keys: KeyPath) -> tuple[Origin | None, str]:
    """The torch module of a dict's entry, even of one that the user has added."""
    if isinstance(layer, Mapping) and isinstance(next(iter(layer), None), str):
        name = getattr(keys[-1], "key", None)
        for key in name, *itertools.islice(layer, 8):
            if isinstance(key, Name) and name in key.origin.tensors:
                return key.origin, str(name)
    return None, ""


def _is_named_as_statistic(path: str, layer: PyTree) -> bool:
    *modules, name = path.split(".")
    if "batch_stats" in modules:
        return True
    if name not in ("mean", "var"):
        return name in (*STATISTICS, *STATISTICS.values())
    # These two could be anything, unless the dict has just a batch norm's entries.
    entries = set(layer) if isinstance(layer, Mapping) else set()
    return {"mean", "var"} < entries <= {"mean", "var", "scale", "bias"}


def _in_collection(path: str, tree: PyTree) -> bool:
    is_linen = isinstance(tree, Mapping) and "params" in tree
    return is_linen and path.startswith(_COLLECTIONS)


def listing(paths: Iterable[str], most: int = 40) -> str:
    """Paths for an error message, one a line."""
    unique = list(dict.fromkeys(paths))
    lines = unique[:most] or ["(none)"]
    if len(unique) > most:
        endings = dict.fromkeys(path.rpartition(".")[2] for path in unique[most:])
        lines.append(f"and {len(unique) - most} more, ending in {list(endings)[:most]}")
    return "".join(f"\n  {line or '(the whole model)'}" for line in lines)
