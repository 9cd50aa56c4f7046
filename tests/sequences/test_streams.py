"""`--state`, against loops in plain onnxruntime."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import qanalyze
from qanalyze.context.model import ModelContext
from qanalyze.errors import QAnalyzeError
from sample_models.sequences import WIDTH
from tests import kit
from tests.kit import node, normal, quick_compare, quick_quantize, quick_stats

STATE = {"state": "state=state_out"}


def recordings(detector):
    return [np.load(file) for file in sorted(detector.with_name("streams").iterdir())]


def streamed(source, streams, name):
    """A tensor at each step of each stream, while the model carries its own state."""
    session, found = kit.session(source, [name], optimized=True), []
    for frames in streams:
        state, values = np.zeros((1, 1, WIDTH), np.float32), []
        for frame in frames:
            value, state = session.run([name, "state_out"], {"frame": frame[None], "state": state})
            values.append(value)
        found.append(np.array(values))
    return found


def test_each_model_carries_its_own_state_and_each_file_starts_anew(detector):
    streams = recordings(detector)
    result = quick_stats(detector, detector.with_name("streams"), scheme="w4a8", **STATE)
    x, y = (streamed(model, streams, "logit") for model in (detector, result.model))
    fitted = ModelContext(detector, streams, STATE).fit.sample_positions
    starts = np.cumsum([0, *map(len, streams[:-1])])
    held = np.flatnonzero(~np.isin(starts, fitted))
    verdict = result.verdict
    assert (verdict.streams, verdict.samples) == (2, sum(len(streams[at]) for at in held))
    unseen = (np.concatenate([side[at] for at in held]) for side in (x, y))
    assert kit.same_db(verdict.qsnr, kit.varying_qsnr(*unseen, np.concatenate(x)), 0.2)
    late = kit.qsnr(*([side[at][20] for at in held] for side in (x, y)))
    assert kit.same_db(verdict.drift[20].qsnr, late, 0.05)
    states = (streamed(model, streams, "state_out") for model in (detector, result.model))
    assert kit.same_db(result.outputs[1].qsnr_optimized, kit.qsnr(*states), 0.05)
    assert kit.same_db(result["score"].qsnr, kit.qsnr(x, y), 0.5)
    assert not verdict.zero_inputs
    assert result.plot("drift", ax=Figure().add_subplot()).get_lines()


def test_an_error_that_only_builds_up_is_seen():
    """The pole 0.98 rounds to 1, so the quantized sum never decays."""
    weight = np.eye(4, dtype=np.float32) * 0.98
    weight[0, 0] = 1
    nodes = [node("MatMul", "s w", "kept"), node("Add", "kept x", "next"), node("Neg", "next", "y")]
    source = kit.model(nodes, {"x": [1, 4], "s": [1, 4]}, "y next", {"w": weight})
    recipe = {
        "version": 1,
        "scheme": {"weights": {"bits": 4, "symmetric": True}, "activations": {"type": "float"}},
    }
    frames = normal(200, 4) + 1
    verdict = quick_quantize(source, frames, recipe=recipe, state={"s": "next"}).verdict
    assert verdict.drift[0].qsnr > 25 > 5 > verdict.drift[-1].qsnr
    assert verdict.grade == "broken"


def test_a_single_stream_runs_whole_and_is_judged_on_stretches_that_set_no_range(detector):
    frames = np.concatenate(recordings(detector)[:3])[:64]
    result = quick_quantize(detector, frames, **STATE)
    (x,), (y,) = (streamed(model, [frames], "logit") for model in (detector, result.model))
    held = np.repeat(kit.held_out(16), 4)
    assert (result.verdict.samples, result.verdict.unseen) == (16, True)
    assert kit.same_db(result.verdict.qsnr, kit.varying_qsnr(x[held], y[held], x), 0.05)


def test_every_form_gives_the_same_feeds(detector):
    streams = recordings(detector)
    forms = [detector.with_name("streams"), streams, [[{"frame": f} for f in s] for s in streams]]
    first, *others = (list(ModelContext(detector, form, STATE).data) for form in forms)
    for other in others:
        assert [batch.step for batch in other] == [batch.step for batch in first]
        assert np.array_equal(other[-1].feed["state"], first[-1].feed["state"])
    steps = ModelContext(detector, [{"frame": f} for f in streams[0]], STATE | {"samples": 5}).data
    assert [batch.step.index for batch in steps] == [0, 1, 2, 3, 4]


def test_the_data_may_give_the_first_state(detector):
    start = normal(1, 1, WIDTH)
    data = ModelContext(detector, {"frame": recordings(detector)[0], "state": start}, STATE).data
    first, second, *_ = (batch.feed for batch in data)
    assert np.array_equal(first["state"], start)
    assert np.allclose(second["state"], kit.session(detector).run(["state_out"], first)[0])


def test_shards_merge_into_the_whole_verdict(detector):
    analyzer = qanalyze.Analyzer(detector, recordings(detector), plain=True, **STATE)
    whole = analyzer.stats(quick=True).verdict
    parts = qanalyze.merge([analyzer.stats(shard=(at, 3), quick=True) for at in (1, 2, 3)]).verdict
    assert (parts.qsnr, parts.streams) == (pytest.approx(whole.qsnr), whole.streams)
    assert [p.qsnr for p in parts.drift] == pytest.approx([p.qsnr for p in whole.drift])


def test_compare_and_tune_run_the_streams_too(detector):
    streams = recordings(detector)[:4]
    tuned = qanalyze.tune(detector, streams, min_output_qsnr=42, minimize="size", **STATE)
    assert tuned.target_met
    other = quick_quantize(detector, scheme="w4").model
    verdict = quick_compare(detector, other, streams, output="speech", **STATE).verdict
    sides = (streamed(model, streams, "speech") for model in (detector, other))
    assert kit.same_db(verdict.qsnr, kit.varying_qsnr(*map(np.concatenate, sides)), 0.2)
    x, y = (streamed(model, streams, "logit") for model in (detector, tuned.model))
    assert kit.qsnr(x[3], y[3]) >= 42


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ("state", "IN=OUT"),
        ("stat=state_out", "'stat', which is not an input. Did you mean 'state'"),
        ("state=out", "'out', which is not an output"),
        ("state=speech", "'speech' cannot feed 'state'"),
    ],
)
def test_a_wrong_state_is_named(detector, state, message):
    with pytest.raises(QAnalyzeError, match=message):
        quick_stats(detector, recordings(detector), state=state)
