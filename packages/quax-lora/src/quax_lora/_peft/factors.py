"""Reading the factors that an adapter's file holds, and putting them on weights."""

from .._adapt.attach import attach
from .._array import LoraArray
from .._base.value import replace
from .._model import families
from .._model.kinds import is_hidden_linear, is_outside_layers
from .._model.layout import OUT_IN, Layout, LayoutOption
from .._model.sites import Site
from . import parameters
from .contents import Contents
from .names import Names
from .orient import Update, is_from_like_model, orient
from .tensors import (
    EMBEDDING_KEYS,
    LINEAR_KEYS,
    MAGNITUDE_KEY,
    PREFIX,
    Tensors,
    file_shape,
    from_file,
    key_ending,
    swapped,
)

# Which of a LoraArray's arrays each ending of a key means.
_ENDINGS = {
    **{key: name for name, key in (*LINEAR_KEYS.items(), *EMBEDDING_KEYS.items())},
    MAGNITUDE_KEY: "magnitude",
    f"{MAGNITUDE_KEY}.weight": "magnitude",
}


def read_updates(file: Contents, names: Names) -> tuple[list[Update], Tensors]:
    """Each adapted weight's factors, and the tensors that are left: the whole ones."""
    tensors, whole = dict(file.tensors), {}
    updates = {x.site: x for x in parameters.take_updates(tensors, names, file.config)}
    for key, tensor in tensors.items():
        if ending := next((x for x in _ENDINGS if key.endswith(f".{x}")), None):
            _add_factor(updates, key, ending, file, names)
        else:
            whole[key] = tensor
    _check_complete(updates, file, names)
    if not file.is_ours:
        _check_peft_ran(updates, file)
    return list(updates.values()), whole


def _add_factor(
    updates: dict[Site, Update], key: str, ending: str, file: Contents, names: Names
) -> None:
    module, name, config = key.removesuffix(f".{ending}"), _ENDINGS[ending], file.config
    if (site := names.weight(module)) is None:
        raise file.unused(key, (site.module for site in names.tree.weights))
    if not config.targets(module):
        raise file.error(
            f'{PREFIX}{key} is unused: "target_modules" and the other options in '
            f"{config.path.name} do not select {module!r}."
        )
    if name == "magnitude" and not config.use_dora:
        raise file.error(f'{PREFIX}{key} is unused, as "use_dora" is not set.')
    embeds = any(f"{module}.{x}" in file.tensors for x in EMBEDDING_KEYS.values())
    update = updates.setdefault(
        site, Update(module, site, config.rank(module), config.alpha(module), embeds)
    )
    is_of_other_kind = name != "magnitude" and ending != key_ending(name, embeds)
    if update.module != module or name in update.arrays or is_of_other_kind:
        raise file.error(
            f"{PREFIX}{key} is unused: {update.key(name)} is for the same weight."
        )
    update.arrays[name] = file.tensors[key]


def _check_complete(updates: dict[Site, Update], file: Contents, names: Names) -> None:
    config = file.config
    for update in updates.values():
        for name in "a", "b":
            if name not in update.arrays:
                raise file.missing(update.key(name), "target_modules")
        if config.use_dora and "magnitude" not in update.arrays:
            raise file.missing(update.key("magnitude"), "use_dora")
    linear_only = config.target_modules == "all-linear"
    for site in names.tree.weights:
        module = names.module(site)
        if site in updates or is_outside_layers(site) or module in file.rows:
            continue
        if not config.targets(module):
            continue
        if not linear_only or (len(site.shape) == 2 and is_hidden_linear(site, None)):
            ending = key_ending("a", families.is_embedding(module, site))
            raise file.missing(f"{PREFIX}{module}.{ending}", "target_modules")
    if not updates:
        raise file.error("there is no LoRA tensor. Save the adapter again.")


def _check_peft_ran(updates: dict[Site, Update], file: Contents) -> None:
    """We apply an update wherever its weight is used, and PEFT may not have."""
    for site, update in updates.items():
        why = site.origin and site.origin.obstacle(site.torch_name)
        if why and update.arrays["a"].any() and update.arrays["b"].any():
            raise file.error(
                f"PEFT does not compute {update.module} as its weights with the "
                f"update added: {why}. Merge the adapter with PEFT, and load the "
                "merged weights."
            )


def adapted_weights(
    updates: list[Update], file: Contents, names: Names, layout: LayoutOption
) -> dict[Site, LoraArray]:
    like = file.record if is_from_like_model(updates, file.record) else None
    layouts = orient(updates, layout, like, file.config, file.path)
    # Static data is part of a pytree's structure, so leave it unset where saving
    # arrives at the file's names anyway.
    usual = families.lost_prefix(names.tree, None)
    is_usual = not families.doubt_about_names(names.tree, None) and all(
        families.renamed(usual, u.site.module) == u.module for u in updates
    )
    renames = None if is_usual or (like and like.default_names) else names.renames
    return {
        u.site: replace(_attached(u, x, file), renames=renames, loftq=file.record.loftq)
        for u, x in zip(updates, layouts)
    }


def _attached(update: Update, layout: Layout, file: Contents) -> LoraArray:
    shape, rank, arrays = update.site.shape, update.rank, update.arrays
    if "magnitude" in arrays:
        wanted = file_shape("magnitude", shape, layout, rank)
        if arrays["magnitude"].shape != wanted:
            raise file.error(
                f"{update.key('magnitude')} must have shape {wanted}, got "
                f"{arrays['magnitude'].shape}."
            )
    _, before = file.record.layouts.get(update.module, (None, layout))
    if update.is_embedding and len(shape) == 2 and before.kind == "linear":
        # It was trained as a linear layer, and resumes as one.
        layout = before
        if before == OUT_IN:
            arrays = swapped(arrays)
    return attach(
        update.site.leaf,
        layout,
        **{k: from_file(k, x, shape, layout, rank) for k, x in arrays.items()},
        alpha=update.alpha,
        rslora=file.config.use_rslora,
        dropout=file.config.lora_dropout,
        dora=file.config.use_dora,
    )
