"""Working out which way round each loaded update goes on its weight."""

import dataclasses
from pathlib import Path

from .._model import families
from .._model.layout import (
    EMBEDDING,
    IN_OUT,
    OUT_IN,
    Layout,
    LayoutOption,
    conv_in_out,
    conv_out_in,
    hints,
    known_layout,
    of_layer,
    of_name,
    of_siblings,
)
from .._model.sites import Site
from .config import Config
from .storage import AdapterError
from .tensors import PREFIX, Record, Tensors, file_shape, fingerprint, key_ending


@dataclasses.dataclass
class Update:
    """One module's tensors from the file, and the weight that they are for."""

    module: str
    site: Site
    rank: int
    alpha: float
    is_embedding: bool = False
    # Whether it came through `target_parameters`.
    is_parameter: bool = False
    arrays: Tensors = dataclasses.field(default_factory=dict)

    def key(self, name: str) -> str:
        return f"{PREFIX}{self.module}.{key_ending(name, self.is_embedding)}"

    def fits(self, layout: Layout) -> bool:
        return all(
            self.arrays[name].shape
            == file_shape(name, self.site.shape, layout, self.rank)
            for name in "ab"
        )


def is_from_like_model(updates: list[Update], record: Record) -> bool:
    """Whether we saved the file from weights of the same names, shapes and layers."""
    return all(
        record.layouts.get(u.module, [None])[0] == fingerprint(u.site) for u in updates
    )


def orient(
    updates: list[Update],
    layout: LayoutOption,
    like: Record | None,
    config: Config,
    path: Path,
) -> list[Layout]:
    """For each update, the layout of its weight in which the file's factors fit.

    `like` is the file's record if `is_from_like_model`, so that its layouts hold here.
    """
    found: list[Layout | None] = []
    for u in updates:
        saved = like.layouts[u.module][1] if like else None
        # The file follows the model's shapes even if `loraify` was told otherwise, and
        # the user may state that same `layout` here.
        is_certain = like is not None and (
            saved == of_siblings(u.site) or u.module in like.transposed
        )
        found.append(_decide(u, None if is_certain else layout, saved, config, path))
    decided = [(u, x) for u, x in zip(updates, found) if x is not None]
    return [
        x or _by_convention(u, decided, config, path) for u, x in zip(updates, found)
    ]


def _by_convention(
    square: Update, decided: list[tuple[Update, Layout]], config: Config, path: Path
) -> Layout:
    """The layout of a square weight, unless something speaks against the usual one."""
    site = square.site
    problem = (
        f"In {path}, {square.key('a')} fits the square weight {site.path!r} either way "
        "round."
    )
    if square.is_parameter:
        # PEFT takes all the experts' tensors of one module the same way round.
        if beside := [x for u, x in decided if u.site.parent == site.parent]:
            return beside[0]
        raise AdapterError(
            f"{problem} State the axis of its inputs, as in "
            f'layout={{{site.name!r}: {{"in_axes": 1, "batch_axes": 0}}}}.'
        )
    flag = str(config.fan_in_fan_out).lower()
    usual, source = of_name(site), f"Its name is {site.name!r}"
    if usual is None:
        if families.is_head(square.module):
            return OUT_IN
        # PEFT writes one flag for all modules, so it may be wrong for any one of them.
        usual = IN_OUT if config.fan_in_fan_out else OUT_IN
        source = f'The config has "fan_in_fan_out": {flag}'
    against = [
        u.key("a")
        for u, x in decided
        if x in (IN_OUT, OUT_IN) and not u.fits(usual)
        if u.site.name == site.name or of_name(site) is None
    ]
    if (likely := hints(site)) and usual not in likely:
        against.append("the way that the model stores its other layers")
    if against:
        raise AdapterError(
            f"{problem} {source}, which {against[0]} contradicts. Pass "
            'layout="in_out" or layout="out_in", as the model stores it.'
        )
    return usual


def _decide(
    update: Update,
    layout: LayoutOption,
    saved: Layout | None,
    config: Config,
    path: Path,
) -> Layout | None:
    """An update's layout, or None for a square weight of which nothing is known."""
    site, ndim = update.site, len(update.site.shape)

    if update.is_embedding:
        guesses = [EMBEDDING] if ndim == 2 else []
    elif of_layer(site) is not None:
        guesses = []  # Factors that only fit it reversed are for another model.
    elif update.is_parameter and ndim == 2:
        guesses = [of_name(site) or OUT_IN]
    elif update.is_parameter:
        guesses = [Layout("bio"), Layout("boi")]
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
            convs = [conv_out_in(ndim) if site.name == "weight" else conv_in_out(ndim)]
        guesses += convs

    def fits(x: Layout) -> bool:
        return update.fits(x) and (x.kind == "embedding" or not update.is_embedding)

    if (choice := known_layout(site, layout, saved, fits)) is not None:
        return choice
    fitting = list(filter(update.fits, guesses))
    if len(fitting) == 1:
        return fitting[0]
    if fitting and (ndim == 2 or update.is_parameter):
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
