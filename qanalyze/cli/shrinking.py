"""The commands that make weights or activations smaller."""

import os
from typing import Any

from click import Argument

import qanalyze
from qanalyze.cli.console import tell
from qanalyze.cli.flags import MODEL, command, flags, given, out_flag
from qanalyze.cli.outputs import OutputFlags, Outputs, SortFlags, saver
from qanalyze.commands.options import CodecsOptions, CompressOptions, SplitOptions
from qanalyze.errors import OptionError
from qanalyze.files import check_folder, holds_file, names_archive

_FILE = Argument(["file"], required=False)
_COMPRESSED = out_flag(
    "Write the model: .onnx, a .qnz archive, or a folder.", "PATH", required=False
)
_HALVES = out_flag("With one --at: write head.onnx and tail.onnx.", "DIR", required=False)


@command(MODEL, _COMPRESSED, *flags(CompressOptions, SortFlags))
def compress_weights(model: str, out: str | None, **rest: Any) -> None:
    """Store the weights as k-means codebooks. Without -o, only report.

    With --data it also measures the outputs, and a budget spends its bits where they matter.
    """
    outputs = Outputs(rest, [model])
    outputs.claim_model(model, out)
    if out is not None:
        if rest["archive"] and not names_archive(out):
            raise OptionError(f"--archive writes a .qnz file, but -o is {out}. Rename it.")
        rest["archive"] = names_archive(out)
    result = qanalyze.compress_weights(model, **given(rest))
    outputs.emit(
        result, saver(result, out), failure=result.missed and f"Target missed: {result.missed}"
    )


@command(_FILE, out_flag("The float model to write."), *flags(OutputFlags))
def decompress(file: str, out: str, **rest: Any) -> None:
    """Turn a compressed .onnx or .qnz into a float model."""
    outputs = Outputs(rest, [file], [out])
    if names_archive(out):
        raise OptionError(f"decompress writes ONNX, but -o is {out}. Name an .onnx file.")
    result = qanalyze.decompress(file)
    outputs.emit(result, saver(result, out))


@command(_FILE, *flags(CodecsOptions, OutputFlags))
def codecs(file: str, **rest: Any) -> None:
    """Which codec suits this tensor?

    FILE is a .npy, a .npz or a model. A folder of .npz files is a sequence of training steps.
    """
    outputs = Outputs(rest, [file])
    result = qanalyze.compare_codecs(file, **given(rest))
    missed = "The target was missed. Loosen it, or try other codecs with --codec."
    outputs.emit(result, failure=missed if result.target_met is False else None)


@command(MODEL, _HALVES, *flags(SplitOptions, OutputFlags))
def split(model: str, out: str | None, **rest: Any) -> None:
    """Where to cut the model, and how to send the activation?"""
    from qanalyze.results.split import HALF_FILES

    outputs = Outputs(rest, [model])
    if out is not None:
        if len(rest["at"]) != 1:
            raise OptionError("-o writes the halves of one cut. Name it with one --at TENSOR.")
        check_folder(out)
        for name in HALF_FILES if os.path.isdir(out) else ():
            outputs.claim(os.path.join(out, name))
    result = qanalyze.split(model, **given(rest))
    if out is not None and result.halves is None:
        raise OptionError(
            f"--at matches {len(result.cuts)} cuts, but -o writes one. Name one tensor."
        )
    if result.device_only_ms is not None and result.recommended is None:
        missed = "No cut reaches the target. Lower --min-qsnr, or try other codecs with --codec."
        in_the_way = out and any(holds_file(os.path.join(out, name)) for name in HALF_FILES)
        kept = f" The halves in {out} were not replaced." if in_the_way else ""
        outputs.emit(result, None if in_the_way else saver(result, out), failure=missed + kept)
    outputs.emit(result, saver(result, out))
    if out is not None:
        tell(f"Wrote {' and '.join(HALF_FILES)} in {out}.")
