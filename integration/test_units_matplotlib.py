"""matplotlib draws quantities on labelled axes."""

import astropy.units
import matplotlib.axes
import numpy as np
import pint
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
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


def picture(draw, projection=None):
    """The pixels inside the axes, which leaves out labels."""
    figure = Figure(figsize=(2, 2), dpi=60)
    axes = figure.add_subplot(projection=projection)
    draw(axes)
    axes.set_axis_off()
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba(), float)


def assert_same_picture(ours, plain, projection=None):
    expected = picture(plain, projection)
    assert expected.min() < 200
    # Rounding may move an edge that falls between two pixels.
    assert (np.abs(picture(ours, projection) - expected) > 16).mean() < 0.002


V = np.array([11.0, 23, 47])
# `q` makes values and `d` differences.
DRAWINGS = {
    "plot": lambda a, q, d: a.plot(q(V), q(V[::-1]), "o", q(V), q(V)),
    "list": lambda a, q, d: a.plot([q(x) for x in V], q(V[::-1])),
    "columns": lambda a, q, d: a.plot(q(V), q(np.outer(V, [1, 1.5]))),
    "scatter": lambda a, q, d: a.scatter(q(V), q(V[::-1])),
    "bar": lambda a, q, d: a.bar(q(V), q(V), d(7.0), yerr=d(V / 9)),
    "stacked": lambda a, q, d: a.bar(q(V), d(V / 2), d(7.0), bottom=q(V)),
    "barh": lambda a, q, d: a.barh(q(V), q(V), d(7.0), xerr=d(3.0)),
    "errorbar": lambda a, q, d: a.errorbar(q(V), q(V), d(V / 9), [d(V / 7), d(V / 5)]),
    "data": lambda a, q, d: a.errorbar("v", "v", "e", data={"v": q(V), "e": d(V / 9)}),
    "hist": lambda a, q, d: a.hist(q(V), q(np.array([3.0, 31, 59]))),
    "hists": lambda a, q, d: a.hist([q(V), q(V + 9)], 2, orientation="horizontal"),
    "hist2d": lambda a, q, d: a.hist2d(q(V), q(V[::-1]), 5),
    "hexbin": lambda a, q, d: a.hexbin(q(V), q(V[::-1]), gridsize=4),
    "boxplot": lambda a, q, d: a.boxplot([q(V), q(V + 9)]),
    "violinplot": lambda a, q, d: a.violinplot(q(V)),
    "ecdf": lambda a, q, d: a.ecdf(q(V)),
    "stairs": lambda a, q, d: a.stairs(q(V[:2]), q(V)),
    "eventplot": lambda a, q, d: a.eventplot(q(V)),
}
# The unit of the axes; then V in another unit, as values and as differences; and the
# coordinate at which 1 of the axes' unit is drawn.
UNITS = {
    "km": (lambda x: Q(x * 1e3, "m"), lambda x: Q(x * 1e5, "cm"), 1),
    "%": (lambda x: Q(x, "%"), lambda x: Q(x * 1e4, "ppm"), 0.01),
    "deg": (lambda x: Q(np.deg2rad(x), "rad"), lambda x: Q(x * 60, "arcmin"), 1),
    "degC": (lambda x: Q(x * 1.8 + 32, "degF"), lambda x: Q(x, "K"), 1),
}


@pytest.mark.sweep
@pytest.mark.usefixtures("axes")
@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("name", DRAWINGS)
def test_same_picture_as_plain_numbers(name, unit):
    values, differences, scale = UNITS[unit]

    def draw(axes, q, d):
        # A point in the axes' unit pins the scale, which autoscaling would hide.
        axes.plot(*[Q([5], unit) if q is values else [5 * scale]] * 2, "s")
        DRAWINGS[name](axes, q, d)

    plain = lambda x: x * scale
    assert_same_picture(
        lambda axes: draw(axes, values, differences), lambda a: draw(a, plain, plain)
    )


@pytest.mark.usefixtures("axes")
@pytest.mark.parametrize("projection", ["polar", "mollweide"])
@pytest.mark.parametrize("name", ["plot", "scatter", "bar", "errorbar", "hist"])
def test_polar_and_map_axes_draw_angles_in_radians(name, projection):
    def draw(axes, q):
        if projection == "polar":  # The radius is not an angle, so it may be any unit.
            axes.yaxis.set_units("rad")
        DRAWINGS[name](axes, q, q)

    degrees = lambda x: Q(x, "deg")
    assert_same_picture(
        lambda a: draw(a, degrees), lambda a: draw(a, np.deg2rad), projection
    )


def test_a_length_is_no_longitude(axes):
    with pytest.raises(ConversionError):
        Figure().add_subplot(projection="mollweide").scatter(LENGTHS, ANGLES)


def test_percentages_share_an_axis_with_the_fractions_that_they_give(axes):
    share = Q([10, 30], "%")
    axes.plot(share)
    axes.plot(share + share)
    assert_near([line.get_xydata()[1, 1] for line in axes.lines], [0.3, 0.6], 1e-6)
    assert axes.yaxis.get_major_formatter()(0.3) == "30%"


def test_what_does_not_fit_an_axis(axes):
    axes.plot(ANGLES, LENGTHS)
    for draw in (
        lambda: axes.plot(ANGLES, Q([1, 2, 3], "%")),
        lambda: axes.plot(ANGLES, Q(np.ones((3, 2)), "%")),
        lambda: axes.scatter(Q([1, 2, 3], "%"), LENGTHS),
        lambda: axes.errorbar(ANGLES, LENGTHS, 0.1),
        lambda: axes.errorbar(ANGLES, LENGTHS, xerr=Q(1, "s")),
    ):
        with pytest.raises((ConversionError, pint.DimensionalityError), match="km|deg"):
            draw()


def test_an_error_is_not_a_temperature(axes):
    with pytest.raises(pint.OffsetUnitCalculusError):
        axes.errorbar([0], Q([20], "degC"), Q([1], "degC"))


def test_changing_the_unit_redraws_lines_and_refuses_to_mislabel_bars(axes):
    (line,) = axes.plot(LENGTHS)
    axes.yaxis.set_units("m")
    assert_near(line.get_xydata()[:, 1], [1000, 2000, 4000])
    axes.bar([0, 1, 2], LENGTHS)
    with pytest.raises(ValueError, match="before drawing"):
        axes.yaxis.set_units("km")
    assert axes.get_ylabel() == "m"
    axes.clear()
    axes.yaxis.set_units("km")
    assert axes.bar([0], Q([500], "m"))[0].get_height() == 0.5


@pytest.mark.parametrize("name", ["plot", "scatter", "bar", "errorbar", "hist"])
def test_no_quantity_is_taken_apart_entry_by_entry(axes, name, monkeypatch):
    for method in ("__getitem__", "__iter__"):
        monkeypatch.setattr(Q, method, lambda *_: iter(()))
    DRAWINGS[name](axes, *[lambda x: Q(x, "m")] * 2)
    assert axes.dataLim.x1 >= 47
    monkeypatch.undo()


def test_undoing_restores_matplotlib():
    before = dict(vars(matplotlib.axes.Axes))
    for enable in (True, True, False):
        quax_units.setup_matplotlib(enable)
    assert dict(vars(matplotlib.axes.Axes)) == before


def test_a_histogram_s_density_has_a_unit(axes):
    heights, *_ = axes.hist(LENGTHS, bins=2, density=True)
    (line,) = axes.plot(LENGTHS[:2], Q([2 / 4500, 1 / 4500], "1/m"))
    assert axes.get_ylabel() == "1/km"
    assert_near(line.get_xydata()[:, 1], heights, rtol=1e-5)


def test_a_density_in_another_unit_than_its_axis_raises(axes):
    axes.plot(LENGTHS, Q([1, 2, 3], "1/m"))
    with pytest.raises(ValueError, match="Draw the histogram first"):
        axes.hist(LENGTHS, density=True)


def test_rpm_is_not_drawn_as_hertz(axes):
    axes.plot(Q([1, 2], "Hz"))
    with pytest.raises(ConversionError, match="turn"):
        axes.plot(Q([60, 120], "rpm"))


@pytest.mark.parametrize("metre", [astropy.units.m, pint.Quantity(1, "m")], ids=type)
def test_other_libraries_quantities_are_converted(axes, metre):
    axes.plot(LENGTHS)
    heights = np.array([300.0, 500.0]) * metre
    assert_near(axes.plot(heights)[0].get_xydata()[:, 1], [0.3, 0.5], rtol=1e-6)
    assert_near(
        axes.scatter([0, 1], heights).get_offsets()[:, 1], [0.3, 0.5], rtol=1e-6
    )
