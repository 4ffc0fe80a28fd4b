"""Following a type from carry to carry, without tracing the whole body for each.

In a delay line, each iteration hands a Value to the next of n carries. Finding their
types takes n passes, and each pass over the whole body would take n steps. So these
passes apply only the equations whose operands have changed.
"""

import collections
import heapq
from collections.abc import Callable, Sequence

from jax.extend.core import Literal

from .._constants.facts import fact_of
from .._constants.zeros import zeros_of
from .._dispatch.operation import Scope
from .._dispatch.run import run
from .._jax._compat import Atom, Jaxpr
from .._jax.jaxprs import apply_equation
from .._subprograms.retrace import trace
from .._subprograms.specs import OperandSpec
from .._values.refusal import attempt
from .._values.value import Item

Meet = Callable[[dict[int, OperandSpec]], dict[int, OperandSpec]]
"""From some carries' results, by position, to the specs of those that then change."""


def spread(
    scope: Scope,
    body: Jaxpr,
    consts: Sequence[Item],
    slices: Sequence[OperandSpec],
    carried: Sequence[OperandSpec],
    meet: Meet,
    follows_zeros: bool,
) -> None:
    """Make passes over a loop's body until `meet` changes nothing, or a step fails."""
    jaxpr = body.jaxpr
    readers, carriers = collections.defaultdict(list), collections.defaultdict(list)
    for index, eqn in enumerate(jaxpr.eqns):
        for var in eqn.invars:
            readers[id(var)].append(index)
    for position, var in enumerate(jaxpr.outvars[: len(carried)]):
        carriers[id(var)].append(position)
    items: dict[int, Item] = {}
    steps, waiting, results = [], set(), set()

    def read(var: Atom) -> Item:
        return var.val if isinstance(var, Literal) else items[id(var)]

    def spec_of(item: Item) -> OperandSpec:
        spec = OperandSpec.of(item)
        return spec.with_zeros(zeros_of(item)) if follows_zeros else spec

    def is_alike(a: Item, b: Item) -> bool:
        first, second = spec_of(a), spec_of(b)
        same_knowledge = fact_of(a) == fact_of(b) and first.zeros == second.zeros
        return same_knowledge and first.matches(second)

    def write(var: Atom, item: Item) -> None:
        is_new = id(var) not in items or not is_alike(items[id(var)], item)
        items[id(var)] = item
        if is_new:
            results.update(carriers[id(var)])
            for index in set(readers[id(var)]) - waiting:
                waiting.add(index)
                heapq.heappush(steps, index)

    def one_pass() -> dict[int, OperandSpec]:
        while steps:
            waiting.remove(index := heapq.heappop(steps))
            eqn = jaxpr.eqns[index]
            operands, avals = list(map(read, eqn.invars)), [v.aval for v in eqn.invars]
            step = lambda *xs, eqn=eqn: apply_equation(eqn, xs)
            outs, _ = run(scope, step, operands, avals, defer=True)
            for var, item in zip(eqn.outvars, outs):
                write(var, item)
        found = {i: read(jaxpr.outvars[i]) for i in results}
        results.clear()
        finished, _ = run(scope, lambda *xs: xs, [*found.values()], [None] * len(found))
        return dict(zip(found, map(spec_of, finished)))

    def passes(*inputs: Item) -> list[Item]:
        steps.extend(range(len(jaxpr.eqns)))
        waiting.update(steps)
        given = [*body.consts, *consts, *inputs]
        for var, item in zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True):
            write(var, item)
        try:
            # If a step fails, the next ordinary pass raises the same error.
            while found := attempt(one_pass)[0]:
                for position, spec in meet(found).items():
                    write(jaxpr.invars[len(consts) + position], spec.dummy())
        finally:
            items.clear()  # Its tracers must not outlive their trace.
        return []

    trace(passes, [*carried, *slices])
