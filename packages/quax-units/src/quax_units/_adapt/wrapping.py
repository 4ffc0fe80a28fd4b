"""`wraps`: calling a function that is written for bare numbers."""

import functools
import inspect
from collections.abc import Callable
from fractions import Fraction
from typing import Any, TypeGuard

import jax
from pint.util import ParserHelper

import quax

from .._convert.boundary import one_for_each_dimension, with_true_zero
from .._convert.lists import UnitsLike, parse
from .._convert.magnitudes import broadcast, floating
from .._quantity.adoption import adopted_in
from .._types import Item, Magnitude, PyTree
from .._unit.logarithm import has_logarithm
from .._unit.mixed import Units
from .._unit.token import rational
from . import trees
from .numbers import with_label
from .traced_labels import Label, attach, changed, derived, label_of, strip, to_public

Spec = UnitsLike | dict[str, "Spec"] | None
"""A unit, a relation such as "=A*B", `None`, or a tuple, list or dict of those."""

_Key = int | str
"""An argument's position or its keyword."""


def wraps(
    result: Spec, arguments: Spec
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Let a function that is written for bare numbers take and return quantities.

    As pint's decorator, it converts the arguments to the units given, calls the
    function on their numbers, and labels its results. It works inside and outside
    `quax.quaxify`, and under `jit`, `vmap` and `grad`.

    Args:
        result: The result's unit, or a tuple or dict with one for each result.
        arguments: A tuple with a unit for each parameter, from the first.

    In either, a unit covers a whole pytree, a list gives an array several units, and
    `None` leaves a value as it is. `"=A"` stands for the unit of the first such
    argument that has one, with kelvin for °C, and `"=A*B**2"` for a product of those.

    Raises:
        pint.DimensionalityError: Before the function runs, if an argument has the
            wrong dimension; after, if a result that is to be labelled has a unit.

    Examples:
        >>> import jax.numpy as jnp
        >>> from quax_units import Quantity, wraps
        >>> area = wraps("=Y*X", ("=Y", "=X"))(jnp.trapezoid)
        >>> area(Quantity([1, 3], "kW"), Quantity([0, 2], "h"))
        Quantity(4., 'kW·h')
    """
    _check_specs(result, arguments)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        name = f"`{getattr(function, '__name__', type(function).__name__)}`"
        parameters = _Parameters(function, arguments, name)

        @functools.wraps(function)
        def wrapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
            given: dict[Any, PyTree] = dict(enumerate(args)) | kwargs
            given |= parameters.defaults(given)
            listed = parameters.listed(given)
            related: dict[str, list[Item]] = {}
            for key, (spec, what) in listed.items():
                _map(functools.partial(_collect, related), spec, given[key], what)
            labels = {
                symbol: changed(label_of(*candidates), _for_a_symbol)
                for symbol, candidates in related.items()
            }
            for key, (spec, what) in listed.items():
                take_off = functools.partial(_take_off, labels)
                given[key] = _map(take_off, spec, given[key], what)
            positional = [given.pop(i) for i in range(len(args))]
            out = function(*positional, **given)
            put_on = functools.partial(_put_on, labels)
            return _map(put_on, result, out, f"the result of {name}")

        return wrapped

    return decorate


class _Parameters:
    """A function's parameters, each with the spec that `wraps` has for it."""

    def __init__(
        self, function: Callable[..., Any], arguments: Spec, name: str
    ) -> None:
        try:
            found = list(inspect.signature(function).parameters.values())
        except ValueError:  # Some built-in functions have no signature.
            found = [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]
        kinds = [p.kind for p in found]
        is_open = inspect.Parameter.VAR_POSITIONAL in kinds
        if is_open:
            found = found[: kinds.index(inspect.Parameter.VAR_POSITIONAL)]
        self._found = [p for p in found if p.kind is not p.VAR_KEYWORD]
        has_several = is_open or len(self._found) > 1
        self._name, self._specs = name, [arguments]
        if isinstance(arguments, tuple) or (
            isinstance(arguments, list) and (has_several or len(arguments) == 1)
        ):
            self._specs = list(arguments)
        if len(self._specs) > len(self._found) and not is_open:
            raise TypeError(
                f"`wraps` got units for {len(self._specs)} arguments, but {name} takes "
                f"{len(self._found)}. For one array with several units, put their list "
                "in a tuple."
            )

    def defaults(self, given: dict[_Key, PyTree]) -> dict[str, PyTree]:
        """The defaults to convert. A bare one is in the function's own fixed unit."""
        return {
            p.name: p.default
            for i, (p, spec) in enumerate(zip(self._found, self._specs))
            if i not in given and p.name not in given and p.default is not p.empty
            if _is_relation(spec) or any(map(quax.is_value, _leaves(p.default)))
        }

    def listed(self, given: dict[_Key, PyTree]) -> dict[_Key, tuple[Spec, str]]:
        """By position or keyword, each argument's spec and its name for errors."""
        listed = {}
        for i, spec in enumerate(self._specs):
            name = self._found[i].name if i < len(self._found) else None
            if (key := i if i in given else name) in given:
                what = f"the argument `{name}`" if name else f"argument {i}"
                listed[key] = spec, f"{what} of {self._name}"
        return listed


def _leaves(tree: PyTree) -> list[Any]:
    return trees.flatten(adopted_in(tree))[0]


def _is_relation(spec: Spec) -> TypeGuard[str]:
    return isinstance(spec, str) and spec.lstrip().startswith("=")


@functools.cache
def _powers(relation: str) -> dict[str, Fraction]:
    """The exponent of each symbol in a relation."""
    product = ParserHelper.from_string(relation.lstrip()[1:].replace("^", "**"))
    if product.scale != 1:
        raise ValueError(f"{relation!r} must be a product of powers, as '=A*B**2' is.")
    return {symbol: rational(power) for symbol, power in product.items()}


def _symbol(spec: Spec) -> str | None:
    """The symbol that a spec such as "=A" defines."""
    powers = _powers(spec) if _is_relation(spec) else {}
    return next(iter(powers)) if list(powers.values()) == [1] else None


def _check_specs(result: Spec, arguments: Spec) -> None:
    """Raise for a unit that does not exist, and for a symbol that nothing defines."""
    defined = set(map(_symbol, jax.tree.leaves(arguments)))
    for spec in jax.tree.leaves((result, arguments)):
        if not _is_relation(spec):
            parse(spec, ())
        elif missing := sorted(_powers(spec).keys() - defined):
            raise ValueError(
                f"{spec!r} needs an argument whose unit is given as '={missing[0]}'."
            )


def _map(
    fn: Callable[[Any, Item, str], Item | None], spec: Spec, value: PyTree, what: str
) -> PyTree:
    """Apply `fn(spec, leaf, what)` to each leaf of a value that has a spec."""
    if spec is None:
        return value
    is_sequence = isinstance(value, list | tuple)
    if isinstance(spec, dict):
        if not isinstance(value, dict) or value.keys() != spec.keys():
            raise TypeError(f"`wraps` needs {what} to be a dict with keys {[*spec]}.")
        return {k: _map(fn, spec[k], x, f"{k!r} in {what}") for k, x in value.items()}
    if isinstance(spec, tuple) or (isinstance(spec, list) and is_sequence):
        if not is_sequence or len(value) != len(spec):
            raise TypeError(
                f"`wraps` needs {what} to be a sequence of {len(spec)}, for {spec}."
            )
        parts = zip(spec, value)
        new = [_map(fn, s, x, f"part {i} of {what}") for i, (s, x) in enumerate(parts)]
        return jax.tree.structure(value, lambda x: x is not value).unflatten(new)
    leaves, structure = trees.flatten(adopted_in(value))
    return structure.unflatten([fn(spec, x, what) for x in leaves])


def _collect(related: dict[str, list[Item]], spec: Spec, x: Item, _: str) -> None:
    if (symbol := _symbol(spec)) is not None:
        related.setdefault(symbol, []).append(x)


def _for_a_symbol(label: Units) -> Units:
    """The units in which the function can add and compare an argument's entries."""
    if has_logarithm(label):
        return label
    return one_for_each_dimension(with_true_zero(label))


def _related(labels: dict[str, Label], relation: str, what: str) -> Label:
    if missing := sorted(_powers(relation).keys() - labels.keys()):
        raise TypeError(
            f"The unit of {what} is {relation!r}, but this call gave no array for "
            f"'={missing[0]}'."
        )
    if (symbol := _symbol(relation)) is not None:
        return labels[symbol]
    return derived(*((labels[s], power) for s, power in _powers(relation).items()))


def _take_off(
    labels: dict[str, Label], spec: UnitsLike, x: Item, what: str
) -> Magnitude:
    if _is_relation(spec):
        return strip(x, _related(labels, spec, what), what)
    return strip(*with_label(x, spec), what)


def _put_on(labels: dict[str, Label], spec: UnitsLike, x: Any, what: str) -> Item:
    x = x if quax.is_value(x) else floating(x)
    if _is_relation(spec):
        return to_public(attach(x, _related(labels, spec, what), what))
    label, shape = parse(spec, x.shape)
    return attach(broadcast(x, shape), label, what)
