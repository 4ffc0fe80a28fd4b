"""An ensemble of equations with units, spread over four devices."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from tolerance import assert_near

import quax
from quax_units import Quantity as Q
from quax_units.diffrax import diffeqsolve

PER_MINUTE = np.linspace(30, 120, 8)


def swing(omega):
    spring = diffrax.ODETerm(lambda t, y, omega: (y[1], -(omega**2) * y[0]))
    controller = diffrax.PIDController(1e-5, (Q(10, "µm"), Q(10, "µm/s")))
    start = (Q(100, "cm"), Q(0, "km/h"))
    sol = diffeqsolve(
        spring, diffrax.Bosh3(), 0, Q(1, "s"), Q(10, "ms"), start, omega,
        stepsize_controller=controller, throw=False,
    )  # fmt: skip
    return sol.ys[0][0]


@pytest.fixture(scope="module")
def mesh():
    return jax.make_mesh((4,), ("ensemble",), axis_types=(AxisType.Auto,))


@pytest.fixture(scope="module")
def on_one_device():
    ends = jax.vmap(swing)(Q(PER_MINUTE, "1/min")).m_as("m")
    assert_near(ends, np.cos(PER_MINUTE / 60), of_largest=1e-3)
    return ends


def manually(mesh):
    spec = P("ensemble")
    return jax.shard_map(
        jax.vmap(swing), mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
    )


@pytest.mark.sweep
@pytest.mark.parametrize(
    "distribute",
    [lambda mesh: jax.vmap(swing), manually, lambda mesh: quax.quaxify(manually(mesh))],
    ids=["automatic", "shard_map", "shard_map inside quaxify"],
)
def test_a_sharded_ensemble_matches_one_device(mesh, on_one_device, distribute):
    omegas = jax.device_put(Q(PER_MINUTE, "1/min"), NamedSharding(mesh, P("ensemble")))
    ends = jax.jit(distribute(mesh))(omegas)
    assert [shard.data.shape for shard in ends.magnitude.addressable_shards] == [
        (2,)
    ] * 4
    assert_near(ends.m_as("m"), on_one_device, of_largest=1e-5)


def test_collectives_keep_the_unit(mesh):
    def spread(x):
        mean = jax.lax.pmean(jnp.mean(x), "ensemble")
        return jax.lax.pmax(jnp.max(x - mean), "ensemble")

    sharded = jax.shard_map(spread, mesh=mesh, in_specs=P("ensemble"), out_specs=P())
    out = quax.quaxify(sharded)(Q(np.arange(8), "km"))
    assert_near(out.m_as("km"), 3.5)
