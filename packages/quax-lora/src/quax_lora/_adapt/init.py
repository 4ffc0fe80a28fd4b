"""Starting an adapter from singular vectors: the weight's, or its rounding error's."""

import jax
import jax.numpy as jnp
from jax.core import Tracer

import quax

from .._adapter import is_adapter, root_of, with_root
from .._array import LoraArray, PissaArray, dense, norm, roles_of
from .._base.types import Weight
from .._base.value import recast, replace
from .._model.sites import Site
from .._pin import Pin
from .._trainable import TokenArray, TrainableArray
from .attach import make_trainable, placed_like, train_tokens
from .encode import block_axis_for, quantised
from .low_rank import factor_matrices, leading, weight_matrix
from .merge import merged


def check_init(init: str) -> None:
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
    weight = jnp.asarray(quax.materialise(merged(w.base)), w.a.dtype)
    if init == "pissa":
        w = _fitted(w, weight, site)
        # Copies, since a step that donates the adapter cannot donate an array twice.
        return recast(w, PissaArray, start_a=w.a.copy(), start_b=w.b.copy(), pin=Pin())
    base = quantised(site, "nf4", block_axis_for(site, None))
    w = replace(
        _fitted(w, weight - dense(base).astype(weight.dtype), site),
        base=base,
        loftq=True,
    )
    if w.magnitude is None:
        return w
    return replace(w, magnitude=placed_like(norm(w), w, "magnitude"))


def restarted(site: Site, root: Weight) -> Weight:
    """A site's leaf on another tensor. If it is untrained, it starts from that one.

    So it is what `loraify` would have made there.
    """
    old = site.leaf
    new = with_root(old, root)
    is_traced = any(isinstance(x, Tracer) for x in jax.tree.leaves(new))
    if root is root_of(old) or not is_adapter(old) or is_traced:
        return new
    if isinstance(old, TrainableArray | TokenArray):
        if jnp.array_equal(_start(old), old.value):
            return replace(new, value=_start(new))
    elif isinstance(old, LoraArray) and _is_untrained(old):
        if isinstance(old, PissaArray):
            new = initialised(new, site, "pissa")
        if old.magnitude is not None:
            new = replace(new, magnitude=placed_like(norm(new), new, "magnitude"))
    return new


def _start(x: TrainableArray | TokenArray) -> jax.Array:
    if isinstance(x, TokenArray):
        return train_tokens(x.base, x.tokens, x.axis).value
    return make_trainable(x.base).value


def _is_untrained(w: LoraArray) -> bool:
    if isinstance(w, PissaArray):
        same = jnp.array_equal(w.a, w.start_a) and jnp.array_equal(w.b, w.start_b)
    else:
        same = not (w.a.any() and w.b.any())
    if not same or w.magnitude is None:
        return bool(same)
    return bool(jnp.allclose(w.magnitude, norm(w), rtol=1e-5, atol=0))


def _fitted(w: LoraArray, target: jax.Array, site: Site) -> LoraArray:
    """`w` with the factors whose update is nearest to `target`."""
    is_finite = jnp.isfinite(target).all()
    if not isinstance(is_finite, Tracer) and not is_finite:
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
