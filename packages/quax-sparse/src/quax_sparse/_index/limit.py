"""The cap on what a sparse array may swell to."""

import contextlib
import math
from collections.abc import Iterator

import jax
import numpy as np
from jax.typing import DTypeLike

from .arrays import Shape

# Part of JAX's cache keys, so that a lowered limit also stops a compiled function.
_LIMIT = jax.make_user_context(2**30)


def get_dense_limit() -> int:
    """The most bytes that a `BCOO` may take when it is made dense: 1 GiB at first."""
    return _LIMIT.value


def set_dense_limit(nbytes: int) -> None:
    """Set the most bytes that a `BCOO` may take when it is made dense.

    The same limit applies to a sparse result that is far larger than its operands:
    a broadcast, or the terms of a product of two sparse arrays. Where a `BCOO` is
    over the limit, a plain array of its size in the same program is refused too.
    """
    _LIMIT.set_global(_checked(nbytes))


@contextlib.contextmanager
def dense_limit(nbytes: int) -> Iterator[None]:
    """Change the limit of `set_dense_limit` within a block, in this thread.

    Examples:
        >>> import jax.numpy as jnp
        >>> from quax_sparse import BCOO, dense_limit
        >>> with dense_limit(16):
        ...     BCOO.from_dense(jnp.eye(3)).todense()
        Traceback (most recent call last):
        ValueError: Refusing to make a sparse float32[3, 3] dense...
    """
    with _LIMIT(_checked(nbytes)):
        yield


def _checked(nbytes: float) -> int:
    if not isinstance(nbytes, int | float | np.integer) or not 0 <= nbytes < math.inf:
        raise ValueError(
            f"The dense limit is a whole number of bytes, like 2**30, not {nbytes!r}."
        )
    return int(nbytes)


def dense_budget() -> tuple[int, str]:
    """When core refuses a plain array of a sparse one's size, and what it advises."""
    return _LIMIT.value, (
        "From `quax_sparse`, use `sampled_matmul(a, x, y)` for the entries of `x @ y` "
        "that `a` has, and `jacobian`, `lineax.SparseLU` or `diffrax.Rodas4` in "
        "implicit solvers. Compute anything else entry by entry, from `a.indices`, and "
        "put it in `a.with_data`. Keep `grad` outside `quaxify`. To allow the array, "
        "call `set_dense_limit`"
    )


def fits_dense(shape: Shape, dtype: DTypeLike) -> bool:
    """Whether a dense array is within the limit. Booleans go on to meet floats."""
    return math.prod(shape) * max(np.dtype(dtype).itemsize, 4) <= _LIMIT.value


def check_dense(shape: Shape, dtype: DTypeLike, operation: str) -> None:
    """Refuse a dense array that would be over the limit."""
    check_bytes(
        math.prod(shape) * np.dtype(dtype).itemsize,
        f"make a sparse {np.dtype(dtype).name}{list(shape)} dense for {operation}",
        "Keep to operations that leave zeros zero. To solve a system use "
        "`quax_sparse.spsolve`. To add to the diagonal, call `jnp.eye` inside "
        "`quaxify`, or use `quax_sparse.eye` or `quax_sparse.diags`",
    )


def check_bytes(nbytes: int, action: str, remedy: str) -> None:
    """Refuse an action that would allocate more than the limit."""
    if nbytes > _LIMIT.value:
        raise ValueError(
            f"Refusing to {action}: that takes {nbytes:,} bytes ({nbytes / 1e9:.3g} "
            f"GB), and the limit is {_LIMIT.value:,}. {remedy}, or raise the limit "
            "with `quax_sparse.set_dense_limit`."
        )
