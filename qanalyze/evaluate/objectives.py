"""The tensors whose noise a search lowers: the outputs, what decides them, and their parts."""

from dataclasses import dataclass, replace
from functools import cached_property

from qanalyze.context.model import ModelContext
from qanalyze.errors import ModelError, listing
from qanalyze.evaluate.evaluator import Evaluator, decision_of, is_float_output
from qanalyze.evaluate.recognition import reading_of
from qanalyze.evaluate.tasks.regression import Regression
from qanalyze.evaluate.tasks.task import Task


def deciding_evaluator(context: ModelContext, *, automatic: bool = False) -> Evaluator:
    """Make an evaluator of the tensors that decide the answers, as the verdict measures them."""
    reading = reading_of(context, automatic=automatic)
    varying, watched = set[str](), set[str]()
    for task in reading.tasks:
        names = reading.deciding(task)
        if isinstance(task, Regression):
            varying.update(names)
        elif task.measures_variation:
            watched.update(n for n in names if task.sign.presumed or reading.variation.parts(n) > 1)
    return Evaluator(
        context,
        [],
        deciding=reading.decision.tensors,
        variation=reading.variation,
        varying=frozenset(varying),
        watched=frozenset(watched - varying),
        ordered=reading.decision.ordered,
    )


def search_evaluator(
    context: ModelContext, task: Task | None = None, *, automatic: bool = False
) -> Evaluator:
    """Make an evaluator of every float tensor that a target in dB applies to.

    With `automatic`, options such as `--output` are ignored, as in `reading_of`.
    """
    evaluator, hands_out = (
        deciding_evaluator(context, automatic=automatic),
        context.reference.hands_out,
    )
    outputs = context.outputs(None if automatic else context.given.get("output"))
    selected = reading_of(context, automatic=automatic).decision.selected
    names = [
        n for n in outputs if n not in selected and is_float_output(context, n) and hands_out(n)
    ]
    deciding = [
        tensor
        for tensor in evaluator.deciding
        if tensor.centred or tensor.name not in names or tensor.name in evaluator.varying
    ]
    if not (names or deciding):
        raise ModelError(
            f"there is no float tensor to judge among {listing(outputs)}, or before them. "
            "Pick one with --output."
        )
    return replace(evaluator, names=names, task=task, deciding=deciding)


@dataclass(frozen=True, eq=False)
class Objective:
    """What steps are judged by. Only `evaluator` needs to run the model, so it is made lazily."""

    context: ModelContext
    automatic: bool = False
    """Whether to ignore `--output` and `--task`, so that the model does not depend on them."""

    @property
    def tensors(self) -> list[str]:
        """The outputs, and the tensors that decide them."""
        output = None if self.automatic else self.context.given.get("output")
        decision = decision_of(self.context, output)
        return [*decision.sources, *(tensor.name for tensor in decision.tensors)]

    @cached_property
    def evaluator(self) -> Evaluator:
        """The evaluator for steps. With `automatic`, it leaves out a language model's caches."""
        evaluator = search_evaluator(self.context, automatic=self.automatic)
        has_caches = self.automatic and self.context.language is not None and evaluator.deciding
        return replace(evaluator, names=[]) if has_caches else evaluator


def judged_outputs(context: ModelContext) -> list[str]:
    """The float outputs that can be compared; without any, the tensors that decide the others."""
    evaluator = search_evaluator(context)
    return list(evaluator.names) or [tensor.name for tensor in evaluator.deciding]
