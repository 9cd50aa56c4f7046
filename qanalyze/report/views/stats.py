"""What `stats` and `compare` show: the outputs, the findings, then the nodes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from qanalyze.errors import OptionError, listing
from qanalyze.report import view
from qanalyze.report.view import Block, Column, Display, Table, Text
from qanalyze.report.views import common
from qanalyze.report.views.accumulators import accumulator_blocks
from qanalyze.report.views.common import least_first
from qanalyze.report.views.findings import finding_blocks
from qanalyze.results.stats import Coverage, NodeRow, StatsResult

_FIELDS = {
    "step": Column("step", view.count),
    "name": Column("node", name=True),
    "op": Column("op"),
    "local_qsnr": Column("local", view.decibels),
    "qsnr": Column("total", view.decibels),
    "nonfinite": Column("NaN/inf", view.count),
    "overflowed": Column("overflow", view.count),
    "q_format": Column("Qm.n"),
    "flushed": Column("flushed", view.count, optional=True),
    "clipped": Column("clipped", view.percent, optional=True),
    "cos": Column("cosine", view.cosine, optional=True),
    "max_err": Column("max err", view.number, optional=True),
    "av_err": Column("mean err", view.number, optional=True),
    "format": Column("format", optional=True),
}
_ON_REQUEST = {
    "min_err": Column("min err", view.number),
    "qsnr_min": Column("worst sample", view.decibels),
    "qsnr_max": Column("best sample", view.decibels),
    "cos_min": Column("worst cosine", view.cosine),
    "clip_share": Column("from clipping", view.percent),
    "overflow_dot": Column("dot over", view.count),
    "overflow_acc": Column("acc over", view.count),
    "acc_bits_needed": Column("bits needed", view.count),
    "acc_bits_worst": Column("worst case", view.count),
}
_SHOWN_IF_ANY = ("nonfinite", "clipped")
_ASCENDING = ("step", "local_qsnr", "qsnr", "qsnr_min", "qsnr_max", "cos", "cos_min")
_TEXT = ("name", "op", "format", "q_format")
_ALIASES = {"local": "local_qsnr", "total": "qsnr", "node": "name"}


def blocks(result: StatsResult, display: Display) -> list[Block]:
    """The whole view, or with `--channels` one node's."""
    head = [_headline(result), *common.output_blocks(result.outputs, display)]
    if display.channels is not None:
        return [*head, _channels(result[display.channels], display)]
    return [
        *head,
        *_coverage(result.coverage),
        *finding_blocks(result.findings),
        *accumulator_blocks(result, display),
        *_nodes(result, display),
        *_quantizers(result, display),
        *common.weight_blocks(result.weights, display),
        *common.skipped_blocks(result.skipped, display, "Not measured"),
    ]


def _headline(result: StatsResult) -> Text:
    settings = result.settings
    other = (
        f"against {settings['other']}" if "other" in settings else f"as {settings.get('scheme')}"
    )
    shard = f", shard {result.shard.index}/{result.shard.count}" if result.shard else ""
    return Text(
        f"{settings.get('model')} {other}, on {common.samples_phrase(result, result.samples)}"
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
    known = _FIELDS | _ON_REQUEST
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
    fields = {
        name: replace(column, optional=False) if name == key else column
        for name, column in known.items()
        if name == key or name in _FIELDS
        if name == key or name not in _SHOWN_IF_ANY or any(getattr(row, name) for row in shown)
    }
    meaning = "QSNR in dB. local: the node's own error. total: all error up to there."
    more = (
        f"{len(shown)} of {len(rows):,} rows; --all lists them all."
        if len(shown) < len(rows)
        else ""
    )
    caption = " ".join(
        filter(None, [meaning if has_local else "total: QSNR in dB.", more, *remarks])
    )
    return [common.table_of(title, fields, shown, caption, main=True)]


def _sorted(rows: Sequence[NodeRow], key: str) -> list[NodeRow]:
    if key in _TEXT:
        return sorted(rows, key=lambda row: getattr(row, key) or "")
    if key in _ASCENDING:
        return sorted(rows, key=lambda row: least_first(getattr(row, key)))
    return sorted(rows, key=lambda row: -(getattr(row, key) or 0))


def _remarks(rows: Sequence[NodeRow], shown: Sequence[NodeRow]) -> list[str]:
    remarks = []
    if broken := [row.name for row in rows if row.nonfinite]:
        remarks.append(f"NaN or infinity in {view.plural(len(broken), 'row')}, first {broken[0]}.")
    if masks := [row.name for row in shown if row.sentinels]:
        remarks.append(f"Mask sentinels are left out of {listing(masks, 2)}.")
    if odd := [row for row in rows if row.not_comparable]:
        amount = view.plural(len(odd), "row")
        remarks.append(f"Not comparable: {amount}, first {odd[0].name} ({odd[0].not_comparable}).")
    return remarks


def _quantizers(result: StatsResult, display: Display) -> list[Block]:
    if not (display.all and result.quantizers):
        return []
    fields = {
        "tensor": Column("tensor", name=True),
        "format": Column("format"),
        "q_format": Column("Qm.n"),
        "qsnr": Column("QSNR dB", view.decibels),
        "clipped": Column("clipped", view.percent),
        "clip_share": Column("of error", view.percent, optional=True),
        "low": Column("low", view.number, optional=True),
        "high": Column("high", view.number, optional=True),
    }
    return [common.table_of("Activation quantizers", fields, result.quantizers)]


def _channels(row: NodeRow, display: Display) -> Block:
    if row.chan_qsnr is None or row.chan_err is None or row.chan_rms is None:
        reason = row.not_comparable or "it has no channel axis of a fixed size"
        return Text(f"{row.name} has no figures by channel: {reason}.", "warn")
    cells = list(
        zip(range(len(row.chan_qsnr)), row.chan_qsnr, row.chan_err, row.chan_rms, strict=False)
    )
    if display.top is not None or display.sort is not None:
        cells = sorted(cells, key=lambda cell: least_first(cell[1]))[: display.top]
    columns = [
        Column("channel", view.count),
        Column("QSNR dB", view.decibels),
        Column("mean of x - y", view.number),
        Column("rms of x", view.number),
    ]
    title = f"Channels of {row.name} (axis {row.chan_axis}, {view.decibels(row.qsnr)} dB in all)"
    return Table(title, columns, cells, "" if display.top else "--top N lists only the worst.")
