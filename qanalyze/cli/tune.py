"""`qanalyze tune`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import qanalyze
from qanalyze.cli import console
from qanalyze.cli.options import (
    NUMBER,
    Command,
    find_model,
    given,
    model_argument,
    quant_options,
    run_options,
    section,
    value,
)
from qanalyze.cli.outputs import Outputs, fail, output_options

_target_options = section(
    "Target",
    ("--min-output-qsnr", "The least QSNR of the worst output.", value("DB", NUMBER)),
    ("--min-cos", "The least cosine of the worst output.", value("X", NUMBER)),
    ("--max-drop", "How far a metric may worsen: 0.01 is one point.", value("X", NUMBER)),
    ("--metric", "For --max-drop: a metric of `validate`.", value("NAME")),
    ("--labels", "For --max-drop: one for each sample.", value("FILE")),
    ("--output", "Judge these tensors, not the outputs.", value("GLOB", multiple=True)),
)
_search_options = section(
    "Options",
    ("-o", "--out", "The model to write.", {**value("FILE"), "required": True}),
    ("--save-recipe", "Where its recipe goes. Default: OUT as .recipe.json.", value("FILE")),
    (
        "--allow",
        "The schemes that the hardware has besides the start's. Default: int8,int16,float.",
        value("LIST", multiple=True),
    ),
    ("--minimize", "cost (default) or size.", value("WHAT")),
    ("--time-limit", "Then keep the best model so far, as on Ctrl-C.", value("SECONDS", NUMBER)),
)


@click.command(cls=Command)
@model_argument
@_search_options
@_target_options
@quant_options
@run_options
@output_options
def tune(model: str | None, out: str, save_recipe: str | None, **flags: Any) -> None:
    """Write the cheapest quantized model that meets a target.

    Tries equalization, smoothing, calibrators and bias correction, and then raises nodes to more
    bits. Cost is the sum of multiply-accumulates x weight bits x activation bits. Exits 1 if the
    target is missed, and writes the best model found.
    """
    model = find_model(model)
    if save_recipe is None:
        save_recipe = f"{out.removesuffix(Path(out).suffix)}.recipe.json"
    outputs = Outputs(flags, [model], [out, save_recipe])
    result = qanalyze.tune(model, **given(flags))
    outputs.emit(result, model=out, recipe=save_recipe)
    written = f"Wrote {out} and its recipe {save_recipe}"
    if not result.target_met:
        fail(f"{written}, short of the target.")
    console.tell(f"{written}.")
