"""`throughput`: rates per rank and in total, against floors; and the rank that holds the others up."""

from collections import Counter
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from harness import wording
from harness.checks.throughput import stragglers
from harness.checks.throughput.records import Flops, RecordFlops
from harness.evidence.run import RankEvidence, Run
from harness.evidence.spec import RunSpec
from harness.evidence.training import Step
from harness.instruments.precision import Precision, RecordPrecision
from harness.instruments.samples import RecordSamples, Samples
from harness.instruments.timing import RecordTiming, Timing
from harness.judging.base import Definition, Judgement, Runs, failed, passed, records, skipped, unverified
from harness.judging.extra_runs import explain
from harness.judging.ranks import data_ranks, tensors_of
from harness.judging.timing import (
    WARMUP_STEPS,
    Rate,
    RateOptions,
    compute_seconds,
    cpu_wait,
    duration,
    figure,
    percentile,
    timed_steps,
)
from harness.judging.training import get_training_run, require_training, training_program
from harness.results.verdict import ChartSpec, Check, Finding
from harness.scenario.job import BuiltIn, Job
from harness.scenario.options import TimeSpan

# metric -> its name in a message, and what to do when it could not be measured
_FLOORS = {
    "samples_per_sec": ("the rate of samples", "Pass the batch to the model as a tensor, whose rows count as samples."),
    "mfu": ("MFU", "It needs peak_flops where the device is unknown, and a script that also runs as one process."),
}


Metrics = dict[str, float]
_Positive = Annotated[float, Field(gt=0)]


class ThroughputOptions(RateOptions):
    warmup_steps: int = Field(WARMUP_STEPS, ge=0, description="First steps that are not timed.")
    min_samples_per_sec: _Positive | None = Field(None, description="The minimum for all ranks together.")
    min_mfu: _Positive | None = Field(None, le=1, description="The minimum share of the peak FLOPs, as in 0.4.")
    peak_flops: _Positive | None = Field(None, description="One device's peak FLOPs per second, as in 312e12.")
    straggler_ratio: float = Field(3, gt=1, description="A straggler computes this many times as long as the others.")
    straggler_seconds: TimeSpan = Field(0.05, description="A straggler also takes at least this much longer.")
    straggler_steps: int = Field(3, ge=1, description="A straggler is slow in this many steps in a row.")


def judge(job: Job, options: ThroughputOptions, runs: Runs) -> Judgement:
    run = get_training_run(runs, runs.main)
    require_training(run)
    timed = [timed_steps(rank, options.warmup_steps) for rank in run.ranks]
    floors = {name: floor for name in _FLOORS if (floor := getattr(options, f"min_{name}"))}
    if not all(timed):
        message = "the script took only one step, which could not be timed"
        return (
            unverified("not_timed", message, "Let it take at least 2 steps.")
            if floors
            else skipped("not_timed", message)
        )

    peaks = [options.peak_flops or _known_peak(rank) for rank in run.ranks]
    per_sample = _flops_per_sample(job, runs, run) if all(peaks) or not job.is_script else None
    # The ranks of a model-parallel group share their samples, and so the arithmetic for them.
    own_flops = per_sample and per_sample * len(data_ranks(run)) / job.world_size
    by_rank = [_of_rank(*facts, own_flops) for facts in zip(run.ranks, timed, peaks, strict=True)]
    # These are the slowest rank's times. Taking the longest time of each step would count the ranks' jitter twice.
    step_seconds = max(
        ([step[Timing].seconds for step in steps] for steps in timed), key=lambda own: sum(own) / len(own)
    )
    total = _in_total(run, by_rank, step_seconds)

    lasting_seconds = options.straggler_seconds / (1 if "straggler_seconds" in options.model_fields_set else 10)
    rule = stragglers.StragglerRule(
        options.straggler_ratio, options.straggler_seconds, options.straggler_steps, lasting_seconds
    )
    findings, remark = stragglers.examine(job, runs, run, rule)
    findings += [
        _shortfall(name, total[name], floor) for name, floor in floors.items() if total.get(name, floor) < floor
    ]
    if findings:
        judgement = failed(findings)
    elif unknown := [name for name in floors if name not in total]:
        what, hint = _FLOORS[unknown[0]]
        judgement = unverified("not_measured", f"{what} is unknown, so min_{unknown[0]} was not checked", hint)
    else:
        judgement = passed(*_coverage(total, timed[0]), remark or _slowest(by_rank))
    judgement.metrics, judgement.series = total | cpu_wait(run), {"step_seconds": step_seconds}
    judgement.rank_metrics = {
        rank: {f"device/{name}": value for name, value in own.items()} for rank, own in enumerate(by_rank)
    }
    judgement.rank_series = {
        rank: {
            "step_seconds": [step[Timing].seconds for step in steps],
            "compute_seconds": list(map(compute_seconds, steps)),
        }
        for rank, steps in enumerate(timed)
    }
    return judgement


def rates(result: Check) -> dict[str, Rate]:
    if not (seconds := result.series.get("step_seconds")):
        return {}
    name = "samples_per_sec" if "samples_per_sec" in result.metrics else "steps_per_sec"
    return {name: Rate(result.metrics.get(name, 0), percentile(seconds, 25), percentile(seconds, 75))}


def _of_rank(rank: RankEvidence, steps: list[Step], peak: float | None, flops_per_sample: float | None) -> Metrics:
    seconds = [step[Timing].seconds for step in steps]
    metrics = {
        "steps_per_sec": len(steps) / sum(seconds),
        "compute_seconds_median": percentile(map(compute_seconds, steps), 50),
        "observer_seconds_median": percentile((step[Timing].observer_seconds for step in steps), 50),
        **_step_times(seconds),
    }
    if samples := sum(step[Samples].count for step in steps):
        metrics["samples_per_sec"] = samples / sum(seconds)
        if flops_per_sample:
            metrics["flops_per_sec"] = metrics["samples_per_sec"] * flops_per_sample
            if peak:
                metrics["mfu"] = metrics["flops_per_sec"] / peak
    if rank.ended and rank.ended.peak_memory:
        metrics["peak_memory_bytes"] = rank.ended.peak_memory
    return metrics


def _in_total(run: Run, by_rank: list[Metrics], step_seconds: list[float]) -> Metrics:
    def each(name: str) -> list[float]:
        return [own[name] for own in by_rank if name in own]

    total = {"steps": run.most_steps, "steps_per_sec": min(each("steps_per_sec"))}
    if each("samples_per_sec"):
        shares = data_ranks(run)
        total["samples"] = sum(step[Samples].count for rank in shares for step in rank.steps)
        total["samples_per_sec"] = sum(by_rank[rank.rank].get("samples_per_sec", 0) for rank in shares)
    if rates := each("flops_per_sec"):
        total["flops_per_sec"] = sum(rates)
    if shares_of_peak := each("mfu"):
        total["mfu"] = sum(shares_of_peak) / len(by_rank)
    if memory := each("peak_memory_bytes"):
        total["peak_memory_bytes"] = max(memory)
    return total | _step_times(step_seconds)


def _step_times(seconds: list[float]) -> Metrics:
    return {"step_seconds_median": percentile(seconds, 50), "step_seconds_p95": percentile(seconds, 95)}


def _shortfall(name: str, value: float, floor: float) -> Finding:
    return Finding(
        code="below_floor",
        message=f"{name} is {figure(value)}, below the required minimum of {figure(floor)}",
        expected=floor,
        actual=value,
        hint="The report shows each rank's time computing and waiting. Long waits point to the network.",
    )


def _coverage(total: Metrics, steps: list[Step]) -> list[str]:
    unit = "samples" if "samples_per_sec" in total else "steps"
    median, p95 = duration(total["step_seconds_median"]), duration(total["step_seconds_p95"])
    warmup = f"after {steps[0].number - 1} of warm-up" if steps[0].number > 1 else "with no warm-up"
    lines = [
        f"{figure(total[f'{unit}_per_sec'])} {unit}/s, with a median step of {median}",
        f"The check timed {wording.count(len(steps), 'step')} {warmup}. Their 95th percentile is {p95}.",
    ]
    if "flops_per_sec" in total:
        mfu = f", which is an MFU of {figure(100 * total['mfu'])}%" if "mfu" in total else ""
        lines.append(f"The ranks compute {figure(total['flops_per_sec'] / 1e9)} GFLOP/s{mfu}.")
    if "peak_memory_bytes" in total:
        lines.append(f"A rank needs up to {wording.size(total['peak_memory_bytes'])} of memory.")
    return lines


def _slowest(by_rank: list[Metrics]) -> str:
    return stragglers.mention([own["compute_seconds_median"] for own in by_rank])


def _flops_per_sample(job: Job, runs: Runs, main: Run) -> float | None:
    """Returns the FLOPs for one sample. An extra run of the unsplit model counts them, since counting is slow."""
    workload = job.workload
    if isinstance(workload, BuiltIn):  # the whole batch may not fit on one device
        workload = replace(workload, global_batch=workload.global_batch // job.data_parallel_size)
    optimizers = main.optimizers
    program = training_program(job, runs.job_env, workload, world_size=1, steps=optimizers).with_instruments(
        RecordFlops(), RecordSamples()
    )
    run = explain(runs, RunSpec(name="flops", world_size=1, program=program, counts_for_liveness=False))
    steps = run.ranks[0].steps if run and run.complete else []
    samples = sum(step[Samples].count for step in steps)
    return sum(step[Flops].count for step in steps) / samples if samples else None


def _known_peak(rank: RankEvidence) -> float | None:
    """The device's peak in the dtype that the model's matrix products ran in."""
    peaks: dict[str, float] = rank.environment.get("peak_flops", {})
    sizes: Counter[str] = Counter()
    for info in tensors_of(rank).values():
        sizes[info.dtype] += info.bytes
    dtype = rank[Precision].autocast or max(sizes, key=sizes.__getitem__, default="")
    if dtype == "float32" and "tf32" in peaks and rank.ended and rank.ended.settings.get("matmul_tf32"):
        dtype = "tf32"
    return peaks.get(dtype)


CHECK = Definition(
    "throughput",
    ThroughputOptions,
    judge,
    records(RecordTiming(), RecordSamples(), RecordPrecision()),
    claim="training is fast enough, and no rank holds the others up",
    position=170,
    judges_hardware=True,
    default_for=("script", "built_in"),
    rates=rates,
    amounts=("steps", "samples"),
    chart=ChartSpec(
        kind="bars",
        title="Median step time of each rank",
        unit="ms",
        scale=1000,
        labels={"step_seconds": "whole step", "compute_seconds": "computing"},
    ),
)
