"""Working out which way round each loaded update goes on its weight."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from .._layout import (
    EMBEDDING,
    IN_OUT,
    OUT_IN,
    Layout,
    LayoutOption,
    conv_in_out,
    conv_out_in,
    of_layer,
    of_name,
    stated,
)
from .._sites import Site
from .config import Config
from .storage import AdapterError
from .tensors import (
    EMBEDDING_KEYS,
    LINEAR_KEYS,
    MAGNITUDE_KEY,
    PREFIX,
    file_shape,
    fingerprint,
)


@dataclasses.dataclass
class Update:
    """One module's tensors from the file, and the weight that they are for."""

    module: str
    site: Site
    rank: int
    is_embedding: bool
    arrays: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def key(self, name: str) -> str:
        keys = EMBEDDING_KEYS if self.is_embedding else LINEAR_KEYS
        return f"{PREFIX}{self.module}.{keys.get(name, MAGNITUDE_KEY)}"

    def fits(self, layout: Layout) -> bool:
        return all(
            self.arrays[name].shape
            == file_shape(name, self.site.shape, layout, self.rank)
            for name in "ab"
        )


def orient(
    updates: list[Update],
    layout: LayoutOption,
    saved: dict[str, Any],
    config: Config,
    path: Path,
) -> list[Layout]:
    """The layout of each update's weight. `saved` has those of the model that saved."""
    same_model = all(
        saved.get(u.module, [None])[0] == fingerprint(u.site) for u in updates
    )
    found = [
        _decide(u, layout, saved[u.module][1] if same_model else None, config, path)
        for u in updates
    ]
    # PEFT writes one flag for all modules, so it may be wrong for any one of them.
    flagged = IN_OUT if config.fan_in_fan_out else OUT_IN
    against = [
        update
        for update, decided in zip(updates, found)
        if decided in (IN_OUT, OUT_IN) and not update.fits(flagged)
    ]
    if against and None in found:
        square = updates[found.index(None)]
        raise AdapterError(
            f"In {path}, {square.key('a')} fits the square weight {square.site.path!r} "
            f'either way round. The config has "fan_in_fan_out": '
            f"{str(config.fan_in_fan_out).lower()}, which {against[0].key('a')} "
            'contradicts. Pass layout="in_out" (as for GPT-2) or layout="out_in".'
        )
    return [decided or flagged for decided in found]


def _decide(
    update: Update,
    layout: LayoutOption,
    saved: Layout | None,
    config: Config,
    path: Path,
) -> Layout | None:
    """An update's layout, or None for a square matrix of which nothing is known."""
    site, ndim = update.site, len(update.site.shape)
    said, typed = stated(site, layout), of_layer(site)
    known = [x for x in (said, saved, typed, of_name(site)) if x is not None]
    if update.is_embedding:
        known = [x for x in known if x.kind == "embedding"]
        guesses = [EMBEDDING] if ndim == 2 else []
    elif typed is not None:
        guesses = []  # Factors that only fit it reversed are for another model.
    elif ndim == 2:
        guesses = [IN_OUT, OUT_IN]
    else:
        guesses = [
            Layout(first * count + second * (ndim - count))
            for first, second in ("io", "oi")
            for count in range(1, ndim)
        ]
        convs = [conv_in_out(ndim), conv_out_in(ndim)]
        if all(map(update.fits, convs)) and site.name in ("kernel", "weight"):
            convs = [convs[site.name == "weight"]]
        guesses += convs

    if (choice := next(filter(update.fits, known), None)) is not None:
        return choice
    fitting = list(filter(update.fits, guesses))
    if len(fitting) == 1:
        return fitting[0]
    if fitting and ndim == 2:
        return None
    shapes = " and ".join(f"{update.key(n)} {update.arrays[n].shape}" for n in "ab")
    if fitting:
        raise AdapterError(
            f"In {path}, {shapes} fit {site.path!r}, of shape {site.shape}, in more "
            "than one way. State its input axes with `layout`."
        )
    raise AdapterError(
        f"In {path}, {shapes} do not fit {site.path!r}, of shape {site.shape}, at the "
        f"rank of {update.rank} that {config.path.name} gives it. Check that this is "
        "the adapter's base model and config, or state the weight's axes with `layout`."
    )
