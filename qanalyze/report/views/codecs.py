"""What `codecs` shows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from qanalyze.report.view import (
    MISSING,
    Block,
    Column,
    Display,
    Facts,
    Table,
    Text,
    cosine,
    decibels,
    number,
    percent,
    plural,
    size,
)
from qanalyze.report.views.common import skipped_blocks
from qanalyze.results.codecs import CodecsResult, CodecTensorRow, CodecTrial

_BEST = "* a best trade-off: nothing else is as small and as good."


def times(ratio: float | None) -> str:
    """A compression ratio."""
    return (
        MISSING if ratio is None else f"{ratio:.{2 if ratio < 10 else 1 if ratio < 100 else 0}f}x"
    )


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
    rows = [
        ["*" if trial.best else "", trial.codec, trial.bytes, trial.ratio, *_cells(trial)]
        for trial in ordered
    ]
    columns = [
        Column(""),
        Column("codec", name=True),
        Column("bytes", size),
        Column("ratio", times),
    ]
    if result.steps:
        return Table(title, [*columns, *_STEP_COLUMNS], rows, f"{_BEST} {_step_caption(result)}")
    columns += [
        Column("dB", decibels),
        Column("cos", cosine),
        Column("kept/asked", _density),
        Column("enc/dec ms", _times_taken),
    ]
    return Table(title, columns, rows, f"{_BEST} Kept and asked are percentages of the elements.")


def _density(pair: tuple[float, float] | None) -> str:
    return MISSING if pair is None else "/".join(number(100 * share) for share in pair)


def _times_taken(pair: tuple[float, float]) -> str:
    return "/".join(f"{ms:.0f}" if ms >= 10 else f"{ms:.{1 if ms >= 1 else 2}f}" for ms in pair)


def _span(pair: tuple[float, float]) -> str:
    return "-".join(dict.fromkeys(times(ratio)[:-1] for ratio in pair)) + "x"


_STEP_COLUMNS = (
    Column("by step", _span),
    Column("plain dB", decibels),
    Column("feedback dB", decibels),
    Column("step dB", decibels, optional=True),
    Column("kept", percent, optional=True),
    Column("enc/dec ms", _times_taken, optional=True),
)


def _cells(trial: CodecTrial) -> list[Any]:
    taken = (trial.encode_ms, trial.decode_ms)
    if trial.history is None:
        density = None if trial.density is None else (trial.density, trial.asked_density)
        return [trial.qsnr, trial.cos, density, taken]
    history = trial.history
    ratios = [ratio for ratio in history.ratio if ratio is not None] or [0.0]
    last = [_last(history.qsnr_plain), _last(history.qsnr_feedback)]
    return [(min(ratios), max(ratios)), *last, trial.qsnr, trial.density, taken]


def _last(curve: Sequence[float | None]) -> float | None:
    return next((figure for figure in reversed(curve) if figure is not None), None)


def _step_caption(result: CodecsResult) -> str:
    way = "with" if result.settings.get("error_feedback") else "without"
    return (
        "Plain and feedback dB compare the sum of all decoded steps with the sum of the inputs, "
        f"without and with error feedback. The other figures are from the run {way} it."
    )


def _tensors(result: CodecsResult, display: Display) -> Table:
    """The largest tensors, each with one codec: its own best for the target, or a common one."""
    usual = result.recommended or _typical(result.totals)
    largest = display.cut(sorted(result.tensors, key=lambda row: -row.bytes))
    own = any(row.recommended for row in result.tensors)
    rows = []
    for row in largest:
        codec = row.recommended if own else usual
        trial = next((t for t in row.codecs if t.codec == codec and not t.refused), None)
        if trial is not None:
            figures = _cells(trial)[:3] if result.steps else [trial.bytes, trial.qsnr]
            rows.append([row.name, *[codec] * own, trial.ratio, *figures])
    last = _STEP_COLUMNS[:3] if result.steps else (Column("bytes", size), Column("dB", decibels))
    columns = [Column("tensor", name=True), *[Column("codec")] * own, Column("ratio", times), *last]
    title = "Each tensor with its own smallest codec" if own else f"Each tensor with {usual}"
    count = f"The {len(rows)} largest of {len(result.tensors)}. " * (
        len(rows) < len(result.tensors)
    )
    return Table(
        title, columns, rows, f"{count}--all lists every codec on every tensor.", main=True
    )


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
    own = [t.bytes or 0 for row in result.tensors for t in row.codecs if t.codec == row.recommended]
    if len(own) == len(result.tensors) > 1 and (chosen is None or sum(own) < (chosen.bytes or 0)):
        yield Text(f"With its own codec for each tensor, the total is {size(sum(own))}.")
