"""Decoders with an open head size, a state of fixed size, or a number of logits to keep."""

import numpy as np
import onnx_ir as ir
import pytest
from scipy.special import log_softmax

from qanalyze.context.language import find_caches
from qanalyze.context.model import ModelContext
from qanalyze.data.decoder import filled
from qanalyze.data.inputs import Input
from qanalyze.errors import DataError
from qanalyze.graph.inputs import InputSpec, input_specs
from tests import kit
from tests.kit import node, normal, quick_stats

TOKENS = np.random.default_rng(0).integers(0, 48, (1, 12))
CACHE = ["batch_size", 2, "past_sequence_length", "kv_cache_dim"]
FLOAT = np.dtype("float32")


def hybrid():
    """A convolution with a state, and then attention, as LFM2 has them."""
    caches = "past_key_values.1.key", "past_key_values.1.value"
    nodes = [
        node("Gather", "table input_ids", "embedded"),
        node("Transpose", "embedded", "channels", perm=[0, 2, 1]),
        node("Concat", "past_conv.0 channels", "joined", axis=2),
        node("Slice", "joined back end time", "present_conv.0"),
        node("Conv", "joined kernel", "mixed", group=32),
        node("Transpose", "mixed", "hidden", perm=[0, 2, 1]),
        node("MatMul", "hidden w", "qkv"),
        node("ReduceSum", "attention_mask axis", "count", keepdims=0),
        node("Cast", "count", "lengths", to=6),
        node("Sub", "lengths one", "last"),
        node("ReduceMax", "lengths", "total", keepdims=0),
        node(
            "GroupQueryAttention",
            ["qkv", "", "", *caches, "last", "total"],
            "attended present.1.key present.1.value",
            domain="com.microsoft",
            num_heads=4,
            kv_num_heads=2,
        ),
        node("Neg", "num_logits_to_keep", "negated"),
        node("Reshape", "negated axis", "start"),
        node("Slice", "attended start end axis", "kept"),
        node("MatMul", "kept head", "logits"),
    ]
    inputs = {
        "input_ids": (np.int64, ["batch_size", "sequence_length"]),
        "attention_mask": (np.int64, ["batch_size", "total_sequence_length"]),
        "num_logits_to_keep": (np.int64, []),
        "past_conv.0": ["batch_size", 32, 2],
        **dict.fromkeys(caches, CACHE),
    }
    weights = {"table": normal(48, 32), "kernel": normal(32, 1, 3), "one": np.int32(1)}
    weights |= {"w": normal(32, 64, scale=0.1), "head": normal(32, 48, seed=1)}
    weights |= {"back": [-2], "end": [2**31], "time": [2], "axis": [1]}
    return kit.model(nodes, inputs, "logits present_conv.0 present.1.key present.1.value", weights)


def test_steps_through_the_state_have_the_perplexity_of_one_pass():
    feed = {"input_ids": TOKENS, "attention_mask": np.ones_like(TOKENS)}
    feed |= {"num_logits_to_keep": np.array(0), "past_conv.0": np.zeros((1, 32, 2), FLOAT)}
    feed |= {f"past_key_values.1.{x}": np.zeros((1, 2, 0, 8), FLOAT) for x in ("key", "value")}
    logs = log_softmax(kit.session(hybrid()).run(None, feed)[0][0], axis=1)
    verdict = quick_stats(hybrid(), TOKENS, scheme="w8").verdict
    found = {metric.name: metric.value for metric in verdict.metrics}
    wanted = np.exp(-logs[np.arange(11), TOKENS[0, 1:]].mean())
    assert found["perplexity_float"] == pytest.approx(wanted, rel=1e-4)
    assert [point.step for point in verdict.drift] == [0, 1, 2, 3, 4]


def test_without_data_the_mask_covers_the_keys_and_every_position_has_logits():
    feed = ModelContext(hybrid()).sample_feed
    past, new = feed["past_key_values.1.key"].shape[2], feed["input_ids"].shape[1]
    assert feed["attention_mask"].shape == (1, past + new)
    assert kit.session(hybrid()).run(None, feed)[0].shape == (1, new, 48)


@pytest.mark.parametrize(
    "reader",
    [
        node("GroupQueryAttention", ["q", "k", "k", "past"], "y", domain="com.microsoft"),
        node(
            "MultiHeadAttention", ["q", "k", "k", "", "", "", "past"], "y", domain="com.microsoft"
        ),
        node("Attention", ["split", "split", "split", "", "past"], "y"),
        node("Concat", "past split", "y", axis=-2),
    ],
    ids=lambda reader: reader.op_type,
)
def test_the_node_that_appends_to_a_cache_gives_its_head_size(reader):
    nodes = [node("MatMul", "q w", "bare"), node("Add", "bias bare", "k"), reader]
    inputs = {"past": CACHE, "q": ["batch", "new", 96], "split": ["batch", 2, "new", 24]}
    source = kit.model(nodes, inputs, "y", {"w": normal(96, 48), "bias": normal(48)})
    assert input_specs(ir.from_proto(source))[0].shape[-1] == 24


def test_each_exporters_states_start_at_zero_and_find_their_outputs():
    pairs = {
        "past_ssm.0": "present_ssm.0",
        "past.1.recurrent": "present.1.recurrent",
        "past_key_values.2.conv_state": "present.2.conv_state",
        "cache_params.past.ssm.3": "cache_params.present.ssm.3",
        "conv_state_4": "present_conv_4",
    }
    inputs = [InputSpec(name, FLOAT, ("batch", 6, 3)) for name in pairs]
    assert find_caches(inputs, sorted(pairs.values())) == pairs
    for spec in inputs:
        start = filled(Input(**vars(spec), batch_axis=0), np.ones((2, 5)))
        assert np.array_equal(start, np.zeros((2, 6, 3)))


@pytest.mark.parametrize("name", ["past_key_values.0.key", "past_value_states.0", "past_0"])
def test_keys_in_a_buffer_of_fixed_length_are_not_taken_for_a_state(name):
    with pytest.raises(DataError, match="cannot be left empty"):
        filled(Input(name, FLOAT, ("batch", 2, 64, 8), batch_axis=0), np.ones((1, 5)))


def test_text_has_the_same_position_on_all_three_rotary_axes():
    spec = Input("position_ids", np.dtype("int64"), (3, "batch", "length"), batch_axis=1)
    assert filled(spec, np.ones((1, 4))).tolist() == [[[0, 1, 2, 3]]] * 3
