"""The commands that measure or make a quantized model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from click import Argument

import qanalyze
from qanalyze.cli.console import tell
from qanalyze.cli.flags import MODEL, command, flag, flags, given, out_flag
from qanalyze.cli.outputs import OutputFlags, Outputs, RowFlags, check_gate, fail
from qanalyze.commands.declare import Option
from qanalyze.commands.options import (
    CompareOptions,
    QuantizeOptions,
    SensitivityOptions,
    StatsOptions,
    TuneOptions,
    ValidateOptions,
)
from qanalyze.errors import OptionError, listing

_SAVE_RECIPE = flag("save_recipe", Option("Save the placement and the ranges.", "FILE"))
_TUNED_RECIPE = flag(
    "save_recipe", Option("Where its recipe goes. Default: OUT as .recipe.json.", "FILE")
)
_OUT = out_flag("The model to write.")
_FLOAT = Argument(["model"], metavar="FLOAT")
_ANNOTATE = flag(
    "annotate", Option("Save the model with each node's figures, for Netron.", "OUT.onnx")
)


@command(MODEL, _SAVE_RECIPE, _ANNOTATE, *flags(StatsOptions, RowFlags))
def stats(model: str, save_recipe: str | None, annotate: str | None, **rest: Any) -> None:
    """Show where quantization would add error.

    Repeat --scheme to put several schemes side by side.
    """
    outputs = Outputs(rest, [model], [save_recipe, annotate])
    if annotate is not None and len(rest["scheme"]) > 1:
        raise OptionError("--annotate saves one scheme's figures. Give --scheme once.")
    if save_recipe is not None and len(rest["scheme"]) > 1:
        raise OptionError("--save-recipe saves one scheme's recipe. Give --scheme once.")
    result = qanalyze.stats(model, **given(rest))
    _write_annotated(model, result, annotate)
    outputs.emit(result, recipe=save_recipe)
    check_gate(result, rest["fail_below"])


@command(MODEL, _OUT, _SAVE_RECIPE, *flags(QuantizeOptions, OutputFlags))
def quantize(model: str, out: str, save_recipe: str | None, **rest: Any) -> None:
    """Write the quantized model that stats measures."""
    outputs = Outputs(rest, [model], [out, save_recipe])
    result = qanalyze.quantize(model, **given(rest))
    outputs.emit(result, model=out, recipe=save_recipe)
    check_gate(result, rest["fail_below"])


@command(_FLOAT, Argument(["other"]), _SAVE_RECIPE, _ANNOTATE, *flags(CompareOptions, RowFlags))
def compare(
    model: str, other: str, save_recipe: str | None, annotate: str | None, **rest: Any
) -> None:
    """Show where a quantized model goes wrong.

    OTHER is FLOAT as any tool quantized it: QDQ, QOperator, dynamic, weight-only, fp16, or
    codebooks. It may also be another float export.
    """
    outputs = Outputs(rest, [model, other], [save_recipe, annotate])
    result = qanalyze.compare(model, other, **given(rest))
    if save_recipe is not None and result.coverage and (gaps := result.coverage.recipe_gaps):
        note = (
            "The recipe is only close to the other model: it cannot say how that one quantizes "
            f"{listing(gaps, 3)}."
        )
        result = replace(result, notes=[*result.notes, note])
    _write_annotated(model, result, annotate)
    outputs.emit(result, recipe=save_recipe)
    check_gate(result, rest["fail_below"])


@command(MODEL, *flags(SensitivityOptions, OutputFlags))
def sensitivity(model: str, **rest: Any) -> None:
    """Show which nodes hurt the output.

    Measures the output with each node alone quantized, and with each node alone in float.
    """
    Outputs(rest, [model]).emit(qanalyze.sensitivity(model, **given(rest)))


@command(MODEL, _OUT, _TUNED_RECIPE, *flags(TuneOptions, OutputFlags))
def tune(model: str, out: str, save_recipe: str | None, **rest: Any) -> None:
    """Write the cheapest quantized model that meets a target.

    Tries equalization, SmoothQuant, clipping and bias correction, and then raises nodes to more
    bits. Cost is the sum of multiply-accumulates x weight bits x activation bits. Exits 1 if the
    target is missed, and writes the best model found.
    """
    if save_recipe is None:
        save_recipe = f"{out.removesuffix(Path(out).suffix)}.recipe.json"
    outputs = Outputs(rest, [model], [out, save_recipe])
    result = qanalyze.tune(model, **given(rest))
    outputs.emit(result, model=out, recipe=save_recipe)
    written = f"Wrote {out} and its recipe {save_recipe}"
    if not result.target_met:
        fail(f"{written}, short of the target.")
    tell(f"{written}.")


@command(MODEL, Argument(["other"], required=False), *flags(ValidateOptions, OutputFlags))
def validate(model: str, other: str | None, **rest: Any) -> None:
    """What happens to accuracy?

    Scores the float MODEL beside OTHER, or else beside its own form under a scheme or recipe.
    """
    outputs = Outputs(rest, [model, other])
    result = qanalyze.validate(model, other, **given(rest))
    outputs.emit(result)
    if result.target_met is False:
        main = result.metrics[0]
        fail(f"{main.name} worsened by {main.drop:.4g}, and --max-drop is {rest['max_drop']:g}.")


def _write_annotated(model: str, result: Any, path: str | None) -> None:
    if path is not None:
        from qanalyze.commands.common.annotate import save_annotated

        save_annotated(model, result, path)
