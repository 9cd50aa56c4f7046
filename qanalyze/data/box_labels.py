"""The true boxes of each image: from a folder of YOLO's text files, or from a COCO JSON file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qanalyze.data.dataset import Dataset
from qanalyze.data.folders import inside, short_name
from qanalyze.data.image_labels import ImageFit, match_names
from qanalyze.data.table import read_lines
from qanalyze.errors import DataError, listing, suggest
from qanalyze.metrics.figures import Array

_CLASS = 4
_MOST_SHARE = 1.5
"""A box may reach a little past its image. A greater coordinate is in pixels."""
_CLASS_LISTS = ("classes.txt", "labels.txt")
"""Labelling tools leave the names of the classes in these, beside the boxes."""


@dataclass(frozen=True)
class BoxLabels:
    """For each sample, rows of x1, y1, x2, y2 as shares of the input, class, and 1 for a crowd."""

    images: Sequence[Array]
    origin: str
    notes: tuple[str, ...] = ()
    categories: Mapping[int, str] | None = None
    """COCO's names by id. Its ids are not the model's class numbers, as YOLO's are."""

    def numbered(
        self, count: int | None, least: int, names: Sequence[str] | None, after_background: bool
    ) -> tuple[Array, list[str]]:
        """An array of each sample's rows, with the model's class numbers; and notes on those.

        The model has `count` classes if that is known, and `least` at any rate. With
        `after_background`, its own numbers start at 1, and ours do not.
        """
        numbers, notes = self._numbers(count or least, names, after_background)
        truth = np.empty(len(self.images), object)
        for at, rows in enumerate(self.images):
            truth[at] = rows.copy()
            truth[at][:, _CLASS] = [numbers.get(label, label) for label in rows[:, _CLASS].tolist()]
        highest = max(rows[:, _CLASS].max(initial=0) for rows in truth)
        if count is not None and highest >= count:
            raise DataError(
                f"{self.origin} holds the class {highest:g}, but the model's {count} classes are 0 "
                f"to {count - 1}. Check the labels, or list the model's classes with --classes."
            )
        return truth, notes

    def _numbers(
        self, count: int, names: Sequence[str] | None, after_background: bool
    ) -> tuple[dict[int, int], list[str]]:
        if self.categories is None:
            return {}, []
        if names is not None:
            for name in (name for name in self.categories.values() if name not in names):
                raise DataError(
                    f"{self.origin} holds the class {name!r}, which --classes does not list. "
                    + suggest(name, names)
                )
            return {key: names.index(name) for key, name in self.categories.items()}, []
        ids = sorted(self.categories)
        if ids == list(range(len(ids))):
            return {}, []
        other = "If the model's order differs, give it with --classes."
        if count > len(ids) or ids[0] == 0:
            shift = int(after_background and ids[0] > 0)
            note = f"The category ids in {self.origin} were taken as the model's classes. {other}"
            return {key: key - shift for key in ids}, [note]
        note = f"The categories in {self.origin} were numbered in order from 0. {other}"
        return {key: number for number, key in enumerate(ids)}, [note]


def read_yolo(
    folder: Path, files: Sequence[Path], data: Dataset, fit: ImageFit | None
) -> BoxLabels:
    """A text file for each image, with a line for each box. An image without one has no box."""
    files = [file for file in files if file.name.lower() not in _CLASS_LISTS]
    origin = f"the folder {short_name(folder)}"
    places = match_names([inside(folder, file) for file in files], data, origin)
    images = [np.zeros((0, 6)) if at is None else _yolo_rows(files[at]) for at in places]
    notes = []
    if absent := [data.sample_name(index) or "" for index, at in enumerate(places) if at is None]:
        notes.append(f"These images have no file in {origin}, and so no box: {listing(absent, 3)}.")
    return BoxLabels(_fitted(images, data, fit), origin, tuple(notes))


def _yolo_rows(path: Path) -> Array:
    rows = []
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        try:
            label, *values = map(float, line.split())
        except ValueError:
            label, values = -1, []
        if len(values) < 4 or not (label >= 0 and label % 1 == 0 and np.isfinite(values).all()):
            raise DataError(
                f"line {number} of {path} is not a box. Give the class's number, and then the "
                "centre's x and y, the width and the height as in 3 0.5 0.5 0.2 0.1."
            )
        if max(values[:4]) > _MOST_SHARE or min(values[2:4]) < 1 - _MOST_SHARE:
            raise DataError(
                f"line {number} of {path} has a box outside its image. Give each value as a share "
                "of the image's width or height, from 0 to 1."
            )
        if len(values) > 4 and len(values) % 2 == 0:  # an outline, as pairs of x and y
            points = np.reshape(values, (-1, 2))
            rows.append([*points.min(0), *points.max(0), label, 0])
        else:  # key points or a confidence may follow the box
            x, y, width, height = values[:4]
            rows.append([x - width / 2, y - height / 2, x + width / 2, y + height / 2, label, 0])
    return np.array(rows, np.float64).reshape(-1, 6)


def read_coco(
    record: Mapping[str, Any], path: Path, data: Dataset, fit: ImageFit | None
) -> BoxLabels:
    """A COCO file's `images`, `annotations` and `categories`."""
    try:
        images, rows = record["images"], dict[Any, list[list[float]]]()
        for item in record["annotations"]:
            x, y, width, height = map(float, item["bbox"])
            box = [x, y, x + width, y + height, int(item["category_id"]), bool(item.get("iscrowd"))]
            rows.setdefault(item["image_id"], []).append(box)
        categories = {int(item["id"]): str(item.get("name")) for item in record["categories"]}
        names = [str(image.get("file_name") or image["id"]) for image in images]
        boxes = [
            np.reshape(rows.get(image["id"], []), (-1, 6))
            * [*[1 / image["width"], 1 / image["height"]] * 2, 1, 1]
            for image in images
        ]
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise DataError(
            f"{path.name} is not in COCO's format ({error!r}). It needs images with id, file_name, "
            "width and height; annotations with image_id, category_id and bbox; and categories."
        ) from error
    chosen = []
    for index, place in enumerate(match_names(names, data, path.name)):
        if place is None:
            raise DataError(
                f"{path.name} does not list the image {data.sample_name(index)}. Add it, or take "
                "it out of the data."
            )
        chosen.append(boxes[place])
    return BoxLabels(_fitted(chosen, data, fit), path.name, (), categories or None)


def _fitted(images: Sequence[Array], data: Dataset, fit: ImageFit | None) -> list[Array]:
    """The boxes where they lie in the model's input. A crop leaves some out."""
    if fit is None:
        return list(images)
    found = []
    for index, rows in enumerate(images):
        scales = np.tile(fit.scales_of(data.sample_name(index) or ""), 2)
        corners = np.clip(0.5 + (rows[:, :4] - 0.5) * scales, 0, 1)
        is_inside = (corners[:, 2:] > corners[:, :2]).all(1)
        found.append(np.hstack([corners, rows[:, 4:]])[is_inside])
    return found
