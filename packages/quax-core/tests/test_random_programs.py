"""Random programs on the sample types, compared with the dense program."""

import jax
import pytest
import random_programs as programs
from sample_types import (
    Bare,
    Box,
    HookedScaled,
    Pair,
    assert_close,
    dense,
    low_rank,
    normal,
)

import quax
from quax._constants import lazy
from quax._handlers import carries

pytestmark = pytest.mark.sweep

C = programs.C
STEPS = [*programs.STEPS, lambda x, y: x * (Box(C) if quax.is_lifting(Box(C)) else C)]
KINDS = [
    lambda s: normal(s, 3, 3),
    lambda s: Bare(normal(s, 3, 3)),
    lambda s: Box(normal(s, 3, 3)),
    lambda s: Pair(normal(s, 3, 3), normal(s + 1, 3, 3)),
    lambda s: low_rank(1, seed=s),
    lambda s: low_rank(3, seed=s),
    lambda s: HookedScaled(normal(s, 3, 3), normal(s + 1, 3)),
]


def arguments(seed, choose):
    return tuple(jax.tree.map(lambda x: x / 2, choose(KINDS)(seed + i)) for i in (0, 7))


def check(seed):
    seed, mode, args, theirs = programs.draw(seed, STEPS, arguments, dense)
    for fn in programs.both_ways(programs.program(seed, mode, STEPS)):
        ours = programs.eager_or_jit(seed)(lambda xs, fn=fn: dense(fn(*xs)))
        assert_close(programs.measure(mode, ours, args), theirs, 2e-3)


@pytest.mark.unchecked_leaks
@pytest.mark.parametrize("seed", programs.seeds(30))
def test_random_program(seed):
    check(seed)


@pytest.mark.unchecked_leaks
@pytest.mark.parametrize("seed", programs.seeds(8))
def test_random_program_with_thresholds_lowered(seed, monkeypatch):
    monkeypatch.setattr(lazy, "LAZY_SIZE", 1)
    monkeypatch.setattr(lazy, "EAGER_LAZY_SIZE", 1)
    monkeypatch.setattr(carries, "MANY_CARRIES", 0)
    try:
        check(seed + 500_000)
    finally:
        jax.clear_caches()  # The threshold is no part of their keys.
