"""The trial run on generated inputs, which keeps a ruined model from being written without data.

Generated inputs cannot show that a model is good, and a sound model may score less on them than on
real ones. So they can only condemn a model, and only when little of its output is left.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir

from qanalyze.context.model import ModelContext
from qanalyze.data.split import thinned
from qanalyze.data.synthetic import TRIAL_BATCHES
from qanalyze.errors import DataError, ModelError
from qanalyze.evaluate.evaluator import Evaluator, decision_of
from qanalyze.graph.weights import is_large
from qanalyze.quant.simulate import Simulation
from qanalyze.results.verdict import RUINED_DB, Verdict

Outputs = str | Sequence[str] | None
ModelWith = Callable[[list[str]], ir.Model]
"""Gives the new model in a form that has the named tensors of the float model."""

_RUINED_DB = 10.0
"""With 8 bits, or under the default rule for codebooks, real models keep 14 dB or more."""
_BATCHES_IF_LARGE = 1
ESTIMATED_BATCHES = 16
"""So many stand-ins give the estimate for a model that has not learned from them."""


def simulation_tried(
    context: ModelContext, verdict: Verdict, output: Outputs, simulation: Simulation
) -> tuple[Verdict, list[str]]:
    """`tried_without_data` for a quantized model.

    A recipe that was fitted to real samples knows more than generated inputs do, and one with
    ranges from generated inputs has been measured on them.
    """
    recipe = simulation.recipe
    if recipe.seen or recipe.ranges or not simulation.quantized.weights:
        return verdict, []
    coarse = recipe.default.weights.bits < 8
    return tried_without_data(context, verdict, output, simulation.with_float_names, coarse=coarse)


def tried_without_data(
    context: ModelContext, verdict: Verdict, output: Outputs, model_with: ModelWith, *, coarse: bool
) -> tuple[Verdict, list[str]]:
    """`verdict`, or a broken one if the trial run shows ruin, and a note if there was no trial.

    `coarse` says that the user asked for few bits, and so accepts more loss.
    """
    if context.has_data or verdict.grade != "unknown":
        return verdict, []
    least = RUINED_DB if coarse else _RUINED_DB
    try:
        qsnr = _trial_qsnr(context, output, model_with, least)
    except (DataError, ModelError) as error:
        return verdict, [f"The model could not be tried on generated inputs: {error}"]
    if qsnr >= least:
        return verdict, []
    reason = (
        f"on generated inputs its output keeps only {qsnr:.1f} dB. Give the weights more bits, or "
        "pass real samples with --data, which show where they are needed."
    )
    return replace(verdict, grade="broken", reason=reason), []


def _trial_qsnr(
    context: ModelContext, output: Outputs, model_with: ModelWith, least: float
) -> float:
    """That of the worst deciding tensor. Under `least`, the deployed model has the last word."""
    large, label = is_large(context.flat), "Trying generated inputs"
    decision = decision_of(context, output)
    evaluator = Evaluator(context, [], deciding=decision.tensors, ordered=decision.ordered)
    data = thinned(context.data, _BATCHES_IF_LARGE if large else TRIAL_BATCHES)
    model = model_with(evaluator.tensors)
    qsnr = evaluator.measure(model, data, optimize=False, label=label).worst
    if qsnr is None:
        raise ModelError("they give no float output that can be compared.")
    if qsnr >= least or large:
        return qsnr
    # onnxruntime computes some float16 graphs wrongly, but only when its optimiser is off.
    both = Evaluator(context, evaluator.tensors).measure(model, data, label=label)
    plain, deployed = both.worst, both.optimized().worst
    return deployed if plain is not None and deployed and plain < least <= deployed else qsnr
