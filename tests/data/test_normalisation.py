"""Images without flags are fed on the scale that the model shows it was trained on."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

from qanalyze.context.model import ModelContext
from qanalyze.errors import DataError
from tests import kit
from tests.data.helpers import joined
from tests.kit import node, normal, quick_quantize

SCALES = {
    "0 to 1": lambda p: p / 255,
    "0 to 255": lambda p: p,
    "−1 to 1": lambda p: p / 127.5 - 1,
    "ImageNet": lambda p: (p / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225],
    "Caffe": lambda p: p[..., ::-1] - [103.939, 116.779, 123.68],
}
WEIGHT = normal(12, 3, 3, 3, seed=3, scale=0.3)
INPUTS = {"x": ["n", 3, 16, 16]}


def photographs(seed, count=24):
    coarse = np.random.default_rng(seed).integers(0, 256, (count, 3, 3, 3), np.uint8)
    return np.stack([np.asarray(Image.fromarray(each).resize((16, 16))) for each in coarse])


PHOTOGRAPHS, TRAINING = photographs(0), photographs(1, 64)


def fed(scale, pixels=PHOTOGRAPHS):
    return np.float32(SCALES.get(scale, scale)(pixels.astype(np.float64))).transpose(0, 3, 1, 2)


def saved(folder, pixels):
    for at, each in enumerate(pixels):
        Image.fromarray(each).save(folder / f"{at}.png")
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("photographs"), PHOTOGRAPHS)


def trained(scale, *, folded=False):
    """A Conv, and a BatchNormalization with the statistics of other images on that scale."""
    conv = node("Conv", "x w", "c")
    first = kit.session(kit.model([conv], INPUTS, "c", {"w": WEIGHT}))
    (c,) = first.run(None, {"x": fed(scale, TRAINING)})
    mean, variance, beta = c.mean((0, 2, 3)), c.var((0, 2, 3)), normal(12, seed=4)
    if folded:
        gain = variance**-0.5
        weights = {"w": WEIGHT * gain[:, None, None, None], "b": beta - mean * gain}
        return kit.model([node("Conv", "x w b", "y")], INPUTS, "y", weights)
    weights = {"w": WEIGHT, "g": np.ones(12, np.float32), "b": beta, "m": mean, "v": variance}
    return kit.model([conv, node("BatchNormalization", "c g b m v", "y")], INPUTS, "y", weights)


def check_fed(model, folder, scale, note, **options):
    data = ModelContext(model, folder, options).data
    np.testing.assert_allclose(joined(data), fed(scale), atol=1e-4)
    assert note in " ".join(data.notes)


@pytest.mark.parametrize("scale", SCALES)
def test_batch_normalization_picks_the_scale(folder, scale):
    check_fed(trained(scale), folder, scale, f"running statistics of 'n_y' fit {scale}")


def test_the_flags_in_the_note_give_the_same_model(folder):
    model = trained("ImageNet")
    result = quick_quantize(model, folder)
    flags = {"mean": "0.485,0.456,0.406", "std": "0.229,0.224,0.225"}
    assert "--mean {mean} --std {std}".format(**flags) in " ".join(result.notes)
    assert result.model == quick_quantize(model, folder, **flags).model
    assert kit.output_qsnr(model, result.model, {"x": fed("ImageNet", TRAINING)}) > 25


def test_flags_win(folder):
    check_fed(trained("ImageNet"), folder, "0 to 1", "divided by 255", pixel_scale=255)
    check_fed(trained("0 to 255"), folder, "−1 to 1", "mean 0.5", mean=0.5, std=0.5)


def test_bgr_turns_the_mean_round_too(folder):
    def scale(pixels):
        return SCALES["ImageNet"](pixels)[..., ::-1]

    check_fed(trained(scale), folder, scale, "--mean 0.406,0.456,0.485", bgr=True)


def test_calibration_images_follow_the_data(folder, tmp_path):
    dark = TRAINING[:8] // 3
    context = ModelContext(trained("ImageNet"), folder, {"calib": saved(tmp_path, dark)})
    np.testing.assert_allclose(joined(context.calib), fed("ImageNet", dark), atol=1e-4)


def test_a_scale_that_is_none_of_the_usual_is_refused(folder):
    with pytest.raises(DataError, match=r"on any usual scale.*--mean and --std"):
        quick_quantize(trained(lambda pixels: pixels / 10 - 30), folder)


@pytest.mark.parametrize("spread", [0, 0.4])
def test_statistics_that_were_never_trained_say_nothing(folder, spread):
    weights = {"w": WEIGHT, "g": np.ones(12, np.float32), "m": normal(12, scale=spread)}
    weights["v"] = np.exp(normal(12, seed=1, scale=spread))
    nodes = [node("Conv", "x w", "c"), node("BatchNormalization", "c g g m v", "y")]
    check_fed(kit.model(nodes, INPUTS, "y", weights), folder, "0 to 1", "were assumed")


@pytest.mark.parametrize(
    ("mean", "std", "scale"),
    [(0, 255, "0 to 255"), (127.5, 127.5, "0 to 255"), (115, 1, "0 to 255"), (0.45, 0.2, "0 to 1")],
)
def test_a_graph_that_normalises_gets_what_it_takes(folder, mean, std, scale):
    nodes = [node("Sub", "x mean", "s"), node("Div", "s std", "d"), node("Conv", "d w", "y")]
    weights = {"w": WEIGHT, "mean": np.float32(mean), "std": np.float32(std)}
    check_fed(kit.model(nodes, INPUTS, "y", weights), folder, scale, "The graph itself normalises")


def test_folded_weights_rule_out_only_the_wrong_magnitude(folder):
    check_fed(trained("0 to 1", folded=True), folder, "0 to 1", "with --mean and --std")
    for scale in ("0 to 255", "Caffe"):
        with pytest.raises(DataError, match="on a scale of 255"):
            quick_quantize(trained(scale, folded=True), folder)


@pytest.mark.parametrize(
    ("name", "record", "scale"),
    [
        ("preprocessor_config.json", {"image_mean": [0.5] * 3, "image_std": 0.5}, "−1 to 1"),
        (
            "preprocessor_config.json",
            {"image_mean": 0.5, "image_std": 0.5, "do_normalize": False, "do_rescale": False},
            "0 to 255",
        ),
        ("config.json", {"pretrained_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3}}, "−1 to 1"),
    ],
)
def test_a_configuration_beside_the_model_is_read(folder, tmp_path, name, record, scale):
    onnx.save(trained("0 to 1", folded=True), tmp_path / "model.onnx")
    (tmp_path / name).write_text(json.dumps(record))
    check_fed(tmp_path / "model.onnx", folder, scale, f"{name} beside the model")


def test_a_configured_mean_for_other_channels_must_be_the_same_for_each(folder, tmp_path):
    model, configuration = tmp_path / "model.onnx", tmp_path / "preprocessor_config.json"
    onnx.save(trained("0 to 1", folded=True), model)
    configuration.write_text(json.dumps({"image_mean": [0.5] * 4, "image_std": 0.5}))
    check_fed(model, folder, "−1 to 1", "beside the model")
    configuration.write_text(json.dumps({"image_mean": [0.4, 0.5], "image_std": 0.5}))
    with pytest.raises(DataError, match=r"has 2 values, but .* 3 channels.*--mean and --std"):
        quick_quantize(model, folder)
    quick_quantize(model, folder, mean=0.5, std=0.5)


@pytest.mark.parametrize(("offset", "scale"), [(0, "ImageNet"), (3, "0 to 1")])
def test_an_imagenet_classifier_takes_imagenets_scale_unless_another_suits_it(
    folder, offset, scale
):
    """With the offset, the first class gains by the least pixel, which only 0 to 1 keeps at 0."""
    head = np.zeros((3, 1000), np.float32)
    head[:, 0] = offset / 3
    nodes = [node("ReduceMin", "x", "p", axes=[2, 3], keepdims=0), node("Gemm", "p w b", "y")]
    weights = {"w": head, "b": np.eye(1000, dtype=np.float32)[0] * 8}
    check_fed(kit.model(nodes, INPUTS, {"y": ["n", 1000]}, weights), folder, scale, "classifier")
