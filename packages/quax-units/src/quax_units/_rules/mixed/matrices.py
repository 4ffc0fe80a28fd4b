"""The structure in a matrix's units that linear algebra needs.

A matrix maps vectors in some units c to vectors in some units r, so its entry (i, j) is
in rᵢ/cⱼ. Here units are vectors of exponents in a `System`, and a quotient is a
difference.
"""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from ..._unit import errors
from ..._unit.mixed import Units, label_from, mapped, ranked, tidied
from ..._unit.token import ONE, Unit
from .systems import System


class Matrix:
    """The label of a matrix, which does not vary along other axes."""

    def __init__(
        self, label: Units, shape: Sequence[int], system: System, name: str
    ) -> None:
        (self.n, self.m), self.system, self.name = shape, system, name
        self.table, codes = ranked(label, 2)
        self.codes = np.broadcast_to(codes, shape)
        self.has_unit = np.array([unit is not None for unit in self.table])[self.codes]
        self.i, self.j = np.nonzero(self.has_unit)
        width = len(system.base)
        vectors = [system.exponents(u) if u else [0] * width for u in self.table]
        vectors = np.array(vectors, float).reshape(len(vectors), width)
        self.entries = vectors[self.codes[self.i, self.j]]

    def sides(self) -> tuple[np.ndarray, np.ndarray]:
        """The units r and c."""
        units = _potentials(self.i, self.n + self.j, self.entries, self.n + self.m)
        rows, columns = units[: self.n], units[self.n :]
        self._check(
            rows[self.i] - columns[self.j], "r[i] / c[j], for some units r and c"
        )
        return rows, columns

    def of_state(self, *, rate: bool) -> tuple[np.ndarray, np.ndarray]:
        """Units r and u such that entry (i, j) is in u·rᵢ/rⱼ. Unless `rate`, u is 1."""
        # An extra exponent counts the factors of u along the way.
        counted = np.hstack([self.entries, np.ones((len(self.i), 1))])
        units = _potentials(self.i, self.j, counted, self.n)
        misfit = counted - (units[self.i] - units[self.j])
        cycles, u = np.flatnonzero(misfit[:, -1]), np.zeros(len(self.system.base))
        if rate and cycles.size:
            u = misfit[cycles[0], :-1] / misfit[cycles[0], -1]
        r = units[:, :-1] - units[:, -1:] * u
        form = (
            "u * r[i] / r[j], for some unit u and units r"
            if rate
            else "r[i] / r[j], for some units r"
        )
        self._check(u + r[self.i] - r[self.j], form)
        return r, u

    def unit(self, exponents: np.ndarray) -> Unit:
        """The system's unit for a vector of exponents."""
        exact = (Fraction(x).limit_denominator(10**4) for x in exponents.tolist())
        return self.system.unit(exact)

    def ratios(self, r: np.ndarray, where: np.ndarray) -> Units:
        """The label with rᵢ/rⱼ where a mask is true, and no unit elsewhere."""
        distinct, codes = np.unique(r, axis=0, return_inverse=True)
        units = [self.unit(row) for row in distinct]
        divide = lambda a, b, is_wanted: a * b**-1 if is_wanted else None
        rows, columns = codes.reshape(-1, 1), codes.reshape(1, -1)
        mask = tidied((False, True), where.astype(np.uint8))
        return mapped(divide, label_from(units, rows), label_from(units, columns), mask)

    def _check(self, expected: np.ndarray, form: str) -> None:
        wrong = np.flatnonzero((np.abs(self.entries - expected) > 1e-6).any(axis=1))
        if wrong.size:
            i, j = self.i[wrong[0]], self.j[wrong[0]]
            given = self.table[self.codes.item(i, j)]
            wanted = self.unit(expected[wrong[0]])
            raise errors.mismatch(
                given or ONE,
                wanted,
                f"`{self.name}` needs a matrix whose entry [i, j] is in {form}. Entry "
                f"[{i}, {j}] is in {given}, where the others call for {wanted}.",
            )


def _potentials(
    i: np.ndarray, j: np.ndarray, steps: np.ndarray, size: int
) -> np.ndarray:
    """Vectors p with `p[i] - p[j] == steps` along a spanning forest of those edges."""
    i, j, steps = np.r_[i, j], np.r_[j, i], np.r_[steps, -steps]
    found, reached = np.zeros((size, steps.shape[1])), np.ones(size, bool)
    reached[i] = False
    while not reached.all():
        edges = np.flatnonzero(~reached[i] & reached[j])
        if edges.size:
            edges = edges[np.unique(i[edges], return_index=True)[1]]
            found[i[edges]], reached[i[edges]] = found[j[edges]] + steps[edges], True
        else:
            reached[reached.argmin()] = True
    return found
