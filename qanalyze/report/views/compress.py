"""What `compress-weights` shows: the sizes, the outputs, the largest tensors and the curve."""

import math
from collections import defaultdict
from collections.abc import Sequence

from qanalyze.errors import OptionError, suggest
from qanalyze.report.formats import count, decibels, plural, size
from qanalyze.report.view import Block, Column, Display, Facts, Table, Text
from qanalyze.report.views.common import output_blocks, size_change, sorted_by
from qanalyze.results.compress import CompressedTensor, CompressResult

_CURVE_ROWS = 7
_SHOWN_REASONS = 6
_SORT_KEYS = ("bytes_before", "bytes_after", "bits", "qsnr", "output_qsnr")
_BEFORE = Column("before", "bytes_before", size, optional=True)
_BITS_EACH = Column("bits each", lambda r: 8 * r.bytes_after / math.prod(r.shape), "{:.2f}".format)
_LETTERS = {"trellis": "T", "feedback": "F", "scales": "S", "groups": "G", "outliers": "O"}


def blocks(result: CompressResult, display: Display) -> list[Block]:
    """The summary, the outputs, the tensors, and the other sizes that a budget could give."""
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
        share = f"{len(done)} of {plural(len(result.tensors), 'tensor')} compressed"
        text = f"{share} to {bits:.2f} bits a weight; the worst has {decibels(worst)} dB"
        lines.append(("weights", text))
    if result.output_qsnr is not None:
        apart = " that the search did not use" if result.search_samples else ""
        samples = plural(result.samples, "sample")
        lines.append(("output", f"{decibels(result.output_qsnr)} dB on {samples}{apart}"))
    if score := result.score:
        text = f"{score.reference:.4g} in float, {score.candidate:.4g} compressed"
        lines.append((score.name, text))
    return Facts(str(result.settings.get("model") or "model"), lines)


def _ordered(tensors: Sequence[CompressedTensor], display: Display) -> list[CompressedTensor]:
    if display.all and display.sort is None:
        return list(tensors)
    key = display.sort or "bytes_before"
    if key not in _SORT_KEYS:
        raise OptionError(f"--sort {key!r} is not a figure here. {suggest(key, _SORT_KEYS)}")
    rows = [row for row in tensors if display.all or row.skipped is None]
    return sorted_by(rows, key, descending="qsnr" not in key)


def _tensors(result: CompressResult, rows: Sequence[CompressedTensor], display: Display) -> Table:
    columns = [
        Column("tensor", "name", name=True),
        Column("shape", lambda row: "x".join(map(str, row.shape)), optional=True),
        Column("bits", "bits", count) if result.curve_of is None else _BITS_EACH,
        Column("form", _form),
        Column("QSNR dB", "qsnr", decibels),
        Column("output dB", "output_qsnr", decibels) if result.curve_of == "output" else _BEFORE,
        Column("after", "bytes_after", size),
    ]
    shown = display.cut(rows)
    remarks = [f"{len(rows) - len(shown)} more: add --all."] if len(shown) < len(rows) else []
    if any(row.method for row in rows):
        remarks.append("Form: T trellis, F error feedback, S scales, G groups, O outliers.")
    if result.curve_of == "output":
        remarks.append("Output dB: were that tensor alone compressed.")
    title = "Tensors" if display.all or display.sort else "Largest tensors"
    return Table(title, columns, shown, " ".join(remarks), main=True)


def _form(row: CompressedTensor) -> str:
    if row.skipped:
        return "kept"
    letters = "".join(mark for word, mark in _LETTERS.items() if word in " ".join(row.method))
    return "sparse" if row.sparse else letters or "dense"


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
        total = size(sum(row.bytes_before for row in rows))
        lines.append((total, f"{reason}: {', '.join(names)}{more}"))
    if len(lines) < len(ranked):
        lines.append(("", f"{plural(len(ranked) - len(lines), 'more reason')}: add --all."))
    return Facts("Kept as they are", lines)


def _curve(result: CompressResult) -> Table:
    """Points evenly spaced in the logarithm of the size, around the one chosen."""
    targets = [result.bytes_after * 1.15**step for step in range(-3, _CURVE_ROWS - 3)]
    nearest = (min(result.curve, key=lambda point: abs(point.bytes - aim)) for aim in targets)
    quality = Column(f"{result.curve_of} QSNR dB", "qsnr", decibels)
    points = list(dict.fromkeys(nearest))
    return Table("Other sizes, estimated", [Column("size", "bytes", size), quality], points)
