"""`jax.custom_batching.custom_vmap`."""

import dataclasses
from collections.abc import Sequence
from types import NotImplementedType

import jax
from jax import Array

from .._constants.lazy import allocated
from .._dispatch.operation import Operation, Scope, dense, handles
from .._dispatch.run import run
from .._errors import as_operation
from .._jax._compat import Params
from .._subprograms.axes import stack, stacked_spec
from .._subprograms.joining import conform, convert
from .._subprograms.retrace import retrace
from .._subprograms.specs import (
    OperandSpec,
    build,
    group,
    is_custom_spec,
    per_leaf,
    specs_of,
)
from .._values.leaves import leaves_of
from .._values.value import Item


@handles("custom_vmap_call", always=True)
def custom_vmap(op: Operation) -> list[Item] | NotImplementedType:
    """Keep a `custom_vmap` rule for a `vmap` outside, which batches the leaves."""
    if op.is_plain():
        return NotImplemented
    call, scope = op.params["call"], op.scope
    items = list(map(allocated, op.items))
    program = retrace(scope, call, specs_of(items))
    outputs = [
        spec if is_custom_spec(spec) and _stacks(spec) else OperandSpec.plain(aval)
        for spec, aval in zip(program.outputs, call.out_avals)
    ]
    program = conform(program, outputs)
    rule = _BatchRule(scope, op.params, program.inputs, outputs)
    function = jax.custom_batching.custom_vmap(
        lambda *leaves: leaves_of(program(*build(program.inputs, leaves)))
    )
    function.def_vmap(as_operation("custom_vmap", rule))
    return build([spec.knowing(None) for spec in outputs], function(*leaves_of(items)))


def _stacks(spec: OperandSpec) -> bool:
    return stacked_spec(spec, 2) is not None


@dataclasses.dataclass(frozen=True)
class _BatchRule:
    """A `custom_vmap` rule, run on Values stacked from batched leaves."""

    scope: Scope
    params: Params
    inputs: Sequence[OperandSpec]
    outputs: Sequence[OperandSpec]

    def __call__(
        self, size: int, batched: Sequence[bool], *leaves: Array
    ) -> tuple[list[Array], list[bool]]:
        flags = group(self.inputs, batched)
        items = [
            stack(spec, part, flag, size) if any(flag) else spec.build(part)
            for spec, part, flag in zip(self.inputs, group(self.inputs, leaves), flags)
        ]
        in_tree, out_batched = self.params["in_tree"], []

        def apply(*args: Array) -> list[Array]:
            in_batched = list(in_tree.unflatten([any(flag) for flag in flags]))
            outs, mask = self.params["rule"](size, in_batched, *in_tree.unflatten(args))
            out_batched.extend(jax.tree.leaves(mask))
            return jax.tree.leaves(outs)

        outs, avals = run(self.scope, apply, items, [None] * len(items))
        results = []
        for x, aval, spec, is_batched in zip(outs, avals, self.outputs, out_batched):
            if spec.tree is None:
                results.append(dense(x, aval))
            else:
                stacked = stacked_spec(spec, size) if is_batched else None
                results.append(convert(x, stacked or spec))
        return leaves_of(results), list(per_leaf(self.outputs, out_batched))
