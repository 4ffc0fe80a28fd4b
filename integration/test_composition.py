"""Values of all three packages meet in one operation, whatever the order of import."""

import itertools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pint
import pytest
from tolerance import assert_near

import quax
import quax_lora
from quax_sparse import BCOO
from quax_units import Quantity

pytestmark = pytest.mark.sweep

BASE = np.array([[2.0, 0, 1], [0, 3, 0], [0, -1, 4]], np.float32)


def adapted(weight):
    """A LoraArray whose update is not zero."""
    model = quax_lora.loraify({"weight": weight}, rank=2, key=jax.random.key(0))
    trainable, frozen = quax_lora.partition(model)
    moved = jax.tree.map(lambda x: x + 0.25, trainable)
    return quax_lora.combine(moved, frozen)["weight"]


VALUES = {
    "sparse": lambda: BCOO.from_dense(BASE),
    "planned": lambda: BCOO.from_dense(BASE.T).plan(),
    "lora": lambda: adapted(jnp.asarray(BASE)),
    "lora on sparse": lambda: adapted(BCOO.from_dense(BASE).plan()),
    "km": lambda: Quantity(BASE, "km"),
    "sparse m": lambda: Quantity(BCOO.from_dense(BASE.T), "m"),
    "lora m": lambda: Quantity(adapted(jnp.asarray(BASE)), "m"),
}
# Each operation, and the power of length in its result given those of its operands.
same = lambda a, b: a if a == b else None
OPERATIONS = {
    "matmul": (jnp.matmul, lambda a, b: a + b),
    "multiply": (jnp.multiply, lambda a, b: a + b),
    "add": (jnp.add, same),
    "concatenate": (lambda x, y: jnp.concatenate([x, y]), same),
    "where": (lambda x, y: jnp.where(BASE > 1, x, y), same),
    "cond": (lambda x, y: jax.lax.cond(False, lambda: x, lambda: y), same),
}


def in_metres(x):
    """The dense numbers in SI units, and the power of length."""
    if not isinstance(x, Quantity):
        return quax.materialise(x), 0
    unit = pint.Quantity(1.0, str(x.units)).to_base_units()
    return quax.materialise(x.magnitude) * unit.magnitude, unit.dimensionality[
        "[length]"
    ]


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("first", VALUES)
def test_right_answer_or_dimension_error(first, operation):
    fn, power = OPERATIONS[operation]
    x = VALUES[first]()
    for y in (make() for make in VALUES.values()):
        (a, p), (b, q) = in_metres(x), in_metres(y)
        if operation == "concatenate" and p != q:
            units = [["m" if power else ""] for power in (p, p, p, q, q, q)]
            numbers = quax.materialise(quax.quaxify(fn)(x, y).m_as(units))
            assert_near(numbers, fn(a, b), rtol=1e-4, of_largest=1e-4)
            continue
        if power(p, q) is None:
            with pytest.raises(pint.DimensionalityError):
                quax.quaxify(fn)(x, y)
            continue
        numbers, got = in_metres(jax.jit(quax.quaxify(fn))(x, y))
        assert got == power(p, q)
        assert_near(numbers, fn(a, b), rtol=1e-4, of_largest=1e-4)


PROGRAM = """
import jax, jax.numpy as jnp, quax
eye = jnp.eye(2)
lora = quax_lora.loraify({"weight": eye}, rank=1, key=jax.random.key(0))["weight"]
values = lora, quax_sparse.BCOO.from_dense(2 * eye), quax_units.Quantity(3 * eye, "m")
out = jax.jit(quax.quaxify(lambda a, b, c: a @ b @ c + c @ b @ a + a * c * b))(*values)
assert (quax.materialise(out.to("m").magnitude) == 18 * eye).all()
"""
PACKAGES = "quax_units", "quax_sparse", "quax_lora"


@pytest.mark.parametrize("order", list(itertools.permutations(PACKAGES)), ids=" ".join)
def test_any_order_of_import(order):
    subprocess.run(
        [sys.executable, "-c", f"import {', '.join(order)}{PROGRAM}"], check=True
    )
