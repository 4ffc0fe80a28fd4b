"""Random programs on the three real types, compared with the dense program."""

import jax
import jax.numpy as jnp
import numpy as np
import pint
import pytest
import random_programs as programs
from sample_types import assert_close, normal

import quax
import quax_lora
from quax._constants import lazy, recipes
from quax._handlers import carries
from quax_sparse import BCOO
from quax_sparse._index import ordering
from quax_sparse._rules import marks
from quax_units import Quantity, magnitude

pytestmark = pytest.mark.sweep

C = programs.C
STEPS = [
    *programs.STEPS,
    lambda x, y: x + jnp.eye(3, k=1),
    lambda x, y: jnp.diag(jnp.sin(y.sum(0))) @ x,
    lambda x, y: jax.jacfwd(lambda v: x @ jnp.sin(v))(y.sum(1)),
    lambda x, y: jnp.diag(jnp.diag(x)) - jnp.tril(y),
]


@pytest.fixture
def seed(request, monkeypatch):
    """The seed. For every third, the thresholds of size are lowered."""
    if is_lazy := request.param % 3 == 2:
        monkeypatch.setattr(lazy, "LAZY_SIZE", 1)
        monkeypatch.setattr(lazy, "EAGER_LAZY_SIZE", 1)
        monkeypatch.setattr(carries, "MANY_CARRIES", 0)
        monkeypatch.setattr(recipes, "HUGE", 9)
        monkeypatch.setattr(marks, "LARGE", 9)
        monkeypatch.setattr(ordering, "SMALL", 1)
    yield request.param
    if is_lazy:
        jax.clear_caches()  # The threshold is no part of their keys.


def check(seed, arguments, build, **options):
    """`build` makes the Values from the arrays that are differentiated."""
    dense = lambda xs: [quax.materialise(x) for x in build(xs)]
    seed, mode, args, theirs = programs.draw(seed, STEPS, arguments, dense, **options)
    program = programs.program(seed, mode, STEPS, **options)
    for fn in programs.both_ways(program):
        ours = lambda xs, fn=fn: quax.materialise(fn(*build(xs)))
        ours = programs.eager_or_jit(seed)(ours)
        assert_close(programs.measure(mode, ours, args), theirs, 2e-3)


@pytest.mark.parametrize("seed", programs.seeds(9), indirect=True)
def test_sparse(seed):
    rng = np.random.default_rng(seed)
    indices, planned = rng.integers(0, 3, (2, 4, 2)), rng.random(2) < 0.5

    def build(values):
        arrays = [BCOO(pair, shape=(3, 3)) for pair in zip(values, indices)]
        return [a.plan() if flag else a for a, flag in zip(arrays, planned)]

    check(
        seed, lambda s, _: (normal(s, 4) / 2, normal(s + 7, 4) / 2), build, sparse=True
    )


@pytest.mark.parametrize("seed", programs.seeds(6), indirect=True)
def test_lora(seed):
    weights = {"weight": normal(seed, 3, 3) / 2}
    model = quax_lora.loraify(weights, rank=2, key=jax.random.key(seed))
    trainable, frozen = quax_lora.partition(model)

    def arguments(seed, _):
        moved = jax.tree.map(lambda x: x + normal(seed, *x.shape) / 4, trainable)
        return moved, normal(seed + 7, 3, 3) / 2

    def build(args):
        return quax_lora.combine(args[0], frozen)["weight"], args[1]

    check(seed, arguments, build)


def steps_in(unit):
    return [
        *programs.LINEAR_STEPS,
        lambda x, y: jnp.sin(x / unit) * y,
        lambda x, y: jnp.tanh(x @ y / unit / unit) * unit,
        lambda x, y: C * unit + y,
        lambda x, y: jnp.eye(3) * unit + jnp.diag(jnp.diag(x)),
        lambda x, y: jnp.linalg.solve(C + 4 * jnp.eye(3), x) + y,
        lambda x, y: jnp.hypot(x, 2 * unit) - y,
    ]


def run_in_units(seed):
    """Whether a program on kilometres and centimetres ran, as it does in metres."""
    arguments = lambda s, _: (normal(s, 3, 3) / 2, normal(s + 7, 3, 3) / 2)
    seed, mode, args, theirs = programs.draw(seed, steps_in(1.0), arguments, tuple)
    metre = Quantity(1000.0, "mm")
    program = programs.program(seed, mode, steps_in(metre), unit=metre)

    def runs(fn):
        in_metres = lambda xs: fn(
            Quantity(xs[0] / 1000, "km"), Quantity(xs[1] * 100, "cm")
        )
        try:
            ours = programs.measure(mode, programs.eager_or_jit(seed)(in_metres), args)
        except pint.DimensionalityError:
            return (
                False  # A custom derivative may give a tangent to zeros with no unit.
            )
        assert_close(ours, theirs, 2e-3)
        return True

    ways = programs.both_ways(lambda x, y: magnitude(program(x, y), "m"))
    as_arguments, closed_over = map(runs, ways)
    assert as_arguments == closed_over
    return as_arguments


@pytest.mark.parametrize("seed", programs.seeds(3), indirect=True)
def test_units(seed):
    assert sum(run_in_units(3 * seed + i) for i in range(3)) > 0
