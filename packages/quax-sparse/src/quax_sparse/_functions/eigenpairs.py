"""A few eigenpairs of a symmetric sparse matrix, with their derivatives."""

import dataclasses
import functools
import operator
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

import quax

from .._index.arrays import Pair, PyTree, power_of_two
from .._solve.arpack import Eigenpairs, Which
from .._solve.host import HostMatrix


def eigsh(
    a: quax.Operators | jax.Array | np.ndarray,
    k: int = 6,
    M: quax.Operators | jax.Array | np.ndarray | None = None,
    sigma: ArrayLike | quax.Value | None = None,
    which: Which = "LM",
    *,
    maxiter: int | None = None,
    return_eigenvectors: bool = True,
) -> Any:
    """Find `k` solutions of `a @ v = w * M @ v`, as `scipy.sparse.linalg.eigsh` does.

    They are found on the host, in 64 bits. This works under `jit` and `vmap`, and has
    derivatives of any order with respect to both matrices.

    A repeated eigenvalue's vectors are any basis of their space, with no derivative:
    `grad` raises if it needs one, and `jvp` gives NaN. The sum of all the copies has a
    derivative. One copy has it only for changes that keep the copies equal.

    Args:
        a: A symmetric or Hermitian `BCOO`, with both triangles stored.
        k: How many pairs to find, up to the number of rows.
        M: Another such matrix, by default the identity. It must be positive definite,
            or with `sigma` at least semidefinite.
        sigma: Look near this number, by factorising `a - sigma * M`. For the lowest
            modes, `sigma=0` is far faster than `which="SA"`.
        which: Those of largest or smallest magnitude (`"LM"`, `"SM"`), the largest or
            smallest (`"LA"`, `"SA"`), or half from both ends (`"BE"`). With `sigma`,
            this refers to `1 / (w - sigma)`, so the default is the nearest.
        maxiter: The most restarts of the iteration.
        return_eigenvectors: Whether to return the vectors too.

    Returns:
        The values in ascending order, and a matrix with each one's vector as a column.
        The vectors satisfy `vᴴ M v = 1`, and the largest entry of each is positive.

    Raises:
        Exception: At run time, if a matrix is not as described, or if the iteration
            does not converge.

    Examples:
        >>> import jax.numpy as jnp
        >>> from quax_sparse import diags, eigsh
        >>> string = diags([-1.0, 2.0, -1.0], [-1, 0, 1], shape=(999, 999))
        >>> values, vectors = eigsh(string, k=3, sigma=0.0)
        >>> jnp.round(1000 * jnp.sqrt(values) / jnp.pi, 2)
        Array([1., 2., 3.], dtype=float32)
    """
    matrices = [a] if M is None else [a, M]
    for x in matrices:
        if not quax.is_value(x) and not isinstance(x, jax.Array | np.ndarray):
            raise TypeError(
                f"`eigsh` needs a `BCOO`, not {type(x).__name__}. Convert it with "
                "`BCOO.from_scipy` or `BCOO.from_jax`."
            )
    shapes = [x.shape for x in matrices]
    if a.ndim != 2 or set(shapes) != {a.shape[::-1]}:
        raise ValueError(
            f"`eigsh` needs square matrices of one size, but got the shapes {shapes}. "
            "For a batch, use `jax.vmap`."
        )
    if not 1 <= operator.index(k) <= a.shape[0]:
        raise ValueError(f"`k` must be from 1 to {a.shape[0]}, but it is {k}.")
    choices = [x for x in get_args(Which) if x != "SM" or sigma is None]
    if which not in choices:
        raise ValueError(f"`which` must be one of {choices}, but it is {which!r}.")
    problem = _Problem(operator.index(k), which, maxiter)
    values, vectors = quax.quaxify(_rescaled)(problem, matrices, sigma)
    return (values, vectors) if return_eigenvectors else values


@dataclasses.dataclass(frozen=True)
class _Problem:
    """The host's source, whose operands are `a`, any `M`, and any `sigma`."""

    k: int
    which: Which
    maxiter: int | None
    epsilon: float = 0.0

    def prepare(self, *operands: Any) -> Eigenpairs:
        a, *rest = operands
        m = next((x for x in rest if x.ndim), None)
        sigma = next((float(x) for x in rest if not x.ndim), None)
        return Eigenpairs(a, m, sigma, **dataclasses.asdict(self))

    def takes_sparse(self, i: int) -> bool:
        return True


def _rescaled(
    problem: _Problem, matrices: list[jax.Array], sigma: ArrayLike | None
) -> Pair:
    """Solve with matrices whose largest entries are near 1, and that have no units."""
    dtype = jnp.result_type(*matrices, float)
    epsilon = max(jnp.finfo(jnp.result_type(x, float)).eps for x in matrices)
    dtype = jnp.promote_types(dtype, np.float32)
    matrices = [jnp.asarray(x, dtype) for x in matrices]
    sizes = [power_of_two(abs(x).max()) for x in matrices]
    matrices = [x / s for x, s in zip(matrices, sizes)]
    mass_size = sizes[1] if len(sizes) == 2 else 1
    scale = sizes[0] / mass_size
    shift = [] if sigma is None else [sigma / scale]
    if shift and (shift[0].ndim or jnp.iscomplexobj(shift[0])):
        raise ValueError(
            "`sigma` must be one real number. For several, use `jax.vmap`."
        )
    problem = dataclasses.replace(problem, epsilon=float(epsilon))
    values, vectors = _pairs(problem, matrices, lax.stop_gradient(shift))
    # Of entries that are as large but for rounding, take the first.
    magnitudes = abs(vectors)
    first = (magnitudes > 0.999 * magnitudes.max(0)).argmax(0)
    largest = jnp.take_along_axis(vectors, first[None], 0)
    return values * scale, vectors * (abs(largest) / largest / mass_size**0.5)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _pairs(
    problem: _Problem, matrices: list[jax.Array], shift: list[jax.Array]
) -> Pair:
    like = jnp.zeros((len(matrices[0]) + 1, problem.k), matrices[0].dtype)
    out = HostMatrix((*matrices, *shift), problem).call("pairs", like)
    return out[0].real, out[1:]


@_pairs.defjvp
def _pairs_jvp(problem: _Problem, primals: PyTree, tangents: PyTree) -> PyTree:
    """Differentiate `a v = w m v` and `vᴴ m v = 1`."""
    ((a, *m), shift), ((da, *dm), _) = primals, tangents
    values, v = _pairs(problem, *primals)
    w = values.astype(v.dtype)[None]
    times = functools.partial(jnp.matmul, precision="highest")
    times_m = lambda x: times(m[0], x) if m else x
    along = lambda x: (v.conj() * x).sum(0, keepdims=True)

    dm_v = times(dm[0], v) if m else None
    push = times(da, v) if dm_v is None else times(da, v) - w * dm_v
    dw = along(push)
    host = HostMatrix((a, *m, *shift), problem)
    dv = lax.custom_linear_solve(
        lambda x: times(a, x) - w * times_m(x) + times_m(v) * along(times_m(x)),
        times_m(v) * dw - push,
        lambda _, b: host.call("turns", b),
        lambda _, b: host.call("turns_or_raises", b.conj()).conj(),
    )
    if dm_v is not None:
        dv -= v * along(dm_v) / 2
    return (values, v), (dw[0].real, dv)
