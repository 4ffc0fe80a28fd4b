"""Writing a whole model, with its adapter merged into its weights."""

import itertools
import math
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import quax

from .._adapt.partition import merge
from .._base.value import replace, training_dtype
from .._model import families
from .._model.disguised import refuse_disguised
from .._model.patterns import warn
from .._model.sites import ADAPTERS, Model, Site, is_adapter
from . import storage
from .names import unique
from .processes import on_host, once

# The share of the update, in the Frobenius norm, that rounding may lose in silence.
_TOLERATED_LOSS = 0.1


@quax.sees_leaves
def save_merged(
    model: Any, file: str | os.PathLike[str], *, dtype: DTypeLike | None = None
) -> None:
    """Write the whole merged model as one safetensors file.

    Each tensor keeps its layout, under its dotted path. So a model that was loaded
    from a checkpoint is written as a replacement for that checkpoint. The file is
    replaced only once it is complete. Under `jax.distributed`, call this in every
    process.

    Args:
        model: An adapted model.
        file: The file to write.
        dtype: The type of every floating-point tensor in the file. By default each
            keeps its own. A weight and its update are summed in float32 at least,
            and rounded once.

    Warns:
        UserWarning: If rounding loses more than a tenth of the update, as bfloat16
            does with a small one.
    """
    path = Path(file)
    if path.is_dir():
        raise IsADirectoryError(
            f"{path} is a folder. Name the file, such as {path / 'model.safetensors'}."
        )
    if dtype is not None:
        if not jnp.issubdtype(dtype, jnp.floating):
            raise ValueError(f"`dtype` must be a floating-point type, got {dtype!r}.")
        # Inside `quaxify`, each sum would be rounded to its base's type first.
        refuse_disguised(model, ADAPTERS, "`save_merged` with a `dtype`")
    tree = Model(model)
    sites = unique(
        (site.prefix + site.path, site)
        for site in tree.sites
        if not jnp.issubdtype(site.leaf.dtype, jax.dtypes.prng_key)
    )
    tensors, lost, total = {}, 0.0, 0.0
    # One weight at a time, so that the device never holds a second model.
    for name, site in sites.items():
        wanted = np.dtype(
            site.leaf.dtype if dtype is None or not site.is_float else dtype
        )
        exact = _exact(site.leaf)
        tensors[name] = _rounded(exact, wanted, site)
        if is_adapter(site.leaf) and wanted.itemsize < 4:
            base = _exact(site.leaf.base).astype(exact.dtype)
            kept = tensors[name].astype(exact.dtype)
            kept -= base.astype(wanted).astype(exact.dtype)
            lost += float(np.sum(np.square(kept - (exact - base))))
            total += float(np.sum(np.square(exact - base)))
    if lost > _TOLERATED_LOSS**2 * total:
        warn(
            f"Rounding the merged weights loses {math.sqrt(lost / total):.0%} of the "
            "update, which is small beside the weights. Pass dtype=jnp.float32, or "
            "keep the adapter apart with `save_adapter`."
        )
    _warn_if_untied(tree, tensors)
    once(lambda: storage.write_tensors(path, tensors))


def _exact(leaf: Any) -> np.ndarray:
    """A tensor with its update, if it has one, before rounding to the base's type."""
    if is_adapter(leaf):
        wide = training_dtype(leaf.aval().dtype)
        leaf = replace(leaf, base=quax.materialise(leaf.base).astype(wide))
    return on_host(quax.materialise(merge(leaf)))


def _rounded(exact: np.ndarray, dtype: np.dtype, site: Site) -> np.ndarray:
    if exact.dtype == dtype:
        return exact
    with np.errstate(over="ignore"):
        result = exact.astype(dtype)
    if np.any(np.isfinite(exact) & ~np.isfinite(result)):
        raise ValueError(
            f"{site.path!r} has values beyond the range of {dtype}. Pass a wider "
            "`dtype`, such as jnp.float32."
        )
    return result


def _warn_if_untied(tree: Model, tensors: dict[str, np.ndarray]) -> None:
    """transformers may load one of two tied tensors, and pass over the other."""

    def before(site: Site) -> np.ndarray:
        return _exact(site.leaf.base if is_adapter(site.leaf) else site.leaf)

    heads = [site for site in tree.weights if families.is_lm_head(site.module)]
    tables = [s for s in tree.weights if families.is_token_table(s.module, s)]
    for head, table in itertools.product(heads, tables):
        after = [tensors[site.prefix + site.path] for site in (head, table)]
        if (
            (is_adapter(head.leaf) or is_adapter(table.leaf))
            and not np.array_equal(after[0], after[1])
            and np.array_equal(before(head), before(table))
        ):
            warn(
                f"{head.path!r} and {table.path!r} were equal, and the adapter "
                'has made them differ. Set "tie_word_embeddings" to false in the '
                "merged model's config.json."
            )
            return
