"""Quax leaves the process as it found it, after deep nesting or Ctrl-C."""

import gc
import random
import sys

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from sample_types import Box, Sealed, assert_close, dense, normal

import quax

X = normal(0, 3)


@pytest.mark.unchecked_leaks
def test_deep_nesting():
    fn, limit = lambda x: x, sys.getrecursionlimit()
    for _ in range(24):
        fn = jax.jit(lambda x, inner=fn: inner(x) + 1)
    assert_close(quax.quaxify(fn)(Sealed(X)).array, X + 24)
    assert sys.getrecursionlimit() == limit


@pytest.mark.unchecked_leaks
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_interrupt_at_any_line_of_quax():
    def program(x):
        y = jax.nn.relu(jax.jit(lambda x: x * Box(X))(x))
        return lax.fori_loop(0, 2, lambda _, c: c + y, jnp.zeros(3))

    def run(stop):
        """Trace the program, with Ctrl-C at Quax's line number `stop`."""
        count = 0

        def on_line(frame, event, _):
            nonlocal count
            if not frame.f_globals.get("__name__", "").startswith("quax."):
                return None
            count += event == "line"
            if count == stop:
                raise KeyboardInterrupt
            return on_line

        quaxified, previous = quax.quaxify(program), sys.gettrace()

        def traced(x):
            sys.settrace(on_line)
            try:
                return quaxified(x)
            except KeyboardInterrupt:
                assert type(jnp.sin(X)) is type(x.array)  # JAX's trace is current.
            finally:
                sys.settrace(previous)

        jax.make_jaxpr(traced)(Box(X))
        return count

    total = min(run(-1), run(-1))
    ends = [*range(1, 60), *range(total - 60, total)]
    for stop in ends + random.Random(0).sample(range(total), 100):
        run(stop)
        assert not quax.is_lifting(Box(X))
    gc.collect()
    assert not quax.is_lifting(Box(X))
    assert_close(dense(quax.quaxify(program)(Box(X))), 2 * X * X)
