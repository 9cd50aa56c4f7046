"""Each cause is found where it was planted, its fix helps, and its twin is silent."""

import ast
import copy
import re
import shlex
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.transformers.onnx_model import OnnxModel

import qanalyze
from qanalyze.findings.causes import CAUSES, with_findings
from tests import kit
from tests.commands.findings import planted
from tests.kit import plain_stats, quick_compare, quick_stats
from tests.matching import tools

OURS = [
    ("activation-outliers", planted.outlier_channel, "fc"),
    ("activation-outliers", planted.outlier_token, "fc"),
    ("weight-channel-spread", planted.spread, "fc"),
    ("clipping", planted.narrow_calibration, "fc"),
    ("clipping", planted.keen_calibrator, "fc"),
    ("mixed-ranges", planted.boxes_and_scores, "join"),
    ("mixed-ranges", planted.joined_inputs, "join"),
    ("mean-shift", planted.offset_inputs, "fc"),
    ("bias-saturation", planted.huge_bias, "fc"),
    ("accumulator-overflow", planted.long_sum, "fc"),
    ("runtime-gap", planted.fused_weights, "fc"),
    ("float-overflow", planted.large_activations, "up"),
    ("float-overflow", planted.tiny_activations, "up"),
    ("error-amplifier", planted.cancellation, "difference"),
]
THEIRS = [
    ("quantized-mask", planted.attention, "add mask"),
    ("bias-saturation", planted.tiny_weights, "fc"),
    *(case for case in OURS if case[1] not in (planted.keen_calibrator, planted.fused_weights)),
]


def label(value):
    return getattr(value, "__name__", "")


def save(folder, model, data, options):
    """The command that measures a planted model, with its files in the current folder."""
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "my data.npz", **data)
    words = [
        "stats",
        "model.onnx",
        "--data",
        "my data.npz",
        "--plain",
        "--quick",
        "--json",
        "out.json",
    ]
    for key, value in options.items():
        if key == "calib":
            np.savez(folder / (value := "calib.npz"), **options[key])
        words += [f"--{key.replace('_', '-')}", value]
    return words


def quality(result):
    """The worst channel of the output, and the whole as onnxruntime runs it by default."""
    result = getattr(result, "results", [result])[-1]
    (output,) = result.outputs
    return min(output.chan_qsnr), min(output.qsnr, output.qsnr_optimized)


def their_model(model, data, options, **more):
    if options.get("scheme") != "fp16":
        feeds = kit.feeds(options.get("calib", data))
        return tools.static(model, feeds, **tools.UNSIGNED, **more)
    half = OnnxModel(copy.deepcopy(model))
    half.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True, **more)
    half.remove_cascaded_cast_nodes()
    return tools.written(half.save_model_to_file)


def test_every_cause_is_planted():
    structural = {"kernel-saturation", "lost-activation", "float-weights", "slower-than-float"}
    assert {cause for cause, _, _ in OURS + THEIRS} | structural == {cause.name for cause in CAUSES}


@pytest.mark.parametrize(("cause", "plant", "node"), OURS, ids=label)
def test_stats_finds_it_and_each_typed_fix_helps(cause, plant, node, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = save(tmp_path, *plant(sick=True))
    shown = run(*words).stdout
    before = qanalyze.load_result("out.json")
    finding = before.findings[0]
    assert (finding.cause, node in finding.nodes) == (cause, True)
    assert f"Finding 1: {cause}" in shown
    typed = [shlex.split(flags) for flags in re.findall(r": (--.*)", finding.fix)]
    assert typed[0] == finding.flags
    for flags in typed:
        assert run(*words, *flags).exit_code == 0
        after = qanalyze.load_result("out.json")
        assert cause not in [f.cause for f in getattr(after, "results", [after])[-1].findings]
        if "--acc-bits" not in flags:  # that changes the hardware, and not the model
            (channel, whole), (old_channel, old_whole) = quality(after), quality(before)
            assert whole > old_whole
            assert whole > old_whole + 6 or channel > old_channel + 6


@pytest.mark.parametrize(("cause", "plant", "node"), THEIRS, ids=label)
def test_compare_finds_it_and_excluding_its_names_helps(cause, plant, node):
    model, data, options = plant(sick=True)
    bits = options.get("acc_bits")
    before = quick_compare(model, their_model(model, data, options), data, acc_bits=bits)
    finding = before.findings[0]
    assert (finding.cause, node in finding.nodes) == (cause, True)
    keyword, names = re.search(r"in float: (\w+)=(\[.*\])", finding.fix).groups()
    assert ast.literal_eval(names) == finding.exclude
    other = their_model(model, data, options, **{keyword: finding.exclude})
    after = quick_compare(model, other, data, acc_bits=bits)
    assert cause not in [finding.cause for finding in after.findings]
    assert quality(after)[1] > quality(before)[1]


@pytest.mark.parametrize("plant", dict.fromkeys(case[1] for case in OURS + THEIRS), ids=label)
def test_the_twin_is_silent(plant):
    model, data, options = plant(sick=False)
    found = plain_stats(model, data, **options).findings
    assert not {finding.cause for finding in found} & {cause.name for cause in CAUSES}
    other = their_model(model, data, options)
    assert quick_compare(model, other, data, acc_bits=options.get("acc_bits")).findings == []


@pytest.mark.parametrize("name", kit.SAMPLE_NAMES)
@pytest.mark.parametrize("scheme", ["int8", "dynamic", "w8", "fp16", "int16"])
def test_the_samples_are_silent(name, scheme, samples):
    model, data = kit.sample(samples, name, 16)
    assert plain_stats(model, data, scheme=scheme).findings == []


@pytest.mark.parametrize("name", kit.SAMPLE_NAMES)
def test_the_samples_are_silent_on_random_inputs(name, samples):
    assert plain_stats(samples / f"digits_{name}.onnx").findings == []


def test_classes_that_never_win_are_no_mixed_range():
    bias = np.where(np.arange(planted.WIDTH) < 8, 9, 0).astype(np.float32)
    nodes = [kit.node("Gemm", "x w b", "h"), kit.node("Softmax", "h", "y")]
    model = kit.model(nodes, {"x": ["n", planted.WIDTH]}, "y", {"w": planted.weight(), "b": bias})
    assert plain_stats(model, planted.inputs(), ops="Softmax").findings == []


def test_stats_spares_a_mask_unless_a_recipe_asks_for_it():
    model, data, _ = planted.attention(sick=True)
    assert plain_stats(model, data, ops="MatMul,Add,Softmax").findings == []
    recipe = quick_compare(model, their_model(model, data, {}), data).recipe
    before = quick_stats(model, data, recipe=recipe)
    finding = before.findings[0]
    assert finding.cause == "quantized-mask"
    assert finding.fix.endswith("keep in float: --exclude 'add mask' --exclude softmax")
    after = quick_stats(model, data, recipe=recipe, exclude=finding.exclude)
    assert after.output_qsnr > before.output_qsnr + 20


@pytest.mark.parametrize("plant", [planted.attention, planted.spread], ids=label)
def test_the_other_tool_takes_the_keywords_as_typed(plant):
    model, data, _ = plant(sick=True)
    # A quantizer on the product's output would lose its small channels all the same.
    extra = {"OpTypesToExcludeOutputQuantization": ["MatMul"]} if plant is planted.spread else None
    before = quick_compare(model, their_model(model, data, {}, extra=extra), data)
    typed = before.findings[0].fix.splitlines()[0].split(": ", 1)[1]
    call = ast.parse(f"f({typed})", mode="eval").body
    keywords = {word.arg: ast.literal_eval(word.value) for word in call.keywords}
    keywords["extra"] = keywords.pop("extra_options", extra)
    after = quick_compare(model, their_model(model, data, {}, **keywords), data)
    assert after.findings == []
    assert after.output_qsnr > before.output_qsnr + 20


def test_a_mask_is_found_on_data_without_padding():
    model, data, _ = planted.attention(sick=True)
    (mask,) = [item for item in model.graph.initializer if item.name == "mask"]
    padded = np.tile(onnx.numpy_helper.to_array(mask), (planted.SAMPLES, 1, 1))
    model.graph.initializer.remove(mask)
    model.graph.input.append(kit.info("mask", ["n", 4, 4]))
    other = their_model(model, {**data, "mask": padded}, {})
    result = quick_compare(model, other, {**data, "mask": padded * 0})
    assert [finding.cause for finding in result.findings] == ["quantized-mask"]


def test_the_session_setting_closes_the_gap():
    model, data, options = planted.fused_weights(sick=True)
    result = plain_stats(model, data, **options)
    settings = ort.SessionOptions()
    call = re.search(r"add_session_config_entry(\(.*\))", result.findings[0].fix)
    settings.add_session_config_entry(*ast.literal_eval(call.group(1)))
    (y,) = ort.InferenceSession(result.model.SerializeToString(), settings).run(None, data)
    wanted = kit.tensors(model, data, ["y"])["y"]
    assert kit.qsnr(wanted, y) == pytest.approx(result.output_qsnr, abs=0.1)


@pytest.mark.parametrize(
    ("cpu", "cause"), [(["avx2"], "kernel-saturation"), (["avx2", "avx_vnni"], "runtime-gap")]
)
def test_saturating_kernels_call_for_unsigned_storage(cpu, cause):
    """Only some CPUs saturate, so the CPU and the optimised figure are set by hand."""
    result = plain_stats(kit.dense(), kit.normal(8, 16), storage="signed")
    outputs = [replace(result.outputs[0], qsnr_optimized=1.1)]
    environment = {**result.environment, "cpu_flags": cpu}
    finding = with_findings(replace(result, outputs=outputs, environment=environment)).findings[0]
    assert (finding.cause, finding.flags) == (cause, ["--storage", "unsigned"])


@pytest.mark.parametrize("plant", [planted.outlier_channel, planted.cancellation], ids=label)
def test_it_needs_no_local_path(plant):
    model, data, _ = plant(sick=True)
    usual, fast = (plain_stats(model, data, local=local).findings for local in (True, False))
    assert [(f.cause, f.flags) for f in fast] == [(f.cause, f.flags) for f in usual] != []


def test_random_inputs_are_no_proof_of_clipping():
    model, data, options = planted.narrow_calibration(sick=True)
    result = quick_compare(model, their_model(model, data, options))
    assert "clipping" not in [finding.cause for finding in result.findings]


def test_clipping_that_pays_is_no_finding():
    model, data, _ = planted.keen_calibrator(sick=False)
    result = plain_stats(model, data, activation_bits=3, calibrator="mse")
    assert result["fc"].clipped
    assert "clipping" not in [finding.cause for finding in result.findings]


def branches():
    """Five layers side by side, of which three clip their input."""
    names = ["layer.0", "layer.1", "layer.2", "layer.3", "other"]
    nodes = [kit.node("MatMul", f"x{i} w{i}", f"y{i}", name) for i, name in enumerate(names)]
    weights = {f"w{i}": planted.weight(i) for i in range(5)}
    data = {f"x{i}": planted.inputs(i) for i in range(5)}
    weights["w4"][0] = 0
    calib = {key: x * (0.2 if key < "x3" else 1) for key, x in data.items()}
    inputs = {key: ["n", planted.WIDTH] for key in data}
    return kit.model(nodes, inputs, "y0 y1 y2 y3 y4", weights), data, calib


def test_one_cause_is_one_finding_and_the_worst_comes_first():
    model, data, calib = branches()
    (clipping,) = plain_stats(model, data, calib=calib).findings
    assert sorted(clipping.nodes) == ["layer.0", "layer.1", "layer.2"]
    assert clipping.flags == ["--exclude", "layer.[012]"]
    for size, first in ((0.3, "clipping"), (0.7, "activation-outliers")):
        data["x4"][0, 0] = 100
        calib = {key: x * (size if key == "x0" else 1) for key, x in data.items()}
        findings = plain_stats(model, data, calib=calib).findings
        assert (findings[0].cause, len(findings)) == (first, 2)


def test_merged_shards_have_the_same_findings():
    model, data, calib = branches()
    parts = [plain_stats(model, data, calib=calib, shard=(i, 2)) for i in (1, 2)]
    assert qanalyze.merge(parts).findings == plain_stats(model, data, calib=calib).findings


def test_long_flags_are_shown_so_that_a_shell_takes_them():
    model, data, _ = planted.cancellation(sick=True)
    for node in model.graph.node:
        node.name = f"/the model's/very/long/scope/{node.name}"
    result = plain_stats(model, data)
    shown = str(result).split("Keep in float:")[1].split("\n\n")[0]
    assert shown.count("\\\n") == 1
    assert shlex.split(shown.replace("\\\n", "")) == result.findings[0].flags
