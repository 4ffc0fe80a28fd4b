"""PEFT's `target_parameters`: updates of tensors that have no layer of their own.

The experts of a mixture are such a tensor, of shape (experts, ., .). PEFT wraps their
module once for each tensor that it adapts, so a key does not name its tensor: it has
one `.base_layer` for each wrapper around its own. The experts' factors are joined
along the rank, with the expert varying slowest in A and fastest in B.
"""

import collections
import itertools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._model.sites import Site
from .config import Config
from .experts import JOINED
from .names import Names
from .orient import Update
from .storage import AdapterError
from .tensors import LINEAR_KEYS, PREFIX, Tensors


class _Parameter(NamedTuple):
    name: str
    shape: tuple[int, ...]
    # The model's tensor for it, or else the layers of each of the model's experts.
    whole: Site | None
    parts: list[list[Site]]


def joined(factors: Tensors) -> Tensors:
    """A of shape (experts, rank, in) and B (experts, out, rank), as two matrices."""
    a, b = factors["a"], factors["b"]
    if a.ndim == 2:
        return factors
    b = b.transpose(1, 2, 0)
    return {"a": a.reshape(-1, a.shape[-1]), "b": b.reshape(len(b), -1)}


def _split(factors: Tensors, experts: int) -> Tensors:
    a, b = factors["a"], factors["b"]
    return {
        "a": a.reshape(experts, -1, a.shape[-1]),
        "b": b.reshape(len(b), -1, experts).transpose(2, 0, 1),
    }


def take_updates(tensors: Tensors, names: Names, config: Config) -> list[Update]:
    """The updates that `target_parameters` calls for. Removes them from `tensors`."""
    if not config.target_parameters:
        return []
    updates = []
    for module, parameters in _targeted(names, config).items():
        wrappers = []
        for depth in range(len(parameters)):
            start = module + ".base_layer" * depth
            keys = {name: f"{start}.{key}" for name, key in LINEAR_KEYS.items()}
            if missing := [key for key in keys.values() if key not in tensors]:
                raise AdapterError(
                    f'"target_parameters" in {config.path} calls for {PREFIX}'
                    f"{missing[0]}, which is missing. Check that this is the "
                    "adapter's base model and config."
                )
            wrappers.append({name: tensors.pop(key) for name, key in keys.items()})
        for parameter, factors in _pair(module, parameters, wrappers, config):
            updates += _updates(parameter, factors, names, config)
    return updates


def _targeted(names: Names, config: Config) -> dict[str, list[_Parameter]]:
    """The model's tensors that the config selects, by the module that holds them."""
    found = [
        _Parameter(names.key(site), site.shape, site, []) for site in names.tree.weights
    ]
    weights = names.weights()
    mixtures = {m[1] for name in weights if (m := re.match(r"(.*experts)\.0\.", name))}
    for module, layers in itertools.product(sorted(mixtures), JOINED):
        for name, own in layers.items():
            experts = ([f"{module}.{i}.{x}" for x in own] for i in itertools.count())
            present = itertools.takewhile(lambda xs: weights.keys() >= set(xs), experts)
            if parts := [[weights[x] for x in expert] for expert in present]:
                outputs = sum(site.shape[0] for site in parts[0])
                shape = len(parts), outputs, parts[0][0].shape[-1]
                found.append(_Parameter(f"{module}.{name}", shape, None, parts))
    by_module = collections.defaultdict(list)
    for parameter in found:
        if config.targets_parameter(parameter.name):
            by_module[parameter.name.rpartition(".")[0]].append(parameter)
    return by_module


def _pair(
    module: str, parameters: list[_Parameter], wrappers: list[Tensors], config: Config
) -> list[tuple[_Parameter, Tensors]]:
    """Match wrappers with tensors by shape. Their order is that of torch's source."""

    def fits(parameter: _Parameter, factors: Tensors) -> bool:
        *experts, rows, columns = parameter.shape
        rank = config.rank(parameter.name) * math.prod(experts)
        shapes = factors["a"].shape, factors["b"].shape
        return len(experts) < 2 and shapes in (
            ((rank, columns), (rows, rank)),
            ((rank, rows), (columns, rank)),
        )

    orders = itertools.permutations(parameters)
    fitting = [order for order in orders if all(map(fits, order, wrappers))]
    if len(fitting) != 1:
        raise AdapterError(
            f"In {config.path.parent}, the factors of {PREFIX}{module} "
            f"{'fit in more than one way' if fitting else 'do not fit'}: "
            f"{', '.join(f'{x.name} {x.shape}' for x in parameters)}. If this is the "
            "adapter's base model, merge it with PEFT and load the merged weights."
        )
    return list(zip(fitting[0], wrappers))


def _updates(
    parameter: _Parameter, factors: Tensors, names: Names, config: Config
) -> Iterator[Update]:
    rank, alpha = config.rank(parameter.name), config.alpha(parameter.name)

    def update(site: Site, arrays: Tensors) -> Update:
        return Update(
            names.module(site), site, rank, alpha, arrays=arrays, is_parameter=True
        )

    if len(parameter.shape) == 3:
        factors = _split(factors, parameter.shape[0])
    if parameter.whole is not None:
        yield update(parameter.whole, factors)
    for sites, a, b in zip(parameter.parts, factors["a"], factors["b"]):
        for site, rows in zip(sites, np.array_split(b, len(sites))):
            yield update(site, {"a": a, "b": rows})
