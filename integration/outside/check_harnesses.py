"""A seeded sample of the primitive harnesses that ship in JAX, under `quaxify`."""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.internal_test_util.test_harnesses import all_harnesses
from sample_types import Box

import quax


def sample():
    """Some cases of each primitive."""
    rng, groups = random.Random(int(os.environ.get("QUAX_SEED", 0))), {}
    for harness in all_harnesses:
        groups.setdefault(harness.group_name, []).append(harness)
    return [
        x for group in groups.values() for x in rng.sample(group, min(2, len(group)))
    ]


def numbers(x):
    x = jnp.asarray(quax.materialise(x))
    return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x


@pytest.mark.parametrize("harness", sample(), ids=lambda harness: harness.fullname)
def test_harness(harness):
    args = harness.dyn_args_maker(np.random.RandomState(0))
    try:
        expected = jax.jit(harness.dyn_fun)(*args)
    except Exception:
        pytest.skip("it fails without Quax")
    boxed = jax.tree.map(lambda x: Box(jnp.asarray(x)), args)
    for given in (args, boxed):
        got = jax.jit(quax.quaxify(harness.dyn_fun))(*given)
        leaves = jax.tree.leaves(got, is_leaf=quax.is_value)
        for x, y in zip(leaves, jax.tree.leaves(expected), strict=True):
            np.testing.assert_array_equal(numbers(x), numbers(y), strict=True)
