"""What a search hands back, whether it followed a rule or a budget."""

from dataclasses import dataclass, field

from qanalyze.evaluate.evaluation import Evaluation
from qanalyze.results.compress import CurvePoint
from qanalyze.search.compression.choice import TensorChoice
from qanalyze.search.compression.model import CompressedModel


@dataclass(frozen=True)
class CompressionPlan:
    """The choice for each tensor, the file that they make, and what was measured on it."""

    choices: dict[str, TensorChoice]
    compressed: CompressedModel
    evaluation: Evaluation | None = None
    samples: int = 0
    search_samples: int = 0
    max_size: int | None = None
    missed: str | None = None
    curve: list[CurvePoint] = field(default_factory=list)
    curve_of: str | None = None
    notes: list[str] = field(default_factory=list)
