import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qanalyze.codecs.fitting import FitOptions, Fitter
from qanalyze.errors import FormatError
from qanalyze.execute.runtime import Runtime
from qanalyze.graph.load import load_model
from qanalyze.graph.save import to_proto
from qanalyze.rewrite.packed import decoder
from qanalyze.rewrite.packed.model import VERSION_KEY, pack_weights, unpack_weights
from tests import kit
from tests.rewrite.packed.coded_tensors import coded_tensors, returning


def packed(coded, opset=11):
    return to_proto(pack_weights(returning(coded, opset).model, {"w": coded})[0])


@settings(max_examples=120)
@given(coded_tensors(), st.sampled_from([7, 11, 13, 21]))
def test_onnxruntime_decodes_every_form_bit_for_bit(coded, opset):
    proto = packed(coded, max(opset, decoder.opset_needed(coded)))
    onnx.checker.check_model(proto, full_check=True)
    for optimized in (False, True):
        (found,) = kit.session(proto, optimized=optimized).run(None, {})
        assert found.dtype == coded.dtype
        np.testing.assert_array_equal(found, coded.decode())


@settings(max_examples=15)
@given(coded_tensors())
def test_unpacking_leaves_only_the_original_graph(coded):
    proto = to_proto(unpack_weights(load_model(packed(coded)).model, Runtime())[0])
    assert (kit.op_types(proto), list(kit.stored(proto))) == (["Identity"], ["w"])
    assert not proto.metadata_props
    np.testing.assert_array_equal(kit.stored(proto)["w"], coded.decode())


@settings(max_examples=15)
@given(coded_tensors())
def test_the_whole_decoder_is_folded_at_load(tmp_path_factory, coded):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path_factory.mktemp("fold") / "folded.onnx")
    ort.InferenceSession(packed(coded).SerializeToString(), options)
    left = kit.op_types(onnx.load(options.optimized_model_filepath))
    assert set(left) <= {"Identity"}


@pytest.mark.parametrize("sparse", ["always", "never"])
@pytest.mark.parametrize("bits", [3, 8])
def test_a_huge_tensor_is_decoded_in_parts(monkeypatch, sparse, bits):
    monkeypatch.setattr(decoder, "PART_ELEMENTS", 256)
    coded = Fitter(kit.normal(30, 21).clip(0), FitOptions(sparse)).at_bits(bits).coded
    proto = packed(coded)
    assert any(n.op_type == "Concat" and len(n.input) == 3 for n in proto.graph.node)
    np.testing.assert_array_equal(kit.session(proto).run(None, {})[0], coded.decode())


def test_a_tensors_bytes_are_what_it_adds_to_the_file():
    source = load_model(kit.dense(64, 2)).model
    coded = {n: Fitter(kit.stored(kit.dense(64, 2))[n]).at_bits(5).coded for n in ("w0", "w1")}
    one = to_proto(pack_weights(source, {"w0": coded["w0"]})[0])
    both, sizes = pack_weights(source, coded)
    dropped = next(t for t in one.graph.initializer if t.name == "w1").ByteSize() + 4
    assert to_proto(both).ByteSize() - one.ByteSize() + dropped == pytest.approx(sizes["w1"], abs=4)


def test_a_later_format_is_refused():
    proto = kit.dense()
    proto.metadata_props.add(key=VERSION_KEY, value="3")
    with pytest.raises(FormatError, match="Upgrade"):
        unpack_weights(load_model(proto).model, Runtime())
