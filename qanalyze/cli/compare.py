"""`compare`."""

from __future__ import annotations

from typing import Any

import click

import qanalyze
from qanalyze.cli.options import Command, given, run_options
from qanalyze.cli.outputs import Outputs, output_options, row_options
from qanalyze.cli.stats import check_gate, gate_option, judge_options, measure_options


@click.command(cls=Command)
@click.argument("model", metavar="FLOAT")
@click.argument("other")
@click.option("--match", metavar="FILE", help='Pair tensors by hand: {"float": "other", ...}.')
@gate_option
@judge_options
@measure_options
@run_options
@output_options
@row_options
def compare(
    model: str, other: str, fail_below: float | None, save_recipe: str | None, **flags: Any
) -> None:
    """Show where a quantized model goes wrong.

    OTHER is FLOAT as any tool quantized it: QDQ, QOperator, dynamic, weight-only, fp16, or
    codebooks. It may also be another float export.
    """
    outputs = Outputs(flags, [model, other], [save_recipe])
    result = qanalyze.compare(model, other, **given(flags))
    outputs.emit(result, recipe=save_recipe)
    check_gate(result, fail_below)
