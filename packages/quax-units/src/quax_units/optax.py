"""optax optimisers whose steps do not depend on the units of the parameters."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import optax
import pint

import quax

from ._adapt import trees
from ._adapt.derivatives import call_with_quantities
from ._adapt.scales import Scales, typical_size
from ._convert.boundary import with_true_zero
from ._convert.conversion import check_linear
from ._quantity.value import Quantity, label_in, labelled, magnitude_in, without_entries
from ._types import Item, Magnitude, PyTree
from ._unit.errors import mismatch
from ._unit.mixed import Units, entries_of, mapped, mark_zeros_untrusted, together
from ._unit.token import ONE

__all__ = ["scaled"]


class _State(eqx.Module):
    inner: optax.OptState
    # The parameters' units. `optax.apply_updates` adds leaf to leaf, so each update
    # must have exactly the same unit as its parameter.
    units: tuple[Units | None, ...] = eqx.field(static=True)


def scaled(
    optimizer: optax.GradientTransformation, scales: PyTree, loss_scale: Item
) -> optax.GradientTransformationExtraArgs:
    """Run an optimiser on parameters and a loss that are divided by typical sizes.

    The optimiser sees plain numbers, so its learning rate, `eps`, clipping and
    weight decay mean the same whether a fit is typed in km or in m.

    Args:
        optimizer: Any optax optimiser. The extra arguments `value`, `grad` and
            `value_fn` of line searches are given in true units too.
        scales: A typical size for each parameter: a pytree like the parameters, in
            which one entry may cover a subtree. For °C, give K or Δ°C.
        loss_scale: A typical size for the loss.

    Returns:
        An optimiser that takes gradients in their true units, as `quax_units.grad`
        gives them, and returns updates for `optax.apply_updates`.

    Examples:
        >>> import optax
        >>> import quax_units.optax
        >>> from quax_units import Quantity, grad
        >>> x = Quantity(2, "km")
        >>> sgd = quax_units.optax.scaled(
        ...     optax.sgd(0.25), Quantity(1, "m"), Quantity(1, "m^2")
        ... )
        >>> updates, _ = sgd.update(grad(lambda x: x**2)(x), sgd.init(x))
        >>> print(f"{optax.apply_updates(x, updates):.3f}")
        1.000 kilometer
    """
    inner = optax.with_extra_args_support(optimizer)

    def init(params: PyTree) -> PyTree:
        units = _own_units(trees.flatten(params)[0])
        scaling = _Scaling(params, units, scales, loss_scale)
        state = inner.init(scaling.parameters.strip(params))
        return _State(scaling.in_true_units(state), units)

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra: PyTree
    ) -> tuple[PyTree, PyTree]:
        scaling = _Scaling(updates, state.units, scales, loss_scale)
        if "value" in extra:
            extra["value"] = scaling.loss.strip(extra["value"])
        if "grad" in extra:
            extra["grad"] = scaling.gradients(extra["grad"])
        if (value_fn := extra.get("value_fn")) is not None:
            # A line search picks the arguments for it by its signature.
            @functools.wraps(value_fn, assigned=(), updated=())
            def on_numbers(numbers: PyTree, **kwargs: PyTree) -> Magnitude:
                inputs = [scaling.physical(numbers)]
                loss = call_with_quantities(value_fn, inputs, kwargs)
                return scaling.loss.strip(loss)

            extra["value_fn"] = on_numbers
        numbers = None if params is None else scaling.parameters.strip(params)
        old = _searches(state.inner, scaling.loss.strip, scaling.gradients)
        steps, new = inner.update(scaling.gradients(updates), old, numbers, **extra)
        new = scaling.in_true_units(new)
        return scaling.updates(steps, params), _State(new, state.units)

    return optax.GradientTransformationExtraArgs(init, update)


_SEARCHES = optax.ScaleByBacktrackingLinesearchState, optax.ScaleByZoomLinesearchState


def _searches(
    state: optax.OptState,
    on_value: Callable[[Item], Item],
    on_gradient: Callable[[PyTree], PyTree],
) -> optax.OptState:
    """Convert the loss and gradient that line searches keep for the next step.

    Between steps they are in true units, for `optax.value_and_grad_from_state`.
    """

    def convert(x: object) -> object:
        if not isinstance(x, _SEARCHES):
            return x
        gradient = None if x.grad is None else on_gradient(x.grad)
        return x._replace(value=on_value(x.value), grad=gradient)

    return jax.tree.map(
        convert, state, is_leaf=lambda x: isinstance(x, _SEARCHES) or quax.is_value(x)
    )


class _Scaling:
    """The scales of the parameters, of the loss, and so of the gradients."""

    def __init__(
        self,
        tree: PyTree,
        units: tuple[Units | None, ...],
        scales: PyTree,
        loss_scale: Item,
    ) -> None:
        structure, names = trees.flatten(tree)[1], trees.paths(tree, "params")
        if len(units) != len(names):
            raise ValueError(
                f"The optimiser was initialised with {len(units)} parameters, but got "
                f"gradients for {len(names)}."
            )
        self._units = units
        self._labels = [with_true_zero(unit or ONE) for unit in units]
        given = trees.broadcast_prefix(scales, tree, "scales", "params")
        sizes = list(map(_size, given, self._labels, names))
        loss_unit = with_true_zero(label_in(loss_scale))
        loss_size = _size(loss_scale, loss_unit, "the loss")

        self.parameters = Scales._of(structure, names, self._labels, sizes)
        self.loss = Scales._of(_ONE_LEAF, ["the loss"], [loss_unit], [loss_size])
        self._slopes = Scales._of(
            structure,
            names,
            [mark_zeros_untrusted(loss_unit * label**-1) for label in self._labels],
            [loss_size / size for size in sizes],
        )

    def gradients(self, gradients: PyTree) -> PyTree:
        """Gradients in true units, as those of the scaled loss."""
        gradients = self._map(without_entries, gradients, self._labels)
        try:
            self._map(_check_not_jax_grad, gradients, self._labels, self._slopes.labels)
            return self._slopes.strip(gradients, "the gradient of {}")
        except pint.DimensionalityError as error:
            error.add_note(
                "`scaled` takes gradients in true units: use `quax_units.grad`, "
                "not `jax.grad`, and give `loss_scale` in units like the loss's."
            )
            raise

    def in_true_units(self, state: optax.OptState) -> optax.OptState:
        """An optimiser's state, with what its line searches keep in true units."""
        return _searches(state, self.loss.attach, self._slopes.attach)

    def physical(self, numbers: PyTree) -> PyTree:
        """The parameters for these numbers, in their own units."""
        own = lambda x, unit: (
            x if unit is None else labelled(magnitude_in(x, unit), unit)
        )
        return self._map(own, self.parameters.attach(numbers), self._units)

    def updates(self, steps: PyTree, params: PyTree) -> PyTree:
        """The optimiser's steps, each in the unit of its parameter."""
        units = self._units
        if params is not None:
            units = _own_units(self.parameters.structure.flatten_up_to(params))

        def own(step: Item, unit: Units | None) -> Item:
            step = magnitude_in(step, (unit or ONE).difference, "an update")
            return step if unit is None else labelled(step, unit)

        return self._map(own, self.parameters.attach(steps), units)

    def _map(
        self, fn: Callable[..., Any], tree: PyTree, *labels: Sequence[Units | None]
    ) -> PyTree:
        structure = self.parameters.structure
        return structure.unflatten(map(fn, structure.flatten_up_to(tree), *labels))


_ONE_LEAF = jax.tree.structure(0)


def _check_not_jax_grad(gradient: Item, parameter: Units, slope: Units) -> None:
    """Refuse a gradient in its parameter's deg, % or °C, as `jax.grad` gives it.

    With no error, deg and % would be converted to 1/deg and 1/%, and °C shifted to K.
    """
    for given, own, true in together(label_in(gradient), parameter, slope).table:
        if given and given.kind == "offset":
            raise mismatch(given, true, f"a gradient is in {given}, not a difference.")
        is_scaled_number = own and not own.dimension and own.scale != 1
        is_relabelled = is_scaled_number and given is own and own is not true
        if is_relabelled and (own.is_number or own.roots != true.roots):
            raise mismatch(own, true, f"a gradient is in its parameter's unit, {own}.")


def _own_units(leaves: list[Item]) -> tuple[Units | None, ...]:
    return tuple(label_in(x) if isinstance(x, Quantity) else None for x in leaves)


def _size(scale: Item, label: Units, name: str) -> jax.Array:
    """A typical size in a parameter's units. It is 1 for a zero that has none."""
    check_linear(label_in(scale), "scaled")
    has_unit = entries_of(label).array(bool)
    if has_unit.all():
        return typical_size(scale, label, name)
    label = mapped(lambda ours, theirs: ours or theirs, label, label_in(scale))
    size = quax.materialise(magnitude_in(scale, label, f"the scale of {name}"))
    return typical_size(jnp.where(has_unit, size, 1), ONE, name)
