"""The options of every command. Each key is a Python keyword and a flag: see `declare.py`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal, TypedDict, get_args

from qanalyze.commands.declare import Option
from qanalyze.commands.function_file import load_decoder, load_function
from qanalyze.errors import OptionError, listing
from qanalyze.files import PathLike
from qanalyze.results.metrics import TaskName
from qanalyze.units import check_decibels, check_drop

if TYPE_CHECKING:
    from qanalyze.algorithms.step import Step
    from qanalyze.data import DataSource
    from qanalyze.data.labels import ClassSource, LabelSource
    from qanalyze.evaluate.tasks.evidence import Decoder
    from qanalyze.evaluate.tasks.task import Metric
    from qanalyze.graph.load import ModelSource
    from qanalyze.recipes.recipe import RecipeSource
    from qanalyze.recipes.targets import TargetSource

Names = str | Sequence[str] | None
Int = int | None
Float = float | None
Text = str | None
Channels = float | Sequence[float] | str | None
Shapes = Mapping[str, Sequence[int] | str] | Names

_run = partial(Option, section="Data and runtime")
_quant = partial(Option, section="Quantization")
_task = partial(Option, section="Task")
_target = partial(Option, section="Target")
_rule = partial(Option, section="A rule for each tensor")
_budget = partial(Option, section="Or a budget for the whole model")
_codebook = partial(Option, section="Codebooks")
_globs = partial(Option, metavar="GLOB", repeatable=True)
_decibels = partial(Option, metavar="DB", parse=float, check=check_decibels)
_finite = partial(check_decibels, finite=True)
_positive, _finite_positive = partial(check_decibels, above=0), partial(_finite, above=0)
_CLASSES = "The model's class names, one a line, in the output's order."
_SCHEMES = (
    "int8 (default), int8-sym, int8-per-tensor, int16, w8a16, w4a8, w8, w4, pow2-8, pow2-16, fp16, "
    "bf16, fp8-e4m3, fp8-e5m2 or dynamic."
)
_TARGETS = "What will run it: cpu (default), openvino, qnn, tensorrt, full-int8, or a .json record."
_CODECS = (
    "A codec to try, such as topk:ratio=0.01: none, codebook, uniform, topk, randomk, rowsparse, "
    "gaussiank, sidco, svd, power, delta, jpeg or png. Default: a sweep."
)
_GROUPS = (
    "Gather nodes by op, by prefix (each numbered block), by prefix:N (the first N parts of a "
    "name), or under the prefixes given."
)
_METRICS = (
    "The main metric: one of the task's, such as top1, map, miou, rmse or agreement. Or a function "
    "of the labels and the outputs: FILE.py:FUNCTION, or in Python the function itself."
)
_TASKS = (
    "classification, multilabel, detection, segmentation, embedding, ranking, language, "
    "transcription, generation, regression or signal. Default: what the model shows."
)
_LABELS = (
    "The true answers: a file with one for each sample, a folder of YOLO files or of masks, or a "
    "COCO JSON file. Default: class folders."
)
_DECODE = (
    "For a detector with a head of its own: FILE.py:FUNCTION, which turns a dict of one sample's "
    "outputs into rows of x1, y1, x2, y2 (from 0 to 1), score and class."
)


def _check_task(flag: str, name: object) -> object:
    if name not in (known := get_args(TaskName)):
        raise OptionError(f"{flag} is {name!r}. Choose {listing(known, len(known))}.")
    return name


class RunOptions(TypedDict, total=False):
    """Of every command that runs a model."""

    samples: Annotated[Int, _run("Draw at most this many from all over the data.", "N", int)]
    batch_size: Annotated[Int, _run("Samples in each run. Default: 1.", "N", int)]
    seed: Annotated[int, _run("For --samples, and random inputs. Default: 0.", "N", int, 0)]
    shape: Annotated[
        Shapes, _run("Fix open dimensions: name:1x3x224x224.", "SPEC", repeatable=True)
    ]
    mask: Annotated[Text, _run("The padding input, or none. Default: attention_mask.", "INPUT")]
    resize: Annotated[Text, _run("Fit images by stretch, letterbox or crop.", "MODE")]
    pixel_scale: Annotated[
        Float, _run("Divide pixels by this. Default: as the model shows.", "X", float)
    ]
    mean: Annotated[Channels, _run("Then subtract this: one number, or r,g,b.", "X")]
    std: Annotated[Channels, _run("Then divide by this: one number, or r,g,b.", "X")]
    bgr: Annotated[bool, _run("Feed blue first.", default=False)]
    sample_rate: Annotated[Int, _run("Resample sound to this. Default: the model's.", "HZ", int)]
    tokenizer: Annotated[
        PathLike | None, _run("For text as data. Default: tokenizer.json beside the model.", "FILE")
    ]
    column: Annotated[
        Names | int | Sequence[int],
        _run(
            "The text's column or key: a name, or from 1. Twice: a pair.", "NAME", repeatable=True
        ),
    ]
    state: Annotated[
        Mapping[str, str] | Names,
        _run(
            "Run streams in order, and feed this output back. * matches many.",
            "IN=OUT",
            repeatable=True,
        ),
    ]
    provider: Annotated[Text, _run("onnxruntime's execution provider. Default: CPU.", "NAME")]
    provider_option: Annotated[
        Mapping[str, object] | Names, _run("One of its options.", "KEY=VALUE", repeatable=True)
    ]
    threads: Annotated[Int, _run("Threads in each operator.", "N", int)]
    custom_ops: Annotated[
        PathLike | Sequence[PathLike] | None,
        _run("Load an operator library.", "LIB", repeatable=True),
    ]


class SchemeOptions(RunOptions, total=False):
    """The formats, and how their ranges are chosen."""

    scheme: Annotated[Names, _quant(_SCHEMES, "NAME", repeatable=True)]
    calibrator: Annotated[Text, _quant("minmax (default), percentile, mse or entropy.", "NAME")]
    percentile: Annotated[Float, _quant("The share that each tail keeps: 99.99.", "P", float)]


class TargetOptions(TypedDict, total=False):
    """Of `check`, and of all that quantize."""

    target: Annotated["TargetSource | None", Option(_TARGETS, "NAME")]


class RecipeOptions(TargetOptions, SchemeOptions, total=False):
    """All that chooses a recipe."""

    weight_bits: Annotated[Int, _quant("Change the weights' width: 2 to 16.", "N", int)]
    activation_bits: Annotated[Int, _quant("Change the activations' width: 2 to 16.", "N", int)]
    block_size: Annotated[Int, _quant("One weight scale for each N inputs. For w4: 32.", "N", int)]
    calib: Annotated[
        "DataSource", _quant("Samples that set the ranges. Default: the data.", "PATH")
    ]
    ops: Annotated[Names, _quant("Operator types to quantize: Conv,Gemm.", "LIST", repeatable=True)]
    exclude: Annotated[Names, _globs("Keep these nodes in float.", section="Quantization")]
    float_activations: Annotated[
        Names, _globs("Quantize only these nodes' weights.", section="Quantization")
    ]
    widen: Annotated[
        Names, _globs("Give these nodes 8-bit weights, or else 16 bits.", section="Quantization")
    ]
    storage: Annotated[
        Text, _quant("mixed (default: signed weights only), unsigned or signed.", "KIND")
    ]
    plain: Annotated[
        bool, _quant("Textbook quantization: no repair, and every product.", default=False)
    ]
    rounding: Annotated[Text, _quant("nearest or gptq. Default: whichever helps.", "HOW")]
    recipe: Annotated["RecipeSource | None", _quant("Start from a saved recipe.", "FILE")]
    steps: Annotated[
        "Sequence[Step] | None",
        Option("More steps to run: see qanalyze.steps.", "STEP", repeatable=True, python_only=True),
    ]


class QuantOptions(RecipeOptions, total=False):
    """Of every command that quantizes the model itself."""

    stand_in: Annotated[
        bool,
        _quant("Without --data, calibrate on generated pictures or text.", default=False),
    ]
    repair: Annotated[
        Names,
        _quant(
            "As --plain, with equalization, smoothquant, clipping or bias-correction.",
            "NAME",
            repeatable=True,
        ),
    ]


QUANT_KEYS = [key for key in QuantOptions.__annotations__ if key not in RunOptions.__annotations__]


def is_default(options: Mapping[str, object]) -> bool:
    """Whether the options leave it to us to make the best model."""
    return not options.get("plain") and options.get("recipe") is None and not options.get("repair")


def quant_keys_in(options: Mapping[str, object]) -> list[str]:
    """Those that the user gave."""
    return [key for key in QUANT_KEYS if options.get(key) is not None and options[key] is not False]


class OutputOptions(TypedDict, total=False):
    """The tensors that are judged."""

    output: Annotated[Names, _globs("Judge these outputs or inner tensors, not all outputs.")]


class TaskOptions(OutputOptions, total=False):
    """Of every command that gives a verdict."""

    task: Annotated[Text, _task(_TASKS, "NAME", check=_check_task)]
    labels: Annotated["LabelSource", _task(_LABELS, "PATH")]
    classes: Annotated["ClassSource", _task(_CLASSES, "FILE")]
    decode: Annotated["str | Decoder | None", _task(_DECODE, "FUNCTION", check=load_decoder)]


class AnalyzerOptions(TaskOptions, QuantOptions, total=False):
    """The defaults that an `Analyzer` can hold."""


class GateOptions(TypedDict, total=False):
    """The quality gate."""

    fail_below: Annotated[Float, _decibels("Fail if a QSNR is lower, or cannot be compared.")]


class SpeedOptions(TypedDict, total=False):
    """Of the commands whose verdict need not have a speed."""

    quick: Annotated[bool, Option("Time nothing, and try no fix.", default=False)]


class MeasureOptions(TaskOptions, GateOptions, SpeedOptions, total=False):
    """Of `stats` and `compare`."""

    limit: Annotated[Int, Option("Stop after this step.", "STEP", int)]
    local: Annotated[bool, Option("Measure each node's own error.", default=True, python_only=True)]
    no_local: Annotated[bool, Option("Skip each node's own error.", default=False)]
    quant_compare: Annotated[
        bool, Option("First round the reference as each node's output is rounded.", default=False)
    ]
    acc_bits: Annotated[Int, Option("Count overflows of an accumulator this wide.", "N", int)]
    show_samples: Annotated[
        bool, Option("Let the result and its report hold the worst samples.", default=False)
    ]
    shard: Annotated[
        Text | tuple[int, int], Option("Measure one part of the data, to merge.", "I/N")
    ]


class StatsOptions(MeasureOptions, QuantOptions, total=False):
    """Of `stats`."""


class QuantizeOptions(TaskOptions, GateOptions, SpeedOptions, QuantOptions, total=False):
    """Of `quantize`."""


class CompareOptions(MeasureOptions, RunOptions, total=False):
    """Of `compare`."""

    match: Annotated[
        PathLike | Mapping[str, Text] | None,
        Option('Pair tensors by hand: {"float": "other", ...}.', "FILE"),
    ]


class SensitivityOptions(OutputOptions, QuantOptions, total=False):
    """Of `sensitivity`."""

    group: Annotated[Names | int, Option(_GROUPS, "RULE", repeatable=True)]
    exact: Annotated[bool, Option("Measure every row, not just the worst 20.", default=False)]


class MetricOptions(TaskOptions, total=False):
    """Of `validate`, `tune` and `compress-weights`."""

    metric: Annotated["str | Metric | None", _target(_METRICS, "NAME", check=load_function)]
    max_drop: Annotated[
        Float, _target("How far it may worsen: 0.01 is one point.", "X", float, check=check_drop)
    ]


class ValidateOptions(MetricOptions, SpeedOptions, QuantOptions, total=False):
    """Of `validate`."""

    top_k: Annotated[Int, Option("For top-k accuracy. Default: 5.", "K", int)]
    neighbours: Annotated[Int, Option("For recall. Default: 10.", "K", int)]


class TuneOptions(MetricOptions, RecipeOptions, total=False):
    """Of `tune`."""

    min_output_qsnr: Annotated[
        Float, _target("The worst output's least QSNR.", "DB", float, check=_finite)
    ]
    min_cos: Annotated[Float, _target("The worst output's least cosine.", "X", float)]
    allow: Annotated[
        Names,
        Option(
            "The other schemes to use. Default: int8,int16,float,dynamic.", "LIST", repeatable=True
        ),
    ]
    minimize: Annotated[
        Text, Option("latency, cost or size. Default: latency, if a CPU runs the scheme.", "WHAT")
    ]
    time_limit: Annotated[
        Float, Option("Then keep the best so far, as on Ctrl-C.", "SECONDS", float)
    ]


class BenchOptions(TargetOptions, RunOptions, total=False):
    """Of `bench`."""

    seconds: Annotated[float, Option("Time each model this long. Default: 1.", "S", float, 1.0)]


class RangesOptions(SchemeOptions, total=False):
    """Of `ranges`."""

    include: Annotated[Names, _globs("Only these tensors or nodes.")]


class DumpOptions(QuantOptions, total=False):
    """Of `dump`."""

    include: Annotated[Names, _globs("Tensors, nodes or weights. Default: inputs and activations.")]


class DiffOptions(GateOptions, RunOptions, total=False):
    """Of `diff`."""

    model: Annotated[
        "ModelSource | None",
        Option("The ONNX model that the device runs. Adds each node's own error.", "MODEL"),
    ]
    data: Annotated["DataSource", _run("The samples that the device was fed, in order.", "PATH")]
    samples: Annotated[Int, _run("Compare only the first N samples.", "N", int)]
    include: Annotated[Names, _globs("Compare only these names.")]
    axis: Annotated[Int, Option("Also measure each slice along this axis.", "N", int)]


class CompressOptions(MetricOptions, SpeedOptions, RunOptions, total=False):
    """Of `compress-weights`."""

    archive: Annotated[
        bool, Option("Count an archive's sizes, as -o FILE.qnz does.", default=False)
    ]
    min_qsnr: Annotated[
        Float,
        _rule(
            "The fewest bytes that reach this. The default, at 30.", "DB", float, check=_positive
        ),
    ]
    bits: Annotated[Int, _rule("This width, from 1 to 8.", "N", int)]
    auto: Annotated[
        bool, _rule("The levels that the elbow and the silhouette find.", default=False)
    ]
    force: Annotated[
        bool, _rule("Apply the width where it misses the floor or saves nothing.", default=False)
    ]
    no_guard: Annotated[
        bool, _rule("No channel scales, and no more bits for the output's sake.", default=False)
    ]
    max_size: Annotated[
        Text | float, _budget("The best output within 11.5MB, 8MiB or 25%.", "SIZE")
    ]
    min_output_qsnr: Annotated[
        Float,
        _budget(
            "The smallest file whose output reaches this.", "DB", float, check=_finite_positive
        ),
    ]
    sparse: Annotated[
        Literal["auto", "always", "never"],
        _codebook("auto (default), always or never.", "WHEN", default="auto"),
    ]
    threshold: Annotated[float, _codebook("First set smaller magnitudes to zero.", "T", float, 0.0)]
    table_bits: Annotated[Int, _codebook("Bits for each level: 8, 16 or 32.", "N", int)]
    include: Annotated[Names, _globs("Only these weights, or these nodes'.", section="Codebooks")]
    exclude: Annotated[Names, _globs("Keep these weights, or these nodes'.", section="Codebooks")]


class CodecsOptions(TypedDict, total=False):
    """Of `codecs`."""

    codec: Annotated[Names, Option(_CODECS, "SPEC", repeatable=True)]
    tensor: Annotated[Names, _globs("Encode only these tensors.")]
    min_qsnr: Annotated[Float, _decibels("Recommend the smallest this good on every tensor.")]
    max_size: Annotated[Text | int, Option("Recommend the best within 500kB, 2MB or 10%.", "SIZE")]
    error_feedback: Annotated[bool, Option("Carry each step's error into the next.", default=False)]


class SplitOptions(OutputOptions, RunOptions, total=False):
    """Of `split`."""

    codec: Annotated[
        Names, Option("A codec to try. Default: six usual ones.", "SPEC", repeatable=True)
    ]
    at: Annotated[Names, _globs("Cut only after these tensors or nodes.", metavar="TENSOR")]
    max_cuts: Annotated[int, Option("Measure the N narrowest. Default: 80.", "N", int, 80)]
    labels: Annotated["LabelSource", Option("The true classes, for accuracy.", "PATH")]
    classes: Annotated["ClassSource", Option(_CLASSES, "FILE")]
    min_qsnr: Annotated[float, _decibels("The least output QSNR. Default: 30.", default=30.0)]
    bandwidth: Annotated[Text | float, Option("Of the link: 10Mbps, 500kbps or 2MB/s.", "RATE")]
    device_slowdown: Annotated[
        Float, Option("The device's time over this machine's. Default: 10.", "X", float)
    ]
