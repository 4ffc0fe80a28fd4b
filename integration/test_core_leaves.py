"""What other libraries see of a Value when they take it apart as a pytree."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from jax.experimental.ode import odeint
from jax.flatten_util import ravel_pytree

import quax
from quax.examples import hijax
from quax.examples.unitful import meters
from quax_units import Quantity


def test_libraries_that_work_on_leaves_miss_the_unit(tmp_path):
    eqx.tree_serialise_leaves(tmp_path / "length", Quantity(2.0, "km"))
    loaded = eqx.tree_deserialise_leaves(tmp_path / "length", Quantity(0.0, "m"))
    assert loaded.m_as("m") == 2

    end = odeint(
        lambda y, t: Quantity(1.0, "km/h"), Quantity(0.0, "m"), jnp.arange(2.0)
    )
    assert float(end.m_as("m")[1]) == pytest.approx(1, rel=1e-5)


def test_tree_functions_keep_units_right_only_inside_quaxify():
    square = lambda tree: jax.tree.map(jnp.square, tree)
    assert square(Quantity(3.0, "m")).m_as("m") == 9
    assert quax.quaxify(square)(Quantity(3.0, "m")).m_as("m^2") == 9

    flat = lambda tree: ravel_pytree(tree)[0]
    lengths = [Quantity(1.0, "km"), Quantity(1.0, "m")]
    assert flat(lengths).tolist() == [1, 1]
    assert quax.quaxify(flat)(lengths).m_as("m").tolist() == [1000, 1]


@pytest.mark.unchecked_leaks
def test_a_hijax_leaf_is_no_array():
    length = hijax.Unitful(jnp.ones(2), meters)
    assert jax.tree.leaves(eqx.filter_grad(lambda x: x.array.sum())(length)) == []
    with pytest.raises(TypeError):
        optax.apply_updates(length, length)


@pytest.mark.unchecked_leaks
def test_a_hijax_gradient_can_be_jitted():
    area = lambda x: quax.quaxify(jnp.square)(x).array.sum()
    gradient = jax.jit(jax.grad(area))(hijax.Unitful(jnp.ones(2), meters))
    assert gradient.units == {meters: -1} and gradient.array.tolist() == [2, 2]
