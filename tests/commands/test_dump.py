import tracemalloc

import numpy as np
import pytest

import qanalyze
from tests.commands.validate.models import parsed, scaled
from tests.kit import normal, quick_quantize, quick_stats, session


def test_batches_are_joined_by_their_shapes(tmp_path):
    text = """(float[n, 3] x) => (float[n, 3] y, float total, int64[2, k] found) {
        y = Mul(x, w)
        total = ReduceSum<keepdims=0>(y)
        positive = Relu(x)
        found = NonZero(positive)
        items = SequenceConstruct(x)
        first = ConcatFromSequence<axis=0>(items)
        again = Add(first, y)
    }""".replace("found) {", "found, float[n, 3] again) {")
    x = normal(5, 3)
    result = qanalyze.dump(parsed(text, w=np.float32(2)), x, tmp_path / "a.npz", batch_size=3)
    saved = np.load(tmp_path / "a.npz")
    np.testing.assert_array_equal(saved["y"], 2 * x)
    np.testing.assert_allclose(saved["total"], [2 * x[:3].sum(), 2 * x[3:].sum()], 1e-5)
    np.testing.assert_array_equal(saved["found@3"], np.nonzero(x[3:] > 0))
    assert [row.name for row in result.tensors] == list(saved)
    assert [item.name for item in result.skipped] == ["items"]


def test_a_quantized_dump_is_the_written_model_and_diff_equals_stats(samples, tmp_path):
    model = samples / "digits_cnn.onnx"
    data = {"image": np.load(samples / "digits_cnn_test.npz")["image"][:8]}
    qanalyze.dump(model, data, tmp_path / "float.npz")
    qanalyze.dump(model, data, tmp_path / "int8.npz", scheme="int8")
    written = quick_quantize(model, data).model
    logits = np.load(tmp_path / "int8.npz")["logits"]
    np.testing.assert_allclose(logits, session(written).run(None, data)[0], atol=1e-5)
    differences = qanalyze.diff(tmp_path / "float.npz", tmp_path / "int8.npz")
    for row in quick_stats(model, data).nodes:
        assert differences[row.tensor].qsnr == pytest.approx(row.qsnr, abs=0.01)


def test_samples_saves_the_first_ones_from_the_model_that_quantize_writes(tmp_path):
    model = parsed("(float[n, 4] x) => (float[n, 4] y) { y = MatMul(x, w) }", w=normal(4, 4))
    x = normal(64, 4) * np.float32(np.linspace(1, 4, 64))[:, None]
    qanalyze.dump(model, x, tmp_path / "float.npz", samples=8)
    np.testing.assert_array_equal(np.load(tmp_path / "float.npz")["x"], x[:8])
    qanalyze.dump(model, x, tmp_path / "int8.npz", samples=8, scheme="int8")
    written = session(quick_quantize(model, x, samples=8).model)
    expected = written.run(None, {"x": x[:8]})[0]
    np.testing.assert_allclose(np.load(tmp_path / "int8.npz")["y"], expected, atol=1e-5)


def test_include_picks_nodes_and_weights(tmp_path):
    w = normal(4, 4)
    model = parsed("(float[n, 4] x) => (float[n, 4] y) { [layer] y = MatMul(x, w) }", w=w)
    qanalyze.dump(model, normal(2, 4), tmp_path / "a.npz", include=["lay*", "w"], scheme="w8")
    saved = np.load(tmp_path / "a.npz")
    scale = np.abs(w).max(0) / 127
    assert list(saved) == ["y", "w"]
    np.testing.assert_allclose(saved["w"], np.rint(w / scale) * scale, atol=1e-6)
    with pytest.raises(qanalyze.QAnalyzeError, match="Did you mean 'layer'"):
        qanalyze.dump(model, normal(2, 4), tmp_path / "a.npz", include="layor")


def test_it_streams(tmp_path):
    model, x = scaled("n, 65536"), np.ones((64, 65536), np.float32)
    qanalyze.dump(model, x[:1], tmp_path / "a.npz")
    tracemalloc.start()
    result = qanalyze.dump(model, x, tmp_path / "a.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < result.bytes / 8


def test_a_failure_keeps_the_earlier_file_and_inputs_are_safe(tmp_path):
    np.savez(tmp_path / "a.npz", x=normal(2, 3))
    before = (tmp_path / "a.npz").read_bytes()
    with pytest.raises(qanalyze.QAnalyzeError, match="is an input"):
        qanalyze.dump(scaled("n, 3"), tmp_path / "a.npz", tmp_path / "a.npz")
    with pytest.raises(qanalyze.QAnalyzeError, match="cannot hold"):
        qanalyze.dump(scaled("n, 3"), np.array([[1.0] * 3, [1e300] * 3]), tmp_path / "a.npz")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]
