"""What `quantize` shows."""

from qanalyze.report.formats import plural
from qanalyze.report.view import Block, Display, Text
from qanalyze.report.views import common
from qanalyze.report.views.steps import steps_table
from qanalyze.results.quantize import QuantizeResult


def blocks(result: QuantizeResult, display: Display) -> list[Block]:
    """The size, the outputs, the steps and the weights."""
    samples = common.samples_phrase(result, result.samples)
    measured = f" Measured on {samples}." if result.samples else ""
    headline = (
        f"{result.settings.get('model')} as {result.settings.get('scheme')}: "
        f"{plural(len(result.quantized), 'node')} quantized, "
        f"{common.size_change(result.bytes_before, result.bytes_after)}.{measured}"
    )
    steps = steps_table("Steps, on calibration samples that they did not learn from", result.steps)
    return [
        Text(headline),
        *common.output_blocks(result.outputs, display),
        *([steps] if len(steps.rows) > 1 else []),
        *common.weight_blocks(result.weights, display, main=True),
        *common.skipped_blocks(result.skipped, display, "Not quantized"),
    ]
