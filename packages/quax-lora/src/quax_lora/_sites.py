"""Naming the tensors of any pytree, as PEFT would name them."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

import quax

from ._array import LoraArray
from ._flax import share_state
from ._trainable import TrainableArray

# A leaf with one of these names is the weight of the module that holds it.
WEIGHT_NAMES = ("weight", "kernel", "embedding")


def is_adapter(x: object) -> bool:
    return isinstance(x, LoraArray | TrainableArray)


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
    leaf: Any
    layer: Any
    # Linen's leading "params.", which is no part of a module's name.
    prefix: str
    # False for buffers such as NNX's batch statistics.
    is_parameter: bool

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
        paths = [path for path in (self.parent, self.path) if path]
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
    def is_weight(self) -> bool:
        """Whether this is a matrix or kernel, rather than a bias, norm or buffer."""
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

    def __init__(self, tree: Any) -> None:
        nodes: dict[Any, Any] = {}

        def visit(keys: Any, node: Any) -> bool:
            nodes[keys] = node
            return quax.is_value(node)

        pairs, treedef = jax.tree_util.tree_flatten_with_path(
            tree, visit, is_leaf_takes_path=True
        )
        self._tree, self._treedef = tree, treedef
        self._leaves = [leaf for _, leaf in pairs]
        self.sites = [
            _site(index, keys, nodes)
            for index, (keys, leaf) in enumerate(pairs)
            if eqx.is_array(leaf) or isinstance(leaf, quax.ArrayValue)
        ]
        self.weights = [site for site in self.sites if site.is_weight]
        self.roots = {site.path.partition(".")[0] for site in self.sites}

    def with_leaves(self, changes: Mapping[Site, Any]) -> Any:
        """The pytree, with new leaves at some sites."""
        leaves = list(self._leaves)
        for site, leaf in changes.items():
            leaves[site.index] = leaf
        return share_state(self._treedef.unflatten(leaves), self._tree, copy=True)

    def parameters(self) -> list[Site]:
        return [
            site
            for site in self.sites
            if site.is_parameter and site.is_float and not self._is_mask(site)
        ]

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


def _site(index: int, keys: tuple[Any, ...], nodes: Mapping[Any, Any]) -> Site:
    leaf, is_parameter = nodes[keys], True
    # Flax boxes an array in a Variable or in axis metadata, which adds no name.
    while keys:
        box = library_classes(nodes[keys[:-1]])
        if "flax.Variable" in box:
            is_parameter = "flax.Param" in box
        elif "flax.AxisMetadata" not in box:
            break
        keys = keys[:-1]
    path = ".".join(name for key in keys for name in _names(key)).replace("/", ".")
    prefix = "params." if path.startswith("params.") else ""
    layer = nodes[keys[:-1]] if keys else None
    return Site(index, path.removeprefix(prefix), leaf, layer, prefix, is_parameter)


def _names(key: Any) -> Iterator[str]:
    name = next(
        (getattr(key, a) for a in ("key", "name", "idx") if hasattr(key, a)), key
    )
    yield from map(str, name if isinstance(name, tuple) else [name])


def listing(paths: Iterable[str], most: int = 40) -> str:
    """Paths for an error message, one a line."""
    unique = list(dict.fromkeys(paths))
    lines = unique[:most] or ["(none)"]
    if len(unique) > most:
        endings = dict.fromkeys(path.rpartition(".")[2] for path in unique[most:])
        lines.append(f"and {len(unique) - most} more, ending in {list(endings)[:most]}")
    return "".join(f"\n  {line or '(the whole model)'}" for line in lines)
