"""What `diff --model` shows, and `compare` on two quantized models: each node's own error."""

from collections import Counter
from collections.abc import Sequence

from qanalyze.errors import listing
from qanalyze.report.formats import decibels, number, plural
from qanalyze.report.view import Block, Column, Display, Table, Text
from qanalyze.report.views.common import sorted_by
from qanalyze.results.diff import DiffResult, DiffRow

_NEIGHBOURS = 2
"""The number of rows that are shown on each side of the first wrong one."""


def summary(result: DiffResult) -> list[Block]:
    """The first node that is wrong or that differs, and then what was compared."""
    rows = result.tensors
    text = (
        f"{result.settings['b']} against {result.settings['a']}: {plural(len(rows), 'tensor')}, "
        f"on {plural(result.samples or 0, 'sample')}."
    )
    kinds = Counter(row.dtype_b for row in rows if row.dtype_b)
    if kinds and not result.has_two_models:
        layouts = Counter(row.layout for row in rows if row.layout)
        usual = [layout for layout, _ in layouts.most_common(1)]
        text += f" Read as {', '.join([' and '.join(kinds), *usual])}."
    if rows and rows[-1].qsnr is not None:
        text += f" The last tensor, {rows[-1].name}, is at {decibels(rows[-1].qsnr)} dB."
    return [_parting(rows) if result.has_two_models else _fault(rows), Text(text, "quiet")]


def _fault(rows: Sequence[DiffRow]) -> Text:
    wrong = [row for row in rows if row.wrong]
    if not (checked := [row for row in rows if row.wrong is not None and row.node]) and not wrong:
        return Text("No node could be checked.", "bad")
    if not wrong:
        is_whole = all(row.wrong is not None for row in rows)
        among = "" if is_whole else f" among the {len(checked):,} that could be checked"
        text = f"No node is wrong{among}: rounding explains each one's own error."
        return Text(text, "good" if is_whole else "warn")
    first = wrong[0]
    size = f"{decibels(first.local_qsnr)} dB"
    if first.local_steps:
        size += f", up to {_steps(first.local_steps)} steps"
    if first.node is None:
        text = (
            f"The device was fed other values: its input {first.name} differs from the samples "
            f"({size}). Check their order and the preprocessing."
        )
        if later := [row.node for row in wrong if row.node]:
            text += f" Given its own input, it is first wrong at {later[0]}."
        return Text(text, "bad")
    text = f"The device is first wrong at {first.node} ({first.op}): its own error is {size}."
    if first.local_factor:
        text += (
            f" Its values are {number(first.local_factor)} times the right ones: check the scales."
        )
    if first.fused:
        text += f" That covers {listing(first.fused, 3)} too, as no tensor between was saved."
    if first.reads_input:
        text += " The device has not saved its input, so check that it was fed these samples."
    if wrong[1:]:
        text += f" It is also wrong at {plural(len(wrong) - 1, 'later node')}."
    return Text(text, "bad")


def _parting(rows: Sequence[DiffRow]) -> Text:
    if not (differing := [row for row in rows if row.wrong]):
        return Text("The models do not part: these nodes have the same weights and scales.", "good")
    first, worst = differing[0], sorted_by(differing, "local_qsnr")[0]
    text = f"The models first part at {_difference(first)}."
    if worst is not first:
        text += f" They part most at {_difference(worst)}."
    return Text(text)


def _difference(row: DiffRow) -> str:
    reasons = [f"its own difference is {decibels(row.local_qsnr)} dB"]
    if "weight" in row.differs_in:
        reasons.append(f"its weights agree to {decibels(row.weight_qsnr)} dB")
    if "scale" in row.differs_in:
        steps = (number(scale) if scale else "float" for scale in (row.scale_a, row.scale_b))
        reasons.append(f"its scales are {' and '.join(steps)}")
    return f"{row.shown_name} ({row.op}): {'; '.join(reasons)}"


def _steps(value: float) -> str:
    return f"{round(value, 1):,g}"


def _scale_ratio(row: DiffRow) -> float | None:
    return row.scale_b / row.scale_a if row.scale_a and row.scale_b else None


def _verdict(row: DiffRow) -> str | None:
    return None if row.wrong is None else "wrong" if row.wrong else "ok"


def nodes(result: DiffResult, display: Display) -> Table:
    """The wrong nodes with the neighbours of the first, or else those with the most own error."""
    rows = shown = result.tensors
    title, wrong = "Nodes", [at for at, row in enumerate(rows) if row.wrong]
    if not display.all and (not wrong or result.has_two_models):
        title, shown = "Nodes with the most own error", list(sorted_by(rows, "local_qsnr"))
    elif not display.all:
        near = range(len(rows))[max(0, wrong[0] - _NEIGHBOURS) : wrong[0] + _NEIGHBOURS + 1]
        title = "The wrong nodes, and the neighbours of the first"
        shown = [rows[at] for at in sorted({*near, *wrong})]
    shown = list(display.cut(shown))
    columns = [
        Column("node", "shown_name", name=True),
        Column("op", "op", optional=True),
        Column("own dB", "local_qsnr", decibels),
        Column("steps", "local_steps", _steps),
        Column("total dB", "qsnr", decibels),
    ]
    if result.has_two_models:
        columns += [
            Column("weight dB", "weight_qsnr", decibels),
            Column("scale", _scale_ratio, "{:.2f}×".format),
        ]
        caption = (
            "For its own error, a node of the first model runs on the second's inputs. Steps is "
            "the largest such error, in steps of the scale. Scale is the second model's over the "
            "first's."
        )
    else:
        columns += [
            Column("verdict", _verdict),
            Column("max err", "max_err", number, optional=True),
        ]
        caption = "For its own error, a node runs alone on the device's inputs."
        if any(row.local_steps is not None for row in shown):
            caption += " Steps is the largest such error, in steps of the scale."
    if len(shown) < len(rows):
        caption += f" {len(shown)} of {len(rows):,}: --all lists them in order."
    return Table(title, columns, shown, caption, main=True).without_empty_columns()
