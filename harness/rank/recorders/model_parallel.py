"""What tensor parallelism takes on trust, and how a pipeline weighs its micro-batches."""

import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from harness.evidence.instruments import RecordMicroBatches, RecordReplicatedInputs
from harness.evidence.record import Kind
from harness.evidence.training import MicroBatches, ReplicatedInputs
from harness.rank import tensors
from harness.rank.hooks.events import Listener
from harness.rank.hooks.optimizers import parameters_of
from harness.rank.patching import Function, after_import, wrap
from harness.rank.replay import graph


class ReplicatedInputRecorder(Listener[RecordReplicatedInputs]):
    """A parallel layer declares its input to be the same on all its ranks, and nothing checks that."""

    def install(self) -> None:
        self._record, self._is_training = ReplicatedInputs(), False
        self._note = self.observer.boundary.own(self._note_input)
        wrap(DTensor, "from_local", self._from_local)
        DTensor.from_local = staticmethod(DTensor.from_local)  # type: ignore[method-assign]

    def on_step_begin(self) -> None:
        self._is_training = True

    def step_records(self) -> Iterator[Kind]:
        yield self._record
        self._record, self._is_training = ReplicatedInputs(), False

    def _from_local(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        made = original(*args, **kwargs)
        if not torch.compiler.is_compiling() and self._is_training and self.observer.is_listening:
            self._note(made)
        return made

    def _note_input(self, made: DTensor) -> None:
        for dim, placement in enumerate(made.placements):
            if placement == Replicate() and made.device_mesh.size(dim) > 1 and made.dim():
                ranks = ",".join(map(str, dist.get_process_group_ranks(made.device_mesh.get_group(dim))))
                if ranks not in self._record.digests:
                    self._record.digests[ranks] = tensors.digest(made)


class MicroBatchRecorder(Listener[RecordMicroBatches]):
    needs = graph.NEEDS

    def install(self) -> None:
        self._record = MicroBatches()
        self._means: list[bool] | None = None  # for each backward pass of the running schedule
        self._norm: float | None = None
        after_import("torch.distributed.pipelining.schedules", self._watch)

    def before_backward(self, roots: list[Tensor]) -> None:
        if self._means is not None and all(root.numel() == 1 for root in roots):
            terms = [term for _, term in graph.loss_terms(roots)]
            self._means.append(any(term.kind == "mean" and term.weight * term.count == 1 for term in terms))

    def before_clip(self, parameters: list[Tensor]) -> None:
        self._notice_rescaling()

    def before_step(self, optimizer: Optimizer) -> None:
        self._notice_rescaling()

    def step_records(self) -> Iterator[Kind]:
        yield self._record
        self._record = MicroBatches()

    def _watch(self, schedules: ModuleType) -> None:
        for kind in (schedules.PipelineScheduleSingle, schedules.PipelineScheduleMulti):
            wrap(kind, "step", self._run_schedule)

    def _run_schedule(self, step: Function, schedule: Any, /, *args: Any, **kwargs: Any) -> Any:
        means: list[bool] = []
        self._means = means
        try:
            return step(schedule, *args, **kwargs)
        finally:
            self._means = None
            if len(means) > 1 and all(means) and not schedule.scale_grads:
                self._record.summed_means, self._norm = len(means), self.observer.boundary.own(self._total_norm)()

    def _notice_rescaling(self) -> None:
        """The script may divide the gradients itself."""
        if self._norm is not None and not math.isclose(self._norm, self._total_norm(), rel_tol=1e-6):
            self._record.summed_means = 0
        self._norm = None

    def _total_norm(self) -> float:
        held = {str(id(p)): p for optimizer in self.observer.optimizers() for p in parameters_of(optimizer)}
        return math.hypot(*tensors.norms(tensors.gradients_of(held)).values())
