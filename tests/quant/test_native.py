"""MatMulNBits and GatherBlockQuantized, against the grids that they should hold."""

import numpy as np
import pytest

import qanalyze
from qanalyze.algorithms import sweep
from qanalyze.execute.child import Child
from qanalyze.recipes.recipe import load_recipe
from tests import kit
from tests.kit import node, normal, quick_compare, quick_quantize


def on_blocks(weight, bits, size, symmetric):
    """[outputs, length] on the min-max grid of each block: asymmetric, except at 8 bits."""
    found = []
    for start in range(0, weight.shape[1], size):
        block = weight[:, start : start + size].astype(np.float64)
        low, high = block.min(1, keepdims=True, initial=0), block.max(1, keepdims=True, initial=0)
        if symmetric:
            scale = np.maximum(-low, high) / (2 ** (bits - 1) - 1)
            found.append(np.rint(block / scale) * scale)
        else:
            scale = (high - low) / (2**bits - 1)
            zero = np.rint(-low / scale)
            found.append((np.clip(np.rint(block / scale) + zero, 0, 2**bits - 1) - zero) * scale)
    return np.concatenate(found, axis=1)


@pytest.mark.parametrize("form", ["MatMul", "Gemm", "Gather"])
@pytest.mark.parametrize(
    ("options", "length", "bits", "size"),
    [
        ({"scheme": "w4"}, 96, 4, 32),
        ({"scheme": "w4"}, 85, 4, 32),
        ({"scheme": "w4"}, 64, 4, 32),
        ({"scheme": "w4"}, 16, 4, 16),
        ({"scheme": "w4", "weight_bits": 3, "block_size": 16}, 48, 3, 16),
        ({"scheme": "w8"}, 128, 8, 64),
    ],
)
def test_the_operator_reads_the_grids_weights(form, options, length, bits, size):
    weight, bias = normal(7, length) + 0.5, normal(7, seed=1)
    if form == "Gather":
        source = kit.model([node(form, "w x", "y")], {"x": (np.int64, ["n"])}, "y", {"w": weight})
        feed = {"x": np.arange(7)}
    else:
        step = node(form, "x w b", "y", transB=1) if form == "Gemm" else node(form, "x w", "y")
        weights = {"w": weight, "b": bias} if form == "Gemm" else {"w": weight.T.copy()}
        source = kit.model([step], {"x": ["n", length]}, "y", weights, opset=13)
        feed = {"x": np.eye(length, dtype=np.float32)}
    result = quick_quantize(source, **options)
    assert {"MatMulNBits", "GatherBlockQuantized"} & set(kit.op_types(result.model))
    assert result.model.opset_import[0] == source.opset_import[0]
    is_odd_table = form == "Gather" and -(-length // size) % 2
    wanted = on_blocks(weight, bits, size, bits > 4 or is_odd_table)
    for optimized in (False, True):
        (found,) = kit.session(result.model, optimized=optimized).run(None, feed)
        found = found if form == "Gather" else (found - bias * (form == "Gemm")).T
        assert kit.qsnr(wanted, found) > 90
    assert kit.same_db(result.weights[0].qsnr, kit.qsnr(weight, wanted))
    if "Slice" not in kit.op_types(result.model):
        (row,) = quick_compare(source, result.model, [feed]).weights
        assert kit.same_db(row.qsnr, result.weights[0].qsnr)


@pytest.mark.parametrize("options", [{"plain": True}, {"target": "openvino"}, {"block_size": 24}])
def test_the_standard_form_stays_for_all_else(options, without_vendors):
    made = quick_quantize(kit.dense(96), scheme="w4", **options).model
    assert {item.domain for item in made.graph.node} == {""}


def stack(loud):
    """Residual layers, of which one adds far more than the others."""
    nodes, weights = [], {}
    for at in range(30):
        weights[f"w{at}"] = normal(32, 32, seed=at, scale=0.3 if at == loud else 0.02)
        nodes.append(node("MatMul", f"x{at} w{at}", f"p{at}", f"fc{at}"))
        nodes.append(node("Add", f"x{at} p{at}", f"x{at + 1}"))
    return kit.model(nodes, {"x0": ["n", 8, 32]}, "x30", weights)


def test_the_layer_that_needs_more_bits_gets_them():
    result = quick_quantize(stack(17), {"x0": normal(12, 8, 32)}, scheme="w4", rounding="nearest")
    assert [row.name for row in result.weights if row.format == "int8"] == ["w17"]


def test_a_layer_at_a_time_gives_the_same_rounding(monkeypatch, tmp_path):
    source = kit.dense(384, depth=3)
    data = {"x": normal(64, 24) @ normal(24, 384, seed=1)}
    options = {"scheme": "w4", "weight_bits": 4, "batch_size": 8}
    whole = quick_quantize(source, data, **options)
    assert (
        whole.verdict.qsnr
        > quick_quantize(source, data, rounding="nearest", **options).verdict.qsnr + 1
    )
    monkeypatch.setattr(sweep, "_HELD_BYTES", 1)
    monkeypatch.setattr("qanalyze.graph.weights._LARGE_MODEL_ELEMENTS", 1)
    quick_quantize(source, data, **options).recipe.save(tmp_path / "recipe.json")
    recipe = load_recipe(tmp_path / "recipe.json")
    assert isinstance(recipe.weight_scales["fc0"].scale, str)
    again = quick_quantize(source, recipe=recipe).model
    assert kit.output_qsnr(whole.model, again, data) > 35


def test_a_large_model_is_timed_in_a_child(monkeypatch):
    monkeypatch.setattr("qanalyze.graph.weights._LARGE_MODEL_ELEMENTS", 1)
    monkeypatch.setattr("qanalyze.evaluate.latency.timer", None)
    replies, call = [], Child.call

    def record(child, *request):
        replies.append(call(child, *request))
        return replies[-1]

    monkeypatch.setattr(Child, "call", record)
    verdict = qanalyze.quantize(kit.dense(64), {"x": normal(2, 64)}, scheme="w8").verdict
    assert replies[-1] == verdict.speedup  # which is None on a machine that is too busy


@pytest.mark.parametrize("outlier", [1, 1000])
def test_the_kernels_are_left_if_their_rounding_of_the_inputs_is_the_error(outlier):
    weight, x = normal(64, 64, seed=1), normal(32, 64)
    weight[::8], x[:, ::8] = 0, x[:, ::8] * outlier
    source = kit.model([kit.node("MatMul", "x w", "y", "fc")], {"x": ["n", 64]}, "y", {"w": weight})
    written = quick_quantize(source, {"x": x}, scheme="w8", rounding="nearest").model
    assert ("MatMulNBits" in kit.op_types(written)) == (outlier == 1)
    assert kit.output_qsnr(source, written, {"x": x}, optimized=True) > 35


@pytest.mark.parametrize("scheme", ["w4", "w8"])
def test_every_table_names_its_zero_points(scheme):
    """Three blocks make it symmetric at 4 bits too. A CUDA kernel took a missing one for 0."""
    table, ids = normal(64, 96), {"ids": np.arange(64)}
    source = kit.model(
        [kit.node("Gather", "t ids", "y")], {"ids": (np.int64, ["n"])}, "y", {"t": table}
    )
    written = qanalyze.quantize(source, scheme=scheme, quick=True).model
    (lookup,) = (n for n in written.graph.node if n.op_type == "GatherBlockQuantized")
    found = kit.tensors(written, [ids], [lookup.input[3], "y"])
    assert set(found[lookup.input[3]][0].ravel()) == {0x88 if scheme == "w4" else 0x80}
    assert kit.qsnr(table, found["y"]) > 18


def test_many_block_scales_take_two_bytes_each_and_are_right_without_the_optimiser():
    weights = {"w": normal(512, 512) / 20}
    source = kit.model([kit.node("MatMul", "x w", "y")], {"x": ["n", 512]}, "y", weights)
    x = normal(64, 8) @ normal(8, 512, seed=1) + normal(64, 512, seed=2) / 10
    made = qanalyze.quantize(source, x, scheme="w4", weight_bits=4, quick=True)
    assert made.bytes_after < 512 * 512 * 4.7 / 8
    deployed, slow = (kit.output_qsnr(source, made.model, {"x": x}, optimized=o) for o in (1, 0))
    assert kit.same_db(made.output_qsnr, deployed)
    assert slow >= deployed > 28  # the nearest integers have 22 dB
    assert kit.same_db(kit.quick_compare(source, made.model, x).output_qsnr, deployed)


def test_a_tied_table_and_its_scales_are_stored_once_in_standard_blocks():
    nodes = [
        kit.node("Gather", "table ids", "h"),
        kit.node("Transpose", "table", "turned"),
        kit.node("MatMul", "h turned", "y"),
    ]
    inputs = {"ids": (np.int64, ["n", 3])}
    source = kit.model(nodes, inputs, "y", {"table": normal(512, 48)})
    written = quick_quantize(source, scheme="w8", block_size=12).model
    assert "MatMulNBits" not in kit.op_types(written)
    assert written.ByteSize() < 512 * (48 + 4 * 4) + 4000
    data = {"ids": np.arange(12).reshape(4, 3)}
    assert kit.output_qsnr(source, written, data, optimized=True) > 35
