"""Python imports this file at its start, as its copy comes first on PYTHONPATH.

It waits until the program imports onnxruntime, and then installs the hook. It also steps aside for
the `sitecustomize` that Python would have imported without it.
"""

import importlib
import importlib.util
import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow the start of every child process
if TYPE_CHECKING:
    from typing import Any

_SITE = os.path.dirname(os.path.abspath(__file__))
_SPOOL = os.path.dirname(_SITE)
_SESSIONS = "onnxruntime.capi.onnxruntime_inference_collection"


def _install() -> None:
    try:
        name = os.path.basename(_SPOOL)  # unique, as one hook may run inside another
        spec: Any = importlib.util.spec_from_file_location(
            name, os.path.join(_SPOOL, "hook", "__init__.py")
        )
        sys.modules[name] = importlib.util.module_from_spec(spec)
        importlib.import_module(name + ".install").install(_SPOOL)
    except Exception as error:
        import contextlib

        with contextlib.suppress(OSError), open(os.path.join(_SPOOL, "fault.txt"), "w") as file:
            file.write(ascii(error))


class _Finder:
    """Finds onnxruntime's module of sessions as usual, and installs the hook once it has run."""

    is_searching = False

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != _SESSIONS or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_install(module: "Any") -> None:
                execute(module)
                if module.__name__ == _SESSIONS:
                    _install()

            spec.loader.exec_module = execute_and_install
        return spec


def _step_aside() -> None:
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _SITE]
    this = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize") is None:
        sys.modules["sitecustomize"] = this
    else:
        importlib.import_module("sitecustomize")


if __name__ == "sitecustomize":
    if _SESSIONS in sys.modules:
        _install()
    else:
        sys.meta_path.insert(0, _Finder())
    _step_aside()
