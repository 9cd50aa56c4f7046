"""onnxruntime on a CPU, which is the default target."""

from qanalyze.recipes.targets.record import Target

CPU = Target(
    name="cpu",
    runtime="onnxruntime",
    placement="fused",
    storage="mixed",
    channel_activations=True,
    pairs="flat",
    native_weights=True,
    fallback="float",
)
