"""optimistix's solvers, for unknowns and results with units.

optimistix takes norms across its unknowns and its residuals, so it is given plain
numbers: each unknown over its scale, and each result over its own. A solver's `rtol`
and `atol` are therefore plain, and the answer is the same in any units.
"""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix
from jax import lax
from jax.flatten_util import ravel_pytree

import quax

from ._adapt import trees
from ._adapt.derivatives import call_with_quantities
from ._adapt.scales import Scales, checked, typical_size, without_zeros
from ._adapt.traced_labels import (
    Label,
    attach,
    changed,
    derived,
    label_of,
    strip,
    to_public,
)
from ._convert.boundary import with_true_zero
from ._quantity.adoption import adopted_in
from ._types import Item, PyTree
from ._unit.logarithm import logarithms_as_numbers

__all__ = ["fixed_point", "least_squares", "minimise", "root_find"]

_Solver = optimistix.AbstractIterativeSolver

# The tags that still hold of a Jacobian once its rows and columns are rescaled: those
# that say where its zeros are. Symmetry, for one, is lost.
_PATTERNS = {
    lineax.diagonal_tag,
    lineax.lower_triangular_tag,
    lineax.tridiagonal_tag,
    lineax.upper_triangular_tag,
}


class _Function(eqx.Module):
    """The user's function, from plain numbers to its results and `aux`."""

    fn: trees.Split
    arg_labels: list[Label]
    unknowns: Scales
    values: Scales | None
    has_aux: bool = eqx.field(static=True)
    what: str = eqx.field(static=True, default="{}")

    def __call__(self, y: PyTree, args: PyTree) -> tuple[PyTree, PyTree]:
        inputs = [self.unknowns.attach(y), trees.attach_all(args, self.arg_labels)]
        out = call_with_quantities(self.fn.whole(), inputs, {})
        out, aux = out if self.has_aux else (out, None)
        out = jax.tree.map(_without_logarithms, out, is_leaf=quax.is_value)
        if self.values is None:
            return out, aux
        return trees.dense(self.values.strip(out, self.what)), aux


def _without_logarithms(x: Item) -> Item:
    """A log-likelihood as its number in SI, which has the same optimum."""
    label = label_of(x)
    return attach(strip(x, label, "a result"), changed(label, logarithms_as_numbers))


def _given(
    scales: PyTree, tree: PyTree, labels: list[Label] | None, name: str, of: str
) -> Scales:
    """The scales that the user gave, in these units or else in their own."""
    given = trees.broadcast_prefix(scales, tree, name, of)
    names = trees.paths(tree, of)
    labels = labels or list(map(label_of, given))
    differences = [derived((label, 1)) for label in labels]
    sizes = list(map(typical_size, given, differences, names))
    return Scales._of(trees.flatten(tree)[1], names, labels, sizes)


def _unknown_scales(y0: PyTree, scales: PyTree, options: dict[str, Any]) -> Scales:
    (leaves, structure), names = trees.flatten(y0), trees.paths(y0, "y0")
    labels = [changed(label_of(x), with_true_zero) for x in leaves]
    if scales is not None:
        return _given(lax.stop_gradient(scales), y0, labels, "scales", "y0")
    if options.get("y0_simplex"):
        raise ValueError("A simplex has no one starting point, so it needs `scales`.")
    size_of = lambda x, label, name: jnp.abs(quax.materialise(strip(x, label, name)))
    sizes = list(map(size_of, leaves, labels, names))
    for bounds in _bounds(y0, options).values():
        for i, bound in enumerate(bounds):
            reach = jnp.nan_to_num(size_of(bound, labels[i], "a bound"), posinf=0)
            sizes[i] = jnp.where(sizes[i] == 0, reach, sizes[i])
    sizes = list(map(without_zeros, sizes, labels, names))
    return Scales._of(structure, names, labels, sizes)


def _bounds(y0: PyTree, options: dict[str, Any]) -> dict[str, list[Item]]:
    names = [name for name in ("lower", "upper") if options.get(name) is not None]
    return {
        name: trees.broadcast_prefix(options[name], y0, name, "y0") for name in names
    }


def _value_scales(
    fn: _Function,
    start: PyTree,
    args: PyTree,
    scales: PyTree,
    shared: bool,
    tolerance: float | None,
) -> Scales:
    """The size of each result at the start, or of its change as the unknowns move.

    With `shared`, the results are to be minimised. They all get one size, so that their
    weights in a fit are equal. It comes from the change alone, since a constant in them
    does not move the minimum, and dividing by it would flatten the problem.

    Unless `tolerance` is `None`, we raise if no result has that much relative change.
    """
    out, _ = fn(start, args)
    if scales is not None:
        return _given(scales, out, None, "value_scales", "the result")
    (leaves, structure), names = trees.flatten(out), trees.paths(out, "the result")
    if shared:
        first = next(
            quax.numpy.ravel(x)[0] for x in leaves if math.prod(quax.typeof(x).shape)
        )
        labels = [derived((label_of(first), 1))] * len(leaves)
        names = [f"with no `value_scales` to weigh it, {name}" for name in names]
    else:
        labels = [derived((label_of(x), 1)) for x in leaves]
    unscaled = Scales._of(structure, names, labels)

    # A result may be zero at the start, as it is for an equation that holds already.
    # The steps are uneven, so that they do not cancel in a difference.
    flat, unravel = ravel_pytree(start)
    steps = (1 + np.sin(np.arange(flat.size)) / 2) / 64
    near, _ = fn(unravel(flat + steps.astype(flat.dtype)), args)
    here, there = (
        jax.tree.leaves(lax.stop_gradient(trees.dense(unscaled.strip(x))))
        for x in (out, near)
    )
    finite = lambda x: jnp.where(jnp.isfinite(x), jnp.abs(x), 0)
    values = list(map(finite, here))
    changes = [64 * finite(b - a) for a, b in zip(here, there)]
    # A change below this share of a value may be only rounding.
    noise = [64 * float(jnp.finfo(a.dtype).eps) for a in values]
    floors = [share * a for share, a in zip(noise, values)] if shared else values
    sizes = list(map(jnp.maximum, floors, changes))
    if tolerance is not None:
        # If nothing responds, the solver would report success where it starts.
        least = [min(tolerance, 16 * share) if shared else tolerance for share in noise]
        moves = [d >= share * a for d, share, a in zip(changes, least, values)]
        responds = jnp.any(jnp.stack([x.any() for x in moves]))
        message = (
            "The results hardly change as the unknowns move by their starting sizes. "
            "Give their typical sizes in `scales`."
        )
        sizes[0] = sizes[0] * checked(responds.astype(sizes[0].dtype), message)
    if shared:
        sizes = [jnp.max(jnp.stack([s.max(initial=0) for s in sizes]))] * len(sizes)
    sizes = [jnp.where(size == 0, 1, size) for size in sizes]
    return Scales._of(structure, names, labels, sizes)


def _solve(
    stock: Callable[..., optimistix.Solution], fn: Callable[..., Any], solver: _Solver,
    y0: PyTree, args: PyTree = None, options: Any = None, *, scales: PyTree = None,
    value_scales: PyTree = None, has_aux: bool = False,
    tags: frozenset[object] = frozenset(), **settings: Any,
) -> optimistix.Solution:  # fmt: skip
    given = fn, y0, args, dict(options or {}), scales, value_scales
    fn, y0, args, options, scales, value_scales = adopted_in(given)
    unknowns = _unknown_scales(y0, scales, options)
    args, arg_labels = trees.split(args)
    start, structure = trees.dense(unknowns.strip(y0)), unknowns.structure
    for name, bounds in _bounds(y0, options).items():
        what = f"the {name} bound of {{}}"
        options[name] = trees.dense(unknowns.strip(structure.unflatten(bounds), what))

    parts = trees.split(fn), arg_labels, unknowns
    if stock is optimistix.fixed_point:
        values, what = unknowns, "the result for {}"
    else:
        point = (
            jax.tree.map(lambda x: x[0], start) if options.get("y0_simplex") else start
        )
        tolerance = None if scales is not None else 10 * getattr(solver, "rtol", 0)
        shared, what = stock is not optimistix.root_find, "{}"
        unscaled = _Function(*parts, None, has_aux)
        values = _value_scales(unscaled, point, args, value_scales, shared, tolerance)
    is_symmetric = stock in (optimistix.minimise, optimistix.least_squares)
    tags = tags - {lineax.unit_diagonal_tag} if is_symmetric else tags & _PATTERNS
    solution = stock(
        _Function(*parts, values, has_aux, what), solver, start, args, options,
        has_aux=True, tags=frozenset(tags), **settings,
    )  # fmt: skip

    found = trees.flatten(unknowns.attach(solution.value))[0]
    labels = list(map(label_of, trees.flatten(y0)[0]))
    value = [to_public(attach(strip(x, u, "y0"), u)) for x, u in zip(found, labels)]
    return eqx.tree_at(lambda s: s.value, solution, structure.unflatten(value))


def root_find(
    fn: Callable[..., Any],
    solver: _Solver,
    y0: PyTree,
    args: PyTree = None,
    options: dict[str, Any] | None = None,
    *,
    scales: PyTree = None,
    value_scales: PyTree = None,
    **settings: Any,
) -> optimistix.Solution:
    """`optimistix.root_find`, with units.

    `fn` runs under `quax.quaxify`, and the bounds in `options` are quantities.

    Args:
        scales: A typical size for each unknown: a pytree like `y0`, in which one entry
            may cover a subtree. By default, the size of each entry of `y0`. One that
            starts at zero takes the size of its bounds, or the largest of its dimension
            in its array; failing that, it needs a scale unless it is a number.
        value_scales: The same for the results. By default, the size of each at `y0`,
            or of its change as the unknowns move by their scales, if that is larger.
        settings: optimistix's `has_aux`, `max_steps`, `adjoint`, `throw` and `tags`.

    Returns:
        optimistix's `Solution`, whose `value` is in the units of `y0`. Its `state`
        holds the scaled numbers.

    Examples:
        >>> import optimistix
        >>> from quax_units import Quantity
        >>> from quax_units.optimistix import root_find
        >>> gap = lambda side, area: side**2 - area
        >>> solver, area = optimistix.Newton(1e-5, 1e-5), Quantity(4, "hectare")
        >>> print(f"{root_find(gap, solver, Quantity(1, 'km'), area).value:.2f~P}")
        0.20 km
    """
    settings |= {"scales": scales, "value_scales": value_scales}
    return _solve(optimistix.root_find, fn, solver, y0, args, options, **settings)


def least_squares(*args: Any, **kwargs: Any) -> optimistix.Solution:
    """`optimistix.least_squares`, with units. It takes the arguments of `root_find`.

    Residuals of one dimension share one scale by default: their largest change as the
    unknowns move by their scales. Residuals of several need `value_scales`, since those
    are the weights of the fit.
    """
    return _solve(optimistix.least_squares, *args, **kwargs)


def minimise(*args: Any, **kwargs: Any) -> optimistix.Solution:
    """`optimistix.minimise`, with units. It takes the arguments of `root_find`.

    By default the objective's scale is its change as the unknowns move by their scales.
    """
    return _solve(optimistix.minimise, *args, **kwargs)


def fixed_point(*args: Any, **kwargs: Any) -> optimistix.Solution:
    """`optimistix.fixed_point`, with units.

    It takes the arguments of `root_find` but `value_scales`: `scales` serves for both.
    """
    return _solve(optimistix.fixed_point, *args, value_scales=None, **kwargs)
