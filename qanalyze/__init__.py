"""Find, explain and repair quantization error in ONNX models, and compress their weights.

Only the names in `__all__`, and `qanalyze.codecs`, are public. Each is imported on first use.
"""

import gc
from importlib import import_module
from typing import TYPE_CHECKING, Any

from qanalyze.errors import QAnalyzeError
from qanalyze.version import __version__

if TYPE_CHECKING:
    from qanalyze.analysis.codecs.compare import compare_codecs
    from qanalyze.analysis.compare.run import compare
    from qanalyze.analysis.compress.restore import decompress
    from qanalyze.analysis.compress.run import compress_weights
    from qanalyze.analysis.diff import diff
    from qanalyze.analysis.dump import dump
    from qanalyze.analysis.inspect.run import inspect
    from qanalyze.analysis.kinds import load_result
    from qanalyze.analysis.merge import merge
    from qanalyze.analysis.quantize import quantize
    from qanalyze.analysis.ranges.survey import ranges
    from qanalyze.analysis.sensitivity.run import sensitivity
    from qanalyze.analysis.split.command import split
    from qanalyze.analysis.stats import stats
    from qanalyze.analysis.tune.run import tune
    from qanalyze.analysis.validate.run import validate

_HOMES = {
    "stats": "stats",
    "quantize": "quantize",
    "compare": "compare.run",
    "merge": "merge",
    "load_result": "kinds",
    "compress_weights": "compress.run",
    "decompress": "compress.restore",
    "compare_codecs": "codecs.compare",
    "split": "split.command",
    "ranges": "ranges.survey",
    "sensitivity": "sensitivity.run",
    "tune": "tune.run",
    "validate": "validate.run",
    "dump": "dump",
    "diff": "diff",
    "inspect": "inspect.run",
}

__all__ = [
    "QAnalyzeError",
    "__version__",
    "compare",
    "compare_codecs",
    "compress_weights",
    "decompress",
    "diff",
    "dump",
    "inspect",
    "load_result",
    "merge",
    "quantize",
    "ranges",
    "sensitivity",
    "split",
    "stats",
    "tune",
    "validate",
]


def _load(name: str) -> Any:
    if name == "codecs":
        return import_module("qanalyze.codecs")
    if name not in _HOMES:
        raise AttributeError(f"module 'qanalyze' has no attribute {name!r}")
    collecting = gc.isenabled()
    gc.disable()  # imports make no garbage, and looking for it takes a sixth of their time
    try:
        return getattr(import_module(f"qanalyze.analysis.{_HOMES[name]}"), name)
    finally:
        if collecting:
            gc.enable()


if not TYPE_CHECKING:  # a type checker should still notice a misspelt name
    __getattr__ = _load


def __dir__() -> list[str]:
    return [*__all__, "codecs"]
