"""Running a backward rule with its products pulled back."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax

from ..._constants.lazy import is_custom, is_huge
from ..._dispatch.operation import Scope
from ..._dispatch.registry import PRIMITIVE_RULES
from ..._dispatch.run import run
from ..._jax import _compat
from ..._subprograms.specs import OperandSpec
from ..._subprograms.tangents import from_tangent, is_inexact
from ..._values.value import ArrayValue, wraps_one_array
from .demand import WHOLE, rewrite
from .pulled import Need, Pulled, Target


def backward_on_leaves(
    scope: Scope,
    backward: Callable[..., tuple[Sequence[Any], Any]],
    items: Sequence[Any],
    avals: Sequence[Any],
    primals: Sequence[Any],
) -> tuple[list[Any], Any]:
    """The cotangents and logs of `backward(*items)`, for `leaf_cotangents` to read.

    `primals` has `None` where no cotangent is needed.
    """
    logs = []

    def flat(rule: Callable[..., Any]) -> list[Any]:
        def call(*disguised: Any) -> Sequence[Any]:
            results, log = rule(*disguised)
            logs[:] = [log]
            return results

        return run(scope, call, items, avals)[0]

    targets = [Target(x) if _has_product(x) else None for x in primals]
    try:
        # Where it cannot be staged or rewritten, the rule runs as it is written: that
        # raises any error of its own, and `strict` reports its dense gradient.
        with contextlib.suppress(Exception):
            if any(targets):
                return flat(lambda *xs: _pulling(backward, xs, targets)), logs[0]
    finally:
        for target in filter(None, targets):
            target.value = None
    return flat(backward), logs[0]


def leaf_cotangents(primal: Any, cotangent: Any) -> list[Any]:
    """A result of `backward_on_leaves` as one cotangent, or `None`, for each leaf."""
    if not isinstance(cotangent, Pulled):
        return from_tangent(primal, cotangent, cotangent=True)
    parts = iter(cotangent.parts)
    return [
        next(parts) if is_inexact(a) else None for a in OperandSpec.of(primal).avals
    ]


def _has_product(x: Any) -> bool:
    """Whether `x` is compact, knows its own cotangents, and has a rule for products."""
    if not (is_custom(x) and isinstance(x, ArrayValue)) or wraps_one_array(x):
        return False
    if type(x).from_tangent is ArrayValue.from_tangent:
        return False
    # An eager rule keeps its concrete arrays, unless a dense one would cost much.
    if _compat.trace_state.trace is _compat.eval_trace and not is_huge(x.shape):
        return False
    rules = PRIMITIVE_RULES.get(jax.lax.dot_general_p)
    array = _compat.zeros_like_aval(_compat.ShapedArray((), x.dtype))
    return rules is not None and rules.choose([x, array], False) is not None


def _pulling(
    backward: Callable[..., Any], args: Sequence[Any], targets: Sequence[Target | None]
) -> Any:
    """`backward(*args)`, by way of its rewritten jaxpr."""
    demands, static, trees = [], [], []

    def staged() -> list[Any]:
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

    jaxpr, consts = _compat.stage(staged, [])
    jaxpr, _ = rewrite(_compat.closed(jaxpr, consts), demands)
    outs = iter(_compat.evaluate(jaxpr))
    return trees[0].unflatten(next(outs) if x is None else x for x in static)


def _is_staged(x: Any) -> bool:
    return isinstance(x, _compat.Tracer)
