"""The law on arrays with several units: right in any units, or refused.

Set QUAX_PROGRAMS to run more random programs, and QUAX_EXHAUSTIVE=1 to run the sweep of
`jax.numpy` on every arrangement of units and under every transformation.
"""

import os
import random
import runpy
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import pint
import pytest
import random_programs as programs
from coherent import assert_lawful, leaves
from jax import lax

import quax
from quax_units import Quantity

pytestmark = pytest.mark.sweep

sweep = types.SimpleNamespace(
    **runpy.run_path(str(Path(__file__).with_name("sweep.py")))
)
SPELLINGS = {
    "m": ["m", "km", "mm", "ft"],
    "s": ["s", "ms", "min"],
    "m/s": ["m/s", "km/h", "knot"],
    "1": ["1", "%", "rad", "km/m"],
}
MASK = np.array([True, False, True])
EYE = np.eye(3, dtype=np.float32)


def shifted(a, b):
    """A well-conditioned matrix that takes a vector like `b` to one like `a`."""
    return jnp.outer(a, 1 / b) * (EYE + 0.2 * np.roll(EYE, 1, 0) + 0.1)


# Each takes positive vectors to a positive vector, so that nothing is lost to
# cancellation. Many have a meaning only for some units.
STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: a / b,
    lambda a, b: jnp.sqrt(a),
    lambda a, b: a ** np.array([1, -1, 0.5]),
    lambda a, b: jnp.maximum(a, 0.7 * b),
    lambda a, b: jnp.hypot(a, b),
    lambda a, b: jnp.where(a > 1.0137 * b, a, 2 * b),
    lambda a, b: jnp.where(MASK, a, b),
    lambda a, b: a[::-1],
    lambda a, b: a[np.array([2, 2, 0])],
    lambda a, b: jnp.array([a[0], b[1], a[2] * b[0]]),
    lambda a, b: jnp.concatenate([a, b])[1::2],
    lambda a, b: jnp.stack([a, b], 1).reshape(2, 3)[1],
    lambda a, b: a.at[1].set(b[1]),
    lambda a, b: a.at[np.array([0, 0])].add(b[:2]),
    lambda a, b: jnp.zeros(3).at[0].set(a[1]).at[1:].add(b[1:]),
    lambda a, b: jnp.pad(a[:1], (0, 2)) + jnp.pad(b[1:], (1, 0)),
    lambda a, b: a * MASK + b * ~MASK,
    lambda a, b: a * a.sum() / b.sum(),
    lambda a, b: jnp.sort(a),
    lambda a, b: jnp.cumsum(a),
    lambda a, b: a * jnp.prod(b) ** (1 / 3),
    lambda a, b: a * jnp.exp(-a / (a + b)),
    lambda a, b: jnp.full(3, a[jnp.argmax(b / b[::-1] * a / a)]),
    lambda a, b: jnp.diag(a) @ b,
    lambda a, b: jnp.outer(a, b) @ (1 / b),
    lambda a, b: jnp.outer(a, b) @ a,
    lambda a, b: abs(jnp.linalg.solve(shifted(a, b), a)),
    lambda a, b: abs(jnp.linalg.solve(shifted(a, b), b)) + 0 * b,
    lambda a, b: jnp.diagonal(jnp.linalg.inv(shifted(a, b))),
    lambda a, b: a * jnp.linalg.det(shifted(a, b)) ** (1 / 3),
    lambda a, b: jnp.linalg.cholesky(jnp.outer(a, a) * (EYE + 0.3)) @ jnp.ones(3),
    lambda a, b: jsl.expm(shifted(a, a)) @ a,
    lambda a, b: a * abs(jnp.linalg.eigvals(shifted(a, a) * b[0])).max(),
    lambda a, b: lax.cond(a[0] > 1.0137 * b[0], lambda: a, lambda: b),
    lambda a, b: lax.fori_loop(0, 3, lambda _, c: shifted(a, a) @ c / 2 + b, 0 * a),
    lambda a, b: lax.scan(lambda c, x: (c + x, c), jnp.zeros(3), jnp.stack([a, b]))[0],
    lambda a, b: jax.vmap(lambda x, y: x * y / b[0])(a, b),
    lambda a, b: jax.jit(lambda a: jnp.array([a[1], 0, a[0]]))(a) + b * ~MASK,
    lambda a, b: jax.grad(lambda a: a[0] * a[1] * a[2] / b[0])(a),
    lambda a, b: jax.jacfwd(lambda a: a * b * a[0])(a) @ a,
]


def typed(choose, values, dimensions):
    spellings = [choose(SPELLINGS[dimension]) for dimension in dimensions]
    return Quantity(values, dimensions).to(spellings)


@pytest.mark.parametrize("seed", programs.seeds(10))
def test_random_program(seed):
    source = random.Random(seed)
    kinds = [source.choices(list(SPELLINGS), k=3) for _ in range(2)]
    inputs = [
        typed(source.choice, [source.uniform(0.5, 2) for _ in range(3)], dimensions)
        for dimensions in [*kinds, kinds[0]]
    ]
    steps, pool = [], list(inputs)
    while len(steps) < 8:
        step = source.choice(STEPS), *source.choices(range(len(pool)), k=2)
        try:
            out = jax.eval_shape(quax.quaxify(step[0]), pool[step[1]], pool[step[2]])
        except pint.DimensionalityError:
            continue
        steps.append(step)
        pool.append(out)

    def program(*pool):
        for fn, a, b in steps:
            pool = (*pool, fn(pool[a], pool[b]))
        return pool[3:]

    results = programs.eager_or_jit(seed)(quax.quaxify(program))(*inputs)
    assert_lawful(results, jax.jit(program), *inputs, rtol=2e-3, of_largest=0)


# For each operand of the sweep, the SI unit of each entry.
_STATE = np.array(["m", "m/s", "m", "1"])
_RATIOS = np.array([[f"({a}) / ({b})" for b in _STATE] for a in _STATE])
_PRODUCTS = np.array([[f"({a}) * ({b})" for b in _STATE] for a in _STATE])
ARRANGEMENTS = {
    "one dimension": dict.fromkeys("abzAB", ["m"] * 4) | {"t": ["s"] * 4},
    "transition": dict.fromkeys("abzt", _STATE) | dict.fromkeys("AB", _RATIOS),
    "covariance": dict.fromkeys("abzt", _STATE) | dict.fromkeys("AB", _PRODUCTS),
}
# These change only the unit of an angle.
UNIT_DEPENDENT = {"deg2rad", "degrees", "rad2deg", "radians"}


def operand(name, arrangement):
    numbers, unit, si = sweep.OPERANDS[name]
    numbers = pint.Quantity(np.array(numbers), unit).m_as(si)
    if name in ("r", "theta"):
        first = "deg" if name == "theta" else "km/m"  # Cases add bare numbers to `r`.
        return Quantity(numbers, "").to([first, "%", "rad", ""])
    numbers, units = numbers / (60 if name == "t" else 1000), arrangement[name]
    other = np.vectorize(lambda u: u.replace("m", "km").replace("s", "min"))(units)
    mask = np.resize(
        [True, False, False] if name in "aA" else [False, True], other.shape
    )
    return Quantity(numbers, units).to(np.where(mask, other, units))


def runs():
    everything = os.environ.get("QUAX_EXHAUSTIVE")
    cases = [c for c in sweep.CASES if c.function(jnp) and c.name not in UNIT_DEPENDENT]
    for index, case in enumerate(cases):
        names = list(ARRANGEMENTS)
        for name in names if everything else [names[index % 3]]:
            for mode in sweep.MODES if everything else ["top"]:
                yield pytest.param(case, name, mode, id=f"{case.name}-{name}-{mode}")


@pytest.mark.parametrize("case, arrangement, mode", list(runs()))
def test_sweep(case, arrangement, mode):
    operands = [operand(name, ARRANGEMENTS[arrangement]) for name in case.variables]
    fn = case.transformed(mode)
    try:
        results = leaves(quax.quaxify(fn)(*operands))
    except (TypeError, IndexError, NotImplementedError, ValueError) as error:
        if case.name == "unwrap":  # It subtracts bare entries from degrees.
            assert "a bare number meets an angle" in str(error)
        # Entries of one dimension are refused only where one unit would be.
        elif arrangement == "one dimension" or not isinstance(error, TypeError):
            with pytest.raises(type(error)):
                case.run(mode)
        return
    count = 3 if case.name == "linalg.lstsq" else None
    assert_lawful(
        results[:count],
        lambda *xs: leaves(fn(*xs))[:count],
        *operands,
        rtol=1e-3,
        of_largest=1e-4,
    )
