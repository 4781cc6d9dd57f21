"""Step time and peak memory of two implementations, and the noise between their runs."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from harness import wording
from harness.checks.compare.trial import Trial
from harness.checks.timing import WARMUP_STEPS, duration, timed_steps
from harness.errors import Unverified
from harness.evidence.run import Run
from harness.evidence.training import Timing
from harness.results.verdict import Finding

_RESIDENT_MEMORY_RTOL = 0.1


@dataclass(frozen=True)
class Cost:
    """Time or memory, as each run of either implementation measured it."""

    code: str
    metric: str
    words: str
    show: Callable[[float], str]
    own_runs: list[float]
    other_runs: list[float]
    rtol: float
    atol: float
    hint: str

    @property
    def own(self) -> float:
        return statistics.median(self.own_runs)

    @property
    def other(self) -> float:
        return statistics.median(self.other_runs)

    @property
    def excess(self) -> float:
        return self.own - self.other

    @property
    def allowed(self) -> float:
        return self.rtol * self.other + self.atol

    @property
    def is_over(self) -> bool:
        return self.excess > self.allowed

    @property
    def noise(self) -> float:
        """How far the runs scatter towards each other. Past it, every run of the workload costs more."""
        return self.own - min(self.own_runs) + max(self.other_runs) - self.other

    @property
    def is_beyond_noise(self) -> bool:
        return self.excess > self.noise

    def finding(self, name: str) -> Finding:
        message = (
            f"the {self.words} is {self.show(self.own)}, against {self.show(self.other)} for {name}; "
            f"{self.show(self.allowed)} more is allowed, and the noise is {self.show(self.noise)}"
        )
        return Finding(code=self.code, message=message, expected=self.other, actual=self.own, hint=self.hint)

    def __str__(self) -> str:
        noisy = f", within the noise of {self.show(self.noise)}" if self.is_over else ""
        return f"{self.words} {self.show(self.own)} against {self.show(self.other)}{noisy}"


def of_time(trial: Trial, rtol: float, atol: float) -> Cost:
    own, other = (list(map(_step_seconds, side)) for side in (trial.own, trial.other))
    hint = "If that is its price, raise rtol or atol."
    return Cost("slower", "step_seconds", "median step", duration, own, other, rtol, atol, hint)


def of_memory(trial: Trial, rtol: float | None, device: str) -> Cost:
    own, other = (list(map(_peak_memory, side)) for side in (trial.own, trial.other))
    hint = "If that is its price, raise memory_rtol."
    if device == "cpu":
        hint = f"Resident memory includes imported libraries. {hint}"
        rtol = _RESIDENT_MEMORY_RTOL if rtol is None else rtol
    return Cost("more_memory", "peak_memory_bytes", "peak memory", wording.size, own, other, rtol or 0, 0, hint)


def _step_seconds(run: Run) -> float:
    if any(len(rank.steps) <= WARMUP_STEPS for rank in run.ranks):
        message = f"the run named {run.spec.name} ended within the {WARMUP_STEPS} steps that are not timed"
        raise Unverified("too_few_steps", message, "Let it train for longer, or take time out of aspects.")
    return statistics.median(step[Timing].seconds for rank in run.ranks for step in timed_steps(rank, WARMUP_STEPS))


def _peak_memory(run: Run) -> float:
    peaks = [rank.ended.peak_memory for rank in run.ranks if rank.ended and rank.ended.peak_memory]
    if len(peaks) < len(run.ranks):
        message = "a rank left through os._exit, before its peak memory was read"
        raise Unverified("not_measured", message, "Let it return, or take memory out of aspects.")
    return max(peaks)
