import itertools
import json
from functools import partial

import numpy as np
import onnx
import pytest

import qanalyze
from qanalyze.algorithms.trials import RecipeTrials
from qanalyze.errors import OptionError
from qanalyze.recipes.formats import Format
from qanalyze.recipes.recipe import Override, Recipe
from tests import kit
from tests.commands.sensitivity import graphs
from tests.kit import node, normal, plain_quantize, quick_compare, quick_quantize, quick_stats
from tests.matching import tools

# The search must find each repair itself, so it starts from a model that has none.
plain_tune = partial(qanalyze.tune, plain=True)


def tuned(model, data, above, **options):
    """Tune to `above` dB over the start, and check what every result promises."""
    common = {
        k: v for k, v in options.items() if k in ("scheme", "recipe", "output", "exclude", "calib")
    }
    start = plain_quantize(model, data, **common)
    target = min(start.output_qsnr, start.verdict.qsnr) + above
    result = plain_tune(model, data, min_output_qsnr=target, **options)
    held_out = result.held_out
    assert result.target_met
    assert result.search.qsnr_optimized >= target
    assert min(result.search.output_qsnr, held_out.output_qsnr, held_out.qsnr_optimized) >= target
    again = quick_quantize(model, recipe=json.loads(result.to_json())["recipe"])
    assert again.model.SerializeToString() == result.model.SerializeToString()
    assert result.bytes_after == result.model.ByteSize()
    assert result.cost_start <= result.cost < result.cost_float
    return result


def actions(result):
    return {(change.action, change.name) for change in result.changes}


def stored_types(proto):
    return {array.dtype.name for array in kit.stored(proto).values()}


@pytest.mark.parametrize("name", kit.SAMPLE_NAMES)
def test_meets_a_target_on_the_samples(samples, name):
    model, data = kit.sample(samples, name, 12)
    result = tuned(model, data, 4)
    onnx.checker.check_model(result.model, full_check=True)
    held_out = {key: array[kit.held_out(len(array))] for key, array in data.items()}
    searched = {key: array[~kit.held_out(len(array))] for key, array in data.items()}
    for part, quality in ((held_out, result.held_out), (searched, result.search)):
        for optimized, found in ((False, quality.output_qsnr), (True, quality.qsnr_optimized)):
            wanted = kit.output_qsnr(model, result.model, part, "logits", optimized)
            assert kit.same_db(found, wanted)
    kept = [step for step in result.steps if step.kept]
    assert kit.same_db(kept[-1].output_qsnr, result.search.output_qsnr)
    assert sum(step.gain or 0 for step in kept) == pytest.approx(
        kept[-1].output_qsnr - kept[0].output_qsnr
    )
    if name != "transformer":
        kit.check_rows(model, quick_stats(model, held_out, recipe=result.recipe), held_out)


@pytest.mark.parametrize("kind", graphs.KINDS)
def test_meets_a_target_on_other_kinds_of_model(kind):
    result = tuned(graphs.KINDS[kind](), graphs.data_for(kind), 4)
    if kind == "shared_weight":
        assert sum(array.ndim == 2 for array in kit.stored(result.model).values()) == 2


@pytest.mark.parametrize("scheme", ["w4a8", "w4", "int8-per-tensor", "dynamic", "fp8-e4m3"])
def test_starts_from_any_scheme(scheme):
    tuned(kit.dense(depth=3), graphs.rows(), 4, scheme=scheme)


def test_starts_from_its_own_recipe_and_from_one_that_compare_exported(samples):
    model, data = kit.sample(samples, "mlp", 16)
    first = tuned(
        model, data, 4, recipe=quick_compare(model, tools.peer("mlp", "qdq"), data).recipe
    )
    assert tuned(model, data, 6, recipe=first.recipe).cost >= first.cost


def test_smoothing_repairs_an_outlier_channel_at_no_cost():
    result = tuned(graphs.outlier_channel(), graphs.rows(64), 20)
    assert ("smooth", "fc1") in actions(result)
    assert result.cost == result.cost_start == 3 * 16 * 16 * 8 * 8
    assert [(row.formats, row.share) for row in result.mix] == [("int8 x int8", 1)]


def unequal_layers():
    gains = np.geomspace(0.1, 10, 16, dtype=np.float32)
    weights = {"w0": graphs.weight(0) * gains, "w1": graphs.weight(1) / gains[:, None]}
    nodes = [
        node("Gemm", "x w0", "h", "fc0"),
        node("Relu", "h", "r"),
        node("Gemm", "r w1", "y", "fc1"),
    ]
    return kit.model(nodes, {"x": ["n", 16]}, "y", weights)


def test_equalization_repairs_unequal_layers_without_a_new_node():
    result = tuned(unequal_layers(), graphs.rows(64), 15, scheme="int8-per-tensor", allow="int8")
    assert ("equalize", "fc1") in actions(result)
    assert "Mul" not in kit.op_types(result.model)


def test_a_judged_tensor_is_never_rescaled():
    result = tuned(unequal_layers(), graphs.rows(), 6, output=["r", "y"])
    assert ("equalize", "fc1") not in actions(result)


def test_bias_correction_removes_the_mean_error():
    model, data = kit.dense(), {"x": 1 + normal(32, 16, scale=0.05)}
    result = plain_tune(model, data, min_output_qsnr=15, scheme="w4", allow="w4")
    assert result.target_met
    assert ("correct", "fc0") in actions(result)
    error = np.subtract(*(kit.tensors(side, data, ["y"])["y"] for side in (model, result.model)))
    assert np.abs(error.mean(axis=0)).max() < error.std()


def test_a_calibrator_clips_what_the_output_ignores():
    data = {"x": normal(16, 2048, seed=1)}
    data["x"][0, 0] = 300
    weights = {
        "w": normal(1, 1)[:, None] * np.ones((4, 1, 1), np.float32),
        "shape": np.array([-1, 1, 2048]),
    }
    nodes = [node("Reshape", "x shape", "r"), node("Conv", "r w", "h"), node("Tanh", "h", "y")]
    result = tuned(kit.model(nodes, {"x": ["n", 2048]}, "y", weights), data, 15, allow="int8")
    assert ("calibrate", "r") in actions(result)


def test_raising_finds_the_cheapest_mix_that_brute_force_finds():
    widths = [16, 48, 8, 4]
    weights = {f"w{i}": graphs.weight(i, *widths[i : i + 2]) for i in range(3)}
    model, data = graphs.chain(**weights), graphs.rows(32)
    result = tuned(model, data, 4, allow="int16", calib=data)
    target, costs = result.settings["min_output_qsnr"], []
    formats = [(w, a) for w in (8, 16) for a in (8, 16)]
    mixes = {
        mix: sum(widths[i] * widths[i + 1] * w * a for i, (w, a) in enumerate(mix))
        for mix in itertools.product(formats, repeat=3)
    }
    for mix in (mix for mix, cost in mixes.items() if cost < result.cost):
        overrides = {
            f"fc{i}": Override(None, Format("int", w, True, "channel"), Format(bits=a))
            for i, (w, a) in enumerate(mix)
        }
        recipe = Recipe(node_overrides=overrides)
        costs.append(quick_quantize(model, calib=data, recipe=recipe).output_qsnr)
    assert result.cost in mixes.values()
    assert max(costs, default=0) < target + 0.3


@pytest.mark.parametrize(
    ("allow", "absent"), [("float", "uint16"), ("fp16", "uint16"), ("int16", "float16")]
)
def test_uses_only_what_is_allowed(allow, absent):
    result = tuned(graphs.chain(), graphs.rows(), 5, allow=allow)
    assert absent not in stored_types(result.model)
    assert {part for row in result.mix for part in row.formats.split(" x ")} <= {"int8", allow}


def test_minimizing_size_raises_activations_before_weights():
    model, data = graphs.chain(), graphs.rows(64)
    by_size, by_cost = (tuned(model, data, 3, minimize=what) for what in ("size", "cost"))
    assert by_size.trials[-1].weight_bytes == by_size.trials[0].weight_bytes
    assert by_cost.cost <= by_size.cost


@pytest.mark.parametrize("allow", ["w8a16", "w8"])
def test_wide_activations_survive_the_optimiser(allow):
    result = tuned(graphs.chain(), graphs.rows(32), 1, allow=allow)
    assert result.cost > result.cost_start
    assert kit.same_db(result.held_out.qsnr_optimized, result.held_out.output_qsnr, 0.05)


def test_clipping_that_only_held_out_samples_show_is_cured_where_it_happens():
    data = graphs.rows(32)
    data["x"][3, 0] = 1.8 * data["x"].max()
    result = plain_tune(graphs.chain(6), data, min_output_qsnr=30)
    assert result.trials[0].met
    assert result.target_met
    assert ("raise", "fc0") in actions(result)
    assert result.cost < 1.5 * result.cost_start
    assert any("took part in the search" in note for note in result.notes)


@pytest.mark.parametrize(
    ("options", "start"),
    [
        ({"scheme": "int8-per-tensor", "allow": "int8-per-tensor,int8"}, "int8"),
        ({"allow": "w4,w4a8,int8", "minimize": "size"}, "w4a8"),
        ({"allow": "fp16"}, "int8"),
    ],
)
def test_starts_from_the_cheapest_scheme_allowed_and_says_so(options, start):
    result = plain_tune(unequal_layers(), graphs.rows(), min_output_qsnr=0, **options)
    assert result.recipe.scheme == result.settings["scheme"] == start
    assert any("--allow" in note for note in result.notes)


def test_float_activations_are_the_last_resort_against_clipping():
    data = graphs.rows(4)
    data["x"][3] *= 10
    result = plain_tune(graphs.chain(1), data, min_output_qsnr=50)
    assert result.target_met
    assert [row.formats for row in result.mix] == ["int16 x float"]


def test_an_excluded_node_stays_in_float():
    result = tuned(graphs.chain(), graphs.rows(), 5, exclude="fc1")
    np.testing.assert_array_equal(kit.stored(result.model)["w1"], graphs.weight(1))


def test_a_start_that_meets_the_target_is_left_alone():
    result = tuned(graphs.chain(), graphs.rows(), -20)
    assert (result.changes, len(result.trials)) == ([], 1)


def test_a_cosine_is_a_target():
    model, data = graphs.chain(), graphs.rows()
    result = plain_tune(model, data, min_cos=0.99999)
    x, y = (kit.flat(kit.tensors(side, data, ["y"])["y"]) for side in (model, result.model))
    assert result.target_met
    assert (
        x @ y / np.linalg.norm(x) / np.linalg.norm(y)
        >= 0.99999
        > 1 - 10 ** (-result.steps[0].output_qsnr / 10) / 2
    )


def test_a_drop_in_accuracy_is_a_target(samples):
    model, data = kit.sample(samples, "mlp", 40, "test")
    labels = np.load(samples / "digits_test_labels.npy")[:40]
    result = plain_tune(model, data, max_drop=0, labels=labels, activation_bits=2, weight_bits=2)
    right = [
        np.sum(np.concatenate(kit.tensors(side, data, ["logits"])["logits"]).argmax(1) == labels)
        for side in (model, result.model)
    ]
    assert not result.trials[0].met
    assert result.target_met
    assert right[1] >= right[0]


@pytest.mark.parametrize("allow", ["int8", "int16", None])
def test_an_unreachable_target_gives_the_best_quantized_model(allow):
    result = plain_tune(graphs.chain(), graphs.rows(), min_output_qsnr=300, allow=allow)
    assert not result.target_met
    assert kit.same_db(result.search.output_qsnr, max(t.output_qsnr for t in result.trials))
    assert "DequantizeLinear" in kit.op_types(result.model)


def test_a_time_limit_keeps_the_best_so_far():
    result = plain_tune(graphs.chain(), graphs.rows(), min_output_qsnr=60, time_limit=1e-9)
    assert (result.stopped, result.target_met, result.changes) == ("time limit", False, [])


def test_under_a_time_limit_the_first_change_is_the_most_promising():
    model, data = graphs.chain(), graphs.rows()
    result = plain_tune(model, data, min_output_qsnr=60, time_limit=600)
    start, *later = result.trials
    assert later[0].action == "raise"
    assert later[0].output_qsnr > start.output_qsnr + 3
    assert kit.output_qsnr(model, result.model, data) > 57


@pytest.mark.parametrize("after", [1, 2, 3])
def test_an_interrupt_keeps_the_best_so_far(monkeypatch, after):
    def check(self):
        if len(self.tried) == after and not stops:
            stops.append(after)
            raise KeyboardInterrupt

    stops, model = [], graphs.outlier_channel()
    monkeypatch.setattr(
        RecipeTrials, "check", lambda self: hasattr(self, "spare_trials") and check(self)
    )
    result = plain_tune(model, graphs.rows(), min_output_qsnr=300)
    assert result.stopped == "interrupted"
    assert kit.same_db(result.search.output_qsnr, max(t.output_qsnr for t in result.trials))
    assert quick_quantize(model, recipe=result.recipe).model == result.model


def test_nothing_to_quantize_and_nothing_to_hold_out_are_said():
    result = plain_tune(graphs.nothing(), graphs.rows(1), min_output_qsnr=30)
    assert (result.target_met, result.held_out, result.cost) == (True, None, 0)
    assert "nothing to quantize" in str(result)
    assert any("nothing was held out" in note for note in result.notes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_output_qsnr": float("inf")}, "finite QSNR"),
        ({"min_cos": 99}, "--min-cos is below 1"),
        ({"max_drop": -1}, "--max-drop is -1"),
        ({"min_cos": 0.9, "allow": "int16,int32"}, "--allow has no 'int32'"),
        ({"min_cos": 0.9, "minimize": "time"}, "cost or size"),
        ({"min_cos": 0.9, "time_limit": 0}, "--time-limit"),
        ({"min_cos": 0.9, "metric": "top1"}, "is for --max-drop"),
    ],
)
def test_bad_options_name_the_fix(options, message):
    with pytest.raises(OptionError, match=message):
        plain_tune(graphs.chain(), graphs.rows(), **options)


@pytest.mark.parametrize(("target", "code"), [(45, 0), (300, 1)])
def test_the_command_writes_a_model_and_its_recipe(run, tmp_path, monkeypatch, target, code):
    monkeypatch.chdir(tmp_path)
    onnx.save(graphs.chain(), "model.onnx")
    np.savez("data.npz", **graphs.rows())
    done = run(
        "tune",
        "--plain",
        "--data",
        "data.npz",
        "--min-output-qsnr",
        target,
        "-o",
        "a.onnx",
        "--json",
        "a.json",
    )
    assert done.exit_code == code
    assert ("misses" if code else "meets") in done.stdout
    assert run("show", "a.json").stdout == done.stdout
    assert run("quantize", "model.onnx", "--recipe", "a.recipe.json", "-o", "b.onnx").exit_code == 0
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()


def test_a_result_of_schema_1_still_loads(samples):
    result = qanalyze.load_result(samples.parent / "tests/formats/tune_result_v1.json")
    assert result.target_met
    assert "raise precision" in str(result)
