"""What `compress-weights` shows: the sizes, the outputs, the largest tensors and the curve."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from qanalyze.errors import OptionError, suggest
from qanalyze.report import view
from qanalyze.report.view import Block, Column, Display, Facts, Table, Text
from qanalyze.report.views.common import least_first, output_blocks, size_change
from qanalyze.results.compress import CompressedTensor, CompressResult

_CURVE_ROWS = 7
_SHOWN_REASONS = 6
_WORST_FIRST = {"bytes_before": -1, "bytes_after": -1, "bits": -1, "qsnr": 1, "output_qsnr": 1}


def blocks(result: CompressResult, display: Display) -> list[Block]:
    """The verdict first."""
    shown: list[Block] = [_summary(result)]
    if result.missed:
        shown.append(Text(f"Target missed: {result.missed}", "bad"))
    shown += output_blocks(result.outputs, display)
    rows = _ordered(result.tensors, display)
    if rows:
        shown.append(_tensors(result, rows, display))
    searched = [(row.name, row.search.reason) for row in display.cut(rows) if row.search]
    if searched:
        shown.append(Facts("Why --auto chose so", [("-", f"{n}: {why}") for n, why in searched]))
    if any(row.skipped for row in result.tensors):
        shown.append(_kept(result.tensors, display))
    if len(result.curve) > 1:
        shown.append(_curve(result))
    return shown


def _summary(result: CompressResult) -> Facts:
    form = " as an archive" if result.format == "qnz" else ""
    lines = [("size", size_change(result.bytes_before, result.bytes_after) + form)]
    done = [row for row in result.tensors if row.skipped is None]
    if done:
        bits = 8 * sum(row.bytes_after for row in done) / sum(math.prod(row.shape) for row in done)
        worst = min(row.qsnr for row in done if row.qsnr is not None)
        lines.append(
            (
                "weights",
                f"{len(done)} of {view.plural(len(result.tensors), 'tensor')} compressed to "
                f"{bits:.2f} bits a weight; the worst has {view.decibels(worst)} dB",
            )
        )
    if result.output_qsnr is not None:
        apart = " that the search did not use" if result.search_samples else ""
        samples = view.plural(result.samples, "sample")
        lines.append(("output", f"{view.decibels(result.output_qsnr)} dB on {samples}{apart}"))
    elif done and not result.outputs:
        lines.append(("output", "not measured: pass --data"))
    return Facts(str(result.settings.get("model") or "model"), lines)


def _ordered(tensors: Sequence[CompressedTensor], display: Display) -> list[CompressedTensor]:
    if display.all and display.sort is None:
        return list(tensors)
    key = display.sort or "bytes_before"
    if key not in _WORST_FIRST:
        raise OptionError(f"--sort {key!r} is not a figure here. {suggest(key, _WORST_FIRST)}")
    rows = [row for row in tensors if display.all or row.skipped is None]
    sign = _WORST_FIRST[key]
    return sorted(rows, key=lambda row: least_first((x := getattr(row, key)) and sign * x))


def _tensors(result: CompressResult, rows: Sequence[CompressedTensor], display: Display) -> Table:
    budget = result.curve_of is not None
    columns = [
        Column("tensor", name=True),
        Column("shape", optional=True),
        Column("bits each", _two_places) if budget else Column("bits", view.count),
        Column("form"),
        Column("QSNR dB", view.decibels),
        Column("output dB", view.decibels) if result.curve_of == "output" else _BEFORE,
        Column("after", view.size),
    ]
    cells = [
        (
            row.name,
            "x".join(map(str, row.shape)),
            8 * row.bytes_after / math.prod(row.shape) if budget else row.bits,
            _form(row),
            row.qsnr,
            row.output_qsnr if result.curve_of == "output" else row.bytes_before,
            row.bytes_after,
        )
        for row in display.cut(rows)
    ]
    remarks = [f"{len(rows) - len(cells)} more: add --all."] if len(cells) < len(rows) else []
    if any(row.method for row in rows):
        remarks.append("Form: F error feedback, S scales, G groups, O outliers.")
    if result.curve_of == "output":
        remarks.append("Output dB: were that tensor alone compressed.")
    title = "Tensors" if display.all or display.sort else "Largest tensors"
    return Table(title, columns, cells, " ".join(remarks), main=True)


_BEFORE = Column("before", view.size, optional=True)
_LETTERS = {"feedback": "F", "scales": "S", "groups": "G", "outliers": "O"}


def _form(row: CompressedTensor) -> str:
    if row.skipped:
        return "kept"
    letters = "".join(mark for word, mark in _LETTERS.items() if word in " ".join(row.method))
    return "sparse" if row.sparse else letters or "dense"


def _two_places(value: float) -> str:
    return f"{value:.2f}"


def _kept(tensors: Sequence[CompressedTensor], display: Display) -> Facts:
    """The tensors that stay as they are, by reason, the most bytes first."""
    groups: dict[str, list[CompressedTensor]] = defaultdict(list)
    for row in sorted(tensors, key=lambda row: -row.bytes_before):
        if row.skipped:
            groups[row.skipped].append(row)
    ranked = sorted(groups.items(), key=lambda item: -sum(row.bytes_before for row in item[1]))
    lines = []
    for reason, rows in display.cut(ranked, _SHOWN_REASONS):
        names = [row.name for row in display.cut(rows, 1)]
        more = f" and {len(rows) - len(names)} more" if len(rows) > len(names) else ""
        total = view.size(sum(row.bytes_before for row in rows))
        lines.append((total, f"{reason}: {', '.join(names)}{more}"))
    if len(lines) < len(ranked):
        lines.append(("", f"{view.plural(len(ranked) - len(lines), 'more reason')}: add --all."))
    return Facts("Kept as they are", lines)


def _curve(result: CompressResult) -> Table:
    """Points evenly spaced in the logarithm of the size, around the one chosen."""
    wishes = [result.bytes_after * 1.15**step for step in range(-3, _CURVE_ROWS - 3)]
    nearest = (min(result.curve, key=lambda point: abs(point.bytes - wish)) for wish in wishes)
    rows = [(point.bytes, point.qsnr) for point in dict.fromkeys(nearest)]
    columns = [Column("size", view.size), Column(f"{result.curve_of} QSNR dB", view.decibels)]
    return Table("Other sizes, estimated", columns, rows)
