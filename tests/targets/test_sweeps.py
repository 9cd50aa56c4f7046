"""`check` passes a graph exactly if the vendor's compiler takes it and computes it rightly."""

from collections import defaultdict
from importlib import metadata

import numpy as np
import onnx
import onnx.compose
import pytest
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import qanalyze
from qanalyze.execute.child import Child, ChildError, CrashError
from tests import kit
from tests.targets import compilers, sweep
from tests.targets.test_vendors import needs

COMPILERS = {"qnn": compilers.on_htp, "openvino": compilers.in_openvino}
SWEEPS = [
    *(sweep.operators, sweep.ranks, sweep.attributes),
    *(sweep.weights, sweep.activations, sweep.sequences),
]
TOGETHER = {"qnn": 60, "openvino": 8}
"""How many graphs are compiled as one model. HTP takes long to start, and OpenVINO to optimise."""


class Graph:
    """A case whose names are its own, so that it can stand beside others in one model."""

    def __init__(self, number, case):
        model, feed = case.build()
        self.case, self.prefix = case, f"{number}/"
        self.model = onnx.compose.add_prefix(model, self.prefix)
        self.feed = {self.prefix + name: array for name, array in feed.items()}

    def is_right(self, result):
        """Whether its first output is within a few steps of the one that ONNX defines."""
        try:
            expected = kit.session(self.model).run(None, self.feed)[0]
        except Exception:  # onnxruntime lacks a few of these kernels
            expected = ReferenceEvaluator(self.model).run(None, self.feed)[0]
        # OpenVINO drops 16-bit quantizers, and with them their clipping.
        found, expected = (np.clip(np.asarray(x, np.float32), -4, 4) for x in (result, expected))
        return found.shape == expected.shape and np.allclose(found, expected, atol=0.14)


def side_by_side(graphs):
    model = onnx.ModelProto()
    model.CopyFrom(graphs[0].model)
    for graph in graphs[1:]:
        model.graph.MergeFrom(graph.model.graph)
    return model


def in_groups(graphs, size):
    by_opset = defaultdict(list)
    for graph in graphs:
        by_opset[graph.case.opset].append(graph)
    return [
        alike[at : at + size] for alike in by_opset.values() for at in range(0, len(alike), size)
    ]


class Compiler:
    def __init__(self, target):
        self.run, self.child = COMPILERS[target], Child()

    def failures(self, graphs):
        """The graphs that it refuses or gets wrong. A group that fails is halved."""
        feed = {name: array for graph in graphs for name, array in graph.feed.items()}
        model = side_by_side(graphs)
        try:
            results = self.child.call(self.run, model.SerializeToString(), feed)
        except (ChildError, CrashError):
            self.child = Child() if self.child.has_ended else self.child
            half = len(graphs) // 2
            return self.failures(graphs[:half]) + self.failures(graphs[half:]) if half else graphs
        by_name = dict(zip((output.name for output in model.graph.output), results, strict=True))
        return [g for g in graphs if not g.is_right(by_name[g.model.graph.output[0].name])]


@pytest.fixture(scope="module", params=COMPILERS)
def target(request):
    needs(request.param)
    return request.param


@pytest.fixture(scope="module")
def compiler(target):
    compiler = Compiler(target)
    yield compiler
    compiler.child.close()


def must_fail(target, case):
    """Whether the installed compiler must fail on a case that `check` refuses.

    A model for HTP has to suit every version that we support. Later versions take more than the
    first, so `check` is held to the first, except for the few cases that 2.9 no longer takes.
    """
    if target != "qnn":
        return True
    is_dropped = (
        case.op == "Mish"
        or (case.op, case.type, case.inputs) == ("MatMul", "uint16", (sweep.IMAGE, sweep.IMAGE))
        or (case.op == "Add" and sweep.Stored((4, 1, 1), "int8") in case.inputs)
    )
    return metadata.version("onnxruntime-qnn").startswith("2.7.") and not is_dropped


@pytest.mark.parametrize("cases", SWEEPS)
def test_check_agrees_with_the_compiler(target, compiler, cases):
    graphs, problems = [Graph(*item) for item in enumerate(cases())], {}
    for group in in_groups(graphs, 100):
        for violation in qanalyze.check(side_by_side(group), target=target).violations:
            problems |= {name.split("/")[0] + "/": violation.problem for name in violation.nodes}
    passed = [graph for graph in graphs if graph.prefix not in problems]
    differences = [
        f"check passes {graph.case}"
        for group in in_groups(passed, TOGETHER[target])
        for graph in compiler.failures(group)
    ]
    differences += [
        f"it runs {graph.case}, but check says that {problems[graph.prefix]}"
        for graph in graphs
        if graph.prefix in problems and must_fail(target, graph.case)
        if not compiler.failures([graph])
    ]
    assert not differences, "\n".join(differences)


def test_check_knows_which_operators_openvino_has():
    """Those of ONNX and of onnxruntime. What it does with sequences depends on the pattern."""
    needs("openvino")
    schemas = {
        (schema.domain, schema.name): schema.min_input
        for schema in (*get_all_operator_schema(), *onnx.defs.get_all_schemas())
        if schema.domain in ("", "ai.onnx.ml", "com.microsoft") and "Sequence" not in schema.name
    }
    nodes = [
        kit.node(op, ["x"] * max(inputs, 1), f"{domain}.{op}", domain=domain)
        for (domain, op), inputs in schemas.items()
        if op != "Constant"
    ]

    def model(nodes):
        outputs = " ".join(item.output[0] for item in nodes)
        return kit.model(nodes, {"x": [1, 2, 2, 2]}, outputs, opset=24, ir_version=10)

    child, lacking = Child(), set()
    for item in nodes:
        try:
            if child.call(compilers.openvino_lacks, model([item]).SerializeToString()):
                lacking.add(item.name)
        except CrashError:  # it has a conversion, which did not expect these inputs
            child = Child()
    found = qanalyze.check(model(nodes), target="openvino").violations
    about_names = (v for v in found if "has no" in v.problem or "domain" in v.problem)
    assert {name for violation in about_names for name in violation.nodes} == lacking
