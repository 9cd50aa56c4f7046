"""The hook of `replay`: it swaps the program's models for other files, and times every call."""

from __future__ import annotations

from pathlib import Path
from time import perf_counter_ns
from typing import Any

from .sessions import SessionHook
from .tally import CALLS, NANOSECONDS, Tally


class Swapper(SessionHook):
    """Opens other files in place of the program's models. `swaps` has them by model digest."""

    def __init__(self, spool: Path, swaps: dict[str, str]) -> None:
        self._swaps = swaps
        super().__init__(spool)

    def wrap_opening(self, original: Any) -> Any:
        def opening(session: Any, *args: Any, **kwargs: Any) -> None:
            self.forget(session)
            model = self.model_of(session)
            if model is None or model.sha256 not in self._swaps:
                original(session, *args, **kwargs)
                return
            source, options = (session._model_path, session._model_bytes), session._sess_options
            saved_to = options.optimized_model_filepath if options else ""
            session._model_path, session._model_bytes = self._swaps[model.sha256], None
            if saved_to:  # onnxruntime would write our model over the program's file
                options.optimized_model_filepath = ""
            try:
                original(session, *args, **kwargs)
            except Exception as error:
                self.report(session, "did not load in the program's onnxruntime", error)
                raise
            finally:
                session._model_path, session._model_bytes = source
                if saved_to:
                    options.optimized_model_filepath = saved_to

        return opening

    def wrap_run(self, original: Any) -> Any:
        def run(session: Any, *args: Any, **kwargs: Any) -> Any:
            tally = self.tallies.get(id(session)) or self.first_run(session)
            start = perf_counter_ns()
            outputs = original(session, *args, **kwargs)
            _count(tally, start)
            return outputs

        def run_async(
            session: Any,
            output_names: Any,
            input_feed: Any,
            callback: Any,
            *args: Any,
            **kwargs: Any,
        ) -> Any:
            tally = self.tallies.get(id(session)) or self.first_run(session)
            start = perf_counter_ns()

            def finished(*results: Any) -> Any:
                _count(tally, start)
                return callback(*results)

            return original(session, output_names, input_feed, finished, *args, **kwargs)

        return run_async if original.__name__ == "run_async" else run


def _count(tally: Tally | None, start: int) -> None:
    elapsed = perf_counter_ns() - start
    if tally is not None:
        with tally.lock:
            tally.counters[CALLS] += 1
            tally.counters[NANOSECONDS] += elapsed
