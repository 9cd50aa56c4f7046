"""`compress-weights` and `decompress`."""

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
    run_options,
    section,
    value,
)
from qanalyze.cli.outputs import Outputs, fail, output_options
from qanalyze.errors import OptionError

_GLOBS = value("GLOB", multiple=True)

_rules = section(
    "A rule for each tensor",
    ("--min-qsnr", "The fewest bytes that reach this. The default, at 30.", value("DB", NUMBER)),
    ("--bits", "This width, from 1 to 8.", value("N", int)),
    ("--auto", "The levels that the elbow and the silhouette find.", SWITCH),
    ("--force", "Apply --bits even where it misses --min-qsnr or saves nothing.", SWITCH),
)
_budgets = section(
    "Or a budget for the whole model",
    ("--max-size", "The best output in this file size: 11.5MB, 8MiB, 25%.", value("SIZE")),
    ("--min-output-qsnr", "The smallest file whose output reaches this.", value("DB", NUMBER)),
    ("--output", "The outputs or inner tensors that count. Default: all outputs.", _GLOBS),
)
_codebooks = section(
    "Codebooks",
    ("--sparse", "auto (default), always or never.", value("WHEN")),
    ("--threshold", "First set smaller magnitudes to zero.", value("T", NUMBER)),
    ("--table-bits", "Bits for each level: 8, 16 or 32 (the default for a rule).", value("N", int)),
    ("--include", "Only these weights, or those of these nodes.", _GLOBS),
    ("--exclude", "Keep these weights, or those of these nodes.", _GLOBS),
)
_sort = section("Output", ("--sort", "Order the rows by this field, worst first.", value("FIELD")))


@click.command(cls=Command)
@model_argument
@click.option("-o", "--out", metavar="FILE", help="Write the model: .onnx, or a .qnz archive.")
@click.option("--archive", is_flag=True, help="Report an archive's sizes. -o FILE.qnz implies it.")
@_rules
@_budgets
@_codebooks
@run_options
@output_options
@_sort
def compress_weights(model: str | None, out: str | None, **flags: Any) -> None:
    """Store the weights as k-means codebooks. Without -o, only report.

    With --data it also measures the outputs, and a budget spends its bits where they matter.
    """
    from qanalyze.rewrite.packed.archive import names_archive

    model = find_model(model)
    outputs = Outputs(flags, [model], [out])
    if out is not None:
        if flags["archive"] and not names_archive(out):
            raise OptionError(f"--archive writes a .qnz file, but -o is {out}. Rename it.")
        flags["archive"] = names_archive(out)
    result = qanalyze.compress_weights(model, **given(flags))
    outputs.emit(result, model=out)
    if result.missed:
        fail(f"Target missed: {result.missed}")


@click.command(cls=Command)
@click.argument("file", required=False)
@click.option("-o", "--out", metavar="FILE", required=True, help="The float model to write.")
@output_options
def decompress(file: str | None, out: str, **flags: Any) -> None:
    """Turn a compressed .onnx or .qnz file into a plain float model."""
    from qanalyze.rewrite.packed.archive import names_archive

    file = find_model(file)
    outputs = Outputs(flags, [file], [out])
    if names_archive(out):
        raise OptionError(f"decompress writes ONNX, but -o is {out}. Name an .onnx file.")
    outputs.emit(qanalyze.decompress(file), model=out)
