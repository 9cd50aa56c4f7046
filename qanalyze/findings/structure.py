"""Causes that lie in how the quantized graph is built."""

from collections.abc import Iterator

from qanalyze.errors import listing
from qanalyze.findings.profile import ErrorProfile, Remedy, Symptom, noise

_PREPROCESS = (
    "first turn them into initializers, with `python -m onnxruntime.quantization.preprocess "
    "--input IN --output OUT --skip_symbolic_shape true`"
)


def lost_activation(profile: ErrorProfile) -> Iterator[Symptom]:
    """A Relu or a Clip was left to a quantizer that lets other values through."""
    remedies = [
        Remedy(
            "keep such nodes",
            ort_option='extra_options={"QDQKeepRemovableActivations": True}',
            forms=["QDQ"],
        ),
        Remedy(
            "use unsigned activations",
            ort_option="activation_type=QuantType.QUInt8",
            forms=["QOperator"],
        ),
    ]
    for row in (row for row in profile.rows.values() if row.lost_clamp):
        evidence = (
            f"The Relu or Clip {row.lost_clamp} is gone, but the quantizer in its place has a "
            "wider range, and so does not clamp."
        )
        yield Symptom([row.name], noise(row.local_qsnr or row.qsnr), evidence, remedies)


def float_weights(profile: ErrorProfile) -> Iterator[Symptom]:
    """Another tool has not reached some weights."""
    left = profile.result.coverage.float_weights if profile.result.coverage else []
    enable = 'extra_options={"EnableSubgraph": True}'
    remedies = {
        "Constant": [Remedy(_PREPROCESS)],
        "subgraph": [
            Remedy(
                "quantize subgraphs too", ort_option=enable, forms=["dynamic", "float", "quantized"]
            )
        ],
    }
    places = {"Constant": "are Constant nodes", "subgraph": "lie in an If, a Loop or a Scan"}
    for reason, place in places.items():
        if names := [row.name for row in left if row.reason == reason]:
            evidence = f"The weights of {listing(names, 2)} are stored in float, as they {place}."
            ours = Remedy("use `qanalyze quantize`, which reaches them", first=False)
            yield Symptom(names, 0, evidence, [*remedies[reason], ours], sources=[])


def slower_than_float(profile: ErrorProfile) -> Iterator[Symptom]:
    """The quantized model takes longer than the float one."""
    verdict, unfused = profile.result.verdict, profile.result.unfused
    if unfused is None or verdict is None or verdict.speedup is None:
        return
    evidence = f"It runs at {verdict.speedup:.2f}× the float model's speed. "
    if unfused:
        share = sum(node.share or 0 for node in unfused)
        evidence += (
            f"{len(unfused)} of its quantized layers, with {share:.0%} of the matrix work, get no "
            f"integer kernel: at {unfused[0].name}, {unfused[0].reason}."
        )
    else:
        evidence += "Its layers run in integers, but the conversions between them cost more time."
    advice = "let `qanalyze tune` find the fastest model"
    if not profile.is_ours or profile.settings.get("plain"):
        advice = (
            "use the default of `qanalyze quantize`, which puts quantizers only where they fuse"
        )
    names = [node.name for node in unfused]
    every = sum(row.format is not None for row in profile.rows.values())
    some = names if 2 * len(names) <= every else []
    yield Symptom(names, 0, evidence, [Remedy(advice, first=False)], sources=some)
