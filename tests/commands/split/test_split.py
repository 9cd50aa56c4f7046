import math
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import parser

import qanalyze
from qanalyze.codecs import decode, encode
from qanalyze.errors import DataError, ModelError, OptionError, OutputError, UnknownNameError
from qanalyze.search.cuts.latency import Link
from tests.codecs.wire.specs import qsnr


def parse(graph):
    return parser.parse_model('<ir_version: 9, opset_import: ["" : 19]>' + graph)


def run(model, feed):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model.SerializeToString(), options)
    names = [value.name for value in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.fixture
def residual():
    model = parse("""g (float[n, 40] x) => (float[n, 5] y) {
        [first] a = MatMul(x, w1)  b = Relu(a)  c = MatMul(b, w2)  d = Add(c, b)  y = MatMul(d, w3)
    }""")
    for seed, shape in enumerate([(40, 30), (30, 30), (30, 5)], start=1):
        weight = onnx.numpy_helper.from_array(normal(*shape, seed=seed), f"w{seed}")
        model.graph.initializer.append(weight)
    return model


def test_every_figure_against_numpy(residual):
    x, labels, codec = normal(12, 40), np.arange(12) % 5, "uniform:bits=2"
    w1, w2, w3 = (onnx.numpy_helper.to_array(t) for t in residual.graph.initializer)
    result = qanalyze.split(residual, x, codec=["none", codec], labels=labels)
    crossing = {cut.name: {tensor.name for tensor in cut.tensors} for cut in result.cuts}
    assert crossing == {"x": {"x"}, "a": {"a"}, "b": {"b"}, "c": {"b", "c"}, "d": {"d"}}
    assert [cut.device_macs for cut in result.cuts] == [0, 1200, 1200, 2100, 2100]
    assert {cut.device_macs + cut.server_macs for cut in result.cuts} == {result.macs} == {2250}
    assert {cut.codecs[0].qsnr for cut in result.cuts} == {math.inf}

    b = np.maximum(x @ w1, 0)
    records = [[encode(row[None], codec) for row in tensor] for tensor in (b, b @ w2)]
    exact = (b + b @ w2) @ w3
    found = sum(np.concatenate([decode(record) for record in sent]) for sent in records) @ w3
    cut, trial = result["c"], result["c"].codecs[1]
    assert cut.raw_bytes == 240
    assert trial.bytes == sum(len(record) for sent in records for record in sent) / 12
    assert trial.qsnr == pytest.approx(qsnr(exact, found), abs=1e-3)
    assert trial.agreement == np.mean(found.argmax(1) == exact.argmax(1)) < 1
    assert trial.accuracy == np.mean(found.argmax(1) == labels)
    assert result.accuracy == np.mean(exact.argmax(1) == labels)
    assert len(result.to_csv().splitlines()) == 1 + 5 * 2


def test_latency_and_the_recommendation(residual):
    codecs = ["none", "uniform:bits=8", "uniform:bits=2"]
    result = qanalyze.split(
        residual, normal(3, 40), codec=codecs, bandwidth="8bps", device_slowdown=7
    )
    for cut in result.cuts:
        assert cut.device_ms + cut.server_ms == pytest.approx(result.model_ms)
        for t in cut.codecs:
            work = 7 * (cut.device_ms + t.encode_ms) + t.decode_ms + cut.server_ms
            assert t.latency_ms == pytest.approx(1000 * t.bytes + work)
            assert t.acceptable == (t.qsnr >= 30)
    assert result.recommended.codec == "uniform:bits=8"
    assert result.recommended.name in "abd"
    assert result.device_only_ms == 7 * result.model_ms
    assert "run it all on the device" in str(result)


@pytest.mark.parametrize(
    ("text", "megabits"),
    [(10, 10), ("2.5", 2.5), ("500kbps", 0.5), ("2MB/s", 16), ("1 Gbit/s", 1000), ("20M", 20)],
)
def test_bandwidths(text, megabits):
    assert Link.of(text, None).megabits == pytest.approx(megabits)


AWKWARD = {
    "shapes, an early output and a late input": """
        g (float[n, 6] x, float[n, 6] late) => (float[n, 6] early, float[n, 6] y) {
            two = Constant<value = float {2}>()  early = Mul(x, two)  a = Tanh(early)
            b, c = Split<axis = 1, num_outputs = 2>(a)  d = Concat<axis = 0>(b, c)  e = Mul(d, two)
            s = Shape(a)  f = Reshape(e, s)  y = Add(f, late) }""",
    "sequences, text and integers": """
        g (float[n, 6] x, float[n, 6] late) => (float[n, 6] y, int64[n, 1] top) {
            parts = SplitToSequence<axis = 1>(x)  words = Cast<to = 8>(late)  a = Sin(late)
            top = ArgMax<axis = 1>(a)  b = ConcatFromSequence<axis = 1>(parts)
            c = Cast<to = 1>(words)  y = Sum(a, b, c) }""",
    "a branch that reads from outside": """
        g (float[n, 6] x, float[n, 6] late) => (float[n, 6] y) {
            a = Tanh(x)  b = Cos(late)  zero = Constant<value = float {0}>()
            total = ReduceSum<keepdims = 0>(x)  up = Greater(total, zero)
            c = If(up) <then_branch = t () => (float[n, 6] p) { p = Neg(a) },
                        else_branch = e () => (float[n, 6] q) { q = Abs(b) }>
            y = Exp(c) }""",
}


@pytest.mark.parametrize("graph", AWKWARD.values(), ids=list(AWKWARD))
def test_the_halves_reproduce_the_model_at_every_cut(graph):
    model = parse(graph)
    before = model.SerializeToString()
    data = {"x": np.abs(normal(2, 6)) * np.float32([[1], [-1]]), "late": normal(2, 6, seed=1)}
    feed = {"x": normal(3, 6, seed=2), "late": normal(3, 6, seed=3)}
    expected = run(model, feed)
    cuts = qanalyze.split(model, data, codec=["none", "uniform:bits=12"]).cuts
    assert len(cuts) >= 5
    for cut in cuts:
        assert cut.codecs[0].qsnr == math.inf
        assert cut.codecs[1].qsnr > 50
        result = qanalyze.split(model, data, codec="none", at=cut.name)
        for half in (result.head, result.tail):
            onnx.checker.check_model(half, full_check=True)
        sent = run(result.head, feed)
        assert set(sent) == {tensor.name for tensor in cut.tensors} == set(result.halves.tensors)
        np.testing.assert_equal(run(result.tail, sent), expected)
        assert result.halves.qsnr == math.inf
    assert model.SerializeToString() == before


def test_no_tensor_crosses_for_its_shape_alone():
    model = parse(next(iter(AWKWARD.values())))
    cut = qanalyze.split(model, codec="png", at="d", samples=1).cuts[0]
    exact = {tensor.name: tensor.exact for tensor in cut.tensors}
    assert exact == {"d": None, "early": None, "late": None, "s": "a mask or a shape"}


def test_a_settled_branch_is_cut_inside_and_kept_whole_outside():
    model = parse(AWKWARD["a branch that reads from outside"])
    data = {"x": np.abs(normal(2, 6)), "late": normal(2, 6)}
    inside, outside = (qanalyze.split(model, data, codec="none", at=name) for name in "pa")
    assert "only the branches" in inside.notes[0]
    other = {"x": -data["x"], "late": data["late"]}
    np.testing.assert_equal(run(outside.tail, run(outside.head, other)), run(model, other))


def test_masks_cross_without_loss_and_padding_is_not_judged(samples):
    model, data = samples / "digits_transformer.onnx", samples / "digits_transformer_test.npz"
    result = qanalyze.split(
        model, data, samples=4, batch_size=4, codec="uniform:bits=12", max_cuts=500
    )
    assert min(cut.codecs[0].qsnr for cut in result.cuts) > 30
    reasons = {tensor.exact for cut in result.cuts for tensor in cut.tensors}
    assert {"a mask or a shape", "holds a mask", "not a float", None} == reasons

    tokens = parse("""g (float[n, 4, 3] x, int64[n, 4] attention_mask) => (float[n, 4, 3] y) {
        a = Neg(x)  y = Neg(a) }""")
    x = np.float32([[[0, 9, 0], [8, 0, 0], [0, 1, 0], [0, 0, 1]]])
    feed = {"x": x, "attention_mask": np.int64([[1, 1, 0, 0]])}
    masked, whole = (
        qanalyze.split(tokens, feed, codec="topk:ratio=0.17", at="a", mask=mask).cuts[0].codecs[0]
        for mask in ("attention_mask", "none")
    )
    assert (masked.qsnr, masked.agreement, whole.agreement) == (math.inf, 1, 0.5)


def test_many_cuts_are_thinned_to_the_narrowest(residual):
    result = qanalyze.split(residual, codec="none", samples=1, max_cuts=3)
    assert [cut.name for cut in result.cuts] == ["x", "b", "d"]
    assert [item.name for item in result.skipped] == ["a", "c"]
    assert result["d"].device_macs == 2100
    assert any("--max-cuts 5" in note for note in result.notes)


def test_an_inner_output_leaves_later_cuts_out(residual):
    result = qanalyze.split(residual, codec="uniform:bits=3", samples=1, output="a")
    assert [cut.name for cut in result.cuts] == ["x", "a"]
    assert all(5 < cut.codecs[0].qsnr < 30 for cut in result.cuts)
    assert [item.name for item in result.skipped] == ["b", "c", "d"]


def test_random_draws_are_the_same_from_every_cut():
    model = parse("""g (float[1, 50] x) => (float[1, 50] y) {
        a = Tanh(x)  noise = RandomNormalLike(a)  y = Add(a, noise) }""")
    result = qanalyze.split(model, codec="uniform:bits=12", samples=2)
    assert all(cut.codecs[0].qsnr > 60 for cut in result.cuts)


def test_outputs_that_are_integers_or_change_shape():
    answer = parse("g (float[1, 9] x) => (int64[1, 1] y) { a = Tanh(x)  y = ArgMax<axis = 1>(a) }")
    fine, coarse = qanalyze.split(answer, codec=["none", "randomk"], at="a").cuts[0].codecs
    assert (fine.qsnr, fine.agreement, fine.acceptable, coarse.acceptable) == (None, 1, True, False)
    found = parse("g (float[9] x) => (float[1, k] y) { a = NonZero(x)  y = Cast<to = 1>(a) }")
    trial = qanalyze.split(found, codec="topk", at="x", samples=1).cuts[0].codecs[0]
    assert (trial.qsnr, trial.acceptable) == (None, False)
    assert "shapes differ" in trial.problem


def test_a_failed_save_leaves_the_earlier_pair(residual, tmp_path, monkeypatch):
    first, second = (qanalyze.split(residual, codec="none", samples=1, at=name) for name in "bc")
    first.save(tmp_path)
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    synced = []

    def fill_the_disk(descriptor):
        synced.append(descriptor)
        if len(synced) == 2:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", fill_the_disk)
    with pytest.raises(OutputError, match="No space"):
        second.save(tmp_path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"at": "firts"}, UnknownNameError, "Did you mean 'first'"),
        ({"at": "w1"}, OptionError, "no activation"),
        ({"at": "y"}, OptionError, "last tensor"),
        ({"at": "d", "output": "a"}, ModelError, "lies after"),
        ({"bandwidth": "fast"}, OptionError, "--bandwidth"),
        ({"bandwidth": 0}, OptionError, "--bandwidth"),
        ({"bandwidth": 1, "device_slowdown": 0}, OptionError, "--device-slowdown"),
        ({"device_slowdown": 3}, OptionError, "needs --bandwidth"),
        ({"max_cuts": 0}, OptionError, "--max-cuts"),
        ({"labels": [0, 7]}, DataError, "0 to 4"),
        ({"labels": [[0, 1, 2], [0, 1, 2]]}, DataError, "holds 3"),
    ],
)
def test_refusals(residual, options, error, message):
    with pytest.raises(error, match=message):
        qanalyze.split(residual, normal(2, 40), codec="none", **options)


def test_a_saved_result_of_schema_1_still_loads():
    result = qanalyze.load_result(Path(__file__).parents[2] / "formats" / "split_result_v1.json")
    assert "reproduce the model exactly" in str(result)
    with pytest.raises(ModelError, match="no halves"):
        result.save("halves")
