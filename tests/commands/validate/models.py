import numpy as np
import onnx


def parsed(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {text}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()
    )
    return model


def scaled(shape, factor=1.0, output="y"):
    """A model whose output is its input times `factor`."""
    text = f"(float[{shape}] x) => (float[{shape}] {output}) {{ {output} = Mul(x, w) }}"
    return parsed(text, w=np.float32(factor))
