import sys

import qanalyze
from examples import gradient_compression as example


def test_error_feedback_recovers_what_top_k_loses():
    whole = example.train("none", False, 60)
    plain, fed_back = (example.train("topk:ratio=0.01", way, 60) for way in (False, True))
    assert fed_back.bytes_a_step < whole.bytes_a_step / 50
    assert whole.undelivered == 0 < fed_back.undelivered < plain.undelivered / 2
    assert fed_back.loss - whole.loss < (plain.loss - whole.loss) / 2


def test_the_saved_steps_suit_the_codecs_command(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", "--steps", "2", "--save", str(tmp_path)])
    example.main()
    assert "with error feedback" in capsys.readouterr().out
    assert qanalyze.compare_codecs(tmp_path, codec="topk").steps == ["step_0.npz", "step_1.npz"]
