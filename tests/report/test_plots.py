import io
import math
import subprocess
import sys
from dataclasses import fields, replace
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot
from matplotlib.figure import Figure
from PIL import Image

import qanalyze
from qanalyze.report.plots import canvas, figures, shapes
from qanalyze.results.load import KINDS
from tests import kit
from tests.kit import quick_stats

AXES = Figure().add_subplot()


def drawn(result, kind=None, **options):
    ax = Figure().add_subplot()
    assert result.plot(kind, ax=ax, **options) is ax
    return ax


def labels(ticks):
    return [tick.get_text() for tick in ticks]


@pytest.mark.parametrize("kind", [*KINDS, "budget"])
def test_every_plot_has_a_title_and_named_axes_or_says_why_not(result_of, kind):
    result = result_of(kind)
    for name, plot in figures.catalogue(result).items():
        ax = drawn(result, name)
        if plot.has(result):
            assert ax.has_data(), name
            assert ax.get_title("left"), name
            assert ax.get_xlabel(), name
        else:
            assert labels(ax.texts) == [plot.lacking]


@pytest.mark.parametrize("kind", KINDS)
def test_a_result_without_rows_still_plots(result_of, kind):
    result = result_of(kind)
    lists = {f.name: [] for f in fields(result) if isinstance(getattr(result, f.name), list)}
    ax = drawn(replace(result, **lists))
    assert ax.texts or ax.has_data()


def test_the_line_holds_the_figures(result_of):
    result = result_of("stats")
    total, local = drawn(result).lines[:2]
    assert total.get_xdata().tolist() == [row.step for row in result.nodes]
    assert total.get_ydata().tolist() == [row.qsnr for row in result.nodes]
    finite = [row.local_qsnr for row in result.nodes if row.local_qsnr != math.inf]
    assert [y for y in local.get_ydata() if not math.isnan(y)] == finite


def test_bars_are_ranked_and_as_long_as_their_figures(result_of):
    result = result_of("stats")
    worst = sorted(result.nodes, key=lambda row: row.local_qsnr)[:3]
    ax = drawn(result, "nodes", top=3)
    assert labels(ax.get_yticklabels()) == [row.name for row in worst]
    assert list(ax.containers[0].datavalues) == [row.local_qsnr for row in worst]


def test_a_row_can_be_chosen(result_of):
    result = result_of("stats")
    dots = drawn(result, "channels", name="/fc/Gemm").lines[0]
    assert dots.get_ydata().tolist() == result["/fc/Gemm"].chan_qsnr


def test_the_quantizer_and_the_centroids_are_where_the_result_says(result_of):
    row = result_of("inspect")["r0"]
    ends = [line.get_xdata()[0] for line in drawn(result_of("inspect"), name="r0").lines[-2:]]
    assert ends == [row.quant_min, row.quant_max]
    result = result_of("compress-weights")
    rules = drawn(result, "centroids", name="w1").collections[0].get_segments()
    assert [rule[0, 0] for rule in rules] == result["w1"].centroids
    choice = drawn(result, "silhouette", name="w1").lines[-1]
    assert choice.get_xdata()[0] == result["w1"].search.clusters


def test_cuts_have_the_names_that_the_table_gives(result_of):
    result = result_of("split")
    ax = drawn(result)
    ticks = dict(zip(ax.get_xticks(), labels(ax.get_xticklabels()), strict=True))
    assert ticks == {cut.step: cut.name for cut in result.cuts}


def test_infinities_are_marked_beyond_the_finite_figures(huge):
    ax = drawn(huge)
    ticks = dict(zip(labels(ax.get_yticklabels()), ax.get_yticks(), strict=True))
    marks = {line.get_marker(): line for line in ax.lines}
    assert marks["^"].get_ydata().tolist() == [ticks["∞"]] * 20
    assert marks["v"].get_ydata().tolist() == [ticks["−∞"]] * 9
    assert ax.get_ylim()[0] < ticks["−∞"] < 3 < 50 < ticks["∞"] < ax.get_ylim()[1]


@given(st.lists(st.none() | st.floats(-400, 400) | st.sampled_from([math.inf, -math.inf])))
def test_every_figure_has_a_place_within_the_axes(values):
    places = canvas.Decibels(AXES, values).place(values)
    low, high = AXES.get_ylim()
    for value, place in zip(values, places, strict=True):
        assert math.isnan(place) if value is None else low < place < high


def test_a_lone_extreme_survives_among_many_channels():
    values = np.zeros(50_000)
    values[31_337] = 9
    joined, low, high = shapes.envelope(-values, values)
    assert len(high) <= 1024
    assert (low[31_337 // joined], high[31_337 // joined]) == (-9, 9)


@pytest.mark.filterwarnings("ignore:Glyph")
def test_long_names_stay_apart_and_leave_room_for_the_bars(odd):
    figure = Figure((5.5, 3.9), layout="constrained")
    ax = odd.plot("nodes", ax=figure.add_subplot())
    figure.savefig(io.BytesIO(), format="svg")
    names = labels(ax.get_yticklabels())
    assert len(set(names)) == 6
    assert r"$\frac{$ & $x^2$" in names
    assert ax.get_position().width > 0.9
    assert all(tick.get_window_extent().x1 < ax.bbox.x1 for tick in ax.get_yticklabels())


def test_random_inputs_are_named_in_the_title():
    assert drawn(quick_stats(kit.dense())).get_title("left").endswith("(random inputs)")


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("chanels", {}, "has no plot 'chanels'. Choose 'qsnr'"),
        ("nodes", {"colour": 1}, "no option 'colour'. It takes 'top'"),
        ("nodes", {"top": 0}, "top is 0"),
        ("channels", {"name": "/fc/Gem"}, "Did you mean '/fc/Gemm'"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_figure(result_of, kind, options, message):
    before = pyplot.get_fignums()
    with pytest.raises(qanalyze.QAnalyzeError, match=message):
        result_of("stats").plot(kind, **options)
    assert pyplot.get_fignums() == before


def test_plotting_makes_a_figure_and_changes_no_setting(result_of):
    before = dict(matplotlib.rcParams)
    ax = result_of("quantize").plot()
    assert pyplot.gcf() is ax.figure
    pyplot.close(ax.figure)
    result_of("quantize").to_html()
    assert dict(matplotlib.rcParams) == before


def test_importing_changes_no_setting():
    code = (
        "import matplotlib as m, sys; before = list(dict.items(m.rcParams)); "
        "import qanalyze.report.plots.figures; "
        "assert list(dict.items(m.rcParams)) == before; "
        "assert 'matplotlib.pyplot' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_plot_saves_three_formats(run, result_of, tmp_path):
    result_of("quantize").to_json(saved := tmp_path / "result.json")
    for name in ("p.PNG", "p.svg", "p.pdf"):
        assert run("show", saved, "--plot", tmp_path / name).exit_code == 0
    with Image.open(tmp_path / "p.PNG") as picture:
        assert picture.width > 1000
    assert "w1" in ElementTree.parse(tmp_path / "p.svg").getroot().itertext()
    assert (tmp_path / "p.pdf").read_bytes().startswith(b"%PDF")


def test_another_suffix_is_refused_before_any_work(run, tmp_path):
    outcome = run("stats", tmp_path / "absent.onnx", "--plot", tmp_path / "p.jpg")
    assert outcome.exit_code == 2
    assert "--plot saves .png, .svg or .pdf" in outcome.stderr
