"""Model files as people really have them."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import qanalyze
from qanalyze.graph import save
from tests import kit
from tests.kit import quick_quantize, quick_stats

DATA = {"x": kit.normal(4, 64)}


def external(folder, source=None, **options):
    folder.mkdir(exist_ok=True)
    options = {"location": "model.data", "size_threshold": 0, **options}
    onnx.save(
        source or kit.dense(64, 2), folder / "model.onnx", save_as_external_data=True, **options
    )
    return folder / "model.onnx"


def point_at(path, **entries):
    proto = onnx.load(path, load_external_data=False)
    for entry in proto.graph.initializer[0].external_data:
        entry.value = str(entries.get(entry.key, entry.value))
    path.write_bytes(proto.SerializeToString())


def test_external_data_gives_the_same_result(tmp_path):
    path = external(tmp_path)
    result = quick_stats(path, DATA)
    assert result.nodes == quick_stats(kit.dense(64, 2), DATA).nodes
    assert result.bytes_before == sum(file.stat().st_size for file in tmp_path.iterdir())
    with pytest.raises(qanalyze.QAnalyzeError, match="is an input"):
        result.save(tmp_path / "model.data")


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_links_into_a_folder_of_blobs(tmp_path, link):
    external(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name, blob in (("model.onnx", "0a"), ("model.data", "0b")):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        link(tmp_path / "blobs" / blob, tmp_path / "snapshot" / name)
    assert quick_stats(tmp_path / "snapshot" / "model.onnx", DATA).output_qsnr > 30


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_data_outside_the_models_folder_is_refused(tmp_path, way):
    path = external(tmp_path / "model")
    (tmp_path / "other.data").write_bytes((path.parent / "model.data").read_bytes())
    (path.parent / "link").symlink_to(tmp_path / "other.data")
    point_at(
        path,
        location={"relative": "../other.data", "absolute": tmp_path / "other.data"}.get(way, way),
    )
    with pytest.raises(qanalyze.QAnalyzeError, match="outside the model's folder"):
        quick_stats(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.with_suffix(".data").unlink(), "'model.data', which is missing"),
        (lambda path: os.truncate(path.with_suffix(".data"), 20_000), "model.data is cut short"),
        (lambda path: point_at(path, length=10**15), "but claims"),
        (lambda path: os.truncate(path, 0), "model.onnx is empty"),
        (lambda path: os.truncate(path, 150), "model.onnx .* cut short"),
        (lambda path: os.truncate(path, 2**31), "over 2 GiB"),
        (lambda path: path.write_text("version https://git-lfs"), "Git LFS pointer"),
        (lambda path: path.unlink(), "does not exist"),
    ],
)
def test_damaged_files_are_refused_at_load(tmp_path, damage, message):
    damage(path := external(tmp_path))
    with pytest.raises(qanalyze.QAnalyzeError, match=message):
        quick_stats(path)


@pytest.mark.parametrize(
    ("dims", "message"), [([2**40, 16], "past the limit"), ([17, 16], "malformed")]
)
def test_a_tensor_that_lies_about_its_size(dims, message):
    source = kit.dense()
    source.graph.initializer[0].dims[:] = dims
    with pytest.raises(qanalyze.QAnalyzeError, match=message):
        quick_stats(source)


def test_nesting_has_a_limit():
    inner = kit.node("Neg", "x", "y0")
    for depth in range(26):
        plain = kit.graph([kit.node("Abs", "x", f"z{depth}")], {}, f"z{depth}")
        inner = kit.node(
            "If",
            "c",
            f"y{depth + 1}",
            then_branch=kit.graph([inner], {}, f"y{depth}"),
            else_branch=plain,
        )
    with pytest.raises(qanalyze.QAnalyzeError, match="deeper than 24"):
        quick_stats(kit.model([inner], {"x": [1], "c": (bool, [])}, "y26"))


def test_a_model_too_large_for_one_file_is_saved_whole_and_afresh(tmp_path, monkeypatch):
    made = [quick_quantize(kit.dense(64, 2), DATA, scheme=name) for name in ("int16", "int8")]
    inline = made[1].model
    monkeypatch.setattr(save, "MOST_INLINE_BYTES", 100)
    sizes = []
    for result in (*made, made[1]):
        result.save(tmp_path / "out.onnx")
        sizes.append(sorted(file.stat().st_size for file in tmp_path.iterdir()))
    assert len(sizes[1]) == 2
    assert sizes[0] != sizes[1] == sizes[2]
    assert kit.output_qsnr(inline, tmp_path / "out.onnx", DATA) == np.inf
    with pytest.raises(qanalyze.QAnalyzeError, match=r"Use \.save"):
        _ = made[1].model


def test_a_large_model_runs_in_short_steps_with_the_same_figures(monkeypatch):
    source = kit.dense(64, 12)
    wanted = quick_stats(source, DATA)
    monkeypatch.setattr("qanalyze.graph.weights._LARGE_MODEL_ELEMENTS", 1)
    monkeypatch.setattr("qanalyze.execute.program._SEGMENT_WEIGHTS", 9000)
    for function in (quick_stats, quick_quantize):
        result = function(source, DATA, recipe=wanted.recipe)
        assert result.output_qsnr == pytest.approx(wanted.output_qsnr, abs=0.01)


@pytest.mark.skipif(os.name != "posix", reason="needs ulimit")
def test_hundreds_of_tensor_files_need_few_descriptors(tmp_path):
    path = external(tmp_path, kit.dense(4, 150), all_tensors_to_one_file=False)
    script = 'ulimit -n 128 && "$0" -m qanalyze quantize "$1" --scheme w8 -o "$1.out"'
    subprocess.run(["sh", "-c", script, sys.executable, path], check=True, capture_output=True)
    assert kit.op_types(onnx.load(f"{path}.out", format="protobuf")).count("Cast") == 150


def test_the_sources_versions_are_kept():
    written = quick_quantize(kit.dense()).model
    assert (written.ir_version, [item.version for item in written.opset_import]) == (8, [17])


@pytest.mark.parametrize(("opset", "ir_version"), [(99, 8), (17, 99)])
def test_a_model_newer_than_the_runtime_is_explained(opset, ir_version):
    source = kit.dense()
    source.opset_import[0].version, source.ir_version = opset, ir_version
    with pytest.raises(qanalyze.QAnalyzeError, match="newer than onnxruntime"):
        quick_stats(source)


IMAGES = kit.normal(8, 3, 8, 8)


def convolution(nodes=(), source="x", **constants):
    nodes = [*nodes, kit.node("Conv", f"{source} w", "y")]
    return kit.model(nodes, {"x": ["n", 3, 8, 8]}, "y", {"w": kit.normal(8, 3, 3, 3), **constants})


@pytest.mark.parametrize(
    "options",
    [{}, {"scheme": "w8"}, {"scheme": "w4"}, {"scheme": "w8", "weight_bits": 16}],
    ids=str,
)
def test_a_quantized_model_is_sent_to_compare(options, tmp_path):
    onnx.save(convolution(), source := tmp_path / "conv.onnx")
    result = quick_quantize(source, IMAGES, plain=True, **options)
    for command in (quick_stats, qanalyze.compress_weights):
        with pytest.raises(qanalyze.QAnalyzeError, match=r"already quantized.*qanalyze compare"):
            command(result.model)
    with pytest.raises(qanalyze.QAnalyzeError, match="Swap the two"):
        qanalyze.compare(result.model, source, IMAGES)
    for _ in range(2):
        result.save(f"{tmp_path}/out/", force=True)


def test_a_picture_that_is_stored_in_bytes_is_no_quantized_weight():
    nodes = [
        kit.node("Cast", "background", "floats", to=onnx.TensorProto.FLOAT),
        kit.node("Mul", "floats scale", "scaled"),
        kit.node("Sub", "x scaled", "difference"),
    ]
    background = np.arange(192, dtype=np.uint8).reshape(1, 3, 8, 8)
    model = convolution(nodes, "difference", background=background, scale=np.float32(1 / 255))
    assert quick_quantize(model, IMAGES, plain=True).quantized


def test_a_float_model_with_a_cast_to_float16_is_not_written_over(tmp_path):
    nodes = [
        kit.node("Cast", "x", "half", to=onnx.TensorProto.FLOAT16),
        kit.node("Cast", "half", "rounded", to=onnx.TensorProto.FLOAT),
    ]
    onnx.save(convolution(nodes, "rounded"), tmp_path / "model.onnx")
    with pytest.raises(qanalyze.QAnalyzeError, match="in the way: it is not a quantized model"):
        quick_quantize(convolution(), IMAGES, plain=True).save(tmp_path)
