"""Spending more bits where the model's output needs them.

1. Measure the noise at the output with every tensor coded. If it is low enough, stop.
2. On the batches that show most of it, measure the noise with each tensor alone coded. The runs are
   limited, so of many tensors, neighbours are measured together and share the noise. The runs that
   are left then go to the tensors of the noisiest groups.
3. Give a bit to the tensors that remove most noise for their bytes, as one bit quarters a tensor's
   noise. One that has 8 stays in float. Code those again, and repeat.

The number of runs does not depend on the model's depth. It is usually about 300 runs of one batch,
and never more than 900.
"""

import math
from collections.abc import Callable, Mapping, Sequence

from qanalyze.codecs.fitting import Fit
from qanalyze.metrics.figures import Array
from qanalyze.progress import track
from qanalyze.search.compression.allocate import Allocator
from qanalyze.search.compression.choice import TensorChoice
from qanalyze.search.compression.encodings import noise_share
from qanalyze.search.compression.weight_noise import WeightEvaluator
from qanalyze.search.compression.weights import Weight

NEEDED = "the output needs it in float"
_ROUNDS = 4
_MOST_BITS = 8  # a tensor that needs more stays in float
_BIT_DECIBELS = 6.0  # the QSNR that one more bit gains
_FIRST_RUNS = 64
"""The runs of the model for measuring the tensors' noises in the first round."""
_LATER_RUNS = 8
"""The runs for correcting those measurements in each later round."""
_WEIGHED_BATCHES = 4
_EXACT = 1e-30
"""This replaces a noise of zero, so that ratios of noises are defined."""
_MARGIN = 0.8
"""The share of the allowed noise to aim for, as the tensors' noises add up only roughly."""


class Guard:
    """Gives some tensors more bits than their rule asks for. It never takes bits away."""

    def __init__(
        self,
        evaluator: WeightEvaluator,
        weights: Sequence[Weight],
        choices: Mapping[str, TensorChoice],
        refit: Callable[[Weight, float], TensorChoice],
    ) -> None:
        """`refit` codes a weight again, to a given QSNR."""
        self._evaluator, self._weights, self._refit = evaluator, weights, refit
        self.choices = dict(choices)
        self.raised: set[str] = set()
        self._alone = {name: noise_share(c.fit) or _EXACT for name, c in choices.items() if c.fit}
        """The output noise that each tensor causes. Until that is measured, it is the tensor's
        own."""
        self._runs = _FIRST_RUNS

    def reach(self, target: float, most_growth: float = math.inf) -> None:
        """Aim for an output QSNR of `target` dB.

        The coded bytes may grow by the factor `most_growth`.
        """
        allowed, room = 10 ** (-target / 10), None
        for _ in range(_ROUNDS):
            coded = [weight for weight in self._weights if self.choices[weight.name].fit]
            if not coded:
                return
            noise, noisiest = self._evaluator.worst_noise(self._decoded(coded))
            if noise <= allowed:
                return
            batches = noisiest[:_WEIGHED_BATCHES]
            together, _ = self._evaluator.worst_noise(self._decoded(coded), batches)
            self._weigh(coded, batches)
            self._runs = _LATER_RUNS
            options = list(map(self._options, coded))
            allocator = Allocator(options)
            size, estimate = allocator.total([0] * len(coded))
            room = size * (most_growth - 1) if room is None else room
            # The weighed batches must lose the same share of their noise as all the batches.
            picks = allocator.reaching(_MARGIN * allowed / noise * min(estimate, together))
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

    def _decoded(self, weights: Sequence[Weight]) -> dict[str, Array]:
        return {weight.name: self._fit(weight).coded.decode() for weight in weights}

    def _weigh(self, weights: Sequence[Weight], batches: Sequence[int]) -> None:
        """Correct `_alone` in at most `_runs` runs over these batches."""

        def total(group: Sequence[Weight]) -> float:
            return sum(self._alone[weight.name] for weight in group)

        groups, runs = [weights], self._runs
        while runs > 1 and groups:
            groups.sort(key=total)
            group = groups.pop()
            count = len(group) if len(group) <= runs else max(runs // 2, 2)
            for at in track(range(count), "Guarding"):
                part = group[at * len(group) // count : (at + 1) * len(group) // count]
                noise = self._evaluator.worst_noise(self._decoded(part), batches)[0] or _EXACT
                factor = noise / total(part)
                for weight in part:
                    self._alone[weight.name] *= factor
                if len(part) > 1:
                    groups.append(part)
            runs -= count

    def _options(self, weight: Weight) -> list[tuple[float, float]]:
        """A tensor's options as (bytes, noise): as it is, with each further bit, and in float."""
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
        if choice and choice.fit:
            self._alone[weight.name] *= noise_share(choice.fit) / noise_share(fit) or _EXACT
