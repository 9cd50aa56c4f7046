"""The true boxes of each image: from a folder of YOLO's text files, or from a COCO JSON file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qanalyze.data.dataset import Dataset
from qanalyze.data.folders import inside, short_name
from qanalyze.data.image_labels import ImageFit, match_names
from qanalyze.data.table import narrow_lines, read_lines
from qanalyze.errors import DataError, listing
from qanalyze.metrics.figures import Array

LABEL = 4
"""The column of the class in the rows of `BoxLabels`."""
_MOST_SHARE = 1.5
"""A relative coordinate may reach a little past 1. One that is over this must be in pixels."""
_CLASS_LISTS = ("classes.txt", "labels.txt")
"""Labelling tools put the class names in these files, beside the files of boxes."""


@dataclass(frozen=True)
class BoxLabels:
    """For each sample, rows of x1, y1, x2, y2 as shares of the input, class, and 1 for a crowd."""

    images: Sequence[Array]
    origin: str
    notes: tuple[str, ...] = ()
    categories: Mapping[int, str] | None = None
    """COCO's class names by id. Unlike YOLO's, those ids are not the model's class numbers."""


def read_yolo(
    folder: Path, files: Sequence[Path], data: Dataset, fit: ImageFit | None
) -> BoxLabels:
    """Read YOLO labels: a text file per image, with a line per box. No file means no boxes."""
    files = [file for file in files if file.name.lower() not in _CLASS_LISTS]
    origin = f"the folder {short_name(folder)}"
    places = match_names([inside(folder, file) for file in files], data, origin)
    lines = [[] if at is None else _yolo_lines(files[at]) for at in places]
    has_points = _have_key_points([line for image in lines for line in image])
    images = [
        np.reshape([_yolo_row(line, has_points) for line in image], (-1, 6)) for image in lines
    ]
    notes = []
    if absent := [data.sample_name(index) or "" for index, at in enumerate(places) if at is None]:
        notes.append(f"These images have no file in {origin}, and so no box: {listing(absent, 3)}.")
    return BoxLabels(_fitted(images, data, fit), origin, tuple(notes))


def _yolo_lines(path: Path) -> list[list[float]]:
    """The numbers on each line, of which the first is the class."""
    rows = []
    for number, line in enumerate(narrow_lines(read_lines(path), path, spaced=True), 1):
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
        rows.append([label, *values])
    return rows


def _have_key_points(lines: Sequence[Sequence[float]]) -> bool:
    """Whether long lines hold a box and its key points, and not the points of an outline.

    Every box has the same number of key points, and lies in its image. The first two points of
    outlines do not make such boxes. Four points are the corners of a rotated box.
    """
    if len({len(line) for line in lines}) != 1:
        return False
    values = np.array(lines)[:, 1:]
    has_visibility = values.max() == 2
    is_inside = (np.abs(values[:, :2] - 0.5) + values[:, 2:4] / 2 < 0.51).all()
    return bool(has_visibility or (is_inside and values.shape[1] != 8))


def _yolo_row(line: Sequence[float], has_key_points: bool) -> list[float]:
    label, *values = line
    if len(values) > 4 and len(values) % 2 == 0 and not has_key_points:
        points = np.reshape(values, (-1, 2))
        return [*points.min(0), *points.max(0), label, 0]
    x, y, width, height = values[:4]  # key points or a confidence may follow
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2, label, 0]


def read_coco(
    record: Mapping[str, Any], path: Path, data: Dataset, fit: ImageFit | None
) -> BoxLabels:
    """Read the boxes from a COCO file's `images`, `annotations` and `categories`."""
    try:
        categories = {
            int(item["id"]): str(item.get("name")).strip() for item in record["categories"]
        }
        names = [str(image.get("file_name") or image["id"]) for image in record["images"]]
        boxes = _coco_boxes(record, categories, path.name)
    except DataError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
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
    return BoxLabels(_fitted(chosen, data, fit), path.name, (), categories)


def _coco_boxes(record: Mapping[str, Any], categories: Mapping[int, str], name: str) -> list[Array]:
    """The rows of each image, in the file's order."""
    rows: dict[str, list[list[float]]] = {str(image["id"]): [] for image in record["images"]}
    if len(rows) != len(record["images"]):
        raise DataError(f"{name} gives one id to several images. Give each image its own.")
    for number, item in enumerate(record["annotations"], 1):
        try:
            x, y, width, height = map(float, item["bbox"])
        except (TypeError, ValueError):
            x = y = width = height = np.nan
        image, label = str(item["image_id"]), int(item["category_id"])
        if image not in rows or label not in categories:
            what = f"category {label}" if image in rows else f"image {image}"
            raise DataError(
                f"annotation {number} of {name} is of the {what}, which the file does not list. "
                "Add that, or remove the annotation."
            )
        if not np.isfinite([x, y, width, height]).all() or min(width, height) < 0:
            raise DataError(
                f"annotation {number} of {name} has the bbox {item['bbox']}. Give the left, the "
                "top, the width and the height in pixels."
            )
        rows[image].append([x, y, x + width, y + height, label, int(item.get("iscrowd") or 0) > 0])
    found = []
    for image in record["images"]:
        width, height = float(image["width"]), float(image["height"])
        if not (width > 0 and height > 0):
            raise DataError(f"{name} gives the image {image['id']} no size. Give it in pixels.")
        found.append(np.reshape(rows[str(image["id"])], (-1, 6)) / [*[width, height] * 2, 1, 1])
    return found


def _fitted(images: Sequence[Array], data: Dataset, fit: ImageFit | None) -> list[Array]:
    """Move the boxes to where they lie in the model's input. A crop drops those outside it."""
    if fit is None:
        return list(images)
    found = []
    for index, rows in enumerate(images):
        start, size = fit.place_of(data.sample_name(index) or "")
        corners = np.tile(start, 2) + rows[:, :4] * np.tile(size, 2)
        corners = np.clip(corners, 0, 1) if fit.crops else corners
        is_inside = (corners[:, 2:] > corners[:, :2]).all(1)
        found.append(np.hstack([corners, rows[:, 4:]])[is_inside | (not fit.crops)])
    return found
