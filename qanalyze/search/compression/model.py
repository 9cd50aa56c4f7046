"""From the choices for each tensor to the file, and how its outputs compare."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import onnx_ir as ir

from qanalyze.codecs.coded import Coded
from qanalyze.context.model import ModelContext
from qanalyze.data import Dataset
from qanalyze.evaluate.evaluation import Evaluation
from qanalyze.evaluate.evaluator import Evaluator, decision_of
from qanalyze.evaluate.tasks.task import Task
from qanalyze.evaluate.verdict import NO_DATA, Judge
from qanalyze.graph.defaults import set_defaults_aside
from qanalyze.graph.save import saved_size
from qanalyze.graph.weights import is_large, tensor_bytes
from qanalyze.results.compress import CurvePoint
from qanalyze.results.metrics import Score
from qanalyze.results.verdict import Verdict
from qanalyze.rewrite.branches import inline_branches
from qanalyze.rewrite.opset import opset_of, raise_opset
from qanalyze.rewrite.packed.archive import Archive
from qanalyze.rewrite.packed.decoder import opset_needed
from qanalyze.rewrite.packed.model import pack_weights, unpack_weights
from qanalyze.rewrite.prepare import lift_constants, prepare
from qanalyze.search.compression.choice import TensorChoice

_MOST_DECODED = 1 << 30
"""Up to this many bytes of weights are decoded once. A larger model decodes them on every run,
which is slow but needs no memory."""


@dataclass(frozen=True)
class CompressedModel:
    """A model with some of its weights coded. Each form is made when it is first asked for."""

    source: ir.Model
    coded: Mapping[str, Coded]
    as_archive: bool

    @cached_property
    def opset(self) -> int:
        """The source's opset, unless a decoder needs a later one."""
        return max([opset_of(self.source), *map(opset_needed, self.coded.values())])

    @cached_property
    def converted(self) -> ir.Model:
        """The source at that opset, its weights still floats."""
        if self.opset == opset_of(self.source):
            return self.source
        lifted = self.source.clone()
        set_defaults_aside(lifted)
        lift_constants(lifted)
        return raise_opset(lifted, self.opset)

    @cached_property
    def _packed(self) -> tuple[ir.Model, dict[str, int]]:
        return pack_weights(self.converted, self.coded)

    @property
    def model(self) -> ir.Model:
        """Standard ONNX that decodes its own weights."""
        return self._packed[0]

    @cached_property
    def archive(self) -> Archive:
        return Archive(self.source, self.coded)

    @property
    def sizes(self) -> dict[str, int]:
        """The bytes of each coded tensor in the file."""
        return self.archive.sizes if self.as_archive else self._packed[1]

    @cached_property
    def size(self) -> int:
        """The bytes of the file."""
        return sum(map(len, self.archive.parts)) if self.as_archive else saved_size(self.model)

    def with_tensors(self, context: ModelContext, wanted: Sequence[str]) -> ir.Model:
        """A model that computes the same, in a form that has these tensors of the float model."""
        has_room = tensor_bytes(self.source) <= _MOST_DECODED
        model = unpack_weights(self.model, context.runtime)[0] if has_room else self.model
        if set(wanted) <= set(context.outputs()):
            return model
        return inline_branches(prepare(model), context.branches)

    def measure(
        self, context: ModelContext, output: Sequence[str], data: Dataset, task: Task | None = None
    ) -> tuple[Evaluation, Verdict]:
        """Measure the written model against the float one. `output` is the user's `--output`."""
        large, names = is_large(self.source), context.outputs(output)
        decision = decision_of(context, output)
        model = self.with_tensors(context, [*names, *(tensor.name for tensor in decision.tensors)])
        judge = Judge(context, model, optimize=not large)
        return judge.measure(Evaluator(context, names, task), model, data, optimize=not large)


@dataclass(frozen=True)
class CompressionPlan:
    """The choice for each tensor, the file that they make, and what was measured on it."""

    choices: dict[str, TensorChoice]
    compressed: CompressedModel
    evaluation: Evaluation | None = None
    verdict: Verdict = field(default_factory=partial(Verdict, reason=NO_DATA))
    samples: int = 0
    search_samples: int = 0
    max_size: int | None = None
    missed: str | None = None
    score: Score | None = None
    curve: list[CurvePoint] = field(default_factory=list)
    curve_of: str | None = None
    notes: list[str] = field(default_factory=list)
