"""Use unxt, quaxed and quax-blocks as their users do, and check the answers."""

import importlib.metadata
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import quax_blocks
import quaxed
import quaxed.numpy as qnp
import unxt as u

import quax
import quax_units

assert Path(quax.__file__).parts[-4:-1] == ("quax-core", "src", "quax")
assert "quax" not in {d.name for d in importlib.metadata.distributions()}


def check(quantity, unit, expected):
    np.testing.assert_allclose(u.ustrip(unit, quantity), expected, rtol=1e-5)


x, t = u.Q(jnp.array([3.0, 4.0]), "km"), u.Q(2.0, "s")
check(x + u.Q(500.0, "m"), "m", [3500, 4500])
check(u.Q(1, "km") + u.Q(1, "m"), "m", 1001)
check(u.Q(7, "rad") % u.Q(360, "deg"), "rad", 7 - 2 * np.pi)
check(quaxed.device_put(t), "s", 2)
check(qnp.linalg.norm(x) / t, "km/s", 2.5)
check(qnp.where(x > u.Q(3500.0, "m"), x, -x), "km", [-3, 4])
check(qnp.sin(u.Q(90.0, "deg")), "", 1)
check(qnp.concatenate([x, x.uconvert("m")]).mean(), "km", 3.5)
check(qnp.linalg.solve(u.Q(2 * jnp.eye(2), "s"), x), "km/s", [1.5, 2])
check(jax.jit(jax.vmap(lambda y: y * y / t))(x), "km2/s", [4.5, 8])
check(quaxed.grad(lambda y: y**3)(t), "s2", 12)
check(
    quax.quaxify(lambda y: jax.lax.fori_loop(0, 2, lambda _, c: c + c, y))(x),
    "km",
    [12, 16],
)
check(quax.quaxify(lambda y: (y * t).uconvert("ms"))(jnp.array(2.0)), "s", 4)
try:
    x + t
except Exception as error:
    assert "not convertible" in str(error)
else:
    raise AssertionError("Added a length to a time.")

# Beside our own quantities, theirs are converted and never read as bare numbers.
metre, theirs = quax_units.Quantity(1, "m"), u.Q(2.0, "km")
assert quax_units.Quantity(theirs).m_as("m") == 2000
assert (metre + theirs).m_as("m") == 2001
assert quax.quaxify(jnp.add)(metre, theirs).m_as("m") == 2001


class Number(quax_blocks.NumpyAddMixin, quax_blocks.LaxNegMixin, quax.ArrayValue):
    array: jax.Array

    def aval(self):
        return jax.typeof(self.array)

    def materialise(self):
        return self.array


assert (Number(jnp.arange(3)) + 1).tolist() == [1, 2, 3]
assert (-Number(jnp.arange(3))).tolist() == [0, -1, -2]
