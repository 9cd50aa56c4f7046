"""What must be known of each LiteRT operator that is written, as one table."""

from dataclasses import dataclass

import numpy as np

from qanalyze.tflite.tensors import LiteOperation


@dataclass(frozen=True)
class Kernel:
    """One row of the table. `version` is the operator's first version that takes int8."""

    version: int
    options: str | None = None
    """The schema's table for its options."""
    most_axes: int = 8
    micro_axes: int = 6
    """The same on TFLite Micro. It is 0 if that has no int8 kernel for the operator."""
    takes_int64: bool = True


KERNELS = {
    "ABS": Kernel(2, takes_int64=False),
    "ADD": Kernel(2, "AddOptions"),
    "ARG_MAX": Kernel(2, "ArgMaxOptions"),
    "ARG_MIN": Kernel(2, "ArgMinOptions"),
    "AVERAGE_POOL_2D": Kernel(2, "Pool2DOptions"),
    "BATCH_MATMUL": Kernel(2, "BatchMatMulOptions", 5),
    "CAST": Kernel(1),
    "CONCATENATION": Kernel(2, "ConcatenationOptions", 6),
    "CONV_2D": Kernel(3, "Conv2DOptions"),
    "DEPTHWISE_CONV_2D": Kernel(3, "DepthwiseConv2DOptions"),
    "DEPTH_TO_SPACE": Kernel(2, "DepthToSpaceOptions"),
    "DIV": Kernel(2, "DivOptions", takes_int64=False),
    "ELU": Kernel(1),
    "EQUAL": Kernel(2),
    "EXP": Kernel(2, micro_axes=0),
    "FULLY_CONNECTED": Kernel(4, "FullyConnectedOptions"),
    "GATHER": Kernel(2, "GatherOptions"),
    "GATHER_ND": Kernel(1),
    "GELU": Kernel(2, "GeluOptions", micro_axes=0),
    "GREATER": Kernel(2),
    "GREATER_EQUAL": Kernel(2),
    "HARD_SWISH": Kernel(1),
    "L2_NORMALIZATION": Kernel(2, "L2NormOptions"),
    "LEAKY_RELU": Kernel(1, "LeakyReluOptions"),
    "LESS": Kernel(2),
    "LESS_EQUAL": Kernel(2),
    "LOG": Kernel(2, micro_axes=0),
    "LOGICAL_AND": Kernel(1),
    "LOGICAL_NOT": Kernel(1),
    "LOGICAL_OR": Kernel(1),
    "LOGISTIC": Kernel(2),
    "LOG_SOFTMAX": Kernel(2),
    "MAXIMUM": Kernel(2),
    "MAX_POOL_2D": Kernel(2, "Pool2DOptions"),
    "MEAN": Kernel(2, "ReducerOptions", 6),
    "MINIMUM": Kernel(2),
    "MIRROR_PAD": Kernel(2, "MirrorPadOptions"),
    "MUL": Kernel(2, "MulOptions"),
    "NOT_EQUAL": Kernel(2),
    "PAD": Kernel(2, most_axes=5),
    "PADV2": Kernel(2, most_axes=5),
    "PRELU": Kernel(1),
    "QUANTIZE": Kernel(1),
    "REDUCE_MAX": Kernel(2, "ReducerOptions", 6),
    "REDUCE_MIN": Kernel(2, "ReducerOptions", 6),
    "REDUCE_PROD": Kernel(2, "ReducerOptions", micro_axes=0),
    "RELU": Kernel(2),
    "RESHAPE": Kernel(1),
    "RESIZE_BILINEAR": Kernel(3, "ResizeBilinearOptions"),
    "RESIZE_NEAREST_NEIGHBOR": Kernel(3, "ResizeNearestNeighborOptions"),
    "SELECT_V2": Kernel(1),
    "SOFTMAX": Kernel(2, "SoftmaxOptions"),
    "SPACE_TO_DEPTH": Kernel(2, "SpaceToDepthOptions"),
    "SQRT": Kernel(2, micro_axes=0),
    "STRIDED_SLICE": Kernel(2, "StridedSliceOptions", micro_axes=4),
    "SUB": Kernel(2, "SubOptions"),
    "SUM": Kernel(2, "ReducerOptions", 6),
    "TANH": Kernel(2),
    "TILE": Kernel(1, micro_axes=0),
    "TOPK_V2": Kernel(2, micro_axes=0),
    "TRANSPOSE": Kernel(2, micro_axes=5),
    "TRANSPOSE_CONV": Kernel(3, "TransposeConvOptions"),
}


def _rank(operation: LiteOperation) -> int:
    return max(len(tensor.shape) for tensor in (*operation.inputs, *operation.outputs))


def _has_int64(operation: LiteOperation) -> bool:
    return any(tensor.dtype == np.int64 for tensor in (*operation.inputs, *operation.outputs))


def refusal(operation: LiteOperation) -> str | None:
    """Why LiteRT's kernel would not take these tensors."""
    kernel = KERNELS[operation.kernel]
    if _rank(operation) > kernel.most_axes:
        return f"LiteRT's {operation.kernel} takes at most {kernel.most_axes} axes"
    if not kernel.takes_int64 and _has_int64(operation):
        return f"LiteRT's {operation.kernel} takes no int64"
    return None


def runs_on_micro(operation: LiteOperation) -> bool:
    """Whether TFLite Micro has a kernel for it too."""
    most = KERNELS[operation.kernel].micro_axes
    return most > 0 and not _has_int64(operation) and _rank(operation) <= most
