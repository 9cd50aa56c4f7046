"""Which of the models that were tried are worth offering, and which of them is the best.

An option is offered only if it beats the model that is there by more than the noise of the
measurement: in accuracy, or in speed if that model is slower than float.

Accuracy comes first, by the verdict's headline. The options that recover nearly as much of it as
the best alternative count as equally accurate. Among those, one whose verdict is good goes first,
and then the one with the least size × time.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from qanalyze.results.findings import FixOption
from qanalyze.results.verdict import AS_FAST, Headline, Verdict

_LEAST_GAIN = 1.5
"""In dB. Other calibration samples alone move a model's QSNR by up to about a decibel."""
_LEAST_SPEEDUP = 1.1
"""Two short timings of one model can differ by nearly this factor."""
_SAME_SIZE = 0.95
_NEARLY_ALL = 0.9
"""The share of the best alternative's gain from which an option counts as equally accurate."""


@dataclass(frozen=True)
class OptionRanking:
    """Compares options with the model that is there."""

    start: FixOption
    is_slow: bool = False
    """The model is slower than float, so speed alone can make an option worth offering."""

    def gain(self, option: FixOption) -> float:
        """The dB that an option adds to the verdict's QSNR."""
        before, after = (-math.inf if x.qsnr is None else x.qsnr for x in (self.start, option))
        return 0.0 if before == after else after - before

    def helps(self, option: FixOption) -> bool:
        """Whether an option gains more than the noise."""
        return self.is_more_accurate(option) or (self.is_slow and self.is_faster(option))

    def is_more_accurate(self, option: FixOption) -> bool:
        """Either its QSNR is clearly higher, or its headline is beyond the start's bounds."""
        before, after = _verdict(self.start), _verdict(option)
        if before.headline is None or after.headline is None:
            return self.gain(option) >= _LEAST_GAIN
        recovered, headline = self._recovered(option), before.headline
        if self.gain(option) >= _LEAST_GAIN:
            return recovered >= 0
        if headline.name == "qsnr" or headline.bounds is None:
            return False
        return _error(after.headline, after.headline.value) < _error(headline, headline.bounds[1])

    def is_faster(self, option: FixOption) -> bool:
        """Whether it is clearly faster, without a worse verdict."""
        before, after = self.start.speedup, option.speedup
        if not (before and after) or after < _LEAST_SPEEDUP * before:
            return False
        return _verdict(option).looks_good or self._recovered(option) >= 0

    def ranked(
        self, options: Iterable[FixOption], alternatives: Sequence[FixOption] = ()
    ) -> list[FixOption]:
        """The best first. The best of `alternatives`, or else of `options`, sets the standard."""
        listed = list(options)
        most = max(map(self._recovered, alternatives or listed), default=0.0)
        needs_speed = self.is_slow and _verdict(self.start).looks_good

        def place(option: FixOption) -> tuple[float, ...]:
            recovered, is_good = self._recovered(option), _verdict(option).looks_good
            if (needs_speed and is_good) or recovered >= min(_NEARLY_ALL * most, most):
                is_slower = (option.speedup or 1) < AS_FAST * min(self.start.speedup or 1, 1)
                return 0, not is_good, is_slower, self._cost(option), -self.gain(option)
            return 1, -recovered

        return sorted(listed, key=place)

    def outdoes(self, one: FixOption, other: FixOption) -> bool:
        """Whether `other` is not clearly better than `one` in accuracy, in size or in speed."""
        beside = OptionRanking(one)
        is_smaller = (other.bytes_after or 0) < _SAME_SIZE * (one.bytes_after or 0)
        is_faster = (other.speedup or 0) >= _LEAST_SPEEDUP * (one.speedup or math.inf)
        return not (beside.is_more_accurate(other) or is_smaller or is_faster)

    def _recovered(self, option: FixOption) -> float:
        """By how much an option lessens the error that the headline shows."""
        before, after = _verdict(self.start).headline, _verdict(option).headline
        if before and after and before.name == after.name:
            error = _error(before, before.value)
            if error:
                return error - _error(after, after.value)
            if _error(after, after.value):
                return -_error(after, after.value)
        return _amplitude(self.start.qsnr) - _amplitude(option.qsnr)

    def _cost(self, option: FixOption) -> float:
        return (option.bytes_after or 1) / (option.speedup or 1)


def _verdict(option: FixOption) -> Verdict:
    return option.verdict or Verdict(qsnr=option.qsnr)


def _error(headline: Headline, value: float) -> float:
    """How far a value of this headline is from that of a perfect model."""
    if headline.name == "qsnr":
        return _amplitude(value)
    ideal = 1.0 if headline.is_higher_better else 0.0
    return abs(ideal - value)


def _amplitude(qsnr: float | None) -> float:
    """The noise's amplitude over the signal's. At 1 all is lost, and more error is no worse."""
    return 1.0 if qsnr is None or math.isnan(qsnr) else 10 ** (-max(qsnr, 0) / 20)
