"""A shortcut for eager code that calls a jitted function on plain arrays.

A training loop does so at each step, with hundreds of leaves. If Quax has nothing to
add to such a call, it should not spend time on each of them.
"""

import weakref
from collections.abc import Sequence
from types import NotImplementedType

from jax import Array

from .._constants.facts import fact_of, portable
from .._constants.recipes import are_constants, as_arguments
from .._constants.zeros import NO, of_results, zeros_of
from .._dispatch.operation import SHORTCUTS, Scope
from .._dispatch.registry import PRIMITIVE_RULES
from .._jax import _compat, primitives
from .._jax._compat import Jaxpr, Params, Tracer
from .._state import LIFTING, WATCHING, setting, state
from .._subprograms.cache import LRUCache
from .._subprograms.retrace import VARIANTS, retrace
from .._subprograms.specs import OperandSpec
from .._values.value import Item

_programs: weakref.WeakKeyDictionary[Jaxpr, LRUCache] = weakref.WeakKeyDictionary()


def _call(
    scope: Scope, args: Sequence[Item], params: Params
) -> list[Array] | NotImplementedType:
    is_observed = WATCHING.value is not None or state.budgets
    if is_observed or primitives.JIT in PRIMITIVE_RULES or are_constants(args):
        return NotImplemented
    table = state.known or {}
    others = [x for x in args if type(x) is not _compat.ArrayImpl or id(x) in table]
    if not all(map(_tells_nothing, others)):
        return NotImplemented
    jaxpr = params["jaxpr"]
    if (cache := _programs.get(jaxpr)) is None:
        cache = _programs[jaxpr] = LRUCache(VARIANTS)
    with _compat.set_current_trace(_compat.eval_trace), setting(LIFTING, None):
        key = scope.lifting, scope.outer_held
        program = cache.get(key, lambda: _program_on_arrays(scope, jaxpr))
        if program is NotImplemented:
            return NotImplemented
        return primitives.JIT.impl(*args, **params | {"jaxpr": program})


SHORTCUTS[primitives.JIT] = _call


def _tells_nothing(x: Item) -> bool:
    """Whether a jitted function would know nothing of this operand but its type."""
    if isinstance(x, Tracer) or portable(fact_of(x)) is not None:
        return False
    return zeros_of(x, reads=False) is NO and as_arguments([x]) == [None]


def _program_on_arrays(scope: Scope, jaxpr: Jaxpr) -> Jaxpr | NotImplementedType:
    """The program to run, unless something is known of its results."""
    count = len(jaxpr.in_avals)
    if jaxpr.jaxpr.is_high:
        return NotImplemented
    program = retrace(scope, jaxpr, list(map(OperandSpec.plain, jaxpr.in_avals)))
    if any(spec.tree is not None or spec.fact is not None for spec in program.outputs):
        return NotImplemented
    zeros = of_results(jaxpr, [NO] * count, [None] * count)
    if not program.is_reusable or any(found is not NO for found in zeros):
        return NotImplemented
    return program.closed_jaxpr
