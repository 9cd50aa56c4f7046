"""A process that holds one `Analyzer`. It reads a call from each line of stdin, and answers it."""

import json
import sys
import tempfile
from pathlib import Path

import qanalyze


def call(
    analyzer: qanalyze.Analyzer, method: str, others: list[str], options: dict, save: bool
) -> dict[str, str]:
    """Call a method and save its model, as the command does. Return how that ended."""
    try:
        result = getattr(analyzer, method)(*others, **options)
        if save:
            with tempfile.TemporaryDirectory() as work:
                result.save(Path(work, "out.onnx"))
    except qanalyze.QAnalyzeError as error:
        return {"outcome": "refused", "message": str(error)}
    except Exception as error:
        return {"outcome": "crashed", "message": f"{type(error).__name__}: {error}"}
    if getattr(result, "target_met", None) is False:
        return {"outcome": "refused", "message": "The target is missed."}
    return {"outcome": "done"}


if __name__ == "__main__":
    model, data, defaults = sys.argv[1:]
    held = qanalyze.Analyzer(model, data, **json.loads(defaults))
    for line in sys.stdin:
        print(json.dumps(call(held, **json.loads(line))), flush=True)
