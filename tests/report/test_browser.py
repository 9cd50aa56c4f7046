"""The report in headless Chromium. Any console message or request fails a test."""

import shutil
from dataclasses import replace

import pytest

from qanalyze.results.findings import Finding
from tests.report.conftest import ODD_NAMES

BROWSERS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
ROWS = ".main tr[data-row]"
NEIGHBOURS = ".detail a[href^='#row=']"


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


@pytest.fixture
def visit(browser, tmp_path):
    page, file, heard = browser.new_page(), tmp_path / "report.html", []
    page.on("console", lambda message: heard.append(message.text))
    page.on("pageerror", heard.append)
    page.on("request", lambda request: request.url == file.as_uri() or heard.append(request.url))

    def show(html):
        file.write_text(html, "utf-8")
        page.goto(file.as_uri())
        return page

    yield show
    page.close()
    assert not heard


def names(page):
    return page.locator(f"{ROWS} .name").all_text_contents()


def sort(page, header):
    page.locator(".main").get_by_role("button", name=header).first.click()


def test_the_table_sorts_filters_and_opens_a_row(visit, result_of):
    result = result_of("stats")
    page = visit(result.to_html())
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
    assert page.locator(NEIGHBOURS).all_text_contents() == [
        "/depthwise/conv/Conv",
        "/Add",
    ]

    page.locator(NEIGHBOURS).last.click()  # the filter hides this neighbour
    added = page.locator(ROWS, has=page.get_by_text("/Add", exact=True))
    assert added.get_attribute("aria-expanded") == "true"
    page.keyboard.press("Enter")
    assert page.locator(".detail").count() == 1


@pytest.mark.parametrize(
    ("kind", "part"), [("ranges", "rect"), ("compress-weights", "line"), ("split", "table")]
)
def test_rows_of_other_kinds_open(visit, result_of, kind, part):
    page = visit(result_of(kind).to_html())
    page.locator(ROWS).first.click()
    assert page.locator(f".detail {part}").count()


def test_names_stay_text(visit, odd):
    page = visit(odd.to_html())
    page.locator(ROWS).nth(1).click()
    assert page.locator(NEIGHBOURS).first.text_content() == odd.nodes[0].name
    assert not page.locator("img").count()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_large_model_shows_some_rows_and_sorts_them_all(visit, huge):
    page = visit(huge.to_html())
    assert page.locator(ROWS).count() == 200
    sort(page, "local")
    assert names(page)[0] == huge.nodes[1234].name
    page.locator(".main").get_by_text("Show all").click()
    assert page.locator(ROWS).count() == 2000


def test_the_page_and_its_plots_follow_the_theme(visit, result_of):
    page = visit(result_of("quantize").to_html())
    ink = "getComputedStyle([...document.querySelectorAll('svg text')].at(-1)).fill"
    for theme in ("light", "dark"):
        page.emulate_media(color_scheme=theme)
        red = int(page.evaluate(ink).removeprefix("rgb(").partition(",")[0])
        assert (red > 128) == (theme == "dark")
        assert page.evaluate(ink) == page.evaluate("getComputedStyle(document.body).color")


def test_a_summary_takes_the_colour_of_the_notebook(visit, result_of):
    summary = result_of("stats")._repr_html_()
    page = visit(f"<!DOCTYPE html><body style='color: rgb(1, 2, 3)'>{summary}")
    every = "[...document.querySelectorAll('.qanalyze *')].map(e => getComputedStyle(e).color)"
    assert set(page.evaluate(every)) == {"rgb(1, 2, 3)"}


def current(page):
    return page.locator("#graph .current title").text_content()


def blaming(result, *nodes):
    finding = Finding(cause="clipping", nodes=list(nodes), evidence=nodes[0], fix="Mend <b>it</b>")
    return replace(result, findings=[finding])


def test_the_graph_finds_a_node_shows_it_and_follows_a_finding(visit, result_of):
    page = visit(blaming(result_of("stats"), "/head/conv/Conv", "/Add").to_html())
    side = page.locator("#graph aside")
    page.get_by_label("Find a node").fill("/project/conv/Conv")
    assert page.locator("#graph .marked title").all_text_contents() == ["/project/conv/Conv"]
    page.locator("#graph .marked").click()
    assert side.locator("h3").first.text_content() == current(page) == "/project/conv/Conv"
    assert side.locator("rect").count()
    page.keyboard.press("ArrowUp")
    assert current(page) == "/depthwise/conv/Conv"
    page.get_by_text("Show its nodes in the graph").click()
    assert page.locator("#graph .marked title").all_text_contents() == ["/Add", "/head/conv/Conv"]
    assert "Finding 1: clipping" in side.text_content()


def test_markup_in_the_graph_stays_text(visit, odd):
    page = visit(blaming(odd, ODD_NAMES[0]).to_html())
    page.get_by_text("Show its nodes in the graph").click()
    page.locator("#graph .marked").click()
    assert current(page) == page.locator("#graph aside h3").first.text_content() == ODD_NAMES[0]
    assert not page.locator("#graph img, #graph b").count()


def test_five_thousand_nodes_are_folded_and_each_can_be_found(visit, result_of):
    result = result_of("stats")
    names = [f"/layer.{at // 10}/part{at % 10}" for at in range(5000)]
    first = replace(result.nodes[0], chan_qsnr=[], chan_err=[])
    rows = [
        replace(first, step=at, name=name, inputs=names[max(at - 1, 0) : at])
        for at, name in enumerate(names)
    ]
    page = visit(replace(result, nodes=rows).to_html())
    assert page.locator("#graph .box").count() < 100
    page.get_by_label("Find a node").fill("/layer.432/part7")
    page.keyboard.press("Enter")
    assert current(page) == "/layer.432/part7"
    page.keyboard.press("Backspace")
    assert current(page) == "/layer.432"
