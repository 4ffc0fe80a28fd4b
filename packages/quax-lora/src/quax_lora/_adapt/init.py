"""Starting an adapter from singular vectors: the weight's, or its rounding error's."""

from typing import Any

import jax.numpy as jnp
from jax.core import Tracer

import quax

from .._array import LoraArray, PissaArray, norm, roles_of
from .._base.value import recast, replace
from .._model.sites import Site
from .attach import placed_like
from .low_rank import factor_matrices, leading, weight_matrix
from .partition import merge
from .quantise import quantised


def check_init(init: Any) -> None:
    if init not in ("lora", "pissa", "loftq"):
        raise ValueError(f'`init` must be "lora", "pissa" or "loftq", got {init!r}.')


def initialised(w: LoraArray, site: Site, init: str) -> LoraArray:
    """`w`, a fresh adapter of the weight at `site`, started as `init` says."""
    if init == "lora":
        return w
    if init == "loftq" and quax.is_value(w.base):
        raise TypeError(
            f'`init="loftq"` needs the original weights, and quantises them itself, '
            f"but {site.path!r} is a {type(w.base).__name__}. Call `loraify` first, "
            "and `quantise` afterwards for any other weights."
        )
    weight = jnp.asarray(quax.materialise(merge(w.base)), w.a.dtype)
    if init == "pissa":
        w = _fitted(w, weight, site)
        # Copies, since a step that donates the adapter cannot donate an array twice.
        return recast(w, PissaArray, start_a=w.a.copy(), start_b=w.b.copy())
    base = quantised(site, "nf4")
    w = replace(_fitted(w, weight - merge(base).astype(weight.dtype), site), base=base)
    if w.magnitude is None:
        return w
    return replace(w, magnitude=placed_like(norm(w), w, "magnitude"))


def _fitted(w: LoraArray, target: Any, site: Site) -> LoraArray:
    """`w` with the factors whose update is nearest to `target`."""
    if not isinstance(target, Tracer) and not jnp.isfinite(target).all():
        raise ValueError(
            f"{site.path!r} holds an infinity or a NaN, so it has no singular vectors. "
            "Leave it out with `exclude`."
        )
    u, s, vh = leading(weight_matrix(target, roles_of(w)), w.rank)
    # Where the target has a lower rank than the adapter, the other directions keep
    # their usual start. With both factors zero they would never get a gradient.
    fitted = s > s[..., :1] * 8 * jnp.finfo(s.dtype).eps
    root, count = jnp.sqrt(s / abs(w.scale)), s.shape[-1]
    a, b = factor_matrices(w.a, w.b, len(w.batch_axes))
    columns = u * root[..., None, :]
    rows = vh * root[..., None] * (1 if w.scale > 0 else -1)
    columns = jnp.where(fitted[..., None, :], columns, a[..., :count])
    rows = jnp.where(fitted[..., None], rows, b[..., :count, :])
    a = jnp.concatenate([columns, a[..., count:]], -1).reshape(w.a.shape)
    b = jnp.concatenate([rows, b[..., count:, :]], -2).reshape(w.b.shape)
    return replace(w, a=placed_like(a, w, "a"), b=placed_like(b, w, "b"))
