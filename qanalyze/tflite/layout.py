"""Keeping channels last without needless Transposes.

ONNX has its channels first, and LiteRT last. So each tensor is stored with its axes in some order,
and stays so until an operator needs another. An ONNX Transpose only changes what the axes are
called, and a Reshape moves data only if it merges axes that are not stored side by side.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

from qanalyze.tflite.tensors import LiteTensor, Shape, reshape, transpose

T = TypeVar("T")


def channels_last(rank: int) -> Shape:
    """The order in which LiteRT's convolutions store ONNX's axes."""
    return (0, *range(2, rank), 1) if rank > 2 else tuple(range(rank))


@dataclass(frozen=True)
class TensorView:
    """An ONNX value `x`, stored as `x.transpose(order)`."""

    tensor: LiteTensor
    order: Shape

    @classmethod
    def plain(cls, tensor: LiteTensor) -> Self:
        """A view of a tensor that has its axes in ONNX's order."""
        return cls(tensor, tuple(range(len(tensor.shape))))

    @property
    def rank(self) -> int:
        return len(self.order)

    @property
    def shape(self) -> Shape:
        """The shape in ONNX's order of the axes."""
        return tuple(self.tensor.shape[self.order.index(axis)] for axis in range(self.rank))

    def position(self, axis: int) -> int:
        """Where an ONNX axis, which may count from the end, is stored."""
        return self.order.index(axis % self.rank)

    def in_order(self, per_axis: Sequence[T]) -> list[T]:
        """One item for each ONNX axis, sorted as the axes are stored."""
        return [per_axis[axis] for axis in self.order]

    def holding(self, tensor: LiteTensor) -> "TensorView":
        """Another tensor in the same order."""
        return TensorView(tensor, self.order)

    def arranged(self, order: Sequence[int] | None = None) -> "TensorView":
        """The same value stored in `order`, or else in ONNX's."""
        order = tuple(range(self.rank) if order is None else order)
        return TensorView(transpose(self.tensor, [self.order.index(axis) for axis in order]), order)

    def with_last(self, axis: int) -> "TensorView":
        """The same value with this axis stored last."""
        axis %= self.rank
        return self.arranged([*(other for other in self.order if other != axis), axis])

    def transposed(self, axes: Sequence[int]) -> "TensorView":
        """ONNX's Transpose."""
        return TensorView(self.tensor, tuple(axes.index(axis) for axis in self.order))

    def reshaped(self, shape: Sequence[int]) -> "TensorView":
        """ONNX's Reshape."""
        if tuple(shape) == self.shape:
            return self
        groups = _groups(self.shape, shape)
        groups.sort(key=lambda group: self.order.index(group[0][-1]))
        before, after = ([axis for group in groups for axis in group[side]] for side in (0, 1))
        source = self.arranged(_completed(before, self.rank, self.order))
        is_plain = list(self.order) == sorted(self.order)
        plain, last = tuple(range(len(shape))), channels_last(len(shape))
        order = _completed(after, len(shape), *((plain, last) if is_plain else (last, plain)))
        return TensorView(reshape(source.tensor, [shape[axis] for axis in order]), order)

    def with_rank(self, rank: int) -> "TensorView":
        """With axes of length 1 in front, as broadcasting adds them."""
        return self.reshaped((1,) * (rank - self.rank) + self.shape)


def _groups(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of old and of new axes that hold the same elements, without those of 1."""
    olds, news = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new))
    groups: list[tuple[list[int], list[int]]] = []
    old_size = new_size = 1
    while olds or news:
        if old_size == new_size:
            groups.append(([], []))
        if old_size <= new_size:
            old_size *= old[olds[0]]
            groups[-1][0].append(olds.pop(0))
        else:
            new_size *= new[news[0]]
            groups[-1][1].append(news.pop(0))
    return groups


def _completed(long: list[int], rank: int, *preferred: Shape) -> Shape:
    """An order of all axes that has the `long` ones as given. Those of length 1 can go anywhere."""
    fitting = (order for order in preferred if [axis for axis in order if axis in long] == long)
    return next(fitting, (*(axis for axis in range(rank) if axis not in long), *long))
