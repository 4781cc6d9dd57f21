"""Plays a learning-rate scheduler forward, once the run is over."""

import bisect
import copy
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from harness import torch_compat
from harness.checks.updates.records import RecordSchedule, Schedule
from harness.evidence.record import Kind
from harness.rank.callers import users_location
from harness.rank.hooks.listener import Listener
from harness.rank.patching import Function, Patch

_BUILDING = Patch("It finds the schedulers.", "torch.optim.lr_scheduler:LRScheduler.__init__")
_GRID = sorted({round(1.02**power) for power in range(900)})  # up to 50 million steps
_USED_UP = 1e-3  # of the highest learning rate


class ScheduleRecorder(Listener[RecordSchedule]):
    needs = (torch_compat.closed_form_rate,)

    def install(self) -> None:
        self._built: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()
        self._positions: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()
        _BUILDING.wrap(self._build)

    def after_step(self, optimizer: Optimizer) -> None:
        for scheduler in self._built:
            if scheduler.optimizer.param_groups[0] is optimizer.param_groups[0]:
                self._positions[scheduler] = [*self._positions.get(scheduler, [])[-2:], scheduler.last_epoch]

    def run_records(self, is_end: bool) -> Iterator[Kind]:
        for scheduler, positions in self._positions.items() if is_end else ():
            pace = positions[-1] - positions[len(positions) // 2]
            if len(positions) == 3 and positions[1] - positions[0] == pace > 0 and (end := _end_of(scheduler)):
                yield Schedule(pace=pace, lowest_at=end[0] // pace, stays_low=end[1], location=self._built[scheduler])

    def _build(self, init: Function, scheduler: object, /, *args: Any, **kwargs: Any) -> None:
        init(scheduler, *args, **kwargs)
        if isinstance(scheduler, Hashable):
            self._built[scheduler] = users_location(self.observer.assignment.locator)


def _end_of(scheduler: Any) -> tuple[int, bool] | None:
    """Returns the step at which the schedule is used up, and whether it is meant to stay so."""
    if type(scheduler) is lr_scheduler.CosineAnnealingLR:
        return int(scheduler.T_max), True
    if type(scheduler) is lr_scheduler.OneCycleLR:
        return scheduler.total_steps, True
    with suppress(Exception), warnings.catch_warnings():  # the script's own formula may not reach that far
        warnings.simplefilter("ignore")
        rate = _formula(scheduler)
        rates = list(map(rate, _GRID))
        peak = rates.index(max(rates))
        low = _USED_UP * rates[peak]
        index = next(index for index in range(peak, len(rates)) if rates[index] <= low)
        steps = range(_GRID[index - 1], _GRID[index] + 1)
        return steps[bisect.bisect_left(steps, True, key=lambda step: rate(step) <= low)], max(rates[index:]) <= low
    return None


def _formula(scheduler: Any) -> Callable[[int], float]:
    """Raises AttributeError for a scheduler whose rate follows only from the one before."""
    probe = copy.copy(scheduler)
    compute = probe.get_lr if type(probe) is lr_scheduler.LambdaLR else torch_compat.closed_form_rate.of(probe)

    def rate(step: int) -> float:
        probe.last_epoch = step
        return float(compute()[0])

    return rate
