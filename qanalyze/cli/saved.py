"""Commands that work on saved results."""

from __future__ import annotations

from typing import Any

import click

import qanalyze
from qanalyze.cli.options import Command
from qanalyze.cli.outputs import Outputs, output_options, row_options


@click.command(cls=Command)
@click.argument("result")
@output_options
@row_options
def show(result: str, **flags: Any) -> None:
    """Show a saved result again, without its model."""
    Outputs(flags, [result]).emit(qanalyze.load_result(result))
