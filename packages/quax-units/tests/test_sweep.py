"""Every function of `jax.numpy` is right on mixed units, or refuses clearly.

Set QUAX_EXHAUSTIVE=1 to run every function under every transformation.
"""

import os
import runpy
import types
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pint
import pytest
from tolerance import assert_near

import quax
from quax_units import Quantity

pytestmark = pytest.mark.sweep

sweep = types.SimpleNamespace(
    **runpy.run_path(str(Path(__file__).with_name("sweep.py")))
)
AVAILABLE = [case for case in sweep.CASES if case.function(jnp) is not None]
DELICATE = [
    "deg2rad", "floor_divide", "hypot", "interp", "isclose", "linalg.det",
    "linalg.solve", "maximum", "mean", "power", "sinc",
]  # fmt: skip


def runs():
    for case in AVAILABLE:
        everywhere = os.environ.get("QUAX_EXHAUSTIVE") or case.name in DELICATE
        for mode in sweep.MODES if everywhere else ["top"]:
            yield pytest.param(case, mode, id=f"{case.name}-{mode}")


def assert_same(got, expected, unit):
    if unit == "-":
        assert not isinstance(got, Quantity)
    else:
        got = got.m_as(unit) if isinstance(got, Quantity) else Quantity(got).m_as(unit)
    expected = np.asarray(expected)
    assert np.shape(got) == expected.shape
    assert_near(got, expected, rtol=2e-4, of_largest=2e-5)


@pytest.mark.parametrize(("case", "mode"), list(runs()))
def test_right_or_refused(case, mode):
    try:
        expected = case.in_si(mode)
    except (TypeError, IndexError, NotImplementedError, ValueError):
        # Plain JAX cannot do this either: nothing to differentiate, or a dynamic shape.
        assert mode != "top"
        with pytest.raises((TypeError, IndexError, NotImplementedError, ValueError)):
            case.run(mode)
        return
    is_listed = mode in sweep.REFUSES.get(case.name, [()])[0]
    try:
        results = case.run(mode)
    except sweep.REFUSALS as error:
        if not is_listed:
            raise
        if isinstance(error, jax.errors.ConcretizationTypeError):
            assert case.name in str(error)
        else:
            assert "unit" in str(error).lower() or "quantity" in str(error).lower()
        return
    assert not is_listed or case.name in sweep.DEPENDS_ON_JAX, "The page is wrong."
    for got, (value, unit) in zip(results, expected, strict=True):
        # JAX makes a gradient that is identically zero from a literal.
        is_fill = mode == "grad" and not isinstance(got, Quantity) and not value.any()
        assert_same(got, value, "-" if is_fill else unit)
    if mode == "top" and case.name not in sweep.PINT_IS_WRONG:
        with warnings.catch_warnings(action="error", category=pint.UnitStrippedWarning):
            theirs = case.in_pint()
        for got, other, unit in zip(results, theirs or (), case.units):
            other = pint.Quantity(1, "") * other if unit != "-" else other
            if isinstance(other, pint.Quantity):
                other = other.m_as(unit.strip("-"))
            assert_same(got, other, unit)


def test_no_function_is_left_out():
    public = {
        prefix + name
        for prefix, module in [("", jnp), ("linalg.", jnp.linalg), ("fft.", jnp.fft)]
        for name, value in vars(module).items()
        if name[0] != "_" and callable(value) and not isinstance(value, type)
    }
    assert public - set(sweep.UNITLESS) == {case.name for case in AVAILABLE}


def test_at_least_95_percent_are_right_at_top_level():
    refused = [name for name, (modes, _) in sweep.REFUSES.items() if "top" in modes]
    assert len(refused) <= 0.05 * len(AVAILABLE)


@pytest.mark.parametrize(
    "case",
    # These two give lengths a result with several units.
    [
        c
        for c in AVAILABLE
        if c.variables[0] in ("r", "theta") and c.name not in ("polyfit", "vander")
    ],
    ids=lambda c: c.name,
)
def test_functions_of_numbers_refuse_lengths(case):
    lengths = [Quantity(jnp.ones(4), "km") for _ in case.variables]
    with pytest.raises(pint.DimensionalityError, match="km"):
        jax.eval_shape(quax.quaxify(case.transformed("top")), *lengths)


def test_the_table_in_the_docs_is_current():
    assert sweep.PAGE.read_text(encoding="utf-8") == sweep.page(), (
        "Run `python packages/quax-units/tests/sweep.py`."
    )
