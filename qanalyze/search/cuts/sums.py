"""The sums of each codec at one cut."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qanalyze.errors import DataError
from qanalyze.evaluate.evaluation import Evaluation
from qanalyze.evaluate.evaluator import Evaluator
from qanalyze.evaluate.tasks.samples import Outputs
from qanalyze.execute.resuming import ResumingExecutor, Values
from qanalyze.results.split import Crossing, CutTrial
from qanalyze.rewrite.cut import Cut
from qanalyze.search.cuts.answers import accuracy_of
from qanalyze.search.cuts.transport import TransferCost, Transport, arrays_in
from qanalyze.units import meets

Compare = Callable[[Outputs], tuple[Evaluation, Counter[str]]]
"""Gives the evaluation of one batch's outputs, and the counts of its answers."""


@dataclass(kw_only=True)
class CutCodecSums(TransferCost):
    """The sums of one codec at one cut."""

    codec: str
    evaluation: Evaluation
    answers: Counter[str] = field(default_factory=Counter)
    refused: str | None = None

    def trial(self, raw_bytes: int, samples: int, min_qsnr: float) -> CutTrial:
        """The figures for a mean sample. With no float output, only equal answers are enough."""
        if self.refused:
            return CutTrial(codec=self.codec, problem=self.refused)
        evaluation, qsnr, count = self.evaluation, self.evaluation.qsnr, self.answers["positions"]
        agreement = (count - self.answers["flips"]) / count if count else None
        return CutTrial(
            codec=self.codec,
            bytes=self.bytes / samples,
            ratio=raw_bytes / self.bytes if self.bytes else None,
            qsnr=qsnr,
            cos=evaluation.cos,
            agreement=agreement,
            accuracy=accuracy_of(self.answers),
            encode_ms=1000 * self.encode_seconds / samples,
            decode_ms=1000 * self.decode_seconds / samples,
            acceptable=bool(meets(qsnr, min_qsnr)) if evaluation.floats else agreement == 1,
            problem=evaluation.problem,
        )


class CutSums:
    """One cut's sums over all codecs and batches."""

    def __init__(self, index: int, cut: Cut, codecs: Sequence[str], evaluator: Evaluator) -> None:
        self.index, self.cut = index, cut
        self.by_codec = [CutCodecSums(codec=text, evaluation=evaluator.start()) for text in codecs]
        self.raw: Counter[str] = Counter()
        self._exact: dict[str, str] = {}
        self._first: dict[str, Crossing] = {}

    def visit(
        self,
        values: Values,
        plain: Values,
        executor: ResumingExecutor,
        transport: Transport,
        compare: Compare,
    ) -> None:
        """Send one batch's `values` with each codec. `plain` holds the outputs without loss."""
        crossing = {name: values[name] for name in self.cut.crossing}
        exact = {n: why for n, value in crossing.items() if (why := transport.why_exact(n, value))}
        self._note(crossing, exact)
        known = [(crossing, plain)]  # codecs that decode alike share one run
        for sums in (sums for sums in self.by_codec if not sums.refused):
            try:
                arrived = transport.send(crossing, exact, sums.codec, sums)
                outputs = next((out for sent, out in known if _same(sent, arrived)), None)
                if outputs is None:
                    outputs = executor.resume(values | arrived, self.index + 1)
                    known.append((arrived, outputs))
            except DataError as error:
                sums.refused = str(error)
                continue
            evaluation, answers = compare(outputs)
            sums.evaluation.merge(evaluation)
            sums.answers += answers

    def _note(self, crossing: Mapping[str, Any], exact: Mapping[str, str]) -> None:
        self._exact.update(exact)
        for name, value in crossing.items():
            self.raw[name] += sum(array.nbytes for array in arrays_in(value))
            is_tensor = isinstance(value, np.ndarray)
            dtype, shape = (str(value.dtype), value.shape) if is_tensor else ("sequence", None)
            first = Crossing(name=name, dtype=dtype, shape=shape, bytes=0, exact=None)
            self._first.setdefault(name, first)

    def crossings(self, samples: int) -> list[Crossing]:
        """What crosses, largest first."""
        return [
            replace(self._first[name], bytes=size / samples, exact=self._exact.get(name))
            for name, size in self.raw.most_common()
        ]


def _same(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    return all(
        first[name] is value or np.array_equal(first[name], value) for name, value in second.items()
    )
