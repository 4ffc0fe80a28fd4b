"""`equinox.error_if`, which keeps the types of the Values that pass through it.

It is a `cond` whose failing branch returns plain arrays. Joined with those as at any
other branch, a sparse array would become dense and a Quantity would refuse. So the
failing branch is rewritten to return what the passing one does.
"""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._dispatch.operation import Operation, Scope
from .._jax import equinox
from .._jax._compat import Aval, Jaxpr
from .._jax.jaxprs import prefix
from .._subprograms.joining import conform
from .._subprograms.retrace import Program, ask_about, interpret, retrace, trace
from .._subprograms.specs import OperandSpec, avals_of, build, is_custom_spec, specs_of
from .._subprograms.tangents import is_inexact
from .._values.base import typeof
from .._values.entries import wraps_one_array
from .._values.leaves import leaves_of, skeleton, struct
from .._values.value import Item, Value, has_implicit_entries


def keeping_types(
    op: Operation, passing: Program
) -> tuple[list[OperandSpec], list[Program]] | None:
    """The results and the branches of an `error_if`; `None` for any other `cond`.

    `passing` is the first branch, retraced.
    """
    if len(op.params["branches"]) != 2:
        return None
    failing = op.params["branches"][1]
    raises = equinox.find_raise(failing.jaxpr) is not None
    has_values = any(map(is_custom_spec, passing.inputs))
    if not raises and not (has_values and equinox.is_error_if()):
        return None
    outputs = list(passing.outputs)
    if not raises:
        outputs = list(map(_holding_nans, outputs, failing.out_avals))
    elif not avals_of(outputs):
        # With no result to depend on it, the error would be compiled away.
        outputs = list(map(OperandSpec.plain, failing.out_avals))
    passing = conform(passing, outputs)
    if raises and all(spec.tree is None for spec in outputs):
        as_written = retrace(op.scope, failing, passing.inputs)
        return outputs, [passing, conform(as_written, outputs)]
    fail = _raise if raises else _return_nans
    fail = functools.partial(fail, op.scope, passing, failing)
    rewritten = passing.variants.get(failing, lambda: trace(fail, passing.inputs))
    return outputs, [passing, rewritten]


def _holding_nans(spec: OperandSpec, aval: Aval) -> OperandSpec:
    """A result's spec if it has a leaf to put NaN in; else that of a plain array."""
    shows = is_custom_spec(spec) and (
        any(is_inexact(a) and a.size for a in spec.avals)
        or ask_about(spec, wraps_one_array)
    )
    return spec.knowing(None) if shows else OperandSpec.plain(aval)


def _call_back(
    scope: Scope,
    branch: Jaxpr,
    position: int,
    items: Sequence[Item],
    structs: list[jax.ShapeDtypeStruct] | None = None,
) -> list[Array]:
    """Run a branch as far as one of its callbacks, which is given any Values whole."""
    eqn = branch.jaxpr.eqns[position]
    operands = interpret(scope, prefix(branch, position, eqn.invars), items)
    specs = [spec.knowing(None) for spec in specs_of(operands)]
    callback = eqn.params["callback"]
    return jax.pure_callback(
        lambda *leaves: callback(*build(specs, leaves)),
        structs or [struct(var.aval) for var in eqn.outvars],
        *leaves_of(operands),
    )


def _raise(scope: Scope, passing: Program, failing: Jaxpr, *items: Item) -> list[Item]:
    """Call back to raise, claiming to return the passing branch's leaves."""
    position: Any = equinox.find_raise(failing.jaxpr)
    structs = list(map(struct, avals_of(passing.outputs)))
    return build(passing.outputs, _call_back(scope, failing, position, items, structs))


def _return_nans(
    scope: Scope, passing: Program, failing: Jaxpr, *items: Item
) -> list[Item]:
    """The passing branch's results with NaN in their numbers, but not their indices."""
    outs = passing(*items)
    leaves = []
    for x in outs:
        is_whole = not isinstance(x, Value) or wraps_one_array(x)
        leaves += [
            _spoilt(leaf) if is_whole or is_inexact(typeof(leaf)) else leaf
            for leaf in leaves_of([x])
        ]
    structs = list(map(skeleton, leaves))
    if (position := equinox.find_debugger(failing.jaxpr)) is not None:
        # The debugger opens only if the results depend on what it returns.
        token = _call_back(scope, failing, position, items)
        leaves = jax.pure_callback(lambda xs, *_: xs, structs, leaves, *token)
    if any(map(has_implicit_entries, outs)):
        leaves = jax.pure_callback(_refuse, structs, leaves, vmap_method="expand_dims")
    return build([spec.knowing(None) for spec in passing.outputs], leaves)


def _refuse(_: object) -> NoReturn:
    raise RuntimeError(
        "An `error_if` has failed, and cannot make the implicit zeros of a sparse "
        "array NaN. Check a dense result, such as `a @ x`, or for its own message use "
        'on_error="raise".'
    )


def _spoilt(leaf: Array) -> Array:
    """What Equinox puts in an array on failure: NaN, the largest integer, or True."""
    dtype = typeof(leaf).dtype
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.full_like(leaf, jnp.iinfo(dtype).max)
    return jnp.full_like(leaf, True if dtype == np.bool_ else np.nan)
