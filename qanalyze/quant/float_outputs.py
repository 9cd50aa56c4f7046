"""Leaving out the output quantizers that only float nodes read.

onnxruntime has an integer Conv only where a quantizer follows it. OpenVINO needs none: it fuses the
Conv with the activation function and with the next layer's quantizer. A quantizer directly after
the Conv would break that chain into separate passes over the tensor, and round it once more.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from qanalyze.graph.operators import operator
from qanalyze.graph.traverse import name_of
from qanalyze.quant.plan import NodeQuantConfig
from qanalyze.rewrite.fusion import Unit


def with_float_outputs(
    units: Sequence[Unit], configs: Mapping[str, NodeQuantConfig], overridden: Collection[str]
) -> dict[str, NodeQuantConfig]:
    """Drop those quantizers from `configs`, except on the nodes that the user has `overridden`."""
    as_integers = {q.tensor for config in configs.values() for q in config.inputs.values()}
    for unit in reversed(units):
        if operator(unit.head).keeps_scale and as_integers & set(map(name_of, unit.outputs)):
            as_integers.add(name_of(unit.head.inputs[0]))
    return {
        name: config
        if name in overridden
        else replace(config, outputs=[q for q in config.outputs if q.tensor in as_integers])
        for name, config in configs.items()
    }
