"""Blocks that several kinds of result show."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from qanalyze.report import view
from qanalyze.report.view import Block, Column, Display, Facts, Table, Text
from qanalyze.results.base import Result, Skipped
from qanalyze.results.figures import OutputRow, WeightRow

_FEW_WEIGHTS = 3


def samples_phrase(result: Result, samples: int) -> str:
    """Such as "32 samples of photos.npz"."""
    if result.settings.get("random_inputs") and not result.settings.get("calib"):
        return view.plural(samples, "random sample")
    return f"{view.plural(samples, 'sample')} of {result.settings.get('data')}"


def size_change(before: int, after: int | None) -> str:
    """Such as "90.4 MB to 23.1 MB (26%)"."""
    if after is None:
        return view.size(before)
    return f"{view.size(before)} to {view.size(after)} ({after / max(before, 1):.0%})"


def least_first(value: float | None) -> float:
    """A sort key that puts a missing figure last."""
    return math.inf if value is None or math.isnan(value) else value


def output_blocks(outputs: Sequence[OutputRow], display: Display) -> list[Block]:
    """The outputs' figures, and why some have none."""
    compared = [row for row in outputs if row.qsnr is not None]
    shown: Sequence[OutputRow] = compared
    if len(compared) > view.DEFAULT_TOP and not display.all:
        shown = sorted(compared, key=lambda row: least_first(row.qsnr))[: view.DEFAULT_TOP]
    columns = [
        Column("output", name=True),
        Column("QSNR dB", view.decibels),
        Column("optimised", view.decibels),
        Column("cosine", view.cosine),
        Column("worst sample", view.decibels, optional=True),
        Column("max err", view.number, optional=True),
    ]
    rows = [(r.name, r.qsnr, r.qsnr_optimized, r.cos, r.qsnr_min, r.max_err) for r in shown]
    remarks = ["Padding is left out."] if any(row.masked for row in compared) else []
    if len(shown) < len(compared):
        remarks.append(f"The worst {len(shown)} of {len(compared)}; --all lists them all.")
    blocks: list[Block] = [Table("", columns, rows, " ".join(remarks))] if rows else []
    for row in outputs:
        if row.agreement is not None:
            equal = view.percent(row.agreement)
            blocks.append(Text(f"Output {row.name} is not float: {equal} of its values are equal."))
        elif row.qsnr is None:
            blocks.append(
                Text(f"Output {row.name} is not comparable: {row.not_comparable}.", "warn")
            )
        if row.nonfinite:
            blocks.append(
                Text(f"Output {row.name} has {row.nonfinite:,} NaN or infinite values.", "bad")
            )
    return blocks


def weight_blocks(
    weights: Sequence[WeightRow], display: Display, *, main: bool = False
) -> list[Block]:
    """The weights that lose most, or all of them."""
    if not weights:
        return []
    ranked = sorted(weights, key=lambda row: least_first(row.qsnr))
    shown = weights if display.all else display.cut(ranked) if main else ranked[:_FEW_WEIGHTS]
    fields: dict[str, Column] = {
        "name": Column("weight", name=True),
        "format": Column("format"),
        "qsnr": Column("QSNR dB", view.decibels),
        "q_format": Column("Qm.n"),
        "overflowed": Column("overflow", view.count),
        "flushed": Column("flushed", view.count),
        "chan_qsnr_min": Column("worst channel", view.decibels, optional=True),
    }
    title = "Weights" if len(shown) == len(weights) else f"The worst of {len(weights)} weights"
    return [table_of(title, fields, shown, main=main)]


def table_of(
    title: str,
    fields: dict[str, Column],
    rows: Sequence[Any],
    caption: str = "",
    *,
    main: bool = False,
) -> Table:
    """A table of those attributes that some row has a value for."""
    used = [key for key in fields if any(getattr(row, key) is not None for row in rows)]
    cells = [[getattr(row, key) for key in used] for row in rows]
    return Table(title, [fields[key] for key in used], cells, caption, main)


def skipped_blocks(skipped: Sequence[Skipped], display: Display, title: str) -> list[Block]:
    """What was left out: counted by reason, or one by one."""
    if not skipped:
        return []
    if display.all:
        columns = [Column("name", name=True), Column("reason")]
        if max(len(row.reason) for row in skipped) <= 30:
            return [Table(title, columns, [(row.name, row.reason) for row in skipped])]
    reasons = Counter(row.reason for row in skipped).most_common()
    lines = []
    for reason, amount in reasons if display.all else reasons[: view.DEFAULT_TOP]:
        names = [row.name for row in skipped if row.reason == reason]
        named = f": {', '.join(names)}" if display.all or amount == 1 else ""
        lines.append((f"{amount:,}", f"{reason}{named}"))
    if len(lines) < len(reasons):
        lines.append(("", "and more; --all lists them"))
    return [Facts(title, lines)]
