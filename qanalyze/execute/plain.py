"""A whole model in a session under the default options, as the user's own program opens it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.errors import DataError
from qanalyze.execute.runtime import Runtime, brief
from qanalyze.graph.inputs import Feed
from qanalyze.graph.save import write_scratch_model
from qanalyze.temporary import temporary_folder, writing_temporary_files

_FLOATS = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


class PlainSession:
    """A session that picks its inputs from a feed, and casts floats to the width that it needs.

    Threads may share it.
    """

    def __init__(self, model: ir.Model | Path, runtime: Runtime) -> None:
        with on_disk(model) as path:
            self._session = runtime.plain_session(str(path))
        self._floats = {x.name: _FLOATS.get(x.type) for x in self._session.get_inputs()}
        self.outputs: list[str] = [y.name for y in self._session.get_outputs()]

    def run(self, feed: Feed) -> dict[str, Any]:
        """Every output, by name."""
        values = {
            name: np.asarray(feed[name], kind)
            for name, kind in self._floats.items()
            if name in feed
        }
        try:
            return dict(zip(self.outputs, self._session.run(None, values), strict=True))
        except Exception as error:
            raise DataError(f"the model does not run on this data: {brief(error)}") from error


@contextmanager
def on_disk(model: ir.Model | Path) -> Iterator[Path]:
    """The path of a model: its own file, or a temporary one that lasts as long as the block."""
    if isinstance(model, Path):
        yield model
        return
    with temporary_folder() as folder:
        with writing_temporary_files():
            path = write_scratch_model(model, folder)
        yield path
