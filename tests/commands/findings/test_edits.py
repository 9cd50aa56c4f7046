"""A fix is an edit of the recipe: its trial, `apply()` and its flags all give one model."""

import gc
import shlex
from collections import Counter

import numpy as np
import onnx
import pytest

import qanalyze
from qanalyze.calibration.ranges import TensorRange
from qanalyze.commands import stats
from qanalyze.commands.common import fix_trials
from qanalyze.results.findings import RecipeEdit
from tests import kit
from tests.commands.findings import planted
from tests.commands.findings.test_trials import chain

MODES = {
    "default": {"scheme": "w4a8"},
    "plain": {"scheme": "w4a8", "plain": True},
    "repair": {"scheme": "w4a8", "repair": "bias-correction"},
    "gptq": {"scheme": "w4a8", "plain": True, "rounding": "gptq"},
    "overridden": {"scheme": "w4a8", "widen": "fc 0", "float_activations": "fc 1"},
}


def short_chain():
    return chain(heavy=1, depth=3)


@pytest.fixture
def work(monkeypatch):
    """Counts each run of the repairs, and each batch that is added to a range."""
    counts = Counter()

    def count(owner, name, key):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: counts.update([key]) or real(*given))

    count(TensorRange, "update", "calibration")
    count(fix_trials, "repaired_recipe", "repairs")
    count(stats, "repaired_recipe", "repairs")
    return counts


def files(folder, model, data):
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "data.npz", **data)
    return folder / "model.onnx", folder / "data.npz"


def test_an_edit_adds_to_lists_and_replaces_single_values():
    edit = RecipeEdit(exclude=("a*",), weight_bits=8) | RecipeEdit(exclude=("b", "a*"))
    assert edit.flags == ["--weight-bits", "8", "--exclude", "a*", "--exclude", "b"]
    options = edit.applied_to({"exclude": "mine", "weight_bits": 4, "plain": True})
    assert options == {"exclude": ("mine", "a*", "b"), "weight_bits": 8, "plain": True}


@pytest.mark.parametrize("mode", ["default", "plain", "repair"])
def test_applying_a_tried_fix_calibrates_and_repairs_nothing(mode, work):
    result = qanalyze.stats(*short_chain(), samples=16, **MODES[mode])
    assert work["calibration"]
    assert work["repairs"]
    gc.collect()  # the cache of that call is gone
    work.clear()
    for at, option in enumerate(result.findings[0].options):
        assert result.findings[0].apply(at).verdict.qsnr == pytest.approx(option.qsnr, abs=0.01)
    assert result.best_fix.apply().verdict.qsnr == pytest.approx(result.best_fix.qsnr, abs=0.01)
    assert not work


def test_an_untried_fix_is_made_from_the_start(work):
    result = qanalyze.stats(*short_chain(), samples=16, quick=True, **MODES["plain"])
    work.clear()
    applied = result.findings[0].apply()
    assert work["repairs"] == 1
    assert result.findings[0].flags == ["--rounding", "gptq"]
    assert applied.model == qanalyze.quantize(*short_chain(), samples=16, **MODES["gptq"]).model


def test_only_a_fix_for_the_whole_model_runs_the_repairs_again(work, monkeypatch):
    edits, attempt = [], fix_trials.FixTrials.attempt
    monkeypatch.setattr(
        fix_trials.FixTrials, "attempt", lambda self, e: edits.append(e) or attempt(self, e)
    )
    qanalyze.stats(*short_chain(), samples=16, scheme="w4a8", rounding="nearest")
    # A wider activation needs a new range, as no repair has set one here.
    for_nodes = [edit for edit in edits if edit.is_for_nodes and not edit.widen]
    assert for_nodes
    assert work["repairs"] == 1 + len(edits) - len(for_nodes)


CASES = {mode: (short_chain(), options) for mode, options in MODES.items() if mode != "plain"} | {
    "plain outliers": (planted.outlier_token(sick=True)[:2], {"plain": True}),
    "cancellation": (planted.cancellation(sick=True)[:2], {"calibrator": "mse"}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_command_of_each_option_writes_the_very_model_that_was_tried(case, run, tmp_path):
    (model, data), options = files(tmp_path, *CASES[case][0]), CASES[case][1]
    result, out = qanalyze.stats(model, data, **options), tmp_path / "out.onnx"
    finding, saved = result.findings[0], tmp_path / "out.json"
    written = [(o.args, finding.apply(at)) for at, o in enumerate(finding.options)]
    if result.best_fix.args not in [typed for typed, _ in written]:
        written.append((shlex.split(result.best_fix.command)[1:-2], result.best_fix.apply()))
    for typed, applied in written:
        assert run(*typed, "-o", out, "--force", "--quick", "--json", saved).exit_code == 0
        assert qanalyze.load_result(saved).verdict.qsnr == pytest.approx(applied.verdict.qsnr)
        assert onnx.load(out).graph == applied.model.graph


def test_a_model_that_changed_since_the_trial_is_quantized_anew(tmp_path):
    model, data = short_chain()
    result = qanalyze.stats(*files(tmp_path, model, data), **MODES["default"])
    changed = chain(heavy=2, depth=3)[0]
    onnx.save(changed, tmp_path / "model.onnx")
    assert kit.output_qsnr(changed, result.best_fix.apply().model, data) > 5


def test_a_fix_of_another_tools_model_is_applied_from_its_trial(work):
    model, data, _ = planted.outlier_token(sick=True)
    result = qanalyze.compare(model, qanalyze.quantize(model, data, plain=True).model, data)
    work.clear()
    assert result.findings[0].apply().output_qsnr > result.output_qsnr + 6
    assert not work
