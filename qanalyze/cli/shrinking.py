"""The commands that make weights or activations smaller."""

from typing import Any

from click import Argument

import qanalyze
from qanalyze.cli.console import tell
from qanalyze.cli.flags import MODEL, command, flags, given, out_flag
from qanalyze.cli.outputs import OutputFlags, Outputs, SortFlags, fail
from qanalyze.commands.options import CodecsOptions, CompressOptions, SplitOptions
from qanalyze.errors import OptionError
from qanalyze.files import check_folder, names_archive

_FILE = Argument(["file"], required=False)
_COMPRESSED = out_flag("Write the model: .onnx, or a .qnz archive.", required=False)
_HALVES = out_flag("With one --at: write head.onnx and tail.onnx.", "DIR", required=False)


@command(MODEL, _COMPRESSED, *flags(CompressOptions, SortFlags))
def compress_weights(model: str, out: str | None, **rest: Any) -> None:
    """Store the weights as k-means codebooks. Without -o, only report.

    With --data it also measures the outputs, and a budget spends its bits where they matter.
    """
    outputs = Outputs(rest, [model], [out])
    if out is not None:
        if rest["archive"] and not names_archive(out):
            raise OptionError(f"--archive writes a .qnz file, but -o is {out}. Rename it.")
        rest["archive"] = names_archive(out)
    result = qanalyze.compress_weights(model, **given(rest))
    outputs.emit(result, model=out)
    if result.missed:
        fail(f"Target missed: {result.missed}")


@command(_FILE, out_flag("The float model to write."), *flags(OutputFlags))
def decompress(file: str, out: str, **rest: Any) -> None:
    """Turn a compressed .onnx or .qnz into a float model."""
    outputs = Outputs(rest, [file], [out])
    if names_archive(out):
        raise OptionError(f"decompress writes ONNX, but -o is {out}. Name an .onnx file.")
    outputs.emit(qanalyze.decompress(file), model=out)


@command(_FILE, *flags(CodecsOptions, OutputFlags))
def codecs(file: str, **rest: Any) -> None:
    """Which codec suits this tensor?

    FILE is a .npy, a .npz or a model. A folder of .npz files is a sequence of training steps.
    """
    outputs = Outputs(rest, [file])
    result = qanalyze.compare_codecs(file, **given(rest))
    outputs.emit(result)
    if result.target_met is False:
        fail("The target was missed. Loosen it, or try other codecs with --codec.")


@command(MODEL, _HALVES, *flags(SplitOptions, OutputFlags))
def split(model: str, out: str | None, **rest: Any) -> None:
    """Where to cut the model, and how to send the activation?"""
    from qanalyze.results.split import HALF_FILES

    outputs = Outputs(rest, [model])
    if out is not None:
        if len(rest["at"]) != 1:
            raise OptionError("-o writes the halves of one cut. Name it with one --at TENSOR.")
        check_folder(out, HALF_FILES, [model])
    result = qanalyze.split(model, **given(rest))
    if out is not None:
        if result.halves is None:
            raise OptionError(
                f"--at matches {len(result.cuts)} cuts, but -o writes one. Name one tensor."
            )
        result.save(out)
        tell(f"Wrote {' and '.join(HALF_FILES)} in {out}.")
    outputs.emit(result)
    if result.device_only_ms is not None and result.recommended is None:
        fail("No cut reaches the target. Lower --min-qsnr, or try other codecs with --codec.")
