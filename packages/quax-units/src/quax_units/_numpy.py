"""NumPy's functions on a Quantity, by way of `jax.numpy`'s."""

import inspect
import itertools
import operator
import traceback
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import quax

_OPERATORS: dict[Any, str] = {
    np.add: "add", np.subtract: "sub", np.multiply: "mul", np.true_divide: "truediv",
    np.matmul: "matmul",
}  # fmt: skip
READERS: dict[str, Callable[[Any], np.ndarray]] = {}
"""By package name, how `np.asarray` converts a Quantity when that package calls it."""


def _counterpart(function: Any) -> Callable[..., Any] | None:
    """The function of the same name in `jax.numpy`, `linalg` or `fft`."""
    path = (getattr(function, "__module__", None) or "numpy").split(".")
    owner = getattr(jnp, path[1]) if path[1:2] in (["linalg"], ["fft"]) else jnp
    found = getattr(owner, function.__name__, None) if path[0] == "numpy" else None
    return None if found is function else found


def apply_ufunc(ours: Any, ufunc: Any, method: str, inputs: Any, kwargs: Any) -> Any:
    """`__array_ufunc__`."""
    if "out" in kwargs:
        raise TypeError(
            f"`np.{ufunc.__name__}` cannot write a Quantity into an array, which has "
            "no unit. Use its result instead: `a = a + q`, not `a += q`."
        )
    if method == "__call__" and ufunc in _OPERATORS and not kwargs:
        name, is_left = _OPERATORS[ufunc], inputs[0] is ours
        return getattr(ours, f"__{'' if is_left else 'r'}{name}__")(inputs[is_left])
    if not hasattr(found := _counterpart(ufunc), method) or method == "at":
        return NotImplemented
    return quax.quaxify(operator.attrgetter(method)(found))(
        *map(_as_operand, inputs), **kwargs
    )


def apply_function(function: Any, args: Any, kwargs: Any, only_ours: bool) -> Any:
    """`__array_function__`: run the function's namesake in `jax.numpy`.

    If there is none that takes these arguments, NumPy's own runs. It calls `__array__`,
    which refuses to lose a unit.
    """
    found, original = _counterpart(function), getattr(function, "_implementation", None)
    if found and _takes(found, args, kwargs):
        return quax.quaxify(found)(*map(_as_operand, args), **kwargs)
    return original(*args, **kwargs) if only_ours and original else NotImplemented


def _takes(function: Any, args: Any, kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _as_operand(x: Any) -> Any:
    """NumPy takes a list of numbers for an array, where JAX does not."""
    is_numbers = type(x) is list and all(
        map(np.isscalar, jax.tree.leaves(x, quax.is_value))
    )
    return np.array(x) if is_numbers else x


def as_array(x: Any, dtype: Any, copy: bool | None) -> np.ndarray:
    """`__array__`: a number, or an angle in radians. Any other unit is refused."""
    package = _caller()
    if package in READERS and dtype in (None, object):
        return READERS[package](x)
    if package == "astropy" and not x._unit.is_number:
        # It would put its own unit on the bare numbers, so 1.57 rad could become 1.57°.
        raise TypeError(
            "astropy would read this Quantity as bare numbers. Use `.to_astropy()`."
        )
    return np.array(x.materialise(), dtype=dtype, copy=copy)


def _caller() -> str | None:
    """The package that has asked NumPy for an array."""
    for frame, _ in itertools.islice(traceback.walk_stack(inspect.currentframe()), 12):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("equinox", "numpy", "quax", "quax_units"):
            return package
    return None
