"""Transcripts and pooled vectors in the verdict."""

from functools import cache
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qanalyze.metrics.transcripts import edit_distance
from tests import kit
from tests.kit import node, normal, quick_quantize


@cache
def distance(a, b):
    if not (a and b):
        return len(a + b)
    changed = distance(a[1:], b[1:]) + (a[0] != b[0])
    return min(distance(a[1:], b) + 1, distance(a, b[1:]) + 1, changed)


@given(*[st.lists(st.integers(0, 3), max_size=9)] * 2)
def test_the_edit_distance_is_the_recursive_one(one, other):
    assert edit_distance(np.array(one), np.array(other)) == distance(tuple(one), tuple(other))


def speller(blank, name="logits"):
    bias = np.zeros(12, np.float32)
    bias[blank] = 0 if blank is None else 8
    nodes = [node("MatMul", "x w", "p"), node("Add", "p b", name)]
    return kit.model(nodes, {"x": ["n", "time", 32]}, name, {"w": normal(32, 12), "b": bias})


@pytest.mark.parametrize("blank", [0, 11])
def test_the_character_error_rate_is_that_of_the_greedy_decodings(blank):
    source, data = speller(blank), {"x": normal(6, 30, 32)}
    result = quick_quantize(source, data, scheme="w4", plain=True)
    texts = [
        [
            tuple(c for c, _ in groupby(x[0].argmax(1).tolist()) if c != blank)
            for x in side["logits"]
        ]
        for side in (kit.tensors(m, data, ["logits"], True) for m in (source, result.model))
    ]
    wanted = sum(map(distance, *texts)) / sum(map(len, texts[0]))
    (found,) = (metric for metric in result.verdict.metrics if metric.name == "cer")
    assert found.value == pytest.approx(wanted)
    assert found.low < wanted < found.high
    assert f"{wanted:.1%} of the transcripts' characters" in " ".join(str(result).split())


def test_scores_without_a_blank_are_no_transcript():
    verdict = quick_quantize(speller(None), {"x": normal(6, 30, 32)}, scheme="w4").verdict
    assert {metric.name for metric in verdict.metrics} == {"agreement", "kl"}


def test_an_embeddings_cosine_is_that_of_its_mean_over_the_real_tokens():
    nodes = [node("Gather", "table input_ids", "e"), node("MatMul", "e w", "last_hidden_state")]
    inputs = dict.fromkeys(("input_ids", "attention_mask"), (np.int64, ["n", "tokens"]))
    weights = {"table": normal(50, 32), "w": normal(32, 32, seed=1)}
    source = kit.model(nodes, inputs, "last_hidden_state", weights)
    mask = (np.arange(9) < np.arange(4, 9)[:, None]).astype(int)
    data = {"input_ids": np.random.default_rng(0).integers(50, size=(5, 9)), "attention_mask": mask}
    result = quick_quantize(source, data, scheme="w4", plain=True, mask="attention_mask")
    sides = (kit.tensors(m, data, ["last_hidden_state"], True) for m in (source, result.model))
    x, y = ((np.concatenate(s["last_hidden_state"]) * mask[..., None]).sum(1) for s in sides)
    cosines = (x * y).sum(1) / np.linalg.norm(x, axis=1) / np.linalg.norm(y, axis=1)
    found, _ = result.verdict.metrics
    assert (found.name, found.pooled, found.value) == (
        "cosine",
        True,
        pytest.approx(cosines.mean()),
    )
