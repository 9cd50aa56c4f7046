"""The exact integer sums of a convolution or a matrix multiplication.

Operands are integers less their zero points, held in float arrays. BLAS adds them exactly as long
as no partial sum passes 2^24 in float32 or 2^53 in float64, so the bound picks the type.
onnxruntime convolves only in float32, so there the operands are split into digits that fit.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.execute.resuming import NodeSession
from qanalyze.execute.runtime import Runtime
from qanalyze.metrics.figures import Array

Span = tuple[int, int]
"""The least and the greatest integer of an operand. It includes 0."""


def exact_type(bound: float) -> type[Any]:
    """The fastest type that holds every integer up to `bound`."""
    return np.float32 if bound <= 2**24 else np.float64 if bound <= 2**53 else np.int64


class Product:
    """A Conv, ConvTranspose, Gemm or MatMul, without its bias."""

    def __init__(self, op: str, attributes: Sequence[ir.Attr]) -> None:
        operands = [ir.Value(name=name) for name in ("x", "w")]
        self.node = ir.Node("", op, operands, attributes, outputs=[ir.Value(name="sums")])
        self.group = self.node.attributes.get_int("group", 1)
        self.transposed = [self.node.attributes.get_int(key, 0) for key in ("transA", "transB")]
        self.convolves = op in ("Conv", "ConvTranspose")
        """Whether it is a convolution, whose output channels lie on axis 1, before the spatial
        axes."""

    def dots(self, x: Array, w: Array, bound: float) -> Array:
        """Σ x·w for each output element, given that no partial sum is beyond `bound`."""
        dtype = exact_type(bound)
        if self.convolves:
            return self._convolve(x, w) if dtype is np.float32 else self._convolve_digits(x, w)
        x, w = (side.astype(dtype, copy=False) for side in (x, w))
        return np.asarray(self._oriented(x, 0) @ self._oriented(w, 1))

    def reach(self, fixed: Array, index: int, spans: Sequence[Span]) -> tuple[Array, Array]:
        """The least and greatest sums when operand `index` is `fixed` and the other is free.

        The other stays within one of `spans`. Both arrays broadcast against the output.
        """
        ups, downs = (self._totals(part(fixed, 0), index) for part in (np.maximum, np.minimum))
        least = np.min([ups * low + downs * high for low, high in spans], axis=(0, 1))
        most = np.max([ups * high + downs * low for low, high in spans], axis=(0, 1))
        return np.asarray(least), np.asarray(most)

    def _totals(self, terms: Array, index: int) -> Array:
        """For each set of terms that can meet in one output element, their sum by channel."""
        if not self.convolves:
            terms = self._oriented(terms, index)
            axis = -1 if index == 0 or terms.ndim == 1 else -2
            return np.asarray(terms.sum(axis, np.float64, keepdims=terms.ndim > 1))[None]
        spatial = (1,) * (terms.ndim - 2)
        if self.node.op_type == "Conv":
            return np.reshape(terms.reshape(len(terms), -1).sum(1, np.float64), (1, -1, *spatial))
        taps = terms.reshape(self.group, -1, *terms.shape[1:]).sum(1, np.float64)
        phases: dict[tuple[int, ...], Any] = {}
        strides, dilations = (
            self.node.attributes.get_ints(key) or spatial for key in ("strides", "dilations")
        )
        for tap in np.ndindex(terms.shape[2:]):
            phase = tuple(k * d % s for k, d, s in zip(tap, dilations, strides, strict=True))
            phases[phase] = phases.get(phase, 0) + taps[(..., *tap)]
        return np.reshape(list(phases.values()), (len(phases), -1, *spatial))

    def _oriented(self, operand: Array, index: int) -> Array:
        return operand.T if self.transposed[index] else operand

    @cached_property
    def _session(self) -> NodeSession:
        model = ir.Model(ir.Graph([], [], nodes=[], opset_imports={"": 11}), ir_version=6)
        types = dict.fromkeys(("x", "w"), "tensor(float)")
        return NodeSession.of_nodes(model, [self.node], ["sums"], types, Runtime())

    def _convolve(self, x: Array, w: Array) -> Array:
        return np.asarray(self._session.run({"x": x, "w": w})["sums"])

    def _convolve_digits(self, x: Array, w: Array) -> Array:
        """Split the wider operand into a high and a low digit, until float32 holds each sum."""
        x_peak, w_peak = (int(np.abs(side).max()) for side in (x, w))
        terms = w.size // w.shape[0 if self.node.op_type == "Conv" else 1]
        base = 1 << max(x_peak, w_peak).bit_length() // 2
        if base == 1 or exact_type(x_peak * w_peak * terms) is np.float32:
            return self._convolve(x, w).astype(np.int64)
        wider = x if x_peak > w_peak else w
        high = np.rint(wider / base)
        high_sums, low_sums = (
            self._convolve_digits(digit, w) if wider is x else self._convolve_digits(x, digit)
            for digit in (high, wider - base * high)
        )
        return np.asarray(base * high_sums + low_sums)
