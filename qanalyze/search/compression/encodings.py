"""One tensor's options under a budget.

1. Choose GPTQ's damping and the share of outliers by the error at the layer's output.
2. Code the tensor with a few configs (channel scales, outliers) at about the budget's mean width,
   and run the model with each. Keep the one with the fewest bits at equal noise.
3. Estimate that config's bytes and noise at every other width, from some output channels.

Staying in float is always an option, and so is a plain codebook for a tiny or sparse tensor.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Self

import numpy as np

from qanalyze.algorithms.codebooks import CodebookConfig, CodebookEncoder, WeightMatrix
from qanalyze.calibration.hessians import InputHessian
from qanalyze.codecs.coded import Coded, peak, signal_and_noise, suits_half
from qanalyze.codecs.fitting import COMMON_SHARE, Fit, Fitter
from qanalyze.metrics.figures import Array
from qanalyze.rewrite.packed.decoder import PART_ELEMENTS
from qanalyze.rewrite.packed.model import decoder_bytes
from qanalyze.rewrite.packed.planes import RADICES, Joining
from qanalyze.search.compression.choice import file_bytes
from qanalyze.search.compression.request import CompressionRequest
from qanalyze.search.compression.weights import WeightSite

_DAMPINGS = (None, 0.03, 0.2)
_TABLE_DAMPING = 1.0
_OUTLIER_SHARES = (0.0, 0.001, 0.004)
_UNIFORM_LEVELS = tuple(2 ** (step / 4) for step in range(1, 27))
_LEAST_ELEMENTS = 256  # A tensor with fewer elements cannot pay for scales or outliers.
# A tensor with fewer elements gets only whole bits, as each further radix costs a look-up table.
_LEAST_HALF_BITS = 1 << 14
_LEAST_PATH = 32  # the fewest output channels that a trellis runs along
_LEAST_TRELLIS = 1 << 13  # the fewest elements that pay for a trellis's decoding nodes
_SAFE_PEAK = 1e12  # with values up to this, sums of squares stay within float32
_FEW_LEVELS = 256
_SPARSE_SHARE = 0.2


@dataclass(frozen=True)
class Encoding:
    """The settings from which a tensor can be coded again."""

    config: CodebookConfig | None
    """None stands for a plain codebook, dense or sparse."""
    levels: float


@dataclass(frozen=True)
class EncodingOption:
    """One way to store a tensor."""

    encoding: Encoding | None
    """None leaves it in float."""
    nbytes: float
    noise: float
    """What it adds to the output's noise, as a share of the signal."""
    weight_noise: float | None = None
    """The tensor's squared error over its squared values. None for an estimated option."""

    @classmethod
    def of(cls, encoding: Encoding | None, fit: Fit, noise: float, archive: bool) -> Self:
        """The option of a tensor that was really coded."""
        return cls(encoding, file_bytes(fit.coded, archive), noise, noise_share(fit))


NoiseMeasure = Callable[[Fit], float]
"""The noise that a coded tensor causes."""


class TensorEncoder:
    """Codes one tensor while the Hessian of its inputs is in memory."""

    def __init__(
        self,
        site: WeightSite,
        hessian: InputHessian,
        request: CompressionRequest,
        fitted: Array | None = None,
    ) -> None:
        """`fitted`, if given, has the values to code in place of the tensor's own."""
        self._fitted = fitted
        self._site, self._hessian, self._request = site, hessian, request
        self._array, self._options = site.weight.array, request.fit
        self._option = partial(EncodingOption.of, archive=request.archive)
        if request.free_tables and suits_half(self._array):
            self._options = replace(request.fit, table_bits=16)
        self._feedback = lru_cache(2)(self._layer.feedback)
        self._encoder = lru_cache(1)(
            lambda config: CodebookEncoder(self._layer, config, self._feedback(config.damping))
        )

    def fit(self, encoding: Encoding) -> Fit:
        """Code the tensor, and measure it against the original."""
        if encoding.config is None:
            return self._fitter.at_bits(round(math.log2(encoding.levels)))
        coded = self._encoder(encoding.config).encode(encoding.levels, self._array.dtype)
        return Fit(coded, *signal_and_noise(self._array, coded.decode()))

    def options(
        self, bits: float, measure: NoiseMeasure, *, tries_configs: bool
    ) -> list[EncodingOption]:
        """List the options: float, and every width of the config that is best at about `bits` bits.

        Without `tries_configs`, only the one with channel scales is measured.
        """
        found = [EncodingOption(None, self._array.nbytes, 0.0, 0.0)]
        plain_only = (
            self._options.sparse == "always"
            or self._array.size < _LEAST_ELEMENTS
            or not 1 / _SAFE_PEAK < peak(self._array) < _SAFE_PEAK
        )
        if plain_only or self._suits_plain():
            found += self._plain_options(bits, measure)
        return found if plain_only else found + self._hessian_options(bits, measure, tries_configs)

    def _suits_plain(self) -> bool:
        """Whether it is sparse, or has few levels that scales and feedback would only blur."""
        sample = self._layer.values.reshape(-1)[:: self._array.size // 4096 | 1]
        counts = np.unique(sample, return_counts=True)[1]
        return bool(counts.size <= _FEW_LEVELS or counts.max() > _SPARSE_SHARE * sample.size)

    def _plain_options(self, bits: float, measure: NoiseMeasure) -> list[EncodingOption]:
        options, gain, nearest = [], 0.0, math.inf
        for width in range(8, 0, -1):
            encoding = Encoding(None, 2**width)
            fit = self.fit(encoding)
            options.append(self._option(encoding, fit, fit.noise))
            if fit.noise and abs(width - bits) < nearest:
                nearest, measured = abs(width - bits), fit
        if nearest < math.inf:
            gain = measure(measured) / measured.noise
        return [replace(option, noise=gain * option.noise) for option in options]

    def _hessian_options(
        self, bits: float, measure: NoiseMeasure, tries_configs: bool
    ) -> list[EncodingOption]:
        levels = min(self._level_counts(self._base), key=lambda count: abs(math.log2(count) - bits))
        trials = {}
        for config in self._configs(levels, tries_configs):
            fit = self.fit(encoding := Encoding(config, levels))
            trials[config] = self._option(encoding, fit, measure(fit))
        config, best = min(trials.items(), key=lambda t: self._score(t[1].nbytes, t[1].noise))
        estimates = {count: self._estimate(config, count) for count in self._level_counts(config)}
        size, error = estimates.pop(levels)
        extra, gain = best.nbytes - size, best.noise / (error or 1)
        others = [
            EncodingOption(Encoding(config, count), max(nbytes + extra, 1), gain * noise)
            for count, (nbytes, noise) in estimates.items()
        ]
        return [best, *others, *self._widest(best, config)]

    def _widest(self, best: EncodingOption, config: CodebookConfig) -> Iterator[EncodingOption]:
        """Add an 8-bit codebook as an option, as equal steps run out of indices before 8 bits."""
        if config.uniform and best.weight_noise:
            encoding = Encoding(replace(config, uniform=False, outlier_share=0.001), RADICES[-1])
            fit = self.fit(encoding)
            noise = best.noise * noise_share(fit) / best.weight_noise
            yield self._option(encoding, fit, noise)

    def _configs(self, levels: float, several: bool) -> list[CodebookConfig]:
        """The configs to measure at the model's output.

        Their damping and their share of outliers are chosen first, by the error at the layer's
        output.
        """

        def best(*configs: CodebookConfig) -> CodebookConfig:
            return min(configs, key=lambda config: self._score(*self._estimate(config, levels)))

        config = self._base
        judges = self._hessian.examples is not None and not self._site.is_table
        if judges and self._hessian.covariance is not None:
            config = best(*(replace(config, damping=damping) for damping in _DAMPINGS))
        if not several:
            return [replace(config, in_scales=not config.uniform, out_scales=True)]
        if config.uniform:
            return [config, replace(config, out_scales=True), replace(config, in_scales=True)]
        plain, scaled = (
            best(*(replace(family, outlier_share=share) for share in _OUTLIER_SHARES))
            for family in (config, replace(config, in_scales=True, out_scales=True))
        )
        return [plain, scaled, replace(scaled, in_scales=False)]

    @cached_property
    def _base(self) -> CodebookConfig:
        known = self._hessian.covariance is not None
        damping = _TABLE_DAMPING if self._site.is_table else _DAMPINGS[-1]
        uniform = self._request.archive
        trellis = (
            self._site.view.sizes[2] >= _LEAST_PATH
            and _LEAST_TRELLIS <= self._array.size <= PART_ELEMENTS
            and not self._layer.keeps_zeros
        )
        share = 0 if uniform else 0.001
        return CodebookConfig(damping if known else None, share, uniform=uniform, trellis=trellis)

    def _level_counts(self, config: CodebookConfig) -> list[float]:
        if config.uniform:
            return list(_UNIFORM_LEVELS)
        counts = [n for n in RADICES if not config.has_trellis(n)]
        counts += [2 * n for n in (1, *RADICES) if config.has_trellis(2 * n)]
        counts = [n for n in counts if self._array.size >= _LEAST_HALF_BITS or n.bit_count() == 1]
        return sorted(counts)

    def _estimate(self, config: CodebookConfig, levels: float) -> tuple[float, float]:
        """The bytes, without the decoder's, and the error at the layer's output."""
        trial = self._encoder(config).trial(levels)
        trellis, bits = config.has_trellis(levels), trial.index_bits
        if not config.uniform:
            bits = Joining.at(int(levels), trellis).index_bits + trellis
        nodes = decoder_bytes(4, False) if config.outlier_share else 0
        return self._array.size * bits / 8 + trial.other_bytes + nodes, trial.error

    def _score(self, nbytes: float, noise: float) -> float:
        """The bits per weight at equal noise, given that one more bit quarters the noise."""
        return 8 * nbytes / self._array.size + math.log2(noise or 1e-300) / 2

    @cached_property
    def _fitter(self) -> Fitter:
        overhead = None if self._request.archive else decoder_bytes
        return Fitter(self._array, self._options, overhead)

    @cached_property
    def _layer(self) -> WeightMatrix:
        options = self._options
        values: Array = np.asarray(self._array, np.float32)
        if options.threshold:
            values = np.where(np.abs(values) < options.threshold, np.float32(0), values)
        zeros = values.size - np.count_nonzero(values)
        pruned = bool(zeros >= (1 if options.threshold else COMMON_SHARE * values.size))
        if self._fitted is not None:
            values = np.where(values == 0, values, self._fitted) if pruned else self._fitted
        return WeightMatrix(values, self._site.view, self._hessian, options.table_bits, pruned)


def noise_share(fit: Fit) -> float:
    """The squared error of a tensor over its squared values."""
    return fit.noise / fit.signal if fit.signal else 0.0


def method_of(encoding: Encoding, coded: Coded) -> tuple[str, ...]:
    """What a tensor's coding uses, in words."""
    config = encoding.config or CodebookConfig()
    parts = {
        "equal steps" if config.uniform else "k-means": True,
        "trellis": coded.trellis is not None,
        "error feedback": config.damping is not None,
        "channel scales": bool(coded.scales),
        "outliers": bool(coded.outliers),
    }
    return tuple(word for word, used in parts.items() if used)
