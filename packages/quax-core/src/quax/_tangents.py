"""Tangents and cotangents of leaves, to and from the ones that a rule works with."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import _compat
from ._compat import SymbolicZero
from ._deferred import is_deferred
from ._facts import FILLS, ZERO, Fact, forget, is_constant, is_fill, known, remember
from ._forms import Form, build, forms_of, group, leaves_of
from ._join import try_convert
from ._lazy import LazyFill, fill, force, is_custom
from ._operation import Scope, dense
from ._retrace import Recent, ask_of
from ._run import run
from ._value import Value, entries, is_entrywise

_capable = Recent(256)


def is_zero(tangent: Any) -> bool:
    """Whether a tangent is symbolically zero, or is that of an integer."""
    if type(tangent) in (SymbolicZero, _compat.Zero) or tangent is None:
        return True
    return getattr(tangent, "dtype", None) == jax.dtypes.float0


def is_inexact(aval: Any) -> bool:
    """Whether a value of this type can have a tangent."""
    return not hasattr(aval, "dtype") or jnp.issubdtype(aval.dtype, jnp.inexact)


def zero_tangent(aval: Any, *, cotangent: bool = False) -> Any:
    """An array of zeros for a (co)tangent, as a fill."""
    aval = aval.to_ct_aval() if cotangent else aval.to_tangent_aval()
    if getattr(aval, "dtype", None) == jax.dtypes.float0:
        return np.zeros(aval.shape, jax.dtypes.float0)
    if not isinstance(aval, _compat.ShapedArray):
        return _compat.zeros_like_aval(aval)
    if not aval.sharding.mesh.empty:
        return remember(_compat.zeros_like_aval(aval), ZERO)
    scalar = _compat.zeros_like_aval(aval.update(shape=(), sharding=None))
    return fill(remember(scalar, ZERO), aval.shape)


def to_tangent(
    primal: Any, aval: Any, leaves: Sequence[Any], *, symbolic: bool, cotangent: bool
) -> Any:
    """What the (co)tangents of a primal's leaves mean to a derivative rule."""
    zero = all(map(is_zero, leaves))
    if zero and symbolic:
        return SymbolicZero(aval.to_tangent_aval())
    if zero and not (is_custom(primal) and is_inexact(aval) and _has_own_zero(primal)):
        return zero_tangent(aval, cotangent=cotangent)
    if is_custom(primal):
        form = Form.of(primal)
        leaves = [
            force(zero_tangent(leaf_aval, cotangent=cotangent))
            if is_zero(leaf)
            else leaf
            for leaf, leaf_aval in zip(leaves, form.avals)
        ]
        parts = form.knowing(None).build(leaves)
        tangent = type(primal).to_tangent(primal, parts, cotangent=cotangent)
    elif type(primal) is LazyFill:
        tangent = fill(leaves[0], aval.shape)
    else:
        (tangent,) = leaves
    if zero:
        return remember(tangent, ZERO)
    # What derives from literals alone has no tangent but a fill.
    constant = not cotangent and isinstance(known(primal), frozenset)
    return remember(tangent, FILLS) if constant else tangent


def _has_own_zero(value: Value) -> bool:
    """Whether a zero tangent of this Value is a Value too, and costs no dense one."""
    return type(value).to_tangent is not Value.to_tangent or is_entrywise(value)


def from_tangent(primal: Any, tangent: Any, *, cotangent: bool) -> list[Any]:
    """A rule's (co)tangent as those of the primal's leaves, with `None` for zero."""
    if not is_custom(primal):
        # A type with its own `from_tangent` has cotangents whose metadata matters.
        labelled = getattr(type(tangent), "from_tangent", None) is Value.from_tangent
        relabel = cotangent and (labelled or is_fill(known(primal)))
        return [
            None if is_zero_item(tangent) else entries(force(tangent), relabel=relabel)
        ]
    form = Form.of(primal)
    if is_zero_item(tangent):
        return [None] * len(form.avals)
    result = type(primal).from_tangent(primal, force(tangent), cotangent=cotangent)
    leaves = leaves_of([result])
    shapes = [getattr(_compat.typeof(leaf), "shape", ()) for leaf in leaves]
    if shapes != [getattr(aval, "shape", ()) for aval in form.avals]:
        raise TypeError(
            f"{type(primal).__name__}.from_tangent must give leaves shaped like those "
            f"of {form}, but gave {shapes}."
        )
    return [x if is_inexact(aval) else None for x, aval in zip(leaves, form.avals)]


def is_zero_item(tangent: Any) -> bool:
    """Whether a rule's (co)tangent is known to be zero."""
    return (not isinstance(tangent, Value) and is_zero(tangent)) or known(
        tangent
    ) == ZERO


def can_leave_rule(value: Value) -> bool:
    """Whether a Value may be the output of a function with a custom derivative."""
    if type(value).to_tangent is Value.to_tangent:
        return is_entrywise(value)

    def ask(primal: Value) -> bool:
        zeros = [force(zero_tangent(aval, cotangent=True)) for aval in form.avals]
        answer = type(primal).to_tangent(primal, form.build(zeros), cotangent=True)
        return answer is not NotImplemented

    form = Form.of(value).knowing(None)
    return _capable.get(form, lambda: ask_of(form, ask))


class Boundary:
    """The inputs and outputs of a function with custom derivatives, as leaves.

    JAX may trace the function, its rules, or first the one and then the others.
    Whichever runs first fixes the forms of the outputs, and the rest are converted.
    """

    def __init__(
        self,
        scope: Scope,
        items: Sequence[Any],
        avals: Sequence[Any],
        keeps: Callable[[Value], bool] = can_leave_rule,
        *,
        defer: bool = False,
    ) -> None:
        self.scope = scope
        self.inputs = forms_of(items)
        if defer:  # Whether a result is sparse may hang on any literal.
            self.inputs = tuple(map(Form.knowing, self.inputs, map(known, items)))
        self.avals = tuple(avals)
        self.outputs: tuple[Form, ...] = ()
        self.out_avals: tuple[Any, ...] | None = None
        self._keeps = lambda x: is_deferred(x) or keeps(x)
        self._run = functools.partial(run, scope, defer=defer)

    def call(
        self, fn: Callable[..., Sequence[Any]], leaves: Sequence[Any]
    ) -> list[Any]:
        """Run a function of the inputs, from leaves to leaves."""
        outs, avals = self._run(fn, build(self.inputs, leaves), self.avals)
        return leaves_of(self.leave(outs, avals))

    def leave(self, outs: Sequence[Any], avals: Sequence[Any]) -> list[Any]:
        """Convert primal outputs to the forms in which they leave the function."""
        if self.out_avals is not None:
            return list(map(_cast, outs, self.outputs))
        outs = [
            x if is_custom(x) and self._keeps(x) else dense(x, aval)
            for x, aval in zip(outs, avals)
        ]
        constant = all(
            is_constant(form.fact) or not is_inexact(aval)
            for form, aval in zip(self.inputs, self.avals)
        )
        self.outputs = tuple(
            form if constant else form.knowing(_perturbed(form.fact))
            for form in forms_of(outs)
        )
        self.out_avals = tuple(
            _compat.typeof(x) if not is_custom(x) else aval
            for x, aval in zip(outs, avals)
        )
        return outs

    def results(self, leaves: Sequence[Any]) -> list[Any]:
        """The outputs that have these leaves, knowing no more than their forms do."""
        for leaf in leaves:
            forget(leaf)
        return build(self.outputs, leaves)

    def push_forward(
        self,
        rule: Callable[..., Sequence[Any]],
        leaves: Sequence[Any],
        tangents: Sequence[Any],
        *,
        symbolic: bool,
        function: Callable[..., Sequence[Any]] | None = None,
    ) -> tuple[list[Any], list[Any]]:
        """Run a flat JVP rule, from leaves to leaves, with `None` for zero.

        `function` supplies the primal outputs if the rule's have another structure.
        """
        primals = build(self.inputs, leaves)
        meant = [
            to_tangent(x, aval, part, symbolic=symbolic, cotangent=False)
            for x, aval, part in zip(primals, self.avals, group(self.inputs, tangents))
        ]
        types = [*self.avals, *(aval.to_tangent_aval() for aval in self.avals)]
        outs, avals = self._run(rule, [*primals, *meant], types)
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


def _perturbed(fact: Fact) -> Fact:
    """What is known of an output to which a rule may give any tangent.

    A fill still takes any unit, but nothing may prune it as an exact zero.
    """
    if isinstance(fact, frozenset):
        return FILLS if is_fill(fact) else None
    return fact


class _Mismatch(TypeError):
    """A derivative rule and its function give one output different structures."""


def _cast(x: Any, form: Form) -> Any:
    """Convert a rule's primal output to the form that the function gave it."""
    if (converted := try_convert(x, form)) is not NotImplemented:
        return converted
    like = form.stand_in()
    if is_entrywise(like):
        return type(like).from_tangent(like, force(x), cotangent=False)
    raise _Mismatch(
        f"A function with a custom derivative returned {form}, but its rule computed "
        f"{Form.of(x)} for the same output. Have the rule call the function."
    )
