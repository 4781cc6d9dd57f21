"""The one boundary between the script and the harness's own work inside a rank."""

import functools
import gc
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import ParamSpec, TypeVar, cast

import torch

from harness.errors import Unverified
from harness.rank.event_sender import EventSender
from harness.torch_compat import MissingName

P = ParamSpec("P")
T = TypeVar("T")


class Boundary:
    def __init__(self, device: torch.device, sender: EventSender) -> None:
        self.inside = False
        self.device, self._sender = device, sender
        self._seconds = self._queued = self._entered_at = self._queued_at_entry = 0.0
        self._schedstat: int | None = None
        with suppress(OSError):
            self._schedstat = os.open("/proc/thread-self/schedstat", os.O_RDONLY)

    def own(self, function: Callable[P, T], synchronize: bool = True) -> Callable[P, T]:
        """Marks the harness's work: not timed, not compiled, and never raising into the script."""

        @functools.wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> T:
            if self.inside:
                return function(*args, **kwargs)
            if synchronize:
                self.synchronize()
            self.inside, self._entered_at, self._queued_at_entry = True, time.perf_counter(), self.seconds_queued()
            # The many short-lived objects would otherwise set off collections, each of which walks the whole model.
            collects = gc.isenabled()
            gc.disable()
            try:
                return function(*args, **kwargs)
            except Exception as error:
                self._sender.give_up_on_error(error)
            finally:
                if collects:
                    gc.enable()
                self._seconds, self._queued = self.spent()
                self.inside = False

        return cast(Callable[P, T], torch.compiler.disable(run))

    @contextmanager
    def as_harness_error(self) -> Iterator[None]:
        """Reports any exception as the harness's own, apart from the two that a rank reports by itself."""
        try:
            yield
        except (Unverified, MissingName):
            raise
        except Exception as error:
            self._sender.give_up_on_error(error)

    def spent(self) -> tuple[float, float]:
        """The seconds of own work so far, and the part of them that was spent waiting for a core."""
        if not self.inside:
            return self._seconds, self._queued
        return (
            self._seconds + time.perf_counter() - self._entered_at,
            self._queued + self.seconds_queued() - self._queued_at_entry,
        )

    def seconds_queued(self) -> float:
        """Returns the seconds for which the main thread has waited for a CPU core so far."""
        return 0.0 if self._schedstat is None else int(os.pread(self._schedstat, 128, 0).split()[1]) / 1e9

    def synchronize(self) -> None:
        if self.device.index is None:
            return
        if torch.cuda.is_current_stream_capturing():
            message = "the script captures a CUDA graph, whose replays the harness cannot see"
            self._sender.give_up("cuda_graphs", message, "Check it with CUDA graphs switched off.")
        torch.cuda.current_stream(self.device).synchronize()
