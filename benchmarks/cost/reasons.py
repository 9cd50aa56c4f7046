"""Why some cells cost far more than their command's median. Add a reason only once it is known."""

_FEW_NUMBERS = (
    "Its float run takes under 10 ms for hundreds of nodes. The work that each node needs "
    "whatever its size, such as rewriting it and opening its session, takes a few seconds."
)
_SMALL_FILE = (
    "Its file has about 1 MB, while one image's activations take 15 to 30 MB in all. Those of "
    "several images and of both models are held at once."
)
_ALTERNATIVES = (
    "If the model is not clearly good, or is slower than float, these commands make and judge "
    "other whole models for their advice."
)
_EVERY = "quantize stats compare validate ranges bench sensitivity tune compress budget"
_STOPPED = "It was stopped at the limit, so its real multiple is not known. "

REASONS: dict[tuple[str, str, str], str] = {
    ("classifier", "time", _EVERY): _FEW_NUMBERS,
    ("gtcrn", "time", _EVERY): _FEW_NUMBERS,
    ("classifier", "memory", "budget"): (
        "Its file has under 1 MB. A budget fits each layer, and so holds the activations of all "
        "the samples in both models."
    ),
    ("float16", "time", "stats compare"): _ALTERNATIVES,
    ("fastestdet", "time", "stats compare"): _ALTERNATIVES,
    ("whisper", "time", "tune"): (
        _STOPPED + "It runs the model once or more for each layer, and its float run takes 2 s."
    ),
    ("piper", "time", "stats compare"): _ALTERNATIVES,
    ("wav2vec2", "time", "stats compare"): _STOPPED + _ALTERNATIVES,
    ("fastestdet", "memory", _EVERY): _SMALL_FILE,
    ("ultraface", "memory", _EVERY): _SMALL_FILE,
    ("piper", "time", "sensitivity tune budget"): (
        _STOPPED + "These commands run the model once or more for each layer, and its float run "
        "takes 1.6 s."
    ),
    ("wav2vec2", "time", "sensitivity tune budget"): (
        _STOPPED + "These commands run the model once or more for each layer, and its float run "
        "takes 1.7 s."
    ),
    ("wav2vec2", "memory", "budget"): (
        "This cell is from before the Hessian of its positional Conv, with 16 groups of 6,144 "
        "inputs, was cut to its diagonal. The cell from the command line is from after that."
    ),
    ("t5", "time", "quantize validate bench"): (
        "Its samples have few tokens, so its float run is short. Each session still has to open "
        "233 MB of weights, in both branches."
    ),
    ("t5", "time", "stats sensitivity"): (
        "Its whole network is inside an If that takes both branches. Each node that is tried alone "
        "needs a session of the whole If."
    ),
}
"""By model, by "time" or "memory", and by the names of the commands with spaces between them."""


def stated(model: str, quantity: str, command: str) -> str | None:
    """The reason for a cell, from the command line and through an `Analyzer` alike."""
    for (name, kind, commands), reason in REASONS.items():
        if (name, kind) == (model, quantity) and command in commands.split():
            return reason
    return None
