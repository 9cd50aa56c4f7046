"""What `replay` shows."""

from qanalyze.report.formats import count, number, percent, plural, times
from qanalyze.report.view import Block, Column, Display, Facts, Table, Text
from qanalyze.results.replay import ChangedLine, ReplayResult, ReplayRow

_CHANGES = 5
_LINE_LENGTH, _CONTEXT = 200, 40
"""A longer line is cut to this length, starting a little before its first difference."""


def blocks(result: ReplayResult, display: Display) -> list[Block]:
    """The share of identical lines, each model's time, and the first lines that changed."""
    columns = [
        Column("model", "name", name=True),
        Column("calls", "calls", count, optional=True),
        Column("float s", "float_seconds", number, optional=True),
        Column("now s", "seconds", number, optional=True),
        Column("speed", "speedup", times),
        Column("identical", "lines_identical", percent),
        Column("WER", "wer", percent),
    ]
    caption = "The seconds are for all calls, and the speed is for one."
    if any(row.exit_code is not None for row in result.models):
        caption += " Identical and WER: with only this model swapped."
    return [
        _headline(result),
        Table("", columns, result.models, caption, main=True).without_empty_columns(),
        *_blame(result),
        *_changes(result, display),
    ]


def _headline(result: ReplayResult) -> Text:
    if result.lines_identical is None:
        lines = "The program prints no line to compare."
    else:
        which = "printed lines"
        if result.lines_varying:
            which += ", apart from what differs anyway,"
        identical = f"{min(result.lines_identical, 0.999):.1%}" if result.lines_changed else "All"
        lines = (
            f"{identical} of the {which} are identical. The float run prints "
            f"{plural(result.lines, 'line')}, and the word error rate is {percent(result.wer)}."
        )
    if result.exit_code:
        return Text(f"The program fails with the quantized models. {lines}", "bad")
    if result.speedup is None:
        return Text(lines)
    return Text(
        f"{lines} The models run at {times(result.speedup)} float speed: "
        f"{number(result.seconds)} s against {number(result.float_seconds)} s."
    )


def _blame(result: ReplayResult) -> list[Block]:
    swapped = [row for row in result.models if row.replacement]
    if len(swapped) < 2 or not (result.lines_changed or result.exit_code):
        return []
    if all(row.exit_code is None for row in swapped):
        return [Text("--one-at-a-time swaps each model alone, to find the one to blame.")]
    worst = max(swapped, key=_harm)
    if worst.exit_code:
        return [Text(f"The program fails with {worst.replacement} alone.")]
    if worst.lines_identical in (None, 1):
        return [Text("No model changes a line alone, so it takes several of them together.")]
    return [Text(f"Alone, {worst.replacement} changes the most lines.")]


def _harm(row: ReplayRow) -> tuple[bool, float, float]:
    changed = 0 if row.lines_identical is None else 1 - row.lines_identical
    return bool(row.exit_code), changed, row.wer or 0


def _changes(result: ReplayResult, display: Display) -> list[Block]:
    shown = display.cut(result._changes_with_text or result.changes, _CHANGES)
    if not shown:
        return []
    title = plural(result.lines_changed, "changed line")
    if len(shown) < result.lines_changed:
        title += f", of which the first {len(shown):,}" + ("" if display.all else " (--all: more)")
    if all(change.text is None and change.quantized_text is None for change in shown):
        numbers = ", ".join(str(change.line or f"+{change.quantized_line}") for change in shown)
        return [Facts(title, [("at", numbers), ("text", "saved only with --show-samples")])]
    return [Facts(title, [line for change in shown for line in _sides(change)])]


def _sides(change: ChangedLine) -> list[tuple[str, str]]:
    pairs = enumerate(zip(change.text or "", change.quantized_text or "", strict=False))
    first = next((index for index, (one, other) in pairs if one != other), 0)
    start = first - _CONTEXT if first > _LINE_LENGTH - _CONTEXT else 0

    def cut(text: str) -> str:
        end = start + _LINE_LENGTH
        return ("…" if start else "") + text[start:end] + ("…" if len(text) > end else "")

    sides = ("-", change.line, change.text), ("+", change.quantized_line, change.quantized_text)
    return [(f"{sign} {line}", cut(text)) for sign, line, text in sides if text is not None]
