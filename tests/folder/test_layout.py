"""Finding the float model and its variants in a folder, and in a repository."""

import shutil
from pathlib import Path

import huggingface_hub
import onnx
import pytest

import qanalyze
from qanalyze.errors import ModelError
from qanalyze.folder.layout import EncoderDecoder, ModelFolder
from tests import kit


def folder(names):
    return ModelFolder("here", Path(), [f"{name}.onnx" for name in names.split()])


@pytest.mark.parametrize(
    ("names", "main", "variants"),
    [
        ("model", "model", ""),
        ("net_int8", "net_int8", None),
        (
            "onnx/model onnx/model_q4f16 onnx/model_bnb4",
            "onnx/model",
            "onnx/model_q4f16 onnx/model_bnb4",
        ),
        ("model_O3 model model_qint8_avx512_vnni", "model", "model_O3 model_qint8_avx512_vnni"),
        ("net.int8 net_fp32", "net_fp32", "net.int8"),
        ("hrnet_w18 hrnet_w18_int8", "hrnet_w18", "hrnet_w18_int8"),
        ("facebook-opt-125m facebook-opt-125m_w4", "facebook-opt-125m", "facebook-opt-125m_w4"),
        ("qwen3 qwen3_mine", "qwen3", "qwen3_mine"),
        ("model text_model text_model_fp16", "model", ""),
        (
            "decoder_model decoder_model_merged decoder_model_merged_q8 decoder_model_q8",
            "decoder_model_merged",
            "decoder_model_merged_q8",
        ),
    ],
)
def test_the_float_model_and_its_variants_are_told_by_name(names, main, variants):
    found = folder(names)
    assert found.main == f"{main}.onnx"
    if variants is not None:
        assert found.variants_of(found.main) == folder(variants).names


@pytest.mark.parametrize(
    ("names", "words"), [("det rec", "several models"), ("a_q4 a_int8", "no float model")]
)
def test_a_folder_without_one_float_model_asks_for_a_name(names, words):
    with pytest.raises(ModelError, match=f"{words}.*Name one, as in here/"):
        _ = folder(names).main


def test_a_merged_decoder_is_preferred_to_a_split_one():
    split = "encoder_model decoder_model decoder_with_past_model encoder_model_int8"
    assert folder(split).encoder_decoder.names == folder(split).names[:3]
    merged = EncoderDecoder("encoder_model.onnx", "decoder_model_merged.onnx")
    assert folder(f"{split} decoder_model_merged").encoder_decoder == merged


def test_a_folder_without_onnx_says_how_to_export(tmp_path):
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(ModelError, match="optimum-cli export"):
        qanalyze.check(tmp_path)


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """Stand for the Hub, with one repository. Gives the files that were downloaded."""
    remote, local = tmp_path / "remote", tmp_path / "cache"
    (remote / "onnx").mkdir(parents=True)
    for name in ("model", "model_fp16"):
        location = f"{name}.onnx_data"
        options = {"save_as_external_data": True, "location": location}
        onnx.save(kit.dense(32), remote / f"onnx/{name}.onnx", **options)
    for name in ("config.json", "model.safetensors"):
        (remote / name).write_text("{}")
    names = [file.relative_to(remote).as_posix() for file in remote.rglob("*.*")]

    def list_files(repository):
        if repository != "owner/name":
            raise OSError("404 Client Error.\nMore words.")
        return names

    def download(repository, allow_patterns):
        (local / "onnx").mkdir(parents=True, exist_ok=True)
        for name in allow_patterns:
            shutil.copy(remote / name, local / name)
        return str(local)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_files)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return lambda: sorted(file.name for file in local.rglob("*.*"))


@pytest.mark.parametrize(("file", "name"), [("", "model"), ("/onnx/model_fp16.onnx", "model_fp16")])
def test_only_the_chosen_model_and_its_configuration_are_downloaded(downloads, file, name):
    assert qanalyze.ranges(f"hf:owner/name{file}", samples=1).settings["model"] == f"{name}.onnx"
    assert downloads() == ["config.json", f"{name}.onnx", f"{name}.onnx_data"]


def test_a_download_leaves_the_users_progress_bars_on(downloads):
    huggingface_hub.utils.enable_progress_bars()
    qanalyze.ranges("hf:owner/name", samples=1)
    assert not huggingface_hub.utils.are_progress_bars_disabled()


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("hf:name", "hf:OWNER/NAME"),
        ("hf:owner/other", "cannot download hf:owner/other: 404 Client Error. Check"),
        ("hf:owner/name/onnx/modl.onnx", "Did you mean 'onnx/model.onnx'"),
    ],
)
def test_a_wrong_repository_is_explained(downloads, source, words):
    with pytest.raises(ModelError, match=words):
        qanalyze.ranges(source)
