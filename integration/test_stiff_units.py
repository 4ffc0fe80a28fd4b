"""`Rodas4` and `SparseLU` on states with units, against scipy and closed forms."""

import importlib.util

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pint
import pytest
import scipy.integrate

from quax_sparse import diags
from quax_sparse.diffrax import Rodas4
from quax_sparse.lineax import SparseLU
from quax_units import Quantity
from quax_units.diffrax import diffeqsolve


@pytest.mark.sweep
def test_the_turing_example_matches_scipy(repository, tmp_path):
    path = repository / "docs/examples/turing.py"
    spec = importlib.util.spec_from_file_location("turing", path)
    spec.loader.exec_module(turing := importlib.util.module_from_spec(spec))
    times = Quantity([0.0, 600.0], "s")
    ys = turing.simulate(12, times).ys
    turing.draw(times, ys[0], tmp_path / "picture.png")
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")

    def rates(t, y):  # In mM, µm and minutes.
        u, v = y = y.reshape(2, 12, 12)
        around = sum(np.roll(y, k, axis) for k in (1, -1) for axis in (1, 2))
        du, dv = (around - 4 * y) / (1000 / 12) ** 2
        return np.ravel([0.1 - u + u * u * v + 300 * du, 0.9 - u * u * v + 12000 * dv])

    got = np.stack([y.to("mM").magnitude for y in ys], 1).reshape(2, -1)
    expected = scipy.integrate.solve_ivp(rates, (0, 10), got[0], rtol=1e-8, atol=1e-8)
    np.testing.assert_allclose(got[1], expected.y[:, -1], rtol=2e-3)


def decay(rate, solver, power=1):
    return diffeqsolve(
        diffrax.ODETerm(lambda t, y, k: -k * y**power),
        solver,
        t0=0,
        t1=Quantity(1.0, "min"),
        dt0=None,
        y0=Quantity([1.0, 2.0], "kg"),
        args=rate,
        stepsize_controller=diffrax.PIDController(1e-6, Quantity(1, "mg")),
    ).ys[0]


def test_gradient():
    mass = lambda k: decay(Quantity(k, "1/s"), Rodas4()).to("g").magnitude.sum()
    expected = 3000 * np.exp(-1.2) * np.array([1, -60])
    np.testing.assert_allclose(jax.value_and_grad(mass)(0.02), expected, rtol=1e-4)


def test_an_implicit_solver_with_sparse_lu():
    chord = diffrax.with_stepsize_controller_tols(diffrax.VeryChord)
    solver = diffrax.Kvaerno3(root_finder=chord(linear_solver=SparseLU()))
    got = decay(Quantity(0.02, "1/s"), solver).to("kg").magnitude
    np.testing.assert_allclose(got, np.exp(-1.2) * jnp.array([1, 2]), rtol=1e-3)


def test_a_wrong_dimension_is_refused():
    with pytest.raises(pint.DimensionalityError):
        decay(Quantity(0.02, "1/s"), Rodas4(), power=2)


def cool(mass, field, y0, **options):
    controller = diffrax.PIDController(1e-5, jax.tree.map(lambda y: 1e-6 * y, y0))
    term, end = diffrax.ODETerm(lambda t, y, _: field(y)), Quantity(1.0, "min")
    return diffeqsolve(
        term, Rodas4(mass), 0, end, None, y0, stepsize_controller=controller, **options
    ).ys


def test_a_mass_matrix_with_a_unit_mixes_leaves_in_two_units():
    mass = Quantity(diags([1.0, 2.0, 1.0], [-1, 0, 1], shape=(2, 2)), "kg")
    field = lambda y: tuple(-Quantity(50.0, "g/s") * x for x in y)
    never = diffrax.Event(diffrax.steady_state_event(0, Quantity(0.0, "m/s")))
    y0 = Quantity(1.0, "m"), Quantity(100.0, "cm")
    for y in cool(mass, field, y0, event=never):
        np.testing.assert_allclose(y.to("m").magnitude, np.exp(-1), rtol=1e-4)
    with pytest.raises(pint.DimensionalityError):
        cool(mass.magnitude, field, y0)


def test_only_a_diagonal_mass_takes_leaves_of_different_dimensions():
    y0 = Quantity(1.0, "m"), Quantity(1.0, "kg")
    field = lambda y: tuple(-x / Quantity(1.0, "min") for x in y)
    length, weight = cool([1.0, 2.0], field, y0)
    got = length.to("m").magnitude, weight.to("kg").magnitude
    np.testing.assert_allclose(got, np.exp([[-1], [-0.5]]), rtol=1e-4)
    with pytest.raises(pint.DimensionalityError, match="diagonal's vector"):
        cool(np.ones((2, 2)), field, y0)
