"""Storing each array once: also a tied weight, and one that several branches read."""

from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.graph.traverse import name_of
from qanalyze.metrics.figures import Array
from qanalyze.quant.emit import NodeBuilder
from qanalyze.quant.qparams import QuantParams


class WeightStore:
    """The weights that one rewrite has stored."""

    def __init__(self, main: ir.Graph, *, across: bool, turning: bool) -> None:
        """`across` shares them between graphs, and `turning` also through a Transpose."""
        self._main, self._across, self._turning = main, across, turning
        self._stored: dict[Any, list[tuple[Array, ir.Value]]] = {}

    def matrix(
        self, builder: NodeBuilder, qparams: QuantParams, part: str, array: Array
    ) -> ir.Value:
        """A weight's integers or its blocks' scales, which another node may have transposed."""
        ends = qparams.scale.min().item(), qparams.scale.max().item()
        known = self._known(builder, part, ends, array.dtype, *sorted(array.shape))
        may_turn = self._turning and array.ndim == 2
        may_turn &= array.dtype.kind in "iu" or array.dtype == np.float32
        for other, value in known if may_turn else ():
            if not _same(array, other) and _same(array, other.T):
                return builder.node("Transpose", [self._visible(value, builder)], perm=[1, 0])
        return self._among(known, builder, part, array)

    def constant(self, builder: NodeBuilder, part: str, array: Array) -> ir.Value:
        """Any other array."""
        known = self._known(builder, array.dtype, array.shape, array.flat[:4].tobytes())
        return self._among(known, builder, part, array)

    def _known(self, builder: NodeBuilder, *key: Any) -> list[tuple[Array, ir.Value]]:
        return self._stored.setdefault((None if self._across else builder.graph, key), [])

    def _among(
        self, known: list[tuple[Array, ir.Value]], builder: NodeBuilder, part: str, array: Array
    ) -> ir.Value:
        for other, value in known:
            if _same(array, other):
                return self._visible(value, builder)
        known.append((array, builder.constant(part, array)))
        return known[-1][1]

    def _visible(self, value: ir.Value, builder: NodeBuilder) -> ir.Value:
        if value.graph is not None and value.graph not in (builder.graph, self._main):
            self._main.register_initializer(value.graph.initializers.pop(name_of(value)))
        return value


def _same(one: Array, other: Array) -> bool:
    if one.shape != other.shape:
        return False
    return np.array_equal(one.flat[:64], other.flat[:64]) and np.array_equal(one, other)
