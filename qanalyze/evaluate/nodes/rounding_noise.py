"""Whether the difference between two runs of a node is more than rounding explains.

A quantized output may be a step off, as kernels round in different ways. A float output may lose
what float16 loses. Where the device has not saved a tensor that the node reads, that tensor may be
a step off too, so the caller measures how far this moves the output: the `slack`.
"""

from dataclasses import dataclass

import numpy as np

from qanalyze.data.fit import is_float
from qanalyze.evaluate.nodes.tensor_pair import sentinels_in
from qanalyze.metrics.figures import Array, qsnr_of

_FLOAT_DB = 35.0
"""The least QSNR of a float node. Float16 and bfloat16 give 45 dB or more."""
_SELF_QUANTIZED_DB = 15.0
"""The same on a device that has quantized the node by scales and weights that we do not know."""
_PEAK_SHARE = 0.1
"""No value of a float node may be off by this share of the tensor's largest."""
_RARE_SHARE, _RARE_COUNT = 0.005, 2
"""This share of the values, or this count, may be two steps off. That happens where a kernel
approximates a function and also rounds a tie the other way."""
_SLACK_MARGIN = 2.0
"""The slack comes from one random draw, and the device's rounding may move the output further."""
_LEFT_BY_FACTOR = 0.05
"""A factor explains an error if it leaves no more than this share of the squared error."""
_BYTE_LEVELS = 256
_MASKED = -1000.0


@dataclass
class RoundingNoise:
    """The evidence about one node, over all the runs."""

    steps: float | None = None
    """The largest error, in steps of the output's scale."""
    looks_quantized: bool = False
    """The model computes it in float, but the device's values have at most 8 bits."""
    _beyond: int = 0
    _count: int = 0
    _is_far: bool = False
    _has_spike: bool = False
    _signal: float = 0.0
    _product: float = 0.0
    _energy: float = 0.0
    _unexplained: float = 0.0

    def add(self, expected: Array, found: Array, shaken: Array | None, step: float | None) -> None:
        """Add one run. `shaken` is `expected` with the unsaved tensors before it a step off."""
        if not is_float(expected.dtype):
            is_firm = shaken is None or np.array_equal(shaken, expected)
            self._is_far |= is_firm and not np.array_equal(expected, found)
            return
        kept = np.isfinite(expected)
        if sentinels_in([expected]):  # a device may mask with any value that is low enough
            kept &= (expected > _MASKED) | ~(found < _MASKED)
        x, y = (np.asarray(values, np.float64)[kept] for values in (expected, found))
        if not np.isfinite(y).all():
            self._is_far = True
        elif x.size:
            moved = np.zeros(1) if shaken is None else np.nan_to_num(shaken[kept] - x)
            self._add(x, y, _SLACK_MARGIN * np.abs(moved), step)

    def _add(self, x: Array, y: Array, slack: Array, step: float | None) -> None:
        error = np.abs(x - y)
        self._signal += float(x @ x)
        self._product += float(x @ y)
        self._energy += float(y @ y)
        if step:
            self.steps = max(self.steps or 0.0, round(float(error.max()) / step, 2))
            excess = (error - slack.max()) / step
            self._count += error.size
            self._beyond += int(np.count_nonzero(excess > 1.5))
            self._is_far |= bool(excess.max() > 2.5 or _rms(error) > 1.5 * step + _rms(slack))
            return
        self._unexplained += float(error @ error) - x.size * _rms(slack) ** 2
        self._has_spike |= bool(error.max() - slack.max() > _PEAK_SHARE * np.abs(x).max())
        if not self.looks_quantized and error.any() and x.size > _BYTE_LEVELS:
            levels = len(np.unique(y))
            self.looks_quantized = 2 < levels <= _BYTE_LEVELS and len(np.unique(x)) > 2 * levels

    @property
    def factor(self) -> float | None:
        """The device's values over the expected ones, if one such factor explains the error."""
        if not self._signal:
            return None
        factor = self._product / self._signal
        error = self._signal - 2 * self._product + self._energy
        left = self._energy - factor * self._product
        return factor if factor and left < _LEFT_BY_FACTOR * error else None

    def is_wrong(self, device_quantizes: bool = False) -> bool:
        """With `device_quantizes`, float nodes get the allowance of 8 bits."""
        if self._is_far or self._beyond > max(_RARE_COUNT, _RARE_SHARE * self._count):
            return True
        if self._unexplained <= 0:
            return False
        qsnr = qsnr_of(self._signal, self._unexplained)
        if device_quantizes:
            return qsnr < _SELF_QUANTIZED_DB
        return qsnr < _FLOAT_DB or self._has_spike


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
