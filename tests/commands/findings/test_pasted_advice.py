"""Printed commands must run, and give their model, whatever the model and the data come from."""

import json
import shlex
from pathlib import Path

import onnx
import onnxruntime as ort
import pytest

import qanalyze
from qanalyze.commands.common.fix_trials import edited_arguments
from qanalyze.context.model import ModelContext
from qanalyze.errors import OptionError
from qanalyze.findings.alternatives import whole_alternatives
from qanalyze.recipes.schemes import SCHEMES
from qanalyze.recipes.targets import CPU, load_target
from qanalyze.results.findings import RecipeEdit
from tests import kit
from tests.commands.findings.test_advice import as_pasted, saved
from tests.several import translator

ROWS = {"x": kit.normal(16, 16)}
CLIPPED = {"plain": True, "calibrator": "percentile", "percentile": 60}


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_on_random_inputs_no_command_is_printed_that_would_be_refused():
    model, _ = saved(kit.dense(16), ROWS)
    result = qanalyze.stats(model, quick=True, **CLIPPED)
    fixes = [each for finding in result.findings for each in finding.suggestions if each.flags]
    assert fixes
    assert all(each.args is None and "--data" in each.text for each in fixes)


def test_a_recipe_for_a_target_of_ones_own_gets_commands_that_a_loaded_result_repeats():
    _, data = saved(kit.dense(16), ROWS)
    model = Path("model.onnx").rename("-model.onnx")
    Path("npu.json").write_text(json.dumps({"name": "npu", "like": "full-int8"}))
    made = qanalyze.quantize(model, data, target="npu.json", quick=True, **CLIPPED)
    made.recipe.save("recipe.json")
    qanalyze.stats(model, data, recipe="recipe.json").to_json("result.json")
    with pytest.raises(OptionError) as error:
        qanalyze.load_result("result.json").best_fix.apply()
    typed = shlex.split(str(error.value).split("`")[1])
    assert load_target(typed[typed.index("--target") + 1]) == made.recipe.target
    assert typed[-2:] == ["-o", "./-model_quantized.onnx"]


def test_three_flags_are_listed_with_commas():
    first, *_ = whole_alternatives(CLIPPED, SCHEMES["int8"], CPU)
    assert first.advice == "leave out --plain, --calibrator and --percentile"


def test_an_encoder_decoder_that_falls_short_ends_with_commands_for_the_whole_folder():
    translator.write(Path("folder"))
    Path("texts.txt").write_text("\n".join(translator.texts(8)))
    options = {"scheme": "w8", "weight_bits": 2, "plain": True, "quick": True}
    whole = ["folder", "--data", "texts.txt"]
    made = qanalyze.quantize("folder", "texts.txt", **options)
    assert as_pasted(str(made), "qanalyze stats f")[:4] == ["stats", *whole]
    last = qanalyze.stats("folder", "texts.txt", **options).suggestions[-1]
    assert last.args == ["quantize", *whole, "--scheme", "w8", "-o", "folder_quantized"]


def test_the_commands_for_a_recording_name_it_and_leave_no_scheme_open():
    for name, depth in (("a.onnx", 1), ("b.onnx", 2)):
        onnx.save(kit.dense(16, depth), name)
    with qanalyze.record() as recorded:
        for session in map(ort.InferenceSession, ("a.onnx", "b.onnx")):
            for x in kit.normal(8, 1, 16):
                session.run(None, {"x": x})
    recorded.save("recording")
    options = {"weight_bits": 2, "plain": True, "quick": True}
    (pointer,) = qanalyze.quantize("recording", **options).suggestions
    assert pointer.args == ["stats", "recording", "--weight-bits", "2", "--plain"]
    default = RecipeEdit(without=("plain",))
    args = edited_arguments(ModelContext("recording/a.onnx"), {"plain": True}, default)
    assert args == ["quantize", "recording/a.onnx", "--scheme", "int8"]
