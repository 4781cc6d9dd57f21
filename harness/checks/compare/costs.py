"""Time and memory, from alternating runs of the two workloads."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from harness import wording
from harness.checks.compare.options import CompareOptions
from harness.checks.compare.paired_runs import PairedRuns
from harness.errors import Unverified
from harness.evidence.run import Run
from harness.instruments.timing import Timing
from harness.judging.timing import WARMUP_STEPS, duration, timed_steps
from harness.results.verdict import Finding

# If the two are equally fast, the chance that all five runs of one are slower than all five of the other is 1 in 252.
FEWEST_ROUNDS, MOST_ROUNDS = 2, 5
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
    def ratio(self) -> float:
        return self.own / self.other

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
        """How far the two sides' runs scatter towards each other from their medians.

        An excess above this means that the workload's cheapest run still costs more than the other's dearest. For times
        of 11, 12, 13 against 9, 10, 10.5, the excess is 2 and the noise 1.5.
        """
        return self.own - min(self.own_runs) + max(self.other_runs) - self.other

    @property
    def is_beyond_noise(self) -> bool:
        return self.excess > self.noise

    def finding(self, name: str) -> Finding:
        message = (
            f"the {self.words} is {self.show(self.own)}, against {self.show(self.other)} for {name}; only "
            f"{self.show(self.allowed)} more is allowed, and repeated runs vary by {self.show(self.noise)}"
        )
        return Finding(code=self.code, message=message, expected=self.other, actual=self.own, hint=self.hint)

    def __str__(self) -> str:
        noisy = f", within the noise of {self.show(self.noise)}" if self.is_over else ""
        return f"{self.words} {self.show(self.own)} against {self.show(self.other)}{noisy}"


def measure_costs(
    trial: PairedRuns, options: CompareOptions, fewest: int, most: int, most_steps: int | None = None
) -> list[Cost]:
    """Adds rounds up to `fewest`, and up to `most` while a cost is beyond its tolerance."""
    costs = _costs(trial, options)
    while costs and len(trial.own) < (most if any(cost.is_over for cost in costs) else fewest):
        trial.add_round(most_steps)
        costs = _costs(trial, options)
    return costs


def as_details(trial: PairedRuns, costs: Sequence[Cost]) -> dict[str, Any]:
    """The metrics and the series of a judgement."""
    metrics = {"rounds": float(len(trial.own))}
    series: dict[str, list[float]] = {}
    for cost in costs:
        metrics |= {cost.metric: cost.own, f"against/{cost.metric}": cost.other, f"ratio/{cost.metric}": cost.ratio}
        series |= {cost.metric: cost.own_runs, f"against/{cost.metric}": cost.other_runs}
    return {"metrics": metrics, "series": series}


def require_little_noise(costs: Sequence[Cost]) -> None:
    for cost in costs:
        if cost.is_over and not cost.is_beyond_noise and cost.excess > cost.allowed + cost.other:
            hint = "Noise this large could hide any regression. Raise workload.steps, or use a machine that is idle."
            raise Unverified("too_noisy", str(cost), hint)


def _costs(trial: PairedRuns, options: CompareOptions) -> list[Cost]:
    costs = [_time_cost(trial, options.rtol, options.atol)] if "time" in options.aspects else []
    if "memory" in options.aspects:
        costs.append(_memory_cost(trial, options.memory_rtol, trial.runs.job_env.device))
    return costs


def _time_cost(trial: PairedRuns, rtol: float, atol: float) -> Cost:
    own, other = (list(map(_step_seconds, side)) for side in (trial.own, trial.other))
    hint = "If the slowdown is acceptable, raise `rtol` or `atol`."
    return Cost("slower", "step_seconds", "median step", duration, own, other, rtol, atol, hint)


def _memory_cost(trial: PairedRuns, rtol: float | None, device: str) -> Cost:
    own, other = (list(map(_peak_memory, side)) for side in (trial.own, trial.other))
    hint = "If the extra memory is acceptable, raise `memory_rtol`."
    if device == "cpu":
        hint = f"Resident memory includes imported libraries. {hint}"
        rtol = _RESIDENT_MEMORY_RTOL if rtol is None else rtol
    return Cost("more_memory", "peak_memory_bytes", "peak memory", wording.size, own, other, rtol or 0, 0, hint)


def _step_seconds(run: Run) -> float:
    if any(len(rank.steps) <= WARMUP_STEPS for rank in run.ranks):
        message = f"the run named {run.spec.name} ended within the {WARMUP_STEPS} steps that are not timed"
        raise Unverified("too_few_steps", message, "Let it train for longer, or remove `time` from `aspects`.")
    return statistics.median(step[Timing].seconds for rank in run.ranks for step in timed_steps(rank, WARMUP_STEPS))


def _peak_memory(run: Run) -> float:
    peaks = [rank.ended.peak_memory for rank in run.ranks if rank.ended and rank.ended.peak_memory]
    if len(peaks) < len(run.ranks):
        message = "a rank left through os._exit, before its peak memory was read"
        raise Unverified("not_measured", message, "Let the script end normally, or remove `memory` from `aspects`.")
    return max(peaks)
