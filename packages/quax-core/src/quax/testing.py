"""Check a Value type against its own dense form, under every transformation."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from ._jax._compat import PyTree
from ._quaxify import quaxify
from ._values.array_value import ArrayValue
from ._values.base import is_value, materialise
from ._values.refusal import attempt
from ._values.value import Value

__all__ = ["check_value"]

Function = Callable[[Any], Any]
Check = tuple[str, Callable[[], tuple[Any, Any]]]


@jax.custom_jvp
def _forward_rule(x: jax.Array) -> jax.Array:
    return x


_forward_rule.defjvp(lambda xs, ts: (xs[0], ts[0] + ts[0]))


@jax.custom_vjp
def _backward_rule(x: jax.Array) -> jax.Array:
    return x


_backward_rule.defvjp(lambda x: (x, None), lambda _, g: (g + g,))


def _while(x: jax.Array) -> jax.Array:
    step = lambda state: (state[0] + 1, state[1] + x)
    return lax.while_loop(lambda state: state[0] < 2, step, (0, x))[1]


def _operations(value: ArrayValue) -> dict[str, Function]:
    """Operations that mean something for any array, with or without units."""
    operations: dict[str, Function] = {
        "identity": lambda x: x,
        "x + x": lambda x: x + x,
        "2 * x": lambda x: 2 * x,
        "-x": lambda x: -x,
        "sum": jnp.sum,
    }
    if value.ndim and value.size:
        operations["x.T"] = lambda x: x.T
        operations["x[0]"] = lambda x: x[0]
        operations["x @ v"] = lambda x: x @ _weights(x.shape[-1:], x.dtype)
    return operations


def _control_flow(value: ArrayValue) -> dict[str, Function]:
    programs: dict[str, Function] = {
        "cond": lambda x: lax.cond(jnp.array(False), lambda: x, lambda: x + x),
        "while_loop": _while,
        "scan carry and ys": lambda x: lax.scan(lambda c, _: (c + x, c), x, length=2),
        "checkpoint": jax.checkpoint(lambda x: x + x),
        "stop_gradient": lambda x: x + lax.stop_gradient(x),
        "custom_jvp": _forward_rule,
        "custom_vjp": _backward_rule,
    }
    if value.ndim and value.size:
        programs["scan xs"] = lambda x: lax.map(lambda row: row + row, x)
    return programs


def _weights(shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).uniform(1, 3, shape), dtype)


def _checks(
    value: ArrayValue, name: str, fn: Function, dense: Function, transforms: bool
) -> Iterator[Check]:
    """Named comparisons of `fn` on the Value with `fn` on its dense form."""
    leaves, rest = eqx.partition(value, eqx.is_inexact_array)

    def flat(tree: PyTree) -> list[Array]:
        parts = jax.tree.leaves(tree, is_leaf=is_value)
        return [dense(x) if is_value(x) else x for x in parts]

    def both(outer: Function, inner: Function = lambda f: f) -> Callable[[], Any]:
        ours = lambda part: flat(quaxify(inner(fn))(eqx.combine(part, rest)))
        theirs = lambda part: flat(inner(fn)(dense(eqx.combine(part, rest))))
        return lambda: (outer(ours)(leaves), outer(theirs)(leaves))

    def loss(f: Function) -> Function:
        return lambda x: sum(
            jnp.sum(jnp.real(y) * _weights(y.shape, float)) for y in f(x)
        )

    yield name, both(lambda f: f)
    yield f"{name}, jit outside", both(jax.jit)
    if transforms:
        yield f"{name}, jit inside", both(lambda f: f, jax.jit)
        stacked = lambda f: lambda x: jax.vmap(f)(jnp.broadcast_to(x, (2, *x.shape)))
        yield f"{name}, vmap inside", both(lambda f: f, stacked)
    if not jax.tree.leaves(leaves) or not jnp.issubdtype(value.dtype, jnp.inexact):
        return
    if name != "while_loop":
        yield f"{name}, grad outside", both(lambda f: jax.jit(jax.grad(loss(f))))
    if name != "custom_vjp":
        along = jax.tree.map(lambda x: _weights(x.shape, x.dtype), leaves)
        yield (
            f"{name}, jvp outside",
            both(lambda f: lambda x: jax.jvp(f, (x,), (along,))),
        )
    if transforms:
        batch = lambda x: jax.tree.map(lambda y: jnp.stack([y, y / 2]), x)
        yield f"{name}, vmap outside", both(lambda f: lambda x: jax.vmap(f)(batch(x)))


def check_value(
    value: ArrayValue,
    functions: Iterable[Function] | Mapping[str, Function] | None = None,
    *,
    dense: Callable[[Value], Any] = materialise,
    tolerance: float = 1e-4,
) -> None:
    """Assert that a Value behaves as its dense form does.

    Runs each function under `jit`, `vmap`, `grad` and `jvp`, and passes the value
    through branches, loops, `checkpoint` and custom derivative rules. That catches
    a wrong rule, a wrong hook, and a type for which the default hooks are wrong.

    Args:
        value: An example, with unequal non-zero entries.
        functions: Functions of one array that exercise the type's rules. By
            default a few sums, scalings, slices and products. Control flow is
            always checked, and uses only `x + x`.
        dense: Gives a Value's plain array. A type that refuses to materialise
            needs this; a check that ends in its refusal is then skipped, and printed.
        tolerance: The relative and absolute error allowed.

    Raises:
        AssertionError: Listing each check that failed; or if the type refused every
            function, so that nothing was checked.

    Examples:
        >>> import jax.numpy as jnp, quax.testing
        >>> from quax.examples.zero import Zero
        >>> quax.testing.check_value(Zero((2, 3), jnp.float32), [jnp.negative])
    """
    if not isinstance(value, ArrayValue):
        raise TypeError(
            f"`check_value` takes an ArrayValue, not {type(value).__name__}."
        )
    named = _operations(value) if functions is None else _named(functions)
    array = dense(value)
    if (array.shape, array.dtype) != (value.shape, value.dtype):
        raise AssertionError(
            f"{type(value).__name__} has aval {value.aval().str_short()}, but its "
            f"dense form is {jax.typeof(array).str_short()}."
        )
    failures, compared = [], set()
    for programs, transforms in ((named, True), (_control_flow(value), False)):
        for name, fn in programs.items():
            for label, compare in _checks(value, name, fn, dense, transforms):
                problem = _problem(compare, value, tolerance)
                if isinstance(problem, Exception):
                    print(f"Skipped {label}: {type(problem).__name__}: {problem}")
                else:
                    compared.add(name)
                    failures += [f"  {label}: {problem}"] if problem else []
    # Any type can be passed along unchanged, so that shows nothing.
    idle = {name for name in compared & set(named) if named[name](array) is array}
    if compared.isdisjoint(set(named) - idle or {"cond"}):
        raise AssertionError(
            f"Nothing was checked: {type(value).__name__} refused every function, as "
            "it has no rule for them. Register rules, and pass `functions` that use "
            "them."
        )
    if failures:
        raise AssertionError(
            f"{type(value).__name__} differs from its dense form:\n"
            + "\n".join(failures)
            + "\nIf only custom_jvp and custom_vjp fail, see `to_tangent` and "
            "`from_tangent`. If only scan fails, see `leaf_axes` and `with_shape`."
        )


def _named(functions: Any) -> Mapping[str, Function]:
    if isinstance(functions, Mapping):
        return functions
    return {f"{i}: {getattr(f, '__name__', f)}": f for i, f in enumerate(functions)}


def _problem(
    compare: Callable[[], PyTree], value: Value, tolerance: float
) -> str | Exception | None:
    """What went wrong in one check, or the type's refusal to take part in it."""
    try:
        # An accelerator's default would round the two sides differently.
        with jax.default_matmul_precision("highest"):
            ours, theirs = map(jax.tree.leaves, compare())
    except Exception as error:  # `check_value` prints or raises each one, by name.
        refused = _is_refusal(error, value)
        return error if refused else f"raised {type(error).__name__}: {error}"
    for got, wanted in zip(ours, theirs, strict=True):
        if np.shape(got) != np.shape(wanted):
            return f"expected shape {np.shape(wanted)}, got {np.shape(got)}"
        if not np.allclose(got, wanted, tolerance, tolerance, equal_nan=True):
            return f"off by up to {np.max(np.abs(np.asarray(got) - wanted)):.3g}"
    return None


def _is_refusal(error: Exception, value: Value) -> bool:
    """Whether an error is the one that this value's `materialise` raises."""
    _, refusal = attempt(lambda: materialise(value))
    return type(error) is type(refusal) and str(error) == str(refusal)
