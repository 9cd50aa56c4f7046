"""`compare`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import click

import qanalyze
from qanalyze.cli.options import Command, given, run_options
from qanalyze.cli.outputs import Outputs, output_options, row_options
from qanalyze.cli.stats import (
    check_gate,
    gate_option,
    judge_options,
    measure_options,
    write_annotated,
)
from qanalyze.errors import listing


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
    annotate = flags.pop("annotate")
    outputs = Outputs(flags, [model, other], [save_recipe, annotate])
    result = qanalyze.compare(model, other, fail_below=fail_below, **given(flags))
    if save_recipe is not None and result.coverage and (gaps := result.coverage.recipe_gaps):
        note = (
            "The recipe is only close to the other model: it cannot say how that one quantizes "
            f"{listing(gaps, 3)}."
        )
        result = replace(result, notes=[*result.notes, note])
    write_annotated(model, result, annotate)
    outputs.emit(result, recipe=save_recipe)
    check_gate(result, fail_below)
