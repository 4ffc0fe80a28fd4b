"""`jax.custom_batching.custom_vmap`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from .._axes import stack, stacked_form
from .._context import operation
from .._forms import Form, build, forms_of, group, leaves_of, per_leaf
from .._join import conform, convert
from .._lazy import force, is_custom_form
from .._operation import Operation, Scope, dense, handles
from .._retrace import retrace
from .._run import run


@handles("custom_vmap_call", always=True)
def custom_vmap(op: Operation) -> Any:
    """Keep a `custom_vmap` rule for a `vmap` outside, which batches the leaves."""
    if op.is_plain():
        return NotImplemented
    call, scope = op.params["call"], op.scope
    items = list(map(force, op.items))
    program = retrace(scope, call, forms_of(items))
    outputs = [
        form if is_custom_form(form) and _stacks(form) else Form.plain(aval)
        for form, aval in zip(program.outputs, call.out_avals)
    ]
    program = conform(program, outputs)
    rule = _BatchRule(scope, op.params, program.inputs, outputs, op.avals)
    function = jax.custom_batching.custom_vmap(
        lambda *leaves: leaves_of(program(*build(program.inputs, leaves)))
    )
    function.def_vmap(lambda size, batched, *leaves: rule(size, batched, leaves))
    return build([form.knowing(None) for form in outputs], function(*leaves_of(items)))


def _stacks(form: Form) -> bool:
    return stacked_form(form, 2) is not None


@dataclasses.dataclass(frozen=True)
class _BatchRule:
    """A `custom_vmap` rule, run on Values stacked from batched leaves."""

    scope: Scope
    params: dict[str, Any]
    inputs: Sequence[Form]
    outputs: Sequence[Form]
    avals: Sequence[Any]

    def __call__(
        self, size: int, batched: Sequence[bool], leaves: Sequence[Any]
    ) -> tuple[list[Any], list[bool]]:
        flags = group(self.inputs, batched)
        with operation("custom_vmap"):
            items = [
                stack(form, part, flag, size) if any(flag) else form.build(part)
                for form, part, flag in zip(
                    self.inputs, group(self.inputs, leaves), flags
                )
            ]
            in_tree, out_batched = self.params["in_tree"], []

            def apply(*args: Any) -> list[Any]:
                in_batched = list(in_tree.unflatten([any(flag) for flag in flags]))
                outs, mask = self.params["rule"](
                    size, in_batched, *in_tree.unflatten(args)
                )
                out_batched.extend(jax.tree.leaves(mask))
                return jax.tree.leaves(outs)

            outs, avals = run(self.scope, apply, items, [None] * len(items))
            outs = [
                dense(x, aval)
                if form.tree is None
                else convert(x, (flag and stacked_form(form, size)) or form)
                for x, aval, form, flag in zip(outs, avals, self.outputs, out_batched)
            ]
        return leaves_of(outs), list(per_leaf(self.outputs, out_batched))
