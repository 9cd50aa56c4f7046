"""NVIDIA's TensorRT, with explicit quantization."""

from qanalyze.recipes.targets.record import Target, words

TENSORRT = Target(
    name="tensorrt",
    placement="inputs",
    activations=words("int8 fp8-e4m3 float"),
    weights=words("int8 fp8-e4m3 float"),
    weights_only=["int4"],
    symmetric_activations=True,
    symmetric_weights=True,
    block_sizes=[64, 128],
    bias="float",
    only_qdq=True,
    fallback="float",
)
