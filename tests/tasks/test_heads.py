"""Each kind of detector is recognised and read, and no other model is taken for one."""

import numpy as np
import pytest

import qanalyze
from qanalyze.errors import DataError, OptionError
from tests.kit import node, normal, quick_validate
from tests.tasks.detectors import (
    SIDE,
    box_counts,
    centres,
    coco_map,
    convolutional,
    detections,
    maps,
    numbered_images,
    padded,
    random_yolo,
    scenes,
    scripted,
    write_yolo,
)

TRUTH = scenes(10)
FOUND = detections(TRUTH)
IMAGES = numbered_images(len(TRUTH))
ANCHORS = 24


def dense(found, duplicates=True):
    """Boxes [n, anchors, 4] and scores [n, anchors, 3]. Most anchors hold no object."""
    rng = np.random.default_rng(0)
    starts = rng.uniform(0, 0.8, (len(found), ANCHORS, 2))
    boxes = np.concatenate([starts, starts + 0.2], -1)
    scores = rng.uniform(1e-5, 1e-4, (len(found), ANCHORS, 3))
    for image, rows in enumerate(found):
        for at, row in enumerate(rows):
            boxes[image, at], scores[image, at, int(row[5])] = row[:4], row[4]
            if duplicates:
                boxes[image, at + 4], scores[image, at + 4, int(row[5])] = row[:4] + 0.01, 0.5
    return boxes, scores


def with_background(scores, first):
    parts = [1 - scores.sum(-1, keepdims=True), scores]
    return np.concatenate(parts if first else parts[::-1], -1)


def ssd(found):
    boxes, scores = dense(found)
    points = np.random.default_rng(0).random((len(found), ANCHORS, 10))
    return scripted({"points": points, "a": boxes, "conf": with_background(scores, True)})


def separate_first(found):
    boxes, scores = dense(found)
    return scripted({"a": centres(boxes).swapaxes(1, 2) * SIDE, "b": scores.swapaxes(1, 2)})


def detr(found):
    boxes, scores = dense(found, duplicates=False)
    logits = np.log(with_background(scores, False)) + 5
    return scripted({"logits": logits, "pred_boxes": centres(boxes)})


def deformable_detr(found):
    boxes, scores = dense(found, duplicates=False)
    return scripted({"logits": np.log(scores / (1 - scores)), "pred_boxes": centres(boxes)})


def yolo(objectness, columns_last, scale, extra=0):
    def build(found):
        boxes, scores = dense(found)
        if objectness:
            best = scores.max(-1, keepdims=True)
            scores = np.concatenate([best, scores / best], -1)
        more = normal(len(found), ANCHORS, extra, scale=5)
        rows = np.concatenate([centres(boxes) * scale, scores, more], -1)
        return scripted({"y": rows if columns_last else rows.swapaxes(1, 2)})

    return build


def top_k(found, nodes, outputs, scale=1):
    """`nodes` read the ten best anchors: picked_boxes, picked_scores, best and label."""
    boxes, scores = dense(found, duplicates=False)
    picking = [
        node("ReduceMax", "s", "highest", axes=[2]),
        node("TopK", "highest k", "best picks", axis=1),
        node("GatherND", "b picks", "picked_boxes", batch_dims=1),
        node("GatherND", "s picks", "picked_scores", batch_dims=1),
        node("ArgMax", "picked_scores", "label", axis=2),
    ]
    tables = {"b": centres(boxes) if scale == 1 else boxes * scale, "s": scores}
    return scripted(tables, picking + nodes, outputs, {"k": np.array([10]), "last": np.array([2])})


def rt_detr(found):
    return top_k(found, [node("Concat", "picked_boxes picked_scores", "y", axis=2)], "y")


def rt_detr_lists(found):
    nodes = [node("Squeeze", "label last", "labels"), node("Squeeze", "best last", "scores")]
    outputs = {"labels": (np.int64, None), "picked_boxes": None, "scores": None}
    return top_k(found, nodes, outputs, SIDE)


def yolov10(found):
    nodes = [node("Cast", "label", "c", to=1), node("Concat", "picked_boxes best c", "y", axis=2)]
    return top_k(found, nodes, "y", SIDE)


SUPPRESSING = [
    node("NonMaxSuppression", "b s most overlap least", "indices"),
    node("Gather", "indices box_columns", "box_places", axis=1),
    node("GatherND", "b box_places", "box"),
    node("GatherND", "s indices", "scores"),
    node("Unsqueeze", "scores one", "score"),
    node("Cast", "indices", "numbers", to=1),
    node("Split", "numbers", "image class anchor", axis=1),
    node("Gather", "indices second", "labels", axis=1),
]
LIMITS = {
    "most": np.array([20]),
    "overlap": np.float32([0.5]),
    "least": np.float32([0.25]),
    "box_columns": np.array([0, 2]),
    "one": np.array([1]),
    "second": np.array(1),
}


def after_suppression(layout):
    """The nodes and the outputs, for the columns of one output or for a list of outputs."""
    if isinstance(layout, str):
        return [*SUPPRESSING, node("Concat", layout, "y", axis=1)], "y"
    kinds = {name: np.int64 if name in ("indices", "labels") else np.float32 for name in layout}
    return SUPPRESSING, {name: (kind, None) for name, kind in kinds.items()}


def suppressing(layout):
    def build(found):
        boxes, scores = dense(found)
        tables = {"b": boxes * SIDE, "s": scores.swapaxes(1, 2)}
        return scripted(tables, *after_suppression(layout), LIMITS)

    return build


def padded_rows(found):
    rows = padded(found)[..., [5, 4, 0, 1, 2, 3]]
    return scripted({"y": np.where(rows.any(-1, keepdims=True), rows, -1)})


def best_of_each_anchor(found):
    boxes, scores = dense(found)
    return scripted({"boxes": boxes, "scores": scores.max(-1), "classes": scores.argmax(-1)})


HEADS = {
    "ssd": ssd,
    "separate, anchors last": separate_first,
    "detr": detr,
    "deformable detr": deformable_detr,
    "rt-detr": rt_detr,
    "rt-detr's lists": rt_detr_lists,
    "yolov5": yolo(True, True, SIDE),
    "yolov5 transposed, shares": yolo(True, False, 1),
    "yolov5 with masks": yolo(True, True, SIDE, extra=4),
    "yolov8": yolo(False, False, SIDE),
    "yolov8 transposed, shares": yolo(False, True, 1),
    "yolov8 with key points": yolo(False, False, SIDE, extra=6),
    "yolov10": yolov10,
    "rows": suppressing("box score class"),
    "yolov7's rows": suppressing("image box class score"),
    "caffe's rows": suppressing("image class score box"),
    "lists": suppressing(["box", "labels", "scores"]),
    "indices": suppressing(["indices"]),
    "rows padded with -1": padded_rows,
    "best of each anchor": best_of_each_anchor,
}


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    return write_yolo(tmp_path_factory.mktemp("boxes") / "labels", TRUTH)


@pytest.mark.parametrize("name", HEADS)
def test_a_head_gives_the_boxes_that_it_holds(name, labels):
    """The first image has no box. The other model misses the first box of every image."""
    fewer = [rows[1:] for rows in FOUND]
    models = HEADS[name](FOUND), HEADS[name](fewer)
    verdict = quick_validate(*models, data=IMAGES).verdict
    assert (verdict.task, verdict.presumed) == ("detection", False)
    assert box_counts(verdict) == (12, 8, 0)
    result = quick_validate(*models, data=IMAGES, labels=labels)
    assert maps(result) == pytest.approx(coco_map(TRUTH, FOUND))


@pytest.mark.parametrize("name", ["yolov8", "yolov10", "yolov7's rows", "lists"])
def test_a_batch_keeps_its_images_apart(name):
    """Seven images are as many as a row has columns, and leave a last batch of three."""
    models = HEADS[name](FOUND), HEADS[name]([rows[1:] for rows in FOUND])
    verdict = quick_validate(*models, data=IMAGES, batch_size=7).verdict
    assert box_counts(verdict) == (12, 8, 0)


@pytest.mark.parametrize("name", ["rows", "yolov8"])
def test_a_detector_that_finds_nothing_has_no_grade(name):
    blind = HEADS[name]([rows[:0] for rows in FOUND])
    verdict = quick_validate(blind, blind, data=IMAGES, task="detection").verdict
    assert verdict.grade == "unknown"
    assert "finds no box" in verdict.reason
    assert quick_validate(HEADS[name](FOUND), blind, data=IMAGES).verdict.grade == "broken"


def rows_last(name, new):
    return node("Transpose", name, new, perm=[0, 2, 1])


def random_suppressing(layout):
    nodes, outputs = after_suppression(layout)
    before = [rows_last("b0", "b"), node("Sigmoid", "s0", "s")]
    return convolutional({"b0": 4, "s0": 3}, before + nodes, outputs, LIMITS, {"s0": -2})


def random_pair(last, outputs):
    nodes = [node("Sigmoid", "b0", "b1"), rows_last("b1", outputs[0]), rows_last("s0", "s1")]
    return convolutional(
        {"b0": 4, "s0": 5}, [*nodes, node(last, "s1", outputs[1])], " ".join(outputs)
    )


def random_yolov5():
    nodes = [node("Concat", "b0 s0", "j", axis=1), node("Sigmoid", "j", "u"), rows_last("u", "y")]
    return convolutional({"b0": 4, "s0": 4}, nodes, "y")


RANDOM = {
    "yolov8": random_yolo,
    "yolov5 in shares": random_yolov5,
    "ssd": lambda: random_pair("Softmax", ["a", "z"]),
    "detr": lambda: random_pair("Identity", ["pred_boxes", "logits"]),
    "rows": lambda: random_suppressing("image box class score"),
}


@pytest.mark.parametrize("name", RANDOM)
def test_random_weights_are_a_detector_too(name):
    verdict = qanalyze.quantize(RANDOM[name](), normal(32, 3, SIDE, SIDE), quick=True).verdict
    assert verdict.task == "detection"
    assert verdict.headline.value > 0.85


OTHERS = {
    "features": ([node("Relu", "a", "y")], 6),
    "patches": ([rows_last("a", "y")], 7),
    "joined features": ([node("Relu", "a", "p"), node("Concat", "p p", "y", axis=1)], 4),
    "classes of each patch": ([node("Softmax", "a", "y", axis=1)], 8),
    "labels of each patch": ([node("Sigmoid", "a", "p"), rows_last("p", "y")], 6),
    "points": ([node("Sigmoid", "a", "p"), node("Mul", "p side", "y")], 6),
    "classifier": ([node("ReduceMean", "a", "y", axes=[2], keepdims=0)], 6),
    "constant": ([node("Sub", "a a", "p"), rows_last("p", "y")], 6),
}


@pytest.mark.parametrize("name", OTHERS)
def test_another_model_is_no_detector(name):
    nodes, width = OTHERS[name]
    other = convolutional({"a": width}, nodes, "y")
    images = normal(8, 3, SIDE, SIDE) * (5 if "features" in name else 1)
    assert quick_validate(other, other, data=images).task != "detection"


def test_offsets_from_anchors_need_a_function():
    raw = convolutional(
        {"b0": 4, "s0": 3}, [rows_last("b0", "boxes"), rows_last("s0", "scores")], "boxes scores"
    )
    with pytest.raises(DataError, match=r"no known head.*--decode"):
        quick_validate(raw, raw, data=normal(4, 3, SIDE, SIDE), task="detection")


def test_the_number_of_classes_settles_a_doubtful_head(labels):
    """Key points that are shares of the image cannot be told from scores."""
    boxes, scores = dense(FOUND)
    rows = np.concatenate([centres(boxes), scores, boxes], -1)
    pose = scripted({"y": rows.swapaxes(1, 2)})
    result = quick_validate(pose, pose, data=IMAGES, labels=labels, classes=["a", "b", "c"])
    assert maps(result) == pytest.approx(coco_map(TRUTH, FOUND))
    with pytest.raises(DataError, match="2 names, but the model has 3 classes"):
        quick_validate(ssd(FOUND), ssd(FOUND), data=IMAGES, labels=labels, classes=["a", "b"])


@pytest.mark.parametrize("scale", [1, SIDE])
def test_a_function_reads_outputs_without_a_batch_axis(scale, labels):
    def decode(outputs):
        assert outputs["y"].shape == (6, 8)
        outputs["y"][:4] *= scale
        return outputs["y"].T

    nodes = [node("Squeeze", "t", "y")]
    detector = scripted({"t": padded(FOUND).swapaxes(1, 2)}, nodes, "y")
    result = quick_validate(detector, detector, data=IMAGES, labels=labels, decode=decode)
    assert maps(result) == pytest.approx(coco_map(TRUTH, FOUND))


@pytest.mark.parametrize(
    ("decode", "message"),
    [
        (lambda outputs: outputs["z"], r"KeyError.*'y' \[1, 8, 6\]"),
        (lambda outputs: outputs["y"], r"the shape \[1, 8, 6\]"),
        (lambda outputs: None, "gave NoneType"),
        (lambda outputs: (outputs["y"][0, :, :4], outputs["y"][0, :, 4]), "gave tuple"),
        (lambda outputs: outputs["y"][0][:, [0, 1, 2, 3, 5, 4]], "gave the score 2"),
    ],
)
def test_a_faulty_function_is_refused(decode, message):
    detector = scripted({"y": padded(FOUND)})
    with pytest.raises(OptionError, match=message):
        quick_validate(detector, detector, data=IMAGES, decode=decode)
