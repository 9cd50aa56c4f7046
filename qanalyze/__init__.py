"""Find, explain and repair quantization error in ONNX models, and compress their weights.

Only the names in `__all__`, `qanalyze.codecs` and `qanalyze.steps` are public. numpy, onnx and
onnxruntime are imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from qanalyze.commands.analyzer import Analyzer
from qanalyze.commands.functions import (
    bench,
    check,
    compare,
    compare_codecs,
    compress_weights,
    decompress,
    diff,
    dump,
    inspect,
    load_result,
    merge,
    quantize,
    ranges,
    sensitivity,
    split,
    stats,
    tune,
    validate,
)
from qanalyze.commands.record import record
from qanalyze.commands.replay import replay
from qanalyze.errors import QAnalyzeError
from qanalyze.version import __version__

__all__ = [
    "Analyzer",
    "QAnalyzeError",
    "__version__",
    "bench",
    "check",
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
    "record",
    "replay",
    "sensitivity",
    "split",
    "stats",
    "tune",
    "validate",
]

if not TYPE_CHECKING:  # a type checker should still notice a misspelt name

    def __getattr__(name):
        if name not in ("codecs", "steps"):
            raise AttributeError(f"module 'qanalyze' has no attribute {name!r}")
        return import_module(f"qanalyze.{name}")


def __dir__() -> list[str]:
    return [*__all__, "codecs", "steps"]
