"""Tiny models, and oracles that use only plain onnxruntime and float64 numpy."""

from functools import partial

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

import qanalyze
from qanalyze.data.split import evenly_spaced
from qanalyze.recipes.recipe import Recipe

SAMPLE_NAMES = ("mlp", "cnn", "transformer")

# For tests whose subject is neither speed nor fixes. The model is the default one all the same.
quick_stats = partial(qanalyze.stats, quick=True)
quick_quantize = partial(qanalyze.quantize, quick=True)
quick_compare = partial(qanalyze.compare, quick=True)
quick_validate = partial(qanalyze.validate, quick=True)
quick_compress = partial(qanalyze.compress_weights, quick=True)

# For tests whose oracle knows only textbook quantization.
plain_stats = partial(qanalyze.stats, plain=True, quick=True)
plain_quantize = partial(qanalyze.quantize, plain=True, quick=True)


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def node(op, inputs, outputs, name=None, **attributes):
    """A node named after its first output. Inputs and outputs are separated by spaces."""
    inputs, outputs = (
        part.split() if isinstance(part, str) else part for part in (inputs, outputs)
    )
    return helper.make_node(
        op, inputs, outputs, f"n_{outputs[0]}" if name is None else name, **attributes
    )


def info(name, spec):
    """`spec` is a float32 shape, None, or (type, shape)."""
    dtype, shape = spec if isinstance(spec, tuple) else (np.float32, spec)
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


def graph(nodes, inputs, outputs, weights=None, name="graph"):
    """Outputs are a dict like the inputs, or names of float32 tensors."""
    outputs = dict.fromkeys(outputs.split()) if isinstance(outputs, str) else outputs
    return helper.make_graph(
        nodes,
        name,
        [info(*item) for item in inputs.items()],
        [info(*item) for item in outputs.items()],
        [numpy_helper.from_array(np.asarray(v), k) for k, v in (weights or {}).items()],
    )


def model(nodes, inputs, outputs, weights=None, opset=17, ir_version=8, **more):
    opsets = [helper.make_opsetid("", opset)]
    opsets += [helper.make_opsetid(d, 1) for d in sorted({n.domain for n in nodes} - {""})]
    body = graph(nodes, inputs, outputs, weights)
    return helper.make_model(body, opset_imports=opsets, ir_version=ir_version, **more)


def dense(width=16, depth=1):
    """`depth` Gemms with Relus between them, from x to y."""
    nodes, weights, source = [], {}, "x"
    for layer in range(depth):
        last = layer == depth - 1
        weights[f"w{layer}"] = normal(width, width, seed=layer + 1, scale=width**-0.5)
        weights[f"b{layer}"] = normal(width, seed=layer + 100, scale=0.1)
        out = "y" if last else f"h{layer}"
        nodes.append(node("Gemm", f"{source} w{layer} b{layer}", out, f"fc{layer}"))
        if not last:
            nodes.append(node("Relu", out, source := f"r{layer}", f"relu{layer}"))
    return model(nodes, {"x": ["n", width]}, "y", weights)


def held_out(count, every=4):
    """Marks which of so many unrelated samples set no range, and judge the result."""
    return np.isin(np.arange(count), evenly_spaced(count, count // every))


def feeds(data):
    """Stacked arrays, one sample at a time."""
    count = len(next(iter(data.values())))
    return [{name: array[i : i + 1] for name, array in data.items()} for i in range(count)]


def session(source, taps=(), optimized=False):
    proto = onnx.ModelProto()
    proto.CopyFrom(source if isinstance(source, onnx.ModelProto) else onnx.load(source))
    known = {value.name for value in proto.graph.output}
    proto.graph.output.extend(
        onnx.ValueInfoProto(name=n) for n in dict.fromkeys(taps) if n not in known
    )
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(proto.SerializeToString(), options)


def tensors(source, data, names, optimized=False):
    """For each name, its value on each feed."""
    names = list(dict.fromkeys(names))
    running = session(source, names, optimized)
    runs = [running.run(names, feed) for feed in (feeds(data) if isinstance(data, dict) else data)]
    return {name: [run[i] for run in runs] for i, name in enumerate(names)}


def flat(values):
    values = values if isinstance(values, list) else [values]
    return np.concatenate([np.asarray(value, np.float64).reshape(-1) for value in values])


def qsnr(x, y):
    x, y = flat(x), flat(y)
    with np.errstate(divide="ignore"):
        return np.inf if np.array_equal(x, y) else 10 * np.log10((x @ x) / ((x - y) @ (x - y)))


def varying_qsnr(x, y, every=None):
    """Of what varies: without the mean of `every` float sample, by default that of `x`."""
    mean = np.mean(np.asarray(x if every is None else every, np.float64), 0)
    return qsnr(np.asarray(x) - mean, np.asarray(y) - mean)


def output_qsnr(one, other, data, name="y", optimized=False):
    return qsnr(tensors(one, data, [name])[name], tensors(other, data, [name], optimized)[name])


def same_db(found, wanted, within=0.01):
    """Past 100 dB only float32 rounding is left, and the order of a sum changes that."""
    return found == wanted or abs(found - wanted) <= within or min(found, wanted) > 100


def check_rows(source, result, data, outputs=True):
    """Every row and output of an unmasked `stats` result equals a direct calculation."""
    rows = [(row.tensor, row) for row in result.nodes]
    rows += [(row.name, row) for row in result.outputs if outputs]
    rows = [(name, row) for name, row in rows if row.qsnr is not None]
    assert rows
    floats = tensors(source, data, [name for name, _ in rows])
    others = unscaled_tensors(source, result, data, floats)
    for name, row in rows:
        limits = result.recipe.read_ranges.get(name) if result.recipe else None
        pair = (floats[name], others[name])
        wanted = qsnr(*(np.clip(flat(x), *limits) if limits else x for x in pair))
        assert same_db(row.qsnr, wanted), (name, row.qsnr, wanted)


def unscaled_tensors(source, result, data, floats):
    """The written model's values for some float tensors, with any rescaling of channels undone."""
    made = {name for item in result.model.graph.node for name in item.output}
    names = {n: f"{n}_scaled" if n not in made and f"{n}_scaled" in made else n for n in floats}
    values = tensors(result.model, data, list(names.values()))
    found = {name: values[names[name]] for name in floats}
    if scaled := [name for name in floats if names[name] != name]:
        recipe = Recipe(scheme="float", adjustments=result.recipe.adjustments)
        exact = quick_quantize(source, recipe=recipe).model
        divided = tensors(exact, data, [names[name] for name in scaled])
    for name in scaled:
        x, y = np.concatenate(floats[name]), np.concatenate(divided[names[name]])
        others = (tuple(np.delete(range(x.ndim), axis)) for axis in (1, -1))
        sums = (
            [np.abs(part).sum(axes, keepdims=True) + 1e-30 for part in (x, y)] for axes in others
        )
        factors = max((one / other for one, other in sums), key=lambda f: qsnr(x, y * f))
        found[name] = [batch * factors for batch in found[name]]
    return found


def sample(folder, name, count=8, split="calib"):
    """A sample model's path, and some of its data."""
    with np.load(folder / f"digits_{name}_{split}.npz") as data:
        return folder / f"digits_{name}.onnx", {key: data[key][:count] for key in data}


def op_types(proto):
    return [item.op_type for item in proto.graph.node]


def stored(proto):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}


def merged(source):
    """Two copies of a graph that share their weights, under the flag use_cache_branch."""

    def branch(prefix):
        copy = onnx.compose.add_prefix_graph(
            source.graph, prefix, rename_inputs=False, rename_initializers=False
        )
        stored = {tensor.name for tensor in source.graph.initializer}
        for item in copy.node:
            item.input[:] = [
                n.removeprefix(prefix) if n.removeprefix(prefix) in stored else n
                for n in item.input
            ]
        return helper.make_graph(copy.node, prefix, [], copy.output)

    result = onnx.ModelProto()
    result.CopyFrom(source)
    outputs = [value.name for value in source.graph.output]
    branches = {"then_branch": branch("step/"), "else_branch": branch("prompt/")}
    result.graph.ClearField("node")
    result.graph.node.append(node("If", "use_cache_branch", outputs, "if", **branches))
    result.graph.input.append(info("use_cache_branch", (bool, [1])))
    return result


def every_node(graph):
    """At any depth."""
    for item in graph.node:
        yield item
        for attribute in item.attribute:
            yield from every_node(attribute.g)
