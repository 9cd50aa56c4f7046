"""What `sensitivity` shows."""

from __future__ import annotations

import math

from qanalyze.analysis.sensitivity.result import SensitivityResult
from qanalyze.report import view
from qanalyze.report.view import Block, Column, Display, Table, Text
from qanalyze.report.views import common


def signed(decibels: float | None) -> str:
    """A gain, without its unit."""
    return view.MISSING if decibels is None else f"{decibels:+z.2f}"


def blocks(result: SensitivityResult, display: Display) -> list[Block]:
    """The verdict and the ranking."""
    whole = result.output_qsnr
    headline = (
        f"{result.settings.get('model')} as {result.settings.get('scheme')}: the output "
        f"{'cannot be compared' if whole is None else f'has {view.decibels(whole)} dB'} on "
        f"{common.samples_phrase(result, result.samples)}."
    )
    skipped = common.skipped_blocks(result.skipped, display, "Not measured")
    if not result.nodes:
        return [Text(headline), *skipped]
    return [Text(f"{headline} {_verdict(result)}".strip()), _table(result, display), *skipped]


def _verdict(result: SensitivityResult) -> str:
    worst = result.nodes[0]
    if worst.output_qsnr in (None, math.inf) or worst.gain is None:
        return ""
    return (
        f"{worst.name} hurts most, through its {worst.blame}: keeping it in float gains "
        f"{worst.gain:z.1f} dB."
    )


def _table(result: SensitivityResult, display: Display) -> Table:
    grouped = bool(result.settings.get("group"))
    noun = "group" if grouped else "node"
    shown = display.cut(result.nodes)
    columns = [
        Column(noun, name=True),
        Column("nodes", view.count) if grouped else Column("op"),
        Column("alone dB", view.decibels),
        Column("gain dB", signed),
        Column("blame"),
        Column("weights dB", view.decibels, optional=True),
    ]
    rows = [
        (
            r.name,
            len(r.members) if grouped else r.op,
            r.output_qsnr,
            r.gain,
            r.blame,
            r.weights_qsnr,
        )
        for r in shown
    ]
    caption = f"Alone: the output with only this {noun} quantized. Gain: with only it in float."
    if len(shown) < len(result.nodes):
        caption += f" The worst {len(shown)} of {len(result.nodes)}; --all lists them all."
    return Table("", columns, rows, caption, main=True)
