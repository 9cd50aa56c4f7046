"""The `compare` function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from qanalyze.analysis.compare.candidate import describe
from qanalyze.analysis.compare.pairing import pair
from qanalyze.analysis.measure.options import MeasureOptions
from qanalyze.analysis.measure.result import StatsResult
from qanalyze.analysis.measure.run import measure
from qanalyze.analysis.subject import RunOptions, Subject
from qanalyze.data import DataSource
from qanalyze.files import PathLike
from qanalyze.graph.load import ModelSource
from qanalyze.rewrite.matching.hints import read_hints


def compare(
    model: ModelSource,
    other: ModelSource,
    data: DataSource = None,
    *,
    match: PathLike | Mapping[str, str | None] | None = None,
    output: str | Sequence[str] | None = None,
    fail_below: float | None = None,
    limit: int | None = None,
    local: bool = True,
    no_local: bool = False,
    quant_compare: bool = False,
    acc_bits: int | None = None,
    shard: str | tuple[int, int] | None = None,
    **options: Unpack[RunOptions],
) -> StatsResult:
    """Measure each node's error in `other`, which any tool made from the float `model`.

    The keywords are the flags of `qanalyze compare`. `match` is a match file, or its pairs.
    """
    how = MeasureOptions(
        output=output,
        fail_below=fail_below,
        limit=limit,
        local=local and not no_local,
        quant_compare=quant_compare,
        acc_bits=acc_bits,
        shard=shard,
    )
    hints = read_hints(match)
    subject = Subject(model, data, options)
    pairing = pair(subject, other, hints)
    found = describe(subject, pairing, subject.outputs(output))
    result = measure(subject, found.candidate, how, other=pairing.loaded.name, match=hints or None)
    files = () if match is None or isinstance(match, Mapping) else (Path(match),)
    return replace(
        result,
        kind="compare",
        coverage=found.coverage,
        recipe=found.recipe,
        _inputs=(*result._inputs, *pairing.loaded.files, *files),
    )
