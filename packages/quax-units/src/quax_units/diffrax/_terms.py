"""Terms that give diffrax magnitudes, while the user's functions see quantities."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, TypeVar

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import quax

from .._adapt import trees
from .._adapt.traced_labels import (
    Label,
    attach,
    derived,
    label_of,
    label_or_zero,
    resolved,
    strip,
)
from .._types import PyTree
from .._unit.token import ONE
from ._frame import Ends, Frame, Part, mass_of, replace, unwrapped

Path = TypeVar("Path", bound=diffrax.AbstractPath)

_BROWNIAN = (diffrax.VirtualBrownianTree, diffrax.UnsafeBrownianPath)
_LANGEVIN = (
    diffrax.UnderdampedLangevinDriftTerm,
    diffrax.UnderdampedLangevinDiffusionTerm,
)


def is_single_term(x: object) -> bool:
    """Whether a node is a term with no terms inside it."""
    return isinstance(x, diffrax.AbstractTerm) and not isinstance(x, diffrax.MultiTerm)


def is_langevin(terms: PyTree) -> bool:
    """Whether these terms take the state to be `(x, dx/dt)`."""
    leaves = jax.tree.leaves(terms, is_leaf=is_single_term)
    return any(isinstance(term, _LANGEVIN) for term in leaves)


def bare_terms(
    terms: PyTree,
    solver: diffrax.AbstractSolver,
    frame: Frame,
    ends: Ends,
    y0: PyTree,
    args: PyTree,
) -> PyTree:
    """`terms` for a problem whose `ends`, `y0` and `args` are magnitudes in `frame`."""

    def convert(tree: PyTree, reads: Part, advances: Part, y: PyTree) -> PyTree:
        inputs = replace(frame, state=reads)
        return jax.tree.map(
            lambda term: _bare_term(term, inputs, advances, ends, y, args),
            tree,
            is_leaf=is_single_term,
        )

    solver = unwrapped(solver)
    if isinstance(solver, diffrax.SemiImplicitEuler):
        if not isinstance(terms, tuple) or len(terms) != 2:
            return terms  # diffrax says what it expects.
        a, b = frame.state.halves("`SemiImplicitEuler`")
        return convert(terms[0], b, a, y0[1]), convert(terms[1], a, b, y0[0])
    if not jax.tree_util.all_leaves([solver.term_structure]):
        frame.require_dimensionless(
            f"{type(solver).__name__} takes several terms, and we cannot tell which "
            "part of the state each advances, so the problem"
        )
        return terms
    advances = frame.state
    if (mass := mass_of(solver)) is not None:
        unit = label_of(mass)
        attach(jnp.ones(()), unit, "`mass`, which must have one unit,")
        advances = advances.scaled(1, (unit, 1))
    return convert(terms, frame.state, advances, y0)


def _bare_term(
    term: object, frame: Frame, advances: Part, ends: Ends, y0: PyTree, args: PyTree
) -> object:
    if not isinstance(term, diffrax.AbstractTerm):
        return term  # diffrax says what it expects.
    if type(term) is diffrax.ODETerm:
        rates = advances.scaled(1, (frame.time, -1))
        return diffrax.ODETerm(_Field(trees.split(term.vector_field), frame, rates))
    if isinstance(term, _LANGEVIN):
        return _bare_langevin(term, frame, ends, y0)

    brownian = None
    if type(term) is diffrax.ControlTerm:
        control = term.control
        if isinstance(control, _BROWNIAN):
            control = _bare_path(control, frame, ends)
            brownian = derived((frame.time, Fraction(1, 2)))
        term = diffrax.ControlTerm(_Lifted(term.vector_field), control)
    bare = _Term(trees.split(term), frame, advances.scaled(1), brownian, [], [])
    # `prod` gets only numbers, so learn here what units its two operands are in.
    _, field = bare.labelled_field(ends[0], y0, args)
    control = [] if brownian is not None else bare.labelled_control(ends[0], ends[0])[1]
    return eqx.tree_at(lambda t: (t.field, t.control), bare, (field, control))


class _Field(eqx.Module):
    """An ODE's vector field, from magnitudes to magnitudes."""

    fn: trees.Split
    frame: Frame
    rates: Part

    def __call__(self, t: ArrayLike, y: PyTree, args: PyTree) -> PyTree:
        what = "the rate that the vector field returns for {}"
        return _checked(
            self.fn.whole(), self.frame.attach(t, y, args), self.rates, what
        )


class _PotentialGradient(eqx.Module):
    """A Langevin term's `grad_f`, from magnitudes to magnitudes."""

    fn: trees.Split
    frame: Frame
    slopes: Part

    def __call__(self, x: PyTree, args: PyTree) -> PyTree:
        inputs = self.frame.attach(None, x, args)[1:]
        return _checked(self.fn.whole(), inputs, self.slopes, "`grad_f` for {}")


@quax.quaxify
def _checked(
    fn: Callable[..., Any], inputs: tuple[PyTree, ...], part: Part, what: str
) -> PyTree:
    # Converting before `quaxify` returns lets a literal zero take any unit.
    return part.dense(fn(*inputs), what)


class _Lifted(eqx.Module):
    """A vector field that may return a Quantity which it closed over."""

    fn: Callable[..., Any]

    def __call__(self, t: ArrayLike, y: PyTree, args: PyTree) -> PyTree:
        return quax.lift(self.fn(t, y, args))


class _Term(diffrax.AbstractTerm):
    """Any other term. Its field and control keep their units, and `prod` converts.

    Attributes:
        brownian: The unit √time, if the control is a Brownian path on magnitudes.
        field: A label for each leaf of `vf`.
        control: A label for each leaf of `contr`, if it is not Brownian.
    """

    term: trees.Split
    frame: Frame
    steps: Part
    brownian: Label | None
    field: list[Label]
    control: list[Label]

    def labelled_field(self, t: ArrayLike, y: PyTree, args: PyTree) -> trees.Split:
        """The vector field's magnitudes and labels."""
        inputs = self.frame.attach(t, y, args)
        return _resolve(_call_and_split(self.term.whole(), "vf", inputs, {}))

    def labelled_control(
        self, t0: ArrayLike, t1: ArrayLike, **kwargs: object
    ) -> trees.Split:
        """The control's magnitudes and labels."""
        times = self.frame.at(t0), self.frame.at(t1)
        return _resolve(_call_and_split(self.term.whole(), "contr", times, kwargs))

    def vf(self, t: ArrayLike, y: PyTree, args: PyTree) -> PyTree:
        return self.labelled_field(t, y, args).magnitudes

    def contr(self, t0: ArrayLike, t1: ArrayLike, **kwargs: object) -> PyTree:
        if self.brownian is not None:
            return self.term.magnitudes.contr(t0, t1, **kwargs)
        return self.labelled_control(t0, t1, **kwargs).magnitudes

    def prod(self, vf: PyTree, control: PyTree) -> PyTree:
        def prod(term: diffrax.AbstractTerm) -> PyTree:
            field = quax.lift(trees.attach_all(vf, self.field))
            return term.prod(field, self._with_units(control))

        return self._step(prod)

    def vf_prod(self, t: ArrayLike, y: PyTree, args: PyTree, control: PyTree) -> PyTree:
        def vf_prod(term: Any) -> PyTree:
            inputs = quax.lift(self.frame.attach(t, y, args))
            return term.vf_prod(*inputs, self._with_units(control))

        return self._step(vf_prod)

    def is_vf_expensive(
        self, t0: ArrayLike, t1: ArrayLike, y: PyTree, args: PyTree
    ) -> bool:
        return self.term.magnitudes.is_vf_expensive(t0, t1, y, args)

    def _with_units(self, control: PyTree) -> PyTree:
        labels = self.control
        if self.brownian is not None:
            labels = [self.brownian] * len(jax.tree.leaves(control))
        return quax.lift(trees.attach_all(control, labels))

    def _step(self, fn: Callable[..., Any]) -> PyTree:
        what = "the vector field times the control, which is a change in {},"
        return _checked(fn, (self.term.whole(),), self.steps, what)


@quax.quaxify
def _call_and_split(
    term: diffrax.AbstractTerm,
    method: str,
    args: Sequence[PyTree],
    kwargs: dict[str, object],
) -> trees.Split:
    leaves, structure = trees.flatten(quax.lift(getattr(term, method)(*args, **kwargs)))
    numbers = [eqx.is_array_like(x) for x in leaves]
    labels = [label_or_zero(x) if ok else ONE for x, ok in zip(leaves, numbers)]
    bare = [trees.split(x).magnitudes for x in leaves]
    return trees.Split(structure.unflatten(bare), labels)


def _resolve(split: trees.Split) -> trees.Split:
    return trees.Split(split.magnitudes, list(map(resolved, split.labels)))


def _bare_path(path: Path, frame: Frame, ends: Ends) -> Path:
    if not isinstance(path, diffrax.VirtualBrownianTree):
        return path
    # The tree has already divided `tol` by the length of its interval.
    what = "the `tol` of a `VirtualBrownianTree`, over `t1 - t0`,"
    return replace(
        path,
        t0=frame.times(path.t0, "VirtualBrownianTree.t0", ends),
        t1=frame.times(path.t1, "VirtualBrownianTree.t1", ends),
        tol=strip(path.tol, ONE, what),
    )


def _bare_langevin(
    term: Any, frame: Frame, ends: Ends, y0: PyTree
) -> diffrax.AbstractTerm:
    position, _ = frame.state.halves("A Langevin term")

    def parameter(name: str, units: Part) -> PyTree:
        leaves = trees.broadcast_prefix(getattr(term, name), y0[0], name, "y0[0]")
        return units.dense(units.structure.unflatten(leaves), f"`{name}` for {{}}")

    gamma = parameter("gamma", position.scaled(0, (frame.time, -1)))
    u = parameter("u", position.scaled(2, (frame.time, -2)))
    if isinstance(term, diffrax.UnderdampedLangevinDiffusionTerm):
        return type(term)(gamma, u, _bare_path(term.control, frame, ends))
    inputs = replace(frame, state=position)
    grad_f = _PotentialGradient(trees.split(term.grad_f), inputs, position.scaled(-1))
    return type(term)(gamma, u, grad_f)
