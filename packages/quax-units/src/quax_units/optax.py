"""optax optimisers whose steps do not depend on the units of the parameters."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
import optax
import pint

import quax

from ._adapt import trees
from ._adapt.derivatives import call_with_quantities
from ._convert.boundary import with_true_zero
from ._convert.conversion import check_linear, converted
from ._quantity.value import (
    Quantity,
    bare,
    labelled,
    magnitude_in,
    result,
    unit_in,
    without_entries,
)
from ._unit.mixed import Units, entries_of, exposed, mapped
from ._unit.token import ONE

__all__ = ["scaled"]


class _State(eqx.Module):
    inner: optax.OptState
    # The parameters' units. `optax.apply_updates` adds leaf to leaf, so each update
    # must have exactly the same unit as its parameter.
    units: tuple[Units | None, ...] = eqx.field(static=True)


def scaled(
    optimizer: optax.GradientTransformation, scales: Any, loss_scale: Any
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

    def init(params: Any) -> Any:
        units = _own_units(trees.flatten(params)[0])
        scaling = _Scaling(params, units, scales, loss_scale)
        state = inner.init(scaling.parameters(params))
        return _State(
            _searches(state, scaling.true_loss, scaling.true_gradients), units
        )

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        scaling = _Scaling(updates, state.units, scales, loss_scale)
        if "value" in extra:
            extra["value"] = scaling.loss(extra["value"])
        if "grad" in extra:
            extra["grad"] = scaling.gradients(extra["grad"])
        if (value_fn := extra.get("value_fn")) is not None:
            # A line search picks the arguments for it by its signature.
            @functools.wraps(value_fn, assigned=(), updated=())
            def on_numbers(numbers: Any, **kwargs: Any) -> Any:
                inputs = [scaling.physical(numbers)]
                return scaling.loss(call_with_quantities(value_fn, inputs, kwargs))

            extra["value_fn"] = on_numbers
        numbers = None if params is None else scaling.parameters(params)
        old = _searches(state.inner, scaling.loss, scaling.gradients)
        steps, new = inner.update(scaling.gradients(updates), old, numbers, **extra)
        new = _searches(new, scaling.true_loss, scaling.true_gradients)
        return scaling.updates(steps, params), _State(new, state.units)

    return optax.GradientTransformationExtraArgs(init, update)


_SEARCHES = optax.ScaleByBacktrackingLinesearchState, optax.ScaleByZoomLinesearchState


def _searches(state: Any, on_value: Any, on_gradient: Any) -> Any:
    """Convert the loss and gradient that line searches keep for the next step.

    Between steps they are in true units, for `optax.value_and_grad_from_state`.
    """

    def convert(x: Any) -> Any:
        if not isinstance(x, _SEARCHES):
            return x
        gradient = None if x.grad is None else on_gradient(x.grad)
        return x._replace(value=on_value(x.value), grad=gradient)

    return jax.tree.map(
        convert, state, is_leaf=lambda x: isinstance(x, _SEARCHES) or quax.is_value(x)
    )


class _Scaling:
    """The maps between physical values and the numbers that the optimiser sees."""

    def __init__(
        self, tree: Any, units: tuple[Units | None, ...], scales: Any, loss_scale: Any
    ) -> None:
        self._structure = trees.flatten(tree)[1]
        self._names = trees.paths(tree, "params")
        if len(units) != len(self._names):
            raise ValueError(
                f"The optimiser was initialised with {len(units)} parameters, but got "
                f"gradients for {len(self._names)}."
            )
        self._units = units
        self._linear = [with_true_zero(ONE if unit is None else unit) for unit in units]
        sizes = trees.broadcast_prefix(scales, tree, "scales", "params")
        self._sizes = [
            _size(size, unit, f"the scale of {name}")
            for size, unit, name in zip(sizes, self._linear, self._names)
        ]
        self._loss_unit = with_true_zero(unit_in(loss_scale))
        self._loss_size = _size(loss_scale, self._loss_unit, "`loss_scale`")

    def _leaves(self, tree: Any) -> Any:
        leaves = self._structure.flatten_up_to(tree)
        return zip(leaves, self._linear, self._sizes, self._names)

    def loss(self, value: Any) -> Any:
        """The loss as a number."""
        return magnitude_in(value, self._loss_unit, "the loss") / self._loss_size

    def true_loss(self, number: Any) -> Any:
        """The reverse of `loss`."""
        return result(_times(number, self._loss_size), self._loss_unit)

    def true_gradients(self, numbers: Any) -> Any:
        """The reverse of `gradients`."""
        return self._structure.unflatten(
            result(
                _times(x, self._loss_size / size), exposed(self._loss_unit * unit**-1)
            )
            for x, unit, size, _ in self._leaves(numbers)
        )

    def parameters(self, params: Any) -> Any:
        """The parameters as numbers."""
        return self._structure.unflatten(
            _times(magnitude_in(x, unit, name), 1 / size)
            for x, unit, size, name in self._leaves(params)
        )

    def physical(self, numbers: Any) -> Any:
        """The reverse of `parameters`."""
        return self._structure.unflatten(
            _times(x, size)
            if own is None
            else labelled(converted(_times(x, size), unit, own), own)
            for (x, unit, size, _), own in zip(self._leaves(numbers), self._units)
        )

    def gradients(self, gradients: Any) -> Any:
        """Gradients in true units, as those of the scaled loss."""
        numbers = []
        for x, unit, size, name in self._leaves(gradients):
            try:
                x = magnitude_in(
                    without_entries(x, unit),
                    self._loss_unit * unit**-1,
                    f"the gradient of {name}",
                )
            except pint.DimensionalityError as error:
                error.add_note(
                    "`scaled` takes gradients in true units: use `quax_units.grad`, "
                    "not `jax.grad`, and give `loss_scale` the dimension of the loss."
                )
                raise
            numbers.append(_times(x, size / self._loss_size))
        return self._structure.unflatten(numbers)

    def updates(self, steps: Any, params: Any) -> Any:
        """The optimiser's steps, each in the unit of its parameter."""
        units = self._units
        if params is not None:
            units = _own_units(self._structure.flatten_up_to(params))
        updates = []
        for (x, unit, size, name), own in zip(self._leaves(steps), units):
            x = converted(_times(x, size), unit, (own or ONE).difference, name)
            updates.append(x if own is None else labelled(x, own))
        return self._structure.unflatten(updates)


def _own_units(leaves: list[Any]) -> tuple[Units | None, ...]:
    return tuple(unit_in(x) if isinstance(x, Quantity) else None for x in leaves)


def _size(scale: Any, unit: Units, what: str) -> Any:
    """A typical size in these units. It is 1 for a zero that has none."""
    check_linear(unit_in(scale), "scaled")
    numbers, given, needed = bare(scale), unit_in(scale), entries_of(unit).array(bool)
    if not isinstance(numbers, jax.core.Tracer):
        host = np.asarray(numbers) * entries_of(given).array(bool)
        if not np.all((np.isfinite(host) & (host > 0)) | ~needed):
            raise ValueError(
                f"A typical size is positive and finite, but {what} is {scale}."
            )
    if needed.all():
        return converted(numbers, given, unit, what)
    unit = mapped(lambda ours, theirs: ours or theirs, unit, given)
    return jnp.where(needed, converted(numbers, given, unit, what), 1)


def _times(x: Any, factor: Any) -> Any:
    """A magnitude times a factor, in the magnitude's own dtype."""
    return quax.apply(lambda x: (x * factor).astype(jnp.result_type(x)), x)
