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
    """The file that a result is about. Of two models, it is the one that is judged."""
    named = (result.settings.get(key) for key in ("other", "model", "source", "b"))
    return str(next(filter(None, named), result.kind))


def relation_of(result: Any) -> str:
    """What the subject is compared with, or else how it is quantized."""
    settings = result.settings
    if first := settings.get("a"):
        return f"against {first}"
    if settings.get("other"):
        return f"judged against the float model {settings.get('model')}"
    is_judged = getattr(result, "verdict", None) and isinstance(settings.get("scheme"), str)
    if is_judged and result.kind != "tune":  # `tune` only starts from its scheme
        return f"quantized as {settings['scheme']}, and judged against itself in float"
    return ""


def tiles(result: Any) -> list[Tile]:
    """The headline figures. Only one of them says how good a model is: the verdict's, if any."""
    if result.kind == "schemes":
        return [_scheme(row) for row in result._rows()]
    quality = _verdict(result) or _output_qsnr(result)
    others = _metrics(result) if result.kind == "validate" else _common(result)
    return [quality, *others] if quality else list(others)


def _verdict(result: Any) -> Tile | None:
    if (verdict := getattr(result, "verdict", None)) is None:
        return None
    if (headline := verdict.headline) is None:
        remark = _on_samples(result, verdict.samples)
        return None if verdict.qsnr is None else Tile("QSNR", in_decibels(verdict.qsnr), remark)
    title, about = words_of(headline.name).title, "about " if headline.estimated else ""
    limit = "from" if headline.good_from > headline.broken_beyond else "up to"
    remark = f"good {limit} {brief_figure(headline.name, headline.good_from)}"
    return Tile(
        title[0].upper() + title[1:],
        about + brief_figure(headline.name, headline.value),
        _on_samples(result, verdict.samples) if verdict.stand_in else remark,
    )


def _output_qsnr(result: Any) -> Tile | None:
    if result.kind == "validate" or (qsnr := getattr(result, "output_qsnr", None)) is None:
        return None
    measured = (result.held_out or result.search) if result.kind == "tune" else result
    return Tile("Output QSNR", in_decibels(qsnr), _on_samples(result, measured.samples))


def _on_samples(result: Any, samples: int) -> str:
    is_generated = result.settings.get("random_inputs")
    return f"on {plural(samples, f'{generated_kind(result)} sample' if is_generated else 'sample')}"


def _scheme(row: Any) -> Tile:
    qsnr = MISSING if row.output_qsnr is None else in_decibels(row.output_qsnr)
    return Tile(row.name, qsnr, size(row.bytes_after))


def _common(result: Any) -> Iterator[Tile]:
    before, after = getattr(result, "bytes_before", None), getattr(result, "bytes_after", None)
    if before and after is not None:
        yield Tile("Size", size(after), f"{after / before:.0%} of {size(before)}")
    if (verdict := getattr(result, "verdict", None)) and verdict.speedup is not None:
        yield Tile("Speed", f"{verdict.speedup:.2f}×", "of the float model's")
    if findings := getattr(result, "findings", None):
        yield Tile("Findings", str(len(findings)), f"first: {findings[0].cause}")


def _metrics(result: Any) -> Iterator[Tile]:
    headline = result.verdict and result.verdict.headline
    others = [score for score in result.metrics if not headline or score.name != headline.name]
    for score in others[: 2 if headline else 3]:
        before = "" if is_between_models(score) else f"float: {figure(score, score.reference)}"
        yield Tile(score.title, figure(score, score.candidate), before)
