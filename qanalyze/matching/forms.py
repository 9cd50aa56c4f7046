"""The quantized and fused operators that stand for a plain float one, as one table."""

from dataclasses import dataclass

import onnx_ir as ir

from qanalyze.graph.operators import is_known

Slot = tuple[int, int | None, int | None]
"""Where a node keeps an operand, its scale and its zero point."""


@dataclass(frozen=True)
class OperatorForm:
    """How to read a node as the float operator `op`."""

    op: str
    inputs: tuple[Slot, ...]
    """In the order of the float operator's inputs."""
    output: tuple[int, int] | None = None
    """Where the scale and zero point of an integer output are."""
    accumulates: bool = False
    """Whether it outputs int32 sums, which the nodes after it turn into floats."""
    packed: bool = False
    """Whether its weight is stored in a packed layout of its own."""
    dynamic: bool = False
    """Whether it quantizes its first input itself."""


def _plain(*indices: int) -> tuple[Slot, ...]:
    return tuple((index, None, None) for index in indices)


_ONE: tuple[Slot, ...] = ((0, 1, 2),)
_TWO: tuple[Slot, ...] = ((0, 1, 2), (3, 4, 5))

_FORMS: dict[str, OperatorForm] = {
    "QLinearConv": OperatorForm("Conv", _TWO + _plain(8), (6, 7)),
    "QLinearMatMul": OperatorForm("MatMul", _TWO, (6, 7)),
    "QGemm": OperatorForm("Gemm", _TWO + _plain(6), (7, 8)),
    "QLinearWhere": OperatorForm("Where", ((0, None, None), (1, 2, 3), (4, 5, 6)), (7, 8)),
    **{f"QLinear{op}": OperatorForm(op, _TWO, (6, 7)) for op in ("Add", "Mul")},
    **{
        f"QLinear{op}": OperatorForm(op, _ONE, (3, 4))
        for op in (
            "AveragePool",
            "GlobalAveragePool",
            "LeakyRelu",
            "ReduceMean",
            "Sigmoid",
            "Softmax",
        )
    },
    "ConvInteger": OperatorForm("Conv", ((0, None, 2), (1, None, 3)), accumulates=True),
    "MatMulInteger": OperatorForm("MatMul", ((0, None, 2), (1, None, 3)), accumulates=True),
    "MatMulIntegerToFloat": OperatorForm("MatMul", ((0, 2, 4), (1, 3, 5), *_plain(6))),
    "DynamicQuantizeMatMul": OperatorForm(
        "MatMul", (*_plain(0), (1, 2, 3), *_plain(4)), dynamic=True
    ),
    "DynamicQuantizeLSTM": OperatorForm(
        "LSTM", (*_plain(0), (1, 8, 9), (2, 10, 11), *_plain(3, 4, 5, 6, 7)), dynamic=True
    ),
    "QAttention": OperatorForm("Attention", ((0, 3, 6), (1, 4, 7), *_plain(2, 5, 8))),
    "MatMulNBits": OperatorForm("MatMul", _plain(0, 1, 5), packed=True),
    "MatMulBnb4": OperatorForm("MatMul", _plain(0, 1), packed=True),
    "GatherBlockQuantized": OperatorForm("Gather", _plain(0, 1), packed=True),
    "FusedConv": OperatorForm("Conv", _plain(0, 1, 2, 3)),
    "FusedGemm": OperatorForm("Gemm", _plain(0, 1, 2)),
}


def form_of(node: ir.Node) -> OperatorForm:
    """The table's row for a node. Any other node stands for itself."""
    if is_known(node, "QLinearConcat"):
        parts = tuple((at, at + 1, at + 2) for at in range(2, len(node.inputs), 3))
        return OperatorForm("Concat", parts, (0, 1))
    if is_known(node, *_FORMS):
        return _FORMS[node.op_type]
    return OperatorForm(node.op_type, _plain(*range(len(node.inputs))))
