"""`qanalyze.split`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

import numpy as np

from qanalyze.analysis.codecs.choice import check_decibels, read_specs
from qanalyze.analysis.split import places
from qanalyze.analysis.split.halves import make_halves
from qanalyze.analysis.split.latency import Link, quickest
from qanalyze.analysis.split.result import SplitResult
from qanalyze.analysis.split.study import Study
from qanalyze.analysis.subject import RunOptions, Subject
from qanalyze.codecs.fitting import DEFAULT_QSNR
from qanalyze.data import DataSource
from qanalyze.data.labels import ClassSource, LabelSource, read_classes, read_labels
from qanalyze.errors import OptionError
from qanalyze.graph.load import ModelSource
from qanalyze.graph.names import as_list

CODECS = ("none", "uniform:bits=12", "uniform:bits=8", "png", "codebook:bits=4", "jpeg:quality=90")


def split(
    model: ModelSource,
    data: DataSource = None,
    *,
    codec: str | Sequence[str] | None = None,
    at: str | Sequence[str] | None = None,
    max_cuts: int = places.DEFAULT_MAX_CUTS,
    output: str | Sequence[str] | None = None,
    labels: LabelSource = None,
    classes: ClassSource = None,
    min_qsnr: float = DEFAULT_QSNR,
    bandwidth: float | str | None = None,
    device_slowdown: float | None = None,
    **options: Unpack[RunOptions],
) -> SplitResult:
    """At each cut, send what crosses it through each codec, run the rest, and judge the output.

    `at` picks cuts by tensor, node or glob; with just one, the result has `.head`, `.tail` and
    `.save(folder)`. Otherwise a model with over `max_cuts` cuts is measured at the narrowest.
    With `bandwidth` (megabits a second, or text such as "2MB/s") and `device_slowdown`, the
    quickest cut and codec whose output reaches `min_qsnr` is recommended.
    """
    specs = read_specs(codec or CODECS)
    floor = check_decibels(min_qsnr)
    floor = DEFAULT_QSNR if floor is None else floor
    link = Link.of(bandwidth, device_slowdown)
    if not isinstance(max_cuts, int | np.integer) or max_cuts < 1:
        raise OptionError(f"--max-cuts is {max_cuts!r}. Give a whole number, 1 or more.")
    subject = Subject(model, data, options)
    study = Study(subject, subject.outputs(output), specs, at, max_cuts)
    study.measure(read_labels(labels, subject.data), read_classes(classes))

    rows = study.rows(floor)
    rows = [link.timed(row) for row in rows] if link else rows
    models = halves = None
    notes: list[str] = []
    if at and len(rows) == 1:
        models, halves, notes = make_halves(subject, study.stations[0].cut, study.first)
    common = subject.common(
        [*study.notes(), *notes],
        codec=[spec.text for spec in specs],
        at=as_list(at),
        max_cuts=max_cuts,
        output=as_list(output),
        labels=study.labels and study.labels.origin,
        min_qsnr=floor,
        bandwidth=link and link.megabits,
        device_slowdown=link and link.slowdown,
    )
    common["_inputs"] += study.labels.files if study.labels else ()
    return SplitResult(
        **common,
        samples=subject.data.samples,
        outputs=study.outputs,
        macs=study.macs.total() / subject.data.samples,
        model_ms=study.model_ms,
        accuracy=study.plain.accuracy.share,
        cuts=rows,
        recommended=quickest(rows),
        device_only_ms=link.slowdown * study.model_ms if link else None,
        halves=halves,
        skipped=study.skipped + subject.unreached(),
        _halves=models,
    )
