"""Spending more bits where the model's output needs them.

1. Measure the noise at the output with every tensor coded. If it is low enough, stop.
2. Measure it with each tensor alone coded. Of very many, neighbours are measured together and share
   the noise by their own errors, so that the time grows only linearly with the depth.
3. Give a bit to the tensors that remove most noise for their bytes, as one bit quarters a tensor's
   noise. One that has 8 stays in float. Code those again, and repeat.
"""

import math
from collections.abc import Callable, Mapping, Sequence

from qanalyze.codecs.fitting import Fit
from qanalyze.progress import track
from qanalyze.search.compression.allocate import Allocator
from qanalyze.search.compression.choice import TensorChoice
from qanalyze.search.compression.encodings import noise_share
from qanalyze.search.compression.weight_noise import WeightEvaluator
from qanalyze.search.compression.weights import Weight

NEEDED = "the output needs it in float"
_ROUNDS, _MOST_BITS, _BIT_DECIBELS = 4, 8, 6.0
_MOST_RUNS, _EXACT = 192, 1e-30
_MARGIN = 0.8
"""Of the noise that is allowed, as the tensors' noises add up only roughly."""
_LEAST_EXPLAINED = 0.1
"""Tensors are weighed on a few samples. If those show less of the noise than this, on all."""


class Guard:
    """Raises tensors above their floor. It never lowers one."""

    def __init__(
        self,
        evaluator: WeightEvaluator,
        weights: Sequence[Weight],
        choices: Mapping[str, TensorChoice],
        refit: Callable[[Weight, float], TensorChoice],
    ) -> None:
        """`refit` codes a weight to a QSNR."""
        self._evaluator, self._weights, self._refit = evaluator, weights, refit
        self.choices = dict(choices)
        self.raised: set[str] = set()
        self._alone: dict[str, float] = {}

    def reach(self, target: float, most_growth: float = math.inf) -> None:
        """Aim for an output of `target` dB, with at most that many times the coded bytes."""
        allowed, room = 10 ** (-target / 10), None
        for _ in range(_ROUNDS):
            coded = [weight for weight in self._weights if self.choices[weight.name].fit]
            if not coded or (noise := self._noise(coded)) <= allowed:
                return
            self._weigh([weight for weight in coded if weight.name not in self._alone])
            if sum(self._alone[weight.name] for weight in coded) < _LEAST_EXPLAINED * noise:
                self._weigh(coded, effort=1)
            options = list(map(self._options, coded))
            allocator = Allocator(options)
            size, estimate = allocator.total([0] * len(coded))
            room = size * (most_growth - 1) if room is None else room
            picks = allocator.reaching(_MARGIN * allowed * min(estimate / noise, 1))
            if allocator.total(picks)[0] > size + room:
                picks = allocator.within(size + room)
            if not any(picks):
                return
            room -= allocator.total(picks)[0] - size
            for weight, pick, points in zip(coded, picks, options, strict=True):
                if pick:
                    self._raise(weight, None if pick == len(points) - 1 else pick)

    def _fit(self, weight: Weight) -> Fit:
        fit = self.choices[weight.name].fit
        assert fit is not None
        return fit

    def _weigh(self, weights: Sequence[Weight], effort: float = 0) -> None:
        size = math.ceil(len(weights) / _MOST_RUNS) or 1
        for start in track(range(0, len(weights), size), "Guarding"):
            group = weights[start : start + size]
            errors = {weight.name: noise_share(self._fit(weight)) or _EXACT for weight in group}
            noise, total = self._noise(group, effort), sum(errors.values())
            self._alone |= {name: noise * (error / total) for name, error in errors.items()}

    def _noise(self, weights: Sequence[Weight], effort: float = 1) -> float:
        decoded = {weight.name: self._fit(weight).coded.decode() for weight in weights}
        return max(self._evaluator.measure(decoded, effort).noises)

    def _options(self, weight: Weight) -> list[tuple[float, float]]:
        """The bytes and the noise as it is, with each further bit, and in float."""
        coded, noise = self._fit(weight).coded, self._alone[weight.name]
        more = range(_MOST_BITS - coded.bits + 1)
        points = [(coded.nbytes + bits * coded.indices.size / 8, noise / 4**bits) for bits in more]
        return [*points, (max(weight.array.nbytes, points[-1][0] + 1), 0.0)]

    def _raise(self, weight: Weight, bits: int | None) -> None:
        fit, choice = self._fit(weight), None
        if bits is not None and math.isfinite(fit.qsnr):  # a bit gains a little under 6 dB
            choice = self._refit(weight, fit.qsnr + _BIT_DECIBELS * (bits - 0.5))
        self.choices[weight.name] = (
            choice if choice and choice.fit else TensorChoice(skipped=NEEDED)
        )
        self.raised.add(weight.name)
        del self._alone[weight.name]
