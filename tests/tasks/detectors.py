"""Tiny detectors, their labels, and pycocotools as the oracle.

Boxes are rows of x1, y1, x2, y2 as shares of the image, then the score and the class. A true box
has 1 for a crowd in place of the score.
"""

import json

import numpy as np
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.kit import model, node, normal

SIDE = 32
IMAGE = {"x": ["n", 3, SIDE, SIDE]}


def scripted(tables, nodes=(), outputs=None, weights=None):
    """A model that gives row i of each table for an image whose centre has the value i."""
    lookup = [
        node("Flatten", "x", "flat"),
        node("Gather", "flat centre", "pixel", axis=1),
        node("Cast", "pixel", "index", to=7),
        *(node("Gather", f"table_{name} index", name) for name in tables),
    ]
    stored = {f"table_{name}": narrowed(table) for name, table in tables.items()}
    outputs = outputs or {name: (stored[f"table_{name}"].dtype, None) for name in tables}
    stored |= {"centre": np.array(SIDE * SIDE // 2 + SIDE // 2), **(weights or {})}
    return model([*lookup, *nodes], IMAGE, outputs, stored)


def narrowed(table):
    return table.astype(np.float32) if table.dtype.kind == "f" else table


def numbered_images(count):
    return np.arange(count, dtype=np.float32).reshape(-1, 1, 1, 1) * np.ones((3, SIDE, SIDE), "f")


def write_images(folder, sizes):
    """Image i has the value i throughout, so that `scripted` knows it with pixel_scale=1."""
    folder.mkdir()
    for index, size in enumerate(sizes):
        Image.new("RGB", size, (index,) * 3).save(folder / f"{index}.png")
    return folder


def scenes(count, classes=3, seed=0):
    """For each image, up to four true boxes, each in its own quarter."""
    rng, found = np.random.default_rng(seed), []
    for index in range(count):
        quarters = np.array([[0, 0], [0.5, 0], [0, 0.5], [0.5, 0.5]])[: index % 5]
        starts = quarters + rng.uniform(0.02, 0.12, quarters.shape)
        ends = starts + rng.uniform(0.2, 0.35, quarters.shape)
        labels = rng.integers(classes, size=len(starts))
        found.append(np.column_stack([starts, ends, np.zeros(len(starts)), labels]))
    return found


def detections(truth, seed=1, blur=0.015):
    """What a fair detector finds: each box a little off, and a few of them in the wrong class."""
    rng, found = np.random.default_rng(seed), []
    for rows in truth:
        rows = rows.copy()
        rows[:, :4] += rng.normal(0, blur, (len(rows), 4))
        rows[:, 4] = rng.uniform(0.55, 0.95, len(rows))
        rows[rng.random(len(rows)) < 0.15, 5] = 0
        found.append(rows)
    return found


def padded(images, count=8):
    return np.stack([np.pad(rows, ((0, count - len(rows)), (0, 0))) for rows in images])


def centres(boxes):
    return np.concatenate(
        [(boxes[..., :2] + boxes[..., 2:4]) / 2, boxes[..., 2:4] - boxes[..., :2]], -1
    )


def write_yolo(folder, truth):
    folder.mkdir()
    for index, rows in enumerate(truth):
        lines = [" ".join([f"{row[5]:g}", *map(str, centres(row))]) + "\n" for row in rows]
        (folder / f"{index}.txt").write_text("".join(lines))
    return folder


def coco_record(truth, ids, sizes=None):
    """`ids` has the category id of each class."""
    sizes = sizes or [(64, 64)] * len(truth)
    images, annotations = [], []
    for index, (rows, (width, height)) in enumerate(zip(truth, sizes, strict=True)):
        images.append(
            {"id": index + 1, "file_name": f"{index}.png", "width": width, "height": height}
        )
        for row in rows:
            box = np.r_[row[:2], row[2:4] - row[:2]] * [width, height, width, height]
            item = {"id": len(annotations) + 1, "image_id": index + 1, "bbox": box.tolist()}
            more = {
                "category_id": ids[int(row[5])],
                "iscrowd": int(row[4]),
                "area": box[2] * box[3],
            }
            annotations.append(item | more)
    categories = [{"id": key, "name": f"class{number}"} for number, key in enumerate(ids)]
    return {"info": {}, "images": images, "annotations": annotations, "categories": categories}


def write_coco(path, truth, ids, sizes=None):
    path.write_text(json.dumps(coco_record(truth, ids, sizes)))
    return path


def coco_map(truth, found):
    """pycocotools' mAP, and its mAP at an IoU of 0.5."""
    ids = list(range(int(np.concatenate([*truth, *found])[:, 5].max()) + 1))
    labels = COCO()
    labels.dataset = coco_record(truth, ids)
    labels.createIndex()
    results = [
        [index + 1, *np.r_[row[:2], row[2:4] - row[:2]] * 64, row[4], row[5]]
        for index, rows in enumerate(found)
        for row in rows
    ]
    evaluation = COCOeval(labels, labels.loadRes(np.array(results)), "bbox")
    evaluation.params.areaRng, evaluation.params.maxDets = [[0, 1e10]], [100]
    evaluation.evaluate()
    evaluation.accumulate()
    precision = evaluation.eval["precision"]
    return [values[values >= 0].mean() for values in (precision, precision[0])]


def maps(result, side="reference"):
    scores = {score.name: score for score in result.metrics}
    return [getattr(scores[name], side) for name in ("map", "map50")]


def box_counts(verdict):
    figures = {metric.name: metric.value for metric in verdict.metrics}
    return tuple(figures[f"boxes_{name}"] for name in ("kept", "lost", "new"))


def convolutional(widths, nodes, outputs, weights=None, biases=None):
    """Random layers that give a tensor [n, width, 16] for each name, and then the `nodes`."""
    body = [node("Conv", "x w bias", "c", strides=[8, 8]), node("Relu", "c", "r")]
    stored = {"w": normal(16, 3, 8, 8, scale=0.1), "bias": normal(16, seed=1, scale=0.1)}
    for seed, (name, width) in enumerate(widths.items(), 2):
        stored[f"w_{name}"] = normal(width, 16, 1, 1, seed=seed, scale=0.3)
        stored[f"b_{name}"] = np.full(width, (biases or {}).get(name, 0), np.float32)
        body.append(node("Conv", f"r w_{name} b_{name}", f"map_{name}"))
        body.append(node("Reshape", f"map_{name} anchors", name))
    stored |= {"anchors": np.array([0, 0, -1]), "side": np.float32(SIDE), **(weights or {})}
    return model([*body, *nodes], IMAGE, outputs, stored)


def random_yolo(bias=-2):
    """YOLOv8's output: [n, 4 + 3 classes, 16 anchors], with boxes in pixels."""
    nodes = [
        node("Sigmoid", "b0", "unit"),
        node("Mul", "unit side", "b1"),
        node("Sigmoid", "s0", "s1"),
        node("Concat", "b1 s1", "y", axis=1),
    ]
    return convolutional({"b0": 4, "s0": 3}, nodes, "y", biases={"s0": bias})
