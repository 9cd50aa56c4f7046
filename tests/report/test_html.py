import json
import re
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest

import qanalyze
from qanalyze.report.html.details import Details
from qanalyze.report.html.tables import without_flags
from qanalyze.report.terminal import printable
from qanalyze.results.findings import Finding, Suggestion
from qanalyze.results.load import KINDS
from tests import kit
from tests.kit import quick_stats


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, text):
        self.texts.append(text)


@pytest.mark.parametrize("kind", KINDS)
def test_every_saved_result_has_a_whole_page_and_a_summary(result_of, kind, tmp_path):
    result_of(kind).to_json(tmp_path / "result.json")
    loaded = qanalyze.load_result(tmp_path / "result.json")
    page = loaded.to_html()
    parsed = Parsed(page)
    assert {"svg", "footer", "dl" if kind == "check" else "table"} <= set(parsed.tags)
    assert not re.search(r"https?:|@import|url\((?!#)", page)
    ids = [value for key, value in parsed.attributes if key == "id"]
    links = {value for key, value in parsed.attributes if key in ("href", "src")}
    assert len(set(ids)) == len(ids)
    to_elements = {link for link in links if not re.match(r"data:|#[a-z-]+=", link)}
    assert to_elements <= {f"#{name}" for name in ids}
    summary = loaded._repr_html_()
    assert summary == result_of(kind)._repr_html_()
    assert "script" not in Parsed(summary).tags
    assert len(summary) < 20_000


def test_the_verdict_comes_first_and_the_command_last(result_of):
    finding = Finding(cause="clipping", nodes=["fc0"], evidence="seen so", fix="do this")
    result = replace(
        result_of("compare"),
        findings=[finding, replace(finding, fix="then this")],
        notes=["mind this"],
        command="qanalyze compare a b",
    )
    body = re.sub("</?span>", "", result.to_html().partition("<body>")[2])
    parts = [
        "verdict",
        "do this",
        "<details",
        "then this",
        "mind this",
        "<svg",
        "data-row",
        "qanalyze compare a b",
    ]
    places = [body.index(part) for part in [*parts, f"qanalyze {qanalyze.__version__}"]]
    assert places == sorted(places)


def test_the_advice_of_several_schemes_says_whose_it_is_and_is_not_folded(result_of):
    long = [Suggestion(text="Try this", args=["quantize", "m.onnx"])] * 20
    result = result_of("schemes")
    result = replace(result, results=[replace(run, suggestions=long) for run in result.results])
    titles = re.findall("<h2>(What to do.*)</h2>", result.to_html())
    assert titles == ["What to do, for int8", "What to do, for fp16"]


def test_show_gives_the_same_page_without_the_model(run, tmp_path):
    onnx.save(kit.dense(), model := tmp_path / "model.onnx")
    saved, first, again = (tmp_path / name for name in ("r.json", "1.html", "2.html"))
    words = ["ranges", model, "--include", "w0", "--json", saved, "--html", first]
    assert run(*words).exit_code == 0
    model.unlink()
    assert run("show", saved, "--html", again).exit_code == 0
    assert first.read_bytes() == again.read_bytes()


def test_names_are_text(odd):
    for page in (odd.to_html(), odd._repr_html_()):
        parsed = Parsed(page)
        assert "img" not in parsed.tags
        assert {printable(row.name) for row in odd.nodes} <= set(parsed.texts)
        assert not {"\x1b", "\u202e"} & set(page)


def test_a_model_with_nan_and_one_with_nothing_to_quantize():
    nodes = [kit.node("MatMul", "x w", "h"), kit.node("Sqrt", "h", "y")]
    weights = {"w": kit.normal(4, 4, scale=1e5)}
    data = {"x": kit.normal(3, 4)}
    broken = quick_stats(kit.model(nodes, {"x": ["n", 4]}, "y", weights), data, scheme="fp16")
    assert broken.output_qsnr == -np.inf
    assert "−∞" in Parsed(broken.to_html()).texts
    idle = quick_stats(kit.model([kit.node("Neg", "x", "y")], {"x": ["n", 4]}, "y"), data)
    assert "There is nothing to quantize" in idle.to_html()


def test_details_keep_the_worst_channel_of_a_large_model(huge):
    details = Details(huge)
    assert [details.add(row.name) for row in huge.nodes] == list(range(2000))
    plain = details.to_plain()
    assert len(json.dumps(plain)) < 3.5e6
    assert plain[100]["links"] == {"reads from": [99], "feeds": [101]}
    channels = huge.nodes[100].chan_qsnr
    (chart,) = plain[100]["charts"]
    assert min(chart["high"]) == pytest.approx(min(channels), abs=0.05)
    assert f"Worst channels: {np.argmin(channels)} (" in chart["remark"]


@pytest.mark.parametrize(
    ("caption", "kept"),
    [
        ("In dB. 9 of 10 rows; --all lists them all. More.", "In dB. 9 of 10 rows. More."),
        ("3 more: add --all.", "3 more."),
        ("--top N lists only the worst.", ""),
        ("Try this. --allow int16 helps.", "Try this. --allow int16 helps."),
    ],
)
def test_advice_for_the_terminal_is_left_out(caption, kept):
    assert without_flags(caption) == kept
