"""`stats` and `quantize`, and the flags that `compare` shares with them."""

from __future__ import annotations

from typing import Any

import click

import qanalyze
from qanalyze.cli.options import (
    NUMBER,
    SWITCH,
    Command,
    find_model,
    given,
    model_argument,
    quant_options,
    run_options,
    section,
    value,
)
from qanalyze.cli.outputs import Outputs, fail, output_options, row_options
from qanalyze.errors import OptionError

gate_option = section(
    "Options", ("--fail-below", "Exit 1 if an output's QSNR is lower.", value("DB", NUMBER))
)
judge_options = section(
    "Options",
    ("--output", "Judge these tensors, not the outputs.", value("GLOB", multiple=True)),
    ("--save-recipe", "Save the placement and the ranges.", value("FILE")),
)
measure_options = section(
    "Options",
    ("--limit", "Stop after this step.", value("STEP", int)),
    ("--no-local", "Skip each node's own error.", SWITCH),
    ("--quant-compare", "Round the reference to each node's output grid first.", SWITCH),
    ("--acc-bits", "Count overflows of an accumulator this wide.", value("N", int)),
    ("--annotate", "Save the model with each node's figures, for Netron.", value("OUT.onnx")),
    ("--shard", "Measure one part of the data, for `merge`.", value("I/N")),
)


def check_gate(result: Any, least: float | None) -> None:
    """Exit 1 if the worst output is below `least`, or cannot be compared."""
    for own in getattr(result, "results", [result]) if least is not None else ():
        if not hasattr(own, "output_qsnr"):
            raise OptionError(f"--fail-below needs a result with outputs, but this is {own.kind}.")
        if own.output_qsnr is None:
            fail("--fail-below: an output could not be compared, so the gate fails.")
        if not own.output_qsnr >= least:
            fail(
                f"--fail-below: the output's QSNR is {own.output_qsnr:.2f} dB, under {least:g} dB."
            )


def write_annotated(model: str, result: Any, path: str | None) -> None:
    """Write the model for --annotate, if that was given."""
    if path is not None:
        from qanalyze.analysis.annotate import save_annotated

        save_annotated(model, result, path)


@click.command(cls=Command)
@model_argument
@gate_option
@judge_options
@measure_options
@quant_options
@run_options
@output_options
@row_options
def stats(
    model: str | None, fail_below: float | None, save_recipe: str | None, **flags: Any
) -> None:
    """Show where quantization would add error.

    Repeat --scheme to put several schemes side by side.
    """
    model = find_model(model)
    annotate = flags.pop("annotate")
    outputs = Outputs(flags, [model], [save_recipe, annotate])
    if annotate is not None and len(flags["scheme"]) > 1:
        raise OptionError("--annotate saves one scheme's figures. Give --scheme once.")
    if save_recipe is not None and len(flags["scheme"]) > 1:
        raise OptionError("--save-recipe saves one scheme's recipe. Give --scheme once.")
    result = qanalyze.stats(model, fail_below=fail_below, **given(flags))
    write_annotated(model, result, annotate)
    outputs.emit(result, recipe=save_recipe)
    check_gate(result, fail_below)


@click.command(cls=Command)
@model_argument
@click.option("-o", "--out", required=True, metavar="FILE", help="The model to write.")
@gate_option
@judge_options
@quant_options
@run_options
@output_options
def quantize(
    model: str | None, out: str, fail_below: float | None, save_recipe: str | None, **flags: Any
) -> None:
    """Write the quantized model that stats measures."""
    model = find_model(model)
    outputs = Outputs(flags, [model], [out, save_recipe])
    result = qanalyze.quantize(model, fail_below=fail_below, **given(flags))
    outputs.emit(result, model=out, recipe=save_recipe)
    check_gate(result, fail_below)
