"""Commands that work on saved results."""

from __future__ import annotations

from typing import Any

import click

import qanalyze
from qanalyze.cli.options import Command
from qanalyze.cli.outputs import Outputs, output_options, row_options
from qanalyze.cli.stats import check_gate, gate_option
from qanalyze.errors import FormatError, QAnalyzeError


@click.command(cls=Command)
@click.argument("result")
@gate_option
@output_options
@row_options
def show(result: str, fail_below: float | None, **flags: Any) -> None:
    """Show a saved result again, without its model."""
    outputs = Outputs(flags, [result])
    loaded = qanalyze.load_result(result)
    try:
        outputs.emit(loaded)
    except QAnalyzeError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        # Reading checks each value's type, but not that the values agree with each other.
        raise FormatError(
            f"the figures in {result} do not fit together ({error!r:.200}). If the file was "
            "edited, run the command that made it again."
        ) from error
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
