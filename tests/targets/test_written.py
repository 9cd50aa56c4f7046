"""Each target's models, read without the checker, against the vendors' published rules."""

import json
from functools import cache

import numpy as np
import onnx
import pytest

import qanalyze
from qanalyze.errors import DataError, FormatError, ModelError, OptionError
from qanalyze.recipes.targets import TARGETS
from qanalyze.steps import LayerFit
from tests import kit
from tests.algorithms.test_default import block, tokens
from tests.kit import node, normal, quick_quantize, quick_stats
from tests.targets.graphs import DATA, Qdq, network

pytestmark = pytest.mark.usefixtures("without_vendors")  # test_vendors.py runs them

WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
CHANNEL_AXIS = {"Conv": 0, "ConvTranspose": 1, "Gemm": 0, "MatMul": 1}


@cache
def written(target, scheme=None):
    return quick_quantize(network(), DATA, target=target, scheme=scheme)


def axis_of(coder):
    return next((a.i for a in coder.attribute if a.name == "axis"), 1)


def assert_wrapped(file, dtype):
    for item in file.operators:
        fused = item.op_type == "Relu" and not file.decoder(item.input[0])
        for name in item.input[: 1 if item.op_type == "Pad" else None] if not fused else ():
            assert file.decoder(name), (item.name, name)
        assert file.encoder(item).op_type == "QuantizeLinear"
        scale, zero_point = file.qparams(file.encoder(item))
        assert (scale.shape, zero_point.dtype) == ((), dtype)


def assert_integer_biases(file):
    biased = [item for item in file.of("Conv", "Gemm") if len(item.input) == 3]
    assert len(biased) == 3
    for item in biased:
        x, w, bias = (file.qparams(file.decoder(name)) for name in item.input)
        assert (bias[1].dtype, bias[1].any()) == (np.int32, False)
        np.testing.assert_allclose(bias[0], x[0] * w[0], rtol=1e-6)


def assert_shared(file, *op_types):
    assert {item.op_type for item in file.of(*op_types)} == set(op_types)
    for item in file.of(*op_types):
        for name in item.input[: None if item.op_type == "Concat" else 1]:
            assert file.qparams(file.decoder(name)) == file.qparams(file.encoder(item)), item.name


@pytest.mark.parametrize("target", TARGETS)
def test_every_target_passes_its_check_and_its_recipe_repeats_it(target, tmp_path):
    result = written(target)
    result.save(tmp_path / "model.onnx")
    onnx.checker.check_model(onnx.shape_inference.infer_shapes(result.model, strict_mode=True))
    assert qanalyze.check(tmp_path / "model.onnx", target=target).violations == []
    assert kit.output_qsnr(network(), result.model, {"x": normal(8, 3, 8, 8, seed=3)}) > 25
    result.recipe.save(tmp_path / "recipe.json")
    assert json.loads((tmp_path / "recipe.json").read_text())["target"] == target
    assert quick_quantize(network(), recipe=tmp_path / "recipe.json").model == result.model


def test_full_int8_follows_the_rules_of_tflite():
    file = Qdq(written("full-int8").model)
    assert_wrapped(file, np.int8)
    assert_integer_biases(file)
    assert_shared(file, "Concat", "Pad", "MaxPool", "Flatten")
    (mean,) = file.of("ReduceMean")  # unlike a pool, it may have a finer scale than its input
    assert file.qparams(file.encoder(mean))[0] < file.qparams(file.decoder(mean.input[0]))[0]
    for item in file.of(*WEIGHTED):
        decoder = file.decoder(item.input[1])
        codes, (scale, zero_point) = file.arrays[decoder.input[0]], file.qparams(decoder)
        assert (codes.dtype, codes.min() >= -127, zero_point.any()) == (np.int8, True, False)
        assert axis_of(decoder) == CHANNEL_AXIS[item.op_type]
        assert scale.shape == (codes.shape[axis_of(decoder)],)
    fixed = {"Sigmoid": (1 / 256, -128), "Softmax": (1 / 256, -128), "Tanh": (1 / 128, 0)}
    assert {item.op_type: file.qparams(file.encoder(item)) for item in file.of(*fixed)} == fixed
    assert len(file.of("HardSwish")) == len(file.of("Add")) == 1


@pytest.mark.parametrize(
    ("op", "qparams"), [("LogSoftmax", (1 / 16, 127)), ("LpNormalization", (1 / 128, 0))]
)
def test_full_int8_has_the_other_fixed_grids_and_joins_constants(op, qparams):
    nodes = [node("Max", "x floor", "m"), node("MatMul", "m w", "h"), node(op, "h", "y")]
    weights = {"w": normal(16, 16) / 4, "floor": np.float32([-9, 0] * 8)}
    model, data = kit.model(nodes, {"x": ["n", 16]}, "y", weights), {"x": normal(8, 16)}
    file = Qdq(quick_quantize(model, data, target="full-int8").model)
    assert file.qparams(file.encoder(*file.of(op))) == qparams
    (bound,) = file.of("Max")
    assert len({str(file.qparams(file.decoder(name))) for name in bound.input}) == 1
    assert kit.output_qsnr(model, file.model, data) > 25


@pytest.mark.parametrize(("scheme", "dtype"), [(None, "int8"), ("fp8-e4m3", "float8_e4m3fn")])
def test_tensorrt_has_symmetric_inputs_and_float_biases(scheme, dtype):
    file = Qdq(written("tensorrt", scheme).model)
    coders = [item for item in file.model.graph.node if item not in file.operators]
    for scale, zero_point in map(file.qparams, coders):
        assert (zero_point.dtype.name, (scale > 0).all()) == (dtype, True)
        assert not zero_point.astype(np.float32).any()
    for item in file.of(*WEIGHTED):
        x, w = (file.decoder(name) for name in item.input[:2])
        assert (file.qparams(x)[0].shape, axis_of(w)) == ((), CHANNEL_AXIS[item.op_type])
        assert all(file.arrays[name].dtype == np.float32 for name in item.input[2:])
    quantized = {reader.name for item in coders for reader in file.readers(item.output[0])}
    assert quantized & {item.name for item in file.operators} == {
        *(item.name for item in file.of(*WEIGHTED)),
        "n_sum",
    }
    (residual,) = (item for item in file.operators if item.name == "n_sum")
    assert [bool(file.decoder(name)) for name in residual.input] == [False, True]


def test_tensorrt_takes_four_bits_only_in_blocks_that_divide():
    weights = {"a": normal(128, 48), "b": normal(48, 8)}
    nodes = [node("MatMul", "x a", "h"), node("MatMul", "h b", "y")]
    model = kit.model(nodes, {"x": ["n", 128]}, "y", weights)
    file = Qdq(quick_quantize(model, target="tensorrt", scheme="w4").model)
    found = [file.qparams(file.decoder(item.input[1])) for item in file.operators]
    assert [(s.shape, z.dtype.name) for s, z in found] == [((2, 48), "int4"), ((8,), "int8")]


@pytest.mark.parametrize(("scheme", "dtype"), [(None, np.uint8), ("w8a16", np.uint16)])
def test_qnn_wraps_everything_in_fixed_shapes(scheme, dtype):
    file = Qdq(written("qnn", scheme).model)
    assert_wrapped(file, dtype)
    assert_integer_biases(file)
    assert_shared(file, "Pad", "MaxPool")
    ends = (*file.model.graph.input, *file.model.graph.output)
    assert [[d.dim_value for d in v.type.tensor_type.shape.dim] for v in ends] == [
        [1, 3, 8, 8],
        [1, 10],
    ]
    assert file.qparams(file.decoder(file.of("MatMul")[0].input[1]))[0].shape == (10,)
    assert not file.decoder(file.of("Relu")[0].input[0])
    if scheme:
        fixed = {"Sigmoid": (2**-16, 0), "Tanh": (2**-15, 32768)}
        assert {item.op_type: file.qparams(file.encoder(item)) for item in file.of(*fixed)} == fixed


def test_a_transformer_for_qnn_keeps_its_mask_and_loses_its_formulas(samples):
    model, data = kit.sample(samples, "transformer", 8)
    result = quick_stats(model, data, target="qnn", scheme="w8a16", plain=True)
    ops = kit.op_types(result.model)
    assert (ops.count("Gelu"), {"Erf", "Shape", "Constant"} & set(ops)) == (2, set())
    assert kit.output_qsnr(model, result.model, data, "logits") > 35


def test_a_spelt_out_layer_norm_and_a_last_index_are_lowered():
    weights = {"g": normal(16), "b": normal(16), "two": np.float32(2), "tiny": np.float32(1e-5)}
    nodes = [
        *(
            node("ReduceMean", "x", "m", axes=[-1]),
            node("Sub", "x m", "d"),
            node("Pow", "d two", "s"),
        ),
        *(
            node("ReduceMean", "s", "v", axes=[-1]),
            node("Add", "v tiny", "e"),
            node("Sqrt", "e", "r"),
        ),
        *(node("Div", "d r", "n"), node("Mul", "n g", "a"), node("Add", "a b", "o")),
        node("Gather", "o last", "y", axis=1),
    ]
    model = kit.model(nodes, {"x": ["n", "t", 16]}, "y", weights | {"last": np.array(-1)}, opset=13)
    data = {"x": normal(8, 5, 16)}
    file = Qdq(quick_quantize(model, data, target="qnn").model)
    assert [item.op_type for item in file.operators] == ["LayerNormalization", "Gather"]
    assert file.arrays[file.operators[1].input[1]] == 4
    assert kit.output_qsnr(model, file.model, data) > 25


def test_shapes_come_from_the_data_or_the_user():
    def shape(model):
        return [size.dim_value for size in model.graph.input[0].type.tensor_type.shape.dim]

    model = block(("n", "t", 48))
    assert shape(quick_quantize(model, tokens(8), target="qnn", batch_size=2).model) == [
        2,
        8,
        48,
    ]
    assert shape(quick_quantize(model, target="qnn", shape="x:1x5x48").model) == [1, 5, 48]
    for data in (None, [{"x": normal(1, length, 48)} for length in (3, 4)]):
        with pytest.raises(DataError, match="needs fixed shapes"):
            quick_quantize(model, data, target="qnn")


def test_openvino_bounds_the_pairs_that_its_kernels_add():
    file = Qdq(written("openvino").model)
    for item in (item for item in file.of("Conv") if file.decoder(item.input[1])):
        codes = np.moveaxis(file.arrays[file.decoder(item.input[1]).input[0]], 1, -1).astype(int)
        codes = np.pad(codes, [(0, 0)] * 3 + [(0, codes.shape[-1] % 2)])
        assert 64 < np.abs(codes[..., 0::2] + codes[..., 1::2]).max() <= 128


@pytest.mark.parametrize(
    ("target", "scheme", "nearest"),
    [
        ("tensorrt", "w8a16", "int8-sym"),
        ("tensorrt", "fp8-e5m2", "fp8-e4m3"),
        ("tensorrt", "dynamic", "int8-sym"),
        ("qnn", "int16", "w8a16"),
        ("qnn", "fp16", "w8a16"),
        ("full-int8", "w4", "int8"),
        ("openvino", "dynamic", "int8"),
    ],
)
def test_a_scheme_that_it_cannot_run_is_refused_with_the_nearest(target, scheme, nearest):
    with pytest.raises(OptionError, match=rf"cannot run {scheme}\..* --scheme {nearest}\.$"):
        quick_stats(network(), DATA, target=target, scheme=scheme)
    assert quick_quantize(kit.dense(), normal(2, 16), target=target, scheme=nearest).quantized


def test_what_it_cannot_run_is_named():
    model = kit.model([node("Erf", "x", "e"), node("Sin", "e", "y")], {"x": [1, 4]}, "y")
    with pytest.raises(ModelError, match=r"no Erf \('n_e'\); the target has no Sin \('n_y'\)"):
        quick_stats(model, normal(4, 4), target="full-int8")
    with pytest.raises(OptionError, match="nothing in float"):
        quick_quantize(network(), DATA, target="qnn", exclude="n_c0")
    with pytest.raises(ModelError, match="uint8, not int8"):
        quick_quantize(network(), DATA, target="full-int8", storage="unsigned")


@pytest.mark.parametrize(
    ("target", "formats"),
    [("qnn", {"int8", "int16"}), ("tensorrt", {"int8", "float"}), ("full-int8", {"int8"})],
)
def test_tune_offers_only_what_the_target_has(target, formats):
    model, data = kit.dense(32, 3), normal(32, 32)
    wanted = quick_quantize(model, data, target=target).verdict.qsnr + 3
    result = qanalyze.tune(model, data, target=target, min_output_qsnr=wanted)
    assert result.target_met == (target != "full-int8")
    assert {name for row in result.mix for name in row.formats.split(" x ")} == formats
    assert qanalyze.check(result.model, target=target).passed
    with pytest.raises(OptionError, match="cannot run int16"):
        qanalyze.tune(model, data, target=target, allow="int16")


def test_qnn_widens_what_eight_bits_would_ruin():
    x = normal(32, 48)
    x[np.arange(32), np.arange(32)] = 3000
    weights = {"w0": np.eye(48, dtype=np.float32), "w1": normal(48, 48)}
    nodes = [node("MatMul", "x w0", "h"), node("Tanh", "h", "t"), node("MatMul", "t w1", "y")]
    model = kit.model(nodes, {"x": ["n", 48]}, "y", weights)
    plain, made = (quick_stats(model, x, target="qnn", plain=plain) for plain in (True, False))
    assert (plain.verdict.grade, made.verdict.grade) == ("broken", "good")
    assert (made["h"].format, made["y"].format) == ("int8/int16", "int8")
    assert plain.findings
    for finding in qanalyze.stats(model, x, target="full-int8").findings + plain.findings:
        assert "--exclude" not in finding.fix


def test_the_other_commands_take_a_target():
    analyzer = qanalyze.Analyzer(network(), DATA, target="full-int8")
    stats = analyzer.stats(quick=True)
    assert stats.model == written("full-int8").model
    assert kit.same_db(stats.output_qsnr, kit.output_qsnr(network(), stats.model, DATA))
    unfitted = analyzer.quantize(quick=True, steps=[LayerFit(min_gain=np.inf)])
    assert kit.same_db(analyzer.sensitivity().output_qsnr, unfitted.output_qsnr)
    assert analyzer.validate(quick=True).verdict.device.target == "full-int8"
    floats, integers = analyzer.bench(stats.model).models
    assert (floats.integer_share, integers.integer_share, integers.ms) == (0, 1, None)
    assert not analyzer.check().passed
    assert analyzer.stats(target="cpu", quick=True).model == written("cpu").model


def test_a_users_own_record(tmp_path, run):
    record = {"like": "full-int8", "name": "my <chip>", "storage": "unsigned", "per_channel": []}
    record |= {
        "activations": ["uint8"],
        "weights": ["uint8"],
        "fixed_grids": {"Tanh": {"uint8": [0.01, 100]}},
    }
    path = tmp_path / "chip.json"
    path.write_text(json.dumps(record))
    result = quick_quantize(network(), DATA, target=path)
    file = Qdq(result.model)
    assert_wrapped(file, np.uint8)
    assert file.qparams(file.encoder(*file.of("Tanh"))) == (np.float32(0.01), 100)
    assert all(
        file.qparams(file.decoder(item.input[1]))[0].size == 1 for item in file.of(*WEIGHTED)
    )
    result.recipe.save(tmp_path / "recipe.json")
    result.save(tmp_path / "model.onnx")
    assert (
        "every rule of my <chip>" in run("check", tmp_path / "model.onnx", "--target", path).stdout
    )
    path.unlink()
    assert quick_quantize(network(), recipe=tmp_path / "recipe.json").model == result.model


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("qnnn", "Choose from 'cpu'"),
        ("absent.json", "cannot read the target"),
        ({"like": "qnn"}, '"name"'),
        ({"name": "a", "like": "b"}, '"like"'),
        ({"name": "a", "weigths": []}, "weights"),
        ({"name": "a", "weights": ["int7"]}, "no type 'int7'"),
        ({"name": "a", "activations": ["uint8"]}, "no scheme has those types"),
    ],
)
def test_a_bad_record_names_the_cause(target, message):
    with pytest.raises((OptionError, FormatError), match=message):
        qanalyze.check(network(), target=target)
