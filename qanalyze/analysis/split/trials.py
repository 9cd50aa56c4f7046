"""Running each batch through every cut and codec."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qanalyze.analysis.split.chain import Chain, Values
from qanalyze.analysis.split.judge import Judge, Score
from qanalyze.analysis.split.result import Crossing, Trial
from qanalyze.analysis.split.wire import Wire, arrays_in
from qanalyze.errors import DataError
from qanalyze.rewrite.cut import Cut


@dataclass
class Tally:
    """The sums of one codec at one cut."""

    codec: str
    score: Score = field(default_factory=Score)
    bytes: int = 0
    encode_seconds: float = 0.0
    decode_seconds: float = 0.0
    refused: str | None = None

    def trial(self, raw_bytes: int, samples: int, min_qsnr: float) -> Trial:
        """The figures for a mean sample. With no float output, only equal answers are enough."""
        if self.refused:
            return Trial(codec=self.codec, problem=self.refused)
        worst, agreement = self.score.worst, self.score.agreement.share
        qsnr = worst.qsnr if worst else None
        return Trial(
            codec=self.codec,
            bytes=self.bytes / samples,
            ratio=raw_bytes / self.bytes if self.bytes else None,
            qsnr=qsnr,
            cos=worst.figures().cos if worst else None,
            agreement=agreement,
            accuracy=self.score.accuracy.share,
            encode_ms=1000 * self.encode_seconds / samples,
            decode_ms=1000 * self.decode_seconds / samples,
            acceptable=qsnr is not None and qsnr >= min_qsnr if self.score.sums else agreement == 1,
            problem=self.score.problem,
        )


class Station:
    """One cut's sums over all codecs and batches."""

    def __init__(self, index: int, cut: Cut, codecs: Sequence[str]) -> None:
        self.index, self.cut = index, cut
        self.tallies = [Tally(codec) for codec in codecs]
        self.raw: Counter[str] = Counter()
        self._exact: dict[str, str] = {}
        self._first: dict[str, tuple[str, tuple[int, ...] | None]] = {}

    def visit(self, values: Values, plain: Values, chain: Chain, wire: Wire, judge: Judge) -> None:
        """Send one batch's `values` with each codec. `plain` is where they lead with no loss."""
        crossing = {name: values[name] for name in self.cut.crossing}
        exact = {n: why for n, value in crossing.items() if (why := wire.why_exact(n, value))}
        self._note(crossing, exact)
        known = [(crossing, plain)]  # codecs that decode alike share one run
        for tally in (tally for tally in self.tallies if not tally.refused):
            try:
                message = wire.send(crossing, exact, tally.codec)
                outputs = next((out for sent, out in known if _same(sent, message.values)), None)
                if outputs is None:
                    outputs = chain.finish(self.index, values | message.values)
                    known.append((message.values, outputs))
            except DataError as error:
                tally.refused = str(error)
                continue
            judge.add(outputs, tally.score)
            tally.bytes += message.bytes
            tally.encode_seconds += message.encode_seconds
            tally.decode_seconds += message.decode_seconds

    def _note(self, crossing: Mapping[str, Any], exact: Mapping[str, str]) -> None:
        self._exact.update(exact)
        for name, value in crossing.items():
            self.raw[name] += sum(array.nbytes for array in arrays_in(value))
            tensor = isinstance(value, np.ndarray)
            self._first.setdefault(
                name, (str(value.dtype), value.shape) if tensor else ("sequence", None)
            )

    def crossings(self, samples: int) -> list[Crossing]:
        """What crosses, largest first."""
        return [
            Crossing(
                name=name,
                dtype=self._first[name][0],
                shape=self._first[name][1],
                bytes=size / samples,
                exact=self._exact.get(name),
            )
            for name, size in self.raw.most_common()
        ]


def _same(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    return all(
        first[name] is value or np.array_equal(first[name], value) for name, value in second.items()
    )


class Course:
    """Takes batches along the chain, past every station."""

    def __init__(self, chain: Chain, stations: Sequence[Station], wire: Wire, workers: int) -> None:
        self._chain, self._stations, self._wire = chain, stations, wire
        self._workers = 1 if chain.random else workers
        self.seconds = np.zeros(len(chain))
        """The time in each link, over all batches."""

    def run_plain(self, feed: Mapping[str, Any]) -> Values:
        """The whole model's outputs, timing each link."""
        values = self._chain.start(feed)
        for index in range(len(self._chain)):
            start = self._wire.clock()
            values = self._chain.advance(index, values)
            self.seconds[index] += self._wire.clock() - start
        return values

    def run_cuts(self, feed: Mapping[str, Any], plain: Values, judge: Judge) -> Iterator[None]:
        """Visit each station, yielding after each. Only the values at the cuts in hand are held."""
        values = self._chain.start(feed)
        running: deque[Future[None]] = deque()
        with ThreadPoolExecutor(self._workers) as pool:
            for station in self._stations:
                values = self._chain.advance(station.index, values)
                running.append(
                    pool.submit(station.visit, values, plain, self._chain, self._wire, judge)
                )
                if len(running) >= self._workers:
                    yield running.popleft().result()
            for future in running:
                yield future.result()
