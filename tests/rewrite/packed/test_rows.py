import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qanalyze
from qanalyze.codecs.fitting import Fitter
from qanalyze.errors import ModelError
from qanalyze.execute.runtime import Runtime
from qanalyze.graph.load import load_model
from qanalyze.graph.save import to_proto
from qanalyze.rewrite.packed import staging
from qanalyze.rewrite.packed.model import pack_weights, packed_tables, unpack_weights
from tests import kit
from tests.kit import quick_compress
from tests.rewrite.packed.coded_tensors import coded_tensors


def looking_up(table, ids=("i8", [2, 3]), opset=13):
    outputs = {"y": (table.dtype, [*ids[1], table.shape[1]])}
    nodes = [kit.node("Gather", "w ids", "y", "lookup")]
    return kit.model(nodes, {"ids": (np.dtype(ids[0]), ids[1])}, outputs, {"w": table}, opset)


def optimised(proto, folder):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    ort.InferenceSession(proto.SerializeToString(), options)
    return onnx.load(options.optimized_model_filepath)


@settings(max_examples=60)
@given(
    coded_tensors(tables=True),
    st.sampled_from(["i4", "i8"]),
    st.sampled_from([[], [400], [2, 9], [1, 0]]),
    st.sampled_from([11, 13, 21]),
)
def test_gathered_rows_equal_the_decoded_table_and_unpack_to_it(coded, dtype, shape, opset):
    table = coded.decode()
    source = looking_up(table, (dtype, shape), opset)
    packed = pack_weights(load_model(source).model, {"w": coded})[0]
    proto = to_proto(packed)
    onnx.checker.check_model(proto, full_check=True)
    ids = np.asarray(np.random.default_rng(0).integers(-len(table), len(table), shape), dtype)
    for optimized in (False, True):
        (found,) = kit.session(proto, optimized=optimized).run(None, {"ids": ids})
        np.testing.assert_array_equal(found, table[ids], strict=True)
    assert packed_tables(packed) or table.shape[1] == 301
    restored = to_proto(unpack_weights(load_model(proto).model, Runtime())[0])
    assert list(restored.graph.node) == list(source.graph.node)
    assert list(kit.stored(restored)) == ["w"]
    np.testing.assert_array_equal(kit.stored(restored)["w"], table, strict=True)


def test_onnxruntime_never_holds_the_float_table(tmp_path):
    table = kit.normal(4096, 64)
    result = qanalyze.compress_weights(looking_up(table), quick=True)
    held = kit.stored(optimised(result.model, tmp_path))
    assert sum(array.nbytes for array in held.values()) < 0.3 * table.nbytes
    with pytest.raises(Exception, match="out of data bounds"):
        kit.session(result.model).run(None, {"ids": np.full((2, 3), 4096)})
    with pytest.raises(ModelError, match="already compressed"):
        quick_compress(result.model)


def test_decoded_rows_declare_the_shape_that_fusions_need():
    nodes = [kit.node("Gather", "table ids", "e"), kit.node("Relu", "e", "y")]
    source = kit.model(nodes, {"ids": (np.int64, ["n", 5])}, "y", {"table": kit.normal(512, 64)})
    declared = qanalyze.compress_weights(source, quick=True).model.graph.value_info
    assert kit.info("e", ["n", 5, 64]) in declared


def test_a_table_read_at_constant_places_comes_back_whole():
    nodes = [kit.node("Gather", "table places", "e"), kit.node("Add", "x e", "y")]
    weights = {"table": kit.normal(512, 64), "places": np.arange(4)}
    result = qanalyze.compress_weights(kit.model(nodes, {"x": [4, 64]}, "y", weights), quick=True)
    table = kit.stored(qanalyze.decompress(result.model).model)["table"]
    assert kit.qsnr(weights["table"], table) == pytest.approx(result["table"].qsnr, abs=0.01)


def test_a_packed_model_is_quantized_like_the_one_that_it_decodes_to(monkeypatch):
    monkeypatch.setattr(staging, "LEAST_ELEMENTS", 0)
    nodes = [kit.node("Gather", "table ids", "e"), kit.node("MatMul", "e v", "h")]
    nodes.append(kit.node("MatMul", "h w", "y"))
    weights = {
        n: kit.normal(rows, 64, seed=rows) for n, rows in (("table", 512), ("v", 64), ("w", 64))
    }
    source = kit.model(nodes, {"ids": (np.int64, ["n", 5])}, "y", weights)
    packed, ids = qanalyze.compress_weights(source, quick=True).model, np.arange(40).reshape(8, 5)
    assert "If" in kit.op_types(packed)
    found, wanted = (
        qanalyze.stats(model, ids, plain=True, quick=True)
        for model in (packed, qanalyze.decompress(packed).model)
    )
    assert (found.nodes, found.weights) == (wanted.nodes, wanted.weights)
    assert qanalyze.validate(source, packed, ids, quick=True).verdict.qsnr > 20


def test_two_branches_share_one_packed_table():
    table = kit.normal(512, 64)
    source = kit.merged(looking_up(table))
    result = qanalyze.compress_weights(source, quick=True)
    assert result.bytes_after < 0.25 * table.nbytes
    restored = qanalyze.decompress(result.model).model
    assert [n.op_type for n in kit.every_node(restored.graph)] == ["If", "Gather", "Gather"]
    decoded, ids = kit.stored(restored)["w"], np.arange(6).reshape(2, 3)
    assert kit.qsnr(table, decoded) >= 30
    for flag in (False, True):
        feed = {"ids": ids, "use_cache_branch": np.array([flag])}
        np.testing.assert_array_equal(kit.session(result.model).run(None, feed)[0], decoded[ids])


def test_compare_finds_the_packed_table():
    source = looking_up(kit.normal(512, 64))
    result = qanalyze.compress_weights(source, quick=True)
    found = qanalyze.compare(source, result.model, np.arange(60).reshape(20, 3), quick=True)
    (row,) = found.weights
    assert row.qsnr == pytest.approx(result.tensors[0].qsnr, abs=0.01)


def test_every_stage_is_folded_and_the_layers_still_fuse(tmp_path, monkeypatch):
    source = kit.dense(32, 30)
    coded = {n: Fitter(a).at_bits(5).coded for n, a in kit.stored(source).items() if a.ndim == 2}
    plain = to_proto(pack_weights(load_model(source).model, coded)[0])
    monkeypatch.setattr(staging, "LEAST_ELEMENTS", 0)
    staged = to_proto(pack_weights(load_model(source).model, coded)[0])
    onnx.shape_inference.infer_shapes(staged, strict_mode=True)
    assert kit.op_types(staged).count("If") == staging.STAGES - 1
    assert kit.op_types(optimised(staged, tmp_path)) == kit.op_types(optimised(plain, tmp_path))
    feed = {"x": kit.normal(1, 32)}
    for optimized in (False, True):
        found, wanted = (
            kit.session(p, optimized=optimized).run(None, feed) for p in (staged, plain)
        )
        np.testing.assert_array_equal(found, wanted)
    restored = qanalyze.decompress(staged).model
    assert kit.op_types(restored) == kit.op_types(source)
    assert kit.stored(restored).keys() == kit.stored(source).keys()
