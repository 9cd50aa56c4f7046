import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import qanalyze
from tests import kit, padded
from tests.kit import node, plain_stats, quick_quantize, quick_stats


@pytest.mark.parametrize("name", kit.SAMPLE_NAMES)
def test_every_row_equals_a_direct_calculation(samples, name):
    source, data = kit.sample(samples, name)
    full = (
        {**data, "attention_mask": np.ones_like(data["attention_mask"])}
        if name == "transformer"
        else data
    )
    kit.check_rows(source, quick_stats(source, full), full)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_each_field_of_a_convolution(samples, batch_size):
    source, data = kit.sample(samples, "cnn")
    result = quick_stats(source, data, batch_size=batch_size)
    row = result["/depthwise/conv/Conv"]
    x, y = (
        np.concatenate(kit.tensors(m, data, [row.tensor])[row.tensor]).astype(float)
        for m in (source, result.model)
    )
    each = [kit.qsnr(*pair) for pair in zip(x, y, strict=True)]
    cosines = [
        (a * b).sum() / np.linalg.norm(a) / np.linalg.norm(b) for a, b in zip(x, y, strict=True)
    ]
    assert len(row.fused) == 2
    assert result[row.fused[0]] is row is result[row.tensor]
    assert (row.qsnr_min, row.qsnr_max, row.cos_min) == pytest.approx(
        (min(each), max(each), min(cosines)), rel=1e-4
    )
    assert (row.av_err, row.max_err, row.min_err) == pytest.approx(
        [f(np.abs(x - y)) for f in (np.mean, np.max, np.min)], rel=1e-4
    )
    assert row.chan_err == pytest.approx((x - y).mean((0, 2, 3)), abs=1e-6)
    assert row.chan_qsnr == pytest.approx(
        [kit.qsnr(x[:, c], y[:, c]) for c in range(x.shape[1])], abs=0.01
    )
    assert row.inputs == ["/expand/conv/Conv"]


def fake(values, low, high, levels):
    scale = np.float32((high - low) / levels)
    zero = np.rint(-low / scale)
    return (np.clip(np.rint(values / scale) + zero, 0, levels) - zero) * scale


def by_hand(source, x):
    """The float tensors of a dense model, and each layer's output from float inputs."""
    weights, floats, local = kit.stored(source), [x], []
    for layer in range(3):
        w, b, fed = weights[f"w{layer}"], weights[f"b{layer}"], floats[-1]
        scale = np.abs(w).max(0) / 127
        step = scale * (fed.max() - min(fed.min(), 0)) / 255
        product = (
            fake(fed, min(fed.min(), 0), fed.max(), 255) @ (np.rint(w / scale) * scale)
            + np.rint(b / step) * step
        )
        floats.append(np.maximum(fed @ w + b, 0 if layer < 2 else -np.inf))
        local.append(
            fake(np.maximum(product, 0), 0, floats[-1].max(), 255) if layer < 2 else product
        )
    return floats[1:], local


def test_local_error_and_weights_equal_numpy():
    source, x = kit.dense(depth=3), kit.normal(200, 16)
    result = plain_stats(source, x, batch_size=50)
    wanted = [kit.qsnr(*pair) for pair in zip(*by_hand(source, x), strict=True)]
    assert [row.local_qsnr for row in result.nodes] == pytest.approx(wanted, abs=0.01)
    assert result.nodes[2].qsnr < result.nodes[2].local_qsnr - 1
    decoded = kit.tensors(result.model, {"x": x[:1]}, ["w1"])["w1"]
    assert result.weights[1].qsnr == pytest.approx(kit.qsnr(kit.stored(source)["w1"], decoded))


def test_quant_compare_leaves_out_the_outputs_own_rounding():
    source, x = kit.dense(depth=3), kit.normal(200, 16)
    floats, local = by_hand(source, x)
    result = plain_stats(source, x, batch_size=50, quant_compare=True)
    rounded = fake(floats[0], 0, floats[0].max(), 255)
    assert result.nodes[0].qsnr == pytest.approx(kit.qsnr(rounded, local[0]), abs=0.02)
    assert result.nodes[2].qsnr == plain_stats(source, x, batch_size=50).nodes[2].qsnr


@pytest.mark.parametrize("batch_size", [1, 4])
def test_padding_leaves_figures_and_ranges(samples, batch_size):
    source, data = kit.sample(samples, "transformer")
    result = quick_stats(source, data, batch_size=batch_size)
    real = data["attention_mask"] == 1
    assert not real.all()
    rows = [result["/block1/up/MatMul"], result["/block2/Softmax"]]
    floats, others = (
        kit.tensors(m, data, [row.tensor for row in rows]) for m in (source, result.model)
    )
    keeps = [real[:, :, None], real[:, None, :, None] & real[:, None, None, :]]
    for row, keep in zip(rows, keeps, strict=True):
        x, y = (np.concatenate(side[row.tensor]) for side in (floats, others))
        keep = np.broadcast_to(keep, x.shape)
        assert row.masked
        assert row.elements == keep.sum()
        assert row.qsnr == pytest.approx(kit.qsnr(x[keep], y[keep]), abs=0.01)
    noisy = {**data, "input_ids": np.where(real, data["input_ids"], 5)}
    assert quick_stats(source, noisy, batch_size=batch_size).recipe.ranges == result.recipe.ranges
    assert not any(row.masked for row in quick_stats(source, data, mask="none").nodes)


def test_limit_stops_after_a_step(samples):
    source, data = kit.sample(samples, "cnn", 2)
    whole, part = (quick_stats(source, data, limit=limit) for limit in (None, 3))
    assert part.nodes == whole.nodes[:4]
    assert part.output_qsnr is None
    assert "/fc/Gemm" in [row.name for row in part.skipped]
    assert quick_stats(source, data, limit=999).nodes == whole.nodes


def test_no_local_changes_only_the_local_figures(samples):
    source, data = kit.sample(samples, "mlp")
    with_it, without = quick_stats(source, data), quick_stats(source, data, no_local=True)
    assert [row.local_qsnr for row in without.nodes] == [None] * 3
    assert [row.qsnr for row in without.nodes] == [row.qsnr for row in with_it.nodes]


def test_output_picks_inner_tensors_and_the_worst_stands_for_the_model():
    result = quick_stats(kit.dense(depth=3), output="r*")
    assert [row.name for row in result.outputs] == ["r0", "r1"]
    assert result.output_qsnr == result["fc1"].qsnr < result["fc0"].qsnr


def test_calib_sets_the_ranges_and_data_is_measured():
    calib = kit.normal(20, 16)
    result = quick_stats(kit.dense(), calib * 3, calib=calib)
    assert result.recipe.ranges["x"].high == calib.max()
    assert result.quantizers[0].max == (calib * 3).max()


def test_threads_do_not_change_the_figures(samples):
    source, data = kit.sample(samples, "cnn", 9)
    one, many = quick_stats(source, data, threads=1), quick_stats(source, data)
    assert [r.qsnr for r in one.nodes] == pytest.approx([r.qsnr for r in many.nodes], abs=1e-9)


def test_the_gate_and_numpy_numbers_as_options():
    for bits, passes in zip(np.array([3, 8]), (False, True), strict=True):
        for function in (quick_stats, quick_quantize):
            result = function(
                kit.dense(), kit.normal(4, 16), weight_bits=bits, fail_below=np.float32(30)
            )
            assert result.target_met is passes
    assert quick_stats(kit.dense(), limit=np.int64(0), threads=np.int64(1)).target_met is None


def test_threads_and_the_provider_reach_onnxruntime(monkeypatch):
    made, start = [], ort.InferenceSession

    def record(model, options, providers, **more):
        made.append((options.intra_op_num_threads, providers))
        return start(model, options, providers, **more)

    monkeypatch.setattr(ort, "InferenceSession", record)
    quick_stats(kit.dense(), threads=3, provider="cpu")
    assert len(made) > 2
    assert all(entry == (3, ["CPUExecutionProvider"]) for entry in made)


def test_random_inputs_are_seeded_and_announced():
    first, again, other = (quick_stats(kit.dense(), seed=seed) for seed in (1, 1, 2))
    assert first.samples == 8
    assert first.nodes == again.nodes != other.nodes
    assert "random" in str(first)
    assert "random" in first.notes[0]


def test_the_model_and_data_given_are_not_changed(samples):
    source, data = kit.sample(samples, "cnn", 2)
    proto = onnx.load(source)
    before = proto.SerializeToString(), data["image"].copy()
    quick_stats(proto, data)
    assert proto.SerializeToString() == before[0]
    assert np.array_equal(data["image"], before[1])


def test_json_is_strict_and_its_keys_are_attributes(tmp_path):
    nodes = [node("Neg", "x", "a"), node("MatMul", "a w", "y")]
    result = quick_stats(kit.model(nodes, {"x": [1, 4]}, "y", {"w": kit.normal(4, 4)}))
    saved = json.loads(result.to_json(tmp_path / "r.json"), parse_constant=pytest.fail)
    assert saved["nodes"][0]["qsnr"] == "inf"
    assert saved["nodes"][0]["overflow_dot"] is None
    assert all(hasattr(result, key) for key in saved)
    assert {"qanalyze", "onnxruntime"} <= set(saved["versions"])
    assert {"provider", "cpu_flags"} <= set(saved["environment"])
    assert qanalyze.load_result(tmp_path / "r.json") == result


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"sheme": "int8"}, "no option 'sheme'. Did you mean 'scheme'"),
        ({"weight_bits": 1}, "--weight-bits: a width is 2 to 16"),
        ({"activation_bits": 17}, "--activation-bits"),
        ({"scheme": "fp16", "weight_bits": 4}, "for integer schemes"),
        ({"scheme": "dynamic", "activation_bits": 4}, "only for asymmetric 8-bit"),
        ({"block_size": 0}, "--block-size"),
        ({"percentile": 101}, "--percentile"),
        ({"percentile": 99, "calibrator": "mse"}, "--percentile is for"),
        ({"calibrator": "kl"}, "no calibrator 'kl'"),
        ({"storage": "both"}, "--storage"),
        ({"limit": -1}, "--limit"),
        ({"acc_bits": 65}, "--acc-bits"),
        ({"exclude": "fc9"}, "'fc9' matches no node. Did you mean 'fc0'"),
        ({"output": "z*"}, "--output 'z\\*' matches no"),
        ({"mask": "m"}, "--mask 'm' is not an input"),
        ({"provider": "CUDAExecutionProviderX"}, "is not in this onnxruntime"),
        ({"threads": 0}, "--threads"),
        ({"custom_ops": __file__}, "not an onnxruntime operator library"),
    ],
)
def test_nonsense_is_refused(flags, message):
    with pytest.raises(qanalyze.QAnalyzeError, match=message):
        quick_stats(kit.dense(), **flags)


def test_an_analyzer_lets_go_of_an_array_that_a_copy_replaced():
    x = kit.normal(6, 16)
    analyzer = qanalyze.Analyzer(kit.dense(), x)
    first = analyzer.stats(quick=True)
    analyzer.data = x.copy()
    x *= 9
    assert analyzer.stats(quick=True).output_qsnr == first.output_qsnr


def test_a_sample_without_tokens_keeps_its_padding(monkeypatch):
    tail = [kit.node("Gather", "hidden zero", "pooled", axis=1)]
    source, data = padded.attention(tail, "pooled"), padded.text(8)
    data["attention_mask"][-1] = 0
    found = quick_stats(source, data, batch_size=2)
    monkeypatch.setattr("qanalyze.execute.paired.trimmed_length", lambda frame: None)
    assert kit.same_db(found.output_qsnr, quick_stats(source, data, batch_size=2).output_qsnr)


@pytest.mark.skipif(
    "AzureExecutionProvider" not in ort.get_available_providers(), reason="needs a second provider"
)
def test_the_provider_that_ran_the_nodes_is_reported(monkeypatch):
    given, start = [], ort.InferenceSession

    def record(*arguments, provider_options, **more):
        given.append(provider_options)
        return start(*arguments, provider_options=provider_options, **more)

    monkeypatch.setattr(ort, "InferenceSession", record)
    analyzer = qanalyze.Analyzer(kit.dense(), kit.normal(2, 16), provider_option="a=b=c")
    for _ in range(2):  # this provider takes only its own operators, and the graph has none
        result = analyzer.ranges(provider="azure")
        assert result.environment["provider"] == "CPUExecutionProvider"
        assert "AzureExecutionProvider took no node" in result.notes[0]
    assert given[0] == [{"a": "b=c"}]
    with pytest.raises(qanalyze.QAnalyzeError, match="KEY=VALUE"):
        analyzer.ranges(provider="azure", provider_option="a")
