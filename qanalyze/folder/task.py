"""What a model's configuration says of its output: the task, the classes and the pooling."""

import re
from collections.abc import Mapping
from typing import Literal

from qanalyze.errors import FormatError, listing
from qanalyze.folder.configuration import Configuration
from qanalyze.results.metrics import TaskName

Pooling = Literal["mean", "cls", "max", "lasttoken"]

_ARCHITECTURES: dict[str, TaskName] = {
    "ForObjectDetection$": "detection",
    "For(Semantic|Image)Segmentation$": "segmentation",
    "ForCTC$": "transcription",
    "(ForCausalLM|LMHeadModel|ForConditionalGeneration)$": "language",
    "For(ImageSuperResolution|ImageToImage)$": "signal",
    "ForDepthEstimation$": "regression",
    "For(.*Classification.*|QuestionAnswering|MaskedLM|MultipleChoice)$": "classification",
    "Model$": "embedding",
}
_PROBLEMS: dict[str, TaskName] = {
    "multi_label_classification": "multilabel",
    "regression": "regression",
}
_POOLINGS: dict[str, Pooling] = {
    "mean": "mean",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean",  # it has the same direction as the mean
    "cls": "cls",
    "cls_token": "cls",
    "max": "max",
    "max_tokens": "max",
    "lasttoken": "lasttoken",
}


def configured_task(configuration: Configuration) -> TaskName | None:
    """The task that transformers, sentence-transformers or timm has saved, or None if none has."""
    if configuration.file("1_Pooling/config.json") is not None:
        return "embedding"
    config = configuration.record("config.json")
    if "architecture" in config and "num_classes" in config:  # timm's
        return "classification" if config["num_classes"] else "embedding"
    names = config.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else ""
    task = next(
        (task for pattern, task in _ARCHITECTURES.items() if re.search(pattern, name)), None
    )
    if task != "classification":
        return task
    labels = config.get("id2label")
    has_one_score = (len(labels) if isinstance(labels, dict) else config.get("num_labels")) == 1
    usual: TaskName = "ranking" if has_one_score and "Sequence" in name else task
    return _PROBLEMS.get(str(config.get("problem_type")), usual)


def configured_classes(configuration: Configuration) -> tuple[str, ...] | None:
    """The class names in the order of the output. None if they are placeholders such as LABEL_0."""
    config = configuration.record("config.json")
    names = config.get("label_names")
    if isinstance(numbered := config.get("id2label"), Mapping):
        names = [numbered.get(str(index)) for index in range(len(numbered))]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        return None
    return None if all(re.fullmatch(r"LABEL_\d+", name) for name in names) else tuple(names)


def configured_pooling(configuration: Configuration) -> Pooling | None:
    """How sentence-transformers makes one vector of the tokens' vectors."""
    settings = configuration.record("1_Pooling/config.json")
    flagged = (key for key, is_on in settings.items() if is_on is True and "pooling_mode_" in key)
    modes = settings.get("pooling_mode") or [key.removeprefix("pooling_mode_") for key in flagged]
    modes = list(map(str, modes if isinstance(modes, list) else [modes]))
    if len(modes) > 1 or (modes and modes[0] not in _POOLINGS):
        raise FormatError(f"its pooling is {listing(modes)}, so the mean of the tokens is judged.")
    return _POOLINGS[modes[0]] if modes else None
