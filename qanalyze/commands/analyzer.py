"""The `Analyzer`: every command as a method, with the work that they share kept between calls."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Unpack, cast

from qanalyze.commands.declare import command, declared, resolve, with_keywords
from qanalyze.commands.options import (
    QUANT_KEYS,
    AnalyzerOptions,
    BenchOptions,
    CodecsOptions,
    CompareOptions,
    CompressOptions,
    DiffOptions,
    DumpOptions,
    QuantizeOptions,
    QuantOptions,
    RangesOptions,
    SensitivityOptions,
    SplitOptions,
    StatsOptions,
    TargetOptions,
    TuneOptions,
    ValidateOptions,
    quant_keys_in,
)
from qanalyze.files import PathLike

if TYPE_CHECKING:
    from qanalyze.context.cache import Cache
    from qanalyze.data import DataSource
    from qanalyze.data.arrays import Tensors
    from qanalyze.graph.load import ModelSource
    from qanalyze.results.base import Result
    from qanalyze.results.bench import BenchResult
    from qanalyze.results.check import CheckResult
    from qanalyze.results.codecs import CodecsResult
    from qanalyze.results.compress import CompressResult, DecompressResult
    from qanalyze.results.diff import DiffResult
    from qanalyze.results.dump import DumpResult
    from qanalyze.results.inspect import InspectResult
    from qanalyze.results.quantize import QuantizeResult
    from qanalyze.results.ranges import RangesResult
    from qanalyze.results.sensitivity import SensitivityResult
    from qanalyze.results.split import SplitResult
    from qanalyze.results.stats import StatsResult
    from qanalyze.results.tune import TuneResult
    from qanalyze.results.validate import ValidateResult


class Analyzer:
    """One model with its data, for asking many questions.

    It keeps the loaded model, its sessions, the calibration and the rounded weights, and makes
    anew whatever a change of `model`, `data`, a file or a keyword has outdated. It holds only the
    latest of each. Use it from one thread at a time.

    The keywords given here are the defaults of each method that takes them.
    """

    _watches_sources = True

    @with_keywords(AnalyzerOptions)
    def __init__(
        self, model: ModelSource, data: DataSource = None, **options: Unpack[AnalyzerOptions]
    ) -> None:
        """`model` is a file, a folder, "hf:OWNER/NAME" or an `onnx.ModelProto`.

        Nothing is read until a method needs it.
        """
        resolve(AnalyzerOptions, options)
        self.model, self.data = model, data
        self.options: dict[str, Any] = dict(options)

    def __repr__(self) -> str:
        model, data = (
            repr(os.fspath(source))
            if isinstance(source, str | os.PathLike)
            else type(source).__name__
            for source in (self.model, self.data)
        )
        return f"<Analyzer of {model}, on {'its default data' if self.data is None else data}>"

    @with_keywords(StatsOptions)
    def stats(self, **options: Unpack[StatsOptions]) -> Any:
        """Quantize a float model, and measure each node's error on `data`.

        A list of several schemes gives a result that holds one result for each.
        """
        return self._run("stats", StatsOptions, options)

    @with_keywords(QuantizeOptions)
    def quantize(self, **options: Unpack[QuantizeOptions]) -> QuantizeResult:
        """Quantize a float model. The result has `.model` and `.save(path)`.

        A complete `recipe` needs no data.
        """
        return cast("QuantizeResult", self._run("quantize", QuantizeOptions, options))

    @with_keywords(CompareOptions)
    def compare(self, other: ModelSource | None = None, **options: Unpack[CompareOptions]) -> Any:
        """Measure each node's error in another tool's model. See `qanalyze.compare`."""
        return self._run("compare", CompareOptions, options, other=other)

    @with_keywords(QuantOptions)
    def inspect(
        self, node: str, *, other: ModelSource | None = None, **options: Unpack[QuantOptions]
    ) -> InspectResult:
        """Fetch one node's float and quantized tensors: its output, and the inputs that it reads.

        `node` names a row of `stats`, a node fused into one, or its tensor. The model is quantized
        by the keywords, unless `other` is a quantized model, as in `compare`.
        """
        return cast(
            "InspectResult", self._run("inspect", QuantOptions, options, node=node, other=other)
        )

    @with_keywords(SensitivityOptions)
    def sensitivity(self, **options: Unpack[SensitivityOptions]) -> SensitivityResult:
        """Measure the output with each node alone quantized, and with each node alone in float."""
        return cast("SensitivityResult", self._run("sensitivity", SensitivityOptions, options))

    @with_keywords(TuneOptions)
    def tune(self, **options: Unpack[TuneOptions]) -> TuneResult:
        """Find the fastest quantized model that meets a target, by default a good verdict.

        The result has `.target_met`, `.model`, `.save(path)` and `.recipe`. An interrupt ends the
        search, and the best model so far is returned.
        """
        return cast("TuneResult", self._run("tune", TuneOptions, options))

    @with_keywords(BenchOptions)
    def bench(self, *others: ModelSource, **options: Unpack[BenchOptions]) -> BenchResult:
        """Time the model, and `others` beside it. See `qanalyze.bench`."""
        return cast(
            "BenchResult",
            self._run("bench", BenchOptions, options, others=others),
        )

    @with_keywords(TargetOptions)
    def check(self, **options: Unpack[TargetOptions]) -> CheckResult:
        """List the rules of a target that the model breaks. See `qanalyze.check`."""
        return cast("CheckResult", self._run("check", TargetOptions, options))

    @with_keywords(ValidateOptions)
    def validate(
        self, other: ModelSource | None = None, **options: Unpack[ValidateOptions]
    ) -> ValidateResult:
        """Score the float model beside a quantized one. See `qanalyze.validate`."""
        return cast("ValidateResult", self._run("validate", ValidateOptions, options, other=other))

    @with_keywords(RangesOptions)
    def ranges(self, **options: Unpack[RangesOptions]) -> RangesResult:
        """Describe the values of each float weight and activation.

        `scheme`, `calibrator` and `percentile` set only the quantizer's range that each row shows.
        """
        return cast("RangesResult", self._run("ranges", RangesOptions, options))

    @with_keywords(DumpOptions)
    def dump(self, out: PathLike | None = None, **options: Unpack[DumpOptions]) -> DumpResult:
        """Write tensors to the .npz file `out`, under the float model's names.

        The run is quantized if `scheme`, `recipe` or another quantization keyword is given.
        """
        return cast("DumpResult", self._run("dump", DumpOptions, options, out=out))

    @with_keywords(CompressOptions)
    def compress_weights(self, **options: Unpack[CompressOptions]) -> CompressResult:
        """Store a model's weights as k-means codebooks, in standard ONNX or in a .qnz archive.

        Each tensor follows a rule: `min_qsnr`, `bits` or `auto`. Or give a budget for the whole
        model, `max_size` or `min_output_qsnr`, and the bits go where `data` shows that they matter.
        Nothing is written until `.save(path)`.
        """
        return cast("CompressResult", self._run("compress_weights", CompressOptions, options))

    @with_keywords(SplitOptions)
    def split(self, **options: Unpack[SplitOptions]) -> SplitResult:
        """At each cut, send what crosses it through each codec, run the rest, and judge the output.

        With just one cut in `at`, the result has `.head`, `.tail` and `.save(folder)`. With
        `bandwidth`, the quickest cut and codec whose output reaches `min_qsnr` is recommended.
        """
        return cast("SplitResult", self._run("split", SplitOptions, options))

    @with_keywords(CodecsOptions)
    def compare_codecs(self, **options: Unpack[CodecsOptions]) -> CodecsResult:
        """Try codecs on the model's weights. See `qanalyze.compare_codecs`."""
        chosen = resolve(CodecsOptions, options)
        from qanalyze.folder.opening import holds_models

        source = _model_file(self.model) if holds_models(self.model) else self.model
        return cast("CodecsResult", command("compare_codecs")(source, chosen))

    def decompress(self) -> DecompressResult:
        """Turn a compressed model into a float one. See `qanalyze.decompress`."""
        return cast("DecompressResult", command("decompress")(_model_file(self.model)))

    @staticmethod
    @with_keywords(DiffOptions)
    def diff(a: Tensors, b: Tensors | None = None, **options: Unpack[DiffOptions]) -> DiffResult:
        """Compare the tensors in `b` with those of the same names in `a`.

        Each is a .npz, a .npy, a folder of .npy, a dict of arrays or an array. It may also be a
        .tflite, or what the tools of NVIDIA, Qualcomm or Rockchip have saved. With `model`, the
        result names the first node at which `b` is wrong, and `a` may be left out.
        """
        return cast("DiffResult", command("diff")(a, b, resolve(DiffOptions, options)))

    @staticmethod
    def merge(*results: Result | PathLike | Iterable[Result | PathLike]) -> StatsResult:
        """Join the results of `stats` or `compare` that each measured one `shard` of the same data.

        Each is a result or the path of a saved one. They may come as one list.
        """
        return cast("StatsResult", command("merge")(results))

    @cached_property
    def _cache(self) -> Cache:
        from qanalyze.context.cache import Cache

        return Cache(watch=self._watches_sources)

    def _run(self, name: str, kind: type, given: Mapping[str, Any], **arguments: Any) -> Any:
        unfit = QUANT_KEYS if _keeps_float(kind, arguments) else ()
        defaults = {k: v for k, v in self.options.items() if k in declared(kind) and k not in unfit}
        options = {**defaults, **given}
        resolve(kind, options)
        command(name)  # the imports, which this makes quicker
        from qanalyze.commands.several.dispatch import run_several
        from qanalyze.commands.several.parts import Call
        from qanalyze.context.cache import Cache

        def run_part(name: str, model: Any, data: Any, options: Any, **arguments: Any) -> Any:
            part_kind = QuantizeOptions if name == "quantize" else kind
            known = {key: value for key, value in options.items() if key in declared(part_kind)}
            cache = self._cache if model is self.model else Cache(watch=False)
            return _run_one(name, part_kind, (model, data), known, cache, arguments)

        call = Call(name, self.model, self.data, options, arguments, run_part)
        if (result := run_several(call, self._cache)) is not None:
            return result
        return _run_one(name, kind, (self.model, self.data), options, self._cache, arguments)


def _keeps_float(kind: type, arguments: Mapping[str, Any]) -> bool:
    """Whether a command quantizes nothing itself."""
    return kind in (CompressOptions, CompareOptions) or arguments.get("other") is not None


def _run_one(
    name: str,
    kind: type,
    sources: tuple[Any, Any],
    given: Mapping[str, Any],
    cache: Cache,
    arguments: Mapping[str, Any],
) -> Any:
    """Run a command on one model with its data."""
    from qanalyze.context.model import ModelContext

    options, arguments = resolve(kind, given), dict(arguments)
    if "other" in arguments:
        arguments["other"] = _model_file(arguments["other"])
    if "others" in arguments:
        arguments["others"] = list(map(_model_file, arguments["others"]))
    # Without the key "plain", the context leaves the float model as it is.
    is_float = _keeps_float(kind, arguments) or (kind is DumpOptions and not quant_keys_in(options))
    known = {key: value for key, value in options.items() if key != "plain" or not is_float}
    return command(name)(ModelContext(*sources, known, cache), options, **arguments)


def _model_file(source: Any) -> Any:
    from qanalyze.folder.opening import model_file

    return model_file(source)


class SingleUseAnalyzer(Analyzer):
    """For a single call. Nothing can change meanwhile, so the sources are not checksummed."""

    _watches_sources = False
