"""Splits a step's time into the script's work, its waiting for other ranks, and the observer's own."""

import functools
import os
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar, cast

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Reducer
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from harness.evidence.training import Step
from harness.rank.channel import Channel
from harness.rank.patching import Function, wrap

P = ParamSpec("P")
T = TypeVar("T")


class Clock:
    def __init__(self, device: torch.device, channel: Channel) -> None:
        self._device, self._channel = device, channel
        self._started: float | None = None
        self._own = self._waiting = self._waiting_then = self._queued = self._queued_before_own = 0.0
        self._own_since: float | None = None
        self._computed_at: float | None = None
        self._schedstat: int | None = None
        with suppress(OSError):
            self._schedstat = os.open("/proc/thread-self/schedstat", os.O_RDONLY)

        def wait(original: Function, *args: Any, **kwargs: Any) -> Any:
            since, waiting = self._unqueued(), self._waiting
            try:
                return original(*args, **kwargs)
            finally:
                if self._own_since is None:
                    self._waiting = waiting + self._unqueued() - since

        # All but the first wait in C++: for DDP's buffers and buckets, and for a DTensor's collectives.
        for owner, name in (
            (dist.Work, "wait"),
            (dist, "_broadcast_coalesced"),
            (Reducer, "_rebuild_buckets"),
            (AsyncCollectiveTensor, "trigger_wait"),
            (AsyncCollectiveTensor, "wait"),
        ):
            wrap(owner, name, torch.compiler.disable(wait))

    def own(self, function: Callable[P, T]) -> Callable[P, T]:
        """Marks the observer's work: not timed, not compiled, and never raising into the script."""

        @functools.wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> T:
            if self._own_since is not None:
                return function(*args, **kwargs)
            self._synchronize()
            self._own_since, self._queued_before_own = time.perf_counter(), self._seconds_queued()
            try:
                return function(*args, **kwargs)
            except Exception as error:
                traceback.print_exc()
                self._channel.give_up("harness_error", f"the observer failed with {type(error).__name__}: {error}")
            finally:
                self._queued += self._seconds_queued() - self._queued_before_own
                self._own += time.perf_counter() - self._own_since
                self._own_since = None

        return cast(Callable[P, T], torch.compiler.disable(run))

    def start(self) -> None:
        if self._started is None:
            self._restart()

    def lap(self, step: Step) -> None:
        """Call from within `own` work."""
        now = time.perf_counter()
        if self._started is not None:
            step.observer_seconds = self._own + now - (self._own_since or now)
            step.seconds = max(0.0, now - self._started - step.observer_seconds)
            # A rank that waits for a core is not a slow one.
            step.waiting_seconds = min(step.seconds, self._waiting + self._queued_before_own - self._queued)
        self._restart()

    def backward_started(self) -> None:
        """Call from inside autograd. DDP waits in a callback of its own, which this one precedes."""
        torch.autograd.Variable._execution_engine.queue_callback(self._note_computed)

    def backward_ended(self) -> None:
        if self._computed_at is not None:
            self._synchronize()
            self._waiting = self._waiting_then + self._unqueued() - self._computed_at
            self._computed_at = None

    def _note_computed(self) -> None:
        if self._computed_at is None:
            self._synchronize()
            self._computed_at, self._waiting_then = self._unqueued(), self._waiting

    def _restart(self) -> None:
        self._started = time.perf_counter()
        self._own_since = self._own_since and self._started
        self._own = self._waiting = 0.0
        self._queued = self._queued_before_own = self._seconds_queued()

    def _unqueued(self) -> float:
        """A clock that stands still while this rank waits for a core, since `lap` counts that time once."""
        return time.perf_counter() - self._seconds_queued()

    def _seconds_queued(self) -> float:
        return 0.0 if self._schedstat is None else int(os.pread(self._schedstat, 128, 0).split()[1]) / 1e9

    def _synchronize(self) -> None:
        if self._device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream(self._device).synchronize()
