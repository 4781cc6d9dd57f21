"""Runs a script that is written for CUDA and NCCL on the CPU and gloo."""

import functools
from collections.abc import Callable, Iterator

from harness import torch_compat
from harness.evidence.assignment import Assignment
from harness.evidence.record import Kind
from harness.instruments.cuda_on_cpu import (
    CudaMapped,
    CudaOnCpu,
    answers,
    compiler,
    devices,
    distributed,
    mixed_precision,
)
from harness.instruments.switches.batch_norm import allow_sync_batch_norm_on_cpu
from harness.rank.hooks.listener import Listener


class CudaMapper(Listener[CudaOnCpu]):
    needs = (
        *(torch_compat.parse_to, torch_compat.pass_batch_norm_handle),
        *(torch_compat.run_backward, torch_compat.device_context),
    )

    def install(self) -> None:
        self._stand_in = stand_in()
        self._stand_in.install(self.observer.assignment, self.options)
        self._stand_in.on_change = self.observer.send_overview

    def run_records(self, is_end: bool) -> Iterator[Kind]:
        yield self._stand_in.record


class StandIn:
    """One for each process. A rank that the script forks inherits its parent's."""

    def __init__(self) -> None:
        self.record = CudaMapped()
        self.on_change: Callable[[], None] = lambda: None
        self._is_installed = False

    def install(self, assignment: Assignment, options: CudaOnCpu) -> None:
        if self._is_installed:
            return
        self._is_installed = True
        asked, used = (functools.partial(self._note, field) for field in ("was_asked", "was_used"))
        answers.install(options.gpus or int(assignment.variables["LOCAL_WORLD_SIZE"]), asked)
        mapped = devices.install(used)
        distributed.install(used, lambda: mapped.has_placed)
        mixed_precision.install(functools.partial(self._note, "mixed_precision"))
        compiler.install(functools.partial(self._note, "left_uncompiled"))
        allow_sync_batch_norm_on_cpu(used)

    def _note(self, field: str) -> None:
        if not getattr(self.record, field):
            setattr(self.record, field, True)
            self.on_change()


stand_in = functools.cache(StandIn)
