"""Finding the worst samples while the nodes are measured."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from qanalyze.errors import QAnalyzeError
from qanalyze.evaluate.evaluator import Evaluator, OutputObserver, decision_of
from qanalyze.evaluate.exhibits.answers import Answers, answers_of
from qanalyze.evaluate.exhibits.inputs import ShownInputs
from qanalyze.evaluate.sets import in_float_order
from qanalyze.evaluate.tasks.samples import Outputs, as_array
from qanalyze.evaluate.verdict import Judge
from qanalyze.execute.frame import Frame
from qanalyze.execute.observer import Key, Observer
from qanalyze.metrics.merging import Mergeable
from qanalyze.metrics.region import Region
from qanalyze.metrics.sums import ErrorSums
from qanalyze.results.samples import WorstSample

MOST_SAMPLES = 4
Sides = tuple[Outputs, Outputs]
"""One batch's values in the float model, and in the other."""


def _lowest(samples: Iterable[WorstSample]) -> list[WorstSample]:
    ranked = sorted(samples, key=lambda sample: (sample.qsnr, sample.index))
    return [sample for sample in ranked if sample.qsnr < math.inf][:MOST_SAMPLES]


def _most_changed(samples: Iterable[WorstSample]) -> list[WorstSample]:
    ranked = sorted(samples, key=lambda sample: (-(sample.changes or 0), sample.qsnr, sample.index))
    return [sample for sample in ranked if sample.changes][:MOST_SAMPLES]


@dataclass(eq=False)
class WorstSamples(Mergeable):
    """Two short lists, each with its worst sample first. A sample may be in both."""

    lowest: list[WorstSample] = field(default_factory=list)
    """Those with the lowest QSNR."""
    changed: list[WorstSample] = field(default_factory=list)
    """With `--show-samples`: those with the most answers that change."""
    merge_rules: ClassVar = {
        "lowest": lambda total, part: _lowest(total + part),
        "changed": lambda total, part: _most_changed(total + part),
    }

    def would_keep(self, sample: WorstSample) -> bool:
        """Whether the sample belongs in one of the lists."""
        return sample in _lowest([*self.lowest, sample]) + _most_changed([*self.changed, sample])

    def add(self, sample: WorstSample) -> None:
        """Put the sample into the lists that it belongs in."""
        self.merge(type(self)([sample], [sample]))


class WorstSampleObserver(Observer[WorstSamples]):
    """Ranks the samples by the figure that the table of outputs gives for its worst sample.

    Some outputs have no such figure, as they are integers, or rows that a TopK or a
    NonMaxSuppression has picked. The tensors that decide the answers then stand in for them.
    """

    def __init__(
        self, evaluator: Evaluator, outputs: OutputObserver, judge: Judge, *, with_content: bool
    ) -> None:
        """Without `with_content`, a sample is only named, and none of the user's data is kept."""
        context = evaluator.context
        self._evaluator, self._decision = evaluator, decision_of(context)
        comparable = [name for name in evaluator.floats if name not in self._decision.selected]
        self._ranked = {name: outputs.keys_of(name) for name in comparable if name in outputs.names}
        if not comparable or self._decision.selected:
            self._ranked = judge.keys_of(judge.known.tensors) | self._ranked
        self._with_content = with_content
        self._task = judge.task if with_content else None
        # The answers are those of the model as it is deployed, which is what the verdict judges.
        self._answering = judge.keys_of(self._task.tensors if self._task else ())
        self._inputs = ShownInputs(context)

    @property
    def keys(self) -> Sequence[Key]:
        return [key for keys in (*self._ranked.values(), *self._answering.values()) for key in keys]

    def start(self) -> WorstSamples:
        return WorstSamples()

    def add(self, sums: WorstSamples, values: Sequence[Any], frame: Frame) -> None:
        if any(isinstance(value, QAnalyzeError) for value in values):
            return  # the verdict tells why the model does not run
        by_key = dict(zip(self.keys, values, strict=True))
        answers = self._answers(frame, _sides(self._answering, by_key))
        # A sample above this QSNR is not kept, unless its answers change.
        is_full = len(sums.lowest) == MOST_SAMPLES and self._task is None
        limit = sums.lowest[-1].qsnr if is_full else math.inf
        data = self._evaluator.context.data
        for row, (qsnr, tensor) in self._qsnrs(frame, _sides(self._ranked, by_key), limit).items():
            position = int(frame.batch.positions[row])
            sample = WorstSample(
                index=int(data.original_positions[position]),
                file=data.sample_name(position),
                qsnr=qsnr,
                tensor=tensor,
                changes=answers[row].changes if answers else None,
            )
            if sums.would_keep(sample):
                sums.add(self._shown(sample, frame, row, answers) if self._with_content else sample)

    def _qsnrs(self, frame: Frame, sides: Sides, limit: float) -> dict[int, tuple[float, str]]:
        """By a sample's place in the batch: its lowest QSNR, and the tensor that has it."""
        lowest: dict[int, tuple[float, str]] = {}
        for name in self._ranked:
            x, y = (as_array(side[name]) for side in sides)
            if x is None or y is None:
                continue
            region = frame.region(name, x.shape)
            if len(region.channels) != frame.batch.size:
                continue  # the samples of the batch cannot be told apart in this tensor
            for row, qsnr in self._each_sample(name, x, y, region, limit).items():
                lowest[row] = min(lowest.get(row, (qsnr, name)), (qsnr, name))
        return lowest

    def _each_sample(
        self, name: str, x: Any, y: Any, region: Region, limit: float
    ) -> dict[int, float]:
        sentinels = self._evaluator.sentinels(name)

        def least(x: Any, y: Any, part: Region) -> float | None:
            sums = ErrorSums(per_channel=False)
            sums.add(x, y, part, sentinels)
            return sums.figures().qsnr_min

        if (worst := least(x, y, region)) is None or worst > limit:
            return {}
        if len(region.channels) == 1:
            return {0: worst}
        found, x, y = {}, x.reshape(region.shape), y.reshape(region.shape)
        for row in range(len(region.channels)):
            slices, part = region.of_sample(row)
            if (qsnr := least(x[slices], y[slices], part)) is not None and qsnr <= limit:
                found[row] = qsnr
        return found

    def _answers(self, frame: Frame, sides: Sides) -> Sequence[Answers]:
        """Those of each sample. There are none if the samples cannot be told apart."""
        if self._task is None:
            return []
        expected, found = sides
        found = in_float_order(frame, self._decision.ordered, expected, found)
        batch = self._evaluator.samples(frame, expected, found, self._task.tensors)
        answers = answers_of(self._task, batch, self._inputs)
        return answers if len(answers) == frame.batch.size else []

    def _shown(
        self, sample: WorstSample, frame: Frame, row: int, answers: Sequence[Answers]
    ) -> WorstSample:
        sample = replace(sample, input=self._inputs.exhibit(frame, row))
        return answers[row].added_to(sample) if answers else sample


def _sides(keys: Mapping[str, Sequence[Key]], values: Mapping[Key, Any]) -> Sides:
    expected = {name: values[key] for name, (_, key, _) in keys.items()}
    found = {name: values[key] for name, (_, _, key) in keys.items()}
    return expected, found
