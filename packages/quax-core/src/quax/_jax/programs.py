"""Questions about what a jaxpr computes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.extend.core
import numpy as np

from . import _compat, primitives
from ._compat import Atom, Equation, Jaxpr, Tracer
from .jaxprs import array_types, propagate


def same_program(a: Jaxpr, b: Jaxpr, *, rules: bool = True) -> bool:
    """Whether two jaxprs take the same steps, on the same constants.

    A parameter that cannot be compared, such as a derivative rule, is taken to differ.
    Without `rules`, for two forms of one function, derivative rules are passed over.
    """
    if a is b:
        return True
    if not _same(getattr(a, "consts", ()), getattr(b, "consts", ())):
        return False
    a, b = getattr(a, "jaxpr", a), getattr(b, "jaxpr", b)
    twins: dict[Atom, Atom] = {}

    def params(eqn: Equation) -> list[tuple[str, object]]:
        return sorted(
            (name, value)
            for name, value in eqn.params.items()
            if rules or not (callable(value) or hasattr(value, "call_wrapped"))
        )

    def define(xs: Sequence[Atom], ys: Sequence[Atom]) -> bool:
        twins.update(zip(xs, ys))
        return [x.aval for x in xs] == [y.aval for y in ys]

    def read(xs: Sequence[Any], ys: Sequence[Any]) -> bool:
        return len(xs) == len(ys) and all(
            type(y) is type(x) and x.aval == y.aval and _same(x.val, y.val)
            if isinstance(x, jax.extend.core.Literal)
            else twins.get(x) is y
            for x, y in zip(xs, ys)
        )

    return (
        len(a.eqns) == len(b.eqns)
        and define([*a.constvars, *a.invars], [*b.constvars, *b.invars])
        and all(
            x.primitive is y.primitive
            and read(x.invars, y.invars)
            and _same(params(x), params(y), rules)
            and define(x.outvars, y.outvars)
            for x, y in zip(a.eqns, b.eqns)
        )
        and read(a.outvars, b.outvars)
    )


def _same(a: Any, b: Any, rules: bool = True) -> bool:
    """Whether two parameters, or two constants, are equal."""
    if a is b:
        return True
    if isinstance(a, Tracer) or isinstance(b, Tracer):
        return False
    if isinstance(a, list | tuple):
        alike = isinstance(b, list | tuple) and len(a) == len(b)
        return alike and all(_same(x, y, rules) for x, y in zip(a, b))
    if hasattr(a, "eqns"):
        return hasattr(b, "eqns") and same_program(a, b, rules=rules)
    if isinstance(a, float) or hasattr(a, "__array__"):
        a, b = np.asarray(a), np.asarray(b)
        return (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())
    return (a == b) is True


_TRANSPARENT = primitives.named("custom_jvp_call", "jit", "pvary")
_PICKING = primitives.named("slice", "squeeze")


def is_elementwise_program(jaxpr: Jaxpr, *, picking: bool = False) -> bool:
    """Whether every step of a jaxpr is elementwise, or broadcasts a scalar.

    With `picking`, a step may also pick one number, such as a coefficient.
    """
    for eqn in jaxpr.eqns:
        primitive, avals = eqn.primitive, array_types(eqn.invars)
        if primitive is jax.lax.broadcast_in_dim_p:
            fits = not avals[0].ndim
        elif primitive in _PICKING:
            fits = picking and array_types(eqn.outvars)[0].size == 1
        else:
            fits = primitive in _TRANSPARENT
            fits = fits or primitives.is_elementwise(primitive, avals, eqn.params)
        inner = _compat.jaxprs_in_params(eqn.params)
        fits = fits and all(is_elementwise_program(j, picking=picking) for j in inner)
        if not fits:
            return False
    return True


_COPYING = primitives.named(
    "convert_element_type", "copy", "name", "sharding_constraint"
)
_ADDITIVE = _COPYING | primitives.ADDING | primitives.REARRANGING | primitives.PLACING


def is_linear(jaxpr: Jaxpr, chosen: Sequence[bool]) -> bool:
    """Whether a jaxpr's results are sums of multiples of these of its inputs."""

    # A variable's degree is 0 if it does not depend on those inputs, 1 if it is linear
    # in them, and otherwise `None`.
    def degrees(jaxpr: Jaxpr, inputs: Sequence[int | None]) -> list[int | None]:
        given = [*[0] * len(jaxpr.constvars), *inputs]
        return propagate(jaxpr, given, lambda _: 0, of_equation, None)

    def of_equation(eqn: Equation, operands: list[int | None]) -> list[int | None]:
        primitive, found = eqn.primitive, set(operands)
        if primitive is primitives.JIT:
            return degrees(eqn.params["jaxpr"].jaxpr, operands)
        keeps_degree = (
            (primitive in _ADDITIVE and found == {1})
            or (primitive is jax.lax.mul_p and found == {0, 1})
            or (primitive is jax.lax.div_p and operands == [1, 0])
        )
        if found <= {0}:
            return [0] * len(eqn.outvars)
        return [1 if keeps_degree else None] * len(eqn.outvars)

    return set(degrees(jaxpr, list(map(int, chosen)))) == {1}


def only_copies(jaxpr: Jaxpr, may_scale: bool = False) -> bool:
    """Whether a jaxpr returns its one argument; if it may, times a constant number."""
    (array,) = jaxpr.invars
    for eqn in jaxpr.eqns:
        uses = [var is array for var in eqn.invars]
        if not any(uses):
            continue
        avals = array_types(eqn.invars)
        scalars = all(used or aval.ndim == 0 for used, aval in zip(uses, avals))
        scales = (eqn.primitive is jax.lax.mul_p and sum(uses) == 1) or (
            eqn.primitive is jax.lax.div_p and uses == [True, False]
        )
        if eqn.primitive not in _COPYING and not (may_scale and scales and scalars):
            return False
        (array,) = eqn.outvars
    return jaxpr.outvars[0] is array
