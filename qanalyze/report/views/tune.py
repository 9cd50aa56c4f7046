"""What `tune` shows."""

from __future__ import annotations

from qanalyze.report import view
from qanalyze.report.view import Block, Column, Display, Facts, Table, Text
from qanalyze.report.views import common
from qanalyze.report.views.sensitivity import signed
from qanalyze.results.tune import Quality, TuneResult, TuneStep

_STEPS = {
    "equalize": "equalize layers",
    "smooth": "smooth activations",
    "calibrate": "choose calibrators",
    "correct": "correct biases",
    "raise": "raise precision",
}
_ENDINGS = {"time limit": "The time limit ended the search.", "interrupted": "It was interrupted."}


def blocks(result: TuneResult, display: Display) -> list[Block]:
    """The verdict, both figures, and the account."""
    several = common.output_blocks(result.outputs, display) if len(result.outputs) > 1 else []
    return [
        _verdict(result),
        _qualities(result),
        *several,
        _price(result),
        _steps(result),
        *_changes(result, display),
    ]


def _verdict(result: TuneResult) -> Text:
    get = result.settings.get
    limits = {
        "min_output_qsnr": "{:g} dB",
        "min_cos": "a cosine of {}",
        "max_drop": f"a drop in {get('metric')} of at most {{:g}}",
    }
    target = " and ".join(text.format(get(k)) for k, text in limits.items() if get(k) is not None)
    verb = "meets" if result.target_met else "misses"
    sentences = [f"{get('model')}, tuned from {get('scheme')}, {verb} the target of {target}."]
    sentences += [_ENDINGS[result.stopped]] if result.stopped else []
    if not result.target_met:
        advice = "" if result.stopped else "; ask for less, or --allow more"
        sentences.append(f"This is the best model found{advice}.")
    return Text(" ".join(sentences), "good" if result.target_met else "bad")


def _qualities(result: TuneResult) -> Table:
    parts: dict[str, Quality | None] = {"searched on": result.search, "held out": result.held_out}
    columns = [
        Column("data"),
        Column("samples", view.count),
        Column("QSNR dB", view.decibels),
        Column("optimised", view.decibels),
        Column("cosine", view.cosine),
    ]
    if result.search.drop is not None:
        columns.append(Column("drop", lambda drop: view.number(drop + 0.0)))
    rows = [
        (part, q.samples, q.output_qsnr, q.qsnr_optimized, q.cos, q.drop)[: len(columns)]
        for part, q in parts.items()
        if q is not None
    ]
    return Table("", columns, rows)


def _price(result: TuneResult) -> Facts:
    lines = [("size", common.size_change(result.bytes_before, result.bytes_after))]
    if result.cost_float:
        share, ratio = (
            view.percent(result.cost / result.cost_float),
            result.cost / result.cost_start,
        )
        lines.append(("cost", f"{share} of the float model's, {ratio:.2f} times the start's"))
    lines += [("mix", "weights x activations, by multiply-accumulates:")] if result.mix else []
    lines += [
        ("", f"{row.formats}: {view.percent(row.share)}, {view.plural(row.nodes, 'node')}")
        for row in result.mix
    ]
    return Facts("", lines)


def _steps(result: TuneResult) -> Table:
    columns = [
        Column("step"),
        Column("changes", view.count),
        Column("QSNR dB", view.decibels),
        Column("gain dB", signed),
        Column("cost", view.percent),
    ]
    rows = [
        (
            step_title(step),
            None if step.action == "start" else step.changes,
            step.output_qsnr,
            step.gain,
            step.cost,
        )
        for step in result.steps
    ]
    return Table("Steps, on the samples searched on", columns, rows)


def step_title(step: TuneStep) -> str:
    """A step in words."""
    return _STEPS.get(step.action, step.action) + (
        " (undone)" if step.changes and not step.kept else ""
    )


def _changes(result: TuneResult, display: Display) -> list[Block]:
    if not result.changes:
        return []
    ranked = sorted(result.changes, key=lambda change: -(change.gain or 0))
    shown = display.cut(result.changes if display.all else ranked)
    columns = [Column("node or tensor", name=True), Column("change"), Column("gain dB", signed)]
    rows = [
        (c.name, c.detail if c.action == "raise" else f"{c.action}: {c.detail}", c.gain)
        for c in shown
    ]
    caption = "Each gain is an estimate, for that change alone."
    if len(shown) < len(ranked):
        caption += f" The best {len(shown)} of {len(ranked)}; --all lists them all."
    return [Table("Changes", columns, rows, caption, main=True)]
