"""Telling whether a `jit` is a call of a function that has rules.

A jaxpr names its function's source line, but JAX gives the same line to a `partial`
of the function, to its `grad`, to a `functools.wraps` wrapper, to another closure of
the same code, and to a call whose unused results it has pruned. So the line only
picks the candidates, and each is then checked in one of two ways:

- The jaxpr comes from the function's own `jax.jit` object, and is at most batched.
- It equals a trace of the function, or what is left of one after pruning.
"""

import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from .._jax import _compat, primitives
from .._jax._compat import Aval, DebugInfo, Jaxpr, PyTree
from .._jax.jaxprs import (
    array_types,
    close,
    evaluate,
    keeping_results,
    stage,
    without_dead_code,
)
from .._jax.jits import (
    Jitted,
    comes_from,
    original_traces,
    python_function,
    static_parameters,
)
from .._jax.programs import same_program
from .._state import WATCHING, setting


class Match(NamedTuple):
    """How a jit relates to a function.

    Attributes:
        whole: The function's program, if JAX has pruned the jit's own; else `None`.
        kept: Which of the results of `whole` the jit has.
    """

    whole: Jaxpr | None = None
    kept: tuple[bool, ...] = ()


_CHOICES = 256
"""How many subsets of a function's results we compare with a pruned jaxpr."""

_matches: weakref.WeakKeyDictionary[Jaxpr, dict[Jitted, Match | None]] = (
    weakref.WeakKeyDictionary()
)


def match(jaxpr: Jaxpr, jitted: Jitted) -> Match | None:
    """How a jit's jaxpr relates to a function with its source line, if it does."""
    found = _matches.setdefault(jaxpr, {})
    if jitted not in found:
        found[jitted] = _match(jaxpr, jitted)
    return found[jitted]


def _match(jaxpr: Jaxpr, jitted: Jitted) -> Match | None:
    info = jaxpr.jaxpr.debug_info
    if info.arg_names is None:  # Differentiation drops the names; batching does not.
        return None
    is_own = comes_from(info, jitted)
    if is_own and _is_whole(jaxpr, jitted):
        return Match()
    trimmed = without_dead_code(jaxpr)
    for whole in _traces(jaxpr, jitted, is_own):
        # A batched jaxpr may not name its results, so we try each choice of them.
        positions = range(len(whole.out_avals))
        choices = itertools.combinations(positions, len(jaxpr.out_avals))
        for chosen in itertools.islice(choices, _CHOICES):
            kept = [position in chosen for position in positions]
            if same_program(keeping_results(whole, kept), trimmed):
                return Match() if all(kept) else Match(whole, tuple(kept))
    return None


def _is_whole(jaxpr: Jaxpr, jitted: Jitted) -> bool:
    """Whether a jaxpr of the function's own has lost no argument and no result."""
    info, count = jaxpr.jaxpr.debug_info, len(jaxpr.out_avals)
    wanted = set(info.arg_names or ())
    if info.result_paths == ("result",) and _is_a_call(jitted, info):
        return True  # It returns one array.
    originals = list(original_traces(info))
    # Batching passes on the very tuple of names, and pruning makes a new one.
    origins = [x for x in originals if x[0] is info.arg_names]
    if not origins:
        origins = [x for x in originals if set(x[0] or ()) >= wanted]
    traces = [(names, _try_tracing(trace)) for names, trace in origins]
    counts = [(names, len(t.out_avals)) for names, t in traces if t is not None]
    return (info.arg_names, count) in counts and all(n <= count for _, n in counts)


def _is_a_call(jitted: Jitted, info: DebugInfo) -> bool:
    """Whether a jaxpr's arguments are parameters, and include each required array."""
    parameters = inspect.signature(jitted).parameters
    required = {name for name, p in parameters.items() if p.default is p.empty}
    required -= set(static_parameters(jitted))
    return required <= set(info.arg_names or ()) <= set(parameters)


def _traces(jaxpr: Jaxpr, jitted: Jitted, is_own: bool) -> Iterator[Jaxpr]:
    """Traces of the function that a jaxpr may equal, or may be a part of."""
    info = jaxpr.jaxpr.debug_info
    yield from _unbatched_traces(info, jitted, jaxpr.in_avals)

    def batched(depth: int) -> Jaxpr:
        fn = functools.partial(_call_by_name, jitted, jitted, info)
        for _ in range(depth):
            fn = jax.vmap(fn)
        eqns = stage(fn, jaxpr.in_avals)[0].eqns
        return {e.primitive: e for e in eqns}[primitives.JIT].params["jaxpr"]

    if not is_own or not _is_a_call(jitted, info):
        return
    for depth in (1, 2):
        whole = _try_tracing(functools.partial(batched, depth))
        if whole is not None and whole.in_avals == jaxpr.in_avals:
            yield whole


def _unbatched_traces(
    info: DebugInfo, jitted: Jitted, avals: Sequence[Aval]
) -> Iterator[Jaxpr]:
    """Each trace that we can find or make of the function, on these operands."""
    originals = original_traces(info) if comes_from(info, jitted) else ()
    makers = [trace for names, trace in originals if names == info.arg_names]
    if _is_a_call(jitted, info):
        body = python_function(jitted)
        call = functools.partial(_call_by_name, jitted, body, info)
        makers.append(lambda: close(*stage(call, avals)))
    for whole in map(_try_tracing, makers):
        if whole is not None and list(whole.in_avals) == list(avals):
            yield whole


def _call_by_name(
    jitted: Jitted,
    function: Callable[..., PyTree],
    info: DebugInfo,
    *arrays: Array,
) -> list[Array]:
    bound = inspect.signature(jitted).bind_partial()
    bound.arguments.update(zip(info.arg_names or (), arrays))
    return jax.tree.leaves(function(*bound.args, **bound.kwargs))


class Batching(NamedTuple):
    """How many leading batch axes there are, and which operands have them."""

    rank: int
    operands: tuple[bool, ...]


_MOST_BATCH_AXES = 4


@_compat.cached_by_jaxpr
def batching(jaxpr: Jaxpr, jitted: Jitted) -> Batching | None:
    """How `vmap` has batched a function's jaxpr; `None` unless on leading axes.

    A jaxpr does not say, and nor do the shapes of square arrays. So we batch the
    function in each way that fits the shapes, and compare the programs.
    """
    info, avals = jaxpr.jaxpr.debug_info, array_types(jaxpr.jaxpr.invars)
    if _compat.BATCHING_DROPS_RESULT_NAMES and info.result_paths is not None:
        return Batching(0, (False,) * len(avals))
    shape = max((aval.shape for aval in array_types(jaxpr.jaxpr.outvars)), key=len)
    for rank in range(min(_MOST_BATCH_AXES, len(shape)) + 1):
        fits = [rank > 0 and aval.shape[:rank] == shape[:rank] for aval in avals]
        choices = [(True, False) if fit else (False,) for fit in fits]
        for mapped in itertools.product(*choices):
            if rank > 0 and not any(mapped):
                continue
            if _is_batched_so(jaxpr, jitted, rank, mapped):
                return Batching(rank, mapped)
    return None


def _is_batched_so(
    jaxpr: Jaxpr, jitted: Jitted, rank: int, mapped: Sequence[bool]
) -> bool:
    avals: list[Any] = list(jaxpr.in_avals)
    for _ in range(rank):
        avals = [
            _compat.sliced_aval(a.shape[0], a) if flag else a
            for a, flag in zip(avals, mapped)
        ]

    def batched(whole: Jaxpr) -> Jaxpr:
        fn = functools.partial(evaluate, whole)
        in_axes = tuple(0 if flag else None for flag in mapped)
        # A result that no batched operand reaches stays as it was.
        pairs = zip(array_types(jaxpr.jaxpr.outvars), array_types(whole.jaxpr.outvars))
        out_axes = [0 if a.ndim > b.ndim else None for a, b in pairs]
        for _ in range(rank):
            fn = jax.vmap(fn, in_axes, out_axes)
        return close(*stage(fn, jaxpr.in_avals))

    wholes = _unbatched_traces(jaxpr.jaxpr.debug_info, jitted, avals)
    programs = (_try_tracing(functools.partial(batched, whole)) for whole in wholes)
    return any(
        same_program(without_dead_code(program), without_dead_code(jaxpr), rules=False)
        for program in programs
        if program is not None
    )


def _try_tracing(trace: Callable[[], Jaxpr]) -> Jaxpr | None:
    """A trace of the function, or `None` if it does not take such arguments here."""
    try:
        with setting(WATCHING, None):
            return trace()
    except _BAD_ARGUMENTS:
        return None


# A `NameError` is how JAX reports a mesh axis or a `vmap` axis that is not in scope.
_BAD_ARGUMENTS = (
    AssertionError,
    LookupError,
    NameError,
    NotImplementedError,
    TypeError,
    ValueError,
)
