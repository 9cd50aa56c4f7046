"""Each command as a function: one use of an `Analyzer`."""

from __future__ import annotations

import os
from collections.abc import Callable
from inspect import signature
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, TypeVar, Unpack, cast

from qanalyze.commands.analyzer import Analyzer, SingleUseAnalyzer
from qanalyze.commands.declare import with_keywords
from qanalyze.commands.options import (
    BenchOptions,
    CodecsOptions,
    CompareOptions,
    TargetOptions,
    ValidateOptions,
)
from qanalyze.files import PathLike

if TYPE_CHECKING:
    from qanalyze.data import DataSource
    from qanalyze.graph.load import ModelSource
    from qanalyze.results.bench import BenchResult
    from qanalyze.results.check import CheckResult
    from qanalyze.results.codecs import CodecsResult
    from qanalyze.results.compress import DecompressResult
    from qanalyze.results.validate import ValidateResult
    from qanalyze.search.codecs.tensors import TensorSource


P = ParamSpec("P")
R = TypeVar("R", covariant=True)


class _Function(Protocol[P, R]):
    def __call__(
        self, model: ModelSource, data: DataSource = None, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...


def _as_function(method: Callable[Concatenate[Analyzer, P], R]) -> _Function[P, R]:
    """A method with its signature and its docstring, but `model` and `data` in place of `self`."""

    def function(model: ModelSource, data: DataSource = None, *args: Any, **kwargs: Any) -> R:
        return method(SingleUseAnalyzer(model, data), *args, **kwargs)

    model, data, *_ = signature(function).parameters.values()
    _, *rest = signature(method).parameters.values()
    if rest[0].default is data.empty:  # `data` has no default before a parameter without one
        data = data.replace(default=data.empty)
    vars(function)["__signature__"] = signature(method).replace(parameters=[model, data, *rest])
    function.__name__ = function.__qualname__ = method.__name__
    function.__doc__ = method.__doc__
    return function


stats = _as_function(Analyzer.stats)
quantize = _as_function(Analyzer.quantize)
inspect = _as_function(Analyzer.inspect)
sensitivity = _as_function(Analyzer.sensitivity)
tune = _as_function(Analyzer.tune)
ranges = _as_function(Analyzer.ranges)
dump = _as_function(Analyzer.dump)
compress_weights = _as_function(Analyzer.compress_weights)
split = _as_function(Analyzer.split)
diff, merge = Analyzer.diff, Analyzer.merge


@with_keywords(CompareOptions)
def compare(
    model: ModelSource,
    other: ModelSource | DataSource = None,
    data: DataSource = None,
    **options: Unpack[CompareOptions],
) -> Any:
    """Measure each node's error in `other`, which any tool made from the float `model`.

    `compare(folder, data)` judges every quantized variant that a folder holds, in one table.
    """
    from qanalyze.folder.opening import is_folder

    if data is None and is_folder(model) and not _is_model(other):
        other, data = None, other
    return SingleUseAnalyzer(model, data).compare(cast(Any, other), **options)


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


@with_keywords(BenchOptions)
def bench(
    model: ModelSource,
    *others: ModelSource,
    data: DataSource = None,
    **options: Unpack[BenchOptions],
) -> BenchResult:
    """Time models in plain onnxruntime, in turn, and name the layers that stay in float.

    Each speed is against the first model. Without `data` the inputs are random.
    """
    return SingleUseAnalyzer(model, data).bench(*others, **options)


@with_keywords(TargetOptions)
def check(model: ModelSource, **options: Unpack[TargetOptions]) -> CheckResult:
    """List the rules of a target that any tool's quantized model breaks. It needs no data.

    The result has `.passed`, and `.violations` with the nodes and the fix for each.
    """
    return SingleUseAnalyzer(model).check(**options)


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


def _is_model(source: Any) -> bool:
    from qanalyze.folder.opening import holds_models

    if isinstance(source, str | os.PathLike):
        return os.fspath(source).lower().endswith((".onnx", ".qnz")) or holds_models(source)
    return type(source).__name__ == "ModelProto"
