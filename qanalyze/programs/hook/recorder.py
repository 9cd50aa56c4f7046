"""The hook of `record`: it copies each model, and keeps a sample of its feeds."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from .feeds import BoundPointer, write_feed
from .sampling import Sampler, SpooledFeed
from .sessions import SessionHook
from .sources import ModelFiles, UnrecordableError, copy_model
from .tally import CALLS

_FEED_KEYWORDS = ("input_feed", "input_dict_ort_values")


class Recorder(SessionHook):
    """Records the feeds of each session.

    An IOBinding cannot be asked for its inputs, so the methods that bind them are wrapped too.
    """

    def __init__(self, spool: Path, samples: int, max_bytes: int) -> None:
        self._limits = samples, max_bytes
        self._bound: Any = weakref.WeakKeyDictionary()
        """For each IOBinding, the arguments of the last call that bound each input."""
        super().__init__(spool)
        for name in ("bind_cpu_input", "bind_ortvalue_input", "bind_input"):
            self.patch(self.runtime.IOBinding, name, self._wrap_binding)
        self.patch(self.runtime.IOBinding, "clear_binding_inputs", self._wrap_clearing)

    def new_tally(self, model_folder: Path) -> Sampler:
        return Sampler(model_folder, *self._limits)

    def add_model(self, session: Any, model: ModelFiles) -> None:
        copy_model(session, model, self.spool / model.sha256 / "copy")
        super().add_model(session, model)

    def wrap_opening(self, original: Any) -> Any:
        def opening(session: Any, *args: Any, **kwargs: Any) -> None:
            original(session, *args, **kwargs)
            self.forget(session)
            self.model_of(session)  # now, as the program may delete the file before the first run

        return opening

    def wrap_run(self, original: Any) -> Any:
        feed_of = self._bound_feed if original.__name__ == "run_with_iobinding" else _given_feed

        def any_run(session: Any, *args: Any, **kwargs: Any) -> Any:
            sampler = self.tallies.get(id(session)) or self.first_run(session)
            if sampler is not None:
                call = next(sampler.calls)
                sampler.counters[CALLS] = call + 1
                if chosen := sampler.choose(call):
                    feed = partial(feed_of, session, args, kwargs)
                    with self._keeping(session, sampler, chosen, feed):
                        return original(session, *args, **kwargs)
            return original(session, *args, **kwargs)

        def run(session: Any, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
            """Like `any_run`, but without `*args`, whose cost shows beside a model of 7 µs."""
            sampler = self.tallies.get(id(session)) or self.first_run(session)
            if sampler is not None:
                call = next(sampler.calls)
                sampler.counters[CALLS] = call + 1
                if call >= sampler.next_call and (chosen := sampler.choose(call)):
                    with self._keeping(session, sampler, chosen, partial(dict, input_feed)):
                        return original(session, output_names, input_feed, run_options)
            return original(session, output_names, input_feed, run_options)

        return run if original.__name__ == "run" else any_run

    @contextmanager
    def _keeping(
        self, session: Any, sampler: Sampler, chosen: SpooledFeed, feed: Callable[[], Any]
    ) -> Iterator[None]:
        """Keep the feed of the call in the block.

        It is written before the call, which may overwrite a bound buffer. It joins the sample only
        after the call, which may refuse it.
        """
        staged = f"{sampler.folder}{os.sep}.{sampler.process}_{chosen.call}"
        size, fault = 0, None
        try:
            inputs = (*session._inputs_meta, *session._overridable_initializers)
            size = write_feed(staged, feed(), {meta.name: meta.type for meta in inputs})
        except Exception as error:
            fault = error
        try:
            yield
        except BaseException:
            with suppress(OSError):
                os.unlink(staged)
            raise
        try:
            if fault is not None:
                raise fault
            sampler.add(chosen._replace(size=size), staged)
        except Exception as error:
            self.report(session, "had calls that were not recorded", error)

    def _wrap_binding(self, original: Any) -> Any:
        def bind(binding: Any, name: str, *args: Any, **kwargs: Any) -> None:
            original(binding, name, *args, **kwargs)
            self._bound.setdefault(binding, {})[name] = args, kwargs

        return bind

    def _wrap_clearing(self, original: Any) -> Any:
        def clear(binding: Any) -> None:
            original(binding)
            self._bound.pop(binding, None)

        return clear

    def _bound_feed(self, session: Any, args: Any, kwargs: Any) -> dict[str, Any]:
        feed = {}
        binding = args[0] if args else kwargs["iobinding"]
        for name, (values, keywords) in self._bound.get(binding, {}).items():
            given = [*values, *keywords.values()]
            feed[name] = given[0] if len(given) == 1 else BoundPointer(*values, **keywords)
        for meta in session._inputs_meta:
            if meta.name not in feed and not meta.type.startswith("optional"):
                raise UnrecordableError(
                    f"its input {meta.name!r} was bound before the recording began. Bind it again"
                )
        return feed


def _given_feed(session: Any, args: Any, kwargs: Any) -> Any:
    return args[1] if len(args) > 1 else next(kwargs[k] for k in _FEED_KEYWORDS if k in kwargs)
