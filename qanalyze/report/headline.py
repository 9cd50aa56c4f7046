"""What heads a page: its subject, and the few figures that stand for the result."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from qanalyze.report.formats import MISSING, in_decibels, plural, size
from qanalyze.report.views.common import generated_kind
from qanalyze.report.views.validate import figure, is_between_models
from qanalyze.results.metrics import brief_figure, words_of


class Tile(NamedTuple):
    """One figure, with its name above and a remark below."""

    label: str
    figure: str
    remark: str = ""


def subject_of(result: Any) -> str:
    """The file that a result is about."""
    named = (result.settings.get(key) for key in ("model", "source", "b"))
    return str(next(filter(None, named), result.kind))


def tiles(result: Any) -> list[Tile]:
    """The headline figures. Most kinds share the keys `output_qsnr`, `bytes_*` and `findings`."""
    if result.kind == "schemes":
        return [_scheme(row) for row in result._rows()]
    others = _metrics(result) if result.kind == "validate" else _common(result)
    return [*_verdict(result), *others]


def _verdict(result: Any) -> Iterator[Tile]:
    verdict = getattr(result, "verdict", None)
    if verdict is not None and (headline := verdict.headline) is not None:
        title, about = words_of(headline.name).title, "about " if headline.estimated else ""
        limit = "from" if headline.good_from > headline.broken_beyond else "up to"
        yield Tile(
            title[0].upper() + title[1:],
            about + brief_figure(headline.name, headline.value),
            f"good {limit} {brief_figure(headline.name, headline.good_from)}",
        )


def _scheme(row: Any) -> Tile:
    qsnr = MISSING if row.output_qsnr is None else in_decibels(row.output_qsnr)
    return Tile(row.name, qsnr, size(row.bytes_after))


def _common(result: Any) -> Iterator[Tile]:
    if (qsnr := getattr(result, "output_qsnr", None)) is not None:
        measured = (result.held_out or result.search) if result.kind == "tune" else result
        is_generated = result.settings.get("random_inputs")
        noun = f"{generated_kind(result)} sample" if is_generated else "sample"
        yield Tile("Output QSNR", in_decibels(qsnr), f"on {plural(measured.samples, noun)}")
    before, after = getattr(result, "bytes_before", None), getattr(result, "bytes_after", None)
    if before and after is not None:
        yield Tile("Size", size(after), f"{after / before:.0%} of {size(before)}")
    if findings := getattr(result, "findings", None):
        yield Tile("Findings", str(len(findings)), f"first: {findings[0].cause}")


def _metrics(result: Any) -> Iterator[Tile]:
    headline = result.verdict and result.verdict.headline
    others = [score for score in result.metrics if not headline or score.name != headline.name]
    for score in others[: 2 if headline else 3]:
        before = "" if is_between_models(score) else f"float: {figure(score, score.reference)}"
        yield Tile(score.title, figure(score, score.candidate), before)
