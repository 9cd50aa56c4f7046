"""`check` finds one planted violation of each rule, and nothing else."""

import numpy as np
import onnx
import pytest
from onnx import helper

import qanalyze
from qanalyze.quant.rules import RULES
from qanalyze.recipes.targets import TARGETS
from tests import kit
from tests.kit import node, normal
from tests.matching import tools
from tests.targets.graphs import Qdq
from tests.targets.test_written import written


def pair(file, item):
    """The quantizer behind a node, whose parameters its DequantizeLinear shares."""
    return file.encoder(item).input[1:]


def weight(file, op="Conv"):
    item = file.of(op)[0]
    return item, file.decoder(item.input[1])


def operator(file):
    (item,) = file.of("HardSwish")
    item.op_type = "Erf"
    return item.name


def open_shape(file):
    file.model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    return "x"


def negative_index(file):
    (item,) = file.of("MaxPool")
    item.CopyFrom(node("Gather", [item.input[0], "last"], list(item.output), item.name, axis=2))
    file.model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([-1]), "last"))
    return item.name


def left_in_float(file):
    (item,) = file.of("HardSwish")
    file.model.graph.output.append(kit.info(item.output[0], None))
    return item.name


def unsigned_weight(file):
    item, decoder = weight(file)
    for name in decoder.input[::2]:
        file.set(name, np.zeros_like(file.arrays[name], np.uint8))
    return item.name


def two_widths(file):
    (item,) = file.of("Softmax")
    file.set(pair(file, item)[1], np.uint16(0))
    return item.name


def shifted_activation(file):
    item = file.of("Conv")[0]
    file.set(file.decoder(item.input[0]).input[2], np.int8(3))
    return item.name


def shifted_weight(file):
    item, decoder = weight(file)
    file.set(decoder.input[2], file.arrays[decoder.input[2]] + 1)
    return item.name


def scaled(factor):
    def negative_or_tiny_scale(file):
        item, decoder = weight(file, "MatMul")
        file.set(decoder.input[1], file.arrays[decoder.input[1]] * np.float32(factor))
        return item.name

    return negative_or_tiny_scale


def computed_scale(file):
    item, decoder = weight(file)
    file.model.graph.input.append(kit.info("given", [8]))
    decoder.input[1] = "given"
    return item.name


def by_channel(op, index, size, dtype):
    def scales_by_channel(file):
        item = file.of(op)[0]
        scale, zero_point = file.decoder(item.input[index]).input[1:]
        file.set(scale, np.full(size, file.arrays[scale].max()))
        file.set(zero_point, np.zeros(size, dtype))
        return item.name

    return scales_by_channel


def wrong_axis(file):
    item, decoder = weight(file, "MatMul")
    decoder.attribute[0].i = 0
    return item.name


def blocks(size):
    def bad_blocks(file):
        item, decoder = weight(file, "MatMul")
        decoder.attribute.append(helper.make_attribute("block_size", size))
        return item.name

    return bad_blocks


def lowest_integer(file):
    item, decoder = weight(file)
    file.set(decoder.input[0], np.minimum(file.arrays[decoder.input[0]], -128))
    return item.name


def float_bias(file):
    item = file.of("Conv")[0]
    file.model.graph.initializer.append(onnx.numpy_helper.from_array(normal(8), "floats"))
    item.input[2] = "floats"
    return item.name


def bias_scale(file):
    item = file.of("Conv")[0]
    scale = file.decoder(item.input[2]).input[1]
    file.set(scale, file.arrays[scale] * 2)
    return item.name


def integer_bias(file):
    item = file.of("Conv")[0]
    file.set(item.input[2], np.zeros(8, np.int32))
    scale = file.decoder(item.input[0]).input[1]
    file.model.graph.node.insert(0, node("DequantizeLinear", [item.input[2], scale], "decoded"))
    item.input[2] = "decoded"
    return item.name


def regridded(op):
    def another_grid(file):
        (item,) = file.of(op)
        file.set(pair(file, item)[1], np.int8(7))
        return item.name

    return another_grid


def full_weights(file):
    item, decoder = weight(file)
    file.set(decoder.input[0], np.full_like(file.arrays[decoder.input[0]], 100))
    return item.name


def dilated_pool(file):
    (item,) = file.of("MaxPool")
    item.attribute.append(helper.make_attribute("dilations", [1, 2]))
    return item.name


PLANTED = [
    ("kernel", "full-int8", dilated_pool),
    ("operator", "qnn", operator),
    ("operator-types", "qnn", shifted_weight),
    ("static-shape", "qnn", open_shape),
    ("negative-index", "qnn", negative_index),
    ("float", "full-int8", left_in_float),
    ("type", "tensorrt", unsigned_weight),
    ("mixed-types", "qnn", two_widths),
    ("zero-point", "tensorrt", shifted_activation),
    ("zero-point", "full-int8", shifted_weight),
    ("scale", "tensorrt", scaled(-1)),
    ("scale", "qnn", scaled(1e-6)),
    ("scale", "tensorrt", computed_scale),
    ("granularity", "tensorrt", by_channel("Conv", 0, 3, np.int8)),
    ("granularity", "qnn", wrong_axis),
    ("granularity", "tensorrt", wrong_axis),
    ("granularity", "tensorrt", blocks(5)),
    ("granularity", "tensorrt", blocks(64)),
    ("weight-range", "full-int8", lowest_integer),
    ("bias", "full-int8", float_bias),
    ("bias", "qnn", bias_scale),
    ("bias", "tensorrt", integer_bias),
    ("shared-grid", "full-int8", regridded("Flatten")),
    ("fixed-grid", "full-int8", regridded("Softmax")),
    ("saturation", "cpu", full_weights),
]


@pytest.mark.parametrize("scheme", [None, "w4a8"])
def test_a_record_can_ask_for_scales_that_are_powers_of_two(samples, scheme):
    chip = {"name": "shifts", "like": "qnn", "pow2_scales": True, "runtime": "none"}
    source, data = kit.sample(samples, "cnn", 32)
    made = kit.quick_quantize(source, data, target=chip, scheme=scheme)
    arrays = kit.stored(made.model)
    scales = kit.flat([arrays[n.input[1]] for n in made.model.graph.node if "Linear" in n.op_type])
    assert (np.log2(scales) % 1 == 0).all()
    assert "layer-fit" in [row.name for row in made.steps if row.kept]
    assert qanalyze.check(made.model, target=chip).passed
    usual = kit.quick_quantize(source, data, target="qnn", plain=True).model
    assert {v.rule for v in qanalyze.check(usual, target=chip).violations} == {"power-of-two"}


def test_every_rule_is_planted():
    assert {rule for rule, _, _ in PLANTED} | {"power-of-two"} == {rule.name for rule in RULES}


@pytest.mark.parametrize(("rule", "target", "plant"), PLANTED)
def test_it_names_the_rule_and_the_node(rule, target, plant):
    file = Qdq(written(target).model)
    name = plant(file)
    result = qanalyze.check(file.model, target=target)
    if rule in TARGETS[target].advisory:
        assert (result.passed, name in " ".join(result.notes)) == (True, True)
        result = qanalyze.check(file.model, target={"name": "strict", "like": target})
    (found,) = result.violations
    assert (found.rule, found.nodes) == (rule, [name])


@pytest.mark.parametrize(
    ("form", "rules"),
    [
        ("qdq", {"zero-point", "bias"}),
        ("qoperator folded", {"operator"}),
        ("dynamic", {"operator"}),
    ],
)
def test_onnxruntimes_models_fail_for_tensorrt(form, rules, run, tmp_path):
    onnx.save(tools.peer("cnn", form), tmp_path / "model.onnx")
    shown = run(
        "check", tmp_path / "model.onnx", "--target", "tensorrt", "--json", tmp_path / "out.json"
    )
    assert shown.exit_code == 1
    assert max(map(len, shown.stdout.splitlines())) <= 80
    result = qanalyze.load_result(tmp_path / "out.json")
    assert {violation.rule for violation in result.violations} >= rules
    assert all(result[rule].fix in " ".join(shown.stdout.split()) for rule in rules)


def test_onnxruntimes_own_configuration_passes_for_qnn(tmp_path):
    from onnxruntime.quantization import quantize
    from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

    class Reader:
        feeds = iter([{"x": normal(1, 16, seed=seed)} for seed in range(4)])

        def get_next(self):
            return next(self.feeds, None)

    model = kit.dense(depth=2)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    quantize(model, tmp_path / "model.onnx", get_qnn_qdq_config(model, Reader()))
    assert qanalyze.check(tmp_path / "model.onnx", target="qnn").violations == []
