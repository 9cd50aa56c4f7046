"""What `stats` and `compare` show: the outputs, the findings, then the nodes."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import replace

from qanalyze.errors import OptionError, listing
from qanalyze.report.formats import cosine, count, decibels, in_decibels, number, percent, plural
from qanalyze.report.view import ESTIMATE_MARK, Block, Column, Display, Table, Text
from qanalyze.report.views import common
from qanalyze.report.views.accumulators import accumulator_blocks
from qanalyze.report.views.common import least_first
from qanalyze.report.views.findings import OTHER_CHOICES, advice_blocks, finding_blocks
from qanalyze.results.findings import Suggestion
from qanalyze.results.stats import Coverage, NodeRow, StatsResult

_COLUMNS = [
    Column("step", "step", count),
    Column("node", "name", name=True),
    Column("op", "op"),
    Column("local", "local_qsnr", decibels),
    Column("total", "qsnr", decibels),
    Column("harm", "harm_qsnr", decibels, estimated="harm_estimated"),
    Column("NaN/inf", "nonfinite", count),
    Column("overflow", "overflowed", count),
    Column("Qm.n", "q_format"),
    Column("flushed", "flushed", count, optional=True),
    Column("clipped", "clipped", percent, optional=True),
    Column("cosine", "cos", cosine, optional=True),
    Column("max err", "max_err", number, optional=True),
    Column("mean err", "av_err", number, optional=True),
    Column("format", "format", optional=True),
]
_ON_REQUEST = [
    Column("min err", "min_err", number),
    Column("worst sample", "qsnr_min", decibels),
    Column("best sample", "qsnr_max", decibels),
    Column("worst cosine", "cos_min", cosine),
    Column("from clipping", "clip_share", percent),
    Column("dot over", "overflow_dot", count),
    Column("acc over", "overflow_acc", count),
    Column("bits needed", "acc_bits_needed", count),
    Column("worst case", "acc_bits_worst", count),
]
NODE_COLUMNS = _COLUMNS + _ON_REQUEST
_SHOWN_IF_ANY = ("nonfinite", "clipped")
_ASCENDING = ("step", "harm_qsnr", "local_qsnr", "qsnr", "qsnr_min", "qsnr_max", "cos", "cos_min")
_TEXT = ("name", "op", "format", "q_format")
_ALIASES = {"local": "local_qsnr", "total": "qsnr", "node": "name", "harm": "harm_qsnr"}


def blocks(result: StatsResult, display: Display) -> list[Block]:
    """The whole view, or with `--channels` one node's."""
    head = [_headline(result), *common.output_blocks(result.outputs, display)]
    if display.channels is not None:
        return [*head, _channels(result[display.channels], display)]
    return [
        *advice_blocks(result.suggestions or _of_an_older_result(result)),
        *advice_blocks(result.other_suggestions, OTHER_CHOICES),
        *head,
        *_coverage(result.coverage),
        *finding_blocks(result.findings),
        *accumulator_blocks(result, display),
        *_nodes(result, display),
        *_quantizers(result, display),
        *common.weight_blocks(result.weights, display),
        *common.skipped_blocks(result.skipped, display, "Not measured"),
    ]


def _of_an_older_result(result: StatsResult) -> list[Suggestion]:
    """A stored result may have its best fix without the words that show it."""
    if (fix := result.best_fix) is None or result.coverage is not None:
        return []
    text = f"The best fixes together give {in_decibels(fix.qsnr)} ({fix.advice})"
    args = shlex.split(fix.command)[1:] if fix.command else None
    return [Suggestion(text=text, flags=fix.flags, args=args)]


def _headline(result: StatsResult) -> Text:
    settings = result.settings
    how = f"against {settings['other']}" if "other" in settings else f"as {settings.get('scheme')}"
    shard = f", shard {result.shard.index}/{result.shard.count}" if result.shard else ""
    return Text(
        f"{settings.get('model')} {how}, on {common.samples_phrase(result, result.samples)}"
        f"{shard}: {common.size_change(result.bytes_before, result.bytes_after)}"
    )


def _coverage(coverage: Coverage | None) -> list[Block]:
    if coverage is None:
        return []
    ways = ", ".join(f"{amount:,} by {way}" for way, amount in coverage.by.items())
    text = (
        f"The other model is {coverage.form}. Matched: {coverage.products_matched:,} of "
        f"{coverage.products:,} Conv, Gemm and MatMul nodes, and {coverage.nodes_matched:,} of "
        f"all {coverage.nodes:,} float nodes{f' ({ways})' if ways else ''}."
    )
    return [Text(text, "plain" if coverage.products_matched == coverage.products else "warn")]


def _nodes(result: StatsResult, display: Display) -> list[Block]:
    rows = result.nodes
    has_local = any(row.local_qsnr is not None for row in rows)
    key = display.sort or ("step" if display.all else "local_qsnr" if has_local else "qsnr")
    key = _ALIASES.get(key, key)
    known = [str(column.source) for column in NODE_COLUMNS]
    if key not in known:
        raise OptionError(f"--sort {key!r} is not a field. Choose from {listing(known, 30)}.")
    ranked = _sorted(rows, key)
    title = "Nodes" if key == "step" else f"Nodes by {key}"
    if not (display.all or display.sort):
        ranked = [row for row in ranked if least_first(getattr(row, key)) < math.inf]
        title = "Nodes that add the most error" if has_local else "Nodes with the most error"
    shown = display.cut(ranked)
    remarks = _remarks(rows, shown)
    if not shown:
        return [Text(" ".join(["No node adds error.", *remarks]))]
    columns = []
    for column in NODE_COLUMNS:
        all_zero = column.source in _SHOWN_IF_ANY and not any(map(column.value, shown))
        if column.source == key:
            columns.append(replace(column, optional=False))
        elif column in _COLUMNS and not all_zero:
            columns.append(column)
    meaning = "QSNR in dB. local: the node's own error. total: all error up to there."
    if any(row.harm_qsnr is not None for row in shown):
        meaning += " harm: the verdict with only that node quantized."
    if any(row.harm_estimated for row in shown):
        meaning += f" {ESTIMATE_MARK} marks an estimate."
    if len(shown) < len(rows):
        remarks.insert(0, f"{len(shown)} of {len(rows):,} rows; --all lists them all.")
    caption = " ".join([meaning if has_local else "total: QSNR in dB.", *remarks])
    return [Table(title, columns, shown, caption, main=True).without_empty_columns()]


def _sorted(rows: Sequence[NodeRow], key: str) -> list[NodeRow]:
    if key in _TEXT:
        return sorted(rows, key=lambda row: getattr(row, key) or "")
    if key in _ASCENDING:
        return common.sorted_by(rows, key)
    return sorted(rows, key=lambda row: -(getattr(row, key) or 0))


def _remarks(rows: Sequence[NodeRow], shown: Sequence[NodeRow]) -> list[str]:
    remarks = []
    if broken := [row.name for row in rows if row.nonfinite]:
        remarks.append(f"NaN or infinity in {plural(len(broken), 'row')}, first {broken[0]}.")
    if masks := [row.name for row in shown if row.sentinels]:
        remarks.append(f"Mask sentinels are left out of {listing(masks, 2)}.")
    if odd := [row for row in rows if row.not_comparable]:
        amount = plural(len(odd), "row")
        remarks.append(f"Not comparable: {amount}, first {odd[0].name} ({odd[0].not_comparable}).")
    return remarks


def _quantizers(result: StatsResult, display: Display) -> list[Block]:
    if not (display.all and result.quantizers):
        return []
    columns = [
        Column("tensor", "tensor", name=True),
        Column("format", "format"),
        Column("Qm.n", "q_format"),
        Column("QSNR dB", "qsnr", decibels),
        Column("clipped", "clipped", percent),
        Column("of error", "clip_share", percent, optional=True),
        Column("low", "low", number, optional=True),
        Column("high", "high", number, optional=True),
    ]
    return [Table("Activation quantizers", columns, result.quantizers).without_empty_columns()]


def _channels(row: NodeRow, display: Display) -> Block:
    if row.chan_qsnr is None or row.chan_err is None or row.chan_rms is None:
        reason = row.not_comparable or "it has no channel axis of a fixed size"
        return Text(f"{row.name} has no figures by channel: {reason}.", "warn")
    channels = range(len(row.chan_qsnr))
    cells = list(zip(channels, row.chan_qsnr, row.chan_err, row.chan_rms, strict=False))
    if display.top is not None or display.sort is not None:
        cells = sorted(cells, key=lambda cell: least_first(cell[1]))[: display.top]
    columns = [
        Column("channel", 0, count),
        Column("QSNR dB", 1, decibels),
        Column("mean of x - y", 2, number),
        Column("rms of x", 3, number),
    ]
    title = f"Channels of {row.name} (axis {row.chan_axis}, {decibels(row.qsnr)} dB in all)"
    return Table(title, columns, cells, "" if display.top else "--top N lists only the worst.")
