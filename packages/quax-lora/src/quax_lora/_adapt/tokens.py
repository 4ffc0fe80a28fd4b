"""Choosing the embeddings and heads of which only some tokens' rows train."""

import operator
from collections.abc import Collection, Mapping, Sequence

from .._model import families
from .._model.kinds import is_table
from .._model.layout import EMBEDDING, LayoutOption, layout_of, stated
from .._model.patterns import no_match, select
from .._model.sites import Model, Site, listing
from .ties import shared

_OPTION = "`trainable_token_indices`"


def token_sites(
    tree: Model,
    option: Sequence[int] | Mapping[str, Sequence[int]] | None,
    in_full: Collection[Site],
    layout: LayoutOption,
) -> dict[Site, tuple[int, ...]]:
    """The tokens to train in each weight, by `loraify`'s option."""
    if option is None:
        return {}
    matrices = [site for site in tree.weights if len(site.shape) == 2]
    if isinstance(option, Mapping):
        result = {}
        for suffix, indices in option.items():
            if not (sites := select(matrices, [suffix], _OPTION)):
                raise no_match(_OPTION, [suffix], (site.module for site in matrices))
            result |= dict.fromkeys(sites, indices)
    else:
        result = {_input_embedding(matrices, layout): option}
    result = {
        site: checked_tokens(indices, site, vocabulary_axis(site, layout))
        for site, indices in result.items()
    }
    if both := [site for site in in_full if site in result]:
        raise ValueError(
            f"{both[0].path!r} is in `trainable` and in {_OPTION}. Leave one out."
        )
    # As in PEFT, a head that is tied to the embedding follows it.
    for group in shared(matrices):
        if own := [result[site] for site in group if site in result]:
            result = dict.fromkeys(group, own[0]) | result
    return result


def _input_embedding(matrices: list[Site], layout: LayoutOption) -> Site:
    named = [site for site in matrices if families.is_token_table(site.module, site)]
    tables = named or [
        x for x in matrices if is_table(x) or stated(x, layout) == EMBEDDING
    ]
    if len(shared(tables)) != 1:
        raise ValueError(
            f"A list as {_OPTION} needs a model with one embedding. Name the module, "
            'as in {"embed_tokens": indices}. The model has:'
            f"{listing(site.module for site in tables or matrices)}"
        )
    return tables[0]


def vocabulary_axis(site: Site, layout: LayoutOption) -> int:
    """The axis of an embedding's rows, or of a head's outputs."""
    own = layout_of(site, layout)
    return 0 if own == EMBEDDING or is_table(site) else own.roles.index("o")


def checked_tokens(indices: Sequence[int], site: Site, axis: int) -> tuple[int, ...]:
    try:
        tokens = tuple(map(operator.index, indices))
    except TypeError:
        raise TypeError(
            f"{_OPTION} takes lists of integers, got {indices!r}."
        ) from None
    size = site.shape[axis]
    if not tokens or len(set(tokens)) < len(tokens):
        raise ValueError(f"{_OPTION} must list each token once, got {list(tokens)}.")
    if outside := [token for token in tokens if not 0 <= token < size]:
        raise ValueError(
            f"{_OPTION} has token {outside[0]}, and {site.path!r} has {size} tokens. "
            "For new tokens, add their rows to the base's embedding and head first."
        )
    return tokens
