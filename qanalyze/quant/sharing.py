"""The nodes that store one weight: a tied embedding and head, or the branches of an If."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from qanalyze.graph.operators import data_inputs, is_op, multiplies
from qanalyze.graph.weight_layout import weight_axes
from qanalyze.graph.weights import float_constant, is_embedding
from qanalyze.memory import note_read
from qanalyze.quant.plan import NodeQuantConfig
from qanalyze.quant.saturation import is_depthwise
from qanalyze.rewrite.fusion import Unit, foldable_norm

Configs = dict[str, NodeQuantConfig]


def weight_key(node: ir.Node, index: int) -> object:
    """A key that is equal for nodes that store the same weight, even if one reads it transposed."""
    array = float_constant(node.inputs[index])
    if array is None or array.ndim < 2 or not array.size:
        return node
    note_read(array.nbytes)
    return *sorted(array.shape), array.min(), array.max(), array.flat[0], array.flat[-1]


def _has_depthwise_weight(node: ir.Node) -> bool:
    weight = float_constant(node.inputs[1]) if is_op(node, "Conv") else None
    return weight is not None and is_depthwise(node, weight.shape)


class Sharing:
    """Finds which of some units share a weight."""

    def __init__(self, units: Sequence[Unit]) -> None:
        self._units = {unit.name: unit for unit in units}

    def group(self, name: str) -> list[str]:
        """The units that store this one's weight, itself included."""
        return self._groups.get(name, [name])

    def first_with(self, name: str) -> str:
        """The first unit that stores this one's weight."""
        return self.group(name)[0]

    def with_pairs(self, configs: Configs, *, depthwise: bool) -> Configs:
        """Mark as `paired` each weight that an 8-bit kernel reads, and every unit that shares it.

        A depthwise Conv cannot saturate, so it is marked only with `depthwise`.
        """
        wide = [c for c in configs.values() if c.formats[0].label == "int8"]
        heads = {c.name: self._units[c.name].head for c in wide if c.formats[0].per != "block"}
        wide = [
            configs[name] for name, head in heads.items() if multiplies(head) or is_embedding(head)
        ]
        narrow = (c for c in wide if c.formats[1].type == "int" and c.formats[1].bits <= 8)
        risky = (c for c in narrow if depthwise or not _has_depthwise_weight(heads[c.name]))
        read = {self.first_with(config.name) for config in risky}
        return configs | {
            c.name: replace(c, paired=True) for c in wide if self.first_with(c.name) in read
        }

    def with_twins(self, configs: Configs) -> Configs:
        """Set each unit's `twin` to the first unit that reads the same weight in the same way."""
        return configs | {
            name: replace(configs[name], twin=first)
            for name, first in self._twins.items()
            if name in configs
        }

    @cached_property
    def _groups(self) -> Mapping[str, list[str]]:
        by_key = defaultdict(list)
        for name, unit in self._units.items():
            stored = [at for at, v in data_inputs(unit.head) if float_constant(v) is not None]
            if stored:
                by_key[weight_key(unit.head, stored[0])].append(name)
        return {name: group for group in by_key.values() for name in group}

    @cached_property
    def _twins(self) -> dict[str, str]:
        found = {}
        for name, group in self._groups.items():
            earlier = (other for other in group[: group.index(name)] if self._alike(name, other))
            if (first := next(earlier, None)) is not None:
                found[name] = first
        return found

    def _alike(self, *names: str) -> bool:
        units = [self._units[name] for name in names]
        heads = [unit.head for unit in units]
        if not all(multiplies(u.head) and not foldable_norm(u.head) for u in units):
            return False
        one, other = (float_constant(head.inputs[1]) for head in heads)
        if one is None or other is None or not (one is other or np.array_equal(one, other)):
            return False
        ways = {
            (head.op_type, head.attributes.get_int("group", 1), weight_axes(head, 1, one.ndim))
            for head in heads
        }
        return len(ways) == 1
