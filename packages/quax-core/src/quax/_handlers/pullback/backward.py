"""Running a backward rule with its products pulled back."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import jax
from jax import Array

from ..._constants.lazy import is_compact, is_custom, is_huge
from ..._dispatch.operation import Scope
from ..._dispatch.oversize import note_size
from ..._dispatch.registry import PRIMITIVE_RULES
from ..._dispatch.run import run
from ..._jax import _compat
from ..._jax._compat import Aval, ShapedArray, Tracer
from ..._jax.jaxprs import close, evaluate, stage
from ..._state import WATCHING, changed, state
from ..._subprograms.specs import OperandSpec
from ..._subprograms.tangents import from_tangent, is_inexact, is_zero_item
from ..._values.array_value import ArrayValue
from ..._values.base import is_value, typeof
from ..._values.value import Item, Value
from ..._values.watch import describe, mark_p
from .demand import WHOLE, rewrite
from .pulled import CannotPull, Need, Pulled, Target

Backward = Callable[..., tuple[Sequence[Any], object]]
"""A backward rule: from residuals and then cotangents, to cotangents and logs."""


def backward_on_leaves(
    scope: Scope,
    backward: Backward,
    items: Sequence[Item],
    avals: Sequence[Aval | None],
    primals: Sequence[Item | None],
) -> tuple[list[Item], object]:
    """The cotangents and logs of `backward(*items)`, for `leaf_cotangents` to read.

    `primals` has `None` where no cotangent is needed.
    """
    logs = None
    for primal in filter(is_custom, primals):
        note_size(primal, typeof(primal))

    def flat(rule: Backward) -> list[Item]:
        def call(*disguised: Array) -> Sequence[Item]:
            nonlocal logs
            results, logs = rule(*disguised)
            return results

        return run(scope, call, items, avals)[0]

    def rewritten() -> list[Item]:
        targets = [Target(x) if _has_product(x) else None for x in primals]
        try:
            if any(targets):
                return flat(lambda *xs: _pulling(backward, xs, targets))
        except _CANNOT_REWRITE:
            pass  # The rule runs as it is written, and `_reported` tells of the cost.
        finally:
            for target in filter(None, targets):
                target.value = None
        return flat(backward)

    def reported() -> list[Item]:
        return list(map(_reported, primals, rewritten()))

    sizes = [x.shape for x in primals if _has_product(x)]
    is_eager = _compat.trace_state.trace is _compat.eval_trace
    if not is_eager or not sizes or any(map(is_huge, sizes)):
        return reported(), logs

    # Rewriting traces the rule, and eager code may need concrete arrays, so a small
    # rule runs as it is written. `strict` should still say the same as for a large one,
    # so for its sake we trace the rewritten rule and discard the result.
    def trace_for_report() -> list[Array]:
        reported()
        return []

    if WATCHING.value is not None:
        with contextlib.suppress(*_NEEDS_CONCRETE), changed(uses={}):
            stage(trace_for_report, [])
    return flat(backward), logs


_NEEDS_CONCRETE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
_CANNOT_REWRITE = (CannotPull, *_NEEDS_CONCRETE)


def _reported(primal: Item | None, cotangent: Item) -> Item:
    """Tell `explain` and `strict` if a rule gave a compact Value a dense cotangent."""
    if WATCHING.value is None or not _reads_cotangents(primal):
        return cotangent
    if is_value(cotangent) or is_zero_item(cotangent):
        return cotangent
    remedy = "Have the backward rule return a sum of matrix products, made with `@`"
    name = state.operation or "custom_vjp"
    entry = describe(type(primal), typeof(cotangent), name, remedy, gradient=True)
    return mark_p.bind(cotangent, entry=entry)


def _reads_cotangents(x: object) -> TypeGuard[ArrayValue]:
    """Whether `x` is compact, and takes its leaves' cotangents from a dense one itself.

    The default `from_tangent` materialises the Value, which is reported as such.
    """
    return is_compact(x) and type(x).from_tangent is not Value.from_tangent


def leaf_cotangents(primal: Item, cotangent: Item) -> list[Array | None]:
    """A result of `backward_on_leaves` as one cotangent, or `None`, for each leaf."""
    if not isinstance(cotangent, Pulled):
        return from_tangent(primal, cotangent, cotangent=True)
    parts = iter(cotangent.parts)
    return [
        next(parts) if is_inexact(a) else None for a in OperandSpec.of(primal).avals
    ]


def _has_product(x: object) -> TypeGuard[ArrayValue]:
    """Whether `x` reads its own cotangents, and has a rule for matrix products."""
    rules = PRIMITIVE_RULES.get(jax.lax.dot_general_p)
    if rules is None or not _reads_cotangents(x):
        return False
    array = _compat.zeros_like_aval(ShapedArray((), x.dtype))
    return rules.choose([x, array], False) is not None


def _pulling(
    backward: Backward, args: Sequence[Item], targets: Sequence[Target | None]
) -> tuple[Sequence[Item], object]:
    """`backward(*args)`, by way of its rewritten jaxpr."""
    demands, static, trees = [], [], []

    def staged() -> list[Array]:
        results, log = backward(*args)
        leaves, tree = jax.tree.flatten((list(results), log))
        needs = [
            Need(target, tuple(range(x.ndim))) if target and _is_staged(x) else WHOLE
            for x, target in zip(results, targets)
            for _ in jax.tree.leaves(x)
        ]
        needs += [WHOLE] * (len(leaves) - len(needs))
        demands.extend(need for need, x in zip(needs, leaves) if _is_staged(x))
        static.extend(None if _is_staged(x) else x for x in leaves)
        trees.append(tree)
        return list(filter(_is_staged, leaves))

    jaxpr, consts = stage(staged, [])
    jaxpr, _ = rewrite(close(jaxpr, consts), demands)
    outs = iter(evaluate(jaxpr))
    return trees[0].unflatten(next(outs) if x is None else x for x in static)


def _is_staged(x: object) -> bool:
    return isinstance(x, Tracer)
