"""A Quantity's operators, and NumPy's functions on it. Importing this adds them."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

import quax

from .._convert.magnitudes import floating
from .._foreign.read import is_foreign_unit, read_unit
from .._types import Item, PyTree
from . import eager, numpy_functions
from .adoption import adopted_if_foreign, adopted_in
from .value import Quantity, bare, label_in, labelled, result


def _operand(x: object) -> object:
    if isinstance(x, float | int | jax.Array):
        return x
    if is_foreign_unit(x):
        factor, unit = read_unit(x)
        return labelled(floating(factor), unit)
    return adopted_if_foreign(x)


def _operator(
    name: str, shortcut: eager.Shortcut | None = None
) -> Callable[[Quantity, object], Item]:
    """One of Quax's operators, taking other libraries' quantities and units too."""
    general = getattr(quax.Operators, f"__{name}__")

    @functools.wraps(general)
    def operator(self: Quantity, other: object) -> Item:
        if type(other) is not Quantity:
            other = _operand(other)
        if shortcut is None or quax.is_lifting(self):
            return general(self, other)
        out = shortcut(self.magnitude, self._unit, bare(other), label_in(other))
        return general(self, other) if out is None else result(*out)

    return operator


def _ufunc(
    self: Quantity, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object
) -> Any:
    inputs = tuple(map(adopted_if_foreign, inputs))
    return numpy_functions.apply_ufunc(self, ufunc, method, inputs, kwargs)


def _function(
    _: Quantity,
    function: Callable[..., Any],
    types: Iterable[type],
    args: PyTree,
    kwargs: PyTree,
) -> Any:
    only_ours = set(types) <= {Quantity, np.ndarray}
    return numpy_functions.apply_function(
        function, adopted_in(args), adopted_in(kwargs), only_ours
    )


_SHORTCUTS = {
    "add": eager.add, "sub": eager.subtract, "mul": eager.multiply,
    "rmul": eager.multiply, "truediv": eager.divide,
}  # fmt: skip
_OTHERS = (
    "divmod", "rdivmod", "radd", "rsub", "rtruediv", "floordiv", "rfloordiv", "mod",
    "rmod", "pow", "rpow", "matmul", "rmatmul", "eq", "ne", "lt", "le", "gt", "ge",
)  # fmt: skip
_METHODS = {"array_ufunc": _ufunc, "array_function": _function} | {
    name: _operator(name, _SHORTCUTS.get(name)) for name in (*_SHORTCUTS, *_OTHERS)
}
for _name, _method in _METHODS.items():
    setattr(Quantity, f"__{_name}__", _method)
