"""Running each codec over each tensor, into sums that merge across tensors."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from qanalyze.codecs import Stream, decode
from qanalyze.codecs.wire.table import Spec
from qanalyze.errors import DataError
from qanalyze.metrics.figures import Array, qsnr_of
from qanalyze.metrics.merging import Mergeable, unchanged
from qanalyze.metrics.sums import ErrorSums
from qanalyze.progress import track
from qanalyze.results.base import Skipped
from qanalyze.results.codecs import CodecTensorRow, CodecTrial, History
from qanalyze.search.codecs import choice
from qanalyze.search.codecs.tensors import TensorSet

RAW, CODED, SIGNAL, PLAIN_NOISE, FEEDBACK_NOISE = range(5)
"""The rows of `CodecSums.by_step`. Signal and noise are those of the sums up to the step."""


@dataclass
class CodecSums(Mergeable):
    """What one codec did to one tensor or more."""

    spec: Spec
    steps: int | None
    """None when the tensors are not a sequence."""
    feedback: bool
    sums: ErrorSums = field(default_factory=lambda: ErrorSums(per_channel=False))
    elements: int = 0
    nonzero: int = 0
    encode_seconds: float = 0.0
    decode_seconds: float = 0.0
    worst: float = math.inf
    refused: str | None = None
    merge_rules: ClassVar = {"spec": unchanged, "steps": unchanged, "worst": min}

    def __post_init__(self) -> None:
        self.by_step = np.zeros((FEEDBACK_NOISE + 1, self.steps or 1))

    def measure(self, arrays: Iterable[tuple[int, Array]]) -> None:
        """Encode and decode one tensor's steps. A sequence runs with and without error feedback."""
        ways = [self.feedback, not self.feedback] if self.steps else [False]
        streams = {way: Stream(self.spec.text, error_feedback=way) for way in ways}
        running: dict[int, Array] = {}
        try:
            for index, array in arrays:
                decoded = {ways[0]: self._send(streams[ways[0]], index, array)}
                if self.steps:
                    decoded[ways[1]] = decode(streams[ways[1]].encode("", array))
                    self._accumulate(running, index, array, decoded)
        except DataError as error:
            self.refused = str(error)
            return
        self.worst = self._accumulated() if self.steps else self.sums.qsnr or 0.0

    def _send(self, stream: Stream, index: int, array: Array) -> Array:
        start = time.perf_counter()
        data = stream.encode("", array)
        middle = time.perf_counter()
        decoded = decode(data)
        self.decode_seconds += time.perf_counter() - middle
        self.encode_seconds += middle - start
        self.by_step[[RAW, CODED], index] = array.nbytes, len(data)
        self.sums.add(array, decoded)
        self.elements += array.size
        self.nonzero += int(np.count_nonzero(decoded))
        return decoded

    def _accumulate(
        self, running: dict[int, Array], index: int, array: Array, decoded: dict[bool, Array]
    ) -> None:
        wide = array.astype(np.float64)
        terms = {SIGNAL: wide, PLAIN_NOISE: wide - decoded[False]}
        for row, term in (terms | {FEEDBACK_NOISE: wide - decoded[True]}).items():
            running[row] = running.get(row, 0.0) + term
            self.by_step[row, index:] = np.vdot(running[row], running[row])

    @property
    def _noise(self) -> float:
        return float(self.by_step[FEEDBACK_NOISE if self.feedback else PLAIN_NOISE, -1])

    def _accumulated(self) -> float:
        return qsnr_of(float(self.by_step[SIGNAL, -1]), self._noise)

    def trial(self, name: str | None) -> CodecTrial:
        """The figures that the sums give."""
        if self.refused:
            return CodecTrial(name=name, codec=self.spec.text, refused=self.refused)
        raw, coded = self.by_step[[RAW, CODED]].sum(axis=1).tolist()
        return CodecTrial(
            name=name,
            codec=self.spec.text,
            bytes=int(coded),
            ratio=raw / coded,
            qsnr=self.sums.qsnr,
            qsnr_worst=self.worst,
            cos=self.sums.figures().cos,
            density=None if self.spec.density is None else self.nonzero / self.elements,
            asked_density=self.spec.density,
            encode_ms=1000 * self.encode_seconds,
            decode_ms=1000 * self.decode_seconds,
            accumulated_qsnr=self._accumulated() if self.steps else None,
            accumulated_error=math.sqrt(self._noise) if self.steps else None,
            history=self._history() if self.steps else None,
        )

    def _history(self) -> History:
        steps = self.by_step.T.tolist()

        def curve(noise: int) -> list[float | None]:
            return [qsnr_of(step[SIGNAL], step[noise]) if step[RAW] else None for step in steps]

        return History(
            ratio=[step[RAW] / step[CODED] if step[RAW] else None for step in steps],
            qsnr_plain=curve(PLAIN_NOISE),
            qsnr_feedback=curve(FEEDBACK_NOISE),
        )


def try_codecs(
    found: TensorSet, specs: Sequence[Spec], feedback: bool
) -> tuple[list[CodecTensorRow], list[CodecSums]]:
    """Return a row for each tensor, and each codec's total sums. Non-finite tensors are skipped."""
    steps = None if found.steps is None else len(found.steps)
    totals = [CodecSums(spec, steps, feedback) for spec in specs]
    for dtype in {layer.dtype for layer in found.layers}:
        choice.warm_up(specs, dtype)
    rows = []
    for layer in track(found.layers, "Encoding tensors"):
        read = layer.reader()
        if problem := _nonfinite(read(), found.steps):
            found.skipped.append(Skipped(name=layer.name, reason=problem))
            continue
        trials = []
        for total in totals:
            sums = CodecSums(total.spec, steps, feedback)
            sums.measure(read())
            total.merge(sums)
            trials.append(sums.trial(layer.name))
        row = CodecTensorRow(
            name=layer.name,
            shape=layer.shape,
            dtype=str(layer.dtype),
            bytes=layer.nbytes,
            recommended=None,
            codecs=choice.mark_best(trials),
        )
        rows.append(row)
    if not rows:
        require_tensors(replace(found, layers=[]))
    return rows, totals


def _nonfinite(arrays: Iterable[tuple[int, Array]], steps: Sequence[str] | None) -> str | None:
    for index, array in arrays:
        if not np.isfinite(array).all():
            kind = "NaN" if np.isnan(array).any() else "infinity"
            place = f" in step {steps[index]}" if steps else ""
            return f"it holds {kind}{place}, which no lossy codec takes"
    return None


def require_tensors(found: TensorSet) -> None:
    """Refuse a source in which nothing can be encoded."""
    if not found.layers:
        reasons = "".join(f" {item.name!r}: {item.reason}." for item in found.skipped[:3])
        raise DataError(
            f"there is no tensor to encode in {found.label}.{reasons} Pass finite numbers, or "
            "name tensors with --tensor."
        )
