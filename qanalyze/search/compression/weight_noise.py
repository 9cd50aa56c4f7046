"""What changed weights cost at the model's outputs, measured by running it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from qanalyze.context.model import ModelContext
from qanalyze.data import Dataset
from qanalyze.errors import DataError, ModelError, listing
from qanalyze.evaluate.evaluation import RUINED, Evaluation
from qanalyze.evaluate.evaluator import Evaluator
from qanalyze.evaluate.references import ReferenceOutputs
from qanalyze.evaluate.tasks.samples import Outputs
from qanalyze.execute.resuming import ResumingExecutor
from qanalyze.graph.inputs import Feed
from qanalyze.graph.traverse import name_of
from qanalyze.metrics.figures import Array
from qanalyze.rewrite.branches import inline_branches
from qanalyze.rewrite.prepare import prepare

_LEAST_BATCHES = 4


class WeightEvaluator:
    """A model that takes its weights as inputs, with a few samples and their true outputs."""

    def __init__(
        self, evaluator: Evaluator, source: ir.Model, names: Iterable[str], data: Dataset
    ) -> None:
        context = evaluator.context
        model, self._weights = with_fed_weights(context, source, names)
        self._executor = ResumingExecutor.uncut(
            model, context.runtime, evaluator.tensors, optimized=True
        )
        self.workers = self._executor.workers
        self._references = ReferenceOutputs(evaluator, data, keep=False)
        # The true outputs come from the same session, so that an unused weight shows no noise.
        self._batches = []
        for batch in self._references:
            made = self._run({}, batch.frame.batch.feed)
            self._batches.append(replace(batch, expected={n: made[n] for n in batch.expected}))
            self._references.check_padding(self._batches[-1], partial(self._run, {}))
        judged = [*evaluator.floats, *(tensor.name for tensor in evaluator.deciding)]
        outputs = (batch.expected.get(name) for batch in self._batches for name in judged)
        if not any(len(x) if isinstance(x, list) else getattr(x, "size", 0) for x in outputs):
            raise ModelError(
                f"a budget is spent by the error of float outputs, but {listing(judged)} "
                "gave no floats on this data. Name an inner tensor with --output."
            )

    def measure(
        self, changed: Mapping[str, Array], effort: float = 1.0, least: int = _LEAST_BATCHES
    ) -> Evaluation:
        """Measure the model with `changed` weights, on the share `effort` of the batches."""
        count = max(round(effort * len(self._batches)), least)
        return self._evaluate(changed, range(len(self._batches))[:count])

    def worst_noise(
        self, changed: Mapping[str, Array], batches: Sequence[int] | None = None
    ) -> tuple[float, list[int]]:
        """The noise of the worst tensor on some batches or all, and those batches, noisiest first.

        A tensor whose shape changes with the weights has no noise, and is left out.
        """
        batches = range(len(self._batches)) if batches is None else batches
        total = self._evaluate(changed, batches)
        energies, noises = total.energies or [], total.noises
        if len(energies) < len(batches):  # the model failed on the next batch
            return RUINED, [batches[len(energies)]]
        comparable = [at for at, sums in enumerate(total.errors) if not sums.problem]
        if not comparable:
            problem = total.errors[0].problem
            raise ModelError(f"its shape changes with the weights, so it has no QSNR ({problem}).")
        worst = max(comparable, key=noises.__getitem__)
        by_batch = np.nan_to_num([pairs[worst, 1] for pairs in energies], nan=np.inf)
        return noises[worst], [batches[at] for at in np.argsort(-by_batch, kind="stable")]

    def _evaluate(self, changed: Mapping[str, Array], batches: Sequence[int]) -> Evaluation:
        references = self._references
        total = references.evaluator.start(by_batch=True)
        for batch in (self._batches[at] for at in batches):
            try:
                made = self._run(changed, references.feed(batch))
            except DataError as error:  # the noise has changed a shape or an index
                for sums in total.errors:
                    sums.problem = str(error)
                break
            total.merge(references.compare(batch, made, by_batch=True))
        return total

    def _run(self, changed: Mapping[str, Array], feed: Feed) -> Outputs:
        return self._executor.run({**feed, **self._weights, **changed})


def with_fed_weights(
    context: ModelContext, source: ir.Model, names: Iterable[str]
) -> tuple[ir.Model, dict[str, Array]]:
    """Turn the named initializers into inputs of a prepared model. Return it, and their arrays."""
    model = inline_branches(prepare(source), context.branches)
    graph, arrays = model.graph, {}
    for value in [graph.initializers[name] for name in names if name in graph.initializers]:
        tensor = value.const_value
        assert tensor is not None
        arrays[name_of(value)] = tensor.numpy()
        del graph.initializers[name_of(value)]
        value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
        value.const_value = None
        graph.inputs.append(value)
    return model, arrays
