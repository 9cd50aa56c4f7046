"""Folders of YOLO files, and COCO files."""

import json
import re

import numpy as np
import pytest

from qanalyze.errors import DataError
from tests.kit import quick_validate
from tests.tasks.detectors import coco_record, maps, numbered_images, padded, scripted

BOX = np.array([[0.25, 0.5, 0.75, 1.0, 0.9, 1]])
DETECTOR = scripted({"y": padded([BOX, BOX])})


def validate(labels):
    return quick_validate(DETECTOR, DETECTOR, data=numbered_images(2), labels=labels)


def yolo_folder(folder, text, encoding="utf-8"):
    for name in ("0.txt", "1.txt"):
        (folder / name).write_text(text, encoding)
    (folder / "classes.txt").write_text("cat\ndog\n")
    return folder


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("1 0.5 0.75 0.5 0.5", "utf-8"),
        ("\r\n1.0\t0.5  0.75 5e-1 0.5 \r\n\r\n", "utf-8-sig"),
        ("1 0.5 0.75 0.5 0.5 0.87\n", "utf-16"),
        ("1 0.5 0.75 0.5 0.5 0.4 0.6 2 0 0 0\n", "utf-8"),
        ("1 0.5 0.75 0.5 0.5 0.4 0.6 0.5 0.7 0.6 0.8\n", "utf-8"),
        ("1 0.25 0.5 0.75 0.5 0.5 1\n", "utf-8"),
        ("1 0.25 0.5 0.75 0.5 0.75 1 0.25 1\n", "utf-8"),
    ],
    ids=["box", "untidy", "confidence", "visible points", "points", "outline", "rotated box"],
)
def test_each_form_of_a_yolo_line_gives_its_box(text, encoding, tmp_path):
    assert maps(validate(yolo_folder(tmp_path, text, encoding))) == [1, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dog 0.5 0.5 0.1 0.1", "is not a box"),
        ("1 0,5 0,5 0,1 0,1", "is not a box"),
        ("1 0.5 0.5 0.1", "is not a box"),
        ("1 320 240 50 50", "has a box outside its image"),
    ],
)
def test_a_faulty_yolo_line_is_named(text, message, tmp_path):
    with pytest.raises(DataError, match=f"line 2 of .*0.txt {message}"):
        validate(yolo_folder(tmp_path, f"\n{text}"))


def coco_file(folder, **changes):
    record = coco_record([BOX * [1, 1, 1, 1, 0, 1]] * 2, [1, 2])
    record["annotations"][1] |= changes
    (folder / "a.json").write_text(json.dumps(record))
    return folder / "a.json"


def test_numbers_in_a_coco_file_may_be_quoted(tmp_path):
    changes = {"image_id": "2", "category_id": "2", "iscrowd": "0", "bbox": ["16", 32, 32, 32]}
    assert maps(validate(coco_file(tmp_path, **changes))) == [1, 1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image_id": 9}, "is of the image 9"),
        ({"category_id": 9}, "is of the category 9"),
        ({"bbox": [1, 2, -3, 4]}, "has the bbox [1, 2, -3, 4]"),
        ({"bbox": [1, 2, None]}, "has the bbox [1, 2, None]"),
    ],
)
def test_a_faulty_annotation_is_named(changes, message, tmp_path):
    with pytest.raises(DataError, match=re.escape(f"annotation 2 of a.json {message}")):
        validate(coco_file(tmp_path, **changes))
