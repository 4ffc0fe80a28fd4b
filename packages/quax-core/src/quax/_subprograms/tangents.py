"""Tangents and cotangents of leaves, to and from the ones that a rule works with."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._constants.facts import (
    FILLS,
    NOT_FINITE,
    ZERO,
    fact_of,
    forget,
    is_fill,
    is_undecided,
    remember,
)
from .._constants.lazy import LazyBroadcast, allocated, broadcast_lazily, is_custom
from .._dispatch.operation import Scope, dense
from .._dispatch.run import Flat, run
from .._jax import _compat
from .._jax._compat import Aval, ShapedArray, SymbolicZero
from .._values.base import materialise, typeof
from .._values.deferred import is_deferred
from .._values.entries import entries
from .._values.leaves import leaves_of
from .._values.refusal import attempt
from .._values.value import Item, Value, lacking_tangent_hooks
from .cache import LRUCache
from .joining import try_convert
from .linearity import check_default_hook, holds_entries
from .retrace import ask_about
from .specs import OperandSpec, build, group, specs_of

Tangent = Array | SymbolicZero | _compat.Zero | None
"""The tangent or cotangent of one leaf, as JAX passes it."""

_capable = LRUCache(256)


def is_zero(tangent: object) -> bool:
    """Whether a tangent is symbolically zero, or is that of an integer."""
    if type(tangent) in (SymbolicZero, _compat.Zero) or tangent is None:
        return True
    return getattr(tangent, "dtype", None) == jax.dtypes.float0


def is_inexact(aval: Any) -> bool:
    """Whether a value of this type can have a tangent."""
    return not hasattr(aval, "dtype") or jnp.issubdtype(aval.dtype, jnp.inexact)


def zero_tangent(aval: Any, *, cotangent: bool = False) -> Item:
    """An array of zeros for a (co)tangent, as a fill."""
    aval = aval.to_ct_aval() if cotangent else aval.to_tangent_aval()
    if getattr(aval, "dtype", None) == jax.dtypes.float0:
        return np.zeros(aval.shape, jax.dtypes.float0)
    if not isinstance(aval, ShapedArray):
        return _compat.zeros_like_aval(aval)
    if not aval.sharding.mesh.empty:
        return remember(_compat.zeros_like_aval(aval), ZERO)
    scalar = _compat.zeros_like_aval(aval.update(shape=(), sharding=None))
    return broadcast_lazily(remember(scalar, ZERO), aval.shape)


def to_tangent(
    primal: Item,
    aval: Any,
    leaves: Sequence[Tangent],
    *,
    symbolic: bool,
    cotangent: bool,
) -> Any:
    """What the (co)tangents of a primal's leaves mean to a derivative rule."""
    zero = all(map(is_zero, leaves))
    if zero and symbolic:
        return SymbolicZero(aval.to_tangent_aval())
    if zero and not (is_custom(primal) and is_inexact(aval) and _has_own_zero(primal)):
        return zero_tangent(aval, cotangent=cotangent)
    if is_custom(primal):
        spec = OperandSpec.of(primal)
        arrays = [
            allocated(zero_tangent(leaf_aval, cotangent=cotangent))
            if is_zero(leaf)
            else leaf
            for leaf, leaf_aval in zip(leaves, spec.avals)
        ]
        parts = spec.knowing(None).build(arrays)
        check_default_hook(primal, "to_tangent")
        tangent = type(primal).to_tangent(primal, parts, cotangent=cotangent)
        if tangent is NotImplemented:
            raise lacking_tangent_hooks(primal)
    elif type(primal) is LazyBroadcast:
        tangent = broadcast_lazily(cast(Array, leaves[0]), aval.shape)
    else:
        (tangent,) = leaves
    if zero:
        return remember(tangent, ZERO)
    # If the primal is a literal or a fill, its tangent is a fill too.
    constant = not cotangent and isinstance(fact_of(primal), frozenset)
    return remember(tangent, FILLS) if constant else tangent


def _has_own_zero(value: Value) -> bool:
    """Whether a zero tangent of this Value is a Value too, and costs no dense one."""
    return type(value).to_tangent is not Value.to_tangent or holds_entries(value)


def from_tangent(primal: Item, tangent: Item, *, cotangent: bool) -> list[Array | None]:
    """A rule's (co)tangent as those of the primal's leaves, with `None` for zero."""
    if not is_custom(primal):
        if is_zero_item(tangent):
            return [None]
        relabel = cotangent and is_custom(tangent) and _may_drop_label(tangent, primal)
        return [entries(allocated(tangent), relabel=relabel)]
    spec = OperandSpec.of(primal)
    if is_zero_item(tangent):
        return [None] * len(spec.avals)
    check_default_hook(primal, "from_tangent")
    result = type(primal).from_tangent(primal, allocated(tangent), cotangent=cotangent)
    leaves = leaves_of([result])
    shapes = [getattr(typeof(leaf), "shape", ()) for leaf in leaves]
    if shapes != [getattr(aval, "shape", ()) for aval in spec.avals]:
        raise TypeError(
            f"{type(primal).__name__}.from_tangent must give leaves shaped like those "
            f"of {spec}, but gave {shapes}."
        )
    return [x if is_inexact(aval) else None for x, aval in zip(leaves, spec.avals)]


def _may_drop_label(cotangent: Value, primal: Item) -> bool:
    """Whether the leaf of this Value will do as the cotangent of a plain array.

    We may drop a label such as a unit, unless the type's own `from_tangent` shows that
    it matters. Even then we may if the primal is a fill, which has no unit.
    """
    matters = type(cotangent).from_tangent is not Value.from_tangent
    return (not matters or is_fill(fact_of(primal))) and holds_entries(cotangent)


def is_zero_item(tangent: object) -> bool:
    """Whether a rule's (co)tangent is known to be zero."""
    is_symbolic = not isinstance(tangent, Value) and is_zero(tangent)
    return is_symbolic or fact_of(tangent) == ZERO


def can_leave_rule(value: Value) -> bool:
    """Whether a Value may be the output of a function with a custom derivative."""
    if type(value).to_tangent is Value.to_tangent:
        return holds_entries(value)

    def ask(primal: Value) -> bool:
        zeros = [allocated(zero_tangent(aval, cotangent=True)) for aval in spec.avals]
        answer = type(primal).to_tangent(primal, spec.build(zeros), cotangent=True)
        return answer is not NotImplemented

    spec = OperandSpec.of(value).knowing(None)
    return _capable.get(spec, lambda: ask_about(spec, ask))


def _refuses(value: Value) -> bool:
    def ask(x: Value) -> bool:
        return attempt(lambda: materialise(x))[1] is not None

    spec = OperandSpec.of(value).knowing(None)
    return _capable.get((spec, "refuses"), lambda: ask_about(spec, ask))


class Boundary:
    """The inputs and outputs of a function with custom derivatives, as leaves.

    JAX may trace the function, its rules, or first the one and then the others.
    Whichever runs first fixes the specs of the outputs, and the rest are converted.
    """

    def __init__(
        self,
        scope: Scope,
        items: Sequence[Item],
        avals: Sequence[Aval],
        keeps: Callable[[Value], bool] = can_leave_rule,
        *,
        defer: bool = False,
        faithful: bool = False,
    ) -> None:
        """Prepare for a call on these items, to which the program gave these types.

        Args:
            keeps: Whether a Value may be an output, rather than being materialised.
            defer: Whether an output may stay deferred.
            faithful: Whether the rules give the function's true derivative.
        """
        # A rule is linear, so from the tangents of fills it can only make a fill.
        self.keeps_fills = faithful or all(
            isinstance(fact_of(x), frozenset) or not is_inexact(aval)
            for x, aval in zip(items, avals)
        )
        self.scope, self.faithful = scope, faithful
        self.inputs = specs_of(items)
        if defer:  # Keep every literal: `exp(a) - 1` is sparse, `exp(a) - 2` is not.
            self.inputs = tuple(
                map(OperandSpec.knowing, self.inputs, map(fact_of, items))
            )
        self.avals = tuple(avals)
        self.outputs: tuple[OperandSpec, ...] = ()
        self.out_avals: tuple[Any, ...] | None = None
        # A Value that cannot be an array stays too. Only differentiating it raises.
        self._keeps = lambda x: is_deferred(x) or keeps(x) or _refuses(x)
        self._run = functools.partial(run, scope, defer=defer)

    def call(self, fn: Flat, leaves: Sequence[Array]) -> list[Array]:
        """Run a function of the inputs, from leaves to leaves."""
        outs, avals = self._run(fn, build(self.inputs, leaves), self.avals)
        return leaves_of(self.leave(outs, avals))

    def leave(
        self, outs: Sequence[Item], avals: Sequence[Aval | None]
    ) -> Sequence[Item]:
        """Convert primal outputs to the specs in which they leave the function."""
        if self.out_avals is not None:
            return list(map(_cast, outs, self.outputs))
        outs = [
            x if is_custom(x) and self._keeps(x) else dense(x, aval)
            for x, aval in zip(outs, avals)
        ]
        self.outputs = specs_of(outs)
        if not self.keeps_fills:
            self.outputs = tuple(map(_perturbed, self.outputs, map(typeof, outs)))
        self.out_avals = tuple(
            typeof(x) if not is_custom(x) else aval for x, aval in zip(outs, avals)
        )
        return outs

    def results(self, leaves: Sequence[Item]) -> list[Item]:
        """Rebuild the outputs, dropping any fact that a derivative may make untrue."""
        for leaf in leaves:
            forget(leaf)
        return build(self.outputs, leaves)

    def push_forward(
        self,
        rule: Flat,
        leaves: Sequence[Array],
        tangents: Sequence[Tangent],
        *,
        symbolic: bool,
        function: Flat | None = None,
    ) -> tuple[list[Array], list[Array | None]]:
        """Run a flat JVP rule, from leaves to leaves, with `None` for zero.

        `function` supplies the primal outputs if the rule's have another structure.
        """
        primals = build(self.inputs, leaves)
        translated = [
            to_tangent(x, aval, part, symbolic=symbolic, cotangent=False)
            for x, aval, part in zip(primals, self.avals, group(self.inputs, tangents))
        ]
        types = [*self.avals, *(aval.to_tangent_aval() for aval in self.avals)]
        outs, avals = self._run(rule, [*primals, *translated], types)
        half = len(outs) // 2
        try:
            primals_out = self.leave(outs[:half], avals[:half])
        except _Mismatch:
            if function is None:
                raise
            primals_out = self.leave(*self._run(function, primals, self.avals))
        tangents_out = [
            leaf
            for primal, tangent in zip(primals_out, outs[half:])
            for leaf in from_tangent(primal, tangent, cotangent=False)
        ]
        return leaves_of(primals_out), tangents_out


def _perturbed(spec: OperandSpec, aval: Aval) -> OperandSpec:
    """The spec of an output to which a derivative rule may give any tangent.

    `0 * x` with a derivative of 1 is all zeros, yet its unit matters: it is no fill.
    A buffer of infinities stays one, since their tangents reach no finite result.
    """
    fact = spec.fact
    if not isinstance(fact, frozenset) or is_undecided(fact) or not is_inexact(aval):
        return spec
    return spec.knowing(NOT_FINITE if fact and fact <= NOT_FINITE else None)


class _Mismatch(TypeError):
    """A derivative rule and its function give one output different structures."""


def _cast(x: Item, spec: OperandSpec) -> Item:
    """Convert a rule's primal output to the spec that the function gave it."""
    if (converted := try_convert(x, spec)) is not NotImplemented:
        return converted
    like = spec.dummy()
    if holds_entries(like):
        return type(like).from_tangent(like, allocated(x), cotangent=False)
    raise _Mismatch(
        f"A function with a custom derivative returned {spec}, but its rule computed "
        f"{OperandSpec.of(x)} for the same output. Have the rule call the function."
    )
