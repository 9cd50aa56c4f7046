"""A detector's figures, against pycocotools and brute force."""

import json
from itertools import permutations

import numpy as np
import onnx
import pytest

import qanalyze
from qanalyze.metrics.boxes import AveragePrecision, kept_lost_new, match_truth
from tests.kit import held_out, normal, quick_compare, quick_validate, tensors
from tests.tasks.detectors import (
    SIDE,
    box_counts,
    centres,
    coco_map,
    detections,
    maps,
    numbered_images,
    padded,
    random_yolo,
    scenes,
    scripted,
    write_coco,
    write_images,
    write_yolo,
)

TRUTH = scenes(12)
FOUND, WORSE = detections(TRUTH), detections(TRUTH, seed=2, blur=0.04)
IMAGES = numbered_images(12)
COCO_IDS = [key for key in range(1, 91) if key not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


def finished(found):
    return scripted({"y": padded(found)})


def on_a_grid(rng, count, classes):
    """So coarse that boxes repeat, overlaps tie, and some lie exactly at a threshold."""
    starts = rng.integers(0, 3, (count, 2))
    corners = np.hstack([starts, starts + rng.integers(2, 6, (count, 2))]) / 8
    return np.column_stack(
        [corners, rng.integers(1, 20, count) / 20, rng.integers(classes, size=count)]
    )


@pytest.mark.parametrize("seed", range(6))
def test_average_precision_is_that_of_pycocotools(seed):
    rng = np.random.default_rng(seed)
    truth = [on_a_grid(rng, count, 3) for count in rng.permutation([0, 0, 1, 4, 9])]
    for rows in truth:
        rows[:, 4] = rng.random(len(rows)) < 0.2
    found = [on_a_grid(rng, count, 2 + seed % 3) for count in rng.permutation([0, 2, 5, 20, 260])]
    matches, true_boxes = [], []
    for image, (made, true) in enumerate(zip(found, truth, strict=True)):
        matches += [[image, *row] for row in match_truth(made, true, true[:, 4] == 1)]
        true_boxes += [[image, row[5]] for row in true if not row[4]]
    ours = [
        AveragePrecision(np.array(matches), np.array(true_boxes), thresholds)(np.ones(5, int))
        for thresholds in (slice(None), slice(1))
    ]
    assert ours == pytest.approx(coco_map(truth, found), abs=1e-9)


def overlap(a, b):
    common = np.prod(np.maximum(np.minimum(a[2:4], b[2:4]) - np.maximum(a[:2], b[:2]), 0))
    return common / (np.prod(a[2:4] - a[:2]) + np.prod(b[2:4] - b[:2]) - common)


def is_pair(a, b):
    is_near = min(a[4], b[4]) >= 0.25 or abs(a[4] - b[4]) <= 0.1
    return a[5] == b[5] and overlap(a, b) >= 0.5 and is_near


def test_the_fewest_boxes_are_lost_or_new():
    rng = np.random.default_rng(0)
    for _ in range(60):
        x, y = on_a_grid(rng, 4, 2), on_a_grid(rng, 4, 2)
        x[:, 4], y[:, 4] = rng.uniform(0.1, 0.45, (2, 4))
        errors = [[0 if is_pair(a, b) else sum([a[4] >= 0.25, b[4] >= 0.25]) for b in y] for a in x]
        fewest = min(np.array(errors)[range(4), order].sum() for order in permutations(range(4)))
        kept, lost, new = kept_lost_new(x, y)
        assert (kept + lost, lost + new) == (sum(x[:, 4] >= 0.25), fewest)


@pytest.mark.parametrize(
    ("before", "after", "counts"),
    [
        ([0.26, 0.9], [0.24, 0.9], (2, 0, 0)),
        ([0.24, 0.9], [0.26, 0.9], (1, 0, 0)),
        ([0.9, 0.9], [0.2, 0.9], (1, 1, 0)),
        ([0.05, 0.9], [0.6, 0.9], (1, 0, 1)),
        # The model itself drops what scores under 0.25.
        ([0.255, 0.9], [0, 0.88], (2, 0, 0)),
        ([0.255, 0.3], [0, 0], (0, 2, 0)),
    ],
)
def test_a_box_that_merely_crosses_the_score_is_no_error(before, after, counts):
    boxes = np.array([[0, 0, 0.4, 0.4], [0.5, 0.5, 0.9, 0.9]])
    models = [
        finished([np.column_stack([boxes, scores, [0, 1]])] * 2) for scores in (before, after)
    ]
    assert box_counts(quick_validate(*models, data=IMAGES[1:2]).verdict) == counts


@pytest.mark.parametrize("form", ["yolo", "coco"])
def test_labels_stay_with_their_images(form, tmp_path):
    options = {"samples": 8, "batch_size": 3}
    truth = [rows.copy() for rows in TRUTH]
    if form == "coco":
        truth[4][0, 4] = 1
        labels = write_coco(tmp_path / "labels.json", truth, [1, 2, 3])
    else:
        labels = write_yolo(tmp_path / "labels", truth)
    # Every image has a new box, so that the result lists all that were drawn.
    worse = [np.vstack([rows, [0.4, 0.4, 0.5, 0.5, 0.99, 1]]) for rows in WORSE]
    models = finished(FOUND), finished(worse)
    folder = write_images(tmp_path / "images", [(40, 30)] * 12)
    result = quick_validate(*models, data=folder, labels=labels, pixel_scale=1, **options)
    drawn = sorted(int(row.file.removesuffix(".png")) for row in result.changed)
    assert len(drawn) == 8
    for found in (result, quick_validate(*models, data=IMAGES, labels=labels, **options)):
        for side, boxes in (("reference", FOUND), ("candidate", worse)):
            wanted = coco_map([truth[at] for at in drawn], [boxes[at] for at in drawn])
            assert maps(found, side) == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("resize", "start", "size"),
    [("letterbox", [0, 5 / 32], [1, 21 / 32]), ("crop", [-0.25, 0], [1.5, 1])],
)
def test_labels_follow_the_resizing(resize, start, size, tmp_path):
    """Images of 48×32 take 32×21 pixels of a letterbox."""
    fitted = [rows.copy() for rows in TRUTH]
    for rows in fitted:
        rows[:, :4] = np.clip(rows[:, :4] * np.tile(size, 2) + np.tile(start, 2), 0, 1)
    found = detections(fitted, blur=0.005)
    folder = write_images(tmp_path / "images", [(48, 32)] * 12)
    options = {"labels": write_yolo(tmp_path / "labels", TRUTH), "resize": resize, "pixel_scale": 1}
    result = quick_validate(finished(found), finished(found), data=folder, **options)
    assert maps(result) == pytest.approx(coco_map(fitted, found))


def with_classes(images, numbers):
    return [
        np.column_stack([rows[:, :5], np.take(numbers, rows[:, 5].astype(int))]) for rows in images
    ]


def with_scores(found, classes):
    rows = padded(found)
    scores = np.eye(classes)[rows[..., 5].astype(int)] * rows[..., 4:5]
    return scripted({"boxes": centres(rows) + 1e-9, "scores": scores})


@pytest.mark.parametrize(
    ("ids", "labelled", "given", "classes"),
    [
        ([1, 2, 3], [0, 1, 2], [0, 1, 2], 3),
        ([1, 2, 3], [0, 1, 2], [0, 1, 2], None),
        ([1, 2, 3, 4], [0, 1, 2], [1, 2, 3], None),
        ([0, 1, 2, 3], [1, 2, 3], [0, 1, 2], 3),
        (COCO_IDS, [0, 16, 79], [0, 16, 79], 80),
        (COCO_IDS, [0, 16, 79], [1, 18, 90], 91),
        (COCO_IDS, [0, 16, 20], [1, 18, 22], None),
        ([1, 18, 90], [0, 1, 2], [0, 16, 79], 80),
        (None, [0, 16, 79], [1, 18, 90], 91),
    ],
)
def test_the_labels_classes_are_numbered_as_the_models(ids, labelled, given, classes, tmp_path):
    truth, found = with_classes(TRUTH, labelled), with_classes(FOUND, given)
    labels = (
        write_coco(tmp_path / "a.json", truth, ids) if ids else write_yolo(tmp_path / "a", truth)
    )
    detector = with_scores(found, classes) if classes else finished(found)
    result = quick_validate(detector, detector, data=IMAGES, labels=labels)
    assert maps(result) == pytest.approx(coco_map(TRUTH, FOUND))
    assert any("--classes" in note for note in result.notes)


def test_classes_names_the_models_order(tmp_path):
    detector = with_scores(with_classes(FOUND, [2, 0, 1]), 3)
    options = {"data": IMAGES, "labels": write_coco(tmp_path / "a.json", TRUTH, [1, 2, 3])}
    result = quick_validate(detector, detector, classes=["class1", "class2", "class0"], **options)
    assert maps(result) == pytest.approx(coco_map(TRUTH, FOUND))
    with pytest.raises(qanalyze.errors.DataError, match="'class0', which --classes does not list"):
        quick_validate(detector, detector, classes=["class1", "class2", "other"], **options)


def decode(outputs):
    """The best three anchors of `random_yolo`."""
    x, y, width, height, *scores = outputs["y"][0].astype(float)
    corners = np.array([x - width / 2, y - height / 2, x + width / 2, y + height / 2]) / SIDE
    rows = np.column_stack([*corners, np.max(scores, 0), np.argmax(scores, 0)])
    return rows[np.argsort(-rows[:, 4])[:3]]


def decoded(source, images):
    return [decode({"y": y}) for y in tensors(source, {"x": images}, ["y"], optimized=True)["y"]]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A detector on disk, with data that is labelled by its own two best boxes."""
    folder, images = tmp_path_factory.mktemp("detector"), normal(32, 3, SIDE, SIDE)
    onnx.save(random_yolo(), folder / "model.onnx")
    np.save(folder / "images.npy", images)
    truth = [rows[:2] * [1, 1, 1, 1, 0, 1] for rows in decoded(random_yolo(), images)]
    write_yolo(folder / "labels", truth)
    (folder / "decode.py").write_text(f"from {__name__} import decode\n")
    return folder, images, truth


@pytest.mark.parametrize(
    "words",
    [
        ["quantize", "-o", "out.onnx"],
        ["tune", "--max-drop", "0.05", "-o", "out.onnx"],
    ],
    ids=lambda words: words[0],
)
def test_a_command_gives_the_map_of_the_file_that_it_writes(words, project, run, monkeypatch):
    folder, images, truth = project
    monkeypatch.chdir(folder)
    flags = "model.onnx --data images.npy --labels labels --decode decode.py:decode --json out.json"
    outcome = run(*words, *flags.split())
    assert outcome.exit_code == 0, outcome.output
    verdict = json.loads((folder / "out.json").read_text())["verdict"]
    assert (verdict["task"], verdict["loss"]["name"]) == ("detection", "map")
    if verdict["labelled_samples"] < len(images):  # tune may score only the held-out ones
        scored = np.flatnonzero(held_out(len(images)))
        images, truth = images[scored], [truth[at] for at in scored]
    for side, file in (("reference", "model.onnx"), ("candidate", "out.onnx")):
        wanted = coco_map(truth, decoded(file, images))[0]
        assert verdict["loss"][side] == pytest.approx(wanted, abs=1e-6)


def test_saved_shards_merge_into_the_whole(project, tmp_path):
    folder, images, _ = project
    models = [random_yolo(), random_yolo(bias=-2.3)]

    def measure(**more):
        return quick_compare(*models, data=images, labels=folder / "labels", **more)

    for shard in (1, 2):
        measure(shard=f"{shard}/2").to_json(tmp_path / f"{shard}.json")
    merged, whole = qanalyze.merge(sorted(tmp_path.iterdir())).verdict, measure().verdict
    assert whole.loss.name == "map"
    assert (merged.loss, merged.headline) == (whole.loss, whole.headline)
    assert box_counts(merged) == box_counts(whole)
