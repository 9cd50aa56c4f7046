"""What to do: whole alternatives beside the fixes for nodes, each as a command that runs."""

import subprocess
from dataclasses import replace

import numpy as np
import onnx
import pytest

import qanalyze
from qanalyze.findings.ranking import OptionRanking
from qanalyze.results.findings import FixOption
from qanalyze.results.verdict import Headline, Verdict
from qanalyze.shell import command_line
from tests import kit
from tests.commands.findings import planted
from tests.commands.findings.test_trials import chain


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(model, data):
    onnx.save(model, "model.onnx")
    np.savez("data.npz", **data)
    return "model.onnx", "data.npz"


def as_pasted(text, start="qanalyze quantize"):
    """The arguments that bash makes of the first command that a text prints."""
    typed = text[text.index(start) :].split("\n\n")[0]
    script = f"qanalyze() {{ printf '%s\\0' \"$@\"; }}\n{typed}"
    printed = subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout
    return printed.decode().split("\0")[:-1]


def test_every_alternative_has_the_verdict_of_the_command_that_it_names(run):
    result = qanalyze.stats(*saved(*chain(heavy=1, depth=2)), scheme="w4a8", plain=True)
    assert result.verdict.grade != "good"
    advice = {each.advice for each in result.alternatives}
    assert {"leave out --plain", "use the default int8 model", "quantize only the weights"} < advice
    for each in result.alternatives:
        assert "--plain" not in each.args
        assert run(*each.args, "-o", "out.onnx", "--quick", "--json", "out.json").exit_code == 0
        made = qanalyze.load_result("out.json")
        assert made.verdict.headline == each.verdict.headline
        assert made.bytes_after == each.bytes_after
    assert result.best_fix.verdict.grade == "good"
    assert as_pasted(str(result)) == [*result.best_fix.args, "-o", "model_quantized.onnx"]


def test_compare_advises_a_command_that_replaces_no_file():
    model, data = saved(*chain(heavy=1, depth=2))
    other = qanalyze.quantize(model, data, scheme="w4a8", plain=True, quick=True)
    other.save("model_quantized.onnx", force=True)
    result = qanalyze.compare(model, "model_quantized.onnx", data)
    assert result.best_fix.args[:4] == ["quantize", model, "--data", data]
    assert as_pasted(str(result))[-1] == "model_quantized_2.onnx"
    assert result.best_fix.apply().verdict.qsnr == pytest.approx(result.best_fix.qsnr)
    (line,) = [line for line in result.findings[0].fix.split("\n") if "simulation" in line]
    assert "nodes_to_exclude=" in line
    assert "fast" not in line


def test_a_large_model_does_not_rule_out_what_was_not_tried(monkeypatch):
    monkeypatch.setattr("qanalyze.graph.weights._LARGE_MODEL_ELEMENTS", -1)
    nodes = [kit.node("Add", "small large", "both"), kit.node("Sub", "both large", "y")]
    model = kit.model(nodes, {"small": [1, 32], "large": [1, 32]}, "y")
    data = {"small": kit.normal(16, 32), "large": 1e6 * kit.normal(16, 32, seed=1)}
    result = qanalyze.stats(*saved(model, data), target="qnn", plain=True)
    assert result.suggestions[0].text.startswith("Nothing that was tried gains")
    assert "untried" in result.other_suggestions[-1].text


def test_without_any_gain_it_points_to_tune():
    nodes = [kit.node("Add", "small large", "both"), kit.node("Sub", "both large", "y")]
    model = kit.model(nodes, {"small": ["n", 32], "large": ["n", 32]}, "y")
    data = {"small": kit.normal(16, 32), "large": 1000 * kit.normal(16, 32, seed=1)}
    result = qanalyze.stats(*saved(model, data), target="full-int8")
    assert result.verdict.grade == "broken"
    assert result.best_fix is None
    assert result.suggestions[0].text.startswith("No other way")
    typed = as_pasted(str(result), "qanalyze tune")
    assert typed[:4] == ["tune", "model.onnx", "--data", "data.npz"]


@pytest.mark.parametrize("name", ["a\tb", "a\nb'\\", "-a  b", "$(x) `y` *", "é\u200b7\x1b[0m"])
def test_a_word_survives_being_printed_and_pasted(name):
    line = command_line(["qanalyze", "quantize", name])
    assert line.isprintable()
    assert as_pasted(line) == ["quantize", name]


@pytest.mark.parametrize("name", ["fc\t1\n", "fc\0[1]"])
def test_the_fix_for_a_node_of_any_name_runs_as_pasted(name, run):
    model, data, _ = planted.outlier_token(sick=True)
    model.graph.node[0].name = name
    result = qanalyze.stats(*saved(model, data), plain=True, quick=True)
    shown = str(result)
    typed = as_pasted(shown[: shown.index(".onnx\n") + len(".onnx")])
    assert "--exclude" in typed
    assert run(*typed, "--quick", "--force", "--json", "out.json").exit_code == 0
    assert name not in qanalyze.load_result("out.json").quantized


def test_quantize_ends_with_the_stats_command_only_if_the_model_falls_short():
    model, data = saved(*chain(heavy=1, depth=2))
    poor = str(qanalyze.quantize(model, data, scheme="w4a8", plain=True, quick=True))
    wanted = ["stats", model, "--data", data, "--scheme", "w4a8", "--plain"]
    assert poor.splitlines()[-1].split() == ["qanalyze", *wanted]
    assert "eights" not in poor
    assert qanalyze.quantize(model, data, scheme="w8", quick=True).suggestions == []


def test_quantize_says_when_the_samples_are_too_few_or_too_alike():
    model = kit.model(
        [kit.node("Conv", "x w", "y")], {"x": ["n", 3, 8, 8]}, "y", {"w": kit.normal(4, 3, 3, 3)}
    )
    pictures = kit.normal(24, 3, 8, 8)

    def remarks(samples):
        result = qanalyze.quantize(model, samples, plain=True, quick=True)
        return " ".join(each.text for each in result.suggestions)

    assert remarks(pictures) == ""
    assert "few" in remarks(pictures[:6])
    assert "copies" in remarks(np.tile(pictures[:3], (8, 1, 1, 1)))
    assert "barely differ" in remarks(pictures[:1] + pictures / 20)


def test_a_concat_of_a_narrow_and_a_wide_range_is_a_case_of_mixed_ranges():
    narrow, wide = kit.normal(32, 64), kit.normal(32, 64, seed=1) / 2
    wide[np.arange(32), np.arange(32)] = 40  # its root mean square stays within 8 of the other's
    nodes = [
        kit.node("Neg", "a", "p"),
        kit.node("Neg", "b", "q"),
        kit.node("Concat", "p q", "both", "join", axis=1),
        kit.node("Tanh", "both", "y"),
    ]
    model = kit.model(nodes, {"a": ["n", 64], "b": ["n", 64]}, "y")
    result = qanalyze.stats(
        model, {"a": narrow / 1.5, "b": wide}, ops="Concat", plain=True, quick=True
    )
    assert [f.cause for f in result.findings if "join" in f.nodes] == ["mixed-ranges"]


def option(kept, qsnr, size=100, speedup=1.0):
    limits = {"good_from": 0.95, "broken_beyond": 0.8, "output": "y"}
    headline = Headline(name="agreement", value=kept, low=kept - 0.02, high=kept + 0.02, **limits)
    verdict = Verdict(grade=headline.grade, headline=headline, qsnr=qsnr)
    return FixOption(flags=[], qsnr=qsnr, bytes_after=size, speedup=speedup, verdict=verdict)


def test_a_gain_within_the_noise_is_not_offered():
    ranking = OptionRanking(option(0.85, 10, speedup=0.7))
    assert not ranking.helps(option(0.86, 10.8))
    assert not ranking.helps(option(0.80, 14))
    assert ranking.helps(option(0.86, 14))
    assert ranking.helps(option(0.95, 10))
    slow = replace(ranking, is_slow=True)
    assert slow.helps(option(0.85, 10, speedup=1.5))
    assert not slow.helps(option(0.85, 10, speedup=0.72))
    assert not slow.helps(option(0.70, 6, speedup=1.5))


def test_of_the_options_that_recover_nearly_all_the_smallest_and_fastest_is_first():
    best, fast = option(0.995, 30), option(0.985, 19, speedup=2)
    large, partial = option(1, 60, size=400), option(0.9, 12, speedup=3)
    ranked = OptionRanking(option(0.8, 6)).ranked([partial, large, best, fast], [best, fast])
    assert ranked == [fast, best, large, partial]
