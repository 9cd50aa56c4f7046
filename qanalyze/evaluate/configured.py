"""The task that a config.json beside the model gives, as transformers and timm write one."""

import re
from pathlib import Path
from typing import Any

from qanalyze.records import read_json
from qanalyze.results.metrics import TaskName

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


def configured_task(path: Path) -> TaskName | None:
    """None if the file does not say."""
    config: Any = read_json(path, "configuration")
    if not isinstance(config, dict):
        return None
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
