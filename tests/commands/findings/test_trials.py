"""Fixes that are tried: their figures are those of the model that they give."""

import pickle
import shlex
from functools import partial

import numpy as np
import onnx
import pytest

import qanalyze
from qanalyze.errors import OptionError
from tests import kit
from tests.commands.findings import planted

DEPTH, WIDTH = 8, 32
# The default would repair the planted faults, and leave no fix to try.
plain_stats_with_trials = partial(qanalyze.stats, plain=True)


def chain(heavy=None, depth=DEPTH):
    """Equal layers. One huge weight in each channel of the `heavy` one ruins its 4-bit scale."""
    nodes, weights = [], {}
    for at in range(depth):
        weight = np.linalg.qr(kit.normal(WIDTH, WIDTH, seed=at))[0]
        weights[f"w{at}"] = weight + np.eye(WIDTH, dtype=np.float32) * 3 * (at == heavy)
        ends = "x" if at == 0 else f"h{at}", "y" if at == depth - 1 else f"h{at + 1}"
        nodes.append(kit.node("MatMul", f"{ends[0]} w{at}", ends[1], f"fc {at}"))
    return kit.model(nodes, {"x": ["n", WIDTH]}, "y", weights), {"x": kit.normal(64, WIDTH)}


def test_the_harm_of_a_node_is_that_of_a_model_with_only_it_quantized():
    model, data = chain(heavy=5)
    feed = {"x": data["x"][:16]}
    result = plain_stats_with_trials(model, feed, scheme="w4a8")
    names = [row.name for row in result.nodes]
    brute = {}
    for name in names:
        others = [other for other in names if other != name]
        alone = kit.quick_quantize(model, recipe=result.recipe, exclude=others).model
        brute[name] = kit.varying_qsnr(*(kit.tensors(m, feed, ["y"])["y"] for m in (model, alone)))
    assert result.findings[0].nodes[0] == min(brute, key=brute.get) == "fc 5"
    for row in result.nodes:
        assert row.harm_qsnr == pytest.approx(brute[row.name], abs=0.5)


def test_each_option_applies_itself_and_has_the_figures_that_it_states():
    model, data = chain(heavy=5)
    result = plain_stats_with_trials(model, data, scheme="w4a8", samples=16)
    finding = result.findings[0]
    assert finding.tried
    assert len(finding.options) >= 2
    assert finding.flags == finding.options[0].flags
    for at, option in enumerate(finding.options):
        after = finding.apply(at)
        assert option.qsnr == pytest.approx(after.verdict.qsnr, abs=0.01)
        assert option.qsnr > result.verdict.qsnr
        assert option.bytes_after == after.bytes_after
        assert f"{option.qsnr - result.verdict.qsnr:+.1f} dB" in finding.fix
    with pytest.raises(OptionError, match="no option 9"):
        finding.apply(9)
    with pytest.raises(OptionError, match="Run again with --"):
        pickle.loads(pickle.dumps(finding)).apply()


def test_the_printed_command_writes_the_model_that_it_promises(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, data, _ = planted.outlier_channel(sick=True)
    onnx.save(model, "my model.onnx")
    np.savez("it's.npz", **data)
    words = "stats", "my model.onnx", "--data", "it's.npz", "--plain"
    shown = run(*words, "--json", "before.json").stdout
    before = qanalyze.load_result("before.json")
    typed = shown[shown.index("qanalyze quantize") :].split("\n\n")[0].replace("\\\n", "")
    assert shlex.split(typed) == shlex.split(before.best_fix.command)
    assert run(*shlex.split(typed)[1:], "--json", "after.json").exit_code == 0
    after = qanalyze.load_result("after.json").verdict.qsnr
    assert before.verdict.qsnr + 6 < after == pytest.approx(before.best_fix.qsnr, abs=0.01)


def test_error_that_is_spread_gets_an_account_and_a_fix_for_the_whole_model():
    model, data = chain()
    result = plain_stats_with_trials(model, data, scheme="w4a8", samples=16)
    finding = result.findings[0]
    assert finding.cause == "spread-error"
    assert "from the weights" in finding.evidence
    assert finding.flags == ["--weight-bits", "8"]
    assert kit.output_qsnr(model, finding.apply().model, data) > result.output_qsnr + 10


@pytest.mark.parametrize("option", [{"quick": True}, {"shard": "1/1"}], ids=str)
def test_quick_advice_is_marked_as_untried(option):
    result = plain_stats_with_trials(*chain(heavy=5), scheme="w4a8", samples=16, **option)
    assert result.best_fix is None
    assert [(f.tried, f.options) for f in result.findings] == [(False, [])]
    assert "untried" in str(result)


def test_sensitivity_measures_the_worst_rows_and_marks_the_rest():
    model, data = kit.dense(8, 44), kit.normal(8, 8)
    quick, exact = (
        qanalyze.sensitivity(model, data, plain=True, exact=x).nodes for x in (False, True)
    )
    truth = {row.name: row for row in exact}
    assert not any(row.estimated for row in exact)
    assert not any(row.estimated for row in quick[:20])
    assert any(row.estimated for row in quick[20:])
    assert quick[0].name == exact[0].name
    for row in quick[:20]:
        assert row.output_qsnr == pytest.approx(truth[row.name].output_qsnr, abs=0.01)
