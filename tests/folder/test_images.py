"""Images are resized as the configuration says. The oracle is Pillow, step by step."""

import json

import numpy as np
import pytest
from PIL import Image

from qanalyze.data import DataOptions, open_data
from qanalyze.data.hooks import ModelHooks
from qanalyze.data.image_labels import ImageFit
from qanalyze.errors import FormatError
from qanalyze.folder.configuration import Configuration
from qanalyze.folder.images import configured_resize
from qanalyze.graph.inputs import InputSpec

IMAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 83, 3), dtype=np.uint8))
BILINEAR, BICUBIC = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC
CLIP = {"size": {"shortest_edge": 30}, "crop_size": 28, "do_center_crop": True, "resample": 3}
TIMM = {"input_size": [3, 28, 28], "crop_pct": 0.875, "interpolation": "bicubic"}


def fed(tmp_path, settings, side="open", name="preprocessor_config.json", **options):
    (tmp_path / name).write_text(json.dumps(settings))
    IMAGE.save(tmp_path / "a.png")
    spec = InputSpec("x", np.dtype(np.float32), ("n", 3, side, side))
    hooks = ModelHooks(configuration=Configuration((tmp_path,)))
    data = open_data(tmp_path / "a.png", [spec], DataOptions(pixel_scale=1, **options), model=hooks)
    return next(iter(data)).feed["x"][0].transpose(1, 2, 0), data.notes


@pytest.mark.parametrize(
    ("settings", "size", "resample", "box"),
    [
        ({"size": {"height": 20, "width": 24}}, (24, 20), BILINEAR, None),
        ({"size": 20, "feature_extractor_type": "ViTFeatureExtractor"}, (20, 20), BILINEAR, None),
        (CLIP, (49, 30), BICUBIC, (10, 1, 38, 29)),
        (
            {"size": 28, "crop_pct": 0.875, "image_processor_type": "ConvNextImageProcessor"},
            (53, 32),
            BILINEAR,
            (12, 2, 40, 30),
        ),
        ({"size": {"shortest_edge": 40, "longest_edge": 60}}, (60, 36), BILINEAR, None),
    ],
)
def test_a_processors_steps_are_followed(tmp_path, settings, size, resample, box):
    assert np.array_equal(fed(tmp_path, settings)[0], IMAGE.resize(size, resample).crop(box))


@pytest.mark.parametrize("config", [{"pretrained_cfg": TIMM}, TIMM | {"architecture": "resnet"}])
def test_timms_steps_are_followed(tmp_path, config):
    wanted = IMAGE.resize((53, 32), BICUBIC).crop((12, 2, 40, 30))
    assert np.array_equal(fed(tmp_path, config, 28, "config.json")[0], wanted)


def test_the_models_own_size_and_the_flags_overrule_the_configuration(tmp_path):
    wanted = IMAGE.resize((99, 60), BICUBIC).crop((21, 2, 77, 58))
    assert np.array_equal(fed(tmp_path, CLIP, 56)[0], wanted)
    assert np.array_equal(
        fed(tmp_path, CLIP, resize="stretch")[0], IMAGE.resize((28, 28), BILINEAR)
    )


def test_a_step_that_is_not_applied_is_named_and_a_faulty_one_refused(tmp_path):
    notes = fed(tmp_path, CLIP | {"do_thumbnail": True})[1]
    assert "'do_thumbnail', which was not applied" in " ".join(notes)
    with pytest.raises(FormatError, match="--resize"):
        fed(tmp_path, {"size": {"height": "tall"}})


def test_labels_follow_the_crop(tmp_path):
    fed(tmp_path, CLIP)
    fit = ImageFit(tmp_path, True, 28, 28, configured_resize(Configuration((tmp_path,))))
    start, size = fit.place_of("a.png")
    assert [*start * 28, *size * 28] == pytest.approx([-10, -1, 49, 30])
