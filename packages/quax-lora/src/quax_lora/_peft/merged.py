"""Writing a whole model, with its adapter merged into its weights."""

import itertools
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import quax

from .._adapt.merge import check_dtype, merge, rounding_loss, unless_lost
from .._adapter import Adapter, root_of
from .._base.types import PyTree, Weight
from .._base.value import training_dtype
from .._model import families
from .._model.disguised import refuse_disguised
from .._model.patterns import warn
from .._model.sites import Model, Site
from . import storage
from .names import unique
from .processes import entries, on_host, once
from .tensors import Tensors


@quax.sees_leaves
def save_merged(
    model: PyTree, file: str | os.PathLike[str], *, dtype: DTypeLike | None = None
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

    Raises:
        ValueError: If no `dtype` is given, and rounding would lose more than a tenth
            of the update, as bfloat16 does with a small one.
    """
    path = Path(file)
    if path.is_dir():
        raise IsADirectoryError(
            f"{path} is a folder. Name the file, such as {path / 'model.safetensors'}."
        )
    check_dtype(dtype)
    if dtype is not None:
        # Inside `quaxify`, each sum would be rounded to its base's type first.
        refuse_disguised(model, "`save_merged` with a `dtype`")
    tree = Model(model)
    sites = unique(
        (site.full_path, site)
        for site in tree.sites
        if not jnp.issubdtype(site.leaf.dtype, jax.dtypes.prng_key)
    )
    tensors = {}
    # One weight at a time, so that the device never holds a second model.
    for name, site in sites.items():
        wanted = np.dtype(
            site.leaf.dtype if dtype is None or not site.is_float else dtype
        )
        tensors[name] = _rounded(_exact(site.leaf), wanted, site)
    if dtype is None:
        unless_lost(None, [rounding_loss(site.leaf) for site in tree.sites])
    _warn_if_untied(tree, tensors)
    once(lambda: storage.write_tensors(path, tensors))


def _exact(leaf: Weight) -> np.ndarray:
    """A tensor with its update, if it has one, before rounding to the base's type."""
    if isinstance(leaf, Adapter):
        return entries(leaf, training_dtype(leaf.dtype))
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


def _warn_if_untied(tree: Model, tensors: Tensors) -> None:
    """transformers may load one of two tied tensors, and pass over the other."""

    def before(site: Site) -> np.ndarray:
        return _exact(root_of(site.leaf))

    heads = [site for site in tree.weights if families.is_lm_head(site.module)]
    tables = [s for s in tree.weights if families.is_token_table(s.module, s)]
    for head, table in itertools.product(heads, tables):
        after = [tensors[site.full_path] for site in (head, table)]
        if (
            any(isinstance(site.leaf, Adapter) for site in (head, table))
            and not np.array_equal(after[0], after[1])
            and np.array_equal(before(head), before(table))
        ):
            warn(
                f"{head.path!r} and {table.path!r} were equal, and the adapter "
                'has made them differ. Set "tie_word_embeddings" to false in the '
                "merged model's config.json."
            )
            return
