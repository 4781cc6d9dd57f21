"""`compare`: the workload gives the weights of a second implementation, and is no slower or larger."""

from typing import Literal

from pydantic import Field

from harness import wording
from harness.checks.base import Definition, Judgement, Runs, failed, passed, records, unverified
from harness.checks.compare import weights
from harness.checks.compare.costs import Cost, of_memory, of_time
from harness.checks.compare.trial import Trial
from harness.checks.reruns import tensors_after
from harness.checks.timing import WARMUP_STEPS
from harness.evidence.instruments import RecordSamples, RecordTiming
from harness.scenario import WrittenWorkload, resolve_workload
from harness.scenario.job import Job
from harness.scenario.options import AnyCase, OneOrMany, Options

# Where the two are alike, all five runs of one are the slower by chance once in 252 times.
_FEWEST_ROUNDS, _MOST_ROUNDS = 2, 5


class CompareOptions(Options):
    against: WrittenWorkload = Field(description="The implementation that the workload is held against.")
    aspects: OneOrMany[AnyCase[Literal["weights", "time", "memory"]]] = Field(
        ["weights", "time", "memory"], min_length=1, description="What to compare."
    )
    rtol: float = Field(0.1, ge=0, description="The share by which the workload's median step may be slower.")
    atol: float = Field(0.002, ge=0, description="Seconds that it may be slower besides.")
    memory_rtol: float | None = Field(
        None, ge=0, description="The share by which its peak memory may be higher (0 on CUDA, 0.1 on the CPU)."
    )

    def problem(self, job: Job) -> str | None:
        other = resolve_workload(self.against, job)
        if "time" in self.aspects and min(job.workload.steps, other.steps) <= WARMUP_STEPS:
            return f"the first {WARMUP_STEPS} steps are not timed; use more steps, or take time out of aspects"
        return None


def judge(job: Job, options: CompareOptions, runs: Runs) -> Judgement:
    trial = Trial(job, resolve_workload(options.against, job), runs)
    trial.add_round()
    parts = []
    if "weights" in options.aspects:
        if finding := weights.difference(trial):
            return failed([finding])
        last = trial.own[0].ranks[0].steps[-1]
        tensors = wording.count(len(tensors_after(last)), "tensor")
        parts.append(f"the same {tensors}, bit for bit, at each of {wording.count(last.number, 'step')}")

    costs = _costs(trial, options, runs)
    while costs and len(trial.own) < (_MOST_ROUNDS if any(cost.is_over for cost in costs) else _FEWEST_ROUNDS):
        trial.add_round()
        costs = _costs(trial, options, runs)
    metrics = {"rounds": float(len(trial.own))}
    series: dict[str, list[float]] = {}
    for cost in costs:
        metrics |= {cost.metric: cost.own, f"against/{cost.metric}": cost.other}
        series |= {cost.metric: cost.own_runs, f"against/{cost.metric}": cost.other_runs}
    if findings := [cost.finding(trial.name) for cost in costs if cost.is_over and cost.is_beyond_noise]:
        return failed(findings, metrics=metrics, series=series)
    if hidden := [cost for cost in costs if cost.is_over and cost.excess > cost.allowed + cost.other]:
        hint = "Noise this large could hide any regression. Raise workload.steps, or use a machine that is idle."
        return unverified("too_noisy", str(hidden[0]), hint, metrics=metrics, series=series)
    return passed(f"against {trial.name}: " + "; ".join([*parts, *map(str, costs)]), metrics=metrics, series=series)


def _costs(trial: Trial, options: CompareOptions, runs: Runs) -> list[Cost]:
    costs = [of_time(trial, options.rtol, options.atol)] if "time" in options.aspects else []
    if "memory" in options.aspects:
        costs.append(of_memory(trial, options.memory_rtol, runs.setting.device))
    return costs


CHECK = Definition("compare", CompareOptions, judge, records(RecordTiming(), RecordSamples()))
