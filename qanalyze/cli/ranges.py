"""`qanalyze ranges`."""

from __future__ import annotations

from typing import Any

import click

import qanalyze
from qanalyze.cli.options import NUMBER, Command, find_model, given, model_argument, run_options
from qanalyze.cli.outputs import Outputs, output_options, row_options


@click.command(cls=Command)
@model_argument
@click.option("--include", metavar="GLOB", multiple=True, help="Only these tensors or nodes.")
@click.option("--scheme", metavar="NAME", help="Whose quantizer ranges to show. Default: int8.")
@click.option("--calibrator", metavar="NAME", help="minmax (default), percentile, mse or entropy.")
@click.option("--percentile", metavar="P", type=NUMBER, help="For that calibrator. Default: 99.99.")
@run_options
@output_options
@row_options
def ranges(model: str | None, **flags: Any) -> None:
    """How are weights and activations distributed?"""
    model = find_model(model)
    outputs = Outputs(flags, [model])
    outputs.emit(qanalyze.ranges(model, **given(flags)))
