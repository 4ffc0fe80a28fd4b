"""Derivatives in their true units: the output's over the input's."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import equinox as eqx
import jax
import pint

import quax

from .._quantity.adoption import adopted_in
from .._quantity.value import Quantity, is_quaxified
from .._types import Item, Magnitude, PyTree
from .._unit.mixed import Mixed
from .._unit.token import Unit
from . import trees
from .traced_labels import (
    Label,
    attach_ratio,
    derived,
    label_beside,
    label_of_input,
    resolved,
    to_public,
)

Argnums = int | Sequence[int]

# Inside `quaxify` a Quantity looks like an array, and lacks these attributes. If the
# user's function asks for one, `call_with_quantities` runs it again outside.
_PINT_INTERFACE = {"magnitude", *(name for name in vars(Quantity) if name[0] != "_")}


def value_and_grad(
    fun: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """`jax.value_and_grad` with the gradient in its true units. See `grad`."""

    def derive(problem: _Problem) -> PyTree:
        transform = jax.value_and_grad(problem, has_aux=True)
        (value, (labels, aux)), gradient = transform(problem.inputs)
        gradient = problem.label_block(gradient, labels[0])
        value = to_public(trees.attach_all(value, labels))
        return ((value, aux) if has_aux else value), gradient

    return _transformed(derive, fun, argnums, has_aux)


def grad(
    fun: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """`jax.grad` with the gradient in its true units: the output's over the input's.

    `jax.grad` outside `quax.quaxify` gives the same numbers, but labels them with
    the input's unit.

    Args:
        fun: A function with a scalar result. It runs under `quax.quaxify`, unless
            it uses pint's interface (`.to`, `.m_as`, ...) on its arguments.
        argnums: Which positional arguments to differentiate; each may be a pytree.
            In an Equinox model, what is not a float gets `None`.
        has_aux: Whether `fun` returns `(result, aux)`.

    Examples:
        >>> from quax_units import Quantity, grad
        >>> grad(lambda x, t: x / t, argnums=1)(Quantity(15, "m"), Quantity(1, "s"))
        Quantity(-15., 'm/s²')
    """
    both = value_and_grad(fun, argnums, has_aux)

    @functools.wraps(fun)
    def wrapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
        value, gradient = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return wrapped


def jacfwd(
    fun: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """`jax.jacfwd` with each block, zero or not, in its true units. See `grad`."""
    return _jacobian(jax.jacfwd, fun, argnums, has_aux)


def jacrev(
    fun: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """`jax.jacrev` with each block, zero or not, in its true units. See `grad`."""
    return _jacobian(jax.jacrev, fun, argnums, has_aux)


def hessian(
    fun: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """`jax.hessian` with each block, zero or not, in its true units. See `grad`."""

    def derive(problem: _Problem) -> PyTree:
        blocks, (labels, aux) = jax.hessian(problem, has_aux=True)(problem.inputs)

        def label_rows(rows: PyTree, above: Label) -> PyTree:
            return problem.map_inputs(
                rows,
                lambda row, below, ndim: problem.label_block(
                    row, derived((above, 1), (below, -1), trailing=ndim)
                ),
            )

        out = problem.map_outputs(blocks, labels, label_rows)
        return (out, aux) if has_aux else out

    return _transformed(derive, fun, argnums, has_aux)


def _jacobian(
    transform: Callable[..., Any],
    fun: Callable[..., Any],
    argnums: Argnums,
    has_aux: bool,
) -> Callable[..., Any]:
    def derive(problem: _Problem) -> PyTree:
        blocks, (labels, aux) = transform(problem, has_aux=True)(problem.inputs)
        out = problem.map_outputs(blocks, labels, problem.label_block)
        return (out, aux) if has_aux else out

    return _transformed(derive, fun, argnums, has_aux)


def _transformed(
    derive: Callable[["_Problem"], PyTree],
    fun: Callable[..., Any],
    argnums: Argnums,
    has_aux: bool,
) -> Callable[..., Any]:
    """The function that users call, which gives its arguments' problem to `derive`."""

    @functools.wraps(fun)
    def wrapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
        problem = _Problem(fun, argnums, has_aux, args, kwargs)
        if not problem.has_unitless_entries or is_quaxified():
            return derive(problem)
        # A `None` entry has no unit to divide the result's by. Inside `quaxify`, the
        # derivative gets its unit from the arithmetic that computes it.
        try:
            return quax.quaxify(wrapped)(*args, **kwargs)
        except (AttributeError, pint.DimensionalityError) as error:
            error.add_note(
                "An argument has a zero with no unit (`None`), so the whole derivative "
                "ran inside `quax.quaxify`. To avoid that, give the zero a unit with "
                "`.to([...])`."
            )
            raise

    return wrapped


class _Problem:
    """The user's function on plain magnitudes, which is what JAX differentiates.

    Calling it puts the units on the differentiated arguments, runs the function, and
    takes the units off the result. It returns those as `aux`, for the derivative.
    """

    def __init__(
        self,
        fun: Callable[..., Any],
        argnums: Argnums,
        has_aux: bool,
        args: tuple[PyTree, ...],
        kwargs: dict[str, PyTree],
    ) -> None:
        self._fun, self._has_aux, self._args, self._kwargs = fun, has_aux, args, kwargs
        self._single = isinstance(argnums, int)
        positions = [argnums] if isinstance(argnums, int) else list(argnums)
        if any(not -len(args) <= i < len(args) for i in positions):
            raise TypeError(
                f"Cannot differentiate with respect to argnums={argnums}: the call has "
                f"{len(args)} positional arguments."
            )
        self._positions = [i % len(args) for i in positions]
        if len(set(self._positions)) < len(positions):
            raise ValueError(f"argnums={argnums} names an argument twice.")
        chosen = tuple(args[i] for i in self._positions)
        chosen = adopted_in(chosen[0] if self._single else chosen)
        chosen, self._rest = _partition(chosen)
        self.inputs, self._labels = trees.split(chosen, label_of_input)
        self.has_unitless_entries = any(
            type(label) is Mixed and None in label.table for label in self._labels
        )
        self._output_structure: Any = None

    def __call__(self, inputs: PyTree) -> PyTree:
        chosen = trees.attach_all(inputs, self._labels)
        chosen = eqx.combine(chosen, self._rest, is_leaf=quax.is_value)
        args = list(self._args)
        for i, x in zip(self._positions, [chosen] if self._single else chosen):
            args[i] = x
        if all(isinstance(label, Unit) for label in self._labels):
            split, aux = self._split(
                call_with_quantities(self._fun, args, self._kwargs)
            )
        else:
            # `quaxify` would return `[v, 0]` with the unit of `v` on the zero, and so
            # mislabel that row of the Jacobian. Take the units off before it returns.
            inside = lambda fun, *xs, **kw: self._split(quax.lift([fun(*xs, **kw)])[0])
            split, aux = call_with_quantities(inside, [self._fun, *args], self._kwargs)
        self._output_structure = trees.flatten(split.magnitudes)[1]
        return split.magnitudes, (list(map(resolved, split.labels)), aux)

    def _split(self, out: PyTree) -> tuple[trees.Split, PyTree]:
        if self._has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
            raise TypeError(
                "With `has_aux=True` the function must return `(result, aux)`, but it "
                f"returned {type(out).__name__}."
            )
        out, aux = out if self._has_aux else (out, None)
        return trees.split(out, lambda x: label_beside(x, self._labels)), aux

    def map_inputs(
        self, tree: PyTree, fn: Callable[[Magnitude, Label, int], PyTree]
    ) -> PyTree:
        """Apply `fn` to each input's part of a tree, and its label and its rank."""
        leaves, structure = trees.flatten(self.inputs)
        return _map(structure, tree, fn, self._labels, map(_rank, leaves))

    def map_outputs(
        self, tree: PyTree, labels: list[Label], fn: Callable[[PyTree, Label], PyTree]
    ) -> PyTree:
        """Apply `fn` to each output's part of a tree, and that output's label."""
        return _map(self._output_structure, tree, fn, labels)

    def label_block(self, tree: PyTree, above: Label) -> PyTree:
        """Label the derivatives of one output with respect to every input."""
        return self.map_inputs(tree, lambda x, *below: attach_ratio(x, above, *below))


def _map(
    structure: Any,
    tree: PyTree,
    fn: Callable[..., Any],
    *others: Iterable[object],
) -> PyTree:
    return structure.unflatten(map(fn, structure.flatten_up_to(tree), *others))


def _is_model(x: object) -> bool:
    return isinstance(x, eqx.Module)


def _partition(tree: PyTree) -> tuple[PyTree, PyTree]:
    """What is differentiated, and the rest: a model's activation functions, say."""
    is_float = lambda x: quax.is_value(x) or eqx.is_inexact_array_like(x)
    mark = lambda x: (
        jax.tree.map(is_float, x, is_leaf=quax.is_value) if _is_model(x) else True
    )
    chosen = jax.tree.map(mark, tree, is_leaf=_is_model)
    return eqx.partition(tree, chosen, is_leaf=quax.is_value)


def _rank(x: Item) -> int:
    return quax.typeof(x).ndim


def call_with_quantities(
    fun: Callable[..., Any], args: list[PyTree], kwargs: dict[str, PyTree]
) -> PyTree:
    """Run `fun`, whether it was written for arrays or for Quantities."""
    try:
        return quax.quaxify(fun)(*args, **kwargs)
    except AttributeError as error:
        if error.name not in _PINT_INTERFACE or not isinstance(error.obj, jax.Array):
            raise
    return fun(*args, **kwargs)
