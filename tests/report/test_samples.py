"""The histograms and the worst samples that a report shows, against plain numpy."""

import base64
import io

import numpy as np
import onnxruntime as ort
import pytest
from PIL import Image

import qanalyze
from sample_models import sequences
from tests import kit
from tests.kit import node, normal, plain_stats, quick_compare
from tests.tasks.detectors import numbered_images, padded, scripted

IMAGES = numbered_images(6)


def pixels(exhibit):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(exhibit.png))).convert("RGB"))


def shown(tables, *nodes, **options):
    """`compare` of two models whose outputs for the image i are the rows i of two tables."""
    models = [scripted({"z": table}, nodes, {"y": None}) for table in tables]
    return quick_compare(*models, IMAGES, show_samples=True, **options)


def test_a_histogram_counts_every_value_of_every_sample_and_the_zeros():
    model, data = kit.dense(16, 2), {"x": normal(40, 16)}
    data["x"][37] *= 9
    result = qanalyze.stats(model, data, plain=True, scheme="int16")
    assert result.histogram_samples == 40
    for name, values in kit.tensors(model, data, ["r0", "y"]).items():
        values, bins = kit.flat(values), result.histograms[name]
        edges = bins.start + bins.width * np.arange(len(bins.counts) + 1)
        assert bins.counts == np.histogram(values[values != 0], edges)[0].tolist()
        assert (bins.zeros, sum(bins.counts)) == (sum(values == 0), sum(values != 0))
    assert result.histograms["r0"].zeros > 200


@pytest.mark.parametrize("batch_size", [1, 7])
def test_the_worst_samples_are_those_of_the_table_of_outputs(batch_size):
    nodes = [node("MatMul", "x w", "logits"), node("Softmax", "logits", "y")]
    model = kit.model(nodes, {"x": ["n", 16]}, "y logits", {"w": normal(16, 10)})
    data = {"x": normal(40, 16, seed=1)}
    result = plain_stats(model, data, batch_size=batch_size)
    floats, others = (kit.tensors(m, data, ["y", "logits"]) for m in (model, result.model))
    each = [
        min((kit.qsnr(floats[name][at], others[name][at]), at, name) for name in floats)
        for at in range(40)
    ]
    found = [(sample.qsnr, sample.index, sample.tensor) for sample in result.worst_samples]
    assert found == [(pytest.approx(q, abs=0.01), at, name) for q, at, name in sorted(each)[:4]]
    assert found[0][0] == min(row.qsnr_min for row in result.outputs)


def test_without_the_flag_a_sample_is_only_named():
    models = [scripted({"logits": normal(6, 5, seed=seed)}) for seed in (0, 1)]
    saved = quick_compare(*models, IMAGES).to_dict()
    assert saved["changed_samples"] == []
    for sample in saved["worst_samples"]:
        assert {key for key in sample if sample[key] is not None} == {"index", "qsnr", "tensor"}


def test_an_answer_that_changes_is_shown_though_other_samples_have_a_lower_qsnr():
    expected = np.tile([4.0, 1.0, 0.0], (6, 1))
    found = expected - [1, 0, 0]
    expected[5], found[5] = [2.0, 1.99, 0.0], [1.99, 2.0, 0.0]
    result = shown([expected, found], node("Softmax", "z", "y"), classes=["cat", "dog", "eel"])
    assert [sample.index for sample in result.worst_samples] == [0, 1, 2, 3]
    (changed,) = result.changed_samples
    assert (changed.index, changed.difference.text) == (5, "The answer changes.")
    assert changed.reference.text == "cat (47%)\ndog (47%)\neel (6%)"
    assert changed.quantized.text.startswith("dog")


def test_boxes_are_shown_with_those_that_are_lost_or_new():
    kept, lost, new = (
        [0.1, 0.1, 0.4, 0.4, 0.9, 0],
        [0.5, 0.5, 0.9, 0.8, 0.8, 1],
        [0, 0.6, 0.3, 1, 0.7, 2],
    )
    tables = [[np.array([kept])] * 6 for _ in range(2)]
    tables[0][3], tables[1][3] = np.array([kept, lost]), np.array([kept, new])
    result = shown(map(padded, tables), node("Identity", "z", "y"), task="detection")
    (sample,) = result.changed_samples
    assert (sample.index, sample.changes, pixels(sample.input).shape) == (3, 2, (32, 32, 3))
    for exhibit, changed in ((sample.reference, lost), (sample.quantized, new)):
        found = [(box.changed, [*box.corners, box.score], box.label) for box in exhibit.boxes]
        assert found == [(True, changed[:5], f"class {changed[5]}"), (False, kept[:5], "class 0")]


@pytest.mark.parametrize("channels_last", [False, True])
def test_masks_are_shown_with_the_pixels_that_change(channels_last):
    expected = normal(6, 5, 16, 16)
    found = expected + normal(6, 5, 16, 16, seed=1, scale=0.3)
    tables = [np.moveaxis(table, 1, -1) if channels_last else table for table in (expected, found)]
    result = shown(tables, node("Softmax", "z", "y", axis=-1 if channels_last else 1))
    changed = expected.argmax(1) != found.argmax(1)
    sample = result.changed_samples[0]
    assert sample.changes == changed[sample.index].sum() == changed.sum((1, 2)).max()
    assert np.array_equal(pixels(sample.difference)[..., 0] == 255, changed[sample.index])
    pairs = set()
    for exhibit, table in ((sample.reference, expected), (sample.quantized, found)):
        colours = map(tuple, pixels(exhibit).reshape(-1, 3))
        pairs |= set(zip(table[sample.index].argmax(0).ravel(), colours, strict=True))
    assert len(pairs) == len({colour for _, colour in pairs}) == 5


@pytest.mark.parametrize("bgr", [False, True])
def test_a_red_picture_is_shown_in_red_in_either_order_of_channels(tmp_path, bgr):
    Image.new("RGB", (32, 32), (5, 0, 0)).save(file := tmp_path / "red.png")
    models = [scripted({"logits": normal(6, 5, seed=seed)}) for seed in (0, 1)]
    result = quick_compare(*models, file, bgr=bgr, pixel_scale=1, show_samples=True)
    assert pixels(result.worst_samples[0].input)[0, 0].tolist() == [255, 0, 0]


def test_transcripts_are_shown_as_text():
    alphabet = "_abcdefghijk"

    def frames(text):
        return 9 * np.eye(len(alphabet))[[alphabet.index(letter) for letter in text]]

    tables = [
        np.array([frames("_bb_a_d__")] * 5 + [frames(last)]) for last in ("_fa_c_ee_", "_fa_d_ee_")
    ]
    result = shown(tables, node("Softmax", "z", "y"), classes=list(alphabet))
    (sample,) = result.changed_samples
    assert (sample.reference.text, sample.quantized.text, sample.changes) == ("face", "fade", 1)


def test_labels_are_shown_by_name():
    expected = np.tile([3.0, -3.0, 3.0], (6, 1))
    found = expected.copy()
    found[2] = 3, 3, -3
    result = shown([expected, found], node("Sigmoid", "z", "y"), classes=["sea", "sky", "sun"])
    (sample,) = result.changed_samples
    assert (sample.reference.text, sample.quantized.text) == ("sea, sun", "sea, sky")


def test_a_language_model_writes_on_from_where_the_two_part(tmp_path):
    model = sequences.language_model(tmp_path)
    prompts = np.random.default_rng(0).integers(1, len(sequences.WORDS), (8, 6))
    options = {"scheme": "w8", "weight_bits": 3, "show_samples": True}
    result = plain_stats(model, {"input_ids": prompts}, **options)
    sessions = [ort.InferenceSession(m) for m in (model, result.model.SerializeToString())]

    def likeliest(session, tokens):
        empty, ones = (
            np.zeros((1, 1, 0, sequences.WIDTH), np.float32),
            np.ones((1, len(tokens)), int),
        )
        feed = {f"past_key_values.0.{part}": empty for part in ("key", "value")}
        feed |= {"input_ids": [tokens], "attention_mask": ones, "position_ids": ones.cumsum(1) - 1}
        return session.run(None, feed)[0][0].argmax(1)

    sample = result.changed_samples[0]
    prompt = [sequences.WORDS.index(word) for word in sample.input.text.split()]
    assert prompt in prompts[:, : len(prompt)].tolist()  # with the steps before the sample's
    assert sample.reference.text.split()[0] != sample.quantized.text.split()[0]
    for session, exhibit in zip(sessions, (sample.reference, sample.quantized), strict=True):
        tokens = list(prompt)
        for _ in range(16):
            tokens.append(int(likeliest(session, tokens)[-1]))
        assert exhibit.text.split() == [sequences.WORDS[token] for token in tokens[len(prompt) :]]
