"""Running a model in its target's own runtime. Each runs in a child process, as it may crash."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import onnx_ir as ir

from qanalyze.errors import DataError, ModelError, QAnalyzeError
from qanalyze.execute.child import Child, ChildError, CrashError
from qanalyze.execute.plain import on_disk
from qanalyze.execute.runtime import Runtime, brief
from qanalyze.execute.segment import Segment
from qanalyze.execute.vendor_worker import HtpModel, OpenVinoModel, seconds_of_run
from qanalyze.graph.traverse import name_of


@dataclass(frozen=True)
class Vendor:
    """A runtime that can be installed beside onnxruntime."""

    title: str
    package: str
    is_simulator: bool = False
    """Whether it only simulates the device. A simulator is slow, so it gets few samples."""
    is_timed: bool = False
    """Whether it can run the float model too, and its speed here says something of the target."""

    @property
    def is_installed(self) -> bool:
        """Whether its package is installed. The package is not imported."""
        return find_spec(self.package.replace("-", "_")) is not None


VENDORS = {
    "openvino": Vendor("OpenVINO", "openvino", is_timed=True),
    "qnn": Vendor("Qualcomm's HTP simulator", "onnxruntime-qnn", is_simulator=True),
    "litert": Vendor("LiteRT", "ai-edge-litert"),
}
_ONNX_READERS: dict[str, type[OpenVinoModel | HtpModel]] = {
    "openvino": OpenVinoModel,
    "qnn": HtpModel,
}


def installed_vendor(runtime: Runtime) -> Vendor | None:
    """The target's runtime, if that is not onnxruntime and is installed."""
    vendor = VENDORS.get(runtime.deployed_on)
    return vendor if vendor and vendor.is_installed else None


class VendorSession(Segment):
    """A whole model, compiled by a runtime that reads ONNX. LiteRT's is in `litert.py`."""

    def __init__(self, model: ir.Model, runtime: Runtime) -> None:
        self.nodes = list(model.graph)
        self.inputs = [name_of(v) for v in model.graph.inputs if not v.is_initializer()]
        self.outputs = list(dict.fromkeys(map(name_of, model.graph.outputs)))
        self._vendor, self._child = VENDORS[runtime.deployed_on], Child()
        self._model_class = _ONNX_READERS[runtime.deployed_on]
        # The file lasts as long as the child does, as a runtime may map the weights from it.
        cleanup = ExitStack()
        weakref.finalize(self, cleanup.close)
        path = cleanup.enter_context(on_disk(model))
        cleanup.callback(self._child.close)
        with self._reporting(ModelError, "refuses"):
            self._child.keep(self._model_class, str(path), runtime.threads)

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        # The file holds the default of an input that is not fed.
        feed = {name: values[name] for name in self.inputs if name in values}
        with self._reporting():
            results = self._child.call(self._model_class.run, feed, self.outputs)
        return dict(zip(self.outputs, results, strict=True))

    def seconds(self, feed: Mapping[str, Any]) -> float:
        """The time of one run, as the child measures it."""
        with self._reporting():
            return self._child.call(seconds_of_run, dict(feed))

    def integer_kernels(self) -> Sequence[str]:
        """For each integer kernel that OpenVINO has compiled, the names of its nodes."""
        with self._reporting():
            return self._child.call(OpenVinoModel.integer_kernels)

    @contextmanager
    def _reporting(
        self, kind: type[QAnalyzeError] = DataError, verb: str = "cannot run"
    ) -> Iterator[None]:
        """Turn a failure in the child into an error of this `kind` that names the runtime."""
        try:
            yield
        except (ChildError, CrashError) as error:
            reason = f"it crashes ({error})." if isinstance(error, CrashError) else brief(error)
            raise kind(f"{self._vendor.title} {verb} the model: {reason}") from error
