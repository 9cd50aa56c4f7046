"""The files that describe a model: its task, its tokenizer, and how its inputs are prepared."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Self

from qanalyze.records import read_json

MODEL_SUBFOLDER = "onnx"
"""Where a repository on the Hugging Face Hub keeps its ONNX files, under its configuration."""
_FILES = (
    "config.json",
    "generation_config.json",
    "genai_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "sentence_bert_config.json",
    "modules.json",
    "1_Pooling/config.json",
)
"""The files that are read. If one of them changes, the cached data is prepared again."""
_COMPANIONS = re.compile(
    rf"({MODEL_SUBFOLDER}/)?("
    r"(generation_|genai_|(video_)?(pre)?processor_|tokenizer_|sentence_\w+_)?config\.json"
    r"|(config_sentence_transformers|modules|tokenizer|special_tokens_map|added_tokens|normalizer"
    r"|chat_template|vocab|vocab-src|vocab-tgt|target_vocab)\.json"
    r"|(vocab|merges)\.txt|chat_template\.jinja|(tokenizer|spiece|spm|sentencepiece(\.bpe)?)\.model"
    r"|(source|target)\.spm|(LICEN[SC]E|NOTICE)(\.md|\.txt)?)"
    r"|[1-9]_[A-Z]\w*/(config\.json|model\.safetensors|pytorch_model\.bin)"
)
"""The files that are copied along with a model. The last line matches the modules that
sentence-transformers runs after the model, such as `2_Dense`."""


def is_companion(name: PurePosixPath) -> bool:
    """Whether this file in a model's folder is a licence, or something that a loader needs."""
    return _COMPANIONS.fullmatch(str(name)) is not None


@dataclass(frozen=True)
class Configuration:
    """The configuration files of one model. A model that was given in memory has none."""

    folders: tuple[Path, ...] = ()
    """Where they are looked for, the nearest first."""

    @classmethod
    def beside(cls, model: Path) -> Self:
        """The configuration in the model's folder, and in the one above for `onnx/model.onnx`."""
        folder = model.absolute().parent
        return cls((folder, folder.parent) if folder.name == MODEL_SUBFOLDER else (folder,))

    @property
    def files(self) -> list[Path]:
        """The configuration files that exist."""
        return [file for name in _FILES if (file := self.file(name)) is not None]

    def file(self, name: str) -> Path | None:
        """The file of this name, if there is one."""
        candidates = (folder / name for folder in self.folders)
        return next((file for file in candidates if file.is_file()), None)

    def record(self, name: str) -> Mapping[str, Any]:
        """The settings in a JSON file. They are empty if there is no such file."""
        file = self.file(name)
        record = None if file is None else read_json(file, "model's configuration")
        return record if isinstance(record, Mapping) else {}
