"""How onnxruntime is set up: the provider, threads and operator libraries."""

import os
import platform
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnxruntime as ort

from qanalyze.errors import ModelError, OptionError, listing

CPU = "CPUExecutionProvider"
PARALLEL_BYTES = 1 << 30
_CPU_FLAGS = re.compile(r"avx2|avx512f|avx512_vnni|avx_vnni\w*|amx_int8|asimddp|i8mm|sve")
"""The instruction sets that decide which integer kernels run, and whether they saturate."""
_NOT_IN_NUMPY = re.compile(r"bfloat16|float[48]|int[24]\)")
_NARROW_FLOATS = {
    "bfloat16": 16,
    "float8_e4m3fn": 17,
    "float8_e4m3fnuz": 18,
    "float8_e5m2": 19,
    "float8_e5m2fnuz": 20,
}
"""The float types that numpy lacks, with their numbers in ONNX's `TensorProto.DataType`."""


@dataclass(frozen=True)
class Runtime:
    """The settings of every session in one analysis."""

    provider: str = CPU
    threads: int | None = None
    """The threads of each operator. By default there is one, and batches run side by side."""
    custom_ops: tuple[str, ...] = ()
    provider_options: tuple[tuple[str, str], ...] = ()
    deployed_on: str = "onnxruntime"
    """The target's runtime. If it is another, onnxruntime only simulates it, and fuses nothing."""
    low_memory: bool = False
    """Low-memory mode, for a large model: saving memory comes before speed."""
    _assigned: dict[str, set[str]] = field(default_factory=dict, compare=False, repr=False)
    """The operator types that each provider has taken. It is empty on the CPU provider."""

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """The runtime that a command's options ask for."""
        libraries = options.get("custom_ops") or ()
        libraries = [libraries] if isinstance(libraries, str | os.PathLike) else libraries
        return cls(
            options.get("provider") or CPU,
            options.get("threads"),
            tuple(map(os.fspath, libraries)),
            _pairs(options.get("provider_option") or {}),
        )

    def __post_init__(self) -> None:
        available = ort.get_available_providers()
        wish = str(self.provider).lower().removesuffix("executionprovider") + "executionprovider"
        found = [name for name in available if name.lower() == wish]
        if not found:
            raise OptionError(
                f"--provider {self.provider!r} is not in this onnxruntime, which has "
                f"{listing(available)}. Install the onnxruntime package that offers it."
            )
        object.__setattr__(self, "provider", found[0])
        if self.threads is not None and not (
            type(self.threads) is int and 0 < self.threads <= 1024
        ):
            raise OptionError(f"--threads must be from 1 to 1024, not {self.threads!r}.")
        if self.provider_options and self.provider == CPU:
            raise OptionError("the CPU takes no --provider-option. Name another with --provider.")
        for library in self.custom_ops:
            if not Path(library).is_file():
                raise OptionError(f"--custom-ops {library} does not exist. Check the path.")

    @property
    def workers(self) -> int:
        """How many batches may run at once."""
        if self.threads is not None or self.provider != CPU:
            return 1
        affinity = getattr(os, "sched_getaffinity", None)
        return min(len(affinity(0)) if affinity else os.cpu_count() or 1, 16)

    @property
    def parallel_bytes(self) -> int:
        """Batches run side by side only as far as their live tensors fit in this."""
        return PARALLEL_BYTES // (8 if self.low_memory else 1)

    @property
    def clock(self) -> Callable[[], float]:
        """The clock for timing sessions.

        If they run on the calling thread, it is that thread's CPU time, which leaves out the load
        of other programs. Otherwise it is the wall clock.
        """
        on_this_thread = self.provider == CPU and self.threads in (None, 1)
        return time.thread_time if on_this_thread and _thread_clock_is_fine() else time.perf_counter

    def session(
        self, model: bytes | str, weights: Mapping[str, Any], *, optimized: bool, prepack: bool
    ) -> Any:
        """A session that reads `weights` (OrtValues, which must outlive it) in place."""
        options = ort.SessionOptions()
        if not optimized or self.deployed_on != "onnxruntime":
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.disable_prepacking", "0" if prepack else "1")
        # An arena for each of a hundred sessions would keep every activation's memory for ever.
        _share_one_arena()
        options.add_session_config_entry("session.use_env_allocators", "1")
        if weights:
            options.add_external_initializers(list(weights), list(weights.values()))
        for name, value in weights.items():
            options.add_initializer(name, value)
        return self._open(model, options)

    def plain_session(self, model: bytes | str, fused_to: str | None = None) -> Any:
        """A session under the default options, as a user's program would open it.

        With `fused_to`, onnxruntime saves its graph there, after fusions but before layout changes.
        """
        options = ort.SessionOptions()
        # Sessions that are timed in turn must not spin while another runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if fused_to is not None:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
            options.optimized_model_filepath = fused_to
            key = "session.optimized_model_external_initializers_file_name"
            options.add_session_config_entry(key, "fused.data")
        return self._open(model, options)

    def _open(self, model: bytes | str, options: Any) -> Any:
        options.log_severity_level, options.intra_op_num_threads = 4, self.threads or 1
        for library in self.custom_ops:
            try:
                options.register_custom_ops_library(str(Path(library).resolve()))
            except Exception as error:
                raise OptionError(
                    f"--custom-ops {library} is not an onnxruntime operator library: {brief(error)}"
                ) from error
        if self.provider != CPU:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        try:
            session = ort.InferenceSession(
                model,
                options,
                [self.provider],
                provider_options=[dict(self.provider_options)],
                enable_fallback=0,
            )
        except Exception as error:
            raise ModelError(_load_message(brief(error))) from error
        if session.get_providers()[0] != self.provider:
            raise OptionError(
                f"--provider {self.provider} did not start. Check its drivers and libraries."
            )
        for part in session.get_provider_graph_assignment_info() if self.provider != CPU else ():
            taken = self._assigned.setdefault(part.ep_name, set())
            taken.update(node.op_type for node in part.get_nodes())
        return session

    def describe(self) -> dict[str, Any]:
        """What a result records about the machine. The provider is the one that ran the nodes."""
        provider = CPU if self._assigned.keys() == {CPU} else self.provider
        found = {"provider": provider, "machine": platform.machine(), "cpu_flags": _flags()}
        return found | ({"cpu_fallback": sorted(self._assigned[CPU])} if self.notes else {})

    @property
    def notes(self) -> list[str]:
        """Sentences on the nodes that the chosen provider has left to the CPU."""
        if CPU not in self._assigned:
            return []
        if self.provider not in self._assigned:
            return [f"{self.provider} took no node, so every figure is the CPU's."]
        left = listing(sorted(self._assigned[CPU]))
        return [f"{self.provider} left nodes of these types to the CPU: {left}."]


def _pairs(given: Mapping[str, object] | str | Sequence[str]) -> tuple[tuple[str, str], ...]:
    if not isinstance(given, Mapping):
        parts = [
            str(item).partition("=") for item in ([given] if isinstance(given, str) else given)
        ]
        for key, sign, _ in parts:
            if not (key and sign):
                raise OptionError(
                    f"--provider-option is KEY=VALUE, as in device_id=1, not {key!r}."
                )
        given = {key: value for key, _, value in parts}
    return tuple((str(key), str(value)) for key, value in given.items())


@cache
def _thread_clock_is_fine() -> bool:
    """Whether a thread's CPU time advances between readings that follow each other at once.

    Windows and some sandboxes advance it in ticks of 10 to 16 ms, whatever resolution they report.
    """
    return len({time.thread_time() for _ in range(1000)}) > 20


@cache
def _share_one_arena() -> None:
    memory = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    with suppress(Exception):  # the program that calls us has registered one already
        ort.create_and_register_allocator(memory, ort.OrtArenaCfg(0, 1, -1, -1))


@cache
def _flags() -> list[str]:
    with suppress(OSError):
        words = Path("/proc/cpuinfo").read_text().split("\n\n")[0].split()
        return sorted({word for word in words if _CPU_FLAGS.fullmatch(word)})
    return []


def brief(error: BaseException) -> str:
    """An onnxruntime message without its codes and source locations."""
    text = " ".join(str(error).split())
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", text)
    text = re.sub(r"\S*/\S+\.(?:cc|h|cpp):\d+ .*?\)(?: const)?(?: \[with .*?\])? ", "", text)
    return text[:400].rstrip(". ") + "."


def _load_message(reason: str) -> str:
    if re.search(r"IR version|under development|official released|till opset", reason):
        return (
            f"the model is newer than onnxruntime {ort.__version__}. Upgrade onnxruntime, or "
            f"export with an older opset. It says: {reason}"
        )
    if "is not a registered function/op" in reason:
        return f"the model needs an operator library: pass it with --custom-ops. {reason}"
    return f"onnxruntime cannot load the model: {reason}"


def as_inputs(feed: Mapping[str, Any]) -> dict[str, Any]:
    """Wrap the arrays whose types numpy lacks, such as bfloat16, so that a session takes them."""

    def wrapped(value: Any) -> Any:
        if not isinstance(value, np.ndarray) or value.dtype.name not in _NARROW_FLOATS:
            return value
        raw = value.view(f"u{value.itemsize}")
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(
            raw, _NARROW_FLOATS[value.dtype.name]
        )

    return {name: wrapped(value) for name, value in feed.items()}


def runner(session: Any, feed: Mapping[str, Any]) -> Callable[[], object]:
    """A function that runs the whole of a session, whatever the types of its outputs."""
    inputs = (*session.get_inputs(), *session.get_overridable_initializers())
    values = as_inputs({x.name: feed[x.name] for x in inputs if x.name in feed})
    # The whole graph runs, whichever outputs are fetched.
    if outputs := [y.name for y in session.get_outputs() if not _NOT_IN_NUMPY.search(y.type)]:
        return partial(session.run, outputs, values)
    wrapped = {
        name: x if isinstance(x, ort.OrtValue) else ort.OrtValue.ortvalue_from_numpy(x)
        for name, x in values.items()
    }
    return partial(session.run_with_ort_values, None, wrapped)
