"""Every tensor's options. Estimated bytes are corrected as tensors are really coded."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from qanalyze.calibration.hessians import InputHessian
from qanalyze.codecs.fitting import Fit
from qanalyze.metrics.figures import Array
from qanalyze.progress import track
from qanalyze.search.compression.allocate import Allocator
from qanalyze.search.compression.choice import file_bytes
from qanalyze.search.compression.encodings import EncodingOption, TensorEncoder, noise_share
from qanalyze.search.compression.hessians import SiteHessians
from qanalyze.search.compression.layer_fit import FittedCoding
from qanalyze.search.compression.request import CompressionRequest
from qanalyze.search.compression.weight_noise import WeightEvaluator
from qanalyze.search.compression.weights import WeightSite
from qanalyze.search.compression.workers import side_by_side

T = TypeVar("T")
_LARGE_EFFORT = 0.2
_CODER_BYTES = 28  # A coder's scratch memory, for each element of a tensor.
_FACTOR_BYTES = 32  # The same for each entry of a Hessian.


class RateDistortionTable:
    """The bytes and the noise of each tensor's options.

    The noise is measured at the model's outputs or, without an evaluator, on the weight itself.
    """

    def __init__(
        self,
        sites: Sequence[WeightSite],
        hessians: SiteHessians,
        evaluator: WeightEvaluator | None,
        request: CompressionRequest,
        workers: int,
        large: bool,
    ) -> None:
        """For a `large` model each tensor is measured only once, as more would take too long."""
        self._large = large
        self.sites = sites
        self._hessians, self._evaluator, self._request = hessians, evaluator, request
        self._workers = workers if evaluator is None else evaluator.workers
        self._mean_size = sum(site.weight.array.size for site in sites) / max(len(sites), 1)
        self.options: list[list[EncodingOption]] = []
        self.unreached: set[int] = set()
        """The tensors whose error does not show at the outputs on this data."""
        self._coded: dict[int, tuple[int, Fit]] = {}

    def survey(self, bits: float) -> None:
        """Choose each tensor's config at about `bits` bits, and list its options."""

        def list_options(index: int, encoder: TensorEncoder) -> tuple[list[EncodingOption], float]:
            noises: list[tuple[float, float]] = []

            def measure(fit: Fit) -> float:
                noises.append((self._measure(index, fit), noise_share(fit)))
                return noises[-1][0] or noises[-1][1]

            listed = encoder.options(bits, measure, tries_configs=not self._large)
            at_output = [noise for noise, _ in noises if noise]
            in_weight = [share for _, share in noises if share]
            if in_weight and not at_output:
                self.unreached.add(index)
            return listed, min(at_output or in_weight, default=0.0)

        found = self._each(list_options, range(len(self.sites)), "Measuring tensors")
        self.options = [listed for listed, _ in found]
        self._price_unreached([noise for _, noise in found])

    def _price_unreached(self, noises: Sequence[float]) -> None:
        """Give unreached tensors the others' mean noise per element, and so about as many bits.

        With their measured noise of zero they would get the fewest, yet other data may use them.
        """
        sizes = [site.weight.array.size for site in self.sites]
        reached = [i for i, noise in enumerate(noises) if noise and i not in self.unreached]
        if not reached:
            return
        logs = [math.log(noises[index] / sizes[index]) for index in reached]
        usual = math.exp(statistics.fmean(logs, [sizes[index] for index in reached]))
        for index in self.unreached:
            gain = usual * sizes[index] / noises[index]
            self.options[index] = [replace(o, noise=gain * o.noise) for o in self.options[index]]

    def allocator(self, indices: Sequence[int] | None = None) -> Allocator:
        """Make an allocator for the tensors at `indices`, or for all of them."""
        tensors = self.options if indices is None else [self.options[i] for i in indices]
        return Allocator([[(o.nbytes, o.noise) for o in options] for options in tensors])

    def code(self, picks: Sequence[int]) -> dict[int, Fit]:
        """Code each tensor as picked, and replace its estimated bytes with the real ones."""

        def work(index: int, encoder: TensorEncoder) -> None:
            option = self.options[index][picks[index]]
            assert option.encoding is not None
            fit = encoder.fit(option.encoding)
            self._coded[index] = picks[index], fit
            if option.weight_noise is None:
                self._correct(index, picks[index], fit)

        wanted = [index for index, pick in enumerate(picks) if self.options[index][pick].encoding]
        stale = [i for i in wanted if i not in self._coded or self._coded[i][0] != picks[i]]
        self._each(work, stale, "Coding tensors")
        return {index: self._coded[index][1] for index in wanted}

    def code_in_turn(
        self, picks: Sequence[int], coding: FittedCoding, room: float | None = None
    ) -> tuple[list[int], dict[int, Fit], dict[str, Array]]:
        """Code each tensor as picked, fitted to what the earlier ones give it, and set the biases.

        Fitting changes a tensor's bytes a little. If all must stay within some `room`, those still
        to come are picked anew for what is left.
        """
        picks, waiting = list(picks), list(coding.order)
        others = {index: fit for index, fit in self.code(picks).items() if index not in waiting}
        sizes = {
            i: self.options[i][pick].nbytes for i, pick in enumerate(picks) if i not in waiting
        }

        def code(index: int, values: Array | None, hessian: InputHessian | None) -> Fit | None:
            if room is not None:
                spent = sum(sizes.values())
                for other, pick in zip(
                    waiting, self.allocator(waiting).within(room - spent), strict=True
                ):
                    picks[other] = pick
            option, site = self.options[waiting.pop(0)][picks[index]], self.sites[index]
            sizes[index] = option.nbytes
            if option.encoding is None:
                return None
            hessian = hessian or InputHessian(np.ones(site.view.sizes[:2]))
            fit = TensorEncoder(site, hessian, self._request, values).fit(option.encoding)
            sizes[index] = file_bytes(fit.coded, self._request.archive)
            return fit

        with threadpool_limits(1):  # so that the number of cores does not change the file
            fits, biases = coding.run(others, code)
        return picks, fits, biases

    def _correct(self, index: int, pick: int, fit: Fit) -> None:
        """Replace an estimated option by the real one, and move the estimates around it."""
        options, archive = self.options[index], self._request.archive
        old = options[pick]
        new = EncodingOption.of(old.encoding, fit, old.noise, archive)
        growth = new.nbytes / old.nbytes if archive else 1.0
        for at, other in enumerate(options):
            if other.weight_noise is None:
                options[at] = replace(other, nbytes=other.nbytes * growth)
        options[pick] = new

    def _measure(self, index: int, fit: Fit) -> float:
        if self._evaluator is None or not fit.noise:
            return noise_share(fit)
        # A small tensor causes a small share of the noise in the end, so it needs fewer samples.
        weight = self.sites[index].weight
        effort = math.sqrt(weight.array.size / self._mean_size)
        changed = {weight.name: fit.coded.decode()}
        if self._large:
            return self._evaluator.measure(changed, effort * _LARGE_EFFORT, least=1).noise
        return self._evaluator.measure(changed, effort).noise

    def _each(
        self, work: Callable[[int, TensorEncoder], T], indices: Sequence[int], label: str
    ) -> list[T]:
        place = {self.sites[index].weight.name: index for index in indices}

        def run(site: WeightSite) -> tuple[int, T]:
            encoder = TensorEncoder(site, self._hessians[site], self._request)
            return place[site.weight.name], work(place[site.weight.name], encoder)

        def results() -> Iterator[tuple[int, T]]:
            for group in self._hessians.of([self.sites[index] for index in indices]):
                # The tensors run side by side, so BLAS threads would only get in each other's way.
                with threadpool_limits(1 if self._workers > 1 else None):
                    yield from side_by_side(run, group, self._workers, _scratch)

        done = dict(track(results(), label, len(indices)))
        return [done[index] for index in indices]


def _scratch(site: WeightSite) -> int:
    groups, inputs, outputs = site.view.sizes
    return groups * inputs * (_CODER_BYTES * outputs + _FACTOR_BYTES * inputs * bool(site.uses))
