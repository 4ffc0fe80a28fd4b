"""Primitives that are defined by a JAX function: hijax's, Equinox's and lineax's.

Running that function lets the operations inside it dispatch, but would lose the
primitive's own derivatives. So it runs inside a primitive of ours, whose derivatives
are the original's, taken on the Values.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from types import NotImplementedType
from typing import Any, TypeVar

import equinox.internal as eqxi
import jax
from jax import Array
from jax.interpreters import ad

from .._constants.lazy import is_custom
from .._dispatch.operation import Operation, handles
from .._dispatch.run import Flat, run
from .._errors import as_operation
from .._jax import _compat, primitives
from .._jax._compat import Jaxpr, PyTree
from .._jax.hijax import hijax_derivatives, hijax_primitive_class
from .._jax.jaxprs import close, evaluate, stage
from .._subprograms.linearity import holds_entries
from .._subprograms.specs import avals_of, build, group, split
from .._subprograms.tangents import (
    Boundary,
    Tangent,
    from_tangent,
    is_inexact,
    is_zero,
    to_tangent,
)
from .._values.base import typeof
from .._values.leaves import leaves_of
from .._values.value import Item
from .derivatives import differentiable, on_leaves, with_vjp

T = TypeVar("T")


def _varying(fn: Flat, args: Sequence[Item], mask: Sequence[bool]) -> Flat:
    """`fn` as a function of the masked arguments alone."""

    def partial(*chosen: Item) -> Sequence[Item]:
        rest = iter(chosen)
        return fn(*(next(rest) if flag else x for x, flag in zip(args, mask)))

    return partial


def _chosen(xs: Sequence[T], mask: Sequence[bool]) -> list[T]:
    return [x for x, flag in zip(xs, mask) if flag]


def _put_back(xs: Sequence[T], mask: Sequence[bool]) -> list[T | None]:
    """The reverse of `_chosen`, with `None` where the mask is false."""
    rest = iter(xs)
    return [next(rest) if flag else None for flag in mask]


@dataclasses.dataclass(frozen=True, eq=False)
class _Expansion:
    """One application of a primitive to Values, as a function of their leaves.

    Attributes:
        bind: Binds the original primitive to disguised operands.
        jaxpr: The function that defines it, traced on the leaves.
    """

    name: str
    boundary: Boundary
    bind: Flat
    jaxpr: Jaxpr

    def __repr__(self) -> str:
        return self.name

    def jvp(
        self, leaves: Sequence[Array], tangents: Sequence[Tangent]
    ) -> tuple[list[Array], list[Tangent]]:
        def rule(*args: Item) -> list[Item]:
            primals, tangents = split(args, len(args) // 2)
            mask = [not is_zero(t) for t in tangents]
            fn = _varying(self.bind, primals, mask)
            outs, out_tangents = jax.jvp(
                fn, _chosen(primals, mask), _chosen(tangents, mask)
            )
            return [*outs, *out_tangents]

        outs, tangents = self.boundary.push_forward(
            rule, leaves, tangents, symbolic=True
        )
        return outs, [
            _compat.Zero(typeof(out).to_tangent_aval()) if t is None else t
            for out, t in zip(outs, tangents)
        ]

    def transpose(
        self, cts: Sequence[Tangent], leaves: Sequence[Any]
    ) -> list[Array | None]:
        boundary = self.boundary
        mask = [
            any(map(ad.is_undefined_primal, xs))
            for xs in group(boundary.inputs, leaves)
        ]
        used = [not all(map(is_zero, part)) for part in group(boundary.outputs, cts)]
        # A Value needs arrays for leaves, so zeros take the place of the linear ones.
        arrays = [
            _compat.zeros_like_aval(x.aval) if ad.is_undefined_primal(x) else x
            for x in leaves
        ]
        specs = [
            spec.knowing(None) if is_linear else spec
            for spec, is_linear in zip(boundary.inputs, mask)
        ]
        items = build(specs, arrays)
        out_avals = _chosen(boundary.out_avals or (), used)

        def rule(*args: Item) -> Sequence[Item]:
            operands, cotangents = split(args, len(items))
            fn = _varying(self.bind, operands, mask)
            linear = lambda *xs: _chosen(fn(*xs), used)
            return jax.linear_transpose(linear, *_chosen(operands, mask))(cotangents)

        translated = [
            to_tangent(spec.dummy(), aval, part, symbolic=False, cotangent=True)
            for spec, aval, part in zip(
                _chosen(boundary.outputs, used),
                out_avals,
                _chosen(group(boundary.outputs, cts), used),
            )
        ]
        types = [*boundary.avals, *(aval.to_tangent_aval() for aval in out_avals)]
        results, _ = run(boundary.scope, rule, [*items, *translated], types)
        cts_in = []
        for item, spec, ct in zip(items, boundary.inputs, _put_back(results, mask)):
            zeros = [None] * len(spec.avals)
            cts_in += zeros if ct is None else from_tangent(item, ct, cotangent=True)
        return [
            ct if ad.is_undefined_primal(x) else None for x, ct in zip(leaves, cts_in)
        ]


_expansion_p = eqxi.create_vprim(
    "quax_expansion",
    lambda *leaves, of: evaluate(of.jaxpr, *leaves),
    lambda *avals, of: of.jaxpr.out_avals,
    lambda leaves, tangents, *, of: as_operation(of.name, of.jvp)(leaves, tangents),
    lambda cts, *leaves, of: as_operation(of.name, of.transpose)(cts, leaves),
)


def _binder(op: Operation) -> Flat:
    """Binds the operation's primitive, without keeping its operands alive."""
    return dataclasses.replace(op, items=[]).bind


def _forward_mode(
    op: Operation, boundary: Boundary, name: str, definition: Flat
) -> Flat:
    """A function of the leaves that has the primitive's JVP and transpose."""
    fn = on_leaves(boundary, definition, name)
    jaxpr, consts = stage(fn, avals_of(boundary.inputs))
    expansion = _Expansion(name, boundary, _binder(op), close(jaxpr, consts))
    return functools.partial(_expansion_p.bind, of=expansion)


def _reverse_mode(
    op: Operation, boundary: Boundary, name: str, definition: Flat
) -> Flat:
    """A function of the leaves that has the primitive's VJP."""
    bind, trees = _binder(op), []
    mask = [is_inexact(aval) for aval in op.avals]

    def forward(
        primals: Sequence[Item], perturbed: Sequence[bool]
    ) -> tuple[Sequence[Item], Sequence[Item]]:
        outs, pullback = jax.vjp(_varying(bind, primals, mask), *_chosen(primals, mask))
        residuals, tree = jax.tree.flatten(pullback)
        trees[:] = [tree]
        return residuals, outs

    def backward(*args: Item) -> tuple[list[Item | None], None]:
        residuals, cts = split(args, trees[0].num_leaves)
        return _put_back(trees[0].unflatten(residuals)(cts), mask), None

    return with_vjp(boundary, name, definition, forward, backward, symbolic=False)


def _in_place(op: Operation, definition: Flat) -> list[Item]:
    return run(op.scope, definition, op.items, op.avals)[0]


@handles(primitives.EQUINOX_BATCHED)
def python_primitive(op: Operation) -> list[Item]:
    """A primitive from `equinox.internal.create_vprim`, or a batched one."""
    implementation = primitives.python_implementation(op.primitive)
    assert implementation is not None
    definition = functools.partial(implementation, **op.params)
    # Keeping the primitive's own derivatives is needless if nothing can differentiate
    # it, or if it is Equinox's write to a loop's buffer, whose rules are the usual.
    writes = op.params.get("prim", op.primitive) is eqxi.maybe_set_p
    if writes or _compat.trace_state.trace is _compat.eval_trace:
        return _in_place(op, definition)
    op = dataclasses.replace(op, items=differentiable(op.items))
    boundary = Boundary(op.scope, op.items, op.avals, keeps=holds_entries)
    function = _forward_mode(op, boundary, op.primitive.name, definition)
    return boundary.results(function(*leaves_of(op.items)))


@handles("call_hi_primitive", always=True)
def hijax_primitive(op: Operation) -> list[Item] | NotImplementedType:
    if not any(map(is_custom, op.items)):
        return NotImplemented
    prim = op.params["_prim"]
    definition = functools.partial(op.primitive.to_lojax, **op.params)
    has_jvp, has_vjp = hijax_derivatives(prim)
    if _compat.trace_state.trace is _compat.eval_trace or not (has_jvp or has_vjp):
        return _in_place(op, definition)
    if getattr(prim, "effects", None):
        return NotImplemented
    op = dataclasses.replace(op, items=differentiable(op.items))
    boundary = Boundary(op.scope, op.items, op.avals, keeps=holds_entries)
    arguments = op, boundary, type(prim).__name__, definition
    if has_jvp and has_vjp:
        function = _both_modes(_forward_mode(*arguments), _reverse_mode(*arguments))
    else:
        function = (_forward_mode if has_jvp else _reverse_mode)(*arguments)
    return boundary.results(function(*leaves_of(op.items)))


def _both_modes(forward: Flat, reverse: Flat) -> Flat:
    """A function with the JVP of the one and the VJP of the other."""
    return lambda *leaves: list(_two_mode_class()(forward, reverse, leaves)(*leaves))


@functools.cache
def _two_mode_class() -> Any:
    """Only a hijax primitive can have both rules. Built late, to import hijax late."""

    def instantiated(xs: Sequence[Tangent]) -> list[Array]:
        return [ad.instantiate_zeros(x) for x in xs]

    class TwoModes(hijax_primitive_class()):
        def __init__(self, forward: Flat, reverse: Flat, args: Sequence[Array]) -> None:
            self.in_avals = tuple(map(typeof, args))
            jaxpr, _ = stage(forward, self.in_avals)
            self.out_aval = [var.aval for var in jaxpr.outvars]
            self.params = {"forward": forward, "reverse": reverse}
            super().__init__()

        def expand(self, *args: Array) -> list[Item]:
            return list(self.forward(*args))

        def jvp(
            self, primals: Sequence[Array], tangents: Sequence[Tangent]
        ) -> tuple[list[Array], list[Tangent]]:
            return jax.jvp(self.expand, list(primals), instantiated(tangents))

        def vjp_fwd(self, nonzeros: Sequence[bool], *args: Array) -> PyTree:
            return jax.vjp(lambda *xs: list(self.reverse(*xs)), *args)

        def vjp_bwd_retval(
            self, pullback: Callable[..., PyTree], cts: Sequence[Tangent]
        ) -> PyTree:
            return pullback(instantiated(cts))

        def batch(
            self, axis_data: Any, args: Sequence[Array], dims: Sequence[int | None]
        ) -> tuple[Sequence[Item], list[int]]:
            size = axis_data.size
            both = [
                jax.vmap(f, tuple(dims), axis_size=size)
                for f in (self.forward, self.reverse)
            ]
            outs = _both_modes(*both)(*args)
            return outs, [0] * len(outs)

    return TwoModes
