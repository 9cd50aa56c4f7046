"""The figures of a model that was tried, in words."""

import math

from qanalyze.findings.ranking import OptionRanking
from qanalyze.results.findings import FixOption
from qanalyze.results.verdict import AS_FAST


def figures(option: FixOption, ranking: OptionRanking) -> str:
    """Such as "good: 98.9% of top-1 answers kept, +6.2 dB, 5.8 MB, 1.3× as fast as float"."""
    gain, verdict, parts = ranking.gain(option), option.verdict, []
    if verdict is not None and verdict.headline is not None:
        grade = "" if verdict.grade == "unknown" else f"{verdict.grade}: "
        parts.append(grade + verdict.headline.phrase)
    if math.isfinite(gain):
        parts.append(f"{gain:+z.1f} dB")
    elif option.qsnr is not None:
        parts.append("exact" if option.qsnr == math.inf else f"{option.qsnr:.1f} dB")
    if (size := option.bytes_after) is not None:
        parts.append(f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB")
    if option.speedup is not None:
        parts.append(_speed(option.speedup))
    return ", ".join(parts)


def _speed(speedup: float) -> str:
    if speedup < AS_FAST:
        return f"{speedup:.2f}× the float speed"
    return "as fast as float" if speedup < 1 / AS_FAST else f"{speedup:.1f}× as fast as float"
