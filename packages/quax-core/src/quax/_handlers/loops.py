"""`scan` and `while_loop`."""

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._constants.zeros import NO, Zeros, note_zeros, of_results, zeros_of
from .._dispatch.operation import Operation, dense, handles, predicate
from .._jax import _compat
from .._jax._compat import Jaxpr, ShapedArray
from .._subprograms.axes import axes_of, is_batched, reshaped_spec, stacked_spec
from .._subprograms.joining import conform
from .._subprograms.retrace import ask_about, retrace
from .._subprograms.specs import OperandSpec, build, is_custom_spec, specs_of, split
from .._values.base import typeof
from .._values.leaves import leaves_of
from .._values.value import Item, Value, needing_hook
from .carries import Found, Loop, find_carries

_MOST_FOLLOWED = 2**12
"""A larger constant is not kept alive just to follow its zeros out of a scan."""


@handles("while", always=True)
def while_loop(op: Operation) -> list[Item]:
    test, step = op.params["cond_jaxpr"], op.params["body_jaxpr"]
    counts = op.params["cond_nconsts"], op.params["body_nconsts"]
    test_consts, step_consts, initial = split(op.items, *counts)
    (verdict,) = test.out_avals

    def allowed(spec: OperandSpec) -> bool:
        # Under `vmap` the loop selects on each leaf's leading axes.
        n_axes = verdict.ndim
        return n_axes == 0 or ask_about(spec, lambda x: is_batched(x, n_axes))

    loop = Loop("while_loop", op.scope, step, step_consts, initial, allowed=allowed)
    initial, specs, body = find_carries(loop)
    body = conform(body, specs)
    cond = retrace(op.scope, test, [*specs_of(test_consts), *specs], test_consts)
    if cond.outputs[0].tree is not None:
        cond = cond.then("predicate", lambda outs: [predicate(outs[0], verdict)])
    test_leaves = [*cond.consts, *leaves_of(test_consts)]
    step_leaves = [*body.consts, *leaves_of(step_consts)]
    leaves = op.bind(
        *test_leaves,
        *step_leaves,
        *leaves_of(initial),
        cond_jaxpr=cond.jaxpr,
        body_jaxpr=body.jaxpr,
        cond_nconsts=len(test_leaves),
        body_nconsts=len(step_leaves),
    )
    return build(specs, leaves)


@dataclasses.dataclass(frozen=True)
class _Sliced:
    """One of a scan's `xs`.

    Attributes:
        spec: The spec of one slice.
        leaves: Each with the scanned axis first, unless it is shared.
        shared: Which leaves every slice has whole.
    """

    spec: OperandSpec
    leaves: list[Array]
    shared: list[bool]


def _slice(x: Item, aval: ShapedArray, slice_aval: ShapedArray) -> _Sliced:
    if isinstance(x, Value) and (axes := axes_of(x, 0)) is not None:
        leaves = [
            jnp.moveaxis(leaf, axis, 0) if axis else leaf
            for leaf, axis in zip(leaves_of([x]), axes)
        ]
        avals = [
            t if axis is None else _compat.sliced_aval(aval.shape[0], t)
            for t, axis in zip(map(typeof, leaves), axes)
        ]
        if spec := reshaped_spec(OperandSpec.of(x), avals, slice_aval.shape):
            return _Sliced(spec, leaves, [axis is None for axis in axes])
    with needing_hook(x, "`leaf_axes` and `with_shape`", "a scan's `xs`"):
        array = dense(x, aval)
    return _Sliced(
        OperandSpec.plain(slice_aval, OperandSpec.of(array).fact), [array], [False]
    )


@handles("scan", always=True)
def scan(op: Operation) -> list[Item]:
    step, length = op.params["jaxpr"], op.params["length"]
    num_consts, num_carry = _compat.scan_counts(op.params)
    consts, initial, stacked_xs = split(op.items, num_consts, num_carry)
    start = num_consts + num_carry
    xs = list(map(_slice, stacked_xs, op.avals[start:], step.in_avals[start:]))
    slices = [x.spec for x in xs]

    def find(slices: list[OperandSpec]) -> Found:
        return find_carries(Loop("scan", op.scope, step, consts, initial, slices))

    try:
        initial, specs, body = find(slices)
    except TypeError:
        # `grad` may stack a matrix such as [[1, dt], [0, 1]] for the backward loop.
        zeros = map(_zeros_of_every_slice, stacked_xs)
        informed = list(map(OperandSpec.with_zeros, slices, zeros))
        if all(spec.zeros is None for spec in informed):
            raise
        initial, specs, body = find(informed)
    ys, stacks = [], []
    for spec, aval in zip(body.outputs[num_carry:], step.out_avals[num_carry:]):
        stacked = stacked_spec(spec, length) if is_custom_spec(spec) else None
        ys.append(spec if stacked else OperandSpec.plain(aval, spec.fact))
        stacks.append(stacked or ys[-1])
    body = conform(body, [*specs, *ys])

    # Leaves that all slices share go to the front, as constants.
    fixed, carried = [*body.consts, *leaves_of(consts)], leaves_of(initial)
    pairs = [pair for x in xs for pair in zip(x.leaves, x.shared)]
    shared = [leaf for leaf, flag in pairs if flag]
    jaxpr = body.jaxpr
    if shared:
        mask = [False] * (len(fixed) + len(carried)) + [flag for _, flag in pairs]
        jaxpr = _compat.move_to_front(jaxpr, mask)
    params = _compat.scan_params(op.params, jaxpr, len(shared + fixed), len(carried))
    scanned = [leaf for leaf, flag in pairs if not flag]
    leaves = op.bind(*shared, *fixed, *carried, *scanned, **params)
    outs = build([*specs, *stacks], leaves)
    _note_zeros_of_ys(step, consts, outs[num_carry:])
    return outs


def _note_zeros_of_ys(step: Jaxpr, consts: Sequence[Item], ys: Sequence[Item]) -> None:
    """Record the zeros that a scan's body returns whatever its carry and its `xs`."""
    given = [zeros_of(x, _MOST_FOLLOWED, reads=False) for x in consts]
    given += [NO] * (len(step.in_avals) - len(consts))
    recipes = [None] * len(given)
    results = functools.cache(lambda: of_results(step, given, recipes))
    for i, y in enumerate(ys, start=len(step.out_avals) - len(ys)):
        note_zeros(y, Zeros(lambda data, *_, i=i: results()[i].evaluate(data), given))


def _zeros_of_every_slice(x: Item) -> Zeros:
    shape = typeof(x).shape
    return Zeros(lambda _, mask: np.broadcast_to(mask, shape).all(0), [zeros_of(x)])
