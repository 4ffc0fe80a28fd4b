"""NumPy's functions mean on a Quantity what they mean on its numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pint
import pytest

from quax_units import Quantity as Q

V = np.array([3.0, 1, 4, 1.5, 9, 2.5], "f4")
EDGES = np.array([0.0, 2, 10], "f4")
LOPSIDED = np.array([[4.0, 0.5], [1, 3]], "f4")
TALL = np.array([[1.0, 2], [3, 5], [7, 11], [1, 0]], "f4")
NEARLY_SINGULAR = np.diag([1, 1e-8]).astype("f4")

# Each is called with a function that gives an array its unit, and then with one that
# does not. Its result is in that unit to the power beside it.
CALLS = {
    "eigvalsh": (lambda q: np.linalg.eigvalsh(q(LOPSIDED)), 1),
    "eigvalsh upper": (lambda q: np.linalg.eigvalsh(q(LOPSIDED), "U"), 1),
    "eigh": (lambda q: np.linalg.eigh(q(LOPSIDED), UPLO="U").eigenvalues, 1),
    "cholesky": (lambda q: np.linalg.cholesky(q(LOPSIDED)), 0.5),
    "cholesky upper": (lambda q: np.linalg.cholesky(q(LOPSIDED), upper=True), 0.5),
    "pinv": (lambda q: np.linalg.pinv(q(NEARLY_SINGULAR)), -1),
    "pinv cutoff": (lambda q: np.linalg.pinv(q(NEARLY_SINGULAR), 1e-3), -1),
    "lstsq": (lambda q: np.linalg.lstsq(NEARLY_SINGULAR, q(V[:2]))[0], 1),
    "lstsq matrix": (lambda q: np.linalg.lstsq(q(TALL), V[:4])[0], -1),
    "residuals": (lambda q: np.linalg.lstsq(TALL, q(V[:4]))[1], 2),
    "no residuals": (lambda q: np.linalg.lstsq(LOPSIDED, q(V[:2]))[1], 2),
    "rank": (lambda q: np.linalg.matrix_rank(q(TALL)), 0),
    "rank tolerance": (lambda q: np.linalg.matrix_rank(q(LOPSIDED), q(1.0)), 0),
    "solve": (lambda q: np.linalg.solve(q(LOPSIDED), V[:2]), -1),
    "density": (lambda q: np.histogram(q(V), q(EDGES), None, True)[0], -1),
    "weights": (lambda q: np.histogram(q(V), q(EDGES), None, False, V)[0], 0),
    "clip": (lambda q: np.clip(q(V), q(2.0), q(4.0)), 1),
    "clip by name": (lambda q: np.clip(q(V), a_min=q(2.0), a_max=q(4.0)), 1),
    "concatenate": (lambda q: np.concatenate([q(V), q(V)], 0, None), 1),
    "polymul": (lambda q: np.polymul(q(np.array([0.0, 1, 2])), V[:2]), 1),
    "take": (lambda q: np.take(q(V), [-1, 2]), 1),
    "take wraps": (lambda q: np.take(q(V), [7], mode="wrap"), 1),
    "insert": (lambda q: np.insert(q(V), 2, q(7.0)), 1),
    "percentile": (lambda q: np.percentile(q(V), [10, 75]), 1),
    "average": (lambda q: np.average(q(V), weights=V), 1),
    "std": (lambda q: np.std(q(V), None, None, None, 1), 1),
    "nan_to_num": (lambda q: np.nan_to_num(q(np.array([np.nan, 1]))), 1),
}


@pytest.mark.parametrize("name", CALLS)
def test_same_answer(name):
    call, power = CALLS[name]
    ours, theirs = call(lambda x: Q(x, "km")), call(lambda x: x)
    ours = ours.m_as(f"km^({power})") if power else ours
    assert np.shape(ours) == np.shape(theirs)
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


ERRORS = {
    "take": lambda q: np.take(q(V), [6]),
    "take_along_axis": lambda q: np.take_along_axis(q(V), np.array([6]), 0),
    "delete": lambda q: np.delete(q(V), np.array([6])),
    "insert": lambda q: np.insert(q(V), 9, q(1.0)),
    "percentile": lambda q: np.percentile(q(V), 101),
    "nanargmax": lambda q: np.nanargmax(q(V * np.nan)),
    "average": lambda q: np.average(q(V), weights=0 * V),
    "digitize": lambda q: np.digitize(q(V), q(V)),
    "inv": lambda q: np.linalg.inv(q(np.ones((2, 2)))),
    "cholesky": lambda q: np.linalg.cholesky(q(-LOPSIDED)),
}


@pytest.mark.parametrize("name", ERRORS)
def test_same_error(name):
    with pytest.raises((ArithmeticError, IndexError, ValueError)) as theirs:
        ERRORS[name](lambda x: x)
    with pytest.raises(theirs.type):
        ERRORS[name](lambda x: Q(x, "km"))


def test_traced_quantities():
    lowest = jax.jit(lambda a: np.take(np.linalg.eigvalsh(a), 0))(Q(LOPSIDED, "m"))
    assert np.isclose(lowest.m_as("m"), np.linalg.eigvalsh(LOPSIDED)[0])


def test_nothing_is_changed_in_place():
    with pytest.raises(TypeError, match="in place"):
        np.nan_to_num(Q([np.nan], "m"), copy=False)
    with pytest.raises(NotImplementedError, match="inplace"):
        np.fill_diagonal(Q(LOPSIDED, "m"), Q(1, "m"))


def test_a_bare_tolerance_is_not_taken_for_a_relative_one():
    with pytest.raises(pint.DimensionalityError):
        np.linalg.matrix_rank(Q(LOPSIDED, "m"), 0.9)


STAMPS = [1_700_000_000, 1_700_000_060]


@pytest.mark.parametrize(
    "stamps",
    [STAMPS, np.array(STAMPS), np.array(STAMPS, "u4"), -np.array(STAMPS),
     np.array(STAMPS, float),
     jnp.array(STAMPS), [2**70, 2**70 + 2**40], pint.Quantity(np.array(STAMPS), "ms")],
)  # fmt: skip
def test_integers_whose_differences_would_be_lost(stamps):
    with pytest.raises(ValueError, match="jax_enable_x64"):
        Q(stamps, "s")
    with jax.enable_x64(True):
        assert np.diff(Q(stamps, "s")).m_as("s")[0] != 0


def test_integers_that_even_float64_cannot_tell_apart():
    with jax.enable_x64(True), pytest.raises(ValueError, match="Subtract an origin"):
        Q(np.array([0, 100]) + 1_700_000_000 * 10**9, "ns")


@pytest.mark.parametrize(
    "numbers",
    [
        299792458,
        [299792458] * 2,
        [0, 299792458],
        [2**30, 2**30 + 128],
        [-(2**63), 2**62],
    ],
)
def test_integers_whose_rounding_is_harmless(numbers):
    np.testing.assert_allclose(Q(numbers, "m/s").magnitude, numbers, rtol=1e-7)
