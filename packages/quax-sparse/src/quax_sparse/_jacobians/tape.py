"""A traced program as one flat list of steps, with its calls and branches opened."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import (
    Jaxpr,
    JaxprEqn,
    Literal,
    jaxpr_as_fun,
    jaxprs_in_params,
)

from .._index.arrays import PyTree
from .nodes import Node, Step, known_value

# The parameter that holds the program of each kind of call.
_CALLS = {
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "jit": "jaxpr",
    "linear_call": "callee",
    "remat2": "jaxpr",
}
# These return their operands, and so need no step.
_IDENTITIES = {
    "copy",
    "device_put",
    "name",
    "nonbatchable",
    "nondifferentiable_backward",
    "optimization_barrier",
    "sharding_constraint",
    "stop_gradient",
}
_MOST_UNROLLED = 20_000
"""A `scan` that comes to more steps is treated as a loop of unknown length."""


@dataclasses.dataclass
class Loop:
    """The body of a loop that is not unrolled. Its outputs start with the carry."""

    steps: list[Step]
    carry: list[Node]
    outputs: list[Node]


class Tape:
    """Collects the steps that read the vector to which a linear function is applied."""

    def __init__(self) -> None:
        self.steps: list[Step] = []

    def inline(self, program: Any, inputs: Sequence[Node]) -> list[Node]:
        """Record a jaxpr, and return its results."""
        jaxpr = getattr(program, "jaxpr", program)
        consts = zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True)
        nodes = {var: Node(var.aval, value=value) for var, value in consts}
        nodes.update(zip(jaxpr.invars, inputs, strict=True))

        def read(var: Any) -> Node:
            is_literal = isinstance(var, Literal)
            return Node(var.aval, value=var.val) if is_literal else nodes[var]

        for eqn in jaxpr.eqns:
            outputs = self._equation(eqn, list(map(read, eqn.invars)))
            nodes.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _call(self, function: Callable[..., PyTree], *inputs: Node) -> list[Node]:
        return self.inline(jax.make_jaxpr(function)(*(x.aval for x in inputs)), inputs)

    def _equation(self, eqn: JaxprEqn, inputs: list[Node]) -> list[Node]:
        name, params = eqn.primitive.name, eqn.params
        if name in _IDENTITIES:
            return inputs
        if name in _CALLS:
            return self.inline(params[_CALLS[name]], inputs)
        is_linear = any(x.is_linear for x in inputs)
        if is_linear and name in _OPENED:
            return _OPENED[name](self, eqn, inputs)
        outputs = [Node(var.aval, is_linear) for var in eqn.outvars]
        step = Step(name, params, inputs, outputs, eqn)
        if not is_linear:
            for x in outputs:
                x.step = step
        elif any(hasattr(x.aval, "inner_aval") for x in inputs + outputs):
            raise ValueError(
                f"Cannot find a sparsity pattern through `{name}`, which uses a "
                "mutable `jax.Ref`. Use `x.at[...]` on an ordinary array instead."
            )
        else:
            self.steps.append(step)
        return outputs

    def _linear_solve(self, eqn: JaxprEqn, inputs: list[Node]) -> list[Node]:
        lengths = eqn.params["const_lengths"]
        consts = inputs[lengths.matvec + lengths.vecmat :][: lengths.solve]
        return self.inline(eqn.params["jaxprs"].solve, consts + inputs[sum(lengths) :])

    def _cond(self, eqn: JaxprEqn, inputs: list[Node]) -> list[Node]:
        (index, *operands), branches = inputs, eqn.params["branches"]
        if (chosen := known_value(index)) is not None and 0 <= chosen < len(branches):
            return self.inline(branches[int(chosen)], operands)
        results = [self.inline(branch, operands) for branch in branches]
        return [self._call(lax.select_n, index, *cases)[0] for cases in zip(*results)]

    def _while(self, eqn: JaxprEqn, inputs: list[Node]) -> list[Node]:
        operands = inputs[eqn.params["cond_nconsts"] :]
        count = eqn.params["body_nconsts"]
        consts, carry = operands[:count], operands[count:]
        return self._loop(eqn, eqn.params["body_jaxpr"], consts, carry, [])

    def _scan(self, eqn: JaxprEqn, inputs: list[Node]) -> list[Node]:
        params = eqn.params
        body, length = params["jaxpr"], params["length"]
        if "num_consts" in params:
            n_consts, n_carry = params["num_consts"], params["num_carry"]
        else:
            n_consts, n_carry, _ = map(len, params["ft_in"].unpack())
        consts, rest = inputs[:n_consts], inputs[n_consts:]
        carry, xs = rest[:n_carry], rest[n_carry:]
        if not length:
            return carry + [Node(var.aval) for var in eqn.outvars[n_carry:]]
        if not carry and not eqn.effects:  # As in `lax.map`, the turns are independent.
            axes = (None,) * len(consts) + (0,) * len(xs)
            mapped = jax.vmap(jaxpr_as_fun(body), axes, axis_size=length)
            return self._call(mapped, *inputs)
        if length * _size(body) > _MOST_UNROLLED:
            # A sum has the pattern of all the turns together.
            total = lambda x: self._call(lambda x: x.sum(0), x)[0]
            avals = body.in_avals[len(consts) + n_carry :]
            slices = [total(x) if x.is_linear else Node(a) for x, a in zip(xs, avals)]
            outs = self._loop(eqn, body, consts, carry, slices)
            repeat = lambda y: lax.broadcast(y, (length,))
            return outs[:n_carry] + [self._call(repeat, y)[0] for y in outs[n_carry:]]
        slices, turns = [self._call(list, x) for x in xs], {}
        for i in reversed(range(length)) if params["reverse"] else range(length):
            outs = self.inline(body, consts + carry + [x[i] for x in slices])
            carry, turns[i] = outs[:n_carry], outs[n_carry:]
        ys = zip(*(turns[i] for i in range(length)))
        return carry + [self._call(lambda *y: jnp.stack(y), *y)[0] for y in ys]

    def _loop(
        self,
        eqn: JaxprEqn,
        body: Any,
        consts: list[Node],
        start: list[Node],
        xs: list[Node],
    ) -> list[Node]:
        """Record a loop as one step, once it is clear which of its carry is linear."""
        flags = [x.is_linear for x in start]
        while True:
            inner = Tape()
            carry = [Node(x.aval, flag) for x, flag in zip(start, flags)]
            results = inner.inline(body, consts + carry + xs)
            flags = [x.is_linear or y.is_linear for x, y in zip(carry, results)]
            if flags == [x.is_linear for x in carry]:
                break
        outputs = [Node(x.aval, x.is_linear) for x in carry + results[len(carry) :]]
        params = {"loop": Loop(needed(inner.steps, results), carry, results)}
        name = eqn.primitive.name
        self.steps.append(Step(name, params, start + consts + xs, outputs, eqn))
        return outputs


_OPENED = {
    "cond": Tape._cond,
    "custom_linear_solve": Tape._linear_solve,
    "scan": Tape._scan,
    "while": Tape._while,
}


def _size(jaxpr: Jaxpr) -> int:
    """Roughly how many steps a jaxpr becomes."""
    total = 0
    for eqn in jaxpr.eqns:
        inner = sum(map(_size, jaxprs_in_params(eqn.params)))
        total += max(1, eqn.params.get("length", 1) * inner)
    return total


def needed(steps: Sequence[Step], outputs: Iterable[Node]) -> list[Step]:
    """The steps that these outputs depend on, in order."""
    live, kept = set(outputs), []
    for step in reversed(steps):
        if live.intersection(step.outputs):
            kept.append(step)
            live.update(step.inputs)
    return kept[::-1]


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Those of a jaxpr and of all its sub-programs."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def uses(jaxpr: Jaxpr, name: str) -> bool:
    """Whether a primitive occurs anywhere in a jaxpr."""
    return any(eqn.primitive.name == name for eqn in equations(jaxpr))
