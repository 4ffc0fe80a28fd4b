"""`add_adapters`: one adapter whose update is a weighted sum of several."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.tree_util import KeyPath
from jax.typing import ArrayLike

import quax

from .._adapter import Adapter, has_own_base
from .._array import LoraArray
from .._base.types import PyTree, T
from .._base.value import replace, working_dtype
from .._trainable import ChoiceArray, FixedArray
from .loraify import check_rank
from .low_rank import factor_matrices, leading_basis
from .partition import adapters_in, map_tensors
from .stack import form_of, map_adapters


@quax.sees_leaves
def add_adapters(
    adapters: Sequence[PyTree],
    weights: Sequence[ArrayLike] | jax.Array,
    *,
    rank: int | None = None,
) -> PyTree:
    """The adapter whose update of each weight is the weighted sum of theirs.

    Their ranks, alphas and targets may differ. DoRA adapters cannot be added. A tensor
    that is trained in full can be, if the weights of the adapters that train it add up
    to 1. The sum of an adapter and one that was put on it is an adapter of the base;
    if both train a tensor in full, only the first one's weight must be 1.

    Args:
        adapters: The trainable halves that [`partition`][quax_lora.partition] gives.
        weights: A number for each adapter. They may be negative, or traced.
        rank: By default the sum is exact, and its rank is the sum of theirs. With
            `rank`, a larger one is cut to the best approximation of that rank, in the
            Frobenius norm. No whole weight is formed.

    Returns:
        A trainable half, for [`combine`][quax_lora.combine].

    Examples:
        >>> import jax, jax.numpy as jnp, quax_lora
        >>> base = {"weight": jnp.ones((8, 6))}
        >>> def adapter(rank):
        ...     model = quax_lora.loraify(base, rank=rank, key=jax.random.key(rank))
        ...     return quax_lora.partition(model)[0]
        >>> mixed = quax_lora.add_adapters([adapter(1), adapter(3)], [0.7, 0.3])
        >>> mixed["weight"].rank
        4
    """
    if not adapters or len(adapters) != len(weights):
        raise ValueError(
            "`add_adapters` needs at least one adapter, and a weight for each. It got "
            f"{len(adapters)} adapters and {len(weights)} weights."
        )
    for weight in weights:
        if np.ndim(weight) or not (isinstance(weight, Tracer) or np.isfinite(weight)):
            raise ValueError(f"A weight must be one finite number, got {weight!r}.")
    if rank is not None:
        check_rank(rank)
    levels = [
        max(x.level for x in adapters_in(half, "add_adapters")) for half in adapters
    ]
    adapters = [
        map_tensors(functools.partial(_at_level, min(levels)), x) for x in adapters
    ]
    return map_adapters(
        functools.partial(_add, weights, levels, rank), adapters, "add_adapters"
    )


def _at_level(level: int, x: T) -> T:
    if not isinstance(x, Adapter):
        return x
    return replace(x, level=level, base=_at_level(level, x.base))


def _add(
    weights: Sequence[ArrayLike] | jax.Array,
    levels: list[int],
    rank: int | None,
    path: KeyPath,
    *entries: Any,
) -> Adapter | None:
    terms = [(c, x) for c, x in zip(weights, entries) if x is not None]
    if not terms:
        return None
    where = f"The adapters cannot be added at {jax.tree_util.keystr(path)}"
    _, first = terms[0]
    if len({_signature(x) for _, x in terms}) > 1 or isinstance(first, ChoiceArray):
        raise ValueError(
            f"{where}. They must share a base and a layout, and agree on whether this "
            "tensor is trained in full. Add the results of `merge` instead."
        )
    if not isinstance(first, LoraArray):
        own_levels = [level for level, x in zip(levels, entries) if x is not None]
        terms = _from_base(terms, own_levels, where)
    if not isinstance(first, LoraArray) or has_own_base(first):
        # The sum is `base + Σ c · (value - base)`, and a half has no base.
        total = sum(c for c, _ in terms)
        if isinstance(total, Tracer) or not np.isclose(total, 1, rtol=0, atol=1e-6):
            raise ValueError(
                f"{where}, which is trained in full or replaced. That needs the base, "
                "unless the weights of the adapters that replace it are known and add "
                f"up to 1; they add up to {total}. Add the results of `merge` instead."
            )
    if isinstance(first, FixedArray):
        return first
    if not isinstance(first, LoraArray):
        return replace(first, value=sum(_times(c, x.value) for c, x in terms))
    if any(x.magnitude is not None for _, x in terms):
        raise ValueError(
            f"{where}: DoRA's update is not of low rank. Add the results of `merge` "
            "instead."
        )
    stacked = len(first.batch_axes)
    a = jnp.concatenate([x.a for _, x in terms], -1)
    b = jnp.concatenate([_times(c, x.b) * x.scale for c, x in terms], stacked)
    if rank is not None and rank < a.shape[-1]:
        a, b = _truncated(a, b, stacked, int(rank))
    loftq = any(x.loftq for _, x in terms)
    return replace(first, a=a, b=b, scale=1.0, rslora=False, loftq=loftq)


def _from_base(terms: list[Any], levels: list[int], where: str) -> list[Any]:
    """Weights for copies of a tensor, of which some were trained on from others.

    The update of such a copy is its difference from the one under it.
    """
    weights = [c for c, _ in terms]
    for (c, _), level in zip(terms, levels):
        if lower := [other for other in levels if other < level]:
            if lower.count(max(lower)) > 1:
                raise ValueError(
                    f"{where}, which is trained in full: one adapter was put on "
                    "another, and several could be that one. Add those two first."
                )
            under = levels.index(max(lower))
            weights[under] = weights[under] - c
    return [(c, x) for c, (_, x) in zip(weights, terms)]


def _times(weight: ArrayLike, x: jax.Array) -> jax.Array:
    return jnp.asarray(weight, x.dtype) * x


def _signature(x: Adapter) -> Hashable:
    """What the terms of a sum must have in common."""
    if not isinstance(x, LoraArray):
        return form_of(x)
    outputs = x.b.shape[len(x.batch_axes) + 1 :]
    return x.trailing_roles, x.kind, x.a.shape[:-1], outputs, form_of(x.base)


def _truncated(
    a: jax.Array, b: jax.Array, stacked: int, rank: int
) -> tuple[jax.Array, jax.Array]:
    """With A = QR, the singular values of AB are those of the much smaller RB."""
    dtype = working_dtype(a.dtype, b.dtype, jnp.float32)
    left, right = factor_matrices(a.astype(dtype), b.astype(dtype), stacked)
    q, r = jnp.linalg.qr(left)
    small = jnp.matmul(r, right, precision="highest")
    u = leading_basis(small, rank)
    # All of the size goes to `b`, so a direction of size zero can still be trained.
    left = jnp.matmul(q, u, precision="highest")
    right = jnp.matmul(u.conj().mT, small, precision="highest")
    return (
        left.reshape(*a.shape[:-1], -1).astype(a.dtype),
        right.reshape(*right.shape[:-1], *b.shape[stacked + 1 :]).astype(b.dtype),
    )
