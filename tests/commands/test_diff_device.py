import json

import numpy as np
import onnx
import pytest

import qanalyze
from qanalyze.errors import DataError, OptionError
from tests import kit
from tests.commands import devices
from tests.commands.devices import DATA, channels_last, quantized_cnn, real, run_device

MODEL = quantized_cnn()
LAST_SAMPLE = {"x": DATA["x"][2:]}


def wrong_nodes(result):
    return [row.node for row in result.tensors if row.wrong]


@pytest.mark.parametrize("fault", [None, "/b/Conv:0"])
@pytest.mark.parametrize(
    "layout", ["qnn", "snpe", "polygraphy", "npz", "rknn_runtime", "rknn_snapshot"]
)
def test_a_planted_fault_is_found_in_each_layout_and_noise_is_not(tmp_path, layout, fault):
    data = LAST_SAMPLE if layout.startswith("rknn") else DATA
    saved = run_device(fault, data["x"])
    dump = getattr(devices, f"write_{layout}")(tmp_path, saved)
    result = qanalyze.diff(dump, model=MODEL, data=data)
    assert wrong_nodes(result) == (["conv_b"] if fault else [])
    assert (result.first_wrong, result.samples) == (fault and "conv_b", len(data["x"]))
    assert not result.skipped
    row, added = result["conv_b"], result["add"]
    assert row.layout == "channels last"
    assert row.local_steps == (pytest.approx(12, abs=1) if fault else 1)
    ours = kit.tensors(MODEL, data, ["7"])["7"]
    assert added.qsnr == pytest.approx(kit.qsnr(ours, real("7", saved["7"])), abs=0.01)
    total = real("/a/Relu:0", saved["/a/Relu:0"]) + real("/b/Conv:0", saved["/b/Conv:0"])
    alone = real("7", np.rint(total / np.float32(0.05)) + 10)
    assert added.local_qsnr == pytest.approx(kit.qsnr(alone, real("7", saved["7"])), abs=0.01)


@pytest.mark.parametrize("fault", [None, "/b/Conv:0"])
def test_a_tensor_that_is_fused_away_joins_the_next_row(fault):
    saved = run_device(fault)
    del saved["/b/Conv:0"]
    result = qanalyze.diff(saved, model=MODEL)
    assert wrong_nodes(result) == (["add"] if fault else [])
    assert (result["add"].fused, result["conv_a"].fused) == (["conv_b"], ["relu"])


def test_the_rounding_of_a_fused_tensor_is_no_fault():
    """The pooled values are coarser than the output, so one step of theirs is many."""
    model, saved = quantized_cnn(scales=devices.SCALES | {"y": 0.002}), run_device()
    del saved["pool"]
    pooled = np.rint(real("7", saved["7"]).mean((2, 3)) * 100 + [1, -1, 1, 0]) / 100
    saved["y"] = np.rint(pooled @ devices.WEIGHTS["wc"] * 5).clip(-128, 127).astype(np.int8)
    result = qanalyze.diff(saved, model=model)
    assert result["y"].local_steps >= 3
    assert result.first_wrong is None


def test_without_the_input_the_other_nodes_are_still_checked(tmp_path):
    result = qanalyze.diff(devices.write_qnn(tmp_path, run_device("7")), model=MODEL)
    assert [row.wrong for row in result.tensors] == [None, False, True, False, False]
    assert all(row.qsnr is None for row in result.tensors)
    assert ["--data" in note for note in result.notes] == [True]


def test_an_open_size_is_taken_from_the_saved_input_and_never_guessed():
    nodes = [kit.node("Relu", "x", "a"), kit.node("Neg", "a", "y")]
    model, x = kit.model(nodes, {"x": [1, 2, "length"]}, "y"), kit.normal(1, 2, 5)
    saved = {"a": channels_last(x.clip(0)), "y": channels_last(-x.clip(0))}
    assert qanalyze.diff(saved | {"x": channels_last(x)}, model=model)["y"].qsnr == np.inf
    assert qanalyze.diff({"x": x}, saved, model=model)["y"].qsnr == np.inf
    assert qanalyze.diff(saved, model=model, shape="x:1x2x5")["y"].wrong is False
    with pytest.raises(DataError, match="--shape"):
        qanalyze.diff(saved, model=model)


def test_another_input_is_blamed_and_not_the_first_node():
    result = qanalyze.diff(run_device(), model=MODEL, data={"x": DATA["x"][::-1]})
    assert (result.first_wrong, wrong_nodes(result)) == ("x", [None])
    assert "fed other values" in str(result)


def test_our_own_dump_gives_the_inputs_and_the_reference(tmp_path, run):
    onnx.save(MODEL, model := tmp_path / "model.onnx")
    qanalyze.dump(model, DATA, tmp_path / "ours.npz")
    (folder := tmp_path / "output").mkdir()
    devices.write_qnn(folder, run_device("/a/Relu:0"))
    reports = ["--json", tmp_path / "r.json", "--fail-below", 0]
    outcome = run("diff", tmp_path / "ours.npz", folder, "--model", model, *reports)
    assert outcome.exit_code == 1
    assert "first wrong at conv_a (Conv)" in outcome.output
    saved = qanalyze.load_result(tmp_path / "r.json")
    direct = qanalyze.diff(folder, model=model, data=DATA)
    assert [row.qsnr for row in saved.tensors] == [row.qsnr for row in direct.tensors]
    assert saved.to_html().count("<tr data-row=") == len(saved.tensors)
    assert "conv_a" in [text.get_text() for text in saved.plot().texts]


def test_a_name_from_before_the_relu_and_rockchips_blocks_are_read():
    saved = run_device(x=LAST_SAMPLE["x"])
    saved["/a/Conv:0"] = saved.pop("/a/Relu:0")
    padded = np.pad(saved["7"], [(0, 0), (0, 2), (0, 0), (0, 0)])
    saved["7"] = np.moveaxis(padded.reshape(1, 2, 3, 4, 4), 2, 4)
    result = qanalyze.diff(saved | {"y_nchw": saved["y"]}, model=MODEL)
    assert [row.wrong for row in result.tensors] == [False] * 6
    assert result["7"].layout == "NC1HWC2"
    assert [(one.name, one.reason) for one in result.skipped] == [("y_nchw", "not in the model")]


@pytest.mark.parametrize("kind", ["float16", "8 bits", "fault"])
def test_a_float_model_allows_for_the_devices_own_precision(kind):
    model, data = kit.dense(300, 2), {"x": kit.normal(2, 300)}
    weights, values, saved = kit.stored(model), data["x"], {}
    for layer, name in enumerate(["r0", "y"]):
        values = values @ weights[f"w{layer}"] + weights[f"b{layer}"]
        values = np.maximum(values, 0) if name == "r0" else values * (1.1 if kind == "fault" else 1)
        values = np.rint(values * 10) / 10 if kind == "8 bits" else values.astype(np.float16)
        saved[name] = values
    result = qanalyze.diff(saved, model=model, data=data)
    assert result.first_wrong == ("fc1" if kind == "fault" else None)
    assert result["y"].local_factor == (pytest.approx(1.1, abs=0.001) if kind == "fault" else None)
    assert any("has quantized" in note for note in result.notes) == (kind == "8 bits")


@pytest.mark.parametrize(("addend", "wrong"), [(-3e38, None), (1e5, "n_y")])
def test_float16_may_lower_a_mask_to_infinity_but_may_not_overflow(addend, wrong):
    terms = np.float32([0, 0, 0, addend])
    model = kit.model([kit.node("Add", "x m", "y")], {"x": [1, 4]}, "y", {"m": terms})
    x = kit.normal(1, 4)
    with np.errstate(over="ignore"):
        saved = {"x": x, "y": (x + terms).astype(np.float16)}
    assert qanalyze.diff(saved, model=model).first_wrong == wrong


def test_float_dumps_need_no_model_but_native_ones_do(tmp_path):
    saved = run_device()
    ours = {name: real(name, values) for name, values in saved.items()}
    result = qanalyze.diff(ours, devices.write_snpe(tmp_path / "snpe", saved))
    assert [row.qsnr for row in result.tensors] == [np.inf] * 6
    with pytest.raises(DataError, match="--model"):
        qanalyze.diff(ours, devices.write_qnn(tmp_path, saved) / "Result_0")


def test_polygraphys_runners_are_chosen_by_name_and_its_inputs_are_data(tmp_path):
    saved = {"good-N0": run_device(), "bad-N0": run_device("y")}
    runners = {
        runner: [{name: devices.polygraphy_array(run[name]) for name in ("pool", "y")}]
        for runner, run in saved.items()
    }
    path = devices.polygraphy_results(tmp_path / "out.json", runners)
    (inputs := tmp_path / "in.json").write_text(
        json.dumps([{"x": devices.polygraphy_array(DATA["x"])}])
    )
    assert qanalyze.diff(f"{path}:good", f"{path}:bad")["y"].max_err == 40
    result = qanalyze.diff(f"{path}:bad", model=MODEL, data=inputs)
    assert [row.wrong for row in result.tensors] == [False, True]
    with pytest.raises(DataError, match=r"out\.json:good"):
        qanalyze.diff(path, model=MODEL)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        ({"tensor": "AAAA", "polygraphy_class": "Tensor"}, "pickled PyTorch"),
        (devices.polygraphy_array(np.array([{}]), allow_pickle=True), "damaged"),
    ],
)
def test_nothing_is_unpickled(tmp_path, array, message):
    path = devices.polygraphy_results(tmp_path / "out.json", {"trt": [{"y": array}]})
    with pytest.raises(DataError, match=message):
        qanalyze.diff(path, model=MODEL)


def test_what_cannot_be_read_is_said(tmp_path):
    saved = run_device()
    result = qanalyze.diff(saved | {"7": channels_last(saved["7"])[..., :3]}, model=MODEL)
    assert result["7"].not_comparable.startswith("shapes differ")
    assert "among the 4 that could be checked" in str(result)
    with pytest.raises(DataError, match="none of the device's tensors"):
        qanalyze.diff({"other": saved["y"]}, model=MODEL)
    with pytest.raises(OptionError, match="--model"):
        qanalyze.diff(saved)
    with pytest.raises(DataError, match=r"holds no tensors.*\.raw"):
        qanalyze.diff(tmp_path, model=MODEL)
    (devices.write_qnn(tmp_path, saved) / "Result_1/y_native.raw").unlink()
    with pytest.raises(DataError, match="Result_1 lacks 'y'"):
        qanalyze.diff(tmp_path, model=MODEL)


@pytest.mark.parametrize("with_relu", [(True, False), (False, True)])
def test_two_quantized_models_part_at_the_weight_that_differs(with_relu):
    weights = devices.WEIGHTS | {"wb": devices.WEIGHTS["wb"] // 2}
    first = quantized_cnn(with_relu=with_relu[0])
    second = quantized_cnn(weights, with_relu=with_relu[1])
    result = qanalyze.compare(first, second, DATA)
    assert wrong_nodes(result) == ["conv_b"]
    expected = kit.qsnr(devices.WEIGHTS["wb"], weights["wb"])
    assert result["conv_b"].weight_qsnr == pytest.approx(expected, abs=0.01)
    assert result["y"].qsnr == pytest.approx(kit.output_qsnr(first, second, DATA), abs=0.01)


def test_two_quantized_models_part_at_a_scale_and_not_at_the_nodes_that_read_it():
    scales = devices.SCALES | {"/b/Conv:0": 0.15}
    result = qanalyze.compare(MODEL, quantized_cnn(scales=scales), DATA)
    assert {r.node: r.differs_in for r in result.tensors if r.wrong} == {"conv_b": ["scale"]}
    assert "scales are 0.04 and 0.15" in " ".join(str(result).split())
    assert result["conv_b"].scale_b == pytest.approx(0.15)
    assert result["add"].local_qsnr < 60
