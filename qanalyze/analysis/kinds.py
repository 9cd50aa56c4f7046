"""The kinds of result, and reading a saved one."""

from __future__ import annotations

from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from qanalyze.analysis.result import SCHEMA, Result
from qanalyze.errors import FormatError, suggest
from qanalyze.files import PathLike
from qanalyze.records import from_plain, read_json

KINDS = {
    "schemes": "stats:SchemesResult",
    "quantize": "quantize:QuantizeResult",
    "stats": "measure.result:StatsResult",
    "compare": "measure.result:StatsResult",
    "ranges": "ranges.result:RangesResult",
    "sensitivity": "sensitivity.result:SensitivityResult",
    "tune": "tune.result:TuneResult",
    "inspect": "inspect.result:InspectResult",
    "validate": "validate.result:ValidateResult",
    "dump": "dump:DumpResult",
    "diff": "diff:DiffResult",
    "compress-weights": "compress.result:CompressResult",
    "decompress": "compress.result:DecompressResult",
    "codecs": "codecs.result:CodecsResult",
    "split": "split.result:SplitResult",
}
"""Each kind's class, as module:name under `qanalyze.analysis`."""


def load_result(path: PathLike) -> Any:
    """Read a result that `to_json` or `--json` saved. It renders without its model."""
    data = read_json(path, "result")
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
    module, name = KINDS[kind].split(":")
    record: type[Result] = getattr(import_module(f"qanalyze.analysis.{module}"), name)
    result = from_plain(record, data, f"the result {path}", strict=False)
    return replace(result, _inputs=(Path(path),))
