"""What `quantize` shows."""

from qanalyze.report.formats import plural
from qanalyze.report.view import Block, Display, Facts, Text
from qanalyze.report.views import common
from qanalyze.report.views.steps import steps_table
from qanalyze.results.quantize import QuantizeResult, TfliteTensor


def blocks(result: QuantizeResult, display: Display) -> list[Block]:
    """The size, the outputs, the steps, and the weights if they are asked for."""
    samples = common.samples_phrase(result, result.samples)
    measured = f" Measured on {samples}." if result.samples else ""
    headline = (
        f"{result.settings.get('model')} as {result.settings.get('scheme')}: "
        f"{plural(len(result.quantized), 'node')} quantized, "
        f"{common.size_change(result.bytes_before, result.bytes_after)}.{measured}"
    )
    steps = steps_table("Steps, on calibration samples that they did not learn from", result.steps)
    weights = result.weights if display.all or display.top else []
    return [
        Text(headline),
        *common.output_blocks(result.outputs, display),
        *([_tflite_facts(result.tflite)] if result.tflite else []),
        *([steps] if len(steps.rows) > 1 else []),
        *common.weight_blocks(weights, display, main=True),
        *common.skipped_blocks(result.skipped, display, "Not quantized"),
    ]


def _tflite_facts(tensors: list[TfliteTensor]) -> Facts:
    return Facts("As a .tflite file", [(tensor.role, _how_to_use(tensor)) for tensor in tensors])


def _how_to_use(tensor: TfliteTensor) -> str:
    layout = "" if tensor.axes == sorted(tensor.axes) else ", channels last"
    text = f"{tensor.name!r} is {tensor.type} {tensor.shape}{layout}."
    if tensor.scale is None or tensor.zero_point is None:
        return text
    scale, offset = f"{tensor.scale:.9g}", abs(tensor.zero_point)
    if tensor.role == "input":
        sign = "-" if tensor.zero_point < 0 else "+"
        return f"{text} Feed it clip(round(x / {scale}) {sign} {offset}, -128, 127)."
    return f"{text} Read it as (q {'+' if tensor.zero_point < 0 else '-'} {offset}) * {scale}."
