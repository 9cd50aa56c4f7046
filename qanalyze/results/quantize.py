"""The result of `quantize`."""

from dataclasses import dataclass, field
from typing import Literal

from qanalyze.files import PathLike
from qanalyze.recipes.recipe import Recipe
from qanalyze.results.base import ModelResult, Skipped
from qanalyze.results.figures import OutputRow, WeightRow
from qanalyze.results.findings import Suggestion
from qanalyze.results.steps import StepRow
from qanalyze.results.verdict import Verdict, unfit_to_ship


@dataclass(frozen=True, kw_only=True)
class TfliteTensor:
    """An input or an output of a .tflite file. Its real value is (q − zero point) × scale."""

    name: str
    role: Literal["input", "output"]
    type: str
    shape: list[int]
    axes: list[int]
    """The file's tensor is the ONNX model's after `transpose(axes)`."""
    scale: float | None
    zero_point: int | None
    """These two are None for a tensor that has integers in the float model too."""


@dataclass(frozen=True, kw_only=True, repr=False)
class QuantizeResult(ModelResult):
    """A quantized model. Its outputs are measured if there was data, or a need for it."""

    kind: str = "quantize"
    verdict: Verdict | None = None
    samples: int
    output_qsnr: float | None
    target_met: bool | None = None
    bytes_before: int
    bytes_after: int
    outputs: list[OutputRow]
    quantized: list[str]
    """The nodes that have a quantizer or a quantized weight."""
    weights: list[WeightRow]
    skipped: list[Skipped]
    steps: list[StepRow] = field(default_factory=list)
    tflite: list[TfliteTensor] = field(default_factory=list)
    """For LiteRT's target: the inputs and outputs that the model has as a .tflite file."""
    suggestions: list[Suggestion] = field(default_factory=list)
    """What to do next, if the model or the data falls short."""
    recipe: Recipe
    _table = "weights"

    def _refusal(self, path: PathLike) -> str | None:
        return unfit_to_ship(self.verdict, self.recipe) or self._missed(path, self.target_met)
