"""Estimates how long a job will still take, from the steps that it expects and the pace of those so far."""

import time


class TimeLeft:
    def __init__(self, expected_steps: int) -> None:
        self._expected = expected_steps
        self._in_earlier_runs = self._in_this_run = 0
        self._first_step_at: float | None = None  # the imports come before it, and happen only once

    def expect(self, steps: int) -> None:
        """These many steps are still to come."""
        self._expected = self._in_earlier_runs + steps

    def stepped(self, number: int) -> None:
        self._first_step_at = self._first_step_at or time.monotonic()
        self._in_this_run = max(self._in_this_run, number)

    def run_ended(self, steps: int) -> None:
        self._in_earlier_runs, self._in_this_run = self._in_earlier_runs + steps, 0

    def seconds(self) -> float | None:
        """None before the third step, and once a check has needed more runs than were expected."""
        taken = self._in_earlier_runs + self._in_this_run
        if self._first_step_at is None or not 2 < taken < self._expected:
            return None
        return (time.monotonic() - self._first_step_at) / (taken - 1) * (self._expected - taken)
