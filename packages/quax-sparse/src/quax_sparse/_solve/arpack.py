"""A few eigenpairs of a Hermitian pencil, and the solves for their derivatives.

scipy's ARPACK finds them, with our factorisations. It follows one vector, so it can
miss a copy of a repeated eigenvalue. We therefore search again, beside those found.
"""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.sparse import linalg

from .._index.arrays import SciPyArray
from .factors import Factors, unknown
from .superlu import EPSILON

Which = Literal["LM", "SM", "LA", "SA", "BE"]

_Pairs = tuple[np.ndarray, np.ndarray]
_Linear = Callable[[np.ndarray], np.ndarray]

_MERITS: dict[str, _Linear] = {"LM": np.abs, "LA": np.positive, "SA": np.negative}

_DENSE_ROWS = 100


class Eigenpairs:
    """Solutions of `a @ v = w * m @ v`. The arguments are as in `quax_sparse.eigsh`.

    Args:
        epsilon: The precision in which the matrices were given.
    """

    def __init__(
        self,
        a: SciPyArray,
        m: SciPyArray | None,
        sigma: float | None,
        *,
        k: int,
        which: Which,
        maxiter: int | None,
        epsilon: float,
    ) -> None:
        self._size, self._has_mass = len(a.diagonal()), m is not None
        self._a = _hermitian(a, "a", epsilon)
        self._m: Any = scipy.sparse.eye_array(self._size, dtype=a.dtype, format="csr")
        if m is not None:
            self._m = _hermitian(m, "M", epsilon)
        if which == "SM":
            sigma, which = 0.0, "LM"
        self._sigma: Any = sigma
        self._maxiter, self._epsilon = maxiter, epsilon
        self._reach = np.median(_row_sizes(self._a)) / np.median(_row_sizes(self._m))
        """The size of a large eigenvalue, apart from any that a penalty makes."""
        self._mass = self._mass_factors()
        self._values, self._vectors = self._solved(k, which)
        self._mass = None
        self.nbytes = self._vectors.nbytes + 20 * (self._a.nnz + self._m.nnz)

    def _mass_factors(self) -> Factors | None:
        """The factors of `m`, if that is given and definite."""
        if not self._has_mass:
            return None
        if (factors := Factors.of(self._m.tocoo(), "positive")).is_regular:
            return factors
        rounding = 100 * self._epsilon * abs(self._m).max()
        raised = self._m + rounding * scipy.sparse.eye_array(self._size)
        if self._sigma is None or not Factors.of(raised.tocoo(), "positive").is_regular:
            raise ValueError(
                "`eigsh` needs `M` to be positive definite, or with `sigma` at least "
                "semidefinite. If `a` is definite, exchange the two, and invert the "
                "eigenvalues."
            )
        return None

    def _transformed(self, values: np.ndarray) -> np.ndarray:
        """The eigenvalues to which `which` refers."""
        return values if self._sigma is None else 1 / (values - self._sigma)

    def _noise(self, v: np.ndarray) -> float:
        """How far rounding may have moved this vector's eigenvalue."""
        return 100 * EPSILON * float(np.vdot(abs(v), abs(self._a) @ abs(v)))

    def _best(self, pairs: _Pairs, k: int, which: Which) -> _Pairs:
        """The `k` that are wanted, in the order that they had."""
        values = self._transformed(pairs[0])
        if which == "BE":
            chosen = np.argsort(values)[np.r_[: k // 2, k // 2 - k : 0]]
        else:
            chosen = np.argsort(_MERITS[which](values), kind="stable")[-k:]
        chosen = np.sort(chosen)
        return pairs[0][chosen], pairs[1][:, chosen]

    def _within(self, *bases: np.ndarray) -> _Pairs:
        """The pairs that these vectors span, ascending and orthonormal."""
        basis = np.hstack(bases)
        small = (basis.conj().T @ (x @ basis) for x in (self._a, self._m))
        values, weights = scipy.linalg.eigh(*small)
        return values, basis @ weights

    def _solved(self, k: int, which: Which) -> _Pairs:
        is_small = np.count_nonzero(self._m.diagonal()) <= max(_DENSE_ROWS, 2 * k + 1)
        search = self._directly if is_small else self._iterated
        try:
            values, vectors = search(k, which)
            distances = abs(values - (self._sigma or 0))
            is_close = which == "LM" and distances.min() < 1e-8 * distances.max()
            if self._sigma is not None and is_close:
                # An eigenvalue so near the shift leaves the others few digits.
                self._sigma -= 1e-6 * distances.max()
                values, vectors = search(k, which)
        except (linalg.ArpackError, np.linalg.LinAlgError) as error:
            raise _not_converged(str(error)) from None
        # Each row counts by its own size, so that a huge one hides no other's error.
        a_sizes, m_sizes = (_row_sizes(x)[:, None] for x in (self._a, self._m))
        sizes = a_sizes + m_sizes * abs(values)
        roots = np.maximum(sizes, np.median(sizes, axis=0)) ** 0.5
        residuals = abs(self._a @ vectors - self._m @ vectors * values) / roots
        if not (residuals.max(0) <= 1e-7 * abs(roots * vectors).max(0)).all():
            raise _not_converged("a residual stays large")
        return values, vectors

    def _directly(self, k: int, which: Which) -> _Pairs:
        """By a dense eigensolver, which needs only the unknowns that have mass."""
        if self._sigma is None:
            every = scipy.linalg.eigh(self._a.toarray(), self._m.toarray())
            return self._best(every, k, which)
        massive = np.flatnonzero(self._m.diagonal())
        roots = abs(self._m.diagonal()[massive, None]) ** 0.5
        block = self._m[massive][:, massive].toarray() / roots / roots.T
        weights, axes = scipy.linalg.eigh(block)
        kept = weights > 10 * self._epsilon * weights.max()
        if kept.sum() < k:
            raise ValueError(f"`M` has rank {kept.sum()}, so `k` can be no more.")
        root = np.zeros((self._size, kept.sum()), block.dtype)  # M is root @ rootᴴ.
        root[massive] = roots * axes[:, kept] * weights[kept] ** 0.5
        images = self._shifted_factors().solve(root)
        inverses, mixes = scipy.linalg.eigh(root.conj().T @ images)
        every = self._sigma + 1 / inverses, images @ mixes
        return self._within(self._best(every, k, which)[1])

    def _iterated(self, k: int, which: Which) -> _Pairs:
        solve = None if self._sigma is None else self._shifted_factors().solve
        ends: dict[Which, int] = {which: k}
        if which == "BE":
            ends = {"SA": k // 2, "LA": k - k // 2}
        return self._within(*(self._end(solve, n, end) for end, n in ends.items() if n))

    def _shifted_factors(self) -> Factors:
        """The factors of `a - sigma * m`. If `sigma` is an eigenvalue, it moves off."""
        for step in (0, 1e-13, 1e-11, 1e-9):
            self._sigma -= step * self._reach
            factors = Factors.of(
                (self._a - self._sigma * self._m).tocoo(), "indefinite"
            )
            if factors.is_regular:
                return factors
        raise ValueError(
            "`eigsh` found `a - sigma * M` singular for each `sigma` that it tried. "
            "Give a finite one, and remove any unknown with no stiffness or mass."
        )

    def _end(self, solve: _Linear | None, k: int, which: Which) -> np.ndarray:
        """The vectors at one end of the spectrum, with every copy that is there."""
        merit, rng, offset = _MERITS[which], np.random.default_rng(0), 0.0
        if solve is None and which != "LM":
            # ARPACK cannot find the eigenvalue zero, so move the wanted end off it.
            offset = float(merit(np.e * self._reach))
        operator = solve or (lambda x: self._a @ x + offset * (self._m @ x))
        values, vectors = self._within(self._arpack(operator, k, which, rng)[1])
        for _ in range(k + 1):
            last = merit(self._transformed(values)).argmin()
            bar = self._transformed(values[last])
            rest = self._levelled(operator, vectors, float(bar) + offset)
            tolerance = 1e-10 if solve is None else 1e-4
            (rival,), start = self._arpack(rest, 1, which, rng, tol=tolerance)
            rival -= offset
            is_better = merit(self._transformed(rival)) > merit(bar) + 1e-9 * abs(bar)
            noise = self._noise(vectors[:, last]) + 100 * EPSILON * abs(offset)
            if not is_better or abs(rival - values[last]) <= noise:
                return vectors
            missed = self._arpack(rest, 1, which, rng, v0=start[:, 0])[1]
            values, vectors = self._best(self._within(vectors, missed), k, which)
        raise _not_converged("each search finds another eigenvalue")

    def _levelled(
        self, operator: _Linear, vectors: np.ndarray, level: float
    ) -> _Linear:
        """The operator, changed to give all these vectors one eigenvalue."""
        images = self._m @ vectors
        left, right = (images, vectors) if self._sigma is None else (vectors, images)
        left_h, right_h = left.conj().T, right.conj().T

        def apply(x: np.ndarray) -> np.ndarray:
            along = left_h @ x
            y = operator(x - right @ along)
            return y + left @ (level * along - right_h @ y)

        return apply

    def _arpack(
        self,
        operator: _Linear,
        k: int,
        which: Which,
        rng: np.random.Generator,
        **options: Any,
    ) -> _Pairs:
        def wrapped(f: _Linear) -> linalg.LinearOperator:
            make: Any = linalg.LinearOperator
            return make(self._a.shape, f, dtype=self._a.dtype)

        if self._sigma is not None:
            options |= {"sigma": self._sigma, "OPinv": wrapped(operator)}
        elif self._mass is not None:
            options["Minv"] = wrapped(self._mass.solve)
        pairs: Any = linalg.eigsh(
            wrapped(operator),
            k,
            self._m if self._has_mass else None,
            which=which,
            maxiter=self._maxiter,
            **{"v0": rng.normal(size=self._size), "rng": rng} | options,
        )
        return pairs

    def pairs(self, _: np.ndarray) -> np.ndarray:
        """The values in the first row, and under each its vector."""
        return np.vstack([self._values, self._vectors])

    def turns(self, b: np.ndarray, refuses: bool = False) -> np.ndarray:
        """Solve `(a - w m + m v vᴴ m) x = b` for each pair and its own columns of `b`.

        The solution is NaN where the eigenvalue is repeated.
        """
        groups = np.split(b, len(self._values), axis=1)
        for i, group in enumerate(groups):
            if not group.any():  # As when only eigenvalues are differentiated.
                continue
            if (x := self._turn(self._values[i], self._vectors[:, [i]], group)) is None:
                if refuses:
                    raise ValueError(
                        f"Eigenvalue {i} of `eigsh` is repeated, so its vector has no "
                        "derivative. Use only the eigenvalues, or break the symmetry."
                    )
                x = unknown(group)
            groups[i] = x
        return np.hstack(groups)

    def turns_or_raises(self, b: np.ndarray) -> np.ndarray:
        return self.turns(b, refuses=True)

    def _turn(self, value: float, v: np.ndarray, b: np.ndarray) -> np.ndarray | None:
        """Nelson's method: hold the vector's largest entry still, and then project."""
        free = np.delete(np.arange(self._size), abs(v).argmax())
        if not len(free):
            return v @ (v.conj().T @ b)
        shifted = (self._a - value * self._m)[free][:, free]
        factors, image = Factors.of(shifted.tocoo(), "indefinite"), self._m @ v

        def across(b: np.ndarray) -> np.ndarray:
            x = np.zeros(b.shape, v.dtype)
            x[free] = factors.solve((b - image @ (v.conj().T @ b))[free])
            return x - v @ (image.conj().T @ x)

        # Inverse iteration gives the distance to the nearest other eigenvalue.
        norm = lambda x: abs(np.vdot(x, self._m @ x)) ** 0.5
        probe = across(self._m @ np.random.default_rng(0).normal(size=v.shape))
        gap = norm(probe) / norm(across(self._m @ probe))
        if not gap > 10 * self._epsilon * abs(value) + self._noise(v):
            return None
        return across(b) + v @ (v.conj().T @ b)


def _hermitian(matrix: SciPyArray, name: str, epsilon: float) -> scipy.sparse.csr_array:
    """A matrix in 64 bits, without the asymmetry that rounding has left."""
    matrix = scipy.sparse.csr_array(matrix, dtype=np.result_type(matrix.dtype, float))
    if not np.isfinite(matrix.data).all():
        raise ValueError(f"`eigsh` needs `{name}` to be finite, but it has NaN or inf.")
    skew = (matrix - matrix.T.conj()).tocoo()
    sizes = abs(matrix).max(axis=1).toarray()
    is_skew = abs(skew.data) > 100 * epsilon * np.maximum(
        sizes[skew.row], sizes[skew.col]
    )
    if is_skew.any():
        i, j = (int(x[is_skew.argmax()]) for x in skew.coords)
        raise ValueError(
            f"`eigsh` needs `{name}` to be symmetric or Hermitian, but its entries "
            f"[{i}, {j}] and [{j}, {i}] do not match. Store both triangles."
        )
    return (matrix - skew / 2).tocsr()


def _row_sizes(matrix: SciPyArray) -> np.ndarray:
    """Each row's largest magnitude. An empty row takes a typical one."""
    sizes = abs(matrix).max(axis=1).toarray()
    return np.where(sizes, sizes, np.median(sizes[sizes > 0]) if sizes.any() else 1)


def _not_converged(reason: str) -> RuntimeError:
    return RuntimeError(
        f"`eigsh` did not converge ({reason}). Give a `sigma` near the eigenvalues "
        "that you want, or a larger `maxiter`."
    )
