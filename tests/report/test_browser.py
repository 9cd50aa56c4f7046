"""The report in headless Chromium. Any console message or request fails a test."""

import io
import re
import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import qanalyze
from qanalyze.report.plots import figures
from qanalyze.results.findings import Finding, Suggestion
from qanalyze.results.samples import Exhibit, WorstSample
from tests import kit
from tests.report.conftest import ODD_NAMES
from tests.tasks.detectors import numbered_images, padded, scripted

BROWSERS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
ROWS = ".main tr[data-row]"
NEIGHBOURS = ".detail a[href^='#row=']"
DESKTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}
BLAMED = [f"/block.{block}/part7/Conv" for block in range(0, 18, 2)]
PATIENCE_MS = 15_000


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, BROWSERS)), None)
    if program is None:
        pytest.skip("the report was not driven in a browser: there is no Chromium on PATH")
    api = pytest.importorskip("playwright.sync_api", reason="driving Chromium needs playwright")
    with api.sync_playwright() as driver:
        launched = driver.chromium.launch(executable_path=program)
        yield launched
        launched.close()


@pytest.fixture(scope="module")
def desktop(browser):
    permissions = ["clipboard-read", "clipboard-write"]
    return browser.new_page(**DESKTOP, permissions=permissions)


@pytest.fixture(scope="module")
def phone(browser):
    return browser.new_page(**PHONE)


@contextmanager
def visiting(page, file):
    """Gives a function that opens a page's HTML, or a result's report without its slow plots."""
    heard = []
    listeners = {
        "console": lambda message: heard.append(message.text),
        "pageerror": lambda error: heard.append(error),
        "request": lambda sent: sent.url.startswith(file.as_uri()) or heard.append(sent.url),
    }

    def show(shown):
        with mock.patch.object(figures, "drawings", return_value=[]):
            file.write_text(shown if isinstance(shown, str) else shown.to_html(), "utf-8")
        page.goto(file.as_uri())
        return page

    page.set_default_timeout(PATIENCE_MS)
    for event, listener in listeners.items():
        page.on(event, listener)
    yield show
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert not heard


@pytest.fixture
def visit(desktop, tmp_path):
    with visiting(desktop, tmp_path / "report.html") as show:
        yield show


@pytest.fixture
def visit_by_phone(phone, tmp_path):
    with visiting(phone, tmp_path / "report.html") as show:
        yield show


def finding(*nodes, fix="Mend <b>it</b>"):
    return Finding(cause="clipping", nodes=list(nodes), evidence=nodes[0], fix=fix)


def chain(result, names):
    """`result` with one row for each name, each of which reads the one before."""
    first = replace(result.nodes[0], chan_qsnr=[], chan_err=[], fused=[], quantizers=[])
    rows = [
        replace(first, step=at, name=name, tensor=f"t{at}", inputs=names[max(at - 1, 0) : at])
        for at, name in enumerate(names)
    ]
    return replace(result, nodes=rows)


@pytest.fixture(scope="module")
def large(result_of):
    """216 rows in 18 blocks. A finding names 9 that lie far apart, and their harm is measured."""
    names = [f"/block.{at // 12}/part{at % 12}/Conv" for at in range(216)]
    result = chain(result_of("stats"), names)
    rows = [
        replace(
            row,
            harm_qsnr=12.5 if row.name in BLAMED else 40.5,
            harm_estimated=row.name not in BLAMED,
            fused=[row.name.replace("Conv", "Relu")],
            clipped=0.01,
        )
        for row in result.nodes
    ]
    findings = [finding(*BLAMED), finding("/block.17/part9/Relu", fix="Mend the other one")]
    return replace(result, nodes=rows, findings=findings)


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def names(page):
    return texts(page, f"{ROWS} .name")


def sort(page, header):
    page.locator(".main").get_by_role("button", name=header).first.click()


def current(page):
    return page.locator("#graph .current title").text_content()


def bounds(page, selector):
    """For each element that matches: its left, top, right and bottom edges on the screen."""
    edges = "e => ['left', 'top', 'right', 'bottom'].map(side => e.getBoundingClientRect()[side])"
    return np.array(page.locator(selector).evaluate_all(f"all => all.map({edges})"))


def lie_within(inner, outer):
    return bool((inner[:, :2] >= outer[:, :2]).all() and (inner[:, 2:] <= outer[:, 2:]).all())


def fits_the_screen(page):
    return page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


# The first screen


def test_the_first_screen_names_the_judged_model_and_has_one_figure_of_quality(visit, result_of):
    result = result_of("compare")
    settings = {**result.settings, "model": "float.onnx", "other": "int8.onnx"}
    page = visit(replace(result, settings=settings, output_qsnr=77.7))
    assert texts(page, "h1") == ["int8.onnx"]
    assert "against the float model float.onnx" in page.locator("header").text_content()
    labels, figures = texts(page, ".tile span:first-child"), texts(page, ".tile b")
    assert set(labels[1:]) <= {"Size", "Speed", "Findings"}
    assert figures[0] in page.locator(".verdict").text_content()
    assert "77.7" not in "".join(figures)


def test_advice_is_never_folded_and_each_command_is_copied_as_a_shell_takes_it(visit, result_of):
    awkward = [*ODD_NAMES, "two  spaces", "it's `a` $name\\", "a\ttab and a\nbreak"]
    commands = [["quantize", "a model.onnx", "--exclude", name, "-o", "q.onnx"] for name in awkward]
    first, *others, last = (Suggestion(text="Try <b>this</b>", args=args) for args in commands)
    findings = [replace(finding("/Add"), suggestions=[last])]
    result = replace(
        result_of("stats"), suggestions=[first], other_suggestions=others, findings=findings
    )
    page = visit(replace(result, command="qanalyze stats m.onnx"))
    assert texts(page, "main > section h2")[:2] == ["What to do", "Other choices"]
    assert texts(page, ".advice dd")[0] == "Try <b>this</b>:"
    buttons = page.locator(".copy")
    for button, args in zip(buttons.all(), [*commands, ["stats", "m.onnx"]], strict=True):
        button.click()
        button.get_by_text("Copied").wait_for()
        pasted = page.evaluate("navigator.clipboard.readText()")
        script = f"qanalyze() {{ printf '%s\\0' \"$@\"; }}\n{pasted}"
        assert subprocess.check_output(["bash", "-c", script]).decode().split("\0")[:-1] == args
    assert fits_the_screen(page)


def test_the_page_and_its_plots_follow_the_theme(visit, result_of):
    page = visit(result_of("quantize").to_html())
    ink = "getComputedStyle([...document.querySelectorAll('svg text')].at(-1)).fill"
    for theme in ("dark", "light"):
        page.emulate_media(color_scheme=theme)
        red = int(page.evaluate(ink).removeprefix("rgb(").partition(",")[0])
        assert (red > 128) == (theme == "dark")
        assert page.evaluate(ink) == page.evaluate("getComputedStyle(document.body).color")


def test_a_summary_takes_the_colour_of_the_notebook(visit, result_of):
    summary = result_of("stats")._repr_html_()
    page = visit(f"<!DOCTYPE html><body style='color: rgb(1, 2, 3)'>{summary}")
    every = "[...document.querySelectorAll('.qanalyze *')].map(e => getComputedStyle(e).color)"
    assert set(page.evaluate(every)) == {"rgb(1, 2, 3)"}


def test_names_stay_text(visit, odd):
    page = visit(replace(odd, findings=[finding(ODD_NAMES[0])]))
    page.locator(ROWS).nth(1).click()
    assert texts(page, NEIGHBOURS)[0] == odd.nodes[0].name
    page.get_by_text("Show its nodes in the graph").click()
    page.locator("#graph .marked").click()
    page.reload()  # the name has now been through the address too
    assert current(page) == texts(page, "#graph aside h3")[0] == ODD_NAMES[0]
    assert not page.locator("img, main b").count()
    assert fits_the_screen(page)


# The table


def test_the_table_sorts_filters_and_opens_a_row(visit, result_of):
    result = result_of("stats")
    page = visit(result)
    assert names(page) == [row.name for row in result.nodes]

    sort(page, "local")
    worst_first = [row.name for row in sorted(result.nodes, key=lambda row: row.local_qsnr)]
    assert names(page) == worst_first
    sort(page, "local")
    assert names(page) == worst_first[::-1]

    page.locator(".main input").fill("CONV project")
    assert names(page) == ["/project/conv/Conv"]
    assert "1 of 10 rows" in page.locator(".main [role=status]").text_content()

    page.locator(ROWS).click()
    assert page.locator(".detail rect").count() == len(result["/project/conv/Conv"].chan_qsnr)
    assert texts(page, NEIGHBOURS) == ["/depthwise/conv/Conv", "/Add"]

    page.locator(NEIGHBOURS).last.click()  # the filter hides this neighbour
    added = page.locator(ROWS, has=page.get_by_text("/Add", exact=True))
    assert added.get_attribute("aria-expanded") == "true"
    page.keyboard.press("Enter")
    assert page.locator(".detail").count() == 1


def test_the_space_bar_opens_a_row_whose_details_have_the_words_of_the_table(visit, result_of):
    page = visit(result_of("stats"))
    assert "no histograms" in page.locator(".main .caption").text_content()
    page.locator(ROWS).first.focus()
    scrolled = page.evaluate("scrollY")
    page.keyboard.press("Space")
    facts = dict(zip(texts(page, ".detail dt"), texts(page, ".detail dd"), strict=True))
    cells = dict(zip(texts(page, ".main th"), texts(page, f"{ROWS}:first-child td"), strict=True))
    for header in cells.keys() - {"step", "node"}:
        assert facts[header].removesuffix(" dB") == cells[header]
    assert not [label for label in facts if "_" in label]
    page.keyboard.press("Space")
    assert (page.locator(".detail").count(), page.evaluate("scrollY")) == (0, scrolled)


def test_the_line_of_the_whole_tensor_is_at_its_figure_above_all_the_channels(visit, result_of):
    result = result_of("stats")
    row = replace(result.nodes[0], qsnr=23.7, chan_qsnr=[13.0, 6.5, 9.0])
    page = visit(replace(result, nodes=[row, *result.nodes[1:]]))
    page.locator(ROWS).first.click()
    assert texts(page, ".detail .legend") == ["whole tensor: 23.7 dB"]
    (_, top, _, zero), *_ = bounds(page, ".detail .bar")
    (line,) = bounds(page, ".detail .level")
    assert 13 * (zero - line[1::2].mean()) / (zero - top) == pytest.approx(23.7, abs=0.2)


def test_a_histogram_shows_its_zeros_and_says_what_it_counts(visit):
    model, data = kit.dense(16, 2), {"x": kit.normal(12, 16)}
    zeros = np.mean(kit.flat(kit.tensors(model, data, ["r0"])["r0"]) == 0)
    page = visit(qanalyze.stats(model, data, plain=True, scheme="int16"))
    page.locator(ROWS).last.click()
    chart = page.locator(".detail .chart", has_text="Input r0")
    said = re.match(
        r"192 float values, of all 12 samples\. The green bar is the ([\d.]+)% that are exactly",
        chart.locator("p").text_content(),
    )
    assert float(said[1]) == pytest.approx(100 * zeros, abs=0.5)
    assert chart.locator(".zeros").bounding_box()["height"] > 100  # no other bar is as tall


def test_estimates_of_harm_are_marked_wherever_they_show(visit, large):
    page = visit(large)
    harm = f"{ROWS} td:nth-child({texts(page, '.main th').index('harm') + 1})"
    expected = ["12.5" if name in BLAMED else "≈40.5" for name in names(page)]
    assert texts(page, harm) == expected
    assert "≈ marks an estimate" in page.locator(".main .caption").text_content()
    page.locator(ROWS).first.click()
    assert "≈40.5 dB (an estimate)" in texts(page, ".detail dd")
    boxes = [text.rpartition(" · ")[2] for text in texts(page, "#graph .box text:last-child")]
    assert boxes == ["12.5 dB", "≈40.5 dB"] * 9


@pytest.mark.parametrize(
    ("kind", "part"), [("ranges", "rect"), ("compress-weights", "line"), ("split", "table")]
)
def test_rows_of_other_kinds_open(visit, result_of, kind, part):
    page = visit(result_of(kind))
    page.locator(ROWS).first.click()
    assert page.locator(f".detail {part}").count()


def test_a_long_table_shows_some_rows_and_sorts_them_all(visit, large):
    page = visit(replace(large, nodes=[*large.nodes[:-1], replace(large.nodes[-1], local_qsnr=3)]))
    assert page.locator(ROWS).count() == 200
    sort(page, "local")
    assert names(page)[0] == large.nodes[-1].name
    page.locator(".main").get_by_text("Show all").click()
    assert page.locator(ROWS).count() == 216


def test_a_printed_report_holds_every_row_column_and_fix(visit, large):
    pypdf = pytest.importorskip("pypdf")
    args = ["quantize", "m.onnx", *(word for name in BLAMED for word in ("--exclude", name))]
    page = visit(replace(large, other_suggestions=[Suggestion(text="Try this", args=args)]))
    page.locator(".main input").fill("block.3/")  # neither a filter nor a folded card loses any
    headers, shown = texts(page, ".main th"), names(page)
    last_cells = texts(page, f"{ROWS}:first-child td")[2:]
    sheets = pypdf.PdfReader(io.BytesIO(page.pdf(format="A4"))).pages
    printed = "".join("".join(sheet.extract_text() for sheet in sheets).split())

    def has(*parts):
        return "".join("".join(parts).split()) in printed

    assert has(*headers)
    assert has("36", shown[0], *last_cells)
    assert [row.name for row in large.nodes if not has(str(row.step), row.name, row.op)] == []
    assert all(has(each.fix) for each in large.findings)
    assert has(*texts(page, ".advice code"))
    assert has(", ".join(BLAMED[6:]))  # on a screen, these are a link to the table
    assert "".join(headers).replace(" ", "") in "".join(sheets[3].extract_text().split())
    assert all(has(weight.name) for weight in large.weights)
    assert names(page) == shown
    assert not page.locator("details[open]").count()


# Links and the graph


def test_links_lead_both_ways_and_back_and_reloading_return_to_each_place(visit, large):
    page = visit(large)
    page.locator("#finding-1").get_by_text("Show its rows in the table").click()
    assert names(page) == BLAMED
    page.locator(ROWS).last.click()
    page.get_by_text("Show it in the graph").click()
    assert current(page) == BLAMED[-1]
    page.reload()
    assert current(page) == BLAMED[-1]
    assert lie_within(bounds(page, "#graph .current"), np.array([[0, 0, 1280, 800]]))

    page.get_by_text("Show its row in the table").click()
    assert texts(page, "[aria-expanded=true] .name") == BLAMED[-1:]
    page.locator(".detail").get_by_text("Finding 1").click()
    assert lie_within(bounds(page, "#finding-1 h2"), np.array([[0, 0, 1280, 800]]))

    places = []
    for _ in range(5):
        page.go_back()
        places.append(page.url.partition("#")[2])
    row, node = f"row={BLAMED[-1]}", f"node={BLAMED[-1]}"
    assert places == [row, node, row, "rows-of-finding=1", ""]
    page.go_forward()
    assert names(page) == BLAMED


@pytest.mark.parametrize("device", ["visit", "visit_by_phone"])
def test_all_the_nodes_of_a_finding_are_in_view_and_legible(request, device, large):
    page = request.getfixturevalue(device)(large)
    page.locator("#finding-1").get_by_text("Show its nodes in the graph").click()
    assert texts(page, "#graph .marked title") == BLAMED
    boxes = bounds(page, "#graph .marked")
    assert lie_within(boxes, bounds(page, "#graph .canvas"))
    assert lie_within(boxes, np.array([[0, 0, *page.viewport_size.values()]]))
    assert (boxes[:, 3] - boxes[:, 1]).min() > 25


def test_residual_connections_do_not_tangle_the_nodes_of_a_finding(visit, large):
    steps = [row.step for row in large.nodes if row.name in BLAMED]
    around = {step + 1: large.nodes[step - 1].name for step in steps}
    rows = [
        replace(row, inputs=[*row.inputs, around[row.step]]) if row.step in around else row
        for row in large.nodes
    ]
    page = visit(replace(large, nodes=rows))
    page.locator("#finding-1").get_by_text("Show its nodes in the graph").click()
    assert page.locator("#graph .edge").count() == len(BLAMED) - 1


def test_a_search_finds_a_row_by_its_tensor_or_by_a_fused_node(visit, large):
    page, wanted = visit(large), "/block.17/part9/Conv"
    for typed in ("t213", "'/block.17/part9/Relu',"):
        page.locator(".main input").fill(typed)
        assert names(page) == [wanted]
        page.get_by_label("Find a node").fill(typed)
        assert texts(page, "#graph aside h3") == ["1 found"]
        page.keyboard.press("Enter")
        assert current(page) == wanted
    page.keyboard.press("ArrowUp")
    assert current(page) == "/block.17/part8/Conv"
    page.keyboard.press("Backspace")
    assert current(page) == "/block.17"


def test_one_block_closes_by_mouse_and_the_others_stay_open(visit, large):
    page = visit(large)
    (frame,), first = bounds(page, "#graph .canvas"), bounds(page, "#graph .box")[0]
    assert 0 < first[1] - frame[1] < 20  # the graph starts at the top, not in the middle
    for block in (1, 2):
        page.get_by_label("Find a node").fill(f"/block.{block}/part0/Conv")
        page.keyboard.press("Enter")
    page.get_by_label("Close /block.1").click()
    shown = texts(page, "#graph .box title")
    assert {"/block.1", "/block.2/part0/Conv"} <= set(shown)
    assert len(shown) == 17 + 12


def test_five_thousand_nodes_are_folded_and_each_can_be_found(visit, result_of):
    result = chain(result_of("stats"), [f"/layer.{at // 10}/part{at % 10}" for at in range(5000)])
    page = visit(result.graph())
    assert page.locator("#graph .box").count() < 100
    page.get_by_label("Find a node").fill("/layer.432/part7")
    page.keyboard.press("Enter")
    assert current(page) == "/layer.432/part7"


# On a phone


def test_a_block_opens_and_closes_by_touch_and_two_fingers_zoom(visit_by_phone, large):
    page = visit_by_phone(large)
    page.locator("#graph .current").tap()
    assert current(page) == "/block.0/part0/Conv"
    page.get_by_label("Close /block.0").tap()
    assert (current(page), page.locator("#graph .box").count()) == ("/block.0", 18)

    (before,) = bounds(page, "#graph .current")
    x, y = before.reshape(2, 2).mean(0)
    screen = page.context.new_cdp_session(page)
    for kind, reach in (("touchStart", 40), ("touchMove", 60), ("touchMove", 80), ("touchEnd", 0)):
        fingers = [{"id": 0, "x": x - reach, "y": y}, {"id": 1, "x": x + reach, "y": y}]
        points = [] if kind == "touchEnd" else fingers
        screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    (after,) = bounds(page, "#graph .current")
    assert (after[2] - after[0]) / (before[2] - before[0]) == pytest.approx(2, abs=0.05)
    assert after.reshape(2, 2).mean(0) == pytest.approx([x, y], abs=2)


def test_a_row_can_be_read_on_a_phone(visit_by_phone, result_of):
    page = visit_by_phone(result_of("stats"))
    page.locator(ROWS).first.tap()
    sizes = "all => all.map(label => label.getBoundingClientRect().height)"
    assert min(page.locator(".detail .chart span").evaluate_all(sizes)) >= 11
    assert bounds(page, ".detail .chart")[:, 2].max() <= 390
    assert page.locator(".main").get_by_text("Scroll sideways").is_visible()
    assert fits_the_screen(page)


# The worst samples


def compared(tables, *nodes, **options):
    """`compare` of two models whose outputs for the image i are the rows i of two tables."""
    models = [scripted({"z": table}, nodes, {"y": None}) for table in tables]
    return kit.quick_compare(*models, numbered_images(4), show_samples=True, **options)


def test_the_worst_sample_is_that_of_the_table_of_outputs(visit, result_of):
    page = visit(result_of("compare"))
    outputs = page.locator("table", has=page.get_by_text("worst sample", exact=True)).first
    cells = dict(zip(texts(outputs, "th"), texts(outputs, "td"), strict=True))
    assert texts(page, "#samples td")[1:3] == [cells["output"], cells["worst sample"]]


def test_boxes_lie_on_the_picture_and_those_that_change_stand_out(visit):
    kept, lost = [0.1, 0.1, 0.4, 0.4, 0.9, 0], [0.75, 0.5, 0.9, 0.8, 0.8, 1]
    tables = [[np.array([kept])] * 4 for _ in range(2)]
    tables[0][3] = np.array([kept, lost])
    identity = kit.node("Identity", "z", "y")
    page = visit(compared(map(padded, tables), identity, task="detection", classes=ODD_NAMES))
    sample = page.locator(".sample", has_text="Lost boxes: 1.")
    (picture, _), (box,) = bounds(sample, "img"), bounds(sample, ".changed")
    corner, size = picture[:2], picture[2:] - picture[:2]
    assert ((box.reshape(2, 2) - corner) / size).ravel() == pytest.approx(lost[:4], abs=0.01)
    assert texts(sample, ".changed") == [f"{ODD_NAMES[1]} (0.80)"]
    assert lie_within(bounds(sample, ".changed span"), picture[None])
    assert sample.locator(".boxes div").count() == 3


def test_both_masks_are_shown_beside_the_pixels_that_change(visit):
    expected = kit.normal(4, 5, 16, 16)
    found = expected + kit.normal(4, 5, 16, 16, seed=1, scale=0.3)
    page = visit(compared([expected, found], kit.node("Softmax", "z", "y", axis=1)))
    sample = page.locator(".sample").first
    assert texts(sample, "figcaption") == ["input", "float", "quantized", "difference"]
    widths = sample.locator("img").evaluate_all("all => all.map(image => image.naturalWidth)")
    assert widths == [32, 16, 16, 16]


def test_two_texts_are_shown_with_the_words_that_differ(visit, result_of):
    one, other = (Exhibit(text=f"the <b>cat {x} down", is_prose=True) for x in ("sat", "lay"))
    sample = WorstSample(
        index=0, qsnr=9.0, tensor="y", input=Exhibit(text="<i>"), reference=one, quantized=other
    )
    page = visit(replace(result_of("stats"), worst_samples=[sample]))
    assert texts(page, ".exhibits p") == ["<i>", one.text, other.text]
    assert texts(page, ".exhibits mark") == [" sat", " lay"]
