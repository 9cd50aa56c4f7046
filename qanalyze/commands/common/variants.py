"""`compare FOLDER`: a verdict on each quantized variant that a publisher ships."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from qanalyze.commands.common.other_model import with_inner_tensors
from qanalyze.commands.declare import flag_of
from qanalyze.context.model import ModelContext
from qanalyze.data.folders import short_name
from qanalyze.errors import ModelError, OptionError
from qanalyze.evaluate.grading import conclude
from qanalyze.evaluate.latency import timed
from qanalyze.evaluate.recognition import reading_of, task_fields
from qanalyze.evaluate.verdict import Judge, sized
from qanalyze.folder.hub import is_repository
from qanalyze.matching.outputs import given_model
from qanalyze.progress import remarking
from qanalyze.results.variants import VariantRow, VariantsResult
from qanalyze.results.verdict import Verdict, passes

_ABOUT_NODES = ("match", "limit", "no_local", "quant_compare", "acc_bits", "show_samples", "shard")


def compare_variants(context: ModelContext, options: Mapping[str, Any]) -> VariantsResult:
    """Judge and time each of them beside the folder's float model."""
    if (folder := context.folder) is None:
        raise OptionError("compare needs two models, or a folder of them. Name the second model.")
    for key in (key for key in _ABOUT_NODES if options[key] not in (None, False)):
        raise OptionError(
            f"{flag_of(key)} is for the nodes of one variant. Name it: "
            f"`qanalyze compare {folder.title} VARIANT.onnx`."
        )
    if not (names := folder.variants_of(folder.main)):
        raise ModelError(
            f"{folder.title} holds no quantized variant of {folder.main}. Name the second model, "
            "or run `qanalyze stats` to see what quantizing would do."
        )
    context.require_float()
    reading_of(context)  # a fault of the data or the float model is not blamed on a variant
    rows, files = [], list[Path]()
    for name in names:
        path = folder.path(name)
        with remarking(partial(" ({})".format, name)):
            verdict, read = judge_file(context, path, quick=options["quick"])
        size = sum(file.stat().st_size for file in read if file.exists())
        rows.append(VariantRow.of(name, size, sized(verdict, context.loaded.size, size)))
        files += read
        context.release_memory()
    gates = [passes(row.verdict, [], options["fail_below"]) for row in rows]
    title = folder.title if is_repository(folder.title) else short_name(folder.root)
    return VariantsResult(
        **task_fields(context, [], files, fail_below=options["fail_below"], folder=title),
        samples=context.data.samples,
        bytes_before=context.loaded.size,
        variants=sorted(rows, key=lambda row: row.bytes),
        target_met=None if options["fail_below"] is None else all(gates),
    )


def judge_file(
    float_context: ModelContext, path: Path, *, quick: bool
) -> tuple[Verdict, tuple[Path, ...]]:
    """The verdict on one variant, and its files. One that cannot be used at all is broken."""
    # A variant may fix the size of an input, which must not bind the others.
    context = float_context.with_options()
    files: tuple[Path, ...] = (path,)
    try:
        variant = given_model(context, path)
        files, decision = variant.files, reading_of(context).decision
        judge = Judge(context, *with_inner_tensors(context, variant, decision))
        verdict = conclude(judge.known, judge.run(context.data, label="Judging")[1])
    except ModelError as error:
        return Verdict(grade="broken", reason=str(error)), files
    return timed(context, verdict, variant.model, quick=quick), files
