"""The table of what is known of each array while a program is traced.

It is keyed by `id`, so that arrays need no wrapper. An entry lasts as long as its
array, and the table as long as the outermost `quaxify`.
"""

import weakref
from typing import Any

import numpy as np

from .._state import state

HOST = (float, int, complex, np.generic, np.ndarray)
"""Numbers and NumPy arrays, which have no entry since they can simply be read."""


class Knowledge(weakref.ref):
    """A weak reference to an array or a Value, with what is known of it.

    Attributes:
        fact: What holds for all its entries: see `facts.py`.
        constant: How to compute it from constants: see `recipes.py`.
        columns: The same, for the known columns of an array of indices.
        zeros: How to find which entries are zero: see `zeros.py`.
    """

    # The types of these four are defined in those modules, which import this one.
    fact: Any = None
    constant: Any = None
    columns: Any = None
    zeros: Any = None
    key: int
    table: dict[int, "Knowledge"]

    def remove(self) -> None:
        self.table.pop(self.key, None)


_NOTHING = Knowledge(Knowledge)


def knowledge(x: object) -> Knowledge:
    """What is known of `x`, to read."""
    entry = state.known.get(id(x)) if state.known else None
    # Ctrl-C can cut a removal short, and another object may then get the same `id`.
    return entry if entry is not None and entry() is x else _NOTHING


def record(x: object, field: str, content: object) -> None:
    """Set one field of what is known of `x`. Outside `quaxify`, do nothing."""
    if state.known is None or issubclass(type(x), HOST):
        return
    entry = knowledge(x)
    if entry is _NOTHING:
        entry = Knowledge(x, Knowledge.remove)
        entry.key, entry.table = id(x), state.known
        state.known[entry.key] = entry
    setattr(entry, field, content)


def has_fixed_shape(aval: object) -> bool:
    """False for a symbolic shape of `jax.export`, which NumPy's arrays cannot have."""
    return all(type(n) is int for n in getattr(aval, "shape", ()))
