"""Commands that work on saved results."""

from __future__ import annotations

from typing import Any

import click

import qanalyze
from qanalyze.cli.options import Command
from qanalyze.cli.outputs import Outputs, output_options, row_options
from qanalyze.cli.stats import check_gate, gate_option


@click.command(cls=Command)
@click.argument("result")
@gate_option
@output_options
@row_options
def show(result: str, fail_below: float | None, **flags: Any) -> None:
    """Show a saved result again, without its model."""
    outputs = Outputs(flags, [result])
    loaded = qanalyze.load_result(result)
    outputs.emit(loaded)
    check_gate(loaded, fail_below)


@click.command(cls=Command)
@click.argument("results", nargs=-1, required=True)
@gate_option
@output_options
@row_options
def merge(results: tuple[str, ...], fail_below: float | None, **flags: Any) -> None:
    """Join the saved results of shards into those of one run."""
    outputs = Outputs(flags, results)
    merged = qanalyze.merge(results)
    outputs.emit(merged)
    check_gate(merged, fail_below)
