"""The units in which diffrax sees the time, the state and the arguments."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
from jax import lax

import quax

from .._adapt import trees
from .._adapt.traced_labels import Label, attach, derived, label_of, strip
from .._unit.token import ONE


class Part(eqx.Module):
    """The state, or the part of it that a term reads or advances."""

    labels: list[Label]
    names: tuple[str, ...] = eqx.field(static=True)
    structure: Any = eqx.field(static=True)

    def attach(self, magnitudes: Any) -> Any:
        """These magnitudes with their units on."""
        return trees.attach_all(magnitudes, self.labels)

    def strip(self, tree: Any, what: str) -> Any:
        """A tree like this part, as dense magnitudes. `what` has {} for a leaf."""
        leaves, structure = trees.flatten(tree)
        if structure != self.structure:
            raise ValueError(
                f"Expected a pytree like the state, {self.structure}, but got "
                f"{structure} as {what.format('y0')}."
            )
        return structure.unflatten(
            quax.materialise(strip(x, label, what.format(name)))
            for x, label, name in zip(leaves, self.labels, self.names)
        )

    def scaled(self, power: int, *others: tuple[Label, Any]) -> "Part":
        """This part in other units: those of its rate are `scaled(1, (time, -1))`."""
        labels = [derived((label, power), *others) for label in self.labels]
        return Part(labels, self.names, self.structure)

    def halves(self, why: str) -> tuple["Part", "Part"]:
        """The two parts of a state that is a pair."""
        children = self.structure.children()
        if len(children) != 2:
            raise ValueError(
                f"{why} needs `y0` to be a pair, but got {self.structure}."
            )
        cut = children[0].num_leaves
        return (
            Part(self.labels[:cut], self.names[:cut], children[0]),
            Part(self.labels[cut:], self.names[cut:], children[1]),
        )


class Frame(eqx.Module):
    """What turns the `(t, y, args)` that diffrax passes back into quantities."""

    time: Label
    state: Part
    args: list[Label]

    def attach(self, t: Any, y: Any, args: Any) -> tuple[Any, Any, Any]:
        """The arguments of a user's function, with their units on."""
        return self.at(t), self.state.attach(y), trees.attach_all(args, self.args)

    def at(self, t: Any) -> Any:
        """A time with its unit on."""
        return None if t is None else attach(jnp.asarray(t), self.time)

    def duration(self, dt: Any, name: str) -> Any:
        """The magnitude of a length of time, or None."""
        return None if dt is None else strip(dt, derived((self.time, 1)), f"`{name}`")

    def times(self, ts: Any, name: str, ends: Sequence[Any] = ()) -> Any:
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

    def require_plain(self, what: str) -> None:
        """Raise unless the time and the state are dimensionless."""
        for label in (self.time, *self.state.labels):
            strip(attach(jnp.ones(()), label), ONE, what)


def replace(module: Any, **fields: Any) -> Any:
    """A Module with some fields changed, without running its constructor."""
    return eqx.tree_at(
        lambda m: [getattr(m, name) for name in fields],
        module,
        list(fields.values()),
        is_leaf=lambda x: x is None,
    )


def is_never_quantity(x: Any) -> bool:
    """Whether this is certainly not a Quantity, even inside quaxified code."""
    return not isinstance(x, quax.Value | jax.core.Tracer)
