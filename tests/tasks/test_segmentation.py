"""A segmenter's figures, against scikit-learn."""

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import jaccard_score

from qanalyze.errors import DataError
from tests.kit import node, normal, quick_validate
from tests.tasks.detectors import SIDE, numbered_images, scripted, write_images

COUNT = 6
IMAGES = numbered_images(COUNT)


def logits(classes, noise=0.0, side=16):
    """[n, classes, side, side], alike within squares of four pixels."""
    coarse = normal(COUNT, classes, side // 4, side // 4, scale=4).repeat(4, 2).repeat(4, 3)
    return coarse + normal(*coarse.shape, seed=1, scale=noise)


def answers(values):
    return values.argmax(1) if values.shape[1] > 1 else (values[:, 0] > 0).astype(int)


def mean_iou(truth, found):
    counted = truth != 255
    return jaccard_score(truth[counted], found[counted], average="macro")


def segmenter(values, *nodes, name="y", kind=np.float32):
    return scripted({"z" if nodes else name: values}, nodes, {name: (kind, None)})


def channels_last(values):
    return np.moveaxis(values, 1, -1)


HEADS = {
    "softmax": (6, lambda z: segmenter(z, node("Softmax", "z", "y", axis=1))),
    "softmax last": (6, lambda z: segmenter(channels_last(z), node("Softmax", "z", "y"))),
    "logits": (6, lambda z: segmenter(z, name="logits")),
    "logits last": (6, lambda z: segmenter(channels_last(z), name="logits")),
    "argmax": (6, lambda z: segmenter(z, node("ArgMax", "z", "y", axis=1), kind=np.int64)),
    "sigmoid": (1, lambda z: segmenter(z, node("Sigmoid", "z", "y"))),
    "sigmoid last": (1, lambda z: segmenter(channels_last(z), node("Sigmoid", "z", "y"))),
    "sigmoid alone": (1, lambda z: segmenter(z[:, 0], node("Sigmoid", "z", "y"))),
    "one logit": (1, lambda z: segmenter(z, name="mask")),
}


def write_masks(folder, masks, mode="L"):
    folder.mkdir()
    for index, mask in enumerate(masks):
        image = Image.fromarray(mask.astype(np.uint8))
        if mode == "P":
            image.putpalette(np.random.default_rng(0).bytes(768))
        image.convert(mode).save(folder / f"{index}.png")
    return folder


def figure(result, name, side="candidate"):
    return next(getattr(score, side) for score in result.metrics if score.name == name)


@pytest.mark.parametrize("name", HEADS)
def test_a_head_gives_the_iou_of_its_masks(name, tmp_path):
    classes, build = HEADS[name]
    sides = [logits(classes, noise, SIDE) for noise in (0, 1)]
    models, (before, after) = list(map(build, sides)), map(answers, sides)
    verdict = quick_validate(*models, data=IMAGES).verdict
    assert verdict.task == "segmentation"
    assert verdict.headline.value == pytest.approx(mean_iou(before, after))
    truth = np.roll(before, 1, -1)
    truth[:, :3] = 255
    truth[0][truth[0] > 0] = 255  # this mask alone could pass for black and white
    labels = write_masks(tmp_path / "masks", truth, "P" if classes > 1 else "L")
    result = quick_validate(*models, data=IMAGES, labels=labels, batch_size=4)
    assert figure(result, "miou", "reference") == pytest.approx(mean_iou(truth, before))
    assert figure(result, "miou") == pytest.approx(mean_iou(truth, after))


@pytest.mark.parametrize("mode", ["L", "1", "RGB", "soft"])
def test_white_is_the_foreground_of_a_larger_mask(mode, tmp_path):
    truth = np.roll(answers(logits(1)), 1, -1)
    truth[0] = 0
    masks = truth.repeat(3, 1).repeat(2, 2) * 255
    if mode == "soft":
        masks = np.abs(masks - np.random.default_rng(0).integers(0, 30, masks.shape))
    labels = write_masks(tmp_path / "masks", masks, mode.replace("soft", "L"))
    found = HEADS["sigmoid"][1](logits(1))
    result = quick_validate(found, found, data=IMAGES, labels=labels)
    assert figure(result, "miou") == pytest.approx(mean_iou(truth, answers(logits(1))))


@pytest.mark.parametrize("resize", ["letterbox", "crop"])
def test_masks_follow_the_resizing(resize, tmp_path):
    values = logits(3, side=SIDE)
    width = 32 if resize == "letterbox" else 48
    masks = np.random.default_rng(0).integers(3, size=(COUNT, width * 2 // 3, width))
    truth = np.full((COUNT, SIDE, SIDE), 255)
    if resize == "letterbox":
        truth[:, 5:26] = masks
    else:
        truth = masks[..., 8:40]
    folder = write_images(tmp_path / "images", [masks.shape[:0:-1]] * COUNT)
    options = {"labels": write_masks(tmp_path / "masks", masks), "resize": resize, "pixel_scale": 1}
    result = quick_validate(segmenter(values), segmenter(values), data=folder, **options)
    assert figure(result, "miou") == pytest.approx(mean_iou(truth, answers(values)))


def test_a_sigmoid_that_rounds_past_one_still_gives_probabilities():
    sides = [np.where(logits(1, noise) > 0, 1 + 1.2e-7, 1e-3) for noise in (0, 1)]
    verdict = quick_validate(*(segmenter(z, name="mask") for z in sides), data=IMAGES).verdict
    assert verdict.headline.value == pytest.approx(mean_iou(*(z > 0.5 for z in sides)))


def test_a_lost_rare_foreground_is_broken():
    values = np.full((COUNT, 1, 16, 16), -8.0)
    values[:, :, :2, :2] = 1
    models = [HEADS["sigmoid"][1](side) for side in (values, np.minimum(values, -1))]
    verdict = quick_validate(*models, data=IMAGES, task="segmentation").verdict
    assert verdict.grade == "broken"


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        (np.full((COUNT, 4, 4), 7), "holds the value 7, but the model's 3 classes"),
        (np.full((COUNT, 4, 4), 255) * np.eye(4), "black and white, but the model has 3"),
        (np.zeros((COUNT - 1, 4, 4)), "labels 5 images, but"),
        (np.ones((COUNT, 4, 4, 3)) * [1, 2, 3], "is in colour"),
    ],
)
def test_masks_that_do_not_fit_are_refused(masks, message, tmp_path):
    labels = write_masks(tmp_path / "masks", masks, "RGB")
    with pytest.raises(DataError, match=message):
        quick_validate(segmenter(logits(3)), segmenter(logits(3)), data=IMAGES, labels=labels)
