"""Determinants, factorisations and solves of a matrix in one unit."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import pint
import pytest
from tolerance import assert_near

import quax
from quax_units import Quantity as Q

MATRIX = np.array([[4, 1, 0, 0], [2, 5, 1, 0], [0, 1, 3, 1], [1, 0, 2, 6.0]])


def test_det_under_vmap_along_any_axis():
    stack = np.stack([MATRIX, 2 * MATRIX, MATRIX.T], axis=2)
    out = quax.quaxify(jax.vmap(jnp.linalg.det, in_axes=2))(Q(stack, "km"))
    assert_near(
        out.m_as("km^4"), np.linalg.det(MATRIX) * np.array([1, 16, 1]), rtol=2e-5
    )


def test_scipy_factorisations():
    a, b = Q(MATRIX, "N/mm"), Q([1, 2, 3, 4], "kN")
    expected = np.linalg.solve(MATRIX, [1, 2, 3, 4])
    factors = quax.quaxify(jsl.lu_factor)(a)
    assert_near(quax.quaxify(jsl.lu_solve)(factors, b).m_as("m"), expected, rtol=2e-5)
    with pytest.raises(TypeError, match="packed LU"):
        factors[0].sum()
    triangles = np.where(np.tri(4, k=-1), "", "N/mm").tolist()
    packed = jsl.lu_factor(jnp.asarray(MATRIX, float))[0]
    np.testing.assert_allclose((factors[0] * 2).m_as(triangles), 2 * packed, rtol=1e-5)
    p, lower, upper = quax.quaxify(jsl.lu)(a)
    assert_near((p @ lower @ upper).m_as("N/mm"), MATRIX, rtol=2e-5)
    normal = quax.quaxify(lambda a, b: jsl.cho_solve(jsl.cho_factor(a.T @ a), a.T @ b))
    assert_near(normal(a, b).m_as("m"), expected, rtol=2e-5)
    with pytest.raises(pint.DimensionalityError, match="unit diagonal"):
        quax.quaxify(jsl.solve_triangular)(a, b, unit_diagonal=True)
