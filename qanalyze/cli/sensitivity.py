"""`qanalyze sensitivity`."""

from __future__ import annotations

from typing import Any

import click

import qanalyze
from qanalyze.cli.options import (
    Command,
    find_model,
    given,
    model_argument,
    quant_options,
    run_options,
)
from qanalyze.cli.outputs import Outputs, output_options


@click.command(cls=Command)
@model_argument
@click.option(
    "--group",
    metavar="RULE",
    multiple=True,
    help="Gather nodes by op, by prefix (each numbered block), by prefix:N (the first N parts of "
    "a name), or under the prefixes given.",
)
@click.option("--output", metavar="GLOB", multiple=True, help="Judge these, not the outputs.")
@quant_options
@run_options
@output_options
def sensitivity(model: str | None, **flags: Any) -> None:
    """Show which nodes hurt the output.

    Measures the output with each node alone quantized, and with each node alone in float.
    """
    model = find_model(model)
    outputs = Outputs(flags, [model])
    outputs.emit(qanalyze.sensitivity(model, **given(flags)))
