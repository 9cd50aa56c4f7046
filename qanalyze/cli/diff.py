"""`qanalyze diff`."""

from __future__ import annotations

from typing import Any

import click

import qanalyze
from qanalyze.cli.options import NUMBER, Command, given
from qanalyze.cli.outputs import Outputs, fail, output_options, row_options
from qanalyze.errors import listing


@click.command(cls=Command)
@click.argument("a")
@click.argument("b")
@click.option("--include", metavar="GLOB", multiple=True, help="Compare only these names.")
@click.option("--axis", metavar="N", type=int, help="Also measure each slice along this axis.")
@click.option(
    "--fail-below",
    metavar="DB",
    type=NUMBER,
    help="Exit 1 if a tensor is below this QSNR, or cannot be compared.",
)
@output_options
@row_options
def diff(a: str, b: str, **flags: Any) -> None:
    """Compare two saved sets of tensors.

    Each is a .npz, a .npy or a folder of .npy files. A is the reference.
    """
    outputs = Outputs(flags, [a, b])
    result = qanalyze.diff(a, b, **given(flags))
    outputs.emit(result)
    if result.target_met is False:
        floor = flags["fail_below"]
        failed = [row.name for row in result.tensors if row.qsnr is None or row.qsnr < floor]
        fail(f"Below {floor:g} dB, or not comparable: {listing(failed, 3)}.")
