"""`qanalyze dump`."""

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
@click.option("-o", "--out", metavar="FILE", required=True, help="The .npz file to write.")
@click.option(
    "--include",
    metavar="GLOB",
    multiple=True,
    help="Tensors, nodes or weights to save. Default: all inputs and activations.",
)
@quant_options
@run_options
@output_options
def dump(model: str | None, **flags: Any) -> None:
    """Save the tensors of a run.

    The run is in float, unless a scheme, a recipe or another quantization flag is given.
    """
    model = find_model(model)
    outputs = Outputs(flags, [model], [flags["out"]])
    outputs.emit(qanalyze.dump(model, **given(flags)))
