"""`qanalyze codecs`."""

from __future__ import annotations

from typing import Any

import click

import qanalyze
from qanalyze.cli.options import NUMBER, Command, find_model, given
from qanalyze.cli.outputs import Outputs, fail, output_options


@click.command(cls=Command)
@click.argument("file", required=False)
@click.option(
    "--codec",
    metavar="SPEC",
    multiple=True,
    help="A codec to try, such as topk:ratio=0.01: none, codebook, uniform, topk, randomk, "
    "rowsparse, gaussiank, sidco, svd, power, delta, jpeg or png. Repeatable. Default: a sweep.",
)
@click.option("--tensor", metavar="GLOB", multiple=True, help="Encode only these tensors.")
@click.option("--min-qsnr", metavar="DB", type=NUMBER, help="Recommend the smallest this good.")
@click.option("--max-size", metavar="SIZE", help="Recommend the best within 500kB, 2MB or 10%.")
@click.option("--error-feedback", is_flag=True, help="Carry each step's error into the next.")
@output_options
def codecs(file: str | None, **flags: Any) -> None:
    """Which codec suits this tensor?

    FILE is a .npy, a .npz or a model. A folder of .npz files is a sequence of training steps.
    """
    file = find_model(file)
    outputs = Outputs(flags, [file])
    result = qanalyze.compare_codecs(file, **given(flags))
    outputs.emit(result)
    if result.target_met is False:
        fail("The target was missed. Loosen it, or try other codecs with --codec.")
