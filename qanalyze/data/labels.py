"""The true answer for each sample: from a file, a folder, Python, or the data itself."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from qanalyze.data.arrays import ARRAY_SUFFIXES, as_array, open_arrays
from qanalyze.data.box_labels import BoxLabels, read_coco, read_yolo
from qanalyze.data.dataset import Dataset, OwnLabels
from qanalyze.data.fit import as_text
from qanalyze.data.folders import list_files, short_name
from qanalyze.data.image_labels import ImageFit
from qanalyze.data.images import is_image
from qanalyze.data.label_table import read_label_table, read_lines
from qanalyze.data.mask_labels import MaskFiles
from qanalyze.data.sheet import LABEL_NAME
from qanalyze.errors import DataError, OptionError, listing, suggest
from qanalyze.metrics.figures import Array
from qanalyze.records import read_json

LabelSource = str | os.PathLike[str] | Array | Sequence[Any] | None
ClassSource = str | os.PathLike[str] | Sequence[str] | None

IGNORED = -100
"""A label for each token or pixel may mark a position that does not count, as in PyTorch."""


@dataclass(frozen=True)
class Labels:
    """Labels in the order of the samples, so that `Batch.first` indexes them."""

    values: Array
    """Numbers or class names, with the samples along axis 0."""
    origin: str
    notes: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()
    names: tuple[str, ...] | None = None
    """Every class name that occurs, sorted, also in samples past a cap."""
    positions: Array | None = None
    """Where each sample lay before --samples drew it, which is how messages number it."""
    boxes: BoxLabels | None = None
    masks: MaskFiles | None = None
    """The mask files. With these or `boxes`, `values` holds each sample's boxes or mask path."""

    def _require_values(self) -> None:
        if self.boxes or self.masks:
            held, task = ("boxes", "detection") if self.boxes else ("masks", "segmentation")
            raise DataError(f"{self.origin} holds {held}, which only the task {task} can use.")

    def _first_sample(self, marked: Array) -> int:
        index = int(np.argwhere(marked)[0][0])
        return index if self.positions is None else int(self.positions[index])

    def as_classes(self, count: int, names: Sequence[str] | None = None) -> Self:
        """These labels as int64 indices into `count` classes, whose `names` may be known."""
        self._require_values()
        if names is not None and len(names) != count:
            raise DataError(
                f"--classes holds {len(names)} names, but the model has {count} classes. "
                "Give one name for each, in the order of the output."
            )
        if self.names is not None:
            return self._named_classes(count, names)
        values = self.values
        if values.ndim > 1 and values.shape[-1] == count > 1 and _is_one_hot(values):
            values = values.argmax(-1)
        ignored = (values == IGNORED) & (values.ndim > 1)
        with np.errstate(invalid="ignore"):
            wrong = ~((values >= 0) & (values < count) & (values % 1 == 0) | ignored)
        if wrong.any():
            sample = self._first_sample(wrong)
            from_one = (values.min(), values.max()) == (1, count)
            raise DataError(
                f"{self.origin} gives sample {sample} the label {values[wrong][0]:g}, but the "
                f"model's {count} classes are 0 to {count - 1}. "
                + ("Count classes from 0." if from_one else "Check the labels and --output.")
            )
        return replace(self, values=values.astype(np.int64), names=tuple(names) if names else None)

    def _named_classes(self, count: int, names: Sequence[str] | None) -> Self:
        found, notes = self.names or (), self.notes
        if names is None and all(name.isdecimal() and len(name) < 10 for name in found):
            return replace(self, values=self.values.astype(np.int64), names=None).as_classes(count)
        if names is None and len(found) != count:
            raise DataError(
                f"{self.origin} names {len(found)} classes ({listing(found)}), but the model has "
                f"{count}. List all the model's classes with --classes, or use their numbers."
            )
        if names is None:
            names = found
            notes += (
                f"Classes were numbered in sorted order: {listing(found, 4)}. "
                "If the model's order differs, give it with --classes.",
            )
        index = {name: number for number, name in enumerate(names)}
        for name in found:
            if name not in index:
                raise DataError(
                    f"{self.origin} holds the class {name!r}, which neither --classes nor the "
                    "model's configuration lists. " + suggest(name, names)
                )
        values = np.array([index[name] for name in self.values.flat]).reshape(self.values.shape)
        return replace(self, values=values, notes=notes, names=tuple(names))

    def as_targets(self, size: int) -> Array:
        """These labels as float64 [samples, size], for regression."""
        self._require_values()
        if self.names is not None or math.prod(self.values.shape[1:]) != size:
            held = "class names" if self.names else f"{math.prod(self.values.shape[1:])} a sample"
            raise DataError(
                f"regression needs {size} numbers a sample, as the output has, but {self.origin} "
                f"holds {held}. Check the labels, --output and --task."
            )
        values = self.values.reshape(len(self.values), size).astype(np.float64)
        if not np.isfinite(values).all():
            sample = self._first_sample(~np.isfinite(values))
            raise DataError(f"{self.origin} has no finite target for sample {sample}. Mend it.")
        return values


def _is_one_hot(values: Array) -> bool:
    return bool(((values == 0) | (values == 1)).all() and (values.sum(-1) == 1).all())


def read_labels(source: LabelSource, data: Dataset, fit: ImageFit | None = None) -> Labels | None:
    """One label for each sample of `data`'s source.

    Without a `source`, they are its class folders, or the labels beside its texts.
    `fit` says where each image lies in the model's input, if it does not fill it exactly.
    """
    beside = data.source.own_labels
    if source is None and (beside is None or beside.values is None or beside.is_guess):
        if data.labels is None or data.classes is None:
            return None
        names = np.array(data.classes)[data.labels]
        return Labels(names, f"the folder {data.description}", names=data.classes)
    if data.random:
        raise OptionError("--labels needs the samples that they belong to. Give them with --data.")
    if isinstance(source, str | os.PathLike) and Path(source).is_dir():
        return _read_folder(Path(source), data, fit)
    labels, aligned = _read(source, data, fit)
    if labels.boxes is not None:
        return labels
    values = labels.values
    if values.dtype.kind not in "biufOSUT" or values.ndim == 0:
        raise DataError(
            f"{labels.origin} holds {values.dtype} {list(values.shape)}. Give one number or class "
            "name for each sample."
        )
    has_several = (data.available or data.source_samples) > 1
    if values.ndim == 2 and 1 in values.shape and (values.shape[1] == 1 or has_several):
        values = values.reshape(-1)
    if values.dtype.kind in "OSUT":
        values = as_text(values, str)
        labels = replace(labels, names=tuple(np.unique(values).tolist()))
    elif values.dtype.kind == "b":
        values = values.astype(np.int64)
    values = values if aligned else _for_samples(values, data, labels)
    return replace(labels, values=values, positions=data.original_positions)


def _read_folder(folder: Path, data: Dataset, fit: ImageFit | None) -> Labels:
    files = list_files(folder)
    texts = [file for file in files if file.suffix.lower() == ".txt"]
    images = [file for file in files if is_image(file)]
    # A single text file among masks is taken for their description, and not for boxes.
    if len(texts) > 1 or (texts and len(images) < 2):
        return _of_boxes(read_yolo(folder, texts, data, fit), texts)
    if images:
        masks = MaskFiles.of(folder, images, data, fit)
        paths, origin = np.array(masks.files, object), f"the folder {short_name(folder)}"
        return Labels(paths, origin, files=tuple(images), masks=masks)
    raise DataError(
        f"the folder {short_name(folder)} holds no labels. A folder of labels has a YOLO .txt file "
        "or a mask for each image. Any other labels go in one .csv, .txt, .json or .npy file."
    )


def _of_boxes(boxes: BoxLabels, files: Sequence[Path]) -> Labels:
    values = np.fromiter(boxes.images, object, len(boxes.images))
    return Labels(values, boxes.origin, boxes.notes, tuple(files), boxes=boxes)


def _read(source: Any, data: Dataset, fit: ImageFit | None) -> tuple[Labels, bool]:
    """The labels as stored, and whether they were matched to the samples by file name."""
    beside = data.source.own_labels
    if beside is not None and (source is None or _is_same_file(source, beside.file)):
        return _beside_texts(beside, data.description), False
    if not isinstance(source, str | os.PathLike):
        if str(getattr(source, "dtype", "")) == "object":  # as in a pandas column
            source = source.tolist()
        return Labels(as_array(source, "the labels"), "the label array"), False
    path = Path(source)
    notes: Sequence[str] = ()
    aligned = False
    if path.suffix.lower() in ARRAY_SUFFIXES:
        values = _labels_array(path)
    elif path.suffix.lower() == ".json":
        record = read_json(path, "labels file")
        if isinstance(record, dict) and "annotations" in record:
            return _of_boxes(read_coco(record, path, data, fit), [path]), True
        values = as_array(record, path.name)
    else:
        values, notes, aligned = read_label_table(path, data)
    return Labels(values, path.name, tuple(notes), (path,)), aligned


def _is_same_file(source: Any, file: Path | None) -> bool:
    is_file = isinstance(source, str | os.PathLike) and os.path.isfile(source)
    return is_file and file is not None and file.samefile(source)


def _beside_texts(beside: OwnLabels, origin: str) -> Labels:
    if beside.values is None:
        raise DataError(f"--labels names the file with the texts, but {beside.problem}")
    return Labels(
        beside.values, origin, (f"The labels of {origin} were read from {beside.column!r}.",)
    )


def _labels_array(path: Path) -> Array:
    arrays = open_arrays(path)
    keys = [key for key in arrays if len(arrays) == 1 or LABEL_NAME.fullmatch(key)]
    if len(keys) != 1:
        raise DataError(
            f"{path.name} holds the arrays {listing(arrays)}, and it is not clear which has the "
            "labels. Name one of them 'labels', or save it alone."
        )
    return arrays[keys[0]].load()


def _for_samples(values: Array, data: Dataset, labels: Labels) -> Array:
    count, used = len(values), data.source_samples
    if count == data.available or (data.available is None and count >= used):
        return np.asarray(values[data.original_positions])
    if count == used and not data.is_drawn:
        return values
    if count == used:
        raise DataError(
            f"{labels.origin} holds {count} labels, but --samples draws its {used} from all over "
            f"the {data.available} samples of {data.description}. Give a label for each of the "
            f"{data.available}, or cut the data down to the samples that have labels."
        )
    notes = "".join(f"{note} " for note in labels.notes)
    raise DataError(
        f"{labels.origin} holds {count} labels, but {data.description} holds "
        f"{data.available or used} samples. {notes}Give one for each sample, in the same order."
    )


def read_classes(source: ClassSource) -> tuple[str, ...] | None:
    """The names of a model's classes in the order of its output: a list, or a file of lines."""
    if source is None:
        return None
    is_file = isinstance(source, str | os.PathLike)
    return tuple(read_lines(Path(source)) if is_file else map(str, source))  # type: ignore[arg-type]
