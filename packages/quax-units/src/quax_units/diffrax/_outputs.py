"""Events, what is saved, and the solution in units."""

from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import quax

from .._adapt import trees
from .._adapt.traced_labels import Label, attach, derived, label_of, strip
from .._quantity.value import label_in
from .._types import Item, Magnitude, PyTree
from .._unit.token import ONE
from ._frame import Ends, Frame, Part, replace
from ._terms import is_single_term

_SAVE_STATE = diffrax.SubSaveAt(t1=True).fn


def _is_sub(x: object) -> bool:
    return isinstance(x, diffrax.SubSaveAt)


def bare_saveat(saveat: diffrax.SaveAt, frame: Frame, ends: Ends) -> diffrax.SaveAt:
    """A `SaveAt` whose times are magnitudes, and whose functions see quantities."""

    def convert(sub: diffrax.SubSaveAt) -> diffrax.SubSaveAt:
        # Some adjoints insist on diffrax's own function for saving the state.
        fn = sub.fn if sub.fn is _SAVE_STATE else _Saver(sub.fn, frame)
        return replace(sub, ts=frame.times(sub.ts, "saveat.ts", ends), fn=fn)

    return replace(saveat, subs=jax.tree.map(convert, saveat.subs, is_leaf=_is_sub))


class _Saver(eqx.Module):
    """A `SaveAt.fn`. diffrax stacks its results' magnitudes, beside their units."""

    fn: Callable[..., Any]
    frame: Frame

    def __call__(self, t: ArrayLike, y: PyTree, args: PyTree) -> PyTree:
        out = quax.quaxify(self.fn)(*self.frame.attach(t, y, args))
        return trees.split(out, label_in)


def bare_event(
    event: diffrax.Event | None, frame: Frame, context: dict[str, PyTree]
) -> diffrax.Event | None:
    """An event on magnitudes. Its conditions get `context` as the user gave it."""
    if event is None:
        return None
    conditions = jax.tree.map(
        lambda fn: _Condition(trees.split((fn, context)), frame),
        event.cond_fn,
        is_leaf=callable,
    )
    finder = event.root_finder
    if finder is not None and label_of(finder.atol) is not ONE:
        finder = replace(finder, atol=frame.duration(finder.atol, "root_finder.atol"))
    return replace(event, cond_fn=conditions, root_finder=finder)


class _Condition(eqx.Module):
    fn_and_context: trees.Split
    frame: Frame

    def __call__(
        self, t: ArrayLike, y: PyTree, args: PyTree, **kwargs: PyTree
    ) -> PyTree:
        fn, context = self.fn_and_context.whole()
        kwargs |= context | {
            "terms": _in_direction(context["terms"], kwargs["terms"]),
            **{name: self.frame.at(kwargs[name]) for name in ("t0", "t1", "dt0")},
        }
        return _condition(fn, self.frame.attach(t, y, args), kwargs)


def _in_direction(terms: PyTree, wrapped: PyTree) -> PyTree:
    """The user's terms in the wrappers with which diffrax runs time backwards."""
    return jax.tree.map(
        lambda term, wrapper: replace(wrapper, term=term),
        terms,
        wrapped,
        is_leaf=is_single_term,
    )


@quax.quaxify
def _condition(
    fn: Callable[..., Any], inputs: tuple[PyTree, ...], kwargs: dict[str, PyTree]
) -> Magnitude:
    value = quax.lift(fn(*inputs, **kwargs))
    if not eqx.is_inexact_array(value):
        return value
    return strip(value, derived((label_of(value), 1)), "an event's condition")


class Resumable(eqx.Module):
    """A solver's or a controller's state, with the units that its numbers are in."""

    state: PyTree
    time: Label
    part: Part


def solution_in_units(
    sol: diffrax.Solution, saveat: diffrax.SaveAt, frame: Frame
) -> diffrax.Solution:
    """A solution on magnitudes, with its units put back."""

    def saved(sub: diffrax.SubSaveAt, ys: PyTree) -> PyTree:
        return frame.state.attach(ys) if sub.fn is _SAVE_STATE else ys.whole()

    def resumable(state: PyTree, wanted: bool) -> Resumable | None:
        return Resumable(state, frame.time, frame.state) if wanted else None

    dense = sol.interpolation
    if dense is not None:
        dense = _Interpolation(dense, frame.time, frame.state)
    return replace(
        sol,
        t0=frame.at(sol.t0),
        t1=frame.at(sol.t1),
        ts=jax.tree.map(frame.at, sol.ts),
        ys=jax.tree.map(saved, saveat.subs, sol.ys, is_leaf=_is_sub),
        interpolation=dense,
        solver_state=resumable(sol.solver_state, saveat.solver_state),
        controller_state=resumable(sol.controller_state, saveat.controller_state),
    )


class _Interpolation(diffrax.AbstractPath):
    """Dense output that takes and returns quantities."""

    dense: diffrax.DenseInterpolation
    time: Label
    state: Part

    @property
    def t0(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        return attach(self.dense.t0, self.time)

    @property
    def t1(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        return attach(self.dense.t1, self.time)

    def evaluate(self, t0: Item, t1: Item | None = None, left: bool = True) -> PyTree:
        start = self.dense.evaluate(self._magnitude(t0), left=left)
        if t1 is None:
            return self.state.attach(start)
        end = self.dense.evaluate(self._magnitude(t1), left=left)
        return self.state.scaled(1).attach(jax.tree.map(jnp.subtract, end, start))

    def derivative(self, t: Item, left: bool = True) -> PyTree:
        rates = self.state.scaled(1, (self.time, -1))
        return rates.attach(self.dense.derivative(self._magnitude(t), left=left))

    def _magnitude(self, t: Item) -> jax.Array:
        frame = Frame(self.time, self.state, [])
        t = frame.times(t, "t", (self.dense.t0, self.dense.t1))
        return jnp.asarray(t, self.dense.ts.dtype)
