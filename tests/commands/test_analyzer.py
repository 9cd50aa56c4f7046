"""An Analyzer keeps work between calls, and never returns a stale figure."""

import gc
import inspect
import json
import tracemalloc

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qanalyze
from qanalyze.algorithms.pipeline import Pipeline
from qanalyze.cli.main import COMMANDS
from qanalyze.context import model as context
from qanalyze.errors import DataError, OptionError
from qanalyze.execute.paired import PairedExecutor
from tests import kit, padded
from tests.kit import normal, quick_compare, quick_quantize, quick_stats


def same(found, wanted):
    return untimed(found) == untimed(wanted)


def untimed(result):
    """The result's fields, without the speeds: those differ between runs, and tune has them."""
    fields = result.to_dict()
    fields.pop("curve", None)
    for key in ("speedup", "untimed"):
        (fields.get("verdict") or {}).pop(key, None)
    return fields


def scaled(model, factor):
    weight = model.graph.initializer[0]
    array = onnx.numpy_helper.to_array(weight).copy()
    array[0] *= factor
    weight.CopyFrom(onnx.numpy_helper.from_array(array, weight.name))
    return model


CALLS = [
    ("stats", {}),
    ("stats", {"exclude": "n_q"}),
    ("stats", {"exclude": ["n_k", "n_mixed"]}),
    ("stats", {"scheme": "w4a8"}),
    ("stats", {"calibrator": "mse"}),
    ("stats", {"calib": padded.text(4, seed=1)}),
    ("stats", {"mask": "none"}),
    ("stats", {"samples": 3}),
    ("stats", {"shard": "1/2"}),
    ("stats", {"quant_compare": True}),
    ("stats", {"limit": 4}),
    ("stats", {"repair": "bias-correction", "scheme": "w4a8"}),
    ("stats", {"recipe": {"version": 1, "node_overrides": {"n_raw": {"scheme": "w8"}}}}),
    ("stats", {"recipe": {"version": 1, "node_overrides": {"n_q": {"output": False}}}}),
    ("quantize", {"storage": "signed"}),
    ("sensitivity", {}),
    ("validate", {}),
    ("ranges", {}),
    ("tune", {"min_output_qsnr": 36, "minimize": "size"}),
    ("compress_weights", {"bits": 4}),
]
_FRESH = {}


@settings(max_examples=3)
@given(st.lists(st.integers(0, len(CALLS) - 1), min_size=4, max_size=8))
def test_any_sequence_of_calls_gives_what_fresh_ones_give(order):
    model, data = padded.attention(), padded.text(6)
    analyzer = qanalyze.Analyzer(model, data)
    for index in order:
        name, options = CALLS[index]
        if name == "stats":  # which fixes are tried depends on the speeds
            options = options | {"quick": True}
        if index not in _FRESH:
            _FRESH[index] = getattr(qanalyze, name)(model, data, **options)
        assert same(getattr(analyzer, name)(**options), _FRESH[index])


def test_later_calls_neither_load_nor_calibrate_again(monkeypatch):
    loads, passes, read, run = [], [], context.read_model, PairedExecutor.run
    monkeypatch.setattr(context, "read_model", lambda source: loads.append(1) or read(source))
    monkeypatch.setattr(PairedExecutor, "run", lambda s, b: passes.append(1) or run(s, b))
    analyzer = qanalyze.Analyzer(kit.dense(depth=3), normal(8, 16), plain=True)
    first = analyzer.stats(quick=True)
    assert (len(loads), len(passes)) == (1, 2)  # to calibrate, and to measure and judge
    analyzer.stats(exclude=first.nodes[-1].name, quick=True)
    analyzer.inspect(first.nodes[0].name)
    assert (len(loads), len(passes)) == (1, 3)


def test_a_return_to_an_earlier_scheme_makes_no_new_default(monkeypatch):
    made, make = [], Pipeline.run
    monkeypatch.setattr(Pipeline, "run", lambda *given: made.append(1) or make(*given))
    analyzer = qanalyze.Analyzer(kit.dense(depth=3), normal(16, 16))
    first, other, again = (
        analyzer.stats(scheme=name, quick=True) for name in ("int8", "w4a8", "int8")
    )
    assert len(made) == 2
    assert same(again, first)
    assert other.output_qsnr < first.output_qsnr


@pytest.mark.parametrize("change", ["model", "data", "folder", "recipe", "weights beside"])
def test_a_file_that_changes_is_read_again(tmp_path, change):
    model, recipe, folder = tmp_path / "m.onnx", tmp_path / "r.json", tmp_path / "feeds"
    data = folder if change == "folder" else folder / "0.npy"
    folder.mkdir()
    apart = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
    onnx.save(kit.dense(), model, **(apart if change == "weights beside" else {}))
    np.save(folder / "0.npy", normal(8, 16))
    recipe.write_text(json.dumps({"version": 1, "scheme": "int8"}))
    analyzer = qanalyze.Analyzer(model, data, recipe=recipe)
    before = analyzer.stats(quick=True)
    if change == "model":
        onnx.save(scaled(kit.dense(), 9), model)
    elif change == "recipe":
        recipe.write_text(json.dumps({"version": 1, "scheme": "w4a8"}))
    elif change == "weights beside":
        size = (tmp_path / "m.data").stat().st_size // 4
        normal(size, seed=5).tofile(tmp_path / "m.data")
    else:
        np.save(folder / ("1.npy" if change == "folder" else "0.npy"), normal(8, 16, seed=1))
    after = analyzer.stats(quick=True)
    assert after.output_qsnr != before.output_qsnr
    assert same(after, quick_stats(model, data, recipe=recipe))


@pytest.mark.parametrize("change", ["model", "one value", "feeds", "new model", "new data"])
def test_what_changes_in_memory_is_noticed(change):
    model, array = kit.dense(), normal(600, 16)
    analyzer = qanalyze.Analyzer(model, [{"x": array}] if change == "feeds" else array)
    analyzer.options["batch_size"] = None if change == "feeds" else 100
    before = analyzer.stats(quick=True)
    if change == "model":
        scaled(model, 9)
    elif change == "new model":
        analyzer.model = kit.dense(depth=2)
    elif change == "new data":
        analyzer.data = normal(8, 16, seed=1)
    else:
        array[333, 7] = 50
    after = analyzer.stats(quick=True)
    assert after.output_qsnr != before.output_qsnr
    assert same(after, quick_stats(analyzer.model, analyzer.data, **analyzer.options))


def test_an_earlier_call_on_random_inputs_leaves_no_trace():
    analyzer = qanalyze.Analyzer(kit.dense())
    recipe = analyzer.stats(quick=True).recipe
    assert same(
        analyzer.quantize(recipe=recipe, quick=True), quick_quantize(kit.dense(), recipe=recipe)
    )


def test_an_iterator_is_read_once():
    analyzer = qanalyze.Analyzer(kit.dense(), iter(kit.feeds({"x": normal(8, 16)})), samples=4)
    assert (
        analyzer.stats(quick=True).samples == analyzer.stats(scheme="w8", quick=True).samples == 4
    )
    with pytest.raises(DataError, match="cannot be read again"):
        analyzer.stats(samples=2, quick=True)


def test_its_keywords_are_defaults_for_the_methods_that_take_them():
    model, data = kit.dense(), normal(8, 16)
    analyzer = qanalyze.Analyzer(model, data, scheme="w4", samples=5)
    stats = analyzer.stats(quick=True)
    assert same(stats, quick_stats(model, data, scheme="w4", samples=5))
    assert analyzer.stats(scheme="int8", quick=True).settings["scheme"] == "int8"
    assert same(
        analyzer.compare(stats.model, quick=True),
        quick_compare(model, stats.model, data, samples=5),
    )
    assert analyzer.validate(stats.model, quick=True).samples == 5
    with pytest.raises(OptionError, match="Did you mean 'scheme'"):
        qanalyze.Analyzer(model, data, sceme="w4")


def test_memory_does_not_grow_with_the_calls():
    analyzer = qanalyze.Analyzer(kit.dense(384, 1))

    def held_after(seed):
        analyzer.data = normal(4, 384, seed=seed)
        analyzer.stats(block_size=8 + seed, quick=True)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after(0)
    tracemalloc.start()
    try:
        held = list(map(held_after, range(1, 13)))
    finally:
        tracemalloc.stop()
    # What the last call leaves depends on the steps that it tried, so compare the least of three.
    early, late = min(held[:3]), min(held[-3:])
    assert late - early < 9 * 384 * 384 / 2  # half of what each call's rounded weights take


@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - {"show"}))
def test_python_shows_and_documents_every_flag(command):
    name = {"codecs": "compare_codecs"}.get(command, command.replace("-", "_"))
    only_in_the_terminal = "all top json csv html plot sort channels out save_recipe annotate"
    flags = {p.name for p in COMMANDS[command].params if p.param_type_name == "option"}
    flags -= {*only_in_the_terminal.split(), "data", *["fail_below"] * (name == "merge")}
    flags -= {"force"} if name in ("quantize", "tune") else set()  # a keyword of `.save`
    owners = [qanalyze] if name in ("record", "replay") else [qanalyze, qanalyze.Analyzer]
    for function in (getattr(owner, name) for owner in owners):
        assert flags <= inspect.signature(function).parameters.keys()
        assert all(f"    {flag}: " in function.__doc__ for flag in flags)
