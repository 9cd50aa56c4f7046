"""The result of `quantize`."""

from dataclasses import dataclass, field

from qanalyze.files import PathLike
from qanalyze.recipes.recipe import Recipe
from qanalyze.results.base import ModelResult, Skipped
from qanalyze.results.figures import OutputRow, WeightRow
from qanalyze.results.steps import StepRow
from qanalyze.results.verdict import Verdict, unfit_to_ship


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
    recipe: Recipe
    _table = "weights"

    def _refusal(self, path: PathLike) -> str | None:
        return unfit_to_ship(self.verdict, self.recipe) or self._missed(path, self.target_met)
