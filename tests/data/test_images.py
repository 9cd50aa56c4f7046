import numpy as np
import pytest
from PIL import Image

from qanalyze.data import read_labels
from qanalyze.errors import DataError, OptionError
from tests.data.helpers import joined, opened, spec

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8)
GREY = np.repeat(PIXELS[..., :1], 3, 2)
NHWC = spec(("n", 8, 12, 3))


def saved(path, pixels=PIXELS):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def test_scale_mean_std_and_colour_order(tmp_path):
    saved(tmp_path / "a.PNG")
    data = opened(tmp_path, spec(("n", 3, 8, 12)), mean="0.4,0.5,0.6", std=0.25, bgr=True)
    expected = (PIXELS[..., ::-1] / 255 - [0.4, 0.5, 0.6]) / 0.25
    np.testing.assert_allclose(joined(data)[0], expected.transpose(2, 0, 1), atol=1e-6)
    assert data.notes == [
        "Images were fed as BGR, stretched to 8×12, divided by 255, mean 0.4,0.5,0.6, std 0.25, "
        "channels first."
    ]


@pytest.mark.parametrize("kind", ["grey", "palette", "alpha", "16-bit", "rotated"])
def test_every_kind_of_image_gives_the_plain_one(tmp_path, kind):
    exif = Image.Exif()
    exif[0x0112] = 6 if kind == "rotated" else 1
    image, expected = {
        "grey": (Image.fromarray(GREY[..., 0]), GREY),
        "palette": (Image.fromarray(PIXELS).quantize(256), PIXELS),
        "alpha": (Image.fromarray(PIXELS).convert("RGBA"), PIXELS),
        "16-bit": (Image.fromarray(GREY[..., 0].astype(np.uint16) * 257), GREY),
        "rotated": (Image.fromarray(np.rot90(PIXELS)), PIXELS),
    }[kind]
    image.save(tmp_path / "a.png", exif=exif)
    np.testing.assert_allclose(joined(opened(tmp_path, NHWC))[0], expected / 255, atol=1e-6)


def test_letterbox_pads_and_crop_cuts(tmp_path):
    saved(tmp_path / "a.png")
    boxed = joined(opened(tmp_path, spec(("n", 12, 12, 3), np.uint8), resize="letterbox"))[0]
    np.testing.assert_array_equal(boxed[2:10], PIXELS)
    assert (boxed[[0, 1, 10, 11]] == 114).all()
    cut = joined(opened(tmp_path, spec(("n", 8, 8, 3), np.uint8), resize="crop"))[0]
    np.testing.assert_array_equal(cut, PIXELS[:, 2:10])


@pytest.mark.parametrize(
    ("wanted", "fed"),
    [
        (("n", 3, "h", "w"), (1, 3, 8, 12)),
        (("n", "channels", "h", "w"), (1, 3, 8, 12)),
        (("n", 3, 4, "w"), (1, 3, 4, 6)),
        ((1, 1, 5, 5), (1, 1, 5, 5)),
        (("n", 28, 28), (1, 28, 28)),
        ((3, 16, 16), (3, 16, 16)),
        (("n", 16, 16, 4), (1, 16, 16, 4)),
    ],
)
def test_the_input_sets_the_layout(tmp_path, wanted, fed):
    saved(tmp_path / "a.png")
    assert joined(opened(tmp_path, spec(wanted))).shape == fed


def test_stray_files_are_told_and_order_is_natural(tmp_path):
    for name in ("10.png", "9.JPG", ".hidden.png"):
        saved(tmp_path / name)
    (tmp_path / "notes.txt").write_text("")
    (tmp_path / "Thumbs.db").write_text("")
    data = opened(tmp_path, NHWC)
    assert [data.sample_name(index) for index in range(data.samples)] == ["9.JPG", "10.png"]
    assert data.notes[-1].endswith("not samples: 'notes.txt'.")


def test_class_folders_are_labels_and_a_cap_spreads_over_them(tmp_path):
    for number, name in enumerate(["cat"] * 3 + ["dog"] * 3):
        saved(tmp_path / "val" / name / f"{number}.png", np.full_like(PIXELS, number))
    data = opened(tmp_path, NHWC, samples=2, pixel_scale=1)
    cat, dog = joined(data)[:, 0, 0, 0].astype(int).tolist()
    assert [data.sample_name(0), data.sample_name(1)] == [
        f"val/cat/{cat}.png",
        f"val/dog/{dog}.png",
    ]
    assert read_labels(None, data).as_classes(2).values.tolist() == [0, 1]
    assert read_labels([5, 4, 3, 2, 1, 0], data).values.tolist() == [5 - cat, 5 - dog]


def test_numbered_folders_are_those_classes(tmp_path):
    for name in ("2", "10"):
        saved(tmp_path / name / "a.png")
    assert read_labels(None, opened(tmp_path, NHWC)).as_classes(11).values.tolist() == [2, 10]


def test_refusals(tmp_path):
    saved(tmp_path / "a.png")
    with pytest.raises(DataError, match="not an image"):
        opened(tmp_path, spec(("n", 64)))
    with pytest.raises(OptionError, match="--mean has 2 values"):
        opened(tmp_path, NHWC, mean="1,2")
    with pytest.raises(OptionError, match="as they are"):
        opened(tmp_path, spec(("n", 8, 8, 3), np.uint8), std=2)
    with pytest.raises(OptionError, match="only prepare a folder of images"):
        opened(PIXELS, NHWC, bgr=True)
    (tmp_path / "b.png").write_bytes((tmp_path / "a.png").read_bytes()[:100])
    with pytest.raises(DataError, match=r"b\.png cannot be read as an image"):
        list(opened(tmp_path, NHWC))


@pytest.mark.parametrize("resize", ["stretch", "crop", "letterbox"])
def test_resizing_keeps_the_colours_of_transparent_pixels(tmp_path, resize):
    Image.new("RGBA", (8, 8), (200, 100, 50, 2)).save(tmp_path / "a.png")
    fed = joined(opened(tmp_path, spec(("n", 6, 6, 4), np.uint8), resize=resize))
    assert (fed == [200, 100, 50, 2]).all()


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_sixteen_bits_follow_the_scale_or_the_type_that_asks_for_them(tmp_path, suffix):
    deep = GREY[..., 0].astype(np.uint16) * 16
    saved(tmp_path / f"a.{suffix}", deep)
    shape = ("n", 1, 8, 12)
    np.testing.assert_allclose(joined(opened(tmp_path, spec(shape)))[0, 0], deep / 65535, 1e-6)
    fed = joined(opened(tmp_path, spec(shape), pixel_scale=4095))
    np.testing.assert_allclose(fed[0, 0], deep / 4095, 1e-6)
    np.testing.assert_array_equal(joined(opened(tmp_path, spec(shape, np.uint16)))[0, 0], deep)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_32_bits_need_the_value_of_white(tmp_path, dtype):
    deep = GREY[..., 0].astype(dtype) * 1000 - 5
    saved(tmp_path / "a.tif", deep)
    with pytest.raises(DataError, match=r"full range is not known.*--pixel-scale"):
        joined(opened(tmp_path, spec(("n", 1, 8, 12))))
    fed = joined(opened(tmp_path, spec(("n", 1, 8, 12)), pixel_scale=1e6))
    np.testing.assert_allclose(fed[0, 0], deep / 1e6, 1e-6)
