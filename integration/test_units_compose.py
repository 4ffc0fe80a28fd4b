"""Quantities of other Values, and other Values meeting a Quantity, against NumPy."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pint
import pytest
import scipy.linalg
import scipy.sparse
from tolerance import assert_near

import quax
import quax.numpy as qnp
import quax_lora
import quax_units
from quax_sparse import BCOO, spsolve
from quax_units import Quantity as Q
from quax_units.diffrax import diffeqsolve

LAPLACIAN = scipy.sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(5, 5))
DENSE = LAPLACIAN.toarray()
SHAPE = np.array([0, 1, 4, 2, 1.0])


@pytest.fixture(params=["traced pattern", "planned"])
def sparse(request):
    matrix = BCOO.from_scipy(LAPLACIAN.astype("float32"))
    return matrix.plan() if request.param == "planned" else matrix


def close(quantity, expected, unit):
    numbers = quax.materialise(quantity.m_as(unit))
    assert_near(numbers, expected, rtol=1e-4, of_largest=1e-6)


@pytest.mark.parametrize("units", [("N/mm", "kN"), (None, "N"), ("m", None), ("m", "km")])
def test_a_direct_solve_stays_sparse_and_has_the_dense_one_s_unit(sparse, units):
    label = lambda *xs: [x if u is None else Q(x, u) for x, u in zip(xs, units)]
    expected = qnp.linalg.solve(*label(jnp.asarray(DENSE), jnp.asarray(SHAPE)))
    with quax.strict():
        got = spsolve(*label(sparse, jnp.asarray(SHAPE)))
    assert jax.tree.structure(got) == jax.tree.structure(expected)  # It holds the unit.
    assert_near(*jax.tree.leaves([got, expected]), of_largest=1e-5)


def test_stiffness_times_displacement_is_a_force(sparse):
    with quax.strict():
        force = jax.jit(lambda k, u: k @ u)(Q(sparse, "N/m"), Q(SHAPE, "mm"))
    assert force.units == pint.Unit("N")
    close(force, DENSE @ SHAPE / 1000, "N")


def test_a_sparse_magnitude_stays_sparse(sparse):
    k = Q(sparse, "N/m")
    with quax.strict():
        results = [
            (k.to("kN/mm"), DENSE),
            (k + Q(sparse, "N/cm"), 101 * DENSE),
            (-2 * k.T, -2 * DENSE),
            (sparse * Q(3, "N/m"), 3 * DENSE),
            (Q(3, "N/m") * sparse, 3 * DENSE),
            (k * Q(2, "s") / Q(1, "min"), DENSE / 30),
            (quax.quaxify(lambda k: quax_units.convert(k, "N/cm"))(k), DENSE),
            (quax.quaxify(lambda a: Q(a, "N/m") * 2)(sparse), 2 * DENSE),
        ]
    for got, expected in results:
        assert isinstance(got.magnitude, BCOO)
        close(got, expected, "N/m")
    assert isinstance(k / Q(1, "N/cm"), BCOO)


def test_sparse_quantities_in_branches_and_loops(sparse):
    def program(flag, a, b):
        chosen = jax.lax.cond(flag, lambda: a, lambda: b)
        return jax.lax.fori_loop(0, 2, lambda _, c: 2 * c, chosen)

    with quax.strict():
        out = jax.jit(quax.quaxify(program))(True, Q(sparse, "km"), Q(sparse, "m"))
    assert isinstance(out.magnitude, BCOO)
    close(out, 4 * DENSE, "km")


def test_the_gradient_of_stored_values():
    k = Q(BCOO.from_scipy(LAPLACIAN.astype("float32")).plan(), "N/m")
    with quax.strict():
        slope = quax_units.grad(lambda k, u: u @ (k @ u))(k, Q(SHAPE, "mm"))
    assert isinstance(slope.magnitude, BCOO)
    close(slope, np.outer(SHAPE, SHAPE) * (DENSE != 0), "mm^2")


def test_conjugate_gradients(sparse):
    with quax.strict():
        solve = quax.quaxify(jax.scipy.sparse.linalg.cg)
        displacement, _ = solve(Q(sparse, "N/mm"), Q(SHAPE, "kN"))
    close(displacement, np.linalg.solve(DENSE, SHAPE), "m")


def heat(operator, start):
    term = diffrax.ODETerm(lambda t, y, operator: -(operator @ y))
    sol = diffeqsolve(
        term, diffrax.Heun(), 0, Q(0.01, "min"), Q(5, "ms"), start, operator
    )
    return sol.ys[0]


def test_a_heat_equation(sparse):
    with quax.strict():
        end = heat(Q(sparse, "1/s"), Q(SHAPE, "K"))
    close(end, scipy.linalg.expm(-0.6 * DENSE) @ SHAPE, "K")


def test_a_heat_equation_too_large_to_be_dense():
    size = 200_000
    ring = scipy.sparse.diags_array(
        [-1.0, 2, -1], offsets=[-1, 0, 1], shape=(size, size)
    )
    operator = Q(BCOO.from_scipy(ring.astype("float32")), "1/s")
    end = quax.quaxify(heat)(operator, Q(np.ones(size), "K"))
    close(end[100:-100], 1, "K")
    assert end[0] < Q(0.9, "K")


@pytest.fixture(scope="module")
def others():
    adapted = quax_lora.loraify(
        {"kernel": jnp.asarray(DENSE)}, rank=2, key=jax.random.key(0)
    )
    adapted = jax.tree.map(lambda x: x + 0.25, adapted)["kernel"]
    quantised = quax_lora.quantise(
        quax_lora.loraify(
            {"kernel": jnp.asarray(DENSE)}, rank=2, key=jax.random.key(0)
        ),
        "int8",
    )["kernel"]
    return {
        "sparse": BCOO.from_dense(jnp.asarray(DENSE)),
        "lora": adapted,
        "qlora": quantised,
    }


@pytest.mark.parametrize("kind", ["sparse", "lora", "qlora"])
def test_another_value_meets_a_quantity(others, kind):
    other = others[kind]
    dense, numbers = (
        np.asarray(quax.materialise(other)),
        np.arange(25.0).reshape(5, 5) + 1,
    )
    q = Q(numbers, "km")
    with quax.strict():
        close(qnp.matmul(other, q), dense @ numbers, "km")
        close(qnp.matmul(q, other), numbers @ dense, "km")
        close(Q(other, "N/m") @ q, dense @ numbers, "kN")
    close(qnp.multiply(other, q), dense * numbers, "km")
    close(qnp.multiply(other, q[0, 1]), dense * 2, "km")
    close(qnp.divide(other, q), dense / numbers, "1/km")
    close(qnp.matmul(others["sparse"], Q(other, "s")), DENSE @ dense, "s")
    close(
        qnp.matmul(others["lora"], Q(other, "s")),
        quax.materialise(others["lora"]) @ dense,
        "s",
    )
    assert_near(
        quax.materialise(qnp.add(other, Q(numbers, "%"))),
        dense + numbers / 100,
        rtol=1e-5,
    )

    branch = quax.quaxify(lambda a, b: jax.lax.cond(True, lambda: a, lambda: b))
    where = lambda a, b: qnp.where(DENSE > 0, a, b)
    for meet in (
        qnp.add,
        qnp.maximum,
        qnp.less,
        where,
        branch,
        lambda *xs: qnp.concatenate(xs).sum(),
    ):
        for operands in [(other, q), (q, other)]:
            with pytest.raises(pint.DimensionalityError):
                meet(*operands)
