"""Each command as a function: one use of an `Analyzer`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Unpack, cast

from qanalyze.commands.analyzer import Analyzer, SingleUseAnalyzer
from qanalyze.commands.declare import with_keywords
from qanalyze.commands.options import (
    CodecsOptions,
    CompareOptions,
    CompressOptions,
    DumpOptions,
    QuantizeOptions,
    QuantOptions,
    RangesOptions,
    SensitivityOptions,
    SplitOptions,
    StatsOptions,
    TuneOptions,
    ValidateOptions,
)
from qanalyze.files import PathLike

if TYPE_CHECKING:
    from qanalyze.data import DataSource
    from qanalyze.graph.load import ModelSource
    from qanalyze.results.codecs import CodecsResult
    from qanalyze.results.compress import CompressResult, DecompressResult
    from qanalyze.results.dump import DumpResult
    from qanalyze.results.inspect import InspectResult
    from qanalyze.results.quantize import QuantizeResult
    from qanalyze.results.ranges import RangesResult
    from qanalyze.results.sensitivity import SensitivityResult
    from qanalyze.results.split import SplitResult
    from qanalyze.results.stats import StatsResult
    from qanalyze.results.tune import TuneResult
    from qanalyze.results.validate import ValidateResult
    from qanalyze.search.codecs.tensors import TensorSource


@with_keywords(StatsOptions)
def stats(model: ModelSource, data: DataSource = None, **options: Unpack[StatsOptions]) -> Any:
    """Quantize a float model, and measure each node's error on `data`.

    A list of several schemes gives a result that holds one result for each.
    """
    return SingleUseAnalyzer(model, data).stats(**options)


@with_keywords(QuantizeOptions)
def quantize(
    model: ModelSource, data: DataSource = None, **options: Unpack[QuantizeOptions]
) -> QuantizeResult:
    """Quantize a float model. The result has `.model` and `.save(path)`.

    A complete `recipe` needs no data.
    """
    return SingleUseAnalyzer(model, data).quantize(**options)


@with_keywords(CompareOptions)
def compare(
    model: ModelSource,
    other: ModelSource,
    data: DataSource = None,
    **options: Unpack[CompareOptions],
) -> StatsResult:
    """Measure each node's error in `other`, which any tool made from the float `model`."""
    return SingleUseAnalyzer(model, data).compare(other, **options)


@with_keywords(QuantOptions)
def inspect(
    model: ModelSource,
    data: DataSource,
    node: str,
    *,
    other: ModelSource | None = None,
    **options: Unpack[QuantOptions],
) -> InspectResult:
    """Fetch one node's float and quantized tensors: its output, and the inputs that it reads.

    `node` names a row of `stats`, a node fused into one, or its tensor. The model is quantized by
    the keywords, unless `other` is a quantized model, as in `compare`.
    """
    return SingleUseAnalyzer(model, data).inspect(node, other=other, **options)


@with_keywords(SensitivityOptions)
def sensitivity(
    model: ModelSource, data: DataSource = None, **options: Unpack[SensitivityOptions]
) -> SensitivityResult:
    """Measure the output with each node alone quantized, and with each node alone in float."""
    return SingleUseAnalyzer(model, data).sensitivity(**options)


@with_keywords(TuneOptions)
def tune(model: ModelSource, data: DataSource = None, **options: Unpack[TuneOptions]) -> TuneResult:
    """Find the cheapest quantized model that meets a target. See `.target_met` on the result.

    The result has `.model`, `.save(path)` and `.recipe`. An interrupt ends the search, and the
    best model so far is returned.
    """
    return SingleUseAnalyzer(model, data).tune(**options)


@with_keywords(ValidateOptions)
def validate(
    model: ModelSource,
    other: ModelSource | DataSource = None,
    data: DataSource = None,
    **options: Unpack[ValidateOptions],
) -> ValidateResult:
    """Score the float `model` beside `other`, or beside its own form under a scheme or recipe.

    Call it as `validate(model, data)` or `validate(model, other, data)`. A `metric` function is
    called as `metric(labels, outputs)` on all samples, and higher is better.
    """
    if data is None and not _is_model(other):
        other, data = None, other
    return SingleUseAnalyzer(model, data).validate(cast(Any, other), **options)


@with_keywords(RangesOptions)
def ranges(
    model: ModelSource, data: DataSource = None, **options: Unpack[RangesOptions]
) -> RangesResult:
    """Describe the values of each float weight and activation.

    `scheme`, `calibrator` and `percentile` set only the quantizer's range that each row shows.
    """
    return SingleUseAnalyzer(model, data).ranges(**options)


@with_keywords(DumpOptions)
def dump(
    model: ModelSource,
    data: DataSource = None,
    out: PathLike | None = None,
    **options: Unpack[DumpOptions],
) -> DumpResult:
    """Write tensors to the .npz file `out`, under the float model's names.

    The run is quantized if `scheme`, `recipe` or another quantization keyword is given.
    """
    return SingleUseAnalyzer(model, data).dump(out, **options)


@with_keywords(CompressOptions)
def compress_weights(
    model: ModelSource, data: DataSource = None, **options: Unpack[CompressOptions]
) -> CompressResult:
    """Store a model's weights as k-means codebooks, in standard ONNX or in a .qnz archive.

    Each tensor follows a rule: `min_qsnr`, `bits` or `auto`. Or give a budget for the whole model,
    `max_size` or `min_output_qsnr`, and the bits go where `data` shows that they matter. Nothing
    is written until `.save(path)`.
    """
    return SingleUseAnalyzer(model, data).compress_weights(**options)


@with_keywords(SplitOptions)
def split(
    model: ModelSource, data: DataSource = None, **options: Unpack[SplitOptions]
) -> SplitResult:
    """At each cut, send what crosses it through each codec, run the rest, and judge the output.

    With just one cut in `at`, the result has `.head`, `.tail` and `.save(folder)`. With
    `bandwidth`, the quickest cut and codec whose output reaches `min_qsnr` is recommended.
    """
    return SingleUseAnalyzer(model, data).split(**options)


@with_keywords(CodecsOptions)
def compare_codecs(source: TensorSource, **options: Unpack[CodecsOptions]) -> CodecsResult:
    """Encode each tensor with each codec, and report real bytes, error and time.

    `source` is a .npy, a .npz, a model, an array or a dict of arrays. A folder of .npz files, or
    a list of dicts, is a sequence of training steps. Steps run both with and without error
    feedback; `error_feedback` picks the run that the main figures come from.
    """
    return SingleUseAnalyzer(cast(Any, source)).compare_codecs(**options)


def decompress(file: ModelSource) -> DecompressResult:
    """Turn what `compress_weights` wrote, ONNX or .qnz, into a model with float weights.

    They are the decoded values, bit for bit. Nothing is written until `.save(path)`.
    """
    return SingleUseAnalyzer(file).decompress()


def load_result(path: PathLike) -> Any:
    """Read a result that `to_json` or `--json` saved. It renders without its model."""
    from qanalyze.results.load import read_result

    return read_result(path)


diff, merge = Analyzer.diff, Analyzer.merge


def _is_model(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source).lower().endswith((".onnx", ".qnz"))
    return type(source).__name__ == "ModelProto"
