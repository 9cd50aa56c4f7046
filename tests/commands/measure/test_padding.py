"""Which positions are padding, and which values are a mask's."""

import numpy as np
import pytest

import qanalyze
from tests import kit
from tests.kit import node, normal, quick_compare, quick_quantize, quick_stats

MASK = (np.arange(16) < 4)[None].repeat(4, 0).astype(np.int64)
TEXT = {
    "input_ids": np.random.default_rng(0).integers(1, 20, MASK.shape) * MASK,
    "attention_mask": MASK,
}
TOKENS = dict.fromkeys(TEXT, (np.int64, ["n", 16]))
WEIGHTS = {
    "table": normal(20, 8),
    "w": normal(8, 8, seed=1),
    "b": normal(8, seed=2),
    "two": np.array([2]),
}
EMBEDDED = [
    node("Gather", "table input_ids", "e"),
    node("Cast", "attention_mask", "m", to=1),
    node("Unsqueeze", "m two", "keep"),
]
ZEROED = [
    *EMBEDDED,
    node("Mul", "e keep", "z"),
    node("MatMul", "z w", "p"),
    node("Add", "p b", "h"),
    node("MatMul", "h w", "t"),
]
MEAN = node("ReduceMean", "t", "y", axes=[1])


def test_an_image_beside_the_text_keeps_all_its_rows():
    nodes = [*ZEROED, node("MatMul", "pixels w", "image")]
    source = kit.model(nodes, TOKENS | {"pixels": ["n", 3, 8, 8]}, "t image", WEIGHTS)
    data = TEXT | {"pixels": normal(4, 3, 8, 8) * np.arange(8, dtype="f4")[:, None]}
    result = quick_quantize(source, data)
    text, image = result.outputs
    assert (text.masked, text.elements, image.masked) == (True, 4 * 4 * 8, False)
    assert kit.same_db(image.qsnr, kit.output_qsnr(source, result.model, data, "image"))
    assert image.qsnr > 35


@pytest.mark.parametrize("mask", [None, "attention_mask"])
@pytest.mark.parametrize(
    ("nodes", "masked"),
    [
        ([*EMBEDDED, node("MatMul", "e w", "t"), MEAN], False),
        ([*ZEROED, MEAN], False),
        ([*ZEROED, node("Mul", "t keep", "u"), node("ReduceMean", "u", "y", axes=[1])], True),
    ],
    ids=["tokens reach it", "a bias reaches it", "nothing reaches it"],
)
def test_positions_that_reach_an_output_are_not_padding(nodes, masked, mask):
    source = kit.model(nodes, TOKENS, "y", WEIGHTS)
    result = quick_stats(source, TEXT, mask=mask)
    assert (result["t"].masked, result["t"].elements) == (masked, 4 * 8 * (4 if masked else 16))
    assert any("Every position counts" in note for note in result.notes) != masked
    assert kit.output_qsnr(source, result.model, TEXT) > 30


def test_an_equal_length_ties_nothing_but_a_shared_name_does():
    for tokens, masked in ((16, False), ("tokens", True)):
        inputs = dict.fromkeys(TEXT, (np.int64, ["n", tokens]))
        source = kit.model([EMBEDDED[0], node("MatMul", "e w", "y")], inputs, "y", WEIGHTS)
        assert quick_stats(source, TEXT).outputs[0].masked == masked


def filled(fill, bias=0.0):
    nodes = [node("Gemm", "x w b", "a"), node("Where", "legal a fill", "y")]
    weights = {"w": WEIGHTS["w"], "b": np.full(8, bias, "f4"), "fill": np.float32(fill)}
    return kit.model(nodes, {"x": ["n", 8], "legal": (bool, ["n", 8])}, "y", weights)


CHOICES = {"x": normal(6, 8), "legal": normal(6, 8, seed=5) > 0}


def test_real_values_count_however_low_they_are():
    one, other = filled(-9999, -10500), filled(-9999, -9500)
    row = quick_compare(one, other, CHOICES).outputs[0]
    x, y = (
        kit.flat(kit.tensors(m, CHOICES, ["y"])["y"])[CHOICES["legal"].ravel()]
        for m in (one, other)
    )
    assert kit.same_db(row.qsnr, kit.qsnr(x, y))
    assert row.sentinels == np.count_nonzero(~CHOICES["legal"])


@pytest.mark.parametrize("sentinel", [-1e4, -1e9, -np.inf])
def test_a_mask_may_change_its_sentinel_but_not_lose_it(sentinel):
    assert quick_compare(filled(sentinel), filled(-65504), CHOICES).output_qsnr == np.inf
    assert quick_compare(filled(sentinel), filled(0), CHOICES).output_qsnr < 0.01


def test_diff_counts_a_lost_mask():
    x = normal(4, 8)
    masked, kept, lost = ({"s": np.where(x > 0, np.float32(v), x)} for v in (-1e4, -1e9, 0))
    assert qanalyze.diff(masked, kept, axis=1)["s"].qsnr == np.inf
    row = qanalyze.diff(masked, lost, axis=1)["s"]
    assert kit.same_db(row.qsnr, kit.qsnr(masked["s"], lost["s"]))
    assert kit.same_db(row.chan_qsnr[0], kit.qsnr(masked["s"][:, 0], lost["s"][:, 0]))
