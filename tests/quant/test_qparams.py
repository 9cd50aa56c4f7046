import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

from qanalyze.quant.emit import to_storage
from qanalyze.quant.qparams import QuantParams
from qanalyze.recipes.formats import FLOAT_TYPES, Format
from tests import kit

ends = st.one_of(st.just(0.0), st.floats(2**-20, 2**20, width=32))


def reference(values, qparams, signed, **attributes):
    zero = to_storage(qparams.zero_point, qparams, "signed" if signed else "unsigned", weight=True)
    nodes = [
        kit.node("QuantizeLinear", "x s z", "q", **attributes),
        kit.node("DequantizeLinear", "q s z", "y", **attributes),
    ]
    proto = kit.model(nodes, {"x": None}, "y", {"s": qparams.scale, "z": zero}, 21, 10)
    return ReferenceEvaluator(proto).run(["q", "y"], {"x": values})


@given(ends, ends, st.sampled_from([4, 8, 16]), st.booleans(), st.booleans(), st.booleans())
def test_rounding_equals_the_onnx_reference(low, high, bits, symmetric, pow2, signed):
    qparams = QuantParams.fit(Format(bits=bits, symmetric=symmetric, pow2=pow2), -low, high)
    limits = np.array(qparams.format.limits) - qparams.zero_point
    steps = np.concatenate(
        [np.arange(-8, 8, 0.5), *(end + np.arange(-2, 2, 0.5) for end in limits), [2e9, -2e9]]
    )
    ties = (steps * qparams.scale).astype(np.float32)
    values = np.concatenate(
        [ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), [-low, high]],
        dtype=np.float32,
    )
    codes, decoded = reference(values, qparams, signed)
    stored = to_storage(
        qparams.encode(values), qparams, "signed" if signed else "unsigned", weight=True
    )
    assert stored.dtype == codes.dtype
    assert np.array_equal(stored.astype(int), codes.astype(int))
    assert np.array_equal(qparams.round_trip(values), decoded)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("block", [None, 4, 100])
def test_channels_and_ragged_blocks_equal_the_reference(axis, block):
    weight = kit.normal(10, 7)
    format = Format(bits=4, symmetric=True, per="block" if block else "channel", block_size=block)
    qparams = QuantParams.of_weight(format, weight, axis)
    _, decoded = reference(weight, qparams, False, axis=axis, block_size=block)
    assert np.array_equal(qparams.round_trip(weight), decoded)
    assert np.abs(qparams.encode(weight)).max() == 7


def test_huge_values_saturate():
    qparams = QuantParams.fit(Format(), -1, 1)
    assert qparams.encode(np.float32([-np.inf, -1e30, 1e30, np.inf])).tolist() == [
        -128,
        -128,
        127,
        127,
    ]


def test_the_defined_scales():
    assert QuantParams.fit(Format(symmetric=True), -2.54, 1).scale == np.float32(0.02)
    assert QuantParams.fit(Format(), 1, 5.1).bounds == pytest.approx((0, 5.1))
    assert QuantParams.fit(Format(symmetric=True, pow2=True), -3, 3).q_format == "Q3.5"
    for tiny in (0, 1e-44):
        assert QuantParams.fit(Format(), -tiny, tiny).scale == 1


@pytest.mark.parametrize("name", FLOAT_TYPES)
def test_float_formats_round_as_onnxruntime_casts(name):
    values = kit.normal(2000) * np.float32(10) ** np.linspace(-9, 6, 2000, dtype=np.float32)
    nodes = [
        kit.node("Cast", "x", "q", to=int(FLOAT_TYPES[name].dtype)),
        kit.node("Cast", "q", "y", to=onnx.TensorProto.FLOAT),
    ]
    (cast,) = kit.session(kit.model(nodes, {"x": None}, "y", opset=19, ir_version=9)).run(
        None, {"x": values}
    )
    assert np.array_equal(QuantParams.fit(Format(name), 0, 0).round_trip(values), cast)
