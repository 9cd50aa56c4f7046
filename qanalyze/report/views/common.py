"""Blocks that several kinds of result show."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from qanalyze.errors import listing
from qanalyze.report.formats import cosine, count, decibels, number, percent, plural, size
from qanalyze.report.view import DEFAULT_TOP, Block, Column, Display, Facts, T, Table, Text
from qanalyze.results.base import Result, Skipped
from qanalyze.results.figures import OutputRow, WeightRow

_FEW_WEIGHTS = 3


def samples_phrase(result: Result, samples: int) -> str:
    """Such as "32 samples of photos.npz"."""
    if result.settings.get("random_inputs") and not result.settings.get("calib"):
        return plural(samples, f"{generated_kind(result)} sample")
    return f"{plural(samples, 'sample')} of {result.settings.get('data')}"


def generated_kind(result: Result) -> str:
    """The word for a result's samples, if it had no data."""
    return "stand-in" if result.settings.get("stand_in") else "random"


def size_change(before: int, after: int | None) -> str:
    """Such as "90.4 MB to 23.1 MB (26%)"."""
    if after is None:
        return size(before)
    return f"{size(before)} to {size(after)} ({after / max(before, 1):.0%})"


def least_first(value: float | None) -> float:
    """A sort key that puts a missing figure last."""
    return math.inf if value is None or math.isnan(value) else value


def sorted_by(rows: Iterable[T], key: str, *, descending: bool = False) -> list[T]:
    """Rows in the order of one attribute. Those that lack the figure come last."""
    sign = -1 if descending else 1
    return sorted(rows, key=lambda row: least_first((x := getattr(row, key)) and sign * x))


def output_blocks(outputs: Sequence[OutputRow], display: Display) -> list[Block]:
    """The outputs' figures, and why some have none."""
    compared = [row for row in outputs if row.qsnr is not None]
    too_many = len(compared) > DEFAULT_TOP and not display.all
    shown = sorted_by(compared, "qsnr")[:DEFAULT_TOP] if too_many else compared
    columns = [
        Column("output", "name", name=True),
        Column("QSNR dB", "qsnr", decibels),
        Column("optimised", "qsnr_optimized", decibels),
        Column("cosine", "cos", cosine),
        Column("worst sample", "qsnr_min", decibels, optional=True),
        Column("max err", "max_err", number, optional=True),
    ]
    remarks = ["Padding is left out."] if any(row.masked for row in compared) else []
    if len(shown) < len(compared):
        remarks.append(f"The worst {len(shown)} of {len(compared)}; --all lists them all.")
    table = [Table("", columns, shown, " ".join(remarks))] if shown else []
    return [*table, *(remark for row in outputs for remark in _output_remarks(row))]


def _output_remarks(row: OutputRow) -> Iterator[Text]:
    subject = f"Output {row.name}"
    if row.agreement is not None:
        yield Text(f"{subject} is not float: {percent(row.agreement)} of its values are equal.")
    elif row.qsnr is None:
        yield Text(f"{subject} is not comparable: {row.not_comparable}.", "warn")
    if row.nonfinite:
        yield Text(f"{subject} has {row.nonfinite:,} NaN or infinite values.", "bad")


def weight_blocks(
    weights: Sequence[WeightRow], display: Display, *, main: bool = False
) -> list[Block]:
    """The weights that lose most, or all of them."""
    if not weights:
        return []
    ranked = sorted_by(weights, "qsnr")
    shown = weights if display.all else display.cut(ranked) if main else ranked[:_FEW_WEIGHTS]
    columns = [
        Column("weight", "name", name=True),
        Column("format", "format"),
        Column("QSNR dB", "qsnr", decibels),
        Column("Qm.n", "q_format"),
        Column("overflow", "overflowed", count),
        Column("flushed", "flushed", count),
        Column("worst channel", "chan_qsnr_min", decibels, optional=True),
    ]
    title = "Weights" if len(shown) == len(weights) else f"The worst of {len(weights)} weights"
    return [Table(title, columns, shown, main=main).without_empty_columns()]


def excluded_values(rows: Sequence[Any], most_names: int) -> Iterator[tuple[str, str]]:
    """Bullet lines that count the NaN, infinite and sentinel values of some tensors."""
    for key, what in (("nonfinite", "NaN or infinite"), ("sentinels", "mask sentinel")):
        if affected := [row for row in rows if getattr(row, key)]:
            values = plural(sum(getattr(row, key) for row in affected), f"{what} value")
            yield "-", f"{values} in {listing((row.name for row in affected), most_names)}."


def skipped_blocks(skipped: Sequence[Skipped], display: Display, title: str) -> list[Block]:
    """What was left out: counted by reason, or one by one."""
    if not skipped:
        return []
    if display.all and max(len(row.reason) for row in skipped) <= 30:
        columns = [Column("name", "name", name=True), Column("reason", "reason")]
        return [Table(title, columns, skipped)]
    reasons = Counter(row.reason for row in skipped).most_common()
    lines = []
    for reason, amount in reasons if display.all else reasons[:DEFAULT_TOP]:
        names = [row.name for row in skipped if row.reason == reason]
        named = f": {', '.join(names)}" if display.all or amount == 1 else ""
        lines.append((f"{amount:,}", f"{reason}{named}"))
    if len(lines) < len(reasons):
        lines.append(("", "and more; --all lists them"))
    return [Facts(title, lines)]
