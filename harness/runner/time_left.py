"""Estimates how long a job will still take, from the runs that it expects and the pace of those so far."""

import time
from collections.abc import Sequence
from statistics import median


class TimeLeft:
    """A run takes the time to its first step, which is mostly imports and set-up, and then the same for each step."""

    def __init__(self, steps_of_runs: Sequence[int]) -> None:
        self.expect(steps_of_runs)
        self._step, self._since = 0, time.monotonic()
        self._to_first_step: list[float] = []
        self._in_steps, self._steps_timed = 0.0, 0

    def expect(self, steps_of_runs: Sequence[int]) -> None:
        """These runs are still to come."""
        self._runs_left, self._steps_left = len(steps_of_runs), sum(steps_of_runs)

    def run_started(self) -> None:
        self._step, self._since = 0, time.monotonic()

    def stepped(self, number: int) -> None:
        if number <= self._step:
            return
        now = time.monotonic()
        if self._step:
            self._in_steps, self._steps_timed = self._in_steps + now - self._since, self._steps_timed + 1
        else:
            self._to_first_step.append(now - self._since)
        self._step, self._since = number, now

    def run_ended(self, steps: int) -> None:
        self._runs_left, self._steps_left, self._step = self._runs_left - 1, self._steps_left - steps, 0

    def seconds(self) -> float | None:
        """None before the third step, and once the checks have needed more runs than were expected."""
        if self._steps_timed < 2 or self._runs_left < 1:
            return None
        # The first run also waited for the shared imports, so it counts only until there is another.
        start = median(self._to_first_step[1:] or self._to_first_step)
        step = self._in_steps / self._steps_timed
        return (self._runs_left - bool(self._step)) * start + max(0, self._steps_left - self._step) * step
