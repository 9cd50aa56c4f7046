"""Intel's OpenVINO on a CPU."""

from qanalyze.recipes.targets.record import Target, words

OPENVINO = Target(
    name="openvino",
    runtime="openvino",
    placement="fused",
    storage="mixed",
    activations=words("uint8 int8 float"),
    weights=words("int8 uint8 float"),
    weights_only=words("int4 uint4"),
    channel_activations=True,
    block_sizes=[32, 16, 64, 128, 256],
    pairs="channels",
    fallback="float",
)
