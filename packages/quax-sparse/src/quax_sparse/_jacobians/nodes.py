"""The arrays and steps of a tape, and what can be known of them while tracing."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jax.typing import ArrayLike

from .._index.arrays import Shape, is_traced
from .._index.limit import get_dense_limit


@dataclasses.dataclass(eq=False)
class Node:
    """An array in a linear function's program.

    Attributes:
        is_linear: Whether it depends on the function's argument. If not, it is a
            coefficient, such as an index or the slope of `sin` at the primal point.
        value: What a coefficient that the program is given holds. It may be a tracer.
        step: What computes any other coefficient, unless that is inside a loop.
        varies: Whether the pattern must hold for other values of it too.
        known: Its value on every run, once `known_value` has found that.
        is_rounded: Whether that value came from floating-point arithmetic.
    """

    aval: Any
    is_linear: bool = False
    value: ArrayLike | None = None
    step: "Step | None" = None
    varies: bool = False
    known: ArrayLike | None = None
    is_rounded: bool = False

    @property
    def shape(self) -> Shape:
        """The array's shape."""
        return self.aval.shape

    @property
    def size(self) -> int:
        """The number of its elements."""
        return math.prod(self.aval.shape)


@dataclasses.dataclass(eq=False)
class Step:
    """One primitive, applied to nodes. The host's copy of a step has no `eqn`."""

    name: str
    params: dict[str, Any]
    inputs: list[Node]
    outputs: list[Node]
    eqn: JaxprEqn | None

    def bind(self, operands: Sequence[ArrayLike | None]) -> list[jax.Array]:
        """Run the primitive."""
        assert self.eqn is not None
        primitive = self.eqn.primitive
        out = primitive.bind(*operands, **primitive.get_bind_params(self.params))
        return out if primitive.multiple_results else [out]


def ancestry(
    nodes: Sequence[Node], is_done: Callable[[Node], bool] = lambda _: False
) -> list[Node]:
    """These coefficients and all that they are computed from, sources first."""
    order: list[Node] = []
    seen: set[Node] = set()
    # An unrolled loop is too deep to recurse.
    stack = [(node, False) for node in nodes]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order.append(node)
        elif node not in seen and not is_done(node):
            seen.add(node)
            stack.append((node, True))
            stack.extend((x, False) for x in (node.step.inputs if node.step else ()))
    return order


def computed(nodes: Sequence[Node]) -> list[ArrayLike] | None:
    """Compute these coefficients at run time, or `None` if some cannot be."""
    order, values = ancestry(nodes), {}
    if any(node.step is None and node.value is None for node in order):
        return None
    for node in order:
        if (step := node.step) is None:
            values[node] = detached(node.value)
        elif node not in values:
            operands = [values[x] for x in step.inputs]
            values.update(zip(step.outputs, step.bind(operands)))
    return [values[node] for node in nodes]


def detached(x: Any) -> Any:
    """`x` without its derivative."""
    return jax.lax.stop_gradient(x) if is_traced(x) and _is_float(x) else x


# We evaluate constants while tracing, but XLA may round a float differently in the
# fused program. Then `x < 0.5` or `floor(x)` could differ from ours, so such a result
# counts as unknown. `_EXACT` primitives never round; in `_CONTINUOUS` ones a small
# error stays small.
_EXACT = {
    *("broadcast_in_dim", "concatenate", "dynamic_slice", "gather", "iota", "neg"),
    *("pad", "reshape", "rev", "select_n", "slice", "squeeze", "stack", "transpose"),
}
_CONTINUOUS = _EXACT | {
    *("abs", "add", "convert_element_type", "cos", "div", "dot_general", "exp"),
    *("integer_pow", "max", "min", "mul", "reduce_sum", "scatter", "scatter-add"),
    *("sin", "sqrt", "sub", "tanh"),
}


def known_value(node: Node) -> np.ndarray | None:
    """What a coefficient holds on every run, or `None` if that cannot be told."""
    if node.is_linear:
        return None
    order = ancestry([node], lambda x: x.varies or x.known is not None)
    for x in order:
        x.varies = _varies(x)
    if node.varies:
        return None
    with jax.core.eval_context():
        for x in order:
            if x.step is None:
                x.known = x.value
            elif x.known is None:
                results = x.step.bind([operand.known for operand in x.step.inputs])
                for output, result in zip(x.step.outputs, results):
                    output.known = result
                    output.is_rounded = _is_rounded(output, x.step)
    return np.asarray(node.known)


def known_columns(node: Node) -> list[np.ndarray | None]:
    """`known_value` for each column of indices, which JAX joins from their axes."""
    step, last = node.step, len(node.shape) - 1
    if step is None or step.name != "concatenate" or step.params["dimension"] != last:
        whole = known_value(node)
        return [None if whole is None else whole[..., i] for i in range(node.shape[-1])]
    return [column for part in step.inputs for column in known_columns(part)]


def _varies(node: Node) -> bool:
    """Decide this for a node whose sources are decided, and set `is_rounded`."""
    if (step := node.step) is None:
        return node.value is None or is_traced(node.value)
    if step.eqn is None or step.eqn.effects or any(x.varies for x in step.inputs):
        return True
    if any(x.size * 8 > get_dense_limit() for x in step.outputs):
        return True
    node.is_rounded = _is_rounded(node, step)
    smooth = step.name in _CONTINUOUS and _is_float(node.aval)
    if not smooth and any(x.is_rounded for x in step.inputs):
        return True
    # A loop or a branch may round floats where we cannot see it.
    return step.name in ("cond", "scan", "while") and any(
        _is_float(x.aval) for x in step.inputs
    )


def _is_rounded(node: Node, step: Step) -> bool:
    if step.name in _EXACT:
        return any(x.is_rounded for x in step.inputs)
    if step.name == "convert_element_type" and not _is_float(step.inputs[0].aval):
        return False
    return _is_float(node.aval)


def _is_float(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact)
