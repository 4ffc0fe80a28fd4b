"""The units in which diffrax sees the time, the state and the arguments."""

from collections.abc import Sequence
from typing import Any, TypeVar

import diffrax
import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

import quax

from .._adapt import trees
from .._adapt.scales import Scales
from .._adapt.traced_labels import Label, attach, derived, label_of, strip
from .._types import Item, PyTree
from .._unit.token import ONE

M = TypeVar("M", bound=eqx.Module)

Ends = tuple[ArrayLike, ArrayLike]
"""The magnitudes of `t0` and `t1`."""


@jax.tree_util.register_pytree_with_keys_class
class Part(Scales):
    """The state, or the part of it that a term reads or advances. Its sizes are 1."""

    def dense(self, tree: PyTree, what: str) -> PyTree:
        """`strip` a tree that must be exactly like this part, to plain arrays."""
        if (structure := trees.flatten(tree)[1]) != self.structure:
            raise ValueError(
                f"Expected a pytree like the state, {self.structure}, but got "
                f"{structure} as {what.format('y0')}."
            )
        return trees.dense(self.strip(tree, what))

    def scaled(self, power: int, *others: tuple[Label, int]) -> "Part":
        """This part in other units: those of its rate are `scaled(1, (time, -1))`."""
        labels = [derived((label, power), *others) for label in self.labels]
        return Part._of(self.structure, self.names, labels)

    def in_one_unit(self, why: str) -> "Part":
        """This part with all its elements in the unit of the first."""
        first = self.labels[0]
        for name, label in zip(self.names, self.labels):
            what = f"{name}, {why},"
            strip(attach(jnp.ones(()), label, what), first, what)
        return Part._of(self.structure, self.names, [first] * len(self.labels))

    def halves(self, why: str) -> tuple["Part", "Part"]:
        """The two parts of a state that is a pair."""
        children = self.structure.children()
        if len(children) != 2:
            raise ValueError(
                f"{why} needs `y0` to be a pair, but got {self.structure}."
            )
        cut = children[0].num_leaves
        return (
            Part._of(children[0], self.names[:cut], self.labels[:cut]),
            Part._of(children[1], self.names[cut:], self.labels[cut:]),
        )


class Frame(eqx.Module):
    """What turns the `(t, y, args)` that diffrax passes back into quantities."""

    time: Label
    state: Part
    args: list[Label]

    def attach(
        self, t: ArrayLike | None, y: PyTree, args: PyTree
    ) -> tuple[Item | None, PyTree, PyTree]:
        """The arguments of a user's function, with their units on."""
        return self.at(t), self.state.attach(y), trees.attach_all(args, self.args)

    def at(self, t: ArrayLike | None) -> Item | None:
        """A time with its unit on."""
        return None if t is None else attach(jnp.asarray(t), self.time)

    def duration(self, dt: Item | None, name: str) -> Any:
        """The magnitude of a length of time, or None."""
        return None if dt is None else strip(dt, derived((self.time, 1)), f"`{name}`")

    def times(self, ts: Any, name: str, ends: Sequence[ArrayLike] = ()) -> Any:
        """The magnitude of times, or None.

        One that conversion has left a rounding error away from one of `ends` is
        moved onto it, since diffrax refuses a time outside the interval.
        """
        if ts is None:
            return None
        exact = label_of(ts) is self.time
        ts = strip(ts, self.time, f"`{name}`")
        for end in () if exact else ends:
            gap = lax.stop_gradient(jnp.asarray(end - ts))
            near = jnp.abs(gap) <= 4 * jnp.finfo(gap.dtype).eps * jnp.abs(end)
            ts = ts + jnp.where(near & jnp.isfinite(gap), gap, 0)
        return ts

    def require_dimensionless(self, what: str) -> None:
        """Raise unless the time and the state are dimensionless."""
        for label in (self.time, *self.state.labels):
            strip(attach(jnp.ones(()), label), ONE, what)


def replace(module: M, **fields: PyTree) -> M:
    """A Module with some fields changed, without running its constructor."""
    return eqx.tree_at(
        lambda m: [getattr(m, name) for name in fields],
        module,
        list(fields.values()),
        is_leaf=lambda x: x is None,
    )


def unwrapped(solver: diffrax.AbstractSolver) -> diffrax.AbstractSolver:
    """The solver inside any wrappers, such as `HalfSolver`."""
    while isinstance(solver, diffrax.AbstractWrappedSolver):
        solver = solver.solver
    return solver


def mass_of(solver: diffrax.AbstractSolver) -> jax.Array | quax.ArrayValue | None:
    """The M of a solver for `M y' = f(t, y)`, such as `quax_sparse`'s, or None."""
    return getattr(unwrapped(solver), "mass", None)
