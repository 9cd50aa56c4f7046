"""What `split` shows."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from types import SimpleNamespace

from qanalyze.report.formats import decibels, number, percent, plural, size, times
from qanalyze.report.view import Block, Column, Display, Facts, Table, Text
from qanalyze.report.views.common import skipped_blocks
from qanalyze.results.split import THINNED, CutRow, CutTrial, SplitResult

_MOST_IN_FULL = 3
"""Up to this many cuts, each gets a table of every codec."""
_USUAL_ROWS = 20
_SENT = Column("sent", "bytes", size)


def blocks(result: SplitResult, display: Display) -> list[Block]:
    """The advice, then the cuts."""
    shown: list[Block] = [Text(_headline(result)), *_advice(result)]
    if (display.all or len(result.cuts) <= _MOST_IN_FULL) and display.top is None:
        for cut in result.cuts:
            shown += [_about(cut), _trials(result, cut)]
    else:
        shown.append(_cuts(result, display))
    skipped = [item for item in result.skipped if item.reason != THINNED]  # a note counts those
    return [*shown, *_failures(result), *skipped_blocks(skipped, display, "Left out")]


def _headline(result: SplitResult) -> str:
    accuracy = f", and its accuracy is {percent(result.accuracy)}" * (result.accuracy is not None)
    return (
        f"{result.settings.get('model')}: {plural(len(result.cuts), 'cut')} on "
        f"{plural(result.samples, 'sample')}. Uncut, a sample takes {_macs(result.macs)} and "
        f"{number(result.model_ms)} ms on this machine{accuracy}."
    )


def _macs(macs: float) -> str:
    for unit, factor in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if macs >= factor:
            return f"{number(macs / factor)} {unit}MAC"
    return f"{macs:.0f} MAC"


def _min_qsnr(result: SplitResult) -> str:
    return f"{number(result.settings.get('min_qsnr'))} dB"


def _advice(result: SplitResult) -> Iterator[Block]:
    if result.halves is not None:
        qsnr = result.halves.qsnr
        if qsnr == math.inf:
            yield Text("With no codec, the two halves reproduce the model exactly.", "good")
        elif qsnr is not None:
            yield Text(f"With no codec, the two halves match the model to {qsnr:.1f} dB.", "warn")
    if result.device_only_ms is None:
        yield Text("For latency and advice, add --bandwidth and --device-slowdown.", "quiet")
        return
    link = (
        f"At {number(result.settings.get('bandwidth'))} Mbit/s, on a device "
        f"{number(result.settings.get('device_slowdown'))} times slower"
    )
    alone = f"{number(result.device_only_ms)} ms"
    choice = result.recommended
    if choice is None:
        yield Text(f"No codec keeps {_min_qsnr(result)} at any cut. {link}, uncut: {alone}.", "bad")
        return
    cut = result[choice.name]
    action = "send the inputs" if cut.node is None else f"cut at {cut.name}"
    best = f"{action} ({_codec(cut, choice.codec)}): {number(choice.latency_ms)} ms"
    if choice.latency_ms <= result.device_only_ms:
        yield Text(f"{link}, {best}, against {alone} on the device alone.", "good")
    else:
        yield Text(f"{link}, run it all on the device: {alone}. Failing that, {best}.", "good")


def _codec(cut: CutRow, codec: str) -> str:
    """The codec's name, or "lossless" if every tensor at the cut is sent exactly anyway."""
    return "lossless" if codec != "none" and all(t.exact for t in cut.tensors) else codec


def _pick(cut: CutRow) -> CutTrial:
    """The acceptable trial that is quickest, or else smallest; failing those, the most exact."""
    if fine := [trial for trial in cut.codecs if trial.acceptable]:
        return min(fine, key=lambda trial: trial.latency_ms or trial.bytes or 0)
    return max(cut.codecs, key=lambda trial: -math.inf if trial.qsnr is None else trial.qsnr)


def _quality_columns(result: SplitResult) -> list[Column]:
    columns = [Column("dB", "qsnr", decibels)]
    if any(trial.agreement is not None for cut in result.cuts for trial in cut.codecs):
        columns.append(Column("top-1", "agreement", percent))
    if result.accuracy is not None:
        columns.append(Column("accuracy", "accuracy", percent))
    return columns + [Column("ms", "latency_ms", number)] * (result.device_only_ms is not None)


def _device_share(cut: CutRow) -> float | None:
    total = cut.device_macs + cut.server_macs
    return cut.device_macs / total if total else None


def _cuts(result: SplitResult, display: Display) -> Table:
    timed = result.device_only_ms is not None
    picks = [(cut, _pick(cut)) for cut in result.cuts]
    picks.sort(key=lambda pick: (not pick[1].acceptable, pick[1].latency_ms or 0))
    if not timed:
        picks = _spread(picks, display.top or _USUAL_ROWS)
    picks = sorted(display.cut(picks, _USUAL_ROWS), key=lambda pick: pick[0].step)
    rows = [SimpleNamespace(cut=cut, **vars(trial)) for cut, trial in picks]
    columns = [
        Column("cut", lambda row: row.cut.name, name=True),
        Column("device", lambda row: _device_share(row.cut), percent),
        Column("raw", lambda row: row.cut.raw_bytes, size, optional=True),
        Column("codec", lambda row: _codec(row.cut, row.codec)),
        _SENT,
        *_quality_columns(result),
    ]
    best = "quickest" if timed else "smallest"
    some = f"The {len(rows)} {'quickest' if timed else 'narrowest'} of {len(result.cuts)} cuts"
    title = some if len(rows) < len(result.cuts) else "Each cut"
    caption = (
        "Device is the share of the multiply-accumulates before the cut. Bytes are for one "
        "sample. --all lists every codec at every cut."
    )
    title += f", with the {best} codec that keeps {_min_qsnr(result)}"
    if not all(trial.acceptable for _, trial in picks):
        title += " (or else the most exact)"
    return Table(title, columns, rows, caption, main=True)


def _spread(picks: Sequence[tuple[CutRow, CutTrial]], parts: int) -> list[tuple[CutRow, CutTrial]]:
    """The cut that sends the least in each of `parts` stretches along the model."""
    ordered = sorted(picks, key=lambda pick: pick[0].step)
    edges = [len(ordered) * part // parts for part in range(parts + 1)]
    return [
        min(ordered[start:stop], key=lambda pick: (not pick[1].acceptable, pick[1].bytes or 0))
        for start, stop in pairwise(edges)
        if start < stop
    ]


def _about(cut: CutRow) -> Facts:
    lines = [
        ("device", f"{_macs(cut.device_macs)}, {number(cut.device_ms)} ms on this machine"),
        ("server", f"{_macs(cut.server_macs)}, {number(cut.server_ms)} ms"),
    ]
    for index, tensor in enumerate(cut.tensors):
        shape = "" if tensor.shape is None else f" {list(tensor.shape)}"
        exact = f", sent exactly ({tensor.exact})" if tensor.exact else ""
        text = f"{tensor.name}: {tensor.dtype}{shape}, {size(tensor.bytes)}{exact}"
        lines.append(("" if index else "crossing", text))
    place = "the inputs" if cut.node is None else f"{cut.name}, after {cut.op}"
    return Facts(f"Cut at {place}", lines)


def _trials(result: SplitResult, cut: CutRow) -> Table:
    columns = [Column("codec", "codec", name=True), _SENT, Column("ratio", "ratio", times)]
    return Table("", columns + _quality_columns(result), cut.codecs)


def _failures(result: SplitResult) -> Iterator[Block]:
    failed = [(cut, trial) for cut in result.cuts for trial in cut.codecs if trial.problem]
    if failed:
        cut, trial = failed[0]
        first = f"The first is {trial.codec} at {cut.name}: {trial.problem}"
        yield Text(f"{plural(len(failed), 'trial')} gave no QSNR. {first}", "warn")
