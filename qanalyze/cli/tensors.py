"""The commands that describe, save and compare tensors."""

from typing import Any

from click import Argument

import qanalyze
from qanalyze.cli.flags import MODEL, command, flags, given, out_flag
from qanalyze.cli.outputs import OutputFlags, Outputs, RowFlags
from qanalyze.commands.options import DiffOptions, DumpOptions, RangesOptions
from qanalyze.errors import listing
from qanalyze.files import staging
from qanalyze.units import meets


@command(MODEL, *flags(RangesOptions, RowFlags))
def ranges(model: str, **rest: Any) -> None:
    """How are weights and activations distributed?"""
    Outputs(rest, [model]).emit(qanalyze.ranges(model, **given(rest)))


@command(MODEL, out_flag("The .npz file to write."), *flags(DumpOptions, OutputFlags))
def dump(model: str, **rest: Any) -> None:
    """Save the tensors of a run.

    The run is in float, unless a scheme, a recipe or another quantization flag is given.
    """
    outputs = Outputs(rest, [model], [rest["out"]])
    with staging():
        outputs.emit(qanalyze.dump(model, **given(rest)))


@command(Argument(["a"]), Argument(["b"], required=False), *flags(DiffOptions, RowFlags))
def diff(a: str, b: str | None, **rest: Any) -> None:
    """Compare saved tensors, such as a device's.

    A is the reference. Each is a .npz, a .npy, a folder of .npy files, a .tflite to run,
    Polygraphy's JSON, or a folder from Qualcomm's or Rockchip's tools. With --model, the first node
    at which B is wrong is named, and A may be left out.
    """
    outputs = Outputs(rest, [a, b])
    emit_diff(outputs, qanalyze.diff(a, b, **given(rest)))


def emit_diff(outputs: Outputs, result: Any) -> None:
    """Show the rows of a `DiffResult`, and fail if it has not passed its gate."""
    failure = None
    if result.target_met is False:
        floor = result.settings["fail_below"]
        failure = f"The device is wrong at {result.first_wrong!r}."
        if failed := [row.name for row in result.tensors if not meets(row.qsnr, floor)]:
            failure = f"Below {floor:g} dB, or not comparable: {listing(failed, 3)}."
    outputs.emit(result, failure=failure)
