"""Holds a background thread's save back for one step, to see whether its tensors are the ones that training changes."""

import threading
import time
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from harness.checks.files.records import DelayBackgroundSaves, TornSave
from harness.evidence.record import Kind
from harness.instruments.saving import before_save
from harness.rank import tensors
from harness.rank.callers import users_location
from harness.rank.hooks.listener import Listener

_MOST_DELAYS = 2
_SHORTEST_WAIT, _LONGEST_WAIT = 1.0, 20.0  # seconds, which a script that waits for its writer loses


class BackgroundSaveDelayer(Listener[DelayBackgroundSaves]):
    def install(self) -> None:
        self._stepped = threading.Condition()
        self._comparing = threading.Lock()
        self._begun = self._steps = self._delays = 0
        self._stepped_at, self._step_seconds = time.monotonic(), 0.0
        before_save(self.observer, self._delay)

    def before_step(self, optimizer: Optimizer) -> None:
        with self._stepped:
            self._begun = self._steps + 1

    def after_step(self, optimizer: Optimizer) -> None:
        with self._stepped:
            now = time.monotonic()
            self._step_seconds, self._stepped_at = now - self._stepped_at if self._steps else 0, now
            self._steps += 1
            self._stepped.notify_all()

    def run_records(self, is_end: bool) -> Iterator[Kind]:
        if is_end:
            with self._stepped:
                self._steps += 2  # past any step that a save waits for
                self._stepped.notify_all()
            with self._comparing:
                self._delays = _MOST_DELAYS
        return iter(())

    def _delay(self, held: list[Tensor]) -> None:
        if threading.get_ident() in self.observer.threads or self._delays >= _MOST_DELAYS:
            return
        self._delays += 1
        with self._comparing, self._stepped:
            before, steps = [tensors.spread_sample(one).cpu() for one in held], self._steps
            seconds = min(_LONGEST_WAIT, max(_SHORTEST_WAIT, 3 * self._step_seconds))
            begun = max(steps, self._begun)  # a step that is under way may have changed its tensors already
            self._stepped.wait_for(lambda: self._steps > begun, seconds)
            after = (tensors.spread_sample(one).cpu() for one in held)
            if changed := sum(map(_differ, before, after)):
                location = users_location(self.observer.assignment.locator)
                self.observer.note(TornSave(step=steps, tensors=len(held), changed=changed, location=location))


def _differ(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and not torch.equal(one.view(torch.uint8), other.view(torch.uint8))
