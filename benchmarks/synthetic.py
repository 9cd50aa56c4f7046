"""Generated models of any size."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from benchmarks.cache import cached


def stack(layers: int, width: int) -> Path:
    """`layers` times MatMul and Tanh, with the weights in a data file."""

    def make(folder: Path) -> None:
        folder.mkdir()
        random = np.random.default_rng(0)
        nodes, weights = [], []
        with open(folder / "model.data", "wb") as file:
            for layer in range(layers):
                tensor = onnx.TensorProto(
                    name=f"w{layer}",
                    dims=[width, width],
                    data_type=onnx.TensorProto.FLOAT,
                    data_location=onnx.TensorProto.EXTERNAL,
                )
                place = {"location": "model.data", "offset": file.tell(), "length": 4 * width**2}
                for key, value in place.items():
                    tensor.external_data.add(key=key, value=str(value))
                weight = random.standard_normal((width, width), np.float32)
                (weight * np.float32(1.1 / width**0.5)).tofile(file)
                weights.append(tensor)
                nodes.append(helper.make_node("MatMul", [f"x{layer}", tensor.name], [f"h{layer}"]))
                nodes.append(helper.make_node("Tanh", [f"h{layer}"], [f"x{layer + 1}"]))
        first, last = (
            helper.make_tensor_value_info(f"x{end}", onnx.TensorProto.FLOAT, [1, 4, width])
            for end in (0, layers)
        )
        graph = helper.make_graph(nodes, "stack", [first], [last], weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        (folder / "model.onnx").write_bytes(model.SerializeToString())

    return cached(f"stack_{layers}x{width}", make) / "model.onnx"
