"""What `validate` shows."""

import math

from qanalyze.report.formats import MISSING, count, number, percent, plural
from qanalyze.report.view import Block, Column, Display, Table, Text
from qanalyze.report.views.verdict import change_phrase
from qanalyze.results.metrics import Score, words_of
from qanalyze.results.validate import ValidateResult

_DISTANCES = {
    "regression": "RMS difference",
    "signal": "RMS difference",
    "ranking": "RMS difference",
    "embedding": "1 − cos",
    "multilabel": "labels changed",
    "detection": "boxes lost or new",
}
_COUNTED = {"multilabel": "label", "detection": "box", "segmentation": "pixel"}
_CHANGED_ROWS = 5
_NOTABLE = 0.1
"""The figure of the other kind of run is shown if it differs by this share of the change."""


def distance_of(result: ValidateResult) -> str:
    """What a sample's distance is, in words."""
    has_scores = any(score.name == "kl" for score in result.metrics)
    return _DISTANCES.get(result.task, "KL" if has_scores else "share of answers changed")


def is_between_models(score: Score) -> bool:
    """Whether a metric has one figure, which compares the two models."""
    return words_of(score.name).between_models


def figure(score: Score, value: float | None) -> str:
    """A value of a metric."""
    if value is None or math.isnan(value):
        return MISSING
    return words_of(score.name).form.format(value).replace("inf dB", "∞ dB")


def _change(score: Score, value: float) -> str:
    return f"{100 * value:+.2f}" if words_of(score.name).is_share else f"{value:+.3g}"


def _interval(score: Score) -> str:
    """The 95% interval of the change, or of the figure if it already compares two models."""
    if score.low is None or score.high is None:
        return MISSING
    if is_between_models(score):
        return " to ".join(figure(score, score.reference + end) for end in (score.low, score.high))
    return f"{_change(score, score.low)} to {_change(score, score.high)}"


def blocks(result: ValidateResult, display: Display) -> list[Block]:
    """The outcome, the metrics, and the samples that changed most."""
    shown: list[Block] = [_headline(result)]
    main = result.metrics[0]
    others = {"With": main.candidate_optimized, "Without": main.candidate_unoptimized}
    for word, value in others.items():
        moved = value is not None and figure(main, value) != figure(main, main.candidate)
        if moved and abs((value or 0) - main.candidate) > _NOTABLE * abs(main.change):
            text = f"{word} onnxruntime's default optimisations, {main.title} is "
            shown.append(Text(f"{text}{figure(main, value)}.", "warn"))
    shown.append(_metrics(result))
    if result.changed:
        shown.append(_changed(result, display))
    return shown


def _headline(result: ValidateResult) -> Text:
    main = result.metrics[0]
    text = (
        f"{result.settings['candidate']} against {result.settings['model']}, on "
        f"{plural(result.samples, 'sample')}"
    )
    # The verdict has said its headline and its loss already.
    verdict = result.verdict
    said = [x.name for x in (verdict.headline, verdict.loss) if x is not None] if verdict else []
    if main.name in said:
        text += "."
    elif is_between_models(main):
        text += f": {main.title} is {figure(main, main.candidate)}."
    else:
        text += f": {change_phrase(main)}."
    if result.flipped:
        noun = _COUNTED.get(result.task, "prediction")
        text += f" {plural(result.flipped, noun).replace('boxs', 'boxes')} changed"
        if result.broken is not None:
            text += f": {result.broken:,} became wrong and {result.mended:,} right"
        text += "."
    if result.nonfinite:
        text += f" The outputs of {plural(result.nonfinite, 'sample')} hold NaN or infinities."
    failed = result.target_met is False or result.nonfinite
    return Text(text, "bad" if failed else "good" if result.target_met else "plain")


def _metrics(result: ValidateResult) -> Table:
    paired = [score for score in result.metrics if not is_between_models(score)]
    columns = [
        Column("metric", "title"),
        Column("float", lambda s: figure(s, s.reference) if s in paired else "", str),
        Column("quantized", lambda s: figure(s, s.candidate), str),
        Column("change", lambda s: _change(s, s.change) if s in paired else "", str),
        Column("95% interval", _interval, str),
    ]
    columns = [column for column in columns if any(map(column.value, result.metrics))]
    caption = "An interval beside a change is the change's, paired by sample." if paired else ""
    if any(words_of(score.name).is_share for score in paired):
        caption += " Changes in a percentage are in points."
    heading = f"{result.task.capitalize()}, on the output {result.output}"
    return Table(heading, columns, result.metrics, caption)


def _changed(result: ValidateResult, display: Display) -> Table:
    rows = display.cut(result.changed, _CHANGED_ROWS)

    def answer(value: float | None, confidence: float | None = None) -> str | None:
        if value is None:
            return None
        if result.task in ("regression", "signal", "ranking"):
            return f"{value:.5g}"
        known = result.classes is not None and 0 <= value < len(result.classes)
        name = (result.classes or [])[int(value)] if known else str(value) if value >= 0 else "NaN"
        return name if confidence is None else f"{name} ({percent(confidence)})"

    columns = [
        Column("sample", "sample", count),
        Column("file", "file", name=True),
        Column("label", lambda row: answer(row.label), str),
        Column("float", lambda row: answer(row.reference, row.reference_confidence), str),
        Column("quantized", lambda row: answer(row.candidate, row.candidate_confidence), str),
        Column("changed", lambda row: row.flips if row.reference is None else None, count),
    ]
    if any(row.distance != row.flips for row in rows):
        columns.append(Column(distance_of(result), "distance", number))
    more = f"--all lists {len(result.changed)}." * (len(rows) < len(result.changed))
    return Table("The samples that changed most", columns, rows, more).without_empty_columns()
