"""Other ways to quantize the whole model, which often gain more than any fix for a few nodes."""

from collections.abc import Mapping
from typing import Any

from qanalyze.findings.profile import Remedy
from qanalyze.recipes.schemes import DEFAULT_SCHEME, SCHEMES, Scheme
from qanalyze.recipes.targets import Target
from qanalyze.results.findings import RecipeEdit

_METHOD = ("plain", "repair", "rounding", "calibrator", "percentile", "recipe", "ops")
"""The options that overrule how the default would reach a scheme."""
_FORMATS = ("scheme", "weight_bits", "activation_bits", "block_size")
_FOR_THE_FORMATS = ("widen", "float_activations")
"""These mend one scheme, and make no sense in another. `--exclude` and `--storage` stay."""
_OTHER_SCHEMES = {
    "w8": "quantize only the weights",
    "dynamic": "use dynamic ranges for the activations",
    "w8a16": "use 16-bit activations",
}


def whole_alternatives(
    options: Mapping[str, Any], scheme: Scheme | None, target: Target
) -> list[Remedy]:
    """The alternatives that the target runs, the likeliest first.

    `options` made the model that is there, in `scheme`. Another tool's model has no scheme.
    """
    method = _given(options, _METHOD)
    everything = _given(options, (*_METHOD, *_FORMATS, *_FOR_THE_FORMATS))
    usual = target.nearest(SCHEMES[DEFAULT_SCHEME])
    found = []
    if scheme is not None and method and "recipe" not in method:
        *first, last = (f"--{key}" for key in method)
        flags = f"{', '.join(first)} and {last}" if first else last
        found.append(Remedy(f"leave out {flags}", RecipeEdit(without=method), keeps_scheme=True))
    if scheme != usual or "recipe" in method:
        found.append(Remedy("use the default int8 model", RecipeEdit(without=everything)))
    for name, advice in _OTHER_SCHEMES.items():
        is_there = scheme == SCHEMES[name] and "recipe" not in method
        if target.runs(SCHEMES[name]) and not is_there:
            found.append(Remedy(advice, RecipeEdit(without=everything, scheme=name)))
    return found


def _given(options: Mapping[str, Any], keys: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(key for key in keys if options.get(key) not in (None, False, (), []))
