"""What the hooks do on the training thread. They only count, and append to queues of a fixed length."""

import ctypes
import functools
import math
import mmap
import os
import sys
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness import torch_compat
from harness.live import protocol
from harness.live.in_rank import groups, stacks, weights
from harness.live.in_rank.device import Device, Moment, plain
from harness.live.protocol import Checksums, Facts, NotFinite
from harness.throughput import get_available_flops

_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC
_CHECKSUM_EVERY = 10  # steps
_MOST_TIMED_WAITS = 512  # in a step


class Recorder:
    def __init__(self) -> None:
        self.facts = Facts(torch=str(torch.__version__))
        self.is_on = self.is_capturing = False
        self.thread = threading.get_ident()
        self.steps = self.passes = self.batches = self.replays = self.losses = self.gpu_bytes = 0
        self.step_seconds = 0.0
        self.timings: deque[tuple[int, float, float, float, int]] = deque(maxlen=256)
        self.checksums: deque[Checksums] = deque(maxlen=64)
        self.not_finite: NotFinite | None = None
        self.waiting_since: Moment | None = None
        self._weights = weights.Weights()
        self._device: Device | None = None
        self._began: Moment | None = None  # the end of the last step
        self._waits: list[tuple[Moment, Moment]] = []
        self._in_backward = self._stepped_in_backward = self._sees_optimizer = False
        self._version: int | None = None
        self._passes_then = self._rows = self._batch_rows = self._last_bad_step = 0
        self._examined_step = -1
        self._loading_seconds = 0.0

    def start(self, guarded: Callable[..., Any]) -> None:
        self._guarded = guarded
        # conda's builds of Python lack os.memfd_create.
        self.last_call_fd: int = ctypes.CDLL(None).memfd_create(b"harness-last-call", _CLOSE_ON_EXEC)
        os.ftruncate(self.last_call_fd, protocol.LAST_CALL_BYTES)
        self._last_call = mmap.mmap(self.last_call_fd, protocol.LAST_CALL_BYTES)
        self.thread, self.facts.thread = threading.get_ident(), threading.get_native_id()
        self.is_on = True

    def before_backward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
        """Returns the hooks that it added for this pass."""
        if not self.is_on or self.is_capturing or self._in_backward or not kwargs.get("accumulate_grad"):
            return None
        root = args[0][0] if args[0] else None
        if (loss := plain(root)) is None:
            return None
        device = self._use(loss.device)
        device.poll()
        if not self._sees_optimizer:
            self._look_for_update()
        self.passes += 1
        self._in_backward = True
        place = self._note_call("backward")
        if self._examined_step != self.steps:
            self._examined_step = self.steps
            self._examine_weights(device)
        if loss.numel() == 1:
            device.fetch([loss], functools.partial(self._note_value, "loss", self.steps + 1, place))
        handles = []
        # Compiled autograd would trace these hooks into its graph.
        if not getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False):
            if root is not None and root.grad_fn:
                handles.append(root.grad_fn.register_prehook(functools.partial(self._guarded, Recorder._pass_began)))
            if (parameter := self._weights.first_small()) is not None and parameter.requires_grad:
                handles.append(parameter.register_hook(functools.partial(self._guarded, Recorder._gradient, place)))
        return handles

    def _look_for_update(self) -> None:
        """A compiled step calls no hook, nor does an update by hand. A changed weight shows that there was one."""
        before, self._version = self._version, self._weights.version()
        if before is not None and before != self._version:
            self._end_step()

    def after_backward(self, handles: list[Any], result: object, error: BaseException | None) -> None:
        for handle in handles:
            handle.remove()
        self._in_backward = False
        self.after_wait(True, None, error)
        if self._stepped_in_backward and not error:
            self._stepped_in_backward = False
            self._end_step()

    def _pass_began(self, gradients: object) -> None:
        """DDP waits for the other ranks in a callback at the end of the pass, which this one precedes."""
        torch_compat.engine.value.queue_callback(functools.partial(self._guarded, Recorder._begin_wait))

    def _gradient(self, place: str | None, gradient: Tensor) -> None:
        """This is the rank's own gradient, before any other rank's NaN is added to it."""
        if self._device and (own := plain(gradient)) is not None:
            total = own.sum(dtype=torch.float32)
            self._device.fetch([total], functools.partial(self._note_value, "gradient", self.steps + 1, place))

    def before_wait(self, args: object, kwargs: object) -> bool | None:
        if not self.is_on or self.is_capturing or self.waiting_since or threading.get_ident() != self.thread:
            return None
        if not self._in_backward:
            self._note_call(None)
        self._begin_wait()
        return True

    def _begin_wait(self) -> None:
        if self._device and not self.waiting_since:
            self.waiting_since = self._device.now()

    def after_wait(self, token: object, result: object, error: BaseException | None) -> None:
        if self._device and self.waiting_since and not error and len(self._waits) < _MOST_TIMED_WAITS:
            self._waits.append((self.waiting_since, self._device.now()))
        self.waiting_since = None
        if not (error or self._in_backward):
            self._write_last_call("")

    def before_batch(self, args: object, kwargs: object) -> float | None:
        return time.perf_counter() if self.is_on else None

    def after_batch(self, began: float, batch: object, error: BaseException | None) -> None:
        self.batches += 1
        if threading.get_ident() == self.thread:
            self._loading_seconds += time.perf_counter() - began
        if not error:
            self._batch_rows = _rows_of(batch)
            self._rows += self._batch_rows

    def after_step(self, optimizer: Any) -> None:
        """All optimizers that follow one backward pass make one step together."""
        if not self.is_on or self.is_capturing:
            return
        self._sees_optimizer = True
        self._weights.optimizers[optimizer] = None
        if self._in_backward:
            self._stepped_in_backward = True
        elif self.passes != self._passes_then or not self.passes:
            self._end_step()

    def note_optimizer(self, optimizer: Any, result: object, error: BaseException | None) -> None:
        if not error:
            self._weights.optimizers[optimizer] = None

    def note_ddp(self, model: Any, result: object, error: BaseException | None) -> None:
        if not error:
            self._weights.ddp_models = [*(ref for ref in self._weights.ddp_models if ref()), weakref.ref(model)]

    def note_engine(self, engine: Any, result: object, error: BaseException | None) -> None:
        if not error:
            self._weights.engine = weakref.ref(engine)

    def note_replay(self, args: object, kwargs: object) -> None:
        self.replays += 1

    def begin_capture(self, args: object, kwargs: object) -> None:
        """While a CUDA graph is captured, even asking whether an event is reached would spoil it."""
        self.is_capturing = True

    def end_capture(self, token: object, result: object, error: BaseException | None) -> None:
        self.is_capturing = False

    def take_answers(self) -> None:
        if self._device and not self.is_capturing and threading.get_ident() == self.thread:
            self._device.poll()

    def _use(self, device: torch.device) -> Device:
        """The first GPU that holds a loss stays the rank's device."""
        is_new_thread = threading.get_ident() != self.thread
        if self._device is None or is_new_thread or (device.type == "cuda" and not self._device.is_gpu):
            self.thread, self.facts.thread = threading.get_ident(), threading.get_native_id()
            self._device, self._began, self._waits = Device(device), None, []
            self.facts.device = str(device)
            if device.type == "cuda":
                self.facts.gpu_uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # the report says when it has no peak
                    self.facts.peak_flops = get_available_flops(device, "bf16") or get_available_flops(device, "fp16")
        return self._device

    def _end_step(self) -> None:
        self.steps += 1
        # Evaluation fetches batches too, and a GAN makes several passes over one, so the lower count is taken.
        samples = min(self._rows, self._batch_rows * (self.passes - self._passes_then))
        device = self._device or self._use(torch.device("cpu"))
        began, ended, waits = self._began, device.now(), self._waits
        # NCCL's calls return at once. Only DDP's waiting has a place of its own on the GPU's timeline.
        self.facts.times_waits = len(waits) < _MOST_TIMED_WAITS and (
            any(ref() is not None for ref in self._weights.ddp_models)
            or (not device.is_gpu and (self.facts.times_waits or len(waits) > self.passes - self._passes_then))
        )
        if began:
            self.step_seconds = ended.seconds - began.seconds
            loading = None if self.facts.times_waits else self._loading_seconds
            note = functools.partial(self._note_timing, device, self.steps, began, ended, waits, loading, samples)
            device.when_reached([began, ended, *(moment for wait in waits for moment in wait)], note)
        self._began, self._waits, self._passes_then = ended, [], self.passes
        self._rows, self._loading_seconds = 0, 0.0
        self._write_last_call("")
        device.poll()

    def _note_timing(
        self,
        device: Device,
        step: int,
        began: Moment,
        ended: Moment,
        waits: list[tuple[Moment, Moment]],
        loading: float | None,
        samples: int,
    ) -> None:
        """Where waiting cannot be timed, only the time in the data loader is sure to be the rank's own."""
        seconds, queued = device.between(began, ended), ended.queued - began.queued
        own = seconds - sum(device.between(*wait) for wait in waits)
        if loading is not None:
            own = loading - queued
        elif not device.is_gpu:  # a rank that waits for a core is not a slow one
            own -= queued - sum(end.queued - start.queued for start, end in waits)
        self.timings.append((step, round(seconds, 6), round(max(0.0, own), 6), round(queued, 6), samples))

    def _note_value(self, what: str, step: int, place: str | None, values: list[float]) -> None:
        is_finite, is_loss, since = math.isfinite(values[0]), what == "loss", self.not_finite
        self.losses += is_loss
        if not is_finite:
            since = self.not_finite = since or NotFinite(step, what, place)
            since.losses_in_a_row += is_loss
            self._last_bad_step = step
        elif since and is_loss:
            since.losses_in_a_row = 0
            # The step before this one has ended without a bad value, as after one that GradScaler skipped.
            if step > self._last_bad_step + 1 and not since.weight:
                self.not_finite = None

    def _examine_weights(self, device: Device) -> None:
        """At the start of a backward pass no optimizer is at work, and no rank still waits for its new weights."""
        step, since = self.steps, self.not_finite
        if since and not since.weight:
            pieces = [(name, piece) for name, piece in self._weights.part(step)[0] if piece.element_size() > 1]
            names = [name for name, _ in pieces]

            def note(values: list[float]) -> None:
                found = (name for name, value in zip(names, values, strict=True) if math.isnan(value))
                since.weight = since.weight or next(found, None)

            device.fetch([piece.amax() for _, piece in pieces], note)  # a NaN is the largest of all
        if step == 1 or step % _CHECKSUM_EVERY == 0:
            pieces, rotation = self._weights.part(step // _CHECKSUM_EVERY)
            if device.is_gpu:
                self.gpu_bytes = torch.cuda.memory_allocated(device.device)
            if dist.is_initialized():
                ddp = next(iter(self._weights.ddp()), None)
                group = ddp.process_group if ddp is not None else dist.group.WORLD
                key = groups.key_of(group) if ddp is not None else None
                self.facts.model = key or f"{self._weights.count} tensors"
                record = functools.partial(
                    Checksums, step, groups.collectives(group), key, rotation, [name for name, _ in pieces]
                )
                sums = [weights.checksum(piece) for _, piece in pieces]
                device.fetch(sums, lambda values: self.checksums.append(record(values)))

    def _note_call(self, activity: str | None) -> str | None:
        """Notes the call that the rank is about to wait in, and returns its place in the user's code."""
        place, collective = stacks.caller()
        if activity := activity or collective:
            self._write_last_call(f"{activity}\n{place or ''}")
        return place

    def _write_last_call(self, text: str) -> None:
        """The monitor can read this memory even after the backend has aborted the rank."""
        encoded = os.fsencode(f"{self.steps}\n{text}")[: protocol.LAST_CALL_BYTES - 1] + b"\0"
        self._last_call[: len(encoded)] = encoded


def _rows_of(batch: object) -> int:
    """The length of the batch's first tensor."""
    for _ in range(4):
        if isinstance(batch, Tensor):
            return batch.shape[0] if batch.ndim and not batch.is_nested else 0
        with suppress(StopIteration):
            if isinstance(batch, Mapping):
                batch = next(value for value in batch.values() if isinstance(value, Tensor))
            elif isinstance(batch, list | tuple):
                batch = next(iter(batch))
    return 0
