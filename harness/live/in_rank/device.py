"""Reads times and numbers from the training device, without ever waiting for it."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness import torch_compat

_MOST_WAITING = 1024


class Moment(NamedTuple):
    seconds: float
    queued: float  # for how long the thread has so far been ready to run and had no core
    event: Any  # on a GPU, whose own clock counts there


class Device:
    """A GPU runs behind the host, so what is asked of it is answered some steps later. The CPU answers at once."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.is_gpu = device, device.type == "cuda"
        self._waiting: deque[tuple[list[Any], Callable[[], None]]] = deque(maxlen=_MOST_WAITING)
        self._schedstat = None
        with suppress(OSError):
            self._schedstat = open(f"/proc/self/task/{threading.get_native_id()}/schedstat", "rb", 0)  # noqa: SIM115

    def __del__(self) -> None:
        if self._schedstat:
            self._schedstat.close()

    def now(self) -> Moment:
        queued = 0.0
        if self._schedstat:
            with suppress(OSError, IndexError):
                queued = int(os.pread(self._schedstat.fileno(), 64, 0).split()[1]) / 1e9
        return Moment(time.perf_counter(), queued, self._event(self.device, timed=True) if self.is_gpu else None)

    def between(self, start: Moment, end: Moment) -> float:
        """Only once both have been reached."""
        return float(start.event.elapsed_time(end.event)) / 1000 if self.is_gpu else end.seconds - start.seconds

    def when_reached(self, moments: Sequence[Moment], then: Callable[[], None]) -> None:
        self._waiting.append(([moment.event for moment in moments if moment.event], then))

    def fetch(self, scalars: Sequence[Tensor], then: Callable[[list[Any]], None]) -> None:
        """Calls `then` with the values that these tensors of one element have now, whatever changes them later."""
        devices = {scalar.device for scalar in scalars if scalar.is_cuda}
        # A copy that does not block goes to pinned memory, and is valid once the event after it is reached.
        copies = [scalar.to("cpu", non_blocking=True, copy=True) for scalar in scalars]
        events = [self._event(device, timed=False) for device in devices]
        self._waiting.append((events, lambda: then([copy.item() for copy in copies])))

    def poll(self) -> None:
        """Hands over the answers that are ready, in the order of the questions."""
        while self._waiting and all(event.query() for event in self._waiting[0][0]):
            self._waiting.popleft()[1]()

    @staticmethod
    def _event(device: torch.device, timed: bool) -> Any:
        event = torch.cuda.Event(enable_timing=timed)
        event.record(torch.cuda.current_stream(device))
        return event


def plain(tensor: object) -> Tensor | None:
    """The rank's own values of a tensor. None for those that only their own class can read, such as quantized ones."""
    if type(tensor).__name__ == "DTensor":
        tensor = torch_compat.local_tensor.of(tensor)
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        return None
    assert isinstance(tensor, Tensor)
    is_usual = (tensor.is_cpu or tensor.is_cuda) and tensor.layout == torch.strided and not tensor.is_nested
    # FSDP frees the storage of a parameter, and keeps its shape.
    is_readable = is_usual and tensor.is_floating_point() and tensor.numel() and tensor.untyped_storage().nbytes()
    return tensor.detach() if is_readable else None
