"""What the tuned model must reach."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

from qanalyze.errors import OptionError
from qanalyze.results.tune import Quality


@dataclass(frozen=True)
class QualityTarget:
    """Every limit that is given must hold."""

    min_output_qsnr: float | None = None
    min_cos: float | None = None
    max_drop: float | None = None
    good: bool = False
    """The verdict must be good. A search sets `min_output_qsnr` to about what that takes."""

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """From the options of `tune`. Without a limit, the target is a good verdict."""
        limits = [options[key] for key in ("min_output_qsnr", "min_cos", "max_drop")]
        return cls(good=True) if all(x is None for x in limits) else cls(*limits)

    def __post_init__(self) -> None:
        given = {key: x for key, x in vars(self).items() if x is not None and key != "good"}
        for key, limit in given.items():
            if isinstance(limit, bool) or not isinstance(limit, Real) or not math.isfinite(limit):
                raise OptionError(
                    f"--{key.replace('_', '-')} must be a finite number, not {limit!r}."
                )
        if not -1 <= (self.min_cos or 0) < 1:
            raise OptionError(f"--min-cos is below 1, such as 0.999, not {self.min_cos!r}.")

    def met(self, quality: Quality) -> bool:
        """Whether these figures meet it. One that is missing does not."""
        return self.shortfall(quality) <= 0 and self._drop_holds(quality.drop)

    def shortfall(self, quality: Quality) -> float:
        """The dB by which the noise must fall for QSNR and cosine; negative if there is room."""
        gaps = [-math.inf]
        if self.min_output_qsnr is not None:
            qsnr = quality.worst_qsnr
            gaps.append(math.inf if qsnr is None else self.min_output_qsnr - qsnr)
        if self.min_cos is not None and (quality.cos is None or quality.cos < 1):
            ratio = math.inf if quality.cos is None else (1 - quality.cos) / (1 - self.min_cos)
            gaps.append(10 * math.log10(ratio))
        return max(gaps)

    def _drop_holds(self, drop: float | None) -> bool:
        if self.max_drop is None or drop is None:
            return self.max_drop is None
        return drop <= self.max_drop or math.isclose(drop, self.max_drop, rel_tol=1e-12)
