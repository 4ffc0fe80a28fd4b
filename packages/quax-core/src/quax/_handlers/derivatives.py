"""`custom_jvp` and `custom_vjp`, for differentiation outside `quaxify`."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import Array

from .._constants.facts import fact_of, is_constant, remember
from .._constants.lazy import allocated, is_custom
from .._dispatch.deferral import stays_deferred
from .._dispatch.operation import Operation, TypedResults, handles
from .._dispatch.run import Flat, run
from .._errors import as_operation
from .._jax import _compat, equinox
from .._jax._compat import Aval, PyTree, SymbolicZero
from .._subprograms.specs import (
    OperandSpec,
    build,
    group,
    is_custom_spec,
    specs_of,
    split,
)
from .._subprograms.tangents import Boundary, Tangent, to_tangent
from .._values.base import typeof
from .._values.leaves import leaves_of
from .._values.value import Item, Value
from .pullback.backward import Backward, backward_on_leaves, leaf_cotangents
from .pullback.unstored import refuse_if_read_everywhere

Forward = Callable[
    [Sequence[Item], Sequence[bool]], tuple[Sequence[Item], Sequence[Item]]
]
"""A forward rule: from primals, and which are perturbed, to residuals and outputs."""


def on_leaves(boundary: Boundary, fn: Flat, name: str) -> Callable[..., list[Array]]:
    """A function of the boundary's inputs as a function of their leaves."""
    return as_operation(name, lambda *leaves: boundary.call(fn, leaves))


def differentiable(items: Sequence[Item]) -> list[Item]:
    """Allocate the lazy broadcasts that may have a tangent, such as one of `0 * x`."""
    return [x if is_constant(fact_of(x)) else allocated(x) for x in items]


@handles("custom_jvp_call", always=True)
def custom_jvp_call(op: Operation) -> TypedResults:
    (fun, jvp), items = op.params["functions"], differentiable(op.items)
    defer, name = stays_deferred(items), fun.debug_info.func_name
    symbolic, faithful = op.params["symbolic_zeros"], equinox.has_true_derivative()
    boundary = Boundary(op.scope, items, op.avals, defer=defer, faithful=faithful)
    flat_function, flat_rule = map(_compat.call_afresh, (fun, jvp))
    function = jax.custom_jvp(on_leaves(boundary, flat_function, name))

    def rule(leaves: Sequence[Array], tangents: Sequence[Tangent]) -> PyTree:
        outs, tangents = boundary.push_forward(
            flat_rule,
            leaves,
            tangents,
            symbolic=symbolic,
            function=flat_function if defer else None,
        )
        return outs, [
            SymbolicZero(typeof(out).to_tangent_aval()) if t is None else t
            for out, t in zip(outs, tangents)
        ]

    function.defjvp(as_operation(name, rule), symbolic_zeros=True)
    outs = boundary.results(function(*leaves_of(items)))
    return TypedResults(outs, boundary.out_avals or ())


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Saved:
    """The static part of what the forward pass leaves for the backward pass.

    Attributes:
        specs: Of the rule's residuals, then of the inputs and outputs that are Values.
        avals: The types that the program gave the rule's residuals.
        perturbed: Which inputs need a cotangent.
    """

    specs: tuple[OperandSpec, ...]
    avals: tuple[Aval | None, ...]
    perturbed: tuple[bool, ...]


class _Placeholder:
    """Stands for a plain primal in the backward pass, which needs only its fact."""


def _primals(specs: Sequence[OperandSpec], values: Iterator[Value]) -> list[Any]:
    """The saved Values in their places, with a placeholder for each plain array."""
    return [
        next(values) if is_custom_spec(spec) else remember(_Placeholder(), spec.fact)
        for spec in specs
    ]


def with_vjp(
    boundary: Boundary,
    name: str,
    fun: Flat,
    forward: Forward,
    backward: Backward,
    *,
    symbolic: bool,
) -> Callable[..., list[Array]]:
    """A `custom_vjp` function of leaves, from flat rules on disguised values."""
    scope, inputs = boundary.scope, boundary.inputs

    def fwd(
        *args: jax.custom_derivatives.CustomVJPPrimal,
    ) -> tuple[list[Array], tuple[list[Array], _Saved]]:
        perturbed = tuple(any(x.perturbed for x in xs) for xs in group(inputs, args))
        primals = build(inputs, [x.value for x in args])
        n_residuals = 0

        def flat(*disguised: Array) -> list[Item]:
            nonlocal n_residuals
            residuals, outs = forward(disguised, perturbed)
            n_residuals = len(residuals)
            return [*residuals, *outs]

        results, avals = run(scope, flat, primals, boundary.avals)
        residuals, outs = split(results, n_residuals)
        avals, out_avals = split(avals, n_residuals)
        outs = boundary.leave(outs, out_avals)
        saved = [*residuals, *filter(is_custom, [*primals, *outs])]
        static = _Saved(specs_of(saved), tuple(avals), perturbed)
        return leaves_of(outs), (leaves_of(saved), static)

    def bwd(
        saved: tuple[list[Array], _Saved], cts: Sequence[Tangent]
    ) -> tuple[tuple[Array | None, ...], object]:
        leaves, static = saved
        residuals, values = split(build(static.specs, leaves), len(static.avals))
        values = iter(values)
        primals, outs = _primals(inputs, values), _primals(boundary.outputs, values)
        out_avals = boundary.out_avals or ()
        translated = [
            to_tangent(out, aval, part, symbolic=symbolic, cotangent=True)
            for out, aval, part in zip(outs, out_avals, group(boundary.outputs, cts))
        ]
        types = [*static.avals, *(aval.to_tangent_aval() for aval in out_avals)]
        wanted = [
            primal if needed and not is_constant(spec.fact) else None
            for primal, spec, needed in zip(primals, inputs, static.perturbed)
        ]
        items = [*residuals, *translated]
        results, log = backward_on_leaves(scope, backward, items, types, wanted)
        if not boundary.faithful:
            refuse_if_read_everywhere(
                scope, name, backward, items, types, wanted, len(residuals)
            )
        cts_in = []
        for primal, spec, ct in zip(wanted, inputs, results):
            zeros = [None] * len(spec.avals)
            cts_in += zeros if primal is None else leaf_cotangents(primal, ct)
        return tuple(cts_in), log

    function = jax.custom_vjp(on_leaves(boundary, fun, name))
    _compat.define_vjp(function, as_operation(name, fwd), as_operation(name, bwd))
    return function


@handles("custom_vjp_call", always=True)
def custom_vjp_call(op: Operation) -> TypedResults:
    (fun, fwd, bwd), items = op.params["functions"], differentiable(op.items)
    out_trees = op.params["out_trees"]

    def forward(
        primals: Sequence[Item], perturbed: Sequence[bool]
    ) -> tuple[Sequence[Item], Sequence[Item]]:
        results = _compat.call_afresh(fwd)(
            *(x for p in zip(primals, perturbed) for x in p)
        )
        # JAX leaves out the residuals that are inputs, and says which those are.
        sources = out_trees()[2]
        fresh, outs = split(results, sum(source is None for source in sources))
        fresh = iter(fresh)
        return [next(fresh) if i is None else primals[i] for i in sources], outs

    boundary = Boundary(
        op.scope, items, op.avals, faithful=equinox.has_true_derivative()
    )
    function = with_vjp(
        boundary,
        fun.debug_info.func_name,
        _compat.call_afresh(fun),
        forward,
        lambda *args: _compat.call_backward(bwd, *args),
        symbolic=op.params["symbolic_zeros"],
    )
    outs = boundary.results(function(*leaves_of(items)))
    return TypedResults(outs, boundary.out_avals or ())
