"""The sweep: carrying the samples through the graph, and refining each layer on the way.

The float activations advance a few layers at a time (`calibration/collector.py`). If a step asks
for a layer's quantized input, the quantized activations advance beside them (`lockstep.py`).
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qanalyze.algorithms.layers import Layer
from qanalyze.algorithms.lockstep import Lockstep, PairedVectors, added_to
from qanalyze.algorithms.trials import Deadline
from qanalyze.calibration.collector import HessianCollector
from qanalyze.calibration.hessians import InputHessian, InputRequest, WeightInput
from qanalyze.data import Dataset
from qanalyze.data.split import at_most
from qanalyze.errors import OptionError
from qanalyze.evaluate.cost import costs_of
from qanalyze.evaluate.variants import VariantRunner
from qanalyze.execute.resuming import Stages
from qanalyze.graph.traverse import ancestors, name_of
from qanalyze.parallel import in_parallel
from qanalyze.progress import track
from qanalyze.quant.rewrite import activation_qparams
from qanalyze.quant.simulate import Simulator
from qanalyze.recipes.recipe import BiasShift, Recipe, WeightScales

LayerResult = WeightScales | BiasShift

_HELD_BYTES = 1 << 28
_EXAMPLE_ROWS = 192  # example vectors per layer, from each part of the samples
_TRAINING_ROWS_PER_VALIDATION_ROW = (
    6  # a fit gets one validation vector for this many training vectors
)
_LEAST_SAMPLES = 8
_MOST_SAMPLES = 128  # the training samples of one sweep, which bound its time
_SERVED_WEIGHTS = 0.9
"""The sweep takes enough samples to fill the Hessians of layers with this share of the weights."""


@dataclass(frozen=True)
class Samples:
    """The calibration data. Steps learn from one part, and are judged on the other."""

    all: Dataset
    train: Dataset
    validation: Dataset
    """The same as `train` if the data cannot be divided."""
    deadline: Deadline
    """Every run on these samples stops at this deadline."""

    @property
    def parts(self) -> list[Dataset]:
        """The disjoint parts that make up all the samples."""
        return [self.train] if self.validation is self.train else [self.train, self.validation]


@dataclass(frozen=True)
class InputNeeds:
    """What a step must know of one layer's input, besides a few hundred example vectors."""

    hessian_rows: int = 0
    """The number of vectors for the Hessian. One that is reused from an earlier step may have
    more."""
    widest_hessian: int = 1536
    """A Hessian with more inputs keeps only blocks of at most this size along its diagonal."""
    quantized: bool = False
    """Ask for `hessian_rows` input vectors from both the float and the quantized model, in place of
    a Hessian. That takes a run of each model."""


@dataclass(frozen=True)
class LayerInputs:
    """The vectors that a layer's weight multiplies."""

    exact: InputHessian
    """The Hessian and the example inputs in the float model."""
    paired: tuple[PairedVectors, PairedVectors] | None = None
    """The vectors of the training and of the validation samples, if the step needs the quantized
    input. Such a step skips the layers inside an If or a Loop."""


Refine = Callable[[Layer, LayerInputs, Recipe], Iterable[LayerResult]]


class Sweep:
    """Sweeps one float model. It caches every result, and the layers' inputs if they are small."""

    def __init__(self, simulator: Simulator, samples: Samples) -> None:
        self._simulator, self._samples = simulator, samples
        self._collector: HessianCollector | None = None
        self._known: dict[Any, list[LayerResult]] = {}

    def refine(
        self, layers: Mapping[Layer, InputNeeds], refine: Refine, recipe: Recipe, label: str
    ) -> tuple[Recipe, list[str]]:
        """Apply `refine` to each layer.

        Return the new recipe and the names of the changed layers.
        """
        # The weight of a grouped ConvTranspose has no form as matrices.
        layers = {x: n for x, n in layers.items() if x.layout.outputs_first or x.layout.groups == 1}
        if any(needs.quantized for needs in layers.values()):
            results = dict(track(self._refine_in_order(layers, refine, recipe), label, len(layers)))
        else:
            keys = {layer: _result_key(layer, refine, recipe) for layer in layers}
            new = {layer: layers[layer] for layer in layers if keys[layer] not in self._known}
            for layer, found in track(
                self._refine_in_parallel(new, refine, recipe), label, len(new)
            ):
                self._known[keys[layer]] = found
            results = {layer: self._known[keys[layer]] for layer in layers}
        for layer in layers:
            recipe = _with_results(recipe, layer, results[layer])
        return recipe, [layer.name for layer in layers if results[layer]]

    def _refine_in_parallel(
        self, layers: Mapping[Layer, InputNeeds], refine: Refine, recipe: Recipe
    ) -> Iterator[tuple[Layer, list[LayerResult]]]:
        """Refine layers in parallel. They need only their float inputs, so they are independent."""
        if not layers:
            return
        collector, requests = self._collector_for(layers), _requests(layers)

        def work(layer: Layer, worker: int) -> tuple[Layer, list[LayerResult]]:
            self._samples.deadline.check()
            return layer, _checked(refine(layer, LayerInputs(collector[requests[layer]]), recipe))

        for ready in collector.gather(requests.values()):
            group = [layer for layer in layers if requests[layer] in ready]
            yield from in_parallel(work, group, self._simulator.context.runtime.workers)

    def _refine_in_order(
        self, layers: Mapping[Layer, InputNeeds], refine: Refine, recipe: Recipe
    ) -> Iterator[tuple[Layer, list[LayerResult]]]:
        simulator, holder = self._simulator, self._simulator.placement.holder
        yield from ((layer, []) for layer in layers if layer.name in holder)
        if not (requests := {x: r for x, r in _requests(layers).items() if x.name not in holder}):
            return
        units, reference = simulator.placement.plan(recipe).units, simulator.reference
        upstream = set(map(name_of, ancestors(reference.values[x.source] for x in requests)))
        ends = [layer.config.tensor for layer in requests if layer.name not in upstream]
        runner = VariantRunner(simulator, {unit.name for unit in units}, ends)
        stages = {u.name: runner.stage_of(u.name) for u in units if runner.reaches(u.name)}
        last = max(stages[layer.name] for layer in requests)
        exact = runner.executor.stages[:last]
        lockstep = Lockstep(
            reference, simulator.context.padding, runner.executor, exact, self._parts()
        )

        def quantized(start: int, stop: int) -> Stages:
            runner.sessions.forget()
            passed = [unit for unit in units if start <= stages.get(unit.name, stop) < stop]
            return runner.stages(runner.variant(passed, recipe))

        for layer, request in requests.items():
            self._samples.deadline.check()
            lockstep.advance(stages[layer.name], quantized)
            rows = max(request.rows, _EXAMPLE_ROWS)
            counts = rows, max(rows // _TRAINING_ROWS_PER_VALIDATION_ROW, _EXAMPLE_ROWS)
            found = lockstep.vectors(
                request, added_to(reference.values[layer.config.tensor]), counts
            )
            results = []
            if found is not None:
                train, validation = found
                examples = InputHessian(
                    np.ones(request.shape), None, validation.exact, None, train.exact
                )
                results = _checked(
                    refine(layer, LayerInputs(examples, (train, validation)), recipe)
                )
            recipe = _with_results(recipe, layer, results)
            yield layer, results

    def _parts(self, samples: float = _MOST_SAMPLES) -> tuple[Dataset, Dataset]:
        """Take about `samples` training samples, and a third as many validation samples."""
        simulator, train, validation = (
            self._simulator,
            self._samples.train,
            self._samples.validation,
        )
        if simulator.context.language and not simulator.placement.holder:
            # A decoding step adds one vector to each Hessian, and a whole cache to the memory.
            train, validation = (d.subset(d.stream_starts) for d in (train, validation))
        return at_most(train, samples), at_most(validation, max(samples / 3, 2))

    def _collector_for(self, layers: Mapping[Layer, InputNeeds]) -> HessianCollector:
        """Reuse the last collector if it holds all that the layers need, or else make a new one."""
        if not (self._collector and all(map(self._collector.holds, _requests(layers).values()))):
            self._collector = HessianCollector(
                self._simulator.context,
                self._simulator.reference,
                self._parts(self._samples_for(layers)),
                held_bytes=_HELD_BYTES,
                examples=(_EXAMPLE_ROWS, _EXAMPLE_ROWS),
                check=self._samples.deadline.check,
            )
        return self._collector

    def _samples_for(self, layers: Mapping[Layer, InputNeeds]) -> float:
        """The number of samples that the Hessians need.

        One large picture gives thousands of vectors.
        """
        context = self._simulator.context
        if context.padding is not None or not any(n.hessian_rows for n in layers.values()):
            return _MOST_SAMPLES
        macs = costs_of(context, self._samples.all).macs
        wanted = [n.hessian_rows * x.weight.size / (macs[x.name] or 1) for x, n in layers.items()]
        sizes = [layer.weight.size for layer in layers]
        enough = np.quantile(wanted, _SERVED_WEIGHTS, weights=sizes, method="inverted_cdf")
        return float(np.clip(np.ceil(enough), _LEAST_SAMPLES, _MOST_SAMPLES))


def _requests(layers: Mapping[Layer, InputNeeds]) -> dict[Layer, InputRequest]:
    requests = {}
    for layer, needs in layers.items():
        nodes = (layer.node, *layer.twins)
        uses = tuple(WeightInput(name_of(node.inputs[0]), node, 1) for node in nodes)
        requests[layer] = InputRequest(uses, layer.layout, needs.hessian_rows, needs.widest_hessian)
    return requests


def _result_key(layer: Layer, refine: Refine, recipe: Recipe) -> Any:
    """A cache key for a layer's result. A search refines the same layer many times."""
    config, quantizer = layer.config, layer.config.inputs.get(0)
    scales, qparams = (
        config.scales_in(recipe),
        quantizer and activation_qparams(quantizer, recipe).key,
    )
    return refine, layer.name, config.formats, config.paired, qparams, scales and scales.rounding


def _checked(results: Iterable[LayerResult]) -> list[LayerResult]:
    listed = list(results) if isinstance(results, Iterable) else [results]
    if not all(isinstance(result, LayerResult) for result in listed):
        raise OptionError(
            "the refine method of a step must yield its results, such as layer.correction(shift)."
        )
    return listed


def _with_results(recipe: Recipe, layer: Layer, results: Iterable[LayerResult]) -> Recipe:
    for result in results:
        if isinstance(result, WeightScales):
            recipe = replace(recipe, weight_scales=recipe.weight_scales | {layer.name: result})
        else:
            corrections = recipe.bias_corrections | {layer.name: result}
            recipe = replace(recipe, bias_corrections=corrections)
    return recipe
