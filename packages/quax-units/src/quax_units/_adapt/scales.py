"""Typical sizes, by which quantities become plain numbers near 1."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import batching

import quax

from .._convert.boundary import with_true_zero
from .._convert.conversion import converted
from .._convert.magnitudes import floating, is_concrete
from .._convert.overflow import refused_if
from .._quantity.adoption import adopted_in
from .._quantity.value import is_quaxified
from .._types import Item, Magnitude, PyTree
from .._unit.mixed import Units, each, mapped, units_of
from .._unit.token import ONE
from . import trees
from .traced_labels import (
    Label,
    attach,
    changed,
    from_scalar,
    label_of,
    label_primitive,
    resolved,
    scalar_for,
    strip,
)


@jax.tree_util.register_pytree_with_keys_class
class Scales:
    """Typical sizes, which turn quantities into plain numbers near 1, and back.

    A sampler or a solver that is given those numbers takes the same steps in any units.
    It is a pytree, and works inside and outside `quax.quaxify`.

    Args:
        tree: A pytree of positive sizes. One size may cover a whole subtree of the
            quantities, and broadcasts against each array there. A temperature is
            counted from absolute zero, and comes back in kelvin.

    Examples:
        >>> from quax_units import Quantity, Scales
        >>> scales = Scales({"dose": Quantity(100, "mg")})
        >>> numbers = scales.strip({"dose": Quantity(0.25, "g")})
        >>> float(numbers["dose"])
        2.5
        >>> scales.attach(numbers)
        {'dose': Quantity(250., 'mg')}
    """

    def __init__(self, tree: PyTree) -> None:
        tree = adopted_in(tree)
        leaves, self.structure = trees.flatten(tree)
        self.names = tuple(trees.paths(tree, "tree"))
        labels = [changed(label_of(x), with_true_zero) for x in leaves]
        # The sizes keep their own units, so that a checkpoint of them has those too.
        sizes = map(typical_size, leaves, labels, self.names)
        self.sizes: list[Any] = list(map(attach, sizes, labels))
        self.labels: list[Any] = [None] * len(leaves)

    def __repr__(self) -> str:
        return f"Scales({self.structure.unflatten(self.sizes)})"

    def tree_flatten_with_keys(self) -> tuple[PyTree, Hashable]:
        key = jax.tree_util.GetAttrKey
        children = (key("labels"), self.labels), (key("sizes"), self.sizes)
        return children, (self.structure, self.names)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> Self:
        return cls._of(*static, *children)

    @classmethod
    def _of(
        cls,
        structure: Any,
        names: Sequence[str],
        labels: Sequence[Label],
        sizes: Sequence[Magnitude] | None = None,
    ) -> Self:
        """For our adapters, which give units and bare sizes apart. No size means 1."""
        scales = object.__new__(cls)
        vars(scales).update(
            structure=structure,
            names=tuple(names),
            labels=list(labels),
            sizes=[None] * len(labels) if sizes is None else list(sizes),
        )
        return scales

    def strip(self, quantities: PyTree, what: str = "{}") -> PyTree:
        """Each quantity divided by its size, as a plain array.

        Args:
            quantities: A pytree like that of the sizes.
            what: How errors name a leaf, whose path takes the place of `{}`.

        Raises:
            pint.DimensionalityError: If a quantity and its size differ in dimension.
        """

        def numbers(
            x: Item, label: Label, size: Magnitude | None, name: str
        ) -> Magnitude:
            return _scaled(jnp.divide, strip(x, label, what.format(name)), size)

        return self._map(numbers, adopted_in(quantities))

    def attach(self, numbers: PyTree) -> PyTree:
        """The inverse of `strip`: each array times its size, and in that unit."""

        def quantity(
            x: Magnitude, label: Label, size: Magnitude | None, name: str
        ) -> Item:
            if size is None:
                return x if label is ONE else attach(x, label)
            return attach(_scaled(jnp.multiply, x, size), label, name)

        return self._map(quantity, numbers)

    def _map(
        self, fn: Callable[[Item, Label, Magnitude | None, str], Item], tree: PyTree
    ) -> PyTree:
        try:
            subtrees = self.structure.flatten_up_to(tree)
        except ValueError as error:
            raise ValueError(
                f"Expected a pytree like that of the scales, {self.structure}, but got "
                f"{trees.flatten(tree)[1]}."
            ) from error
        results = []
        for sub, label, size, name in zip(
            subtrees, self.labels, self.sizes, self.names
        ):
            if label is None:
                label = label_of(size)
                size = strip(size, label, name)
            leaves, structure = trees.flatten(sub)
            paths = zip(leaves, trees.paths(sub, name))
            results.append(
                structure.unflatten([fn(x, label, size, p) for x, p in paths])
            )
        return self.structure.unflatten(results)


def _scaled(
    op: Callable[[jax.Array, jax.Array], jax.Array],
    x: Magnitude,
    size: Magnitude | None,
) -> Magnitude:
    """A magnitude times or over a size, in the magnitude's own dtype."""
    if size is None:
        return x

    def scaled(x: jax.Array) -> jax.Array:
        with jax.numpy_rank_promotion("allow"):
            # float16 may hold the result, and not the size.
            wide = jnp.promote_types(x.dtype, jnp.float32)
            return op(x.astype(wide), jnp.asarray(size).astype(wide)).astype(x.dtype)

    return quax.apply(scaled, x if quax.is_value(x) else floating(x))


def typical_size(x: Item, label: Label, name: str) -> jax.Array:
    """The magnitude of a size that the user gave for the leaf of this name."""
    size = jnp.asarray(quax.materialise(strip(x, label, f"the scale of {name}")))
    message = f"A typical size is positive and finite, but that of {name} is not."
    return checked(size, message)


def without_zeros(sizes: jax.Array, label: Label, name: str) -> jax.Array:
    """Replace each zero among some typical sizes, since we will divide by them.

    It takes the largest size of the same dimension in the array. Failing that, a
    dimensionless entry takes 1, and any other is an error.
    """
    sizes, label = lax.stop_gradient(sizes), resolved(label)
    if is_quaxified() or not isinstance(label, Units):
        sizes = _replace_zeros_p.bind(sizes, scalar_for(label), ndim=jnp.ndim(sizes))
    else:
        sizes = _replace_zeros(sizes, label, jnp.ndim(sizes))
    message = f"{name} starts at zero, so its size is unknown. Give it in `scales`."
    return checked(sizes, message)


def checked(sizes: jax.Array, message: str) -> jax.Array:
    """Raise, now or when the program runs, unless sizes are positive and finite."""
    xp = np if is_concrete(sizes) else jnp
    is_bad = ~(xp.isfinite(sizes) & (xp.asarray(sizes) > 0)).all()
    return refused_if(is_bad, sizes, lambda: message, ValueError)


def _replace_zeros(sizes: jax.Array, label: Units, ndim: int) -> jax.Array:
    axes = tuple(range(-ndim, 0))
    first = {unit.dimension: unit for unit in units_of(label)[::-1]} | {(): ONE}
    common = mapped(lambda unit: unit and first[unit.dimension], label)
    alike = quax.materialise(converted(sizes, label, common))
    others = jnp.ones_like(sizes)
    for unit in first.values():
        mask = each(functools.partial(operator.is_, unit), common).array(bool)
        mask = np.broadcast_to(mask, sizes.shape)
        largest = jnp.max(alike, axes, keepdims=True, where=mask, initial=0)
        largest = jnp.where(largest == 0, 1, largest) if unit is ONE else largest
        others = jnp.where(mask, largest, others)
    others = quax.materialise(converted(others, common, label))
    return jnp.where(sizes == 0, others, sizes)


_replace_zeros_p = label_primitive("replace_zeros")
_replace_zeros_p.def_abstract_eval(lambda sizes, label, *, ndim: sizes)
batching.primitive_batchers[_replace_zeros_p] = lambda operands, axes, *, ndim: (
    _replace_zeros_p.bind(
        jnp.moveaxis(operands[0], axes[0], 0), operands[1], ndim=ndim
    ),
    0,
)


@quax.register(_replace_zeros_p)
def _replace_zeros_rule(sizes: Any, label: Any, *, ndim: int) -> jax.Array:
    return _replace_zeros(quax.materialise(sizes), from_scalar(label), ndim)
