"""A result's blocks, laid out as the report or as a notebook's summary."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from qanalyze.report.formats import decibels, in_decibels
from qanalyze.report.headline import relation_of, subject_of, tiles
from qanalyze.report.html import commands, samples, tables
from qanalyze.report.html.live import LiveParts, assets
from qanalyze.report.html.names import address
from qanalyze.report.terminal import printable
from qanalyze.report.view import DEFAULT_TOP, Block, Display, Facts, Table, Text
from qanalyze.results.base import Result
from qanalyze.results.figures import OutputRow
from qanalyze.results.stats import StatsResult

_SHORT = 12
"""A block with more rows goes below the plots, and is folded unless it is the main table."""
_LONG_TEXT = 1500
_NOTES = "Notes"
_ABOUT_OUTPUTS = (
    "This table covers the raw outputs on all the samples. The verdict measures only what decides "
    "the answers, on the samples that it names, so its dB may differ. optimised: the QSNR with "
    "onnxruntime's graph optimisations."
)
_NO_HISTOGRAMS = "The rows have no histograms, as a run with --quick or --shard takes none."


def display_for(result: Result) -> Display:
    """Every row, except where `--all` would repeat a whole table for each of them."""
    if result.kind == "schemes":
        return Display(top=DEFAULT_TOP)
    if result.kind in ("codecs", "split"):
        return Display(all=True, top=len(result._rows()) or None)
    return Display(all=True)


def report(result: Result, blocks: Sequence[Block], opening: int) -> str:
    """The whole page: the verdict, the advice, the graph, the plots, the tables and the settings.

    The first `opening` blocks are the verdict.
    """
    from qanalyze.report.html.svg import inline
    from qanalyze.report.plots.figures import drawings

    # The advice of several schemes stays with each scheme's tables.
    advice = [] if result.kind == "schemes" else list(filter(_is_advice, blocks))
    others = [_explained(block, result) for block in blocks[opening:] if block not in advice]
    end = next((at for at, block in enumerate(others) if _follows_plots(block)), len(others))
    template = _templates().get_template("report.html")
    return template.render(
        result=result,
        subject=subject_of(result),
        relation=relation_of(result),
        tiles=tiles(result),
        opening=blocks[:opening],
        advice=advice,
        lead=[*others[:end], *filter(_leads, others[end:])],
        plots=[(wide, inline(svg, title)) for title, wide, svg in drawings(result)],
        rest=[block for block in others[end:] if not _leads(block)],
        main_table=next(filter(_is_main, others), None),
        settings=_settings_text({**result.settings, **result.environment}),
        live=LiveParts(result),
    )


def summary(result: Result, blocks: Sequence[Block], opening: int) -> str:
    """An HTML fragment for notebooks. It has no script, and inherits the theme's text colour."""
    template = _templates().get_template("summary.html")
    style = assets(["styles/summary.css"])
    parts = {"opening": blocks[:opening], "blocks": blocks[opening:]}
    return template.render(result=result, tiles=tiles(result), style=style, **parts)


@dataclass(frozen=True, repr=False)
class GraphView:
    """A result's graph. A notebook shows it in a frame of its own."""

    result: StatsResult

    def to_html(self) -> str:
        """The page."""
        return _templates().get_template("graph.html").render(live=LiveParts(self.result))

    def __repr__(self) -> str:
        return f"<qanalyze graph of {len(self.result.nodes):,} nodes>"

    def _repr_html_(self) -> str:
        frame = '<iframe title="Graph" sandbox="allow-scripts" style="{}" srcdoc="{}"></iframe>'
        return str(Markup(frame).format("width:100%;height:740px;border:0", self.to_html()))


def _explained(block: Block, result: Result) -> Block:
    """A table's caption says why its dB are not the verdict's, or why it has no histograms."""
    if not isinstance(block, Table):
        return block
    is_outputs = any(isinstance(row, OutputRow) for row in block.rows[:1])
    if is_outputs and getattr(result, "verdict", None):
        return replace(block, caption=f"{_ABOUT_OUTPUTS} {block.caption}")
    if block.main and isinstance(result, StatsResult) and _lacks_histograms(result):
        return replace(block, caption=f"{block.caption} {_NO_HISTOGRAMS}")
    return block


def _lacks_histograms(result: StatsResult) -> bool:
    return result.histogram_samples is None and not result.histograms


def _is_finding(block: Block) -> bool:
    return isinstance(block, Facts) and block.finding is not None


def _is_advice(block: Block) -> bool:
    return _is_finding(block) or (isinstance(block, Facts) and block.is_advice)


def _is_main(block: Block) -> bool:
    return isinstance(block, Table) and block.main


def _is_long(block: Block) -> bool:
    if isinstance(block, Facts):
        length = sum(len(text) for _, text in block.lines)
        may_fold = block.title != _NOTES and not block.is_advice
        return may_fold and (len(block.lines) > _SHORT or length > _LONG_TEXT)
    return not isinstance(block, Text) and len(block.rows) > _SHORT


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


def _visible(value: Any) -> Any:
    """Control characters are spelt out: one that reverses the text could disguise a name."""
    return printable(value) if type(value) is str else value


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    templates.tests.update(
        text=lambda block: isinstance(block, Text),
        facts=lambda block: isinstance(block, Facts),
        finding=_is_finding,
        main=_is_main,
        long=_is_long,
        coarse=samples.is_coarse,
    )
    templates.filters.update(
        address=address,
        around_commands=commands.around_commands,
        box_classes=samples.box_classes,
        box_style=samples.box_style,
        cell=tables.html_cell,
        css_class=tables.css_class,
        decibels=decibels,
        entries=commands.entries,
        in_decibels=in_decibels,
        marked_against=samples.marked_against,
        without_flags=tables.without_flags,
    )
    return templates
