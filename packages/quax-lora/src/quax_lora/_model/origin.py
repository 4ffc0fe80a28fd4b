"""What a torch module knows of its tensors, carried by the keys of a dict of them.

A key is a string that also points to the whole module's description. Keys are part of
a pytree's structure, so they outlast `jit`, `tree.map` and a checkpoint's template, and
unlike a class of dict they outlast a dict comprehension too.
"""

import dataclasses
from typing import Literal, Self

Kind = Literal[
    "linear", "embedding", "conv", "experts", "router", "other", "buffer", "statistic"
]
# PEFT adapts these by wrapping their layer, and experts and routers as bare tensors.
LAYER_KINDS = ("linear", "embedding", "conv")


@dataclasses.dataclass(frozen=True)
class Facts:
    """One tensor of a torch module."""

    kind: Kind
    # Whether it is a matrix or kernel, rather than a bias, norm or buffer.
    is_weight: bool = False
    # A letter for each axis, as in `Layout`. Empty if its layer does not say.
    roles: str = ""
    # Whether its layer gives the model's logits.
    is_head: bool = False
    # Why PEFT cannot adapt it.
    obstacle: str | None = None
    # The other names of the same tensor, for the name under which a dict holds it.
    ties: tuple[str, ...] = ()


@dataclasses.dataclass(eq=False, repr=False)
class Origin:
    """A torch module's tensors by name, in its own order, and its modules' names."""

    tensors: dict[str, Facts]
    modules: frozenset[str]
    # Obstacles that only the user's own calls have shown, by the tensors' names.
    seen: dict[str, str] = dataclasses.field(default_factory=dict)

    def obstacle(self, name: str) -> str | None:
        return self.tensors[name].obstacle or self.seen.get(name)


class Name(str):
    """A tensor's name in a torch module. It compares and hashes as a plain string."""

    origin: Origin

    def of(self, origin: Origin) -> Self:
        self.origin = origin
        return self
