"""`tune` from the default model, by latency. Made-up times keep the outcomes certain."""

from contextlib import nullcontext

import numpy as np
import pytest
from matplotlib.figure import Figure

import qanalyze
from qanalyze.evaluate.latency import Stopwatch
from qanalyze.progress import listening
from qanalyze.search.precision import estimates
from qanalyze.search.precision.levels import START
from qanalyze.steps import GPTQ
from tests import kit
from tests.algorithms.test_default import block, tokens
from tests.kit import node, normal, quick_quantize

DATA = {"x": normal(48, 8, 32)}


def twins():
    """Two equal products side by side, so that raising either gains the same."""
    weights = {"a": normal(32, 32), "b": normal(32, 32, seed=1)}
    nodes = [node("Neg", "x", "z"), node("MatMul", "x a", "p"), node("MatMul", "z b", "q")]
    return kit.model([*nodes, node("Add", "p q", "y")], {"x": ["n", 8, 32]}, "y", weights)


def speed(monkeypatch, of_integers):
    """A model with any activation quantizer has this speed, and one without has float's."""

    def speedup(self, model, **_):
        return of_integers if any("Quantize" in item.op_type for item in model.graph) else 1.0

    monkeypatch.setattr(Stopwatch, "speedup", speedup)


@pytest.mark.parametrize("slow", ["n_p", "n_q"])
def test_it_raises_the_node_that_costs_least_time(monkeypatch, slow):
    def times(tuning, recipe, wanted):
        return {
            (unit.name, level): 1.0 if level == START else 9.0 if unit.name == slow else 1.5
            for unit, levels in wanted
            for level in (START, *levels)
        }

    monkeypatch.setattr(estimates, "node_times", times)
    speed(monkeypatch, 2.0)
    target = quick_quantize(twins(), DATA).verdict.qsnr + 1
    result = qanalyze.tune(twins(), DATA, min_output_qsnr=target)
    assert result.target_met
    assert {c.name for c in result.changes if c.action == "raise"} == {"n_p", "n_q"} - {slow}
    other = {"x": normal(48, 8, 32, seed=5)}
    assert kit.output_qsnr(twins(), result.model, other, optimized=True) > target - 1
    assert quick_quantize(twins(), recipe=result.recipe).model == result.model
    assert (result.verdict.speedup, result.float_is_fastest) == (2.0, False)
    assert [point.bytes for point in result.curve if point.chosen] == [result.bytes_after]
    assert not all(point.met for point in result.curve)
    assert "Trade-off" in str(result)
    assert result.plot("curve", ax=Figure().add_subplot()).get_xlabel()


def test_every_level_is_timed_in_the_runtime(monkeypatch):
    speed(monkeypatch, 2.0)
    found, measure = {}, estimates.node_times
    monkeypatch.setattr(estimates, "node_times", lambda *a: found.update(measure(*a)) or found)
    assert qanalyze.tune(twins(), DATA, min_output_qsnr=50).target_met
    formats = {
        (level.activations.label, level.activations.dynamic) for _, level in found if level != START
    }
    assert formats == {("int8", True), ("int16", False), ("float", False)}
    assert all(0 < seconds < np.inf for seconds in found.values())


def test_a_dynamic_range_is_chosen_where_samples_differ_in_size(monkeypatch):
    def times(tuning, recipe, wanted):
        forms = ((unit.name, level) for unit, levels in wanted for level in (START, *levels))
        return {(n, x): 1 if x == START or x.activations.dynamic else 9 for n, x in forms}

    monkeypatch.setattr(estimates, "node_times", times)
    speed(monkeypatch, 2.0)
    nodes = [node("MatMul", "x w", "h"), node("LpNormalization", "h", "y")]
    model = kit.model(nodes, {"x": ["n", 8, 32]}, "y", {"w": normal(32, 32)})
    data = {"x": DATA["x"] * np.resize(np.float32([1, 1, 8]), (48, 1, 1))}
    result = qanalyze.tune(model, data, min_output_qsnr=34)
    assert result.target_met
    assert "DynamicQuantizeLinear" in kit.op_types(result.model)


@pytest.mark.parametrize("options", [{}, {"min_output_qsnr": 60}], ids=str)
def test_where_integers_gain_no_time_only_the_weights_are_quantized(monkeypatch, options):
    speed(monkeypatch, 0.8)
    result = qanalyze.tune(block(), tokens(32), **options)
    assert (result.target_met, result.float_is_fastest) == (True, True)
    assert "QuantizeLinear" not in kit.op_types(result.model)
    assert result.bytes_after < result.bytes_before
    assert "float is the fastest" in " ".join(str(result).split())
    kept = qanalyze.tune(block(), tokens(32), allow="int16", **options)
    assert "QuantizeLinear" in kit.op_types(kept.model)


def test_without_a_target_it_aims_for_a_good_verdict():
    options = {"weight_bits": 3}
    assert quick_quantize(twins(), DATA, **options).verdict.grade == "degraded"
    result = qanalyze.tune(twins(), DATA, **options)
    assert (result.target_met, result.verdict.grade, result.verdict.unseen) == (True, "good", True)
    assert "a good verdict" in " ".join(str(result).split())


def test_a_default_that_meets_the_target_is_what_quantize_writes(monkeypatch):
    speed(monkeypatch, 2.0)
    assert qanalyze.tune(block(), tokens(32)).model == quick_quantize(block(), tokens(32)).model


@pytest.mark.parametrize("minimize", ["cost", "size"])
def test_the_other_objectives_start_from_the_repairs_too(minimize):
    result = qanalyze.tune(block(), tokens(32), min_output_qsnr=45, minimize=minimize)
    assert result.target_met
    assert {"smooth", "round", "raise"} <= {step.action for step in result.steps}


def test_an_interrupt_or_the_limit_gives_the_best_so_far(monkeypatch):
    speed(monkeypatch, 2.0)
    late = qanalyze.tune(block(), tokens(32), min_output_qsnr=60, time_limit=1e-6)

    def interrupt(self, state):
        raise KeyboardInterrupt

    monkeypatch.setattr(GPTQ, "propose", interrupt)
    result = qanalyze.tune(block(), tokens(32), min_output_qsnr=60)
    assert (late.stopped, result.stopped) == ("time limit", "interrupted")
    early, smoothed = (kit.output_qsnr(block(), r.model, tokens(8, 1)) for r in (late, result))
    assert smoothed > early + 5
    with pytest.raises(KeyboardInterrupt):
        quick_quantize(block(), tokens(32))


def test_progress_tells_the_best_so_far(monkeypatch):
    speed(monkeypatch, 2.0)
    labels = []
    with listening(lambda label, total: labels.append(label) or nullcontext(lambda: None)):
        qanalyze.tune(twins(), DATA, min_output_qsnr=50)
    assert any(label.endswith(" dB so far)") for label in labels)
    assert any(label.endswith("(target met)") for label in labels)
