"""A command on an encoder and its decoder, judged by the text that they generate.

1. The user's data is read for the encoder. Some of it calibrates, and the rest judges.
2. The float models generate from it, which gives the decoder its samples.
3. The command runs on each part.
4. The loop runs again with the new parts, and the texts are compared.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from qanalyze.commands.several.encoder_data import EncoderData
from qanalyze.commands.several.judging import FloatLoop, Judged, Models
from qanalyze.commands.several.parts import (
    WEIGHTS_ONLY,
    Call,
    divided_options,
    joined_fields,
    names_in,
    part_row,
)
from qanalyze.context.generator import Interface
from qanalyze.context.model import ModelContext
from qanalyze.data import DataOptions
from qanalyze.data.decoder import token_input
from qanalyze.data.folders import short_name
from qanalyze.data.tokens import Tokenizer
from qanalyze.errors import ModelError, OptionError
from qanalyze.evaluate.grading import as_estimate
from qanalyze.evaluate.verdict import NO_DATA, sized
from qanalyze.folder.generation import GenerationRules
from qanalyze.folder.hub import is_repository
from qanalyze.folder.layout import ModelFolder, part_of
from qanalyze.folder.opening import open_folder
from qanalyze.graph.load import load_model
from qanalyze.results.parts import PartRow, PartsResult
from qanalyze.results.variants import VariantRow, VariantsResult
from qanalyze.results.verdict import Verdict

_MOST_TEXTS = 256
"""The number of texts that are drawn from the data, unless `--samples` says otherwise."""
_MOST_OTHER_INPUTS = 64
"""The same for sound and images, which take far longer."""
_ENCODER_ONLY = {"mask", "calib", "stand_in", *(f.name for f in fields(DataOptions))} - {"seed"}
_OF_THE_TEXT = ("task", "max_drop", "show_samples")
"""Options for the verdict on the generated text, which no part gets."""
_MAKES_MODELS = ("quantize", "stats", "validate", "compress_weights", "tune")


@dataclass
class EncoderDecoderRun:
    """One call on the folder."""

    call: Call
    folder: ModelFolder
    names: Sequence[str]
    """The encoder, and then the decoders."""

    def __post_init__(self) -> None:
        call = self.call
        call.check(f"{self.folder.title.rstrip('/')}/{self.names[0]}")
        if call.get("task") not in (None, "generation"):
            raise OptionError(
                "an encoder with a decoder is judged as generation. Leave --task out."
            )
        if call.get("max_drop") is not None and call.command != "validate":
            raise OptionError(
                "--max-drop cannot steer a search over several models. Give a limit in dB or a "
                "size, and then check the text with `qanalyze validate --max-drop`."
            )
        self.files = {name: self.folder.path(name) for name in self.names}
        self.interfaces, self.sizes, names = dict[str, Interface](), dict[str, int](), {}
        for name, file in self.files.items():
            loaded = load_model(file)
            self.interfaces[name], self.sizes[name] = Interface.of(loaded.model), loaded.size
            names[name] = names_in(loaded.model)
        takes_text = token_input(self.interfaces[self.names[0]].inputs) is not None
        most = None if call.data is None else _MOST_TEXTS if takes_text else _MOST_OTHER_INPUTS
        shared = {key: value for key, value in call.options.items() if key not in _OF_THE_TEXT}
        shared["samples"] = call.get("samples") or most
        self.options = divided_options(shared, names, self.sizes)
        self.notes: list[str] = []

    def result(self) -> PartsResult | VariantsResult:
        """Run the command."""
        call, other = self.call, self.call.arguments.get("other")
        if call.command == "compare" and other is None:
            return self._variants()
        if call.command == "check":  # which needs no data
            return self._checked()
        results, others = {}, {} if other is None else self._partners(other)
        if call.command != "validate" or other is None:
            results = self._run_parts(others)
        rows = [
            part_row(name, size, results[name])
            if results
            else PartRow(name=name, bytes_before=size)
            for name, size in self.sizes.items()
        ]
        rows = [replace(r, bytes_after=_size(others[r.name])) if others else r for r in rows]
        joined = joined_fields(call, self._title, rows, results)
        joined["settings"] = self._settings | joined["settings"]
        joined["_inputs"] += (*self._read, *others.values())
        if not others and (call.command not in _MAKES_MODELS or joined["_model"] is None):
            return PartsResult(**joined, notes=self.notes)
        judged = self._judge(others or {name: r._model.file.model for name, r in results.items()})
        verdict = sized(judged.verdict, joined["bytes_before"], joined["bytes_after"])
        verdict = replace(verdict, calibration_unknown=bool(others))
        # A part's own grade is left out, as only the text matters and the two often disagree.
        alone = judged.changes_alone
        joined["parts"] = [replace(r, grade=None, changes_alone=alone.get(r.name)) for r in rows]
        if call.command == "validate":
            joined |= {"results": {}, "_model": None, **_gate(verdict, call.get("max_drop"))}
        changed = list(judged.changed) if call.get("show_samples") else []
        return PartsResult(**joined, verdict=verdict, changed=changed, notes=self.notes)

    def _checked(self) -> PartsResult:
        call = self.call
        results = {
            name: call.run(name, file, None, call.options) for name, file in self.files.items()
        }
        rows = [part_row(name, size, results[name]) for name, size in self.sizes.items()]
        return PartsResult(**joined_fields(call, self._title, rows, results))

    @cached_property
    def _data(self) -> EncoderData:
        call, encoder = self.call, self.names[0]
        context = ModelContext(self.files[encoder], call.data, self.options[encoder])
        learns = call.command in _MAKES_MODELS and call.arguments.get("other") is None
        data = EncoderData.of(context, holds_out=learns, judges_all=bool(call.get("samples")))
        self.notes += data.result_fields["notes"]
        return data

    @cached_property
    def _loop(self) -> FloatLoop:
        data = self._data
        if data.tokenizer is None:
            self.notes.append("No tokenizer.json lies beside the models, so tokens count as words.")
        return FloatLoop(
            self.files,
            self.interfaces,
            GenerationRules.of(data.configuration),
            replace(data.runtime, low_memory=False),
            None if data.tokenizer is None else Tokenizer(data.tokenizer),
            data.judged,
        )

    @property
    def _settings(self) -> dict[str, Any]:
        return {**self._data.result_fields["settings"], "model": self._title}

    @property
    def _title(self) -> str:
        title = self.folder.title
        return title if is_repository(title) else short_name(Path(title))

    @property
    def _read(self) -> tuple[Path, ...]:
        return *self._data.result_fields["_inputs"], *self.files.values()

    def _run_parts(self, others: Mapping[str, Path]) -> dict[str, Any]:
        """Run the command on each part, with `quick`, as only the whole loop is judged."""
        call, encoder = self.call, self.names[0]
        call = replace(call, command="quantize") if call.command == "validate" else call
        samples = self._loop.decoder_samples(self._data.learned_from)
        self._loop.close()
        results = {}
        for name in self.names:
            options = self.options[name]
            if name != encoder:
                options = {key: value for key, value in options.items() if key not in _ENCODER_ONLY}
                options |= {"scheme": WEIGHTS_ONLY} if self.call.leaves_scheme_open else {}
            if call.command in ("quantize", "stats", "compare", "compress_weights"):
                options = options | {"quick": True}
            data = call.data if name == encoder else samples.pop(name, None) or None
            second: dict[str, Any] = {"other": others[name]} if others else {}
            if "others" in call.arguments:
                second["others"] = [self._partners(x)[name] for x in call.arguments["others"]]
            part = call if call.command == self.call.command else replace(call, arguments={})
            result = part.run(name, self.files[name], data, options, **second)
            if name != encoder and data is not None:
                result = replace(result, settings=result.settings | {"data": "the generated steps"})
            results[name] = _into_folder(result)
            self._loop.close()
        if self.call.leaves_scheme_open:
            self.notes.append(
                "A decoder makes one token at a time, so only its weights are quantized. --scheme "
                "gives every model the same one."
            )
        return results

    def _judge(self, models: Models) -> Judged:
        if not self._data.judged:
            return Judged(Verdict(reason=NO_DATA), {})
        loop = self._loop
        judged = loop.judge(models, unseen=self._data.is_unseen, quick=bool(self.call.get("quick")))
        if loop.cut_short:
            note = f"{loop.cut_short} of the texts were stopped at {loop.rules.longest} tokens."
            if note not in self.notes:
                self.notes.append(note)
        if self._data.is_stand_in and judged.verdict.headline is not None:
            return replace(judged, verdict=as_estimate(judged.verdict))
        return judged

    def _partners(self, other: Any) -> dict[str, Path]:
        """For each part, the file of the same part in another folder."""
        if (folder := open_folder(other)) is None:
            raise OptionError(
                f"{self.folder.title} has an encoder and a decoder, so the other model must be a "
                "folder too."
            )
        partners = {}
        for name in self.names:
            alike = [found for found in folder.names if part_of(found) == part_of(name)]
            same = [found for found in alike if Path(found).name == Path(name).name]
            if len(same or alike) != 1:
                raise ModelError(
                    f"{folder.title} has {len(alike) or 'no'} files for {part_of(name)}. Give a "
                    "folder with one for each model."
                )
            partners[name] = folder.path((same or alike)[0])
        return partners

    def _variants(self) -> VariantsResult:
        """Compare the folder's variants.

        A variant is all the files of one precision. A part that has no such file stays in float.
        """
        if self.call.get("fail_below") is not None:
            raise OptionError(
                "these variants are judged by their text, which has no QSNR for --fail-below. Gate "
                "one with `qanalyze validate FOLDER OTHER --max-drop 0.05`."
            )
        sets: dict[str, dict[str, str]] = {}
        for name in self.names:
            for variant in self.folder.variants_of(name):
                suffix = Path(variant).name.removeprefix(part_of(name))
                sets.setdefault(f"*{suffix}", {})[name] = variant
        if not sets:
            raise ModelError(
                f"{self.folder.title} holds no quantized variant. Name a second folder, or run "
                "`qanalyze stats` to see what quantizing would do."
            )
        rows, whole, read = [], sum(self.sizes.values()), list[Path]()
        for title, variants in sets.items():
            files = {name: self.folder.path(variant) for name, variant in variants.items()}
            size = sum(_size(files[n]) if n in files else self.sizes[n] for n in self.names)
            verdict = replace(self._judge(files).verdict, calibration_unknown=True)
            rows.append(VariantRow.of(title, size, sized(verdict, whole, size)))
            read += files.values()
        return VariantsResult(
            settings=self._settings,
            notes=self.notes,
            samples=len(self._data.judged),
            bytes_before=whole,
            variants=sorted(rows, key=lambda row: row.bytes),
            _inputs=(*self._read, *read),
        )


def _into_folder(result: Any) -> Any:
    """Make a part's model save into a folder, since the user gave a folder."""
    if (made := getattr(result, "_model", None)) is None:
        return result
    destination = replace(made.destination, expects_folder=True)
    return replace(result, _model=replace(made, destination=destination))


def _size(file: Path) -> int:
    """A model's size in bytes, including its external data files."""
    try:
        return load_model(file).size
    except ModelError:
        return file.stat().st_size  # the verdict says what is wrong with it


def _gate(verdict: Verdict, max_drop: float | None) -> dict[str, Any]:
    """Check the word error rate against `--max-drop`, and return the result's fields for that."""
    if max_drop is None:
        return {}
    missed = verdict.fault and f"--max-drop cannot be met: {verdict.fault}"
    if missed is None and verdict.headline is not None and verdict.headline.value > max_drop:
        missed = f"{verdict.headline.phrase}, and --max-drop is {max_drop:g}."
    return {"target_met": missed is None, "missed": missed}
