"""Running a tape on sparse matrices, to find its pattern or its whole matrix.

Each linear node gets a matrix, with a row for each of its elements and a column for
each element of the function's argument.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from . import rules as rules
from .factors import RULES, Context, Rule, Term, Transform, linear_operands, spreading
from .nodes import Node, Step


class TooDenseError(ValueError):
    """The matrix, or that of a step towards it, has too many entries."""


def _rule(step: Step) -> Rule | None:
    found = RULES.get(step.name)
    allowed = range(len(step.inputs))[found.operands] if found else ()
    return found if all(i in allowed for i in linear_operands(step)) else None


def is_exact(step: Step) -> bool:
    """Whether a rule gives this step's matrix, and not only its pattern."""
    found = _rule(step)
    if found is None or (found.is_product and len(linear_operands(step)) > 1):
        return False
    return found.is_exact


def coefficients_of(step: Step) -> list[Node]:
    """The operands that decide an exact step's matrix. Other constant ones are zero."""
    found = RULES[step.name]
    summed = () if found.is_product else range(len(step.inputs))[found.operands]
    return [x for i, x in enumerate(step.inputs) if not x.is_linear and i not in summed]


class Walk:
    """One run of a tape.

    Args:
        inputs: The function's arguments.
        coefficient: Gives a node's value, or `None` if it is not known.
        limit: The dense limit, in bytes.
        is_exact: Whether to find the values too. All steps must then be `is_exact`.
    """

    def __init__(
        self,
        inputs: Sequence[Node],
        coefficient: Callable[[Node], Any],
        limit: int,
        is_exact: bool,
    ) -> None:
        self._coefficient, self._limit, self._is_exact = coefficient, limit, is_exact
        self._dtype = float if is_exact else bool
        self._width, start = sum(x.size for x in inputs), 0
        self._matrices: dict[Node, Any] = {}
        self._widened: dict[Node, Step] = {}
        """For each node, the first step before it whose pattern had to be widened."""
        for x in inputs:
            if x.size:
                self._matrices[x] = scipy.sparse.eye_array(
                    x.size, self._width, k=start, dtype=self._dtype, format="csr"
                )
            start += x.size

    def matrix(
        self, steps: Sequence[Step], outputs: Sequence[Node]
    ) -> scipy.sparse.csr_array:
        """The matrix of these results, one below the other."""
        last_use = {x: step for step in steps for x in step.inputs if x not in outputs}
        with np.errstate(all="ignore"):
            for step in steps:
                self._run(step)
                for x in step.inputs:
                    if last_use.get(x) is step:
                        self._matrices.pop(x, None)
        empty = scipy.sparse.csr_array((0, self._width), dtype=self._dtype)
        whole: Any = scipy.sparse.vstack([empty, *map(self._matrix, outputs)], "csr")
        whole.sum_duplicates()
        return whole

    def _matrix(self, node: Node) -> scipy.sparse.csr_array:
        if node in self._matrices:
            return self._matrices[node]
        return scipy.sparse.csr_array((node.size, self._width), dtype=self._dtype)

    def _run(self, step: Step) -> None:
        cause = next(
            (self._widened[x] for x in step.inputs if x in self._widened), None
        )
        if cause is not None:
            self._widened.update(dict.fromkeys(step.outputs, cause))
        if "loop" in step.params:
            return self._loop(step)
        sizes = [x.size for x in (*step.inputs, *step.outputs) if x.is_linear]
        check = functools.partial(self._check, step, max(sizes))
        check(max(sizes))
        if not any(x.size for x in step.outputs):
            return None

        def coefficient(i: int) -> Any:
            value = self._coefficient(step.inputs[i])
            if value is None and _decides_pattern(step, i):
                self._note_widened(step)
            return value

        if found := _rule(step):
            terms = found.terms(step, Context(coefficient, check, self._is_exact))
        else:
            self._note_widened(step)
            terms = _everything(step)
        parts: dict[int, list[Any]] = {}
        for operand, factors, result in terms:
            if (x := step.inputs[operand]).is_linear:
                matrix = self._apply(factors, self._matrix(x), check)
                parts.setdefault(result, []).append(matrix)
        for result, matrices in parts.items():
            total = functools.reduce(operator.add, matrices)
            check(total.nnz)
            self._matrices[step.outputs[result]] = total

    def _apply(
        self, factors: Iterable[Transform], matrix: Any, check: Callable[[int], None]
    ) -> scipy.sparse.csr_array:
        for factor in factors:
            if not callable(factor):
                factor = scipy.sparse.csr_array(
                    factor if self._is_exact else factor != 0
                )
                # A row of the product has no more entries than its terms have.
                terms = np.r_[0, np.diff(matrix.indptr)[factor.indices].cumsum()]
                check(int(np.minimum(np.diff(terms[factor.indptr]), self._width).sum()))
                matrix = factor @ matrix
            elif self._is_exact:
                matrix = factor(matrix)
        return matrix

    def _loop(self, step: Step) -> None:
        """Run the body until the pattern of the carry stops growing."""
        loop = step.params["loop"]
        self._note_widened(step)
        self._widened.update(dict.fromkeys(loop.carry, self._widened[step.outputs[0]]))
        pairs = [(x, y) for x, y in zip(loop.carry, loop.outputs) if x.is_linear]
        for x, start in zip(loop.carry, step.inputs):
            if x.is_linear:
                self._matrices[x] = self._matrix(start)
        while True:
            for inner in loop.steps:
                self._run(inner)
            grown = {x: self._matrix(x) + self._matrix(y) for x, y in pairs}
            if all(grown[x].nnz == self._matrix(x).nnz for x in grown):
                break
            self._matrices.update(grown)
        results = loop.carry + loop.outputs[len(loop.carry) :]
        for out, x in zip(step.outputs, results):
            if out.is_linear:
                self._matrices[out] = self._matrix(x)

    def _note_widened(self, step: Step) -> None:
        for x in step.outputs:
            self._widened.setdefault(x, step)

    @property
    def was_widened(self) -> bool:
        """Whether the pattern may hold far more entries than the matrix does."""
        return bool(self._widened)

    def _check(self, step: Step, rows: int, entries: int) -> None:
        # An entry takes some 100 bytes by the time that it is coloured and planned. But
        # a large array may have a few in each row, whatever the limit.
        most = self._limit // 256 + min(256 * max(rows, self._width), self._limit // 8)
        if entries <= (max(most, self._limit // 16) if self._is_exact else most):
            return
        cause = self._widened.get(step.outputs[0])
        raise TooDenseError(
            f"Cannot find a sparse matrix for this function: at {_described(step)}, it "
            f"has up to {entries:,} entries. {_advice(cause)} To allow that many, call "
            "`quax_sparse.set_dense_limit`."
        )


def _decides_pattern(step: Step, operand: int) -> bool:
    """Whether a coefficient is an index or a matrix, which may link any elements."""
    is_index = step.inputs[operand].aval.dtype.kind in "iu" and step.name != "select_n"
    return is_index or step.name == "dot_general"


def _everything(step: Step) -> Iterable[Term]:
    """With no rule, each element of a result may depend on all of every operand."""
    for i in linear_operands(step):
        total = spreading((), step.inputs[i].shape).T
        for k, out in enumerate(step.outputs):
            yield Term(i, [total, spreading((), out.shape)], k)


def _described(step: Step) -> str:
    shapes = ", ".join(str(list(x.shape)) for x in step.inputs[:3])
    return f"`{step.name}` of shapes {shapes}"


def _advice(cause: Step | None) -> str:
    if cause is None:
        return "If the matrix is dense, use JAX's own dense functions."
    if "loop" in cause.params:
        return (
            f"The pattern must hold for any number of turns of a `{cause.name}` loop. "
            "Write the loop with array operations, or as a short `scan`."
        )
    if _rule(cause) is None:
        return (
            f"There is no sparsity rule for {_described(cause)}, so each result "
            "counts as depending on all of its operands. Write that step another way."
        )
    return (
        f"The indices or the matrix of {_described(cause)} are not known while "
        "tracing, so it may link any elements. Let the function close over them, or "
        "use a planned `BCOO`. Indices that are rounded from floats, as in `interp`, "
        "must be computed beforehand too."
    )
