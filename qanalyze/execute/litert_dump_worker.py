"""A .tflite file that keeps all its tensors. It lives in a child process, as LiteRT may crash."""

from importlib import import_module
from typing import Any, NamedTuple


class TensorInfo(NamedTuple):
    """What the file says about a tensor. The scale is None unless it has exactly one."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    scale: float | None
    zero_point: int


class InspectedModel:
    """A model on LiteRT's built-in kernels. A delegate would hide the intermediate tensors."""

    def __init__(self, path: str) -> None:
        litert = import_module("ai_edge_litert.interpreter")
        schema = import_module("ai_edge_litert.schema_py_generated")
        self._interpreter = litert.Interpreter(
            model_path=path,
            experimental_op_resolver_type=litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
            experimental_preserve_all_tensors=True,
        )
        self._interpreter.allocate_tensors()
        with open(path, "rb") as file:
            model = schema.Model.GetRootAs(file.read())
        graph, codes = model.Subgraphs(0), schema.BuiltinOperator
        operators = [graph.Operators(at) for at in range(graph.OperatorsLength())]
        self._inputs = [details["index"] for details in self._interpreter.get_input_details()]
        results = [op.Outputs(at) for op in operators for at in range(op.OutputsLength())]
        self._details = {one["index"]: one for one in self._interpreter.get_tensor_details()}
        self._saved = [index for index in (*self._inputs, *results) if index in self._details]
        used = {model.OperatorCodes(op.OpcodeIndex()).BuiltinCode() for op in operators}
        convolutions = codes.CONV_2D, codes.DEPTHWISE_CONV_2D, codes.TRANSPOSE_CONV
        self._has_convolution = not used.isdisjoint(convolutions)

    def describe(self) -> tuple[list[TensorInfo], bool]:
        """The inputs, and whether there is a convolution."""
        return [self._info(index) for index in self._inputs], self._has_convolution

    def run(self, inputs: list[Any]) -> list[tuple[TensorInfo, Any]]:
        """The inputs, and every tensor that is computed from them."""
        for index, array in zip(self._inputs, inputs, strict=True):
            self._interpreter.set_tensor(index, array)
        self._interpreter.invoke()
        return [(self._info(index), self._interpreter.get_tensor(index)) for index in self._saved]

    def _info(self, index: int) -> TensorInfo:
        details = self._details[index]
        scale, zero_point = details["quantization"]
        name, shape = details["name"] or f"tensor {index}", tuple(map(int, details["shape"]))
        return TensorInfo(name, shape, details["dtype"].__name__, scale or None, zero_point)
