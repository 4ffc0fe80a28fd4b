"""matplotlib draws quantities on labelled axes."""

import numpy as np
import pint
import pytest
from matplotlib.figure import Figure
from matplotlib.units import ConversionError
from tolerance import assert_near

import quax_units
from quax_units import Quantity as Q

ANGLES, LENGTHS = Q([0, 45, 90], "deg"), Q([1, 2, 4], "km")


@pytest.fixture
def axes():
    quax_units.setup_matplotlib()
    figure = Figure()
    yield figure.subplots()
    figure.draw_without_rendering()
    quax_units.setup_matplotlib(False)


def test_plot(axes):
    axes.plot(ANGLES, LENGTHS)
    axes.plot(ANGLES.to("rad"), LENGTHS.to("m"))
    axes.plot(list(ANGLES), Q(np.outer([1, 2, 4], [1e3, 1e3]), "m"))
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("deg", "km")
    assert len(axes.lines) == 4
    for line in axes.lines:
        assert_near(line.get_xydata().T, [[0, 45, 90], [1, 2, 4]], rtol=1e-6)
    axes.set_ylim(Q(0, "m"), Q(5000, "m"))
    assert axes.get_ylim() == (0, 5)
    axes.axhline(Q(500, "m"))
    assert axes.lines[-1].get_xydata()[0, 1] == 0.5
    with pytest.raises(ConversionError):
        axes.plot(ANGLES, Q([1, 2, 3], "s"))


def test_chosen_unit_and_scatter(axes):
    axes.plot(ANGLES, LENGTHS)
    axes.yaxis.set_units("m")
    points = axes.scatter(ANGLES, LENGTHS)
    assert_near(points.get_offsets().T, [[0, 45, 90], [1000, 2000, 4000]])
    assert axes.get_ylabel() == "m"


@pytest.mark.parametrize(
    "errors", [Q([100, 100, 100], "m"), Q(0.1, "km"), Q(np.full((2, 3), 100), "m")]
)
def test_errorbar(axes, errors):
    line, _, (bars,) = axes.errorbar(ANGLES, LENGTHS, errors)
    assert_near(line.get_xydata().T, [[0, 45, 90], [1, 2, 4]])
    assert_near(bars.get_segments()[1], [[45, 1.9], [45, 2.1]])
    assert axes.get_ylabel() == "km"


def test_temperatures(axes):
    _, _, (bars,) = axes.errorbar([0], Q([20], "degC"), Q([9], "delta_degF"))
    assert_near(bars.get_segments()[0][:, 1], [15, 25], rtol=1e-6)
    assert axes.get_ylabel() == "°C"


def test_hist(axes):
    counts, edges, _ = axes.hist(LENGTHS, bins=Q([0, 3000, 6000], "m"))
    assert counts.tolist() == [2, 1] and edges.tolist() == [0, 3, 6]
    counts, edges, _ = axes.hist(LENGTHS.to("m"), bins=3)
    assert counts.tolist() == [1, 1, 1] and edges.tolist() == [1, 2, 3, 4]
    assert axes.get_xlabel() == "km"


def test_degrees_are_never_drawn_as_radians():
    quax_units.setup_matplotlib(False)
    with pytest.raises(pint.DimensionalityError, match="setup_matplotlib"):
        Figure().subplots().plot(ANGLES)
