"""Commands on a model's folder: what they read in it, and the folder that they write."""

import json

import numpy as np
import onnx
import pytest

import qanalyze
from qanalyze.errors import DataError, OutputError
from tests import kit
from tests.kit import node, normal

DATA = {"x": normal(24, 32)}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, onnx.ModelProto):
            onnx.save(content, folder / name)
        else:
            (folder / name).write_text(json.dumps(content))
    return folder


def files_in(folder):
    return sorted(f.relative_to(folder).as_posix() for f in folder.rglob("*") if f.is_file())


@pytest.fixture
def source(tmp_path):
    files = {"onnx/model.onnx": kit.dense(32), "config.json": {"a": 1}, "tokenizer.json": {}}
    return write(tmp_path / "source", files | {"1_Pooling/config.json": {}, "patients.json": []})


def test_a_written_folder_has_the_layout_of_its_source_and_no_other_file(run, source, tmp_path):
    out = tmp_path / "out-v1.5"
    for _ in range(2):
        assert run("quantize", source, "--scheme", "fp16", "--quick", "-o", out).exit_code == 0
    assert files_in(out) == [name for name in files_in(source) if name != "patients.json"]
    assert (out / "config.json").read_bytes() == (source / "config.json").read_bytes()
    assert 40 < kit.output_qsnr(source / "onnx/model.onnx", out / "onnx/model.onnx", DATA) < 100


def test_a_folder_is_never_written_over_its_source_or_another_configuration(run, source, tmp_path):
    before = (source / "onnx/model.onnx").read_bytes()
    assert "is an input" in run("quantize", source, "--scheme", "w8", "-o", source).stderr
    assert (source / "onnx/model.onnx").read_bytes() == before
    other = write(tmp_path / "other", {"config.json": {"mine": True}})
    with pytest.raises(OutputError, match="in the way"):
        qanalyze.quantize(source, scheme="fp16", quick=True).save(other)
    assert files_in(other) == ["config.json"]


def test_a_refused_model_leaves_no_folder(run, source, tmp_path):
    assert run("quantize", source, "--quick", "-o", tmp_path / "out").exit_code == 1
    assert not (tmp_path / "out").exists()


def test_settings_that_send_transformers_js_to_other_files_are_dropped(source, tmp_path):
    settings = {"dtype": "q4", "use_external_data_format": True, "kv_cache_dtype": "float32"}
    write(source, {"config.json": {"transformers.js_config": settings}})
    qanalyze.quantize(source, scheme="fp16", quick=True).save(tmp_path / "out")
    written = json.loads((tmp_path / "out/config.json").read_text())
    assert written == {"transformers.js_config": {"kv_cache_dtype": "float32"}}


def test_compare_judges_every_variant_and_survives_one_that_does_not_load(run, source, tmp_path):
    model, wrong = kit.dense(32), kit.dense(32)
    wrong.graph.initializer[0].CopyFrom(
        onnx.numpy_helper.from_array(normal(32, 32, seed=9), wrong.graph.initializer[0].name)
    )
    sound = qanalyze.quantize(model, DATA, plain=True, quick=True).model
    write(source, {"onnx/model_int8.onnx": sound, "onnx/model_q4.onnx": wrong})
    write(source, {"onnx/model_fp16.onnx": "not a model"})
    result = qanalyze.compare(source, DATA, quick=True)
    grades = {row.name.removeprefix("onnx/model_"): row.grade for row in result.variants}
    assert grades == {"int8.onnx": "good", "q4.onnx": "broken", "fp16.onnx": "broken"}
    x, y = (np.concatenate(kit.tensors(m, DATA, ["y"], True)["y"]) for m in (model, sound))
    assert kit.same_db(result["onnx/model_int8.onnx"].qsnr, kit.varying_qsnr(x, y), 0.1)
    assert "is not an ONNX model" in result["onnx/model_fp16.onnx"].verdict.reason
    np.savez(tmp_path / "data.npz", **DATA)
    gated = run("compare", source, "--data", tmp_path / "data.npz", "--quick", "--fail-below", 20)
    assert gated.exit_code == 1
    assert "model_q4.onnx" in gated.stdout


def test_named_labels_follow_the_configurations_order_of_classes(tmp_path):
    model = kit.model(
        [node("MatMul", "x w", "logits")], {"x": ["n", 32]}, "logits", {"w": normal(32, 3)}
    )
    config = {"id2label": {"0": "ZEBRA", "1": "ant, emmet", "2": "Moth"}}
    write(tmp_path, {"model.onnx": model, "config.json": config})
    labels = np.array(["zebra", "ant", "moth"])[(DATA["x"] @ normal(32, 3)).argmax(1)]
    result = qanalyze.validate(tmp_path, data=DATA, labels=labels, scheme="fp16", quick=True)
    assert (result.metrics[0].name, result.metrics[0].reference) == ("top1", 1)
    with pytest.raises(DataError, match="'moths'"):
        qanalyze.validate(tmp_path, data=DATA, labels=np.char.replace(labels, "moth", "moths"))


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda v: v[:, 0]),
        ({"pooling_mode": "lasttoken"}, lambda v: v[:, -1]),
        ({"pooling_mode_max_tokens": True}, lambda v: v.max(1)),
    ],
)
def test_an_embedder_is_judged_by_its_own_pooling(tmp_path, pooling, pool):
    def embedder(weight):
        nodes = [node("MatMul", "x w", "token_embeddings")]
        return kit.model(nodes, {"x": ["n", 5, 16]}, "token_embeddings", {"w": weight})

    x, weight = normal(12, 5, 16) + 1, normal(16, 16)
    other = weight + normal(16, 16, seed=1) / 5
    write(tmp_path, {"model.onnx": embedder(weight), "1_Pooling/config.json": pooling})
    verdict = qanalyze.validate(tmp_path, embedder(other), x, quick=True).verdict
    before, after = (pool(x @ w) - pool(x @ weight).mean(0) for w in (weight, other))
    lengths = np.linalg.norm(before, axis=1) * np.linalg.norm(after, axis=1)
    assert verdict.headline.value == pytest.approx(np.mean((before * after).sum(1) / lengths))
