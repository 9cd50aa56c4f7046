"""A command on each model of a recording, with the feeds that the program gave it."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from qanalyze.commands.several.parts import (
    WEIGHTS_ONLY,
    Call,
    divided_options,
    has_globs,
    joined_fields,
    names_in,
    part_row,
)
from qanalyze.context.model import ModelContext
from qanalyze.context.sources import recorded_models
from qanalyze.data.folders import list_files, short_name
from qanalyze.data.split import thinned
from qanalyze.data.synthetic import is_cache
from qanalyze.errors import ModelError, OptionError, listing
from qanalyze.evaluate.grading import WORST_FIRST
from qanalyze.evaluate.verdict import sized
from qanalyze.folder.opening import is_folder
from qanalyze.graph.load import load_model
from qanalyze.graph.weights import quantized_nodes
from qanalyze.memory import release_memory
from qanalyze.programs.recording import RecordedModel, open_recording
from qanalyze.results.parts import PartRow, PartsResult
from qanalyze.results.verdict import Verdict

_LOOKED_AT_FEEDS = 8


def run(call: Call) -> PartsResult:
    """Run the command on each recorded model. One that it cannot use gets a row that says why."""
    recording = open_recording(call.model)
    models = recording.models
    call.check(os.path.join(call.model, models[0].name))
    if call.data is not None or call.get("calib") is not None:
        raise OptionError(
            "a recording has the data of each of its models. Leave --data and --calib out, or "
            f"name one model, as in {os.path.join(call.model, models[0].name)}."
        )
    sizes = {model.name: _size(model) for model in models}
    read = models if has_globs(call.options) else []
    names = {model.name: names_in(load_model(model.file).model) for model in read}
    options = divided_options(call.options, names, sizes)
    rows, results, notes = [], {}, list(recording.notes)
    for model in models:
        try:
            results[model.name] = _run_part(call, model, options[model.name], notes)
            rows.append(part_row(model.name, sizes[model.name], results[model.name]))
        except ModelError as error:
            # A missing or faulty second model is an error, and must not just be listed as skipped.
            if _has_second_models(call) and not quantized_nodes(load_model(model.file).model.graph):
                raise
            rows.append(
                PartRow(name=model.name, bytes_before=sizes[model.name], skipped=str(error))
            )
        release_memory()
    if not results:
        raise ModelError(
            f"no model of the recording can be used. {rows[0].name}: {rows[0].skipped}"
        )
    fields = joined_fields(call, short_name(Path(call.model)), rows, results)
    verdicts = {n: r.verdict for n, r in results.items() if getattr(r, "verdict", None)}
    if not verdicts:
        return PartsResult(**fields, notes=notes)
    worst = min(verdicts, key=lambda name: _rank(verdicts[name]))
    notes.append(
        "Each model is judged alone. `qanalyze replay` shows what the program then prints."
    )
    verdict = replace(verdicts[worst], speedup=None, untimed=None)
    verdict = sized(verdict, fields["bytes_before"], fields["bytes_after"])
    return PartsResult(**fields, verdict=verdict, worst_part=worst, notes=notes)


def _rank(verdict: Verdict) -> tuple[int, float]:
    return WORST_FIRST.index(verdict.grade), math.inf if verdict.qsnr is None else verdict.qsnr


def _has_second_models(call: Call) -> bool:
    return call.arguments.get("other") is not None or bool(call.arguments.get("others"))


def run_only_model(call: Call, model: RecordedModel) -> Any:
    """The command's own result, for a recording of one model or for `RECORDING/NAME`."""
    notes: list[str] = []
    result = _run_part(call, model, dict(call.options), notes)
    return replace(result, notes=[*result.notes, *notes])


def _run_part(call: Call, model: RecordedModel, options: dict[str, Any], notes: list[str]) -> Any:
    """Run the command on one recorded model.

    If the user chose no scheme, int8 is tried first. Only the weights are quantized if int8 falls
    short, or if the model decodes one token at a time.
    """
    is_only = recorded_models(call.model) == [model]
    source = call.model if is_only else Path(call.model, model.name)
    others = _second_models(call, model)

    def run_with(**scheme: str) -> Any:
        return call.run(model.name, source, call.data, options | scheme, **others)

    if others.get("other") is not None and call.data is None:
        # A model that was made from this recording has seen most of its feeds.
        result = run_with()
        if (verdict := getattr(result, "verdict", None)) is None:
            return result
        return replace(result, verdict=replace(verdict, unseen=False, calibration_unknown=False))
    if not call.leaves_scheme_open:
        return run_with()
    if _decodes_single_tokens(ModelContext(source)):
        notes.append(f"{model.name} makes one token at a time, so only its weights are quantized.")
        return run_with(scheme=WEIGHTS_ONLY)
    result = run_with()
    if call.command == "sensitivity" or result.verdict.looks_good or not result.verdict.qsnr:
        return result
    other = run_with(scheme=WEIGHTS_ONLY)
    if not (other.verdict.looks_good or other.verdict.grade != result.verdict.grade == "broken"):
        return result
    figure = result.verdict.headline.phrase if result.verdict.headline else "it is not good"
    notes.append(
        f"Only the weights of {model.name} are quantized, as with --scheme int8 it falls short: "
        f"{figure}."
    )
    return other


def _second_models(call: Call, model: RecordedModel) -> dict[str, Any]:
    """This part's file in each folder that the user gave beside the recording."""

    def partner(given: Any) -> Any:
        if not is_folder(given):
            if len(recorded_models(call.model)) > 1:
                raise OptionError("the recording has several models, so OTHER must be a folder.")
            return given
        if not (file := Path(given, model.name)).is_file():
            held = listing(file.name for file in Path(given).glob("*.onnx")) or "no model"
            raise ModelError(f"{given} has no {model.name}: it holds {held}.")
        return file

    if "others" in call.arguments:
        return {"others": list(map(partner, call.arguments["others"]))}
    other = call.arguments.get("other")
    return {} if other is None else {"other": partner(other)}


def _decodes_single_tokens(context: ModelContext) -> bool:
    """Whether it has a cache, and most of its calls bring one new token."""
    if not any(map(is_cache, context.data.inputs)):
        return False
    feeds = [batch.feed for batch in thinned(context.data, _LOOKED_AT_FEEDS)]
    names = [name for name in feeds[0] if name.endswith(("input_ids", "inputs_embeds"))]
    return bool(names) and 2 * sum(feed[names[0]].shape[1:2] == (1,) for feed in feeds) > len(feeds)


def _size(model: RecordedModel) -> int:
    return sum(file.stat().st_size for file in list_files(model.file.parent))
