"""The physical answer depends neither on the units, nor on how a program is cut up.

A value changes its label whenever it leaves `quaxify`. So each random program runs with
operators alone, in one call, and in several, and is compared with NumPy in SI. It may
raise, if it names 64 bits as the remedy, but most programs must not.
"""

import functools
import random

import jax
import numpy as np
import pint
import pytest
import random_programs as programs
from coherent import numbers
from tolerance import assert_near

import quax
import quax.numpy as qnp
from quax_units import Quantity

pytestmark = pytest.mark.sweep

# For each system: its length and time in SI, and units near its length, time and speed.
SYSTEMS = [
    (1e-15, 1e-22, ["fm", "pm", "am"], ["zs", "ys"], ["c", "km/ms"]),
    (1e-10, 1e-13, ["angstrom", "nm"], ["fs", "ps"], ["m/s", "km/s", "nm/ps"]),
    (1, 1, ["m", "mm", "ft"], ["s", "ms", "min"], ["m/s", "km/h"]),
    (3.1e19, 3.2e13, ["kpc", "pc"], ["Myr", "kyr"], ["km/s", "kpc/Gyr"]),
    (3.1e25, 3.2e16, ["Gpc", "Mpc"], ["Gyr", "Ps"], ["c", "Mm/s"]),
]
LENGTHS = ["fm", "nm", "m", "km", "au", "kpc", "Gpc"]
MASK = np.array([True, False, True])

# Each step updates one entry of the state, and keeps it positive. `d` is a length of
# any size, `r` a ratio, `a` an angle and `T` a temperature.
STEPS = [
    ("x", lambda xp, x, v, t, **_: x + v * t),
    ("x", lambda xp, x, d, **_: x + d),
    ("x", lambda xp, x, d, **_: 0 * x + d),
    ("x", lambda xp, x, d, **_: xp.minimum(x, d)),
    ("x", lambda xp, x, d, **_: xp.maximum(x, d)),
    ("x", lambda xp, x, v, t, **_: xp.where(MASK, x, v * t)),
    ("x", lambda xp, x, v, t, **_: xp.sqrt(x * x + (v * t) ** 2)),
    ("x", lambda xp, x, a, r, **_: x * (1.5 + xp.sin(a)) * r),
    ("d", lambda xp, x, d, **_: (x + d) ** 3 / (x + d) ** 2),
    ("d", lambda xp, d, **_: d**2 / xp.linalg.norm(d)),
    ("t", lambda xp, x, v, t, **_: t + x / v),
    ("t", lambda xp, x, v, **_: 1 / (v / x)),
    ("v", lambda xp, x, v, t, **_: xp.hypot(v, x / t)),
    ("v", lambda xp, x, v, t, **_: v + (x @ x) / (t * xp.sum(x))),
    ("r", lambda xp, x, d, r, **_: r + x / (x + d)),
    ("a", lambda xp, a, r, **_: a + a[::-1] * r / 4),
    ("T", lambda xp, T, r, **_: T + (T - T[::-1]) * r / 8),
]


def random_case(seed):
    """The steps of a program, and its inputs in SI and in the units to type them in."""
    source = random.Random(seed)
    length, time, lengths, times, speeds = SYSTEMS[seed % len(SYSTEMS)]
    far = source.choice(LENGTHS)
    inputs = {
        "x": (length, "m", lengths),
        "t": (time, "s", times),
        "v": (length / time, "m/s", speeds),
        "d": (pint.Quantity(1, far).m_as("m"), "m", [far]),
        "r": (1, "", ["%", "ppm", "cm/m"]),
        "a": (1, "rad", ["deg", "rad", "turn"]),
        "T": (300, "K", ["degC", "degF"]),
    }
    si, typed = {}, {}
    for name, (size, unit, spellings) in inputs.items():
        si[name] = size * np.array([source.uniform(0.8, 1.25) for _ in range(3)])
        typed[name] = pint.Quantity(si[name], unit).to(source.choice(spellings))
    return source.choices(STEPS, k=6), si, typed


def run(xp, steps, state):
    for name, step in steps:
        state = state | {name: step(xp, **state)}
    return state


def in_calls(size, wrap, steps, state):
    for start in range(0, len(steps), size):
        part = functools.partial(run, jax.numpy, steps[start : start + size])
        state = wrap(quax.quaxify(part))(state)
    return state


WAYS = {
    "operators": functools.partial(run, qnp),
    "one call": functools.partial(in_calls, 6, lambda f: f),
    "several calls": functools.partial(in_calls, 1, lambda f: f),
    "one compiled call": functools.partial(in_calls, 6, jax.jit),
    "several compiled calls": functools.partial(in_calls, 2, jax.jit),
}


def agrees(seed, way):
    """Check one program. The result is false if it was refused."""
    steps, si, typed = random_case(seed)
    state = {name: Quantity(x) for name, x in typed.items()}
    try:
        results = jax.block_until_ready(WAYS[way](steps, state))
    except (FloatingPointError, RuntimeError, ValueError) as error:
        if "jax_enable_x64" not in str(error):
            raise
        return False
    rtol = 1e-10 if jax.config.jax_enable_x64 else 1e-3
    for name, expected in run(np, steps, si).items():
        assert_near(numbers(results[name]), expected, rtol=rtol)
    return True


@pytest.mark.parametrize("x64", [False, True], ids=["float32", "float64"])
@pytest.mark.parametrize("way", WAYS)
def test_a_program_is_right_however_it_is_cut(way, x64):
    refused = []
    for seed in (seeds := programs.seeds(15)):
        try:
            with jax.enable_x64(x64):
                refused += [] if agrees(seed, way) else [seed]
        except Exception as error:
            error.add_note(f"The seed is {seed}.")
            raise
    assert len(refused) <= (0 if x64 else len(seeds) // 3), refused
