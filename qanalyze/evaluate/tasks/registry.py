"""Every task, in the order in which they are tried on an output."""

from qanalyze.evaluate.tasks.classification import Classification
from qanalyze.evaluate.tasks.detection import Detection
from qanalyze.evaluate.tasks.embedding import Embedding
from qanalyze.evaluate.tasks.language import Language
from qanalyze.evaluate.tasks.multilabel import MultiLabel
from qanalyze.evaluate.tasks.ranking import Ranking
from qanalyze.evaluate.tasks.regression import Regression
from qanalyze.evaluate.tasks.segmentation import Segmentation
from qanalyze.evaluate.tasks.signal import Signal
from qanalyze.evaluate.tasks.task import Task
from qanalyze.evaluate.tasks.transcription import Transcription

_IN_ORDER: tuple[type[Task], ...] = (
    Detection,
    Language,
    Segmentation,
    Transcription,
    MultiLabel,
    Ranking,
    Classification,
    Embedding,
    Signal,
    Regression,
)
TASKS: dict[str, type[Task]] = {task.name: task for task in _IN_ORDER}
