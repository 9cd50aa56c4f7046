"""What `tune` returns when its time runs out."""

import pytest

import qanalyze
from qanalyze.algorithms.trials import OutOfTimeError
from qanalyze.search.precision.search import TuningSearch
from tests import kit

ROWS = kit.normal(16, 16)
LIMITED = {"plain": True, "minimize": "cost", "time_limit": 600}


@pytest.fixture(autouse=True)
def no_time_for_the_careful_search(monkeypatch):
    def out_of_time(self):
        raise OutOfTimeError

    monkeypatch.setattr(TuningSearch, "_search", out_of_time)


def test_wider_weights_are_tried_before_float_ones():
    result = qanalyze.tune(kit.dense(16, 3), ROWS, min_output_qsnr=60, **LIMITED)
    assert result.target_met
    assert not any(change.detail == "float" for change in result.changes)


def test_the_first_changes_never_give_the_float_model():
    # The Sigmoid is the quietest node, but with only it quantized no layer would be.
    nodes = [
        kit.node("MatMul", "x w", "h"),
        kit.node("MatMul", "h v", "g"),
        kit.node("Neg", "x", "other"),
        kit.node("Sigmoid", "other", "gate"),
        kit.node("Mul", "gate tiny", "small"),
        kit.node("Add", "g small", "y"),
    ]
    weights = {"w": kit.normal(16, 16), "v": kit.normal(16, 16, seed=1), "tiny": ROWS[0] / 1e6}
    model = kit.model(nodes, {"x": ["n", 16]}, "y", weights)
    options = {"ops": "MatMul,Sigmoid", "allow": "int8,float", **LIMITED}
    result = qanalyze.tune(model, ROWS, min_output_qsnr=90, **options)
    assert result.stopped == "time limit"
    assert result.trials[0].output_qsnr < result.output_qsnr < 90
    assert result.cost < result.cost_float
