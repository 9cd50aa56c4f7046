"""Telling the ONNX files of a folder apart by their names, without opening them.

Optimum, transformers.js and sentence-transformers name a file after the part of the network that
it holds, and then after its precision: `decoder_model_merged_q4f16.onnx` is a variant of
`decoder_model_merged.onnx`.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from qanalyze.errors import ModelError, listing

_PRECISION = re.compile(
    r"[._-](quant(i[sz]ed)?|qdq|awq|gptq|q?u?int\d+|q\d\w*|w[248](a\d+)?|bnb\d"
    r"|(bf|fp?|float)(8|16)|O[1-4]|(?P<full>(fp?|float)32))(?![a-z0-9])",
    re.IGNORECASE,
)
_MAIN_PARTS = ("model", "decoder_model_merged", "decoder_model")
"""Where a folder has several float models, the first of these is the one that loaders open."""


@dataclass(frozen=True)
class EncoderDecoder:
    """The files of a model that generates text from what its encoder has read."""

    encoder: str
    decoder: str
    """The decoder for the first step. A merged decoder takes the later steps too."""
    decoder_with_past: str | None = None
    """In a split export, the decoder for the later steps."""

    @property
    def names(self) -> list[str]:
        """The file names, in the order in which the models run."""
        return [self.encoder, self.decoder, *filter(None, [self.decoder_with_past])]


@dataclass(frozen=True)
class ModelFolder:
    """A folder on disk, or a repository whose models are downloaded when they are needed."""

    title: str
    """What the user called it."""
    root: Path
    names: Sequence[str]
    """The paths of its ONNX files inside it, with forward slashes."""
    fetch: Callable[[str], object] = str
    """A function that makes sure that the model of a given name is on disk."""
    chosen: str | None = None
    """The model that the user named, as in `hf:OWNER/NAME/FILE`."""

    def path(self, name: str) -> Path:
        """The path of one of its models, which is downloaded first if need be."""
        self.fetch(name)
        return self.root / name

    @property
    def float_parts(self) -> dict[str, str]:
        """The float file of each part of the network."""
        parts: dict[str, str] = {}
        for name in filter(_is_float, self.names):
            parts.setdefault(part_of(name), name)
        return parts

    @property
    def encoder_decoder(self) -> EncoderDecoder | None:
        """Its float encoder and decoder, if it has both and the user has chosen neither."""
        parts = self.float_parts
        if self.chosen is not None or "encoder_model" not in parts:
            return None
        encoder = parts["encoder_model"]
        if "decoder_model_merged" in parts:
            return EncoderDecoder(encoder, parts["decoder_model_merged"])
        if "decoder_model" in parts:
            later = parts.get("decoder_with_past_model")
            return EncoderDecoder(encoder, parts["decoder_model"], later)
        return None

    @property
    def main(self) -> str:
        """The model that stands for the folder: the chosen one, the only one, or its float one."""
        if self.chosen is not None or len(self.names) == 1:
            return self.chosen or self.names[0]
        parts = self.float_parts
        if (several := self.encoder_decoder) is not None:
            candidates = several.names
        elif "encoder_model" in parts and any("decoder_model" in name for name in self.names):
            raise ModelError(
                f"{self.title} has a float encoder, but no float decoder. Export that too, or name "
                f"the encoder alone: {self.title.rstrip('/')}/{parts['encoder_model']}."
            )
        elif usual := [parts[part] for part in _MAIN_PARTS if part in parts]:
            candidates = usual[:1]
        else:
            candidates = [parts[p] for p in parts if not any(_extends(p, other) for other in parts)]
        if len(candidates) == 1:
            return candidates[0]
        held = "several models" if candidates else "no float model, but several others"
        candidates = candidates or list(self.names)
        raise ModelError(
            f"{self.title} holds {held}: {listing(candidates)}. Name one, as in "
            f"{self.title.rstrip('/')}/{candidates[0]}."
        )

    def variants_of(self, model: str) -> list[str]:
        """The other files that were made from a float model."""
        part = part_of(model)
        return [
            name
            for name in self.names
            if (part_of(name) == part and not _is_float(name))
            or (_extends(part_of(name), part) and not part_of(name).endswith("_merged"))
        ]


def part_of(name: str) -> str:
    """A file's name without its folder, its precision and its suffix."""
    stem = PurePosixPath(name).stem
    precision = _PRECISION.search(stem)
    return stem if precision is None else stem[: precision.start()]


def _is_float(name: str) -> bool:
    return all(found["full"] for found in _PRECISION.finditer(PurePosixPath(name).stem))


def _extends(part: str, other: str) -> bool:
    """Whether `part` is `other` with a suffix, as `model_mine` is `model` with one."""
    return part.startswith((f"{other}_", f"{other}."))
