"""Factorisations and solves of mixed matrices.

Each rule converts the operands to one `System` of units, runs the plain primitive on
their magnitudes, and works out the results' labels separately.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

import quax

from ..._convert.conversion import check_linear, common_units, rescaled_entries
from ..._quantity.value import label_in, labelled, result
from ..._types import Result
from ..._unit import errors
from ..._unit.mixed import Entries, Units, each, label_from, mapped, ranked, with_zeros
from ..._unit.token import ONE, Unit, packed_unit
from ..linalg import unit_of_upper
from .matrices import Matrix
from .products import dot_labels
from .systems import System
from .table import MixedOperation, Operand, mixed_rule

_PACKED = "LU(several units)"


def one_matrix(x: Operand, name: str) -> Operand:
    """A stack of matrices, with the same units in each."""
    check_linear(x.label, name)
    return x.merged(range(len(x.shape) - 2), name)


def _triangle(shape: Sequence[int], *, lower: bool, strict: bool) -> np.ndarray:
    """Where a triangle is, without its diagonal if `strict`."""
    mask = np.tri(shape[-1], k=-1 if strict else 0, dtype=bool)
    return mask if lower else mask.T


@mixed_rule("cholesky")
def _cholesky(op: MixedOperation) -> Result:
    """With entry (i, j) in uᵢuⱼ, row i of the factor is in uᵢ."""
    a = one_matrix(op.operands[0], op.name)
    table, codes = ranked(a.label, 2)
    diagonal = np.broadcast_to(codes, a.shape[-2:]).diagonal()
    roots = [(unit or ONE) ** Fraction(1, 2) for unit in table]
    rows, columns = label_from(roots, diagonal[:, None]), label_from(roots, diagonal)
    # Only the lower triangle is read.
    lower = with_zeros(a.label, _triangle(a.shape, lower=False, strict=True))
    what = "a matrix for `cholesky`, whose diagonal gives the units,"
    return result(
        op.bind(dataclasses.replace(a, label=lower).to(rows * columns, what)), rows
    )


@mixed_rule("eig")
def _eigenvalues(op: MixedOperation) -> Result:
    if (
        op.params["compute_left_eigenvectors"]
        or op.params["compute_right_eigenvectors"]
    ):
        return NotImplemented  # They have length 1, which depends on the units.
    a = one_matrix(op.operands[0], "eigvals")
    system = System([a.label])
    matrix = Matrix(a.label, a.shape[-2:], system, "eigvals")
    unit = matrix.unit(matrix.of_state(rate=True)[1])
    return [result(op.bind(system.enter(a))[0], unit)]


@mixed_rule("lu")
def _lu(op: MixedOperation) -> Result:
    """Factorise in a `System`, which the result's label records for the later solve.

    Pivoting compares entries of different rows, so it would depend on the units typed.
    To prevent that, we scale each row to SI first, and undo the scaling afterwards.
    """
    a = one_matrix(op.operands[0], op.name)
    n, m = a.shape[-2:]
    if n != m:
        return NotImplemented
    system = System([a.label])
    logs = Matrix(a.label, (n, m), system, "solve").sides()[0] @ system.log_sizes
    a, label = system.enter(a), packed_unit(_PACKED, system.base)
    if np.ptp(logs) < 1e-6:
        factors, *pivoting = op.bind(a)
        return [labelled(factors, label), *pivoting]
    dtype = jnp.finfo(quax.typeof(a.magnitude).dtype).dtype
    limit = jnp.finfo(dtype).maxexp / 4
    sizes = np.exp2(np.clip(logs - (logs.min() + logs.max()) / 2, -limit, limit))
    sizes = sizes.astype(dtype)

    def factorise(x: jax.Array) -> list[jax.Array]:
        shaped = lambda y: jnp.broadcast_to(y, x.shape).astype(x.dtype)
        lu, pivots, order = op.primitive.bind(x * shaped(sizes[:, None]), **op.params)
        # If P D A = L U, then P A = (E⁻¹ L E) (E⁻¹ U), where E is D in pivoted order.
        e = jnp.asarray(sizes)[order]
        is_lower = shaped(_triangle(a.shape, lower=True, strict=True)) != 0
        columns = jnp.where(is_lower, shaped(e[..., None, :]), 1)
        return [lu * (columns / shaped(e[..., None])), pivots, order]

    factors, *pivoting = quax.apply(factorise, a.magnitude)
    return [labelled(factors, label), *pivoting]


Map = Callable[[list[Units]], list[Units]]


def _solution(forward: Map, backward: Map, b: list[Units]) -> list[Units]:
    """The labels of x in `forward(x) = b`, where `backward` is the transposed map.

    Entry (i, j) of the matrix is in bᵢ/xⱼ, so `backward(1 / b)` is in 1 / x. Where b
    has zeros, that finds only some of x, which gives units to more of b, and so on.
    """
    while True:
        x = [label**-1 for label in backward([label**-1 for label in b])]
        met = [
            common_units([(u, None), (v, None)], "a solve")
            for u, v in zip(b, forward(x))
        ]
        if all(map(_same_zeros, b, met)):
            return x
        b = met


def _same_zeros(a: Units, b: Units) -> bool:
    return all(each(lambda u, v: (u is None) == (v is None), a, b).table)


@mixed_rule("triangular_solve")
def _triangular_solve(op: MixedOperation) -> Result:
    (a, b), params = op.operands, op.params
    for x in op.operands:
        check_linear(x.label, op.name)
    inside = _triangle(a.shape, lower=params["lower"], strict=params["unit_diagonal"])
    a = dataclasses.replace(a, label=with_zeros(a.label, ~inside))
    matrix = a.label
    if params["unit_diagonal"]:
        ones = label_from([None, ONE], np.eye(a.shape[-1], dtype=np.uint8))
        matrix = mapped(lambda unit, one: one or unit, matrix, ones)
    ndim, left = len(a.shape), params["left_side"]
    batch = tuple(range(ndim - 2))

    def times(transposed: bool, labels: list[Units]) -> list[Units]:
        axis = ndim - 2 if transposed == left else ndim - 1
        if left:
            factors, summed = (matrix, labels[0]), ((axis,), (ndim - 2,))
        else:
            factors, summed = (labels[0], matrix), ((ndim - 1,), (axis,))
        return [dot_labels(*factors, ndim, ndim, (summed, (batch, batch)))[0]]

    flipped = bool(params["transpose_a"])
    maps = functools.partial(times, flipped), functools.partial(times, not flipped)
    (label,) = _solution(*maps, [b.label])
    system = System([a.label, b.label])
    return system.leave(op.bind(system.enter(a), system.enter(b)), label)


@mixed_rule("custom_linear_solve")
def _linear_solve(op: MixedOperation) -> Result:
    """`solve` and `inv`, and any solver that says what its matrix is.

    The solver's own steps pivot, or take norms, across units. So it runs on plain
    numbers, and only the matrix is checked.
    """
    jaxprs, operands = op.params["jaxprs"], iter(op.operands)
    fixed = [list(itertools.islice(operands, n)) for n in op.params["const_lengths"]]
    b = list(operands)
    if jaxprs.vecmat is None or len(jaxprs.solve.out_avals) != len(b):
        return NotImplemented

    def apply(jaxpr: Any, consts: list[Operand], labels: list[Units]) -> list[Units]:
        vectors = [labelled(x.magnitude, label) for x, label in zip(b, labels)]
        values = [x.whole() for x in consts] + vectors
        outs = jax.eval_shape(lambda xs: quax.apply(jaxpr_as_fun(jaxpr), *xs), values)
        return list(map(label_in, outs))

    forward = functools.partial(apply, jaxprs.matvec, fixed[0])
    backward = functools.partial(apply, jaxprs.vecmat, fixed[1])
    labels = _solution(forward, backward, [x.label for x in b])
    system = _system_for(op.operands, labels)
    outs = op.bind(*(_entering(system, x) for x in op.operands))
    return list(map(system.leave, outs, labels))


def _system_for(operands: Sequence[Operand], results: Sequence[Units]) -> System:
    """A system for all of these: that of the LU factors among them, if any."""
    bases, labels = set(), list(results)
    for x in operands:
        if isinstance(x.label, Unit) and str(x.label) == _PACKED:
            bases.add(x.label.payload)
        elif upper := unit_of_upper(x.label):
            labels.append(upper)
        else:
            check_linear(x.label, "a solve")
            labels.append(x.label)
    if len(bases) > 1:
        raise errors.not_multiplicative("a solve", packed_unit(_PACKED, ()))
    return System(labels, *bases)


def _entering(system: System, x: Operand) -> Operand:
    if x.label.kind != "packed":
        return system.enter(x)
    if (upper := unit_of_upper(x.label)) is None:
        return x
    factor = upper.scale / system.unit(system.exponents(upper)).scale
    is_upper = _triangle(x.shape, lower=False, strict=False)
    factors = Entries([Fraction(1), factor], is_upper.astype(np.uint8))
    return dataclasses.replace(x, magnitude=rescaled_entries(x.magnitude, factors))
