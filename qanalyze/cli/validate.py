"""`qanalyze validate`."""

from __future__ import annotations

from typing import Any

import click

import qanalyze
from qanalyze.cli.options import (
    NUMBER,
    Command,
    find_model,
    given,
    model_argument,
    quant_options,
    run_options,
)
from qanalyze.cli.outputs import Outputs, fail, output_options

_POSITIVE = click.IntRange(min=1)


@click.command(cls=Command)
@model_argument
@click.argument("other", required=False)
@click.option("--labels", metavar="FILE", help="One for each sample. Default: class folders.")
@click.option("--classes", metavar="FILE", help="Class names, one a line, in the output's order.")
@click.option("--output", metavar="NAME", help="The output or inner tensor to judge.")
@click.option("--task", metavar="KIND", help="classification, regression or embedding.")
@click.option(
    "--metric",
    metavar="NAME",
    help="The main one: top1, topk, f1, rmse, mae, agreement, kl, deviation, cosine or recall.",
)
@click.option("--top-k", metavar="K", type=_POSITIVE, help="For top-k accuracy. Default: 5.")
@click.option("--neighbours", metavar="K", type=_POSITIVE, help="For recall. Default: 10.")
@click.option(
    "--max-drop",
    metavar="X",
    type=NUMBER,
    help="Exit 1 if the main metric worsens by more: 0.01 is one point of accuracy.",
)
@quant_options
@run_options
@output_options
def validate(model: str | None, other: str | None, **flags: Any) -> None:
    """What happens to accuracy?

    Scores the float MODEL beside OTHER, or else beside its own form under a scheme or recipe.
    """
    model = find_model(model)
    outputs = Outputs(flags, [model, other, flags["classes"]])
    result = qanalyze.validate(model, other, **given(flags))
    outputs.emit(result)
    if result.target_met is False:
        main = result.metrics[0]
        fail(f"{main.name} worsened by {main.drop:.4g}, and --max-drop is {flags['max_drop']:g}.")
