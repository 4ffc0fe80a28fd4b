"""NumPy's functions on a Quantity, by way of `jax.numpy`'s.

Where the two libraries differ, in a default or in the order of parameters, a call of
`np.f` means what NumPy means.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import quax

from .._convert.magnitudes import is_concrete
from .._types import Item
from .._unit.errors import only_unit
from .value import Quantity, bare, label_in, labelled

_OPERATORS: dict[np.ufunc, str] = {
    np.add: "add", np.subtract: "sub", np.multiply: "mul", np.true_divide: "truediv",
    np.matmul: "matmul",
}  # fmt: skip


def _counterpart(function: Callable[..., Any]) -> Callable[..., Any] | None:
    """The function of the same name in `jax.numpy`, `linalg` or `fft`."""
    path = (getattr(function, "__module__", None) or "numpy").split(".")
    owner = getattr(jnp, path[1]) if path[1:2] in (["linalg"], ["fft"]) else jnp
    found = getattr(owner, function.__name__, None) if path[0] == "numpy" else None
    return None if found is function else found


def apply_ufunc(
    ours: Quantity,
    ufunc: np.ufunc,
    method: str,
    inputs: Sequence[object],
    kwargs: dict[str, object],
) -> Any:
    """`__array_ufunc__`."""
    if "out" in kwargs:
        raise TypeError(
            f"`np.{ufunc.__name__}` cannot write a Quantity into an array, which has "
            "no unit. Use its result instead: `a = a + q`, not `a += q`."
        )
    if method == "__call__" and ufunc in _OPERATORS and not kwargs:
        name, (left, right) = _OPERATORS[ufunc], inputs
        if left is ours:
            return getattr(ours, f"__{name}__")(right)
        return getattr(ours, f"__r{name}__")(left)
    found = _counterpart(ufunc)
    if not hasattr(found, method) or method == "at":
        return NotImplemented
    return quax.quaxify(getattr(found, method))(*map(_as_operand, inputs), **kwargs)


def apply_function(
    function: Callable[..., Any],
    args: Sequence[object],
    kwargs: dict[str, object],
    only_ours: bool,
) -> Any:
    """`__array_function__`: run the function's namesake in `jax.numpy`.

    If there is none that takes these arguments, NumPy's own runs. It calls `__array__`,
    which refuses to lose a unit.
    """
    if function in _ON_HOST:
        return _ON_HOST[function](*args, **kwargs)
    if found := _counterpart(function):
        positional, named = _translated(function, found, args, kwargs)
        if _takes(found, positional, named):
            if function in _CHECKED_BY_NUMPY:
                _run_on_numbers(function, args, kwargs)
            found = _AS_IN_NUMPY.get(function, found)
            return quax.quaxify(found)(*map(_as_operand, positional), **named)
    original = getattr(function, "_implementation", None)
    return original(*args, **kwargs) if only_ours and original else NotImplemented


def _translated(
    function: Callable[..., Any],
    found: Callable[..., Any],
    args: Sequence[object],
    kwargs: dict[str, object],
) -> tuple[Sequence[object], dict[str, object]]:
    """Pass arguments by name from the first that JAX has in another place.

    For example, `histogram` has `density` and `weights` the other way round.
    """
    theirs, ours = _positional_names(function), _positional_names(found)
    if function is np.clip:  # The bounds have other names, in the same places.
        return args, {key.removeprefix("a_"): x for key, x in kwargs.items()}
    for i in range(1, min(len(args), len(theirs), len(ours))):
        if theirs[i] != ours[i]:
            moved = dict(zip(theirs[i:], map(_as_operand, args[i:])))
            # `out=None` is NumPy's default, and some of JAX's functions have no `out`.
            if "out" in moved and moved["out"] is None:
                del moved["out"]
            return args[:i], moved | kwargs
    return args, kwargs


@functools.cache
def _positional_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


def _takes(
    function: Callable[..., Any], args: Sequence[object], kwargs: dict[str, object]
) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _as_operand(x: object) -> object:
    """NumPy takes a list of numbers for an array, where JAX does not."""
    is_numbers = type(x) is list and all(
        map(np.isscalar, jax.tree.leaves(x, quax.is_value))
    )
    return np.array(x) if is_numbers else x


def _cholesky(a: jax.Array, *, upper: bool = False) -> jax.Array:
    # JAX reads the lower triangle, whichever factor it returns.
    a = jnp.conj(a.mT) if upper else a
    return jnp.linalg.cholesky(a, upper=upper, symmetrize_input=False)


def _nan_to_num(
    x: jax.Array, copy: bool = True, *args: Any, **kwargs: Any
) -> jax.Array:
    if not copy:
        raise TypeError(
            "A Quantity cannot be changed in place. Write `x = np.nan_to_num(x)`."
        )
    return jnp.nan_to_num(x, copy, *args, **kwargs)


# JAX's functions with NumPy's defaults. NumPy reads one triangle of a symmetric matrix,
# where JAX averages the two.
_AS_IN_NUMPY: dict[object, Callable[..., Any]] = {
    np.linalg.cholesky: _cholesky,
    np.linalg.eigh: functools.partial(jnp.linalg.eigh, symmetrize_input=False),
    np.linalg.eigvalsh: functools.partial(jnp.linalg.eigvalsh, symmetrize_input=False),
    np.nan_to_num: _nan_to_num,
    np.polydiv: functools.partial(jnp.polydiv, trim_leading_zeros=True),
    np.polymul: functools.partial(jnp.polymul, trim_leading_zeros=True),
}

# These raise in NumPy for some values, such as an index that is out of range or a
# singular matrix. JAX cannot, and returns a NaN or a nearby entry instead.
_CHECKED_BY_NUMPY = {
    np.average, np.delete, np.digitize, np.histogram, np.insert, np.nanargmax,
    np.nanargmin, np.nanpercentile, np.nanquantile, np.percentile, np.quantile, np.take,
    np.take_along_axis, np.linalg.cholesky, np.linalg.inv, np.linalg.solve,
    np.linalg.tensorinv, np.linalg.tensorsolve,
}  # fmt: skip


def _run_on_numbers(
    function: Callable[..., Any], args: Sequence[object], kwargs: dict[str, object]
) -> None:
    """Let NumPy raise what it would for these magnitudes, unless they are traced."""
    leaves, structure = jax.tree.flatten((args, kwargs), quax.is_value)
    numbers = [bare(leaf) for leaf in leaves]
    if all(is_concrete(x) for x in numbers if isinstance(x, jax.Array | quax.Value)):
        numbers = [np.asarray(x) if isinstance(x, jax.Array) else x for x in numbers]
        args, kwargs = structure.unflatten(numbers)
        function(*args, **kwargs)


def _numbers_and_unit(x: object, what: str) -> tuple[np.ndarray, Any]:
    """A NumPy array, and the Quantity or 1 that multiplies it to give `x`."""
    if not isinstance(x, Quantity):
        return np.asarray(x), 1
    return np.asarray(x.magnitude), labelled(
        jnp.asarray(1.0), only_unit(label_in(x), what)
    )


def _pinv(a: object, *args: Any, **kwargs: Any) -> Item:
    numbers, unit = _numbers_and_unit(a, "np.linalg.pinv")
    return np.linalg.pinv(numbers, *args, **kwargs) / unit


def _lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple[Item, ...]:
    a, a_unit = _numbers_and_unit(a, "np.linalg.lstsq")
    b, b_unit = _numbers_and_unit(b, "np.linalg.lstsq")
    x, residuals, rank, singular_values = np.linalg.lstsq(a, b, rcond)
    return x * (b_unit / a_unit), residuals * b_unit**2, rank, singular_values * a_unit


# NumPy works these out in float64, and so keeps singular values that JAX would drop.
_ON_HOST: dict[object, Callable[..., Any]] = {
    np.linalg.lstsq: _lstsq,
    np.linalg.pinv: _pinv,
}
