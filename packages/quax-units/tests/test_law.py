"""Retyping the inputs in other units never changes the physical result.

Random programs are run on inputs in random units, and compared with plain JAX on
SI magnitudes. Set QUAX_EXHAUSTIVE=1 to run many more.
"""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pint
import pytest
from jax import lax
from tolerance import assert_near

import quax
from quax_units import Quantity, magnitude

pytestmark = pytest.mark.sweep

# Units for each dimension, which is given as the powers of length and time.
SPELLINGS = {
    (1, 0): ["m", "km", "mm", "ft", "inch"],
    (0, 1): ["s", "ms", "min", "h", "1/kHz"],
    (1, -1): ["m/s", "km/h", "knot", "mm/min"],
    (2, 0): ["m^2", "hectare", "L/cm", "ft*m"],
    # Degrees are refused beside a plain number: test_angles.py has their law.
    (0, 0): ["%", "km/m", "ppm", "rad"],
}
MASK = np.array([True, False, True])

# Each keeps positive operands positive, so that no result is lost to cancellation.
ALIKE = [
    jnp.add,
    jnp.maximum,
    jnp.minimum,
    jnp.hypot,
    lambda a, b: jnp.where(MASK, a, b),
    lambda a, b: jnp.where(a > 1.0137 * b, a, 2 * b),
    lambda a, b: a.at[1].set(b[0]),
    lambda a, b: a.at[jnp.array([0, 0])].add(b[:2]),
    lambda a, b: jnp.sort(jnp.concatenate([a, b]))[::2],
    lambda a, b: a * jnp.exp(-a / (a + b)),
    lambda a, b: a * jnp.arctan2(a, b),
    lambda a, b: lax.cond(a[0] > 1.0137 * b[0], lambda: a, lambda: b),
    lambda a, b: lax.fori_loop(0, 3, lambda _, c: 0.5 * c + b, a),
    lambda a, b: lax.scan(lambda c, x: (c + x[0], c + x[1]), 0.0, (a, b))[1],
]
PRODUCTS = [
    (jnp.multiply, 1),
    (jnp.divide, -1),
    (lambda a, b: jnp.outer(a, b) @ MASK, 1),
]
POWERS = [
    (jnp.sqrt, 0.5),
    (jnp.reciprocal, -1),
    (jnp.cumsum, 1),
    (lambda a: a * jnp.mean(a), 2),
    (lambda a: jnp.full(3, jnp.linalg.norm(a)), 1),
    (lambda a: jnp.zeros(3).at[::-1].add(a), 1),
]


def random_program(rng, dimensions):
    """Steps that each append one value, and the dimension of every value."""
    steps, dimensions = [], list(dimensions)
    for _ in range(8):
        i, kind = rng.randrange(len(dimensions)), rng.random()
        if kind < 0.5:
            j = rng.choice([j for j, d in enumerate(dimensions) if d == dimensions[i]])
            steps.append((rng.choice(ALIKE), i, j))
            dimensions.append(dimensions[i])
        elif kind < 0.8:
            j, (fn, sign) = rng.randrange(len(dimensions)), rng.choice(PRODUCTS)
            steps.append((fn, i, j))
            dimensions.append(
                tuple(p + sign * q for p, q in zip(dimensions[i], dimensions[j]))
            )
        else:
            fn, power = rng.choice(POWERS)
            steps.append((fn, i))
            dimensions.append(tuple(p * power for p in dimensions[i]))
    return steps, dimensions


def si_unit(dimension):
    return "m^({}) s^({})".format(*dimension)


@pytest.mark.parametrize(
    "seed", range(400 if os.environ.get("QUAX_EXHAUSTIVE") else 12)
)
def test_the_result_does_not_depend_on_the_units_typed(seed):
    rng = random.Random(seed)
    inputs = list(SPELLINGS) * 2
    steps, dimensions = random_program(rng, inputs)

    def program(*values):
        values = list(values)
        for fn, *operands in steps:
            values.append(fn(*(values[i] for i in operands)))
        return values[len(inputs) :]

    numbers = np.random.default_rng(seed).uniform(0.5, 2, (len(inputs), 3))
    expected = jax.jit(program)(*numbers)
    for _ in range(2):
        typed = [
            Quantity(pint.Quantity(x, si_unit(d)).to(rng.choice(SPELLINGS[d])))
            for x, d in zip(numbers, inputs)
        ]
        results = jax.jit(quax.quaxify(program))(*typed)
        for got, value, dimension in zip(results, expected, dimensions[len(inputs) :]):
            assert_near(magnitude(got, si_unit(dimension)), value, rtol=1e-4)
