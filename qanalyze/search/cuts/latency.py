"""Estimating latency over a link, and choosing the quickest cut."""

import math
import numbers
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from qanalyze.errors import OptionError
from qanalyze.results.split import CutRow, CutTrial, Recommendation

DEFAULT_SLOWDOWN = 10.0
_RATE = re.compile(
    r"(\d+\.?\d*(?:e[+-]?\d{1,2})?|\.\d+) *([kKmMgG]?)(?:(B|[bB]yte|b|[bB]it)s?(?:ps|/s)?)?"
)


@dataclass(frozen=True)
class Link:
    """A device, and its connection to a server that is as quick as this machine."""

    megabits: float
    """The bandwidth, in megabits a second."""
    slowdown: float

    @classmethod
    def of(cls, bandwidth: float | str | None, slowdown: float | None) -> Self | None:
        """The link that the flags describe, if they describe one."""
        if bandwidth is None:
            if slowdown is not None:
                raise OptionError("--device-slowdown needs --bandwidth, as in --bandwidth 10Mbps.")
            return None
        slowdown = DEFAULT_SLOWDOWN if slowdown is None else slowdown
        if not isinstance(slowdown, numbers.Real) or not 0 < float(slowdown) < math.inf:
            raise OptionError(
                f"--device-slowdown is {slowdown!r}. Give how many times slower than this machine "
                "the device is, such as 10."
            )
        return cls(_megabits(bandwidth), float(slowdown))

    def timed(self, cut: CutRow) -> CutRow:
        """`cut` with the latency of each of its trials."""
        return replace(cut, codecs=[self._timed(cut, trial) for trial in cut.codecs])

    def _timed(self, cut: CutRow, trial: CutTrial) -> CutTrial:
        if trial.bytes is None or trial.encode_ms is None or trial.decode_ms is None:
            return trial
        transfer = 8 * trial.bytes / (1000 * self.megabits)
        device = self.slowdown * (cut.device_ms + trial.encode_ms)
        latency = device + transfer + trial.decode_ms + cut.server_ms
        return replace(trial, transfer_ms=transfer, latency_ms=latency)


def _megabits(bandwidth: float | str) -> float:
    found = _RATE.fullmatch(str(bandwidth).strip())
    if found is None or not float(found[1]):
        raise OptionError(
            f"--bandwidth is {bandwidth!r}. Give megabits a second, or a rate such as 500kbps, "
            "10Mbps or 2MB/s."
        )
    amount, prefix, unit = float(found[1]), found[2].lower(), found[3] or ""
    scale = {"k": 1e-3, "m": 1.0, "g": 1e3, "": 1e-6 if unit else 1.0}[prefix]
    return amount * scale * (8 if unit in ("B", "Byte", "byte") else 1)


def quickest(cuts: Sequence[CutRow]) -> Recommendation | None:
    """The acceptable trial with the least latency."""
    choices = [
        Recommendation(name=cut.name, codec=trial.codec, latency_ms=trial.latency_ms)
        for cut in cuts
        for trial in cut.codecs
        if trial.acceptable and trial.latency_ms is not None
    ]
    return min(choices, key=lambda choice: choice.latency_ms, default=None)
