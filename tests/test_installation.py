"""Other builds of onnxruntime, and platforms without constriction."""

import shlex
import sys
import tomllib
from pathlib import Path

import onnx
import pytest
from packaging.requirements import Requirement

import qanalyze
from qanalyze import installation
from qanalyze.errors import MachineError, MachineWarning
from qanalyze.installation import check_onnxruntime
from tests import kit

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
REQUIRED = {found.name: found for found in map(Requirement, PROJECT["dependencies"])}
PIP = [sys.executable, "-m", "pip"]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Leave what an installer records of a package in a folder at the front of sys.path."""

    def add(name, version="1.30.0", module="onnxruntime", installer="pip"):
        (info := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (info / "RECORD").write_text(f"{module}/LICENSE,,\n{module}/__init__.py,sha256=x,1\n")
        (info / "INSTALLER").write_text(f"{installer}\n")

    monkeypatch.syspath_prepend(tmp_path)
    check_onnxruntime.cache_clear()
    yield add
    check_onnxruntime.cache_clear()


def commands(text):
    return [shlex.split(line) for line in str(text).splitlines() if line.startswith("  ")]


def test_two_builds_are_named_once_with_the_commands_that_keep_the_special_one(
    install, run, tmp_path
):
    install("onnxruntime")
    install("onnxruntime_gpu")
    onnx.save(kit.dense(), tmp_path / "model.onnx")
    outcome = run("ranges", tmp_path / "model.onnx")
    assert outcome.exit_code == 0
    assert outcome.stderr.startswith("warning: onnxruntime and onnxruntime-gpu are installed")
    assert commands(outcome.stderr) == [
        [*PIP, "uninstall", "-y", "onnxruntime"],
        [*PIP, "install", "--force-reinstall", "--no-deps", "onnxruntime-gpu==1.30.0"],
    ]


def test_python_is_warned_too_and_a_build_that_is_too_old_is_upgraded(install):
    install("onnxruntime", installer="uv")
    install("onnxruntime_directml", "1.9.0")
    with pytest.warns(MachineWarning) as warned:
        qanalyze.ranges(kit.dense())
    uninstall, reinstall = commands(warned[0].message)
    assert uninstall == ["uv", "pip", "uninstall", "--python", sys.executable, "onnxruntime"]
    assert reinstall[-1] == f"onnxruntime-directml{REQUIRED['onnxruntime'].specifier}"


@pytest.mark.filterwarnings("error")
def test_a_plug_in_is_not_another_build(install, tmp_path, monkeypatch):
    install("onnxruntime")
    install("onnxruntime_genai", module="onnxruntime_genai")
    monkeypatch.setattr(sys, "path", [str(tmp_path), tmp_path])
    assert [build.name for build in installation._installed_builds()] == ["onnxruntime"]


@pytest.mark.parametrize("has_gpu_build", [False, True])
def test_what_uninstalling_onnxruntime_leaves_is_an_error_with_the_fix(
    install, tmp_path, monkeypatch, has_gpu_build
):
    (tmp_path / "onnxruntime").mkdir()
    if has_gpu_build:
        install("onnxruntime_gpu")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        patch.delitem(sys.modules, "onnxruntime")
        with pytest.raises(MachineError) as raised:
            check_onnxruntime()
    wanted = ["--force-reinstall", "--no-deps", "onnxruntime-gpu==1.30.0"]
    assert commands(raised.value) == [
        [*PIP, "install", *(wanted if has_gpu_build else ["onnxruntime"])]
    ]


@pytest.mark.parametrize(
    ("system", "machine", "has_a_wheel"),
    [
        ("linux", "x86_64", True),
        ("darwin", "arm64", True),
        ("win32", "AMD64", True),
        ("linux", "aarch64", False),
        ("win32", "ARM64", False),
    ],
)
def test_constriction_is_required_where_it_has_a_wheel(system, machine, has_a_wheel):
    platform = {"sys_platform": system, "platform_machine": machine}
    assert REQUIRED["constriction"].marker.evaluate(platform) == has_a_wheel


def test_without_constriction_only_archives_are_refused(run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "constriction", None)
    monkeypatch.chdir(tmp_path)
    onnx.save(kit.dense(64), "model.onnx")
    compress = ["compress-weights", "model.onnx", "--quick", "--max-size", "40%", "-o"]
    assert run(*compress, "small.onnx").exit_code == 0
    assert run("decompress", "small.onnx", "-o", "float.onnx").exit_code == 0
    archive = ROOT / "tests/formats/archive_v2.qnz"
    for words in (
        [*compress, "a.qnz"],
        ["decompress", archive, "-o", "a.onnx"],
        ["stats", archive],
    ):
        outcome = run(*words)
        assert outcome.exit_code == 2
        assert outcome.stderr.startswith("error: a .qnz archive needs the package constriction")
    assert not list(tmp_path.glob("a.*"))
