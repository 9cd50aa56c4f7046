"""What a placement costs to run and to store."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import onnx_ir as ir

from qanalyze.context.model import ModelContext
from qanalyze.data import Batch, Dataset
from qanalyze.data.split import thinned
from qanalyze.execute.frame import Frame
from qanalyze.execute.observer import REFERENCE, Key, Observer
from qanalyze.execute.paired import PairedExecutor, frames
from qanalyze.graph.cost import multiply_accumulates
from qanalyze.graph.operators import is_op, operator
from qanalyze.graph.traverse import name_of, writes
from qanalyze.graph.weights import float_constant
from qanalyze.quant.plan import NodeQuantConfig, QuantPlan
from qanalyze.recipes.formats import FLOAT, Format
from qanalyze.results.tune import FormatShare
from qanalyze.rewrite.fusion import Unit, find_units

_COUNTED_BATCHES = 8


def costs_of(context: ModelContext, data: Dataset) -> "ComputeCosts":
    """The model's costs, counted on a few batches of the data and cached."""
    key = context.reference, data, context.padding, context.target.speed
    return context.cache.get(
        "costs", key, lambda: ComputeCosts(context, thinned(data, _COUNTED_BATCHES))
    )


class ComputeCosts:
    """The work of each node for one sample, averaged over some data.

    Adjustments do not change it.
    """

    def __init__(self, context: ModelContext, data: Dataset) -> None:
        reference = context.reference
        self._units = find_units(reference.bodies.unfolded(reference.nodes))
        self._heads = {unit.name: unit.head for unit in self._units}
        self._outputs = {unit.name: unit.outputs for unit in self._units}
        self.macs: dict[str, float] = defaultdict(float)
        self.elements: dict[str, float] = defaultdict(float)
        """The number of elements in each unit's output."""
        self.input_elements: dict[tuple[str, int], float] = defaultdict(float)
        self.runs: dict[str, float] = defaultdict(float)
        """How often each unit runs for one sample, which is more than once in a loop."""
        top = [unit for unit in self._units if unit.head.graph is reference.model.graph]
        alike: dict[Hashable, list[Batch]] = defaultdict(list)
        for batch in data:
            alike[Frame(batch, context.padding).signature].append(batch)
        firsts = [batches[0] for batches in alike.values()]
        for frame in frames(reference, firsts, context.padding, ahead=True):
            shapes = {name: layout.shape for name, layout in frame.layouts.items()}
            for unit in top:
                self._count(unit, shapes, len(alike[frame.signature]) / data.samples)
        inner = [
            _ShapeObserver(unit, partial(self._count, unit, share=1 / data.samples))
            for unit in self._units
            if unit.head.graph is not reference.model.graph
        ]
        if inner:
            PairedExecutor(reference, inner).run(data)
        self.of_float = self.cost(QuantPlan([], []))
        self._speed = context.target.speed
        self.work = sum(map(self.time, self._heads))
        """The time of the float model, in multiply-accumulates."""

    def time(self, node: str) -> float:
        """The time of one node in float, in multiply-accumulates."""
        return self.macs[node] + self._speed.element * self.elements[node] + self._reading(node)

    def _reading(self, node: str) -> float:
        """The time to read a layer's float weights.

        A lookup reads only a few rows, and counts as 0.
        """
        values = sum(self.weight_values(node, at) for at in (0, 1)) if self.macs[node] else 0
        return self._speed.weight * values

    def integer_saving(self, unit: NodeQuantConfig) -> float:
        """The time that a node saves in integers, if its inputs and outputs are integers too."""
        speed, head = self._speed, self._heads[unit.name]
        is_grouped = unit.op == "Conv" and head.attributes.get_int("group", 1) > 1
        share = speed.grouped_saving if is_grouped else speed.integer_saving
        return share * self.macs[unit.name] + 0.75 * self._reading(unit.name)

    def conversion_time(self, region: Sequence[NodeQuantConfig]) -> float:
        """The time of quantizing what enters some nodes, and of dequantizing what leaves them."""
        return sum(self._conversions(region).values())

    def speedup(self, regions: Sequence[Sequence[NodeQuantConfig]]) -> float:
        """Estimate the whole model's speed-up over float, with these regions in integers.

        Besides each node's saving and each conversion, it counts what adds up over a whole CNN: the
        cost of calling the conversions, the narrow Convs that gain nothing, and the changes of
        layout that the float model makes anyway.
        """
        saved = 0.0
        for region in regions:
            saved += sum(self.integer_saving(u) for u in region if not self._is_narrow(u))
            for value, time in self._conversions(region).items():
                saved -= self._speed.call + (0 if _changes_layout_anyway(value) else time)
        return self.work / max(self.work - saved, 1)

    def _is_narrow(self, unit: NodeQuantConfig) -> bool:
        head = self._heads[unit.name]
        weight = float_constant(head.inputs[1]) if unit.op == "Conv" else None
        return weight is not None and max(len(weight), weight[0].size) <= self._speed.narrow

    def _conversions(self, region: Sequence[NodeQuantConfig]) -> dict[ir.Value | None, float]:
        """The conversion time of each tensor that enters or leaves a region."""
        speed, names = self._speed, {unit.name for unit in region}
        made = {quantizer.source for unit in region for quantizer in unit.outputs}
        edge: dict[str, tuple[ir.Value | None, float]] = {}
        for unit in region:
            is_matrix = unit.op in ("MatMul", "Gemm")
            price = speed.conversion if is_matrix else speed.convolution_conversion
            for index, quantizer in unit.inputs.items():
                if quantizer.source not in made:
                    time = price * self.input_elements[unit.name, index]
                    edge[quantizer.source] = self._heads[unit.name].inputs[index], time
            if not unit.outputs:
                continue
            for value in self._outputs[unit.name]:
                readers = (node for node in value.consumers() if not operator(node).keeps_scale)
                if value.is_graph_output() or not names.issuperset(map(name_of, readers)):
                    edge[name_of(value)] = value, price * self.elements[unit.name]
        times: dict[ir.Value | None, float] = defaultdict(float)
        for tensor, time in edge.values():
            times[tensor] += time
        return times

    def _count(self, unit: Unit, known: Mapping[str, tuple[int, ...]], share: float) -> None:
        shapes = {
            name_of(v): known.get(name_of(v), (0,))
            for v in (*unit.head.inputs, *unit.head.outputs, *unit.outputs)
        }
        self.runs[unit.name] += share
        self.elements[unit.name] += share * sum(math.prod(shapes[name_of(v)]) for v in unit.outputs)
        for at, value in enumerate(unit.head.inputs):
            self.input_elements[unit.name, at] += share * math.prod(shapes[name_of(value)])
        self.macs[unit.name] += share * multiply_accumulates(unit.head, shapes)

    def cost(self, plan: QuantPlan) -> float:
        """Σ multiply-accumulates × weight bits × activation bits."""
        return sum(macs * one.bits * other.bits for macs, one, other in self._layer_formats(plan))

    def share(self, cost: float) -> float:
        """A cost as a share of the float model's."""
        return cost / self.of_float if self.of_float else 1.0

    def mix(self, plan: QuantPlan) -> list[FormatShare]:
        """Break the multiply-accumulates down by their operands' formats, the largest first."""
        macs: dict[str, float] = defaultdict(float)
        nodes: Counter[str] = Counter()
        for count, one, other in self._layer_formats(plan):
            label = f"{one.label} x {other.label}"
            macs[label] += count
            nodes[label] += 1
        total = sum(macs.values())
        shares = [
            FormatShare(formats=label, nodes=nodes[label], macs=round(count), share=count / total)
            for label, count in macs.items()
        ]
        return sorted(shares, key=lambda row: -row.share)

    def weight_values(self, node: str, index: int) -> int:
        """The number of values in a node's weight."""
        head = self._heads.get(node)
        array = None if head is None else float_constant(head.inputs[index])
        return 0 if array is None else array.size

    def weight_bytes(self, plan: QuantPlan, start: QuantPlan) -> int:
        """The bytes under `plan` of the weights that `start` quantizes, each counted once."""
        now = {unit.name: unit.weights for unit in plan.units}
        bits = {}
        for unit in (unit for unit in start.units if unit.name in self._heads):
            for index in unit.weights:
                width = stored_bits(now.get(unit.name, {}).get(index, FLOAT))
                weight = self._heads[unit.name].inputs[index]
                bits[weight, width] = width * self.weight_values(unit.name, index)
        return int(sum(bits.values()) // 8)

    def _layer_formats(self, plan: QuantPlan) -> Iterator[tuple[float, Format, Format]]:
        """Yield each layer's multiply-accumulates, weight format and activation format."""
        configs = {unit.name: unit for unit in plan.units}
        already_rounded: dict[str, Format] = {}
        for unit in self._units:
            config, head = configs.get(unit.name), unit.head
            formats = {
                i: already_rounded.get(name_of(value), FLOAT) for i, value in enumerate(head.inputs)
            }
            if config is not None:
                formats |= {i: q.format for i, q in config.inputs.items()} | config.weights
            if operator(head).keeps_scale and float_constant(head.inputs[0]) is None:
                already_rounded.update(dict.fromkeys(map(name_of, unit.outputs), formats[0]))
            already_rounded.update((q.tensor, q.format) for q in (config.outputs if config else ()))
            if macs := self.macs[unit.name]:
                weight = 0 if float_constant(head.inputs[0]) is not None else 1
                yield macs, formats[weight], formats[1 - weight]


def _changes_layout_anyway(value: ir.Value | None) -> bool:
    """Whether a tensor lies between a Conv and arithmetic with a constant.

    onnxruntime runs float Convs in a blocked layout, which it must leave for such arithmetic. That
    takes about as long as converting to integers or back.
    """
    beside = [value.producer(), *value.consumers()] if value is not None else []
    arithmetic = (node for node in beside if node and is_op(node, "Add", "Sub", "Mul", "Div"))
    has_constant = any(float_constant(x) is not None for node in arithmetic for x in node.inputs)
    return has_constant and not any(is_op(node, "MatMul", "Gemm") for node in beside)


@dataclass(frozen=True, eq=False)
class _ShapeObserver(Observer[None]):
    """Reports the shapes of a unit's tensors each time that the unit runs."""

    unit: Unit
    tell: Callable[[Mapping[str, tuple[int, ...]]], None]
    in_order = True

    @cached_property
    def keys(self) -> Sequence[Key]:
        values = (*self.unit.head.inputs, *writes(self.unit.head), *self.unit.outputs)
        return [(REFERENCE, name_of(v)) for v in values if v and not v.is_initializer()]

    def start(self) -> None:
        return None

    def add(self, sums: None, values: Sequence[Any], frame: Frame) -> None:
        pairs = zip(self.keys, values, strict=True)
        self.tell({name: getattr(value, "shape", (0,)) for (_, name), value in pairs})


def stored_bits(format: Format, *, half_scales: bool = False) -> float:
    """The stored bits of one weight value, with its share of a block's scale and zero point."""
    if format.type != "int":
        return format.bits
    width = format.container_bits(weight=True)
    scale = FLOAT.bits // 2 if half_scales else FLOAT.bits
    return width + (scale + width * (not format.symmetric)) / (format.block_size or math.inf)
