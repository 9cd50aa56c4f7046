"""The commands that measure or make a quantized model."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from click import Argument

import qanalyze
from qanalyze.cli.console import tell
from qanalyze.cli.flags import MODEL, command, flag, flags, given, out_flag
from qanalyze.cli.outputs import OutputFlags, Outputs, RowFlags, failed_gate, saver
from qanalyze.cli.tensors import emit_diff
from qanalyze.commands.analyzer import SingleUseAnalyzer
from qanalyze.commands.declare import Option
from qanalyze.commands.options import (
    BenchOptions,
    CompareOptions,
    QuantizeOptions,
    SensitivityOptions,
    StatsOptions,
    TargetOptions,
    TuneOptions,
    ValidateOptions,
)
from qanalyze.errors import OptionError, OutputError, listing
from qanalyze.files import holds_file, is_stream

_SAVE_RECIPE = flag("save_recipe", Option("Save the placement and the ranges.", "FILE"))
_TUNED_RECIPE = flag(
    "save_recipe", Option("Where its recipe goes. Default: OUT as .recipe.json.", "FILE")
)
_OUT = out_flag("The model to write, or a folder for it and its configuration.", "PATH")
_FORCE = flag("force", Option("Write the model even if it is judged unfit to ship."))
_FLOAT = Argument(["model"], metavar="FLOAT")
_OTHER = Argument(["other"], required=False)
_ANNOTATE = flag(
    "annotate", Option("Save the model with each node's figures, for Netron.", "OUT.onnx")
)


@command(MODEL, _SAVE_RECIPE, _ANNOTATE, *flags(StatsOptions, RowFlags))
def stats(model: str, save_recipe: str | None, annotate: str | None, **rest: Any) -> None:
    """Show where quantization would add error.

    Repeat --scheme to put several schemes side by side.
    """
    outputs = Outputs(rest, [model], [save_recipe, annotate])
    _need_one_model(model, save_recipe, annotate)
    if annotate is not None and len(rest["scheme"]) > 1:
        raise OptionError("--annotate saves one scheme's figures. Give --scheme once.")
    if save_recipe is not None and len(rest["scheme"]) > 1:
        raise OptionError("--save-recipe saves one scheme's recipe. Give --scheme once.")
    result = qanalyze.stats(model, **given(rest))
    _emit_gated(outputs, result, rest, _annotator(model, result, annotate, rest), save_recipe)


@command(MODEL, _OUT, _FORCE, _SAVE_RECIPE, *flags(QuantizeOptions, OutputFlags))
def quantize(model: str, out: str, force: bool, save_recipe: str | None, **rest: Any) -> None:
    """Write the quantized model that stats measures."""
    outputs = Outputs(rest, [model], [save_recipe])
    _need_one_model(model, save_recipe)
    outputs.claim_model(model, out)
    result = qanalyze.quantize(model, **given(rest))
    if failure := failed_gate(result, rest["fail_below"]):
        outputs.emit(result, failure=f"{failure} {out} was not written.")
    outputs.emit(result, saver(result, out, force=force), _recipe_saver(result, save_recipe))


@command(_FLOAT, _OTHER, _SAVE_RECIPE, _ANNOTATE, *flags(CompareOptions, RowFlags))
def compare(
    model: str, other: str | None, save_recipe: str | None, annotate: str | None, **rest: Any
) -> None:
    """Show where a quantized model goes wrong.

    OTHER is FLOAT as any tool quantized it: QDQ, QOperator, dynamic, weight-only, fp16, or
    codebooks. It may also be another float export. Without OTHER, FLOAT is a folder, and every
    quantized variant in it is judged. Given two quantized models, it shows where they part.
    """
    if other is None and (save_recipe or annotate):
        raise OptionError("--save-recipe and --annotate are for one variant. Name it as OTHER.")
    outputs = Outputs(rest, [model, other], [save_recipe, annotate])
    _need_one_model(model, save_recipe, annotate)
    keywords = given(rest)
    result = SingleUseAnalyzer(model, keywords.pop("data", None)).compare(other, **keywords)
    if result.kind == "diff":
        if save_recipe or annotate:
            raise OptionError("--save-recipe and --annotate need the float model as FLOAT.")
        emit_diff(outputs, result)
        return
    if save_recipe is not None and result.coverage and (gaps := result.coverage.recipe_gaps):
        note = (
            "The recipe is only close to the other model: it cannot say how that one quantizes "
            f"{listing(gaps, 3)}."
        )
        result = replace(result, notes=[*result.notes, note])
    _emit_gated(outputs, result, rest, _annotator(model, result, annotate, rest), save_recipe)


@command(MODEL, *flags(SensitivityOptions, OutputFlags))
def sensitivity(model: str, **rest: Any) -> None:
    """Show which nodes hurt the output.

    Measures the output with each node alone quantized, and with each node alone in float.
    """
    Outputs(rest, [model]).emit(qanalyze.sensitivity(model, **given(rest)))


@command(MODEL, _OUT, _FORCE, _TUNED_RECIPE, *flags(TuneOptions, OutputFlags))
def tune(model: str, out: str, force: bool, save_recipe: str | None, **rest: Any) -> None:
    """Write the fastest quantized model that meets a target.

    Starts from what quantize writes, and raises the nodes that buy most accuracy for their
    measured time. Without a target, it aims for a good verdict. Exits 1 if the target is missed,
    and writes the best model found, though not over a file.
    """
    outputs = Outputs(rest, [model], [save_recipe])
    _need_one_model(model, save_recipe)
    file, *more = map(str, outputs.claim_model(model, out))
    if save_recipe is None and not is_stream(file) and not more:
        save_recipe = _recipe_beside(out, file)
        outputs.claim(save_recipe)
    result = qanalyze.tune(model, **given(rest))
    written = f"Wrote {out}" + (f" and its recipe {save_recipe}" if save_recipe else "")
    failure = None if result.target_met else f"{written}, short of the target."
    if failure and not force and save_recipe and holds_file(save_recipe) and not holds_file(file):
        failure, save_recipe = f"Wrote {out}, short of the target. {save_recipe} was kept.", None
    writers = saver(result, out, force=force), _recipe_saver(result, save_recipe)
    outputs.emit(result, *writers, failure=failure)
    tell(f"{written}.")


@command(MODEL, _OTHER, *flags(ValidateOptions, OutputFlags))
def validate(model: str, other: str | None, **rest: Any) -> None:
    """What happens to accuracy?

    Scores the float MODEL beside OTHER, or else beside its own form under a scheme or recipe.
    """
    outputs = Outputs(rest, [model, other])
    result = qanalyze.validate(model, other, **given(rest))
    outputs.emit(result, failure=result.missed)


@command(MODEL, Argument(["other"], nargs=-1), *flags(BenchOptions, OutputFlags))
def bench(model: str, other: tuple[str, ...], **rest: Any) -> None:
    """Time models, and show what stays in float.

    Runs MODEL and each OTHER in turn in plain onnxruntime, on one thread unless --threads is given.
    """
    Outputs(rest, [model, *other]).emit(qanalyze.bench(model, *other, **given(rest)))


@command(MODEL, *flags(TargetOptions, OutputFlags))
def check(model: str, **rest: Any) -> None:
    """Show why a device would refuse a model.

    Checks any tool's quantized MODEL against the rules of --target, without data. Exits 1 if it
    breaks any.
    """
    outputs = Outputs(rest, [model])
    result = qanalyze.check(model, **given(rest))
    outputs.emit(result, failure=None if result.passed else "The model does not pass.")


def _emit_gated(
    outputs: Outputs,
    result: Any,
    flags: dict[str, Any],
    annotator: Callable[[], None] | None,
    save_recipe: str | None,
) -> None:
    if failure := failed_gate(result, flags["fail_below"]):
        unsaved = f" {save_recipe} was not written." if save_recipe else ""
        outputs.emit(result, annotator, failure=failure + unsaved)
    outputs.emit(result, annotator, _recipe_saver(result, save_recipe))


def _recipe_saver(result: Any, path: str | None) -> Callable[[], None] | None:
    return saver(getattr(result, "recipe", None), path)


def _need_one_model(model: str, *paths: str | None) -> None:
    """Refuse --save-recipe and --annotate for several models, before the work."""
    from qanalyze.context.sources import destinations_of

    if any(paths) and len(destinations := destinations_of(model)) > 1:
        raise OptionError(
            "--save-recipe and --annotate are for one model, and there are several. Name one, as "
            f"in {os.path.join(model, destinations[0].name)}."
        )


def _annotator(
    model: str, result: Any, path: str | None, flags: dict[str, Any]
) -> Callable[[], None] | None:
    if path is None:
        return None
    from qanalyze.commands.common.annotate import save_annotated

    runtime = {key: flags[key] for key in ("provider", "provider_option", "custom_ops")}
    return partial(save_annotated, model, result, path, runtime)


def _recipe_beside(out: str, model: str) -> str:
    """The default name of a tuned model's recipe, unless a file of the user's has it."""
    from qanalyze.commands.common.recipe import is_recipe_of

    is_folder = out != model
    stem = os.path.realpath(out) if is_folder else out.removesuffix(Path(out).suffix)
    path = f"{stem}.recipe.json"
    if os.path.lexists(path) and not is_recipe_of(path, model):
        raise OutputError(
            f"{path} is in the way: it was edited, or not written with {out}. Move it, or name "
            "the recipe's file with --save-recipe."
        )
    return path
