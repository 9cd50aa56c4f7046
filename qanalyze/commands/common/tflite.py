"""What a command says of a model's .tflite form, before the work and after it."""

import onnx_ir as ir

from qanalyze.context.model import ModelContext
from qanalyze.context.tflite import TfliteWriter
from qanalyze.errors import ModelError, listing
from qanalyze.graph.operators import is_op
from qanalyze.graph.traverse import name_of
from qanalyze.quant.litert import litert_network, micro_notes
from qanalyze.results.quantize import TfliteTensor
from qanalyze.tflite.convert import Network
from qanalyze.tflite.layout import TensorView


def require_kernels(context: ModelContext) -> None:
    """Refuse a float model with nodes that LiteRT could not compute in integers."""
    nodes: dict[str, list[str]] = {}
    for node, problem in litert_network(context.nested, TfliteWriter.of(context).shapes()).faults:
        nodes.setdefault(problem, []).append(name_of(node))
    if nodes:
        problems = "; ".join(f"{why} ({listing(names, 3)})" for why, names in nodes.items())
        raise ModelError(
            f"the target {context.target.name} would not accept the model: {problems}. Cut the "
            "model before these nodes with `qanalyze split`, or choose another target."
        )


def tflite_interface(
    context: ModelContext, model: ir.Model
) -> tuple[list[TfliteTensor], list[str]]:
    """The inputs and outputs of the .tflite file of our `model`, and the notes on that file."""
    if context.target.runtime != "litert":
        return [], []
    shapes = TfliteWriter.of(context).shapes()
    network = litert_network(model, shapes)
    if shapes is None or network.faults or network.floats:
        return [], micro_notes(network)
    rows = [_row(name, view, is_input=True) for name, view in network.inputs.items()]
    rows += [_row(name, view, is_input=False) for name, view in network.outputs.items()]
    return rows, [*_tail_notes(network), *micro_notes(network)]


def _row(name: str, view: TensorView, *, is_input: bool) -> TfliteTensor:
    quantization = view.tensor.quantization
    return TfliteTensor(
        name=name,
        role="input" if is_input else "output",
        type=view.tensor.dtype.name,
        shape=list(view.tensor.shape),
        axes=list(view.order),
        scale=quantization.scale if quantization else None,
        zero_point=quantization.zero_point if quantization else None,
    )


def _tail_notes(network: Network) -> list[str]:
    steps = []
    for node in (node for node in network.tail if not is_op(node, "DequantizeLinear")):
        if is_op(node, "Concat"):
            operands = ", ".join(repr(name_of(value)) for value in node.inputs)
            axis = node.attributes.get_int("axis")
            steps.append(f"joins {operands} along ONNX's axis {axis} into {node.outputs[0].name!r}")
        else:
            steps.append(f"applies the {node.op_type} {node.name!r}")
    if any(is_op(node, "Concat") for node in network.tail):
        lead = (
            "has the operands of the final Concat as separate outputs, as they cannot share a scale"
        )
    else:
        lead = "ends with the last int8 tensors"
    note = (
        f"A .tflite file {lead}. After dequantizing them, the ONNX model {', then '.join(steps)}."
    )
    return [note] if steps else []
