"""A small quantized CNN, a device for it in numpy, and writers of each vendor's dumps."""

import base64
import io
import json
import re

import numpy as np

from tests import kit
from tests.kit import node, normal

SCALES = {"x": 0.03, "/a/Relu:0": 0.02, "/b/Conv:0": 0.04, "7": 0.05, "pool": 0.01, "y": 0.01}
ZERO_POINTS = {"x": 3, "/a/Relu:0": -128, "/b/Conv:0": -5, "7": 10, "pool": -20, "y": 0}
WEIGHT_SCALE = 0.01
WEIGHTS = {
    name: np.rint(normal(*shape, seed=seed, scale=40)).clip(-127, 127).astype(np.int8)
    for seed, (name, shape) in enumerate(
        {"wa": (4, 4, 1, 1), "wb": (4, 4, 1, 1), "wc": (4, 3)}.items()
    )
}
DATA = {"x": normal(3, 4, 4, 4)}  # every size is 4, so that only the values tell the layout


def quantized_cnn(weights=WEIGHTS, scales=SCALES, *, with_relu=True):
    """x, Conv with Relu, Conv, a residual Add, pooling, and a MatMul."""
    nodes, stored = [], {"ws": np.float32(WEIGHT_SCALE), **weights}

    def add(op, inputs, output, name):
        raw = f"{output}_raw" if op else output
        if op:
            nodes.append(node(op, inputs, raw, name))
        qparams = f"{output}_s {output}_z"
        stored[f"{output}_s"] = np.float32(scales[output])
        stored[f"{output}_z"] = np.int8(ZERO_POINTS[output])
        nodes.append(node("QuantizeLinear", f"{raw} {qparams}", f"{output}_q"))
        nodes.append(node("DequantizeLinear", f"{output}_q {qparams}", output if op else "x_real"))

    nodes += [node("DequantizeLinear", f"{name} ws", f"{name}_real") for name in weights]
    add(None, None, "x", None)
    if with_relu:
        nodes.append(node("Conv", "x_real wa_real", "/a/Conv:0", "conv_a"))
        add("Relu", "/a/Conv:0", "/a/Relu:0", "relu")
    else:
        add("Conv", "x_real wa_real", "/a/Relu:0", "conv_a")
    add("Conv", "/a/Relu:0 wb_real", "/b/Conv:0", "conv_b")
    add("Add", "/a/Relu:0 /b/Conv:0", "7", "add")
    add("GlobalAveragePool", "7", "pool", "mean")
    nodes.append(node("Flatten", "pool", "flat_raw", "flatten"))
    nodes.append(node("QuantizeLinear", "flat_raw pool_s pool_z", "flat_q"))
    nodes.append(node("DequantizeLinear", "flat_q pool_s pool_z", "flat"))
    add("MatMul", "flat wc_real", "y", "fc")
    return kit.model(nodes, {"x": ["n", 4, 4, 4]}, "y", stored)


def real(name, integers):
    return ((integers.astype(np.float64) - ZERO_POINTS[name]) * SCALES[name]).astype(np.float32)


def run_device(fault=None, x=DATA["x"]):
    """Each tensor's integers. A third of them are a step off, and `fault` spoils one channel."""
    random, saved = np.random.default_rng(1), {}

    def store(name, values):
        integers = np.rint(values / SCALES[name]) + ZERO_POINTS[name]
        if name != "x":
            integers += random.choice([-1, 0, 0, 0, 0, 1], values.shape)
        if name == fault:
            integers[-1, 1] += 40 if name == "y" else 12  # only in the last sample
        saved[name] = integers.clip(-128, 127).astype(np.int8)
        return real(name, saved[name])

    def conv(values, name):
        return np.einsum("nchw,oc->nohw", values, WEIGHTS[name][:, :, 0, 0] * WEIGHT_SCALE)

    first = store("/a/Relu:0", np.maximum(conv(store("x", x), "wa"), 0))
    total = store("7", first + store("/b/Conv:0", conv(first, "wb")))
    pooled = store("pool", total.mean((2, 3), keepdims=True))
    store("y", pooled[:, :, 0, 0] @ (WEIGHTS["wc"] * WEIGHT_SCALE))
    return saved


def channels_last(values):
    return np.ascontiguousarray(np.moveaxis(values, 1, -1))


def safe(name):
    return re.sub(r"\W", "_", name)


def write_qnn(folder, saved):
    """As `qnn-net-run --debug --use_native_output_files`: unsigned, and without the input."""
    for name, values in saved.items():
        for index, sample in enumerate(channels_last(values)):
            (folder / f"Result_{index}").mkdir(exist_ok=True)
            file = f"Result_{index}/{'_' * name[0].isdigit()}{safe(name)}_native.raw"
            if name != "x":
                (sample.astype(np.int16) + 128).astype(np.uint8).tofile(folder / file)
    (folder / "execution_metadata.yaml").write_text("inferences_completed: 3")
    return folder


def write_snpe(folder, saved):
    """As `snpe-net-run --debug`: dequantized, with a subfolder for each slash."""
    for name, values in saved.items():
        for index, sample in enumerate(channels_last(real(name, values))):
            file = folder / f"Result_{index}/{name.replace(':', '_')}.raw"
            file.parent.mkdir(parents=True, exist_ok=True)
            sample.tofile(file)
    return folder


def write_rknn_runtime(folder, saved):
    for index, (name, values) in enumerate(saved.items()):
        values = channels_last(values)
        shape = "_".join(map(str, values.shape))
        np.save(folder / f"{index:03}_ConvRelu_{safe(name)}_shape_{shape}_int8.npy", values)
    return folder


def write_rknn_snapshot(folder, saved):
    lines = ["layer_name      file_name", "-" * 30]
    for stage in ("golden", "runtime"):
        (folder / stage).mkdir()
    for index, (name, values) in enumerate(saved.items()):
        lines.append(f"{name:15} layer{index}.txt")
        np.savetxt(folder / f"golden/layer{index}.txt", np.zeros(values.size))
        np.savetxt(folder / f"runtime/layer{index}.txt", channels_last(values).ravel())
    (folder / "map_name_to_file.txt").write_text("\n".join(lines))
    return folder


def polygraphy_array(values, **options):
    np.save(content := io.BytesIO(), values, **options)
    return {"array": base64.b64encode(content.getvalue()).decode(), "polygraphy_class": "ndarray"}


def polygraphy_results(path, runners):
    """`runners` has, by name, a list of iterations whose arrays are encoded already."""

    def iteration(arrays):
        lazy = {k: {"values": v, "polygraphy_class": "LazyArray"} for k, v in arrays.items()}
        return {"outputs": lazy, "runtime": 0.1, "polygraphy_class": "IterationResult"}

    listed = [[name, list(map(iteration, runs))] for name, runs in runners.items()]
    path.write_text(json.dumps({"lst": listed, "polygraphy_class": "RunResults"}))
    return path


def write_polygraphy(folder, saved):
    """Two iterations: a batch of two samples, and one of the rest."""
    runs = [
        {name: polygraphy_array(channels_last(v[part])) for name, v in saved.items() if name != "x"}
        for part in (slice(2), slice(2, None))
    ]
    return polygraphy_results(folder / "out.json", {"trt-runner-N0-01/01/27-12:00:00": runs})


def write_npz(folder, saved):
    np.savez(folder / "device.npz", **{name: channels_last(v) for name, v in saved.items()})
    return folder / "device.npz"
