"""Matching the names and patterns of `--state` against a model's inputs and outputs."""

import re
from collections.abc import Mapping, Sequence

from qanalyze.errors import OptionError, UnknownNameError, listing, suggest


def expand_states(
    given: Mapping[str, str], inputs: Sequence[str], outputs: Sequence[str]
) -> dict[str, str]:
    """For each input that `--state` names, the output that feeds it.

    In `cached_*=new_cached_*`, each `*` on the right stands for what the same one matched on the
    left. A pattern takes only the inputs whose output exists, so `*=new_*` leaves out the signal.
    A pair of exact names overrules a pattern.
    """
    exact: dict[str, str] = {}
    matched: dict[str, str] = {}
    for state, output in given.items():
        if "*" not in state or state in inputs:
            _require(state, inputs, "input")
            _require(output, outputs, "output")
            exact[state] = output
            continue
        for name, fed_by in _matches(state, output, inputs, outputs).items():
            if name not in given and matched.setdefault(name, fed_by) != fed_by:
                raise OptionError(f"--state gives two outputs for {name!r}. Keep one.")
    return matched | exact


def _require(name: str, known: Sequence[str], kind: str) -> None:
    if name not in known:
        raise UnknownNameError(
            f"--state names {name!r}, which is not an {kind}. {suggest(name, known)}"
        )


def _matches(
    state: str, output: str, inputs: Sequence[str], outputs: Sequence[str]
) -> dict[str, str]:
    if state.count("*") != output.count("*"):
        raise OptionError(
            f"--state is '{state}={output}'. Give both sides the same number of *, as in "
            "'cached_*=new_cached_*'."
        )
    pattern = re.compile("(.*)".join(map(re.escape, state.split("*"))))
    pairs = {}
    for name in inputs:
        if match := pattern.fullmatch(name):
            pieces = zip(output.split("*"), (*match.groups(), ""), strict=True)
            pairs[name] = "".join(text + wildcard for text, wildcard in pieces)
    if not pairs:
        raise UnknownNameError(
            f"the pattern {state!r} of --state matches no input. The inputs are {listing(inputs)}."
        )
    found = {name: fed_by for name, fed_by in pairs.items() if fed_by in outputs}
    if not found:
        raise UnknownNameError(
            f"the pattern {output!r} of --state matches no output: it stands for "
            f"{listing(pairs.values(), 3)}, and the outputs are {listing(outputs)}."
        )
    return found
