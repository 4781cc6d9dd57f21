"""What a checkpoint has to restore, before each step."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.optim import Optimizer

from harness import torch_compat
from harness.checks.resume.records import KeepBucketOrder, KillDuringSave, LastState, RecordState, State
from harness.evidence.record import Kind
from harness.rank import tensors
from harness.rank.hooks.listener import Listener
from harness.rank.patching import Function, Patch

_SCALED_STEP = Patch("It reads the loss scale.", "torch.amp:GradScaler.step")
_SCHEDULERS = Patch("It finds the schedulers.", "torch.optim.lr_scheduler:LRScheduler.__init__")
_REBUILDING = Patch(
    "With three or more ranks it does nothing, or a restart would change the order of sums.",
    torch_compat.rebuild_buckets,
    changes=True,
)


class BucketOrderKeeper(Listener[KeepBucketOrder]):
    """DDP reorders its buckets after a process's first step. With over two ranks that changes how sums round."""

    needs = (torch_compat.rebuild_buckets,)

    def install(self) -> None:
        _REBUILDING.wrap(lambda original, reducer: False)


class StateRecorder(Listener[RecordState]):
    needs = (torch_compat.growth_tracker,)

    def install(self) -> None:
        self._loss_scale: float | None = None
        self._steps_at_scale = 0
        self._schedulers: list[weakref.ref[Any]] = []
        self._before_kill: LastState | None = None
        _SCALED_STEP.wrap(self._scaled_step)
        _SCHEDULERS.wrap(self._build_scheduler)

    def before_step(self, optimizer: Optimizer) -> None:
        self._record = State(
            weights=self._weights(),
            untrained=self._untrained(),
            optimizer=_digests(optimizer),
            loss_scale=self._loss_scale,
            scheduler_steps=sum(max(0, int(one.last_epoch)) for built in self._schedulers if (one := built())),
            steps_at_scale=self._steps_at_scale,
            optimizer_number=next((n for n, one in enumerate(self.observer.optimizers()) if one is optimizer), 0),
            squares=self._squares(optimizer) if self.options.with_squares else {},
        )
        self._loss_scale = None

    def after_step(self, optimizer: Optimizer) -> None:
        if (kill := self.observer.program.instrument(KillDuringSave)) and kill.step == self.observer.step.number:
            self._before_kill = self._last_state(is_final=False)

    def step_records(self) -> Iterator[Kind]:
        yield self._record

    def run_records(self, is_end: bool) -> Iterator[Kind]:
        if last := self._last_state(is_final=True) if is_end else self._before_kill:
            yield last

    def _last_state(self, is_final: bool) -> LastState:
        optimizers = list(map(_digests, self.observer.optimizers()))
        return LastState(is_final=is_final, weights=self._weights(), untrained=self._untrained(), optimizers=optimizers)

    def _weights(self) -> dict[str, int]:
        """These digests are the same on every device, so they can be found among those of a checkpoint."""
        return {name: tensors.digest(one) for name, one in self.observer.names.parameters().items()}

    def _untrained(self) -> list[int]:
        held = enumerate(self.observer.names.untrained_parameters())
        return sorted(tensors.digests({str(index): one for index, one in held}).values())

    def _scaled_step(self, step: Function, scaler: torch.amp.GradScaler, /, *args: Any, **kwargs: Any) -> Any:
        self._loss_scale = self._loss_scale or scaler.get_scale()
        self._steps_at_scale = self.observer.boundary.own(scaler.state_dict)().get(torch_compat.growth_tracker.name, 0)
        return step(scaler, *args, **kwargs)

    def _build_scheduler(self, init: Function, scheduler: object, /, *args: Any, **kwargs: Any) -> None:
        init(scheduler, *args, **kwargs)
        self._schedulers.append(weakref.ref(scheduler))

    def _squares(self, optimizer: Optimizer) -> dict[str, tuple[float, float]]:
        names = self.observer.names
        return {
            names[parameter]: (
                _sum_of_squares(parameter),
                sum(_sum_of_squares(one) for one in state.values() if isinstance(one, Tensor) and one.dim()),
            )
            for parameter, state in _states(optimizer)
            if parameter in names
        }


def _states(optimizer: Optimizer) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    state = getattr(optimizer, "optim", optimizer).state  # ZeRO keeps it in its inner optimizer
    return ((one, state.get(one, {})) for group in optimizer.param_groups for one in group["params"])


def _digests(optimizer: Optimizer) -> dict[int, int]:
    return {index: _digest(state) for index, (_, state) in enumerate(_states(optimizer)) if state}


def _digest(state: dict[str, Any]) -> int:
    """A count of steps may come back as a tensor where it was a number."""
    parts = [
        (key, tensors.digest(value) if isinstance(value, Tensor) and value.dim() else float(value))
        for key, value in sorted(state.items())
        if isinstance(value, Tensor | int | float)
    ]
    return xxhash.xxh3_64_intdigest(repr(parts).encode())


def _sum_of_squares(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensors.dense(tensor).double())) ** 2
