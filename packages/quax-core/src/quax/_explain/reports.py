"""Seeing where a program falls back to dense arrays."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax

from .._errors import is_annotated
from .._jax import _compat
from .._jax._compat import Jaxpr, PyTree
from .._quaxify import call
from .._state import WATCHING, Watch
from .._values.watch import Materialisation, PlainArray, mark_p
from .gradients import observing

_STRICT = Watch(True, observing)

_NEEDS_VALUES = (AssertionError, AttributeError, LookupError, TypeError, ValueError)
"""How code that was written for a Value itself fails when it is given a tracer."""


class Explanation(tuple[Materialisation, ...]):
    """What `quax.explain` found: a tuple of `quax.Materialisation` that prints well."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "Nothing is materialised."


def explain(fn: Callable[..., Any]) -> Callable[..., Explanation]:
    """List each place where `fn` would materialise a Value, without running it.

    `fn` may be quaxified already or not. If it calls `quaxify` itself, as in
    `jax.grad(quaxify(f))`, it is traced as it stands; otherwise it is traced under
    `quaxify`, unless it needs the Values' own attributes. An operation that a type
    refuses raises here too.

    The list includes any dense gradient of a sparse or factored Value, and any plain
    array as large as a sparse Value that is over its dense limit.

    Examples:
        >>> import jax.numpy as jnp, quax
        >>> from quax.examples.zero import Zero
        >>> (entry,) = quax.explain(jnp.cos)(Zero((2, 3), jnp.float32))
        >>> entry.type.__name__, entry.primitive, entry.bytes
        ('Zero', 'cos', 24)
    """

    @functools.wraps(fn)
    def explained(*args: Any, **kwargs: Any) -> Explanation:
        arrays, rest = eqx.partition((fn, args, kwargs), _is_traced)

        def trace(apply: Callable[..., object]) -> Explanation:
            def run(arrays: PyTree) -> None:
                apply(*eqx.combine(arrays, rest))

            with _watching(watch):
                return _explanation(jax.make_jaxpr(run)(arrays).jaxpr)

        # A new Watch is a new key in each of JAX's caches, so all is traced afresh.
        watch, as_it_stands = Watch(False, observing), None
        try:
            as_it_stands = trace(lambda fn, args, kwargs: fn(*args, **kwargs))
        except Exception:
            # Code that expects arrays can fail on a Value in any way. If it has a
            # fault of its own, the second trace raises that.
            if watch.saw_quaxify:
                raise
        if as_it_stands is not None and watch.saw_quaxify:
            return as_it_stands
        try:
            return trace(call)
        except _NEEDS_VALUES as error:
            # An annotated error comes from a rule or a refusal, so it is the answer.
            if as_it_stands is None or is_annotated(error):
                raise
            return as_it_stands

    return explained


def _is_traced(x: object) -> bool:
    return eqx.is_array(x) or isinstance(x, jax.ShapeDtypeStruct)


def _explanation(jaxpr: Jaxpr) -> Explanation:
    """A jaxpr's entries, with a plain array only if its line has no other entry."""
    entries = list(_entries(jaxpr))
    lines = {entry.source for entry in entries if type(entry) is not PlainArray}
    kept = []
    for entry in entries:
        if type(entry) is not PlainArray or entry.source not in lines:
            kept.append(entry)
            lines.add(entry.source)
    return Explanation(kept)


def _entries(jaxpr: Jaxpr) -> Iterator[Materialisation]:
    for eqn in jaxpr.eqns:
        if eqn.primitive is mark_p:
            yield eqn.params["entry"]
        for inner in _compat.jaxprs_in_params(eqn.params):
            yield from _entries(inner)


@contextlib.contextmanager
def strict() -> Iterator[None]:
    """Make any materialisation in this block raise `quax.MaterialisationError`.

    So does a dense gradient of a sparse or factored Value. Jitted functions are
    traced again here, so an earlier compilation hides nothing.
    """
    with _watching(_STRICT):
        yield


@contextlib.contextmanager
def _watching(watch: Watch) -> Iterator[None]:
    # Unlike `setting`, this runs outside `enter`, so must itself recover from Ctrl-C.
    previous = WATCHING.get_local()
    try:
        WATCHING.set_local(watch)
        yield
    finally:
        WATCHING.set_local(previous)
