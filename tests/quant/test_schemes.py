import numpy as np
import onnx
import pytest

import qanalyze
from qanalyze.recipes.schemes import SCHEMES
from tests import kit
from tests.kit import plain_quantize, quick_stats

NAMES = [name for name in SCHEMES if name != "float"]


def check_promise(source, data, name="y", **flags):
    """The written model scores what `stats` said, and holds up under default optimisations."""
    result = quick_stats(source, data, local=False, **flags)
    (output,) = result.outputs
    written = result.model
    assert output.qsnr < np.inf
    assert kit.same_db(output.qsnr, kit.output_qsnr(source, written, data, name))
    optimized = kit.output_qsnr(source, written, data, name, optimized=True)
    assert kit.same_db(output.qsnr_optimized, optimized)
    assert optimized > min(output.qsnr - 4, 50)
    return result


@pytest.mark.parametrize("scheme", NAMES)
@pytest.mark.parametrize("name", kit.SAMPLE_NAMES)
def test_the_written_model_is_the_measured_one(samples, name, scheme):
    result = check_promise(*kit.sample(samples, name, 12), "logits", scheme=scheme)
    onnx.checker.check_model(result.model, full_check=True)
    assert result.bytes_after == len(result.model.SerializeToString()) < result.bytes_before


def shapes():
    """Products and convolutions in their less usual forms."""
    w = kit.normal
    forms = {
        "weight first": ("MatMul", "w x", [1, 6, 5], {"w": w(7, 6)}, {}),
        "stacked weight": ("MatMul", "x w", [1, 3, 4, 6], {"w": w(3, 6, 5)}, {}),
        "vector weight": ("MatMul", "x w", [1, 9, 6], {"w": w(6)}, {}),
        "scaled Gemm": (
            "Gemm",
            "x w b",
            [1, 6],
            {"w": w(9, 6), "b": w(9)},
            {"transB": 1, "alpha": 0.5, "beta": 2.0},
        ),
        "row bias": ("Gemm", "x w b", [1, 6], {"w": w(6, 9), "b": w(1, 9)}, {}),
        "one bias": ("Gemm", "x w b", [1, 6], {"w": w(6, 9), "b": w(1)}, {}),
        "Gemm weight first": (
            "Gemm",
            "w x b",
            [1, 6],
            {"w": w(6, 9), "b": w(9, 1)},
            {"transA": 1, "transB": 1},
        ),
        "1-D Conv": ("Conv", "x w b", [1, 4, 9], {"w": w(6, 2, 3), "b": w(6)}, {"group": 2}),
        "ConvTranspose": (
            "ConvTranspose",
            "x w b",
            [1, 4, 3, 3],
            {"w": w(4, 3, 2, 2), "b": w(6)},
            {"group": 2},
        ),
    }
    return [pytest.param(*form, id=name) for name, form in forms.items()]


@pytest.mark.parametrize("scheme", ["int8", "w4", "w4a8", "dynamic", "fp8-e4m3"])
@pytest.mark.parametrize(("op", "inputs", "shape", "weights", "attributes"), shapes())
def test_unusual_weights(op, inputs, shape, weights, attributes, scheme):
    nodes = [kit.node(op, inputs, "h", **attributes), kit.node("Neg", "h", "y")]
    source = kit.model(nodes, {"x": shape}, "y", weights)
    data = {"x": kit.normal(12, *shape[1:], seed=5)}
    for flags in (
        {},
        {"ops": ["default", "Neg"]},
        {"recipe": {"version": 1, "node_overrides": {"n_h": {"output": True}}}},
    ):
        result = check_promise(source, data, scheme=scheme, calib=data, **flags)
        assert result.output_qsnr > (12 if "4" in scheme else 30)


@pytest.mark.parametrize("bits", [2, 3, 5, 7, 9, 12, 15])
def test_any_width_uses_just_that_many_levels(bits):
    source, data = kit.dense(depth=2), {"x": kit.normal(40, 16)}
    wide = {"x": data["x"] * 3}
    result = check_promise(
        source, wide, calib=data, weight_bits=bits, activation_bits=bits, plain=True
    )
    codes = kit.tensors(
        result.model,
        wide,
        [n.output[0] for n in result.model.graph.node if n.op_type == "QuantizeLinear"],
    )
    assert [np.ptp(kit.flat(values)) for values in codes.values()] == [2**bits - 1] * 2
    weight = kit.stored(result.model)["w0_quantized"].astype(int)
    assert np.ptp(weight) == 2**bits - 2


def test_signed_storage_holds_the_same_values(samples):
    source, data = kit.sample(samples, "cnn")
    signed, unsigned = (
        plain_quantize(source, data, storage=kind) for kind in ("signed", "unsigned")
    )
    assert signed.output_qsnr == unsigned.output_qsnr
    kinds = [
        {a.dtype.name for a in kit.stored(r.model).values() if a.size > 200}
        for r in (signed, unsigned)
    ]
    assert kinds == [{"int8"}, {"uint8"}]


def test_power_of_two_scales_show_as_q_formats():
    result = quick_stats(kit.dense(depth=2), kit.normal(9, 16), scheme="pow2-16")
    for name, scale in kit.stored(result.model).items():
        assert "scale" not in name or np.log2(scale) == round(np.log2(scale).item())
    for row in result.quantizers:
        whole, fraction = map(int, row.q_format[1:].split("."))
        assert (whole + fraction, row.scale) == (16, 2.0**-fraction)
    assert result.weights[0].q_format in str(result)


def test_float_formats_count_overflow_and_flushes():
    data = kit.normal(4, 16)
    data[0, :3], data[1, :5] = 1e5, 1e-9
    result = quick_stats(kit.dense(), data, scheme="fp16")
    assert (result.quantizers[0].overflowed, result.quantizers[0].flushed) == (3, 5)
    assert result["fc0"].nonfinite == 16
    assert result.output_qsnr == -np.inf
    assert quick_stats(kit.dense(), data, scheme="bf16")["fc0"].overflowed == 0


def test_schemes_side_by_side_equal_each_alone(samples, tmp_path):
    source, data = kit.sample(samples, "mlp")
    result = quick_stats(source, data, scheme=["int8", "w4"])
    assert result.kind == "schemes"
    assert result["w4"].nodes == quick_stats(source, data, scheme="w4").nodes
    assert result["int8"].nodes == quick_stats(source, data).nodes
    result.to_json(tmp_path / "r.json")
    assert str(qanalyze.load_result(tmp_path / "r.json")) == str(result)
