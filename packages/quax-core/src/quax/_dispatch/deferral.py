"""When the trace offers a step to `Value.defer_elementwise`."""

import dataclasses
from collections.abc import Callable, Sequence

from .._constants.facts import fact_of, is_constant
from .._constants.lazy import is_custom
from .._errors import source_line
from .._jax._compat import Params
from .._jax.jits import leaves_placement_alone
from .._jax.programs import is_elementwise_program
from .._values.base import is_value
from .._values.deferred import is_deferred
from .._values.value import Item, Value
from .._values.watch import Origin


def shared_hook(items: Sequence[Item]) -> Callable[..., Item] | None:
    """The `defer_elementwise` that all the Values among these override, if any."""
    hooks = {type(x).defer_elementwise for x in items if is_custom(x)}
    if len(hooks) != 1 or Value.defer_elementwise in hooks:
        return None
    return hooks.pop()


def is_spliced(items: Sequence[Item], params: Params) -> bool:
    """Whether to run a jit's steps in its caller, so that they can be deferred."""
    return (
        shared_hook(items) is not None
        and leaves_placement_alone(params)
        and is_elementwise_program(params["jaxpr"].jaxpr, picking=True)
    )


def stays_deferred(items: Sequence[Item]) -> bool:
    """Whether deferral may reach into and out of a `custom_jvp` of these operands.

    Only if the plain operands are constants. The tangent of any other could make the
    result's tangent dense, which a deferred result has no place for.
    """
    facts = (fact_of(x) for x in items if not is_value(x))
    return shared_hook(items) is not None and all(map(is_constant, facts))


def with_origin(out: Item, name: str, items: Sequence[Item]) -> Item:
    """A hook's result; if deferred, it knows which operation began the chain."""
    if not is_deferred(out):
        return out
    origins = (x._origin for x in items if is_deferred(x))
    if (origin := next(filter(None, origins), None)) is None:
        origin = Origin(type(next(filter(is_custom, items))), name, source_line())
    return dataclasses.replace(out, _origin=origin)
