"""What `tune` shows."""

from qanalyze.report.formats import (
    cosine,
    count,
    decibels,
    number,
    percent,
    plural,
    signed,
    size,
    times,
)
from qanalyze.report.view import Block, Column, Display, Facts, Table, Text
from qanalyze.report.views import common
from qanalyze.report.views.steps import steps_table
from qanalyze.results.tune import TuneResult

_ENDINGS = {"time limit": "The time limit ended the search.", "interrupted": "It was interrupted."}


def blocks(result: TuneResult, display: Display) -> list[Block]:
    """The outcome, the search and held-out figures, the cost, and what was changed."""
    several = common.output_blocks(result.outputs, display) if len(result.outputs) > 1 else []
    return [
        _headline(result),
        _qualities(result),
        *several,
        _size_and_cost(result),
        *([_curve(result)] if result.curve[1:] else []),
        steps_table("Steps", result.steps, with_cost=result.settings.get("minimize") != "latency"),
        *_changes(result, display),
    ]


def _headline(result: TuneResult) -> Text:
    get = result.settings.get
    limits = {
        "min_output_qsnr": "{:g} dB",
        "min_cos": "a cosine of {}",
        "max_drop": f"a drop in {get('metric')} of at most {{:g}}",
    }
    target = " and ".join(text.format(get(k)) for k, text in limits.items() if get(k) is not None)
    target = "a good verdict" if get("good") else target
    verb = "meets" if result.target_met else "misses"
    sentences = [f"{get('model')}, tuned from {get('scheme')}, {verb} the target of {target}."]
    sentences += [_ENDINGS[result.stopped]] if result.stopped else []
    if result.float_is_fastest and result.target_met:
        sentences.append(
            "Here float is the fastest: integers gain little or no time at this accuracy, so this "
            "model only saves size."
        )
    if not result.target_met:
        advice = "" if result.stopped else "; ask for less, or --allow more"
        sentences.append(f"This is the best model found{advice}.")
    return Text(" ".join(sentences), "good" if result.target_met else "bad")


def _qualities(result: TuneResult) -> Table:
    columns = [
        Column("data", lambda quality: "searched on" if quality is result.search else "held out"),
        Column("samples", "samples", count),
        Column("QSNR dB", "output_qsnr", decibels),
        Column("optimised", "qsnr_optimized", decibels),
        Column("cosine", "cos", cosine),
    ]
    plain, worst = result.search.output_qsnr, result.search.worst_qsnr
    if worst is not None and (plain is None or decibels(worst) != decibels(plain)):
        columns.append(Column("worst dB", "worst_qsnr", decibels))
    if result.search.drop is not None:
        columns.append(Column("drop", "drop", lambda drop: number(drop + 0.0)))  # never -0
    return Table("", columns, [result.search, *([result.held_out] if result.held_out else [])])


def _size_and_cost(result: TuneResult) -> Facts:
    lines = [("size", common.size_change(result.bytes_before, result.bytes_after))]
    if result.cost_float and result.settings.get("minimize") != "latency":
        share, ratio = percent(result.cost / result.cost_float), result.cost / result.cost_start
        lines.append(("cost", f"{share} of the float model's, {ratio:.2f} times the start's"))
    lines += [("mix", "weights x activations, by multiply-accumulates:")] if result.mix else []
    lines += [
        ("", f"{row.formats}: {percent(row.share)}, {plural(row.nodes, 'node')}")
        for row in result.mix
    ]
    return Facts("", lines)


def _curve(result: TuneResult) -> Table:
    columns = [
        Column("", lambda point: "chosen" if point.chosen else "meets" if point.met else "misses"),
        Column("QSNR dB", "qsnr", decibels),
        Column("size", "bytes", size),
        Column("speed", "speedup", times),
        Column("integer nodes", "integer_nodes", count),
    ]
    caption = f"The float model has {size(result.bytes_before)} and a speed of {times(1)}."
    return Table("Trade-off, on the samples searched on", columns, result.curve, caption)


def _changes(result: TuneResult, display: Display) -> list[Block]:
    if not result.changes:
        return []
    ranked = sorted(
        result.changes, key=lambda c: (c.action != "raise" and c.gain is None, -(c.gain or 0))
    )
    shown = display.cut(result.changes if display.all else ranked)
    columns = [
        Column("node or tensor", "name", name=True),
        Column("change", lambda c: c.detail if c.action == "raise" else f"{c.action}: {c.detail}"),
        Column("gain dB", "gain", signed),
    ]
    caption = "Each gain is an estimate, for that change alone."
    if len(shown) < len(ranked):
        caption += f" The best {len(shown)} of {len(ranked)}; --all lists them all."
    return [Table("Changes", columns, shown, caption, main=True)]
