"""A model's inputs as the readers see them: sizes fixed by --shape, and the batch axis."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from qanalyze.data.options import Shapes
from qanalyze.errors import DataError, OptionError, UnknownNameError, listing, suggest
from qanalyze.graph.inputs import InputSpec

Dim = int | str | None
_BATCH = re.compile(r"[\w.]*batch[\w.]*|n|b|bs", re.IGNORECASE)
_NOT_BATCH = re.compile(r"seq|len|time|frame|node|edge|token|point|height|channel", re.IGNORECASE)


@dataclass(frozen=True)
class Input(InputSpec):
    """An input, and the axis along which its samples lie, if any."""

    batch_axis: int | None = None

    @property
    def batch(self) -> int | None:
        """The size that the model demands of the batch axis."""
        if self.shape is None or self.batch_axis is None:
            return None
        size = self.shape[self.batch_axis]
        return size if isinstance(size, int) else None

    def fits(self, shape: Sequence[int], but_batch: bool = False) -> bool:
        """Whether a tensor of this shape can be fed."""
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            not isinstance(wanted, int) or wanted == size or (but_batch and axis == self.batch_axis)
            for axis, (wanted, size) in enumerate(zip(self.shape, shape, strict=True))
        )

    def completed(self, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """The shape in which to feed a tensor, adding a missing batch axis. None if none fits."""
        axis = self.batch_axis or 0
        shapes = [shape, (*shape[:axis], 1, *shape[axis:]), *([()] if shape == (1,) else [])]
        return next((each for each in shapes if self.fits(each)), None)

    def __str__(self) -> str:
        kind = "text" if self.dtype.hasobject else str(self.dtype)
        if self.shape is not None:
            kind += f" [{', '.join('?' if dim is None else str(dim) for dim in self.shape)}]"
        return f"a sequence of {kind}" if self.sequence else kind


def resolve_inputs(inputs: Sequence[InputSpec], shapes: Shapes) -> tuple[Input, ...]:
    """Find each input's batch axis, then fix the sizes that the user gave."""
    specs = _with_batch_axes([Input(**vars(spec)) for spec in inputs])
    by_name = {spec.name: spec for spec in required(specs)}
    named: dict[Dim, Dim] = {}
    for name, sizes in shapes.items():
        if name not in by_name:
            raise UnknownNameError(
                f"--shape names {name!r}, which is not an input. {suggest(name, by_name)}"
            )
        if not by_name[name].fits(sizes):
            raise OptionError(
                f"--shape gives {list(sizes)} for {name!r}, which wants {by_name[name]}. "
                "Give every dimension, and change only the open ones."
            )
        dims = zip(by_name[name].shape or (), sizes, strict=False)
        named |= {dim: size for dim, size in dims if isinstance(dim, str)}

    def pinned(spec: Input) -> Input:
        if spec.name in shapes:
            sizes = shapes[spec.name]
            return replace(spec, shape=sizes, batch_axis=spec.batch_axis if sizes else None)
        return replace(spec, shape=spec.shape and tuple(named.get(d, d) for d in spec.shape))

    return tuple(map(pinned, specs))


def required(specs: Sequence[Input]) -> list[Input]:
    """The inputs without a default, which are all that data without names can feed."""
    return [spec for spec in specs if spec.default is None]


def optional_inputs(specs: Sequence[Input], names: Collection[str]) -> list[Input]:
    """`specs`, for data that may leave these inputs out. The caller fills them."""
    return [
        replace(spec, default=ir.tensor(np.zeros(0, spec.dtype)))
        if spec.name in names and spec.default is None
        else spec
        for spec in specs
    ]


def only_input(specs: Sequence[Input], subject: str) -> Input:
    """The model's one input, for data that can feed no more than one."""
    specs = required(specs)
    if len(specs) != 1:
        raise DataError(
            f"{subject} can feed one input, but the model has {len(specs)} "
            f"({listing(spec.name for spec in specs)}). Give a .npz file with those keys."
        )
    return specs[0]


def leading(specs: Sequence[Input]) -> list[Input]:
    """The inputs that hold their samples along axis 0."""
    return [spec for spec in specs if spec.batch_axis == 0]


def batch_size(specs: Sequence[Input], asked: int | None) -> int:
    """How many samples go in one run."""
    fixed = max((spec.batch or 0 for spec in leading(specs)), default=0)
    if fixed and asked not in (None, fixed):
        raise OptionError(
            f"--batch-size is {asked}, but the model's batch is fixed at {fixed}. Leave it out."
        )
    if asked not in (None, 1) and not leading(specs):
        raise OptionError(
            f"--batch-size is {asked}, but no input has its batch on axis 0. Leave it out."
        )
    return fixed or asked or 1


def channel_axis(shape: Sequence[Dim]) -> int | None:
    """Where the colours lie in the last three axes of an image's shape: -3, -1, or None."""
    matches = (axis for colours in (3, 1, 4) for axis in (-3, -1) if shape[axis] == colours)
    return next(matches, None) if len(shape) >= 3 else None


def _with_batch_axes(specs: Sequence[Input]) -> list[Input]:
    """Find each input's batch axis. An input with a default is often a weight, so has no say."""
    deciding = required(specs)
    decided = _batch_axes(deciding)
    axes = {spec.name: axis for spec, axis in zip(deciding, decided, strict=True)}
    for spec in specs:
        if spec.default is not None and set(decided) - {None}:
            *others, axis = _batch_axes([*deciding, spec])
            axes[spec.name] = axis if others == decided else None
    return [replace(spec, batch_axis=axes.get(spec.name)) for spec in specs]


def _batch_axes(specs: Sequence[Input]) -> list[int | None]:
    """ONNX does not mark the batch axis, so it is inferred from the names and sizes."""
    if any(spec.unbatched for spec in specs):
        return [None] * len(specs)
    shapes = [() if s.sequence else (None, None) if s.shape is None else s.shape for s in specs]
    axes = [_open_batch_axis(shape) for shape in shapes]
    batch_dims = {shape[axis] for shape, axis in zip(shapes, axes, strict=True) if axis is not None}
    if batch_dims:
        return [
            _following_axis(shape, batch_dims) if axis is None else axis
            for shape, axis in zip(shapes, axes, strict=True)
        ]
    # No batch is open. A fixed first axis is one, unless the tensor is a vector or one image.
    candidates = [shape for shape in shapes if len(shape) > 1 and isinstance(shape[0], int)]
    main = next((shape for shape in candidates if shape[0] == 1), None)
    main = main or next((shape for shape in candidates if not _is_one_image(shape)), None)
    return [0 if main and main[0] and shape[:1] == main[:1] else None for shape in shapes]


def _open_batch_axis(shape: tuple[Dim, ...]) -> int | None:
    names = [dim if isinstance(dim, str) else "" for dim in shape]
    if names and _BATCH.fullmatch(names[0]):
        return 0
    for axis, name in enumerate(names):
        if "batch" in name.lower() and _BATCH.fullmatch(name):
            return axis
    if len(shape) > 1 and not isinstance(shape[0], int) and not _NOT_BATCH.search(names[0]):
        return 0
    return None


def _following_axis(shape: tuple[Dim, ...], batch_dims: set[Dim]) -> int | None:
    """The batch axis of an input such as a recurrent state, given the other inputs' batches."""
    for axis, dim in enumerate(shape):
        if isinstance(dim, str) and dim in batch_dims:
            return axis
    if len(shape) == 1 and not isinstance(shape[0], int):
        return None if _NOT_BATCH.search(shape[0] or "") else 0
    if len(shape) == 3 and isinstance(shape[0], int) and isinstance(shape[2], int):
        return None if isinstance(shape[1], int) or _NOT_BATCH.search(shape[1] or "") else 1
    return None


def _is_one_image(shape: tuple[Dim, ...]) -> bool:
    small = [isinstance(dim, int) and dim < 8 for dim in shape]
    return len(shape) == 3 and (
        (shape[0] == 3 and not any(small[1:])) or (shape[2] in (1, 3) and not any(small[:2]))
    )
