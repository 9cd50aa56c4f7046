"""The quantized variants of a folder, side by side."""

from qanalyze.report.formats import decibels, size
from qanalyze.report.view import Block, Column, Display, Facts, Table, Text
from qanalyze.report.views import common
from qanalyze.report.views.verdict import task_sentence
from qanalyze.results.metrics import brief_figure, words_of
from qanalyze.results.variants import VariantRow, VariantsResult

_SHORT_TITLES = {
    "centred_cosine": "cosine",
    "agreement": "answers kept",
    "pair_order": "order kept",
}


def blocks(result: VariantsResult, display: Display) -> list[Block]:
    """One row for each variant, and under the table what a grade is due to."""
    rows = result.variants
    graded = [row.verdict for row in rows if row.verdict.headline is not None]
    figure = graded[0].headline.name if graded and graded[0].headline else "qsnr"

    def headline(row: VariantRow) -> float | None:
        found = row.verdict.headline
        return found.value if found is not None and found.name == figure != "qsnr" else None

    columns = [
        Column("variant", "name", name=True),
        Column("verdict", "grade"),
        Column(
            _SHORT_TITLES.get(figure, words_of(figure).title),
            headline,
            lambda value: brief_figure(figure, value),
        ),
        Column("dB", "qsnr", decibels, optional=True),
        Column("size", "bytes", size),
        Column("speed", "speedup", "{:.2f}×".format),
    ]
    subject = (
        f"{result.settings.get('model')} ({size(result.bytes_before)}), on "
        f"{common.samples_phrase(result, result.samples)}."
    )
    captions = ["Speed is over the float model's."] if any(row.speedup for row in rows) else []
    if any(row.verdict.untimed for row in rows):
        captions.append("`qanalyze bench` times a variant that has no speed here.")
    if (folder := result.settings.get("folder")) is not None:
        captions.append(f"For a variant's nodes, run `qanalyze compare {folder} {folder}/VARIANT`.")
    caption = " ".join(captions)
    table = Table("", columns, rows, caption, main=True).without_empty_columns()
    reasons: dict[str, list[str]] = {}
    for row in rows:
        if row.verdict.reason:
            reasons.setdefault(row.verdict.reason, []).append(row.name)
    lines = [
        ("-", f"{'Every variant' if len(names) == len(rows) > 1 else ', '.join(names)}: {reason}")
        for reason, names in reasons.items()
    ]
    shown: list[Block] = [Text(" ".join([subject, *map(task_sentence, graded[:1])])), table]
    return [*shown, Facts("", lines)] if lines else shown
