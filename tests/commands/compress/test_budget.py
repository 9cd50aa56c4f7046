import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import qanalyze
from qanalyze.calibration.collector import HessianCollector
from qanalyze.calibration.hessians import InputVectors
from qanalyze.context.model import ModelContext
from qanalyze.errors import ModelError
from qanalyze.graph.load import load_model
from qanalyze.search.compression import hessians
from qanalyze.search.compression.allocate import Allocator
from qanalyze.search.compression.weights import find_weights, site_of
from tests import kit
from tests.kit import node, normal, quick_compress


@pytest.mark.parametrize("suffix", ["onnx", "qnz"])
def test_a_budget_beats_one_width_at_its_size(samples, tmp_path, suffix):
    path, data = kit.sample(samples, "cnn", 64)
    other, archive = kit.sample(samples, "cnn", 32, "test")[1], suffix == "qnz"
    even = quick_compress(path, bits=4, archive=archive)
    result = quick_compress(path, data, max_size=even.bytes_after, archive=archive)
    result.save(tmp_path / f"small.{suffix}")
    assert result.bytes_after == (tmp_path / f"small.{suffix}").stat().st_size
    assert 0.97 * even.bytes_after < result.bytes_after <= even.bytes_after
    written = qanalyze.decompress(tmp_path / f"small.{suffix}").model
    plain, spent = (kit.output_qsnr(path, m, other, "logits") for m in (even.model, written))
    assert spent > plain + 6
    context = ModelContext(path, data)
    check = [batch.feed for batch in context.holdout.split(context.data, 8).held_out]
    assert (result.samples, result.search_samples) == (len(check), 64 - len(check))
    assert kit.same_db(result.output_qsnr, kit.output_qsnr(path, written, check, "logits"))
    points = [(point.bytes, point.qsnr) for point in result.curve]
    assert all(a[0] <= b[0] and a[1] < b[1] for a, b in itertools.pairwise(points))
    assert dict(points)[result.bytes_after] == pytest.approx(result.output_qsnr)


def test_a_quality_target_is_met_with_little_to_spare(samples):
    path, data = kit.sample(samples, "mlp", 64)
    low, high = (quick_compress(path, data, min_output_qsnr=db) for db in (20, 32))
    assert low.missed is high.missed is None
    assert 20 <= low.output_qsnr < 26
    assert 32 <= high.output_qsnr < 38
    assert low.bytes_after < high.bytes_after
    foretold = np.interp(
        high.bytes_after, *zip(*((p.bytes, p.qsnr) for p in low.curve), strict=True)
    )
    assert foretold == pytest.approx(high.output_qsnr, abs=4.5)  # under a bit a weight


@pytest.mark.parametrize("suffix", ["onnx", "qnz"])
def test_under_two_bits_each_layer_makes_up_what_the_earlier_ones_lost(suffix, tmp_path):
    """The last layer's bias is set so that the outputs have the float model's means."""
    source, mixing = kit.dense(96, depth=4), normal(12, 96, seed=5) / 3
    x, unseen = (normal(256, 12, seed=seed) @ mixing + 1 for seed in (0, 1))
    made = quick_compress(source, x, max_size=14_000, archive=suffix == "qnz")
    made.save(tmp_path / f"small.{suffix}", force=True)
    assert (tmp_path / f"small.{suffix}").stat().st_size <= 14_000
    assert all("fitted to its input" in row.method for row in made.tensors if row.bits)
    written = qanalyze.decompress(tmp_path / f"small.{suffix}").model
    wanted, found = (kit.session(m).run(None, {"x": unseen})[0] for m in (source, written))
    assert np.abs((wanted - found).mean(0)).mean() < 0.1 * wanted.std(0).mean()
    assert found.std(0).mean() == pytest.approx(wanted.std(0).mean(), rel=0.1)
    assert kit.varying_qsnr(wanted, found) > 6


def test_the_fit_leaves_an_excluded_bias_alone():
    source = kit.dense(96, depth=4)
    x = normal(256, 12) @ normal(12, 96, seed=5) / 3 + 1
    made = quick_compress(source, x, max_size=14_000, exclude="b1")
    before, after = kit.stored(source), kit.stored(made.model)
    assert [np.array_equal(before[name], after[name]) for name in ("b0", "b1")] == [False, True]


def test_one_bit_along_the_trellis_beats_the_best_two_levels():
    """Two levels leave at least 1 − 2/π of a Gaussian's energy as error, which is 4.4 dB."""
    weight = normal(256, 256)
    source = kit.model([node("MatMul", "x w", "y")], {"x": ["n", 256]}, "y", {"w": weight})
    made = quick_compress(source, max_size=11_500, no_guard=True)
    assert [row.bits for row in made.tensors] == [1]
    assert kit.qsnr(weight, kit.session(made.model).run(None, {"x": np.eye(256, dtype="f4")})) > 5.2


def test_bits_go_where_the_output_needs_them():
    nodes = [node("MatMul", "x loud", "a"), node("MatMul", "x quiet", "b")]
    nodes += [node("Mul", "b gain", "c"), node("Add", "a c", "y")]
    weights = {"loud": normal(96, 96), "quiet": normal(96, 96, seed=1), "gain": np.float32(1 / 16)}
    source = kit.model(nodes, {"x": ["n", 96]}, "y", weights)
    result = quick_compress(source, normal(16, 96), max_size=13_000)
    assert result["loud"].qsnr - result["quiet"].qsnr > 15
    blind = quick_compress(source, max_size=13_000)
    assert abs(blind["loud"].qsnr - blind["quiet"].qsnr) < 7
    assert (blind.curve_of, blind.outputs) == ("weights", [])
    assert any("Without --data" in note for note in blind.notes)


@pytest.mark.parametrize("archive", [False, True])
def test_rows_that_the_data_never_looks_up_are_as_good(archive):
    nodes = [node("Gather", "table ids", "e"), node("MatMul", "e w", "y")]
    weights = {"table": normal(4200, 16), "w": normal(16, 32, seed=1)}
    source = kit.model(nodes, {"ids": (np.int64, ["n", 12])}, "y", weights)
    ids = np.random.default_rng(0).integers(300, size=(16, 12))
    result = quick_compress(source, ids, max_size="16%", archive=archive)
    table = kit.stored(qanalyze.decompress(result.model).model)["table"]
    seen = np.isin(np.arange(4200), ids)
    figures = [kit.qsnr(weights["table"][rows], table[rows]) for rows in (seen, ~seen)]
    assert figures[1] == pytest.approx(figures[0], abs=0.7)


def test_a_row_that_every_sample_looks_up_stays_exact():
    nodes = [node("Gather", "table ids", "e"), node("MatMul", "e w", "y")]
    weights = {"table": normal(4200, 16), "w": normal(16, 32, seed=1)}
    source = kit.model(nodes, {"ids": (np.int64, ["n", 12])}, "y", weights)
    ids = np.random.default_rng(0).integers(4200, size=(24, 12))
    ids[:, 0] = 101
    result = qanalyze.compress_weights(source, ids, max_size="16%", quick=True)
    table = kit.stored(qanalyze.decompress(result.model).model)["table"]
    assert kit.qsnr(weights["table"][101], table[101]) > 60
    assert kit.qsnr(weights["table"], table) < 35


@pytest.mark.parametrize("ending", ["ArgMax", "NonMaxSuppression"])
def test_a_weight_that_only_decides_counts_beside_a_float_output(ending):
    nodes = [node("MatMul", "x seen", "y"), node("MatMul", "x deciding", "scores")]
    weights = {"seen": normal(96, 96), "deciding": normal(96, 96, seed=1)}
    if ending == "ArgMax":
        nodes.append(node("ArgMax", "scores", "chosen", axis=1))
    else:
        nodes += [
            node("Reshape", "scores shape", "rows"),
            node(ending, "boxes rows most", "chosen"),
        ]
        weights |= {"shape": np.array([1, 1, 96]), "most": np.array([5]), "boxes": normal(1, 96, 4)}
    source = kit.model(nodes, {"x": [1, 96]}, {"y": None, "chosen": (np.int64, None)}, weights)
    result = qanalyze.compress_weights(source, normal(32, 96), max_size=15_000, quick=True)
    assert result["deciding"].output_qsnr is not None
    assert result["deciding"].qsnr == pytest.approx(result["seen"].qsnr, abs=6)


def test_a_pruned_tensor_keeps_its_zeros_and_goes_sparse():
    source = kit.dense(128)
    w = kit.stored(source)["w0"] * (normal(128, 128, seed=9) > 1.2)
    source.graph.initializer[0].raw_data = w.tobytes()
    result = quick_compress(source, normal(16, 128), max_size=6500)
    assert result["w0"].sparse
    assert not kit.stored(qanalyze.decompress(result.model).model)["w0"][w == 0].any()


@pytest.mark.parametrize(
    "x", [normal(1, 64), normal(2, 64), np.ones((5, 64), np.float32), np.zeros((3, 64), np.float32)]
)
def test_few_or_degenerate_samples_still_give_a_sound_model(x):
    source = kit.dense(64, 2)
    result = quick_compress(source, x, max_size=9000)
    assert result.bytes_after <= 9000
    assert result.notes
    assert kit.output_qsnr(source, result.model, {"x": normal(8, 64, seed=7)}) > 12


def test_an_unreachable_target_gives_the_nearest_result():
    small = quick_compress(kit.dense(64), normal(16, 64), max_size=500)
    assert f"{small.bytes_after:,} bytes" in small.missed
    assert small["w0"].bits == 1
    exact = quick_compress(kit.dense(64), normal(16, 64), min_output_qsnr=90)
    assert "no smaller file" in exact.missed


def test_a_model_without_float_outputs_is_judged_ahead_of_them():
    source = kit.dense(64)
    source.graph.node.append(node("ArgMax", "y", "label", axis=1))
    source.graph.output[0].CopyFrom(kit.info("label", (np.int64, None)))
    result = quick_compress(source, normal(16, 64), min_output_qsnr=15)
    assert (result.verdict.tensors, result.missed) == (["y"], None)
    assert result.verdict.qsnr >= 15
    result = quick_compress(source, normal(16, 64), min_output_qsnr=15, output="y")
    assert result.outputs[0].name == "y"
    assert result.output_qsnr >= 15


def test_holding_one_hessian_at_a_time_changes_nothing(monkeypatch):
    def compress():
        return quick_compress(kit.dense(48, 3), normal(24, 48), max_size="30%")

    together, held = compress(), []
    gather = HessianCollector.gather

    def counted(*arguments):
        for ready in gather(*arguments):
            held.append(len(ready))
            yield ready

    monkeypatch.setattr(hessians, "HELD_BYTES", 1)
    monkeypatch.setattr(HessianCollector, "gather", counted)
    assert compress().model == together.model
    assert set(held) == {1}


@pytest.mark.parametrize(
    ("op", "inputs", "x", "w", "attributes", "axis"),
    [
        ("MatMul", "x w", (2, 3, 6), (6, 5), {}, -1),
        ("MatMul", "w x", (2, 6, 3), (5, 6), {}, -2),
        ("Gemm", "x w", (6, 3), (5, 6), {"transA": 1, "transB": 1}, -1),
        ("Conv", "x w", (2, 4, 7, 6), (6, 2, 3, 2), {"group": 2, "pads": [1, 0, 2, 1]}, 1),
        ("Conv", "x w", (1, 4, 9), (4, 1, 3), {"group": 4, "dilations": [2], "strides": [2]}, 1),
        ("Conv", "x w", (1, 2, 6, 7), (3, 2, 2, 4), {"auto_pad": "SAME_LOWER"}, 1),
        ("ConvTranspose", "x w", (1, 4, 3, 3), (4, 5, 1, 1), {}, 1),
    ],
)
def test_rows_times_matrices_is_the_operator(op, inputs, x, w, attributes, axis):
    x, w = normal(*x), normal(*w, seed=1)
    source = kit.model([node(op, inputs, "y", **attributes)], {"x": None}, "y", {"w": w})
    site = site_of(find_weights(load_model(source).model, None, None, False)[0], {"x"})
    vectors = InputVectors(site.uses[0].node, site.uses[0].position, site.view, x)
    rows = vectors.at(vectors.draw(None, 1000, np.random.default_rng(0)))
    found = np.concatenate(rows @ site.view.matrices(w), axis=1)
    y = np.moveaxis(kit.session(source).run(None, {"x": x})[0], axis, -1)
    np.testing.assert_allclose(found, y.reshape(found.shape), atol=1e-5)


_OPTIONS = st.lists(st.tuples(st.integers(1, 40), st.integers(0, 99)), min_size=1, max_size=4)


@given(st.lists(_OPTIONS, min_size=1, max_size=4), st.integers(0, 4))
def test_allocation_is_optimal_at_every_price_of_a_byte(options, price):
    allocator = Allocator(options)
    totals = [allocator.total(p) for p in itertools.product(*(range(len(m)) for m in options))]
    size, noise = min(totals, key=lambda total: total[1] + (price + 0.013) * total[0])
    assert allocator.total(allocator.within(size)) == (size, noise)
    assert allocator.total(allocator.reaching(noise))[1] <= noise
    assert allocator.total(allocator.within(size + 7))[0] <= size + 7


def test_a_saved_result_of_schema_1_still_renders(samples):
    result = qanalyze.load_result(samples.parent / "tests/formats/compress_result_v1.json")
    assert result.bytes_after <= result.settings["max_size"] == 2000
    assert "Other sizes" in str(result)
    with pytest.raises(ModelError, match="no model"):
        result.save("never.qnz")


def test_a_tensor_that_the_data_never_reaches_gets_the_usual_bits():
    then, other = (
        kit.graph([node("MatMul", f"x {name}", f"{name}_out")], {}, f"{name}_out")
        for name in ("taken", "spare")
    )
    nodes = [node("If", "flag", "y", then_branch=then, else_branch=other)]
    weights = {"taken": normal(96, 96), "spare": normal(96, 96, seed=1), "flag": np.array(True)}
    source = kit.model(nodes, {"x": ["n", 96]}, "y", weights)
    result = quick_compress(source, normal(16, 96), max_size=13_000)
    assert abs(result["taken"].bits - result["spare"].bits) <= 1
    assert result["spare"].output_qsnr is None
    assert "'spare'" in result.notes[0]


def test_a_budget_for_an_archive_is_not_saved_as_onnx(tmp_path):
    result = quick_compress(kit.dense(64), max_size="20%", archive=True)
    with pytest.raises(qanalyze.QAnalyzeError, match="budgeted for an archive"):
        result.save(tmp_path / "small.onnx")


@pytest.mark.parametrize("width", [8, 12, 16])
def test_a_quality_target_never_makes_a_file_larger(width):
    data = kit.normal(16, width)
    result = quick_compress(kit.dense(width), data, min_output_qsnr=20)
    assert result.bytes_after <= result.bytes_before
