"""`summary`: what is adapted, and how many values train."""

import dataclasses
import math

import jax

import quax

from .._adapter import Adapter, is_adapter, root_of
from .._array import LoraArray, PissaArray
from .._base.types import PyTree
from .._model.disguised import refuse_disguised
from .._model.sites import Model, Site
from .._quantised import QuantisedArray
from .._trainable import FixedArray, TokenArray


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """What [`summary`][quax_lora.summary] found. It prints as a table.

    Attributes:
        trainable: The number of values in the adapter.
        frozen: The number of values in the base model.
        tensors: The number of trainable values for each adapted tensor, by its path.
    """

    trainable: int
    frozen: int
    tensors: dict[str, int]
    _table: str

    def __repr__(self) -> str:
        share = self.trainable / max(1, self.trainable + self.frozen)
        total = f"{self.trainable:,} trainable values, {self.frozen:,} frozen"
        return f"{self._table}{total} ({share:.2%} train)"


@quax.sees_leaves
def summary(model: PyTree) -> Summary:
    """List a model's adapted tensors, and count its trainable and frozen values.

    Examples:
        >>> import jax, jax.numpy as jnp, quax_lora
        >>> params = {"fc": {"weight": jnp.ones((80, 40)), "bias": jnp.ones(80)}}
        >>> quax_lora.summary(quax_lora.loraify(params, rank=2, key=jax.random.key(0)))
        tensor     shape     trained as                          values
        fc.weight  (80, 40)  LoRA, rank 2, scale 1, inputs on 1  240
        240 trainable values, 3,280 frozen (6.82% train)
    """
    refuse_disguised(model, "`summary`")
    tree = Model(model)
    adapted = [site for site in tree.sites if is_adapter(site.leaf)]
    counts = [_trained_values(site.leaf) for site in adapted]
    rows = [("tensor", "shape", "trained as", "values")] if adapted else []
    for site, count in zip(adapted, counts):
        rows.append((site.path, str(site.shape), _describe(site), f"{count:,}"))
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows)
    return Summary(
        trainable=sum(counts),
        frozen=sum(math.prod(site.shape) for site in tree.parameters()),
        tensors={site.path: count for site, count in zip(adapted, counts)},
        _table="".join(lines),
    )


def _trained_values(x: Adapter) -> int:
    names = () if x.tie else ("a", "b", "magnitude", "value")
    parts = [vars(x).get(name) for name in names]
    return sum(part.size for part in jax.tree.leaves(parts))


def _describe(site: Site) -> str:
    w = site.leaf
    if w.tie:
        return f"tied to {w.tie[1]}"
    if isinstance(w, FixedArray):
        return "replaced, not trained"
    if isinstance(w, TokenArray):
        return f"{len(w.tokens)} tokens"
    if not isinstance(w, LoraArray):
        return "in full"
    words = [
        "LoRA" if w.magnitude is None else "DoRA",
        f"rank {w.rank}",
        f"scale {w.scale:.3g}",
        f"inputs on {' '.join(map(str, w.in_axes))}",
    ]
    if isinstance(w, PissaArray):
        words.append("PiSSA start")
    if w.dropout:
        words.append(f"dropout {w.dropout}")
    if isinstance(root := root_of(w), QuantisedArray):
        words.append(f"{root.format} base")
    return ", ".join(words)
