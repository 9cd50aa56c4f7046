"""What the child process of `trial_run` runs. It imports little besides numpy and onnxruntime."""

import time
from typing import Any

from qanalyze.errors import QAnalyzeError
from qanalyze.execute.runtime import Runtime, brief, runner


def try_model(path: str, runtime: Runtime, feed: dict[str, Any] | None) -> tuple[str | None, float]:
    """The problem with the model, if it has one, and the CPU seconds that the trial took."""
    began, problem = time.process_time(), None
    try:
        session = runtime.session(path, {}, optimized=True, prepack=True)
        if feed is not None:
            runner(session, feed)()
    except MemoryError:
        raise
    except QAnalyzeError as error:
        problem = str(error)
    except Exception as error:
        problem = f"onnxruntime cannot run the model: {brief(error)}"
    return problem, time.process_time() - began
