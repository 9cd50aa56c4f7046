"""Running an encoder-decoder on the user's data: the decoder's samples, and the verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from qanalyze.context.generator import Generator, Interface, Run
from qanalyze.data.split import evenly_spaced
from qanalyze.data.tokens import Tokenizer
from qanalyze.errors import DataError, ModelError
from qanalyze.evaluate.generation import TextChanges
from qanalyze.execute.plain import PlainSession
from qanalyze.execute.runtime import Runtime
from qanalyze.execute.timing import steady_speedup
from qanalyze.execute.trial import trial_run
from qanalyze.folder.generation import GenerationRules
from qanalyze.graph.inputs import Feed
from qanalyze.memory import release_memory
from qanalyze.parallel import in_parallel
from qanalyze.progress import track, waiting
from qanalyze.results.parts import ChangedText
from qanalyze.results.verdict import Verdict

Models = Mapping[str, ir.Model | Path]
"""Replacement models, by the name of the part that each replaces."""

_LATER_STEPS = 3
"""Besides its first step, each text gives this many later steps as samples for the decoder."""
_MOST_SAMPLE_BYTES = 1 << 28
"""The memory for the decoder's samples. Each holds every cache, which for a clip of sound takes
tens of megabytes."""
_TIMED_INPUTS = 2  # each costs a whole generated text in every round
_SECONDS = 1.0  # the time to spend on measuring the speed-up
_MOST_ROUNDS = 5


@dataclass(frozen=True)
class Judged:
    """What other models do to the generated text."""

    verdict: Verdict
    changes_alone: Mapping[str, int]
    """For each replaced part: how many of the changed texts also change with only that part
    replaced."""
    changed: Sequence[ChangedText] = ()


@dataclass
class FloatLoop:
    """The float models of an encoder-decoder. Their sessions are open only while they are used."""

    files: Mapping[str, Path]
    interfaces: Mapping[str, Interface]
    rules: GenerationRules
    runtime: Runtime
    tokenizer: Tokenizer | None
    inputs: Sequence[Feed]
    """The encoder's feeds that the verdict rests on."""

    def close(self) -> None:
        """Free the sessions' memory for other work."""
        vars(self).pop("_generator", None)
        release_memory()

    def decoder_samples(self, inputs: Sequence[Feed]) -> dict[str, list[Feed]]:
        """For each decoder, some of the feeds that it gets while the float models generate."""
        _, *decoders = self.files
        samples: dict[str, list[Feed]] = {name: [] for name in decoders}
        held: dict[int, int] = {}
        every = self._each(self._some_steps, inputs) if inputs else ()
        for steps in track(every, "Generating", len(inputs)):
            for name, feed in steps:
                samples[name].append(feed)
                held |= {id(array): array.nbytes for array in feed.values()}
            if sum(held.values()) > _MOST_SAMPLE_BYTES:
                break
        return samples

    def judge(self, models: Models, *, unseen: bool, quick: bool) -> Judged:
        """Generate with `models` in the place of the float ones, and compare the texts."""
        expected = list(map(self._text, self._expected))
        try:
            runs = {name: self._open(name, model) for name, model in models.items()}
            other = self._generator.swapped(runs)
            found = list(map(self._text, self._generate(other, self.inputs, "Judging")))
        except (DataError, ModelError) as error:
            return Judged(Verdict(grade="broken", reason=str(error)), {})
        changes = TextChanges.of(expected, found)
        verdict = changes.verdict(unseen=unseen)
        if not quick:
            speedup = self._speedup(other)
            verdict = replace(verdict, speedup=speedup, untimed=None if speedup else "unsteady")
        changed = changes.changed
        alone = {}
        if changed:
            inputs, wanted = [self.inputs[i] for i in changed], [expected[i] for i in changed]
            for name in runs:
                one = self._generator.swapped({name: runs[name]})
                texts = map(self._text, self._generate(one, inputs, "Finding the cause"))
                alone[name] = len(TextChanges.of(wanted, list(texts)).changed)
        shown = [ChangedText(expected=expected[i], found=found[i]) for i in changed]
        return Judged(verdict, alone, shown)

    @property
    def cut_short(self) -> int:
        """How many of the float model's texts reached the limit on their length."""
        return sum(tokens[-1] not in self.rules.ends for tokens in self._expected)

    @cached_property
    def _generator(self) -> Generator:
        with waiting("Loading the float models"):
            runs = {name: PlainSession(file, self.runtime).run for name, file in self.files.items()}
        return Generator(self.interfaces, runs, self.rules)

    @cached_property
    def _expected(self) -> list[list[int]]:
        return self._generate(self._generator, self.inputs, "Generating in float")

    def _each(self, work: Any, inputs: Sequence[Feed]) -> Any:
        _ = self._generator  # open the sessions here, not on several threads
        return in_parallel(lambda feed, _: work(feed), inputs, self.runtime.workers)

    def _generate(
        self, generator: Generator, inputs: Sequence[Feed], label: str
    ) -> list[list[int]]:
        return list(track(self._each(generator, inputs), label, len(inputs)))

    def _some_steps(self, feed: Feed) -> list[tuple[str, Feed]]:
        """The first step for one input, and a few from all over the later ones."""
        _, *decoders = self.files
        steps: list[tuple[str, Feed]] = []

        def watched(name: str, step: Feed) -> Mapping[str, Any]:
            steps.append((name, step))
            return self._generator.runs[name](step)

        self._generator.swapped({name: partial(watched, name) for name in decoders})(feed)
        first, *later = steps
        seed = len(steps)
        return [first, *(later[at] for at in evenly_spaced(len(later), _LATER_STEPS, seed))]

    def _open(self, name: str, model: ir.Model | Path) -> Run:
        """Open a session.

        A file is first loaded in a child process, as it may crash the runtime.
        """
        if isinstance(model, Path) and (problem := trial_run(model, self.runtime, None)):
            raise ModelError(f"{model.name} does not load: {problem}")
        session = PlainSession(model, self.runtime)
        if lacking := [y for y in self.interfaces[name].outputs if y not in session.outputs]:
            raise ModelError(f"the model for {name} has no output {lacking[0]!r}.")
        return session.run

    def _text(self, tokens: Sequence[int]) -> str:
        """Decode tokens into text. Without a tokenizer, each token's number stands for a word."""
        written = [
            token for token in tokens[self.rules.text_start :] if token not in self.rules.ends
        ]
        if self.tokenizer is None:
            return " ".join(map(str, written))
        return str(self.tokenizer.decode(written)).strip()

    def _speedup(self, other: Generator) -> float | None:
        """Time the whole loop on inputs of about the median length.

        Both loops take the same steps.
        """
        by_length = sorted(range(len(self.inputs)), key=lambda at: len(self._expected[at]))
        timed = by_length[(len(by_length) - 1) // 2 :][:_TIMED_INPUTS]

        def seconds(generator: Generator) -> float:
            began = self.runtime.clock()
            for at in timed:
                generator(self.inputs[at], like=self._expected[at])
            return self.runtime.clock() - began

        with waiting("Timing the loop"):
            pair = partial(seconds, self._generator), partial(seconds, other)
            return steady_speedup(pair, _SECONDS, _MOST_ROUNDS)
