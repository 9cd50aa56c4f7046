"""One small result of every kind, and some that are hard to draw."""

from dataclasses import replace
from functools import cache, partial

import matplotlib
import numpy as np
import pytest

import qanalyze
from tests import kit

matplotlib.use("agg")

ODD_NAMES = [
    "<img src=x onerror=console.error(1)></script><!--",
    r"$\frac{$ & $x^2$",
    "_\x1b[31m\u202e卷积 #1f2630",
    *(f"{'deep/' * 20}block{index}{'/layer' * 17}" for index in range(3)),
]


@pytest.fixture(scope="session")
def result_of(samples, tmp_path_factory):
    """Makes the result of a kind when it is first asked for."""
    folder = tmp_path_factory.mktemp("results")
    model, data = kit.dense(32, 2), {"x": kit.normal(12, 32)}
    steps = folder / "steps"
    steps.mkdir()
    for step in range(3):
        np.savez(steps / f"{step}.npz", g=kit.normal(8, 50, seed=step))
    arrays = {"a": kit.normal(4, 6), "same": kit.normal(3, 2), "lone": kit.normal(2)}
    makers = {
        "stats": lambda: qanalyze.stats(*kit.sample(samples, "cnn", 2), quick=True),
        "schemes": lambda: qanalyze.stats(model, data, scheme=["int8", "fp16"]),
        "compare": lambda: qanalyze.compare(model, made("quantize").model, data),
        "quantize": lambda: qanalyze.quantize(model, data),
        "compress-weights": lambda: qanalyze.compress_weights(kit.dense(64, 2), auto=True),
        "budget": lambda: qanalyze.compress_weights(kit.dense(64, 2), max_size="30%"),
        "decompress": lambda: qanalyze.decompress(made("compress-weights").model),
        "bench": lambda: qanalyze.bench(model, made("quantize").model, data=data, seconds=0.01),
        "check": lambda: qanalyze.check(made("quantize").model, target="tensorrt"),
        "ranges": lambda: qanalyze.ranges(model, data),
        "inspect": lambda: qanalyze.inspect(model, data, "fc1"),
        "sensitivity": lambda: qanalyze.sensitivity(model, data),
        "tune": lambda: qanalyze.tune(model, data, min_output_qsnr=45),
        "validate": lambda: qanalyze.validate(model, data=data, labels=np.arange(12), scheme="w4"),
        "codecs": lambda: qanalyze.compare_codecs(steps, codec=["none", "topk:ratio=0.1"]),
        "split": lambda: qanalyze.split(
            model, data, codec=["none", "uniform:bits=4"], bandwidth="1Mbps"
        ),
        **{
            kind: partial(
                qanalyze.load_result, samples.parent / f"tests/formats/{kind}_result_v1.json"
            )
            for kind in ("replay", "variants", "parts")
        },
        "dump": lambda: qanalyze.dump(model, data, folder / "run.npz"),
        "diff": lambda: qanalyze.diff(
            arrays, {"a": arrays["a"] + 0.01, "same": arrays["same"]}, axis=1
        ),
    }
    made = cache(lambda kind: makers[kind]())
    return made


@pytest.fixture(scope="session")
def odd():
    """`stats` of a model whose names look like markup, formulas and control codes."""
    model = kit.dense(8, len(ODD_NAMES))
    products = [node for node in model.graph.node if node.op_type == "Gemm"]
    for node, name in zip(products, ODD_NAMES, strict=True):
        node.name = name
    return qanalyze.stats(model, {"x": kit.normal(4, 8)})


@pytest.fixture(scope="session")
def huge(result_of):
    """`stats` of a chain of 2,000 nodes with long names and 512 channels."""
    result, rng = result_of("stats"), np.random.default_rng(0)
    names = [f"/{'encoder/' * 22}layer.{step}/MatMul" for step in range(2000)]
    channels = rng.normal(30, 3, 512).tolist()
    rows = [
        replace(
            result.nodes[0],
            step=step,
            name=name,
            inputs=names[max(step - 1, 0) : step],
            qsnr=np.inf if step < 20 else -np.inf if step > 1990 else 50 - step / 50,
            local_qsnr=3.0 if step == 1234 else rng.normal(40, 4),
            chan_qsnr=channels,
            chan_err=channels,
        )
        for step, name in enumerate(names)
    ]
    return replace(result, nodes=rows)
