"""What `codecs` shows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from qanalyze.report.formats import MISSING, cosine, decibels, number, percent, plural, size, times
from qanalyze.report.view import Block, Column, Display, Facts, Table, Text
from qanalyze.report.views.common import skipped_blocks
from qanalyze.results.codecs import CodecsResult, CodecTensorRow, CodecTrial

_BEST = "* a best trade-off: nothing else is as small and as good."


def blocks(result: CodecsResult, display: Display) -> list[Block]:
    """The codecs over all tensors, then the tensors, then the advice."""
    only = result.tensors[0] if len(result.tensors) == 1 else None
    what = _described(only) if only else plural(len(result.tensors), "tensor")
    steps = f" in {plural(len(result.steps), 'step')}" if result.steps else ""
    shown: list[Block] = [Text(f"{result.settings['source']}: {what}{steps}, {size(result.bytes)}")]
    shown.append(_trials(result, "" if only else "All tensors together", result.totals))
    if not only and display.all and display.top is None:
        shown += [_trials(result, _described(row), row.codecs) for row in result.tensors]
    elif not only:
        shown.append(_tensors(result, display))
    shown += _advice(result)
    if refused := [(trial.codec, trial.refused) for trial in result.totals if trial.refused]:
        shown.append(Facts("Refused", refused, "warn"))
    return [*shown, *skipped_blocks(result.skipped, display, "Left out")]


def _described(row: CodecTensorRow) -> str:
    return f"{row.name} ({row.dtype} {list(row.shape)})"


def _trials(result: CodecsResult, title: str, trials: Sequence[CodecTrial]) -> Table:
    ordered = sorted((t for t in trials if not t.refused), key=lambda trial: trial.bytes or 0)
    best = Column("", lambda trial: "*" if trial.best else "")
    figures = _STEP_COLUMNS if result.steps else _SINGLE_STEP_COLUMNS
    columns = [best, Column("codec", "codec", name=True), _BYTES, _RATIO, *figures]
    return Table(title, columns, ordered, f"{_BEST} {_caption(result)}")


def _density(pair: tuple[Any, Any]) -> str:
    return MISSING if pair[0] is None else "/".join(number(100 * share) for share in pair)


def _times_taken(pair: tuple[float, float]) -> str:
    return "/".join(f"{ms:.0f}" if ms >= 10 else f"{ms:.{1 if ms >= 1 else 2}f}" for ms in pair)


def _span(pair: tuple[float, float]) -> str:
    return "-".join(dict.fromkeys(times(ratio)[:-1] for ratio in pair)) + "x"


def _ratio_range(trial: Any) -> tuple[float, float]:
    ratios = [ratio for ratio in trial.history.ratio if ratio is not None]
    return min(ratios, default=0.0), max(ratios, default=0.0)


_BYTES, _RATIO = Column("bytes", "bytes", size), Column("ratio", "ratio", times)
_QSNR = Column("dB", "qsnr", decibels)
_TIMES = Column("enc/dec ms", lambda t: (t.encode_ms, t.decode_ms), _times_taken)
_SINGLE_STEP_COLUMNS = (
    _QSNR,
    Column("cos", "cos", cosine),
    Column("kept/asked", lambda t: (t.density, t.asked_density), _density),
    _TIMES,
)
_STEP_COLUMNS = (
    Column("by step", _ratio_range, _span),
    Column("plain dB", lambda t: _last(t.history.qsnr_plain), decibels),
    Column("feedback dB", lambda t: _last(t.history.qsnr_feedback), decibels),
    Column("step dB", "qsnr", decibels, optional=True),
    Column("kept", "density", percent, optional=True),
    replace(_TIMES, optional=True),
)


def _last(curve: Sequence[float | None]) -> float | None:
    return next((figure for figure in reversed(curve) if figure is not None), None)


def _caption(result: CodecsResult) -> str:
    if not result.steps:
        return "Kept and asked are percentages of the elements."
    way = "with" if result.settings.get("error_feedback") else "without"
    return (
        "Plain and feedback dB compare the sum of all decoded steps with the sum of the inputs, "
        f"without and with error feedback. The other figures are from the run {way} it."
    )


def _tensors(result: CodecsResult, display: Display) -> Table:
    """The largest tensors, each with the codec recommended for it, or else a common codec."""
    usual = result.recommended or _typical(result.totals)
    per_tensor = any(row.recommended for row in result.tensors)
    rows = []
    for row in display.cut(sorted(result.tensors, key=lambda row: -row.bytes)):
        wanted = row.recommended if per_tensor else usual
        if trial := next((t for t in row.codecs if t.codec == wanted and not t.refused), None):
            rows.append(SimpleNamespace(tensor=row.name, **vars(trial)))
    codec = [Column("codec", "codec")] if per_tensor else []
    figures = _STEP_COLUMNS[:3] if result.steps else (_BYTES, _QSNR)
    columns = [Column("tensor", "tensor", name=True), *codec, _RATIO, *figures]
    title = f"Each tensor with {'its own smallest codec' if per_tensor else usual}"
    caption = "--all lists every codec on every tensor."
    if len(rows) < len(result.tensors):
        caption = f"The {len(rows)} largest of {len(result.tensors)}. {caption}"
    return Table(title, columns, rows, caption, main=True)


def _typical(totals: Sequence[CodecTrial]) -> str | None:
    """The middle one of the best trade-offs."""
    best = sorted((trial for trial in totals if trial.best), key=lambda trial: trial.bytes or 0)
    return best[(len(best) - 1) // 2].codec if best else None


def _target(result: CodecsResult) -> str:
    """The target in words."""
    floor, limit = result.settings.get("min_qsnr"), result.settings.get("max_size")
    parts = []
    if floor is not None:
        parts.append(f"{float(floor):g} dB" + " on every tensor" * (len(result.tensors) > 1))
    if limit is not None:
        parts.append(f"at most {size(limit)}" + " a step" * bool(result.steps))
    return " and ".join(parts)


def _advice(result: CodecsResult) -> Iterator[Block]:
    if result.target_met is None:
        yield Text("For a recommendation, add --min-qsnr DB or --max-size SIZE.", "quiet")
        return
    chosen = next((trial for trial in result.totals if trial.codec == result.recommended), None)
    if chosen is None:
        yield Text(f"No codec that was tried gives {_target(result)}.", "bad")
    else:
        figures = f"{size(chosen.bytes)}, {times(chosen.ratio)}, {decibels(chosen.quality)} dB"
        yield Text(f"For {_target(result)}, use {chosen.codec} ({figures}).", "good")
    sizes = [t.bytes or 0 for r in result.tensors for t in r.codecs if t.codec == r.recommended]
    smaller = chosen is None or sum(sizes) < (chosen.bytes or 0)
    if smaller and len(sizes) == len(result.tensors) > 1:
        yield Text(f"With its own codec for each tensor, the total is {size(sum(sizes))}.")
