"""`qanalyze split`."""

from __future__ import annotations

from typing import Any

import click

import qanalyze
from qanalyze.cli import console
from qanalyze.cli.options import NUMBER, Command, find_model, given, model_argument, run_options
from qanalyze.cli.outputs import Outputs, fail, output_options
from qanalyze.errors import OptionError


@click.command(cls=Command)
@model_argument
@click.option(
    "--codec",
    metavar="SPEC",
    multiple=True,
    help="A codec to try, such as uniform:bits=6. Repeatable. Default: six usual ones.",
)
@click.option("--at", metavar="TENSOR", multiple=True, help="Cut only here. Globs are allowed.")
@click.option("-o", "--out", metavar="DIR", help="With one --at: write head.onnx and tail.onnx.")
@click.option("--max-cuts", metavar="N", type=int, help="Measure the N narrowest. Default: 80.")
@click.option("--output", metavar="GLOB", multiple=True, help="Judge these outputs or tensors.")
@click.option("--labels", metavar="PATH", help="The true classes, for accuracy.")
@click.option("--classes", metavar="FILE", help="The model's class names, one a line.")
@click.option("--min-qsnr", metavar="DB", type=NUMBER, help="The least output QSNR. Default: 30.")
@click.option("--bandwidth", metavar="RATE", help="Of the link: 10Mbps, 500kbps or 2MB/s.")
@click.option(
    "--device-slowdown",
    metavar="X",
    type=NUMBER,
    help="How many times slower than this machine the device is. Default: 10.",
)
@run_options
@output_options
def split(model: str | None, out: str | None, **flags: Any) -> None:
    """Where to cut the model, and how to send the activation?"""
    from qanalyze.analysis.split.folder import HALF_FILES, check_folder

    model = find_model(model)
    outputs = Outputs(flags, [model, flags["classes"]])
    if out is not None:
        if len(flags["at"]) != 1:
            raise OptionError("-o writes the halves of one cut. Name it with one --at TENSOR.")
        check_folder(out, [model])
    result = qanalyze.split(model, **given(flags))
    if out is not None:
        if result.halves is None:
            raise OptionError(
                f"--at matches {len(result.cuts)} cuts, but -o writes one. Name one tensor."
            )
        result.save(out)
        console.tell(f"Wrote {' and '.join(HALF_FILES)} in {out}.")
    outputs.emit(result)
    if result.device_only_ms is not None and result.recommended is None:
        fail("No cut reaches the target. Lower --min-qsnr, or try other codecs with --codec.")
