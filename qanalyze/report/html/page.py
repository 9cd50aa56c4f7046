"""A result's blocks, laid out as the report or as a notebook's summary."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from qanalyze.report.headline import subject_of, tiles
from qanalyze.report.html.details import Details
from qanalyze.report.html.graph import graph_data
from qanalyze.report.html.tables import css_class, html_cell, without_flags
from qanalyze.report.terminal import printable
from qanalyze.report.view import DEFAULT_TOP, Block, Display, Facts, Table, Text, is_typed
from qanalyze.report.views.findings import WHAT_TO_DO
from qanalyze.results.base import Result
from qanalyze.results.stats import StatsResult

_SHORT = 12
"""A block with more rows goes below the plots, and is folded unless it is the main table."""
_LONG_TEXT = 1500
_NOTES = "Notes"


def display_for(result: Result) -> Display:
    """Every row, except where `--all` would repeat a whole table for each of them."""
    if result.kind == "schemes":
        return Display(top=DEFAULT_TOP)
    if result.kind in ("codecs", "split"):
        return Display(all=True, top=len(result._rows()) or None)
    return Display(all=True)


def report(result: Result, blocks: Sequence[Block], opening: int) -> str:
    """The whole page: the verdict, the plots, the tables, and what made them.

    The first `opening` blocks go ahead of the headline figures.
    """
    from qanalyze.report.html.svg import inline
    from qanalyze.report.plots.figures import drawings

    end = next((at for at, block in enumerate(blocks) if _follows_plots(block)), len(blocks))
    plots = [(wide, inline(svg, title)) for title, wide, svg in drawings(result)]
    template = _templates().get_template("report.html")
    return template.render(
        result=result,
        subject=subject_of(result),
        tiles=tiles(result),
        opening=blocks[:opening],
        lead=[*blocks[opening:end], *filter(_leads, blocks[end:])],
        plots=plots,
        rest=[block for block in blocks[end:] if not _leads(block)],
        settings=_settings_text({**result.settings, **result.environment}),
        **_live_parts(result),
    )


@dataclass(frozen=True, repr=False)
class GraphView:
    """A result's graph. A notebook shows it in a frame of its own."""

    result: StatsResult

    def to_html(self) -> str:
        """The page."""
        return _templates().get_template("graph.html").render(**_live_parts(self.result))

    def __repr__(self) -> str:
        return f"<qanalyze graph of {len(self.result.nodes):,} nodes>"

    def _repr_html_(self) -> str:
        frame = '<iframe title="Graph" sandbox="allow-scripts" style="{}" srcdoc="{}"></iframe>'
        return str(Markup(frame).format("width:100%;height:720px;border:0", self.to_html()))


def _live_parts(result: Result) -> dict[str, Any]:
    details, scripts = Details(result), ["report.js"]
    graph = None
    if isinstance(result, StatsResult) and result.nodes:
        graph, scripts = (
            partial(graph_data, result, details),
            [*scripts, "vendor/dagre.min.js", "graph.js"],
        )
    licence = Markup("/* {} */\n").format(_asset("vendor/dagre.LICENSE"))
    return {
        "details": details,
        "graph": graph,
        "style": _asset("report.css"),
        "scripts": [licence * name.startswith("vendor") + _asset(name) for name in scripts],
    }


def _finding_index(block: Block) -> int | None:
    return block.finding if isinstance(block, Facts) else None


def _is_detail(block: Block) -> bool:
    """What to do comes ahead of it."""
    is_advice = isinstance(block, Facts) and block.title == WHAT_TO_DO
    return not is_advice and _finding_index(block) is None


def summary(result: Result, blocks: Sequence[Block], opening: int) -> str:
    """An HTML fragment for notebooks. It has no script, and inherits the theme's text colour."""
    template = _templates().get_template("summary.html")
    style = _asset("summary.css")
    parts = {"opening": blocks[:opening], "blocks": blocks[opening:]}
    return template.render(result=result, tiles=tiles(result), style=style, **parts)


def _is_long(block: Block) -> bool:
    if isinstance(block, Facts):
        length = sum(len(text) for _, text in block.lines)
        return block.title != _NOTES and (len(block.lines) > _SHORT or length > _LONG_TEXT)
    return not isinstance(block, Text) and len(block.rows) > _SHORT


def _is_later_finding(block: Block) -> bool:
    """Findings after the first start folded, which keeps the plots near the top."""
    return bool(_finding_index(block))


def _follows_plots(block: Block) -> bool:
    return isinstance(block, Table) and (block.main or _is_long(block))


def _leads(block: Block) -> bool:
    if isinstance(block, Text):
        return block.tone in ("good", "bad")
    return isinstance(block, Facts) and block.title == _NOTES


def _settings_text(settings: dict[str, Any]) -> list[tuple[str, str]]:
    """The settings that have a value, in words."""
    return [
        (key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        for key, value in settings.items()
        if value is not None and value not in ([], {})
    ]


def _asset(name: str) -> Markup:
    return Markup(resources.files(__package__).joinpath(name).read_text("utf-8"))


def _visible(value: Any) -> Any:
    """Control characters are spelt out: one that reverses the text could disguise a name."""
    return printable(value) if type(value) is str else value


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    templates.tests["text"] = lambda block: isinstance(block, Text)
    templates.tests["facts"] = lambda block: isinstance(block, Facts)
    templates.tests.update(
        long=_is_long, later_finding=_is_later_finding, detail=_is_detail, typed=is_typed
    )
    templates.filters["finding_index"] = _finding_index
    templates.filters.update(without_flags=without_flags, css_class=css_class, cell=html_cell)
    return templates
