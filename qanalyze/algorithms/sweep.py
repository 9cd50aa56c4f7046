"""The sweep: carrying the samples through the graph, and refining each layer on the way.

The float activations advance a few layers at a time (`calibration/collector.py`). If a step asks
for a layer's quantized input, the quantized activations advance beside them. Each layer then runs
on those as it has just been refined, so that the next layer sees the error that really reaches it.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qanalyze.algorithms.layers import Layer
from qanalyze.algorithms.trials import Deadline
from qanalyze.calibration.collector import HessianCollector
from qanalyze.calibration.hessians import InputHessian, InputRequest, WeightInput
from qanalyze.data import Dataset
from qanalyze.data.split import at_most
from qanalyze.errors import OptionError
from qanalyze.evaluate.cost import costs_of
from qanalyze.evaluate.variants import VariantRunner
from qanalyze.execute.frame import Frame
from qanalyze.execute.resuming import Values
from qanalyze.graph.traverse import name_of
from qanalyze.parallel import in_parallel
from qanalyze.progress import track
from qanalyze.quant.rewrite import activation_grid
from qanalyze.quant.simulate import Simulator
from qanalyze.recipes.recipe import BiasShift, Recipe, WeightScales

LayerResult = WeightScales | BiasShift

_HELD_BYTES = 1 << 28
_EXAMPLE_ROWS = 192
_LEAST_SAMPLES, _MOST_SAMPLES = 8, 128
_SERVED_WEIGHTS = 0.9
"""The sweep takes enough samples to give the layers with this share of the weights their rows."""


@dataclass(frozen=True)
class Samples:
    """The calibration data. Steps learn from one part, and are judged on the other."""

    all: Dataset
    train: Dataset
    validation: Dataset
    """The same as `train` if the data cannot be divided."""
    deadline: Deadline
    """Every run on them checks it."""

    @property
    def parts(self) -> list[Dataset]:
        """Those that together are all the samples."""
        return [self.train] if self.validation is self.train else [self.train, self.validation]


@dataclass(frozen=True)
class InputNeeds:
    """What a step must know of one layer's input, besides a few hundred example vectors."""

    hessian_rows: int = 0
    """The vectors that go into its Hessian. One that an earlier step has left may have more."""
    widest_hessian: int = 1536
    """A Hessian with more inputs keeps only blocks of at most this size along its diagonal."""
    quantized: bool = False
    """It also needs the input as the quantized model gives it. That takes a second run."""


@dataclass(frozen=True)
class LayerInputs:
    """The vectors that a layer's weight multiplies."""

    exact: InputHessian
    """In the float model."""
    quantized: InputHessian | None = None
    """The same vectors in the model as it is quantized so far, before the layer's own quantizer.
    None unless a step needs them, and for a layer inside an If or a Loop, or with a shared weight.
    """


Refine = Callable[[Layer, LayerInputs, Recipe], Iterable[LayerResult]]


class Sweep:
    """Sweeps one float model. It keeps the layers' inputs if they are small, and every result."""

    def __init__(self, simulator: Simulator, samples: Samples) -> None:
        self._simulator, self._samples = simulator, samples
        self._collector: HessianCollector | None = None
        self._known: dict[Any, list[LayerResult]] = {}

    def refine(
        self, layers: Mapping[Layer, InputNeeds], refine: Refine, recipe: Recipe, label: str
    ) -> tuple[Recipe, list[str]]:
        """`recipe` with what `refine` gives for each layer, and the layers that it changed."""
        # The weight of a grouped ConvTranspose has no form as matrices.
        layers = {x: n for x, n in layers.items() if x.layout.outputs_first or x.layout.groups == 1}
        if any(needs.quantized for needs in layers.values()):
            results = dict(track(self._in_turn(layers, refine, recipe), label, len(layers)))
        else:
            keys = {layer: _result_key(layer, refine, recipe) for layer in layers}
            new = {layer: layers[layer] for layer in layers if keys[layer] not in self._known}
            for layer, found in track(self._side_by_side(new, refine, recipe), label, len(new)):
                self._known[keys[layer]] = found
            results = {layer: self._known[keys[layer]] for layer in layers}
        for layer in layers:
            recipe = _with_results(recipe, layer, results[layer])
        return recipe, [layer.name for layer in layers if results[layer]]

    def _side_by_side(
        self, layers: Mapping[Layer, InputNeeds], refine: Refine, recipe: Recipe
    ) -> Iterator[tuple[Layer, list[LayerResult]]]:
        """Layers that need only the float input do not depend on each other."""
        if not layers:
            return
        collector, requests = self._collector_for(layers), _requests(layers)

        def work(layer: Layer, worker: int) -> tuple[Layer, list[LayerResult]]:
            self._samples.deadline.check()
            return layer, _checked(refine(layer, LayerInputs(collector[requests[layer]]), recipe))

        for ready in collector.gather(requests.values()):
            group = [layer for layer in layers if requests[layer] in ready]
            yield from in_parallel(work, group, self._simulator.context.runtime.workers)

    def _in_turn(
        self, layers: Mapping[Layer, InputNeeds], refine: Refine, recipe: Recipe
    ) -> Iterator[tuple[Layer, list[LayerResult]]]:
        collector, requests = self._collector_for(layers), _requests(layers)
        activations = _QuantizedActivations(self._simulator, recipe, layers)
        waiting, exact = deque(layers), dict[InputRequest, InputHessian]()
        for ready in collector.gather(requests.values(), with_frames=True):
            exact |= {request: collector[request] for request in ready}
            while waiting and requests[waiting[0]] in exact:
                self._samples.deadline.check()
                layer = waiting.popleft()
                values = activations.input_of(layer, recipe, collector.frames)
                quantized = collector.of_values(requests[layer], values) if values else None
                inputs = LayerInputs(exact.pop(requests[layer]), quantized)
                results = _checked(refine(layer, inputs, recipe))
                recipe = _with_results(recipe, layer, results)
                yield layer, results

    def _collector_for(self, layers: Mapping[Layer, InputNeeds]) -> HessianCollector:
        """The one that holds all that is needed, or else a new one with enough samples."""
        if not (self._collector and all(map(self._collector.holds, _requests(layers).values()))):
            simulator, samples = self._simulator, self._samples
            train, validation = samples.train, samples.validation
            if simulator.context.language and not simulator.placement.holder:
                # A decoding step adds one vector to each Hessian, and a whole cache to the memory.
                train, validation = (d.subset(d.stream_starts) for d in (train, validation))
            wanted = self._samples_for(layers)
            self._collector = HessianCollector(
                simulator.context,
                simulator.reference,
                (at_most(train, wanted), at_most(validation, max(wanted / 3, 2))),
                held_bytes=_HELD_BYTES,
                examples=(_EXAMPLE_ROWS, _EXAMPLE_ROWS),
                check=samples.deadline.check,
            )
        return self._collector

    def _samples_for(self, layers: Mapping[Layer, InputNeeds]) -> float:
        """A sample of a large picture or a long sound gives a layer thousands of vectors."""
        context = self._simulator.context
        if context.padding is not None or not any(n.hessian_rows for n in layers.values()):
            return _MOST_SAMPLES
        macs = costs_of(context, self._samples.all).macs
        wanted = [n.hessian_rows * x.weight.size / (macs[x.name] or 1) for x, n in layers.items()]
        sizes = [layer.weight.size for layer in layers]
        enough = np.quantile(wanted, _SERVED_WEIGHTS, weights=sizes, method="inverted_cdf")
        return float(np.clip(np.ceil(enough), _LEAST_SAMPLES, _MOST_SAMPLES))


class _QuantizedActivations:
    """The live tensors of the quantized model for each batch, at one place in the graph."""

    def __init__(self, simulator: Simulator, recipe: Recipe, layers: Iterable[Layer]) -> None:
        self._units = simulator.placement.plan(recipe).units
        top = [layer for layer in layers if layer.name not in simulator.placement.holder]
        outputs = [layer.config.tensor for layer in top]
        self._runner = VariantRunner(simulator, {u.name for u in self._units}, outputs)
        self._names = {layer.name for layer in top if not layer.twins}
        self._values: list[Values] = []
        self._stage = 0

    def input_of(self, layer: Layer, recipe: Recipe, frames: Sequence[Frame]) -> list[Any]:
        """Advance to a layer, with the earlier ones as in `recipe`, and give each batch's input."""
        runner, executor = self._runner, self._runner.executor
        if layer.name not in self._names:
            return []
        stop = runner.stage_of(layer.name)
        passed = [
            unit
            for unit in self._units
            if runner.reaches(unit.name) and self._stage <= runner.stage_of(unit.name) < stop
        ]
        stages = runner.stages(runner.variant(passed, recipe))
        before = self._values or [executor.start(frame.batch.feed) for frame in frames]
        self._values = list(
            in_parallel(
                lambda values, _: executor.resume(values, self._stage, stop, stages),
                before,
                executor.workers,
            )
        )
        self._stage = stop
        runner.sessions.forget()
        return [values[layer.source] for values in self._values]


def _requests(layers: Mapping[Layer, InputNeeds]) -> dict[Layer, InputRequest]:
    requests = {}
    for layer, needs in layers.items():
        nodes = (layer.node, *layer.twins)
        uses = tuple(WeightInput(name_of(node.inputs[0]), node, 1) for node in nodes)
        requests[layer] = InputRequest(uses, layer.layout, needs.hessian_rows, needs.widest_hessian)
    return requests


def _result_key(layer: Layer, refine: Refine, recipe: Recipe) -> Any:
    """Equal wherever a step would refine a layer alike. A search asks again and again."""
    config, quantizer = layer.config, layer.config.inputs.get(0)
    scales, grid = config.scales_in(recipe), quantizer and activation_grid(quantizer, recipe).key
    return refine, layer.name, config.formats, config.paired, grid, scales and scales.rounding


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
