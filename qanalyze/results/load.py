"""The kinds of result, and reading a saved one."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from qanalyze.errors import FormatError, suggest
from qanalyze.files import PathLike
from qanalyze.records import from_plain, read_json
from qanalyze.results.base import SCHEMA, Result
from qanalyze.results.bench import BenchResult
from qanalyze.results.check import CheckResult
from qanalyze.results.codecs import CodecsResult
from qanalyze.results.compress import CompressResult, DecompressResult
from qanalyze.results.diff import DiffResult
from qanalyze.results.dump import DumpResult
from qanalyze.results.inspect import InspectResult
from qanalyze.results.parts import PartsResult
from qanalyze.results.quantize import QuantizeResult
from qanalyze.results.ranges import RangesResult
from qanalyze.results.replay import ReplayResult
from qanalyze.results.schemes import SchemesResult
from qanalyze.results.sensitivity import SensitivityResult
from qanalyze.results.split import SplitResult
from qanalyze.results.stats import StatsResult
from qanalyze.results.tune import TuneResult
from qanalyze.results.validate import ValidateResult
from qanalyze.results.variants import VariantsResult

KINDS: dict[str, type[Result]] = {
    "schemes": SchemesResult,
    "quantize": QuantizeResult,
    "stats": StatsResult,
    "compare": StatsResult,
    "parts": PartsResult,
    "variants": VariantsResult,
    "ranges": RangesResult,
    "sensitivity": SensitivityResult,
    "tune": TuneResult,
    "bench": BenchResult,
    "check": CheckResult,
    "inspect": InspectResult,
    "validate": ValidateResult,
    "dump": DumpResult,
    "diff": DiffResult,
    "compress-weights": CompressResult,
    "decompress": DecompressResult,
    "codecs": CodecsResult,
    "split": SplitResult,
    "replay": ReplayResult,
}


def read_result(path: PathLike) -> Any:
    """Read a result that `to_json` or `--json` saved. It renders without its model."""
    return _from_record(read_json(path, "result"), path)


def _from_record(data: Any, path: PathLike) -> Any:
    if not isinstance(data, dict) or "kind" not in data or "schema" not in data:
        raise FormatError(f"{path} is not a qanalyze result. Save one with --json FILE.")
    if type(data["schema"]) is not int or data["schema"] != SCHEMA:
        raise FormatError(
            f"{path} has schema {data['schema']!r:.20}, but this qanalyze reads schema {SCHEMA}. "
            "Upgrade qanalyze."
        )
    kind = str(data["kind"])
    if kind not in KINDS:
        raise FormatError(f"{path} is of the unknown kind {kind!r:.40}. {suggest(kind, KINDS)}")
    result = from_plain(KINDS[kind], data, f"the result {path}", strict=False)
    if isinstance(result, PartsResult):
        inner = {name: _from_record(part, path) for name, part in result.results.items()}
        result = replace(result, results=inner)
    return replace(result, _inputs=(Path(path),))
