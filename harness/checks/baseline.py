"""`--baseline`: compares a job's rates and final weights with its earlier result."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from harness import wording
from harness.checks.base import Judgement, failed, passed, skipped, unverified
from harness.checks.timing import figure, percentile
from harness.errors import Unverified
from harness.results.verdict import Check, Finding, JobResult
from harness.scenario.job import BuiltIn, Job
from harness.scenario.options import Options

Environment = Mapping[str, Any]

_HARDWARE = ("device_name", "cpu", "cpu_count")
_OF_ONE_RUN = ("weights_digest", "torch_seed", "python_hash_seed", "host")
_AMOUNTS = ("steps", "samples")  # metrics that say how much was trained
_RECORD_ANEW = "If the change is intended, use these results as the new baseline."


class RateOptions(Options):
    """The options of a check whose metrics named `*_per_sec` are held against a baseline."""

    max_regression: float = Field(
        0.2, ge=0, le=1, description="With --baseline: the share by which a rate may fall, as in 0.2 for 20%."
    )


@dataclass(frozen=True)
class _Rate:
    name: str  # check.metric
    then: float
    now: float
    limit: float
    noisy: bool

    @property
    def fall(self) -> float:
        return 1 - self.now / self.then

    def __str__(self) -> str:
        change = f"{'fell' if self.fall > 0 else 'rose'} by {abs(self.fall):.0%}"
        return f"{self.name} {change}, from {figure(self.then)} to {figure(self.now)}"


def judge(job: Job, checks: list[Check], environment: Environment, earlier: JobResult | None) -> Judgement:
    if earlier is None:
        message = f"the baseline has no job named {job.name}"
        return unverified("no_baseline", message, "Record a baseline with the same scenario, or leave --baseline out.")
    changes = _changes(earlier.environment, environment)
    _require_comparable(job, checks, environment, earlier, changes)
    rates = sorted(_rates(job, checks, earlier), key=lambda rate: rate.limit - rate.fall)
    then, now = earlier.environment.get("weights_digest"), environment.get("weights_digest")
    weights_differ = bool(then and now and then != now)
    changed = f"what changed: {', '.join(changes.values())}" if changes else "nothing in the environment changed"
    details: dict[str, Any] = {"metrics": {f"{rate.name}/ratio": rate.now / rate.then for rate in rates}}

    findings = [_regression(rate) for rate in rates if rate.fall > rate.limit and not rate.noisy]
    if weights_differ and _is_repeatable(job, checks, environment):
        message = "the final weights differ from the baseline's"
        findings.insert(0, Finding(code="weights_changed", message=message, expected=then, actual=now))
    if findings:
        findings[0].message += f"; {changed}"
        findings[0].hint = _RECORD_ANEW
        return failed(findings, **details)
    if weights_differ:
        message = f"the final weights differ from the baseline's, but may do so in every run; {changed}"
        return unverified("not_repeatable", message, "Add the check repeatable, and make it pass.", **details)
    if doubtful := [rate for rate in rates if rate.fall > rate.limit]:
        message = f"{doubtful[0]}, but the step times of the two runs overlap; {changed}"
        return unverified("too_noisy", message, "Raise workload.steps, or use a machine that is idle.", **details)
    if gap := _one_sided(job, checks, environment, earlier):
        return unverified(
            "not_measured", gap, "Record the baseline from a run that ends, with these checks.", **details
        )
    parts = ["the same final weights"] if now else []
    if rates:
        parts.append(f"{wording.count(len(rates), 'rate')} within max_regression (the worst: {rates[0]})")
    if not parts:
        return skipped("nothing_to_compare", "the job has neither rates nor weights")
    return passed("; ".join([*parts, changed]), **details)


def _require_comparable(
    job: Job, checks: list[Check], environment: Environment, earlier: JobResult, changes: Mapping[str, str]
) -> None:
    if not (environment and earlier.environment):
        raise Unverified("not_measured", f"no rank started in {'the baseline' if environment else 'this run'}")
    if hardware := [changes[key] for key in _HARDWARE if key in changes]:
        message = f"the baseline is from other hardware: {', '.join(hardware)}"
        raise Unverified("other_hardware", message, "Record a baseline on this machine.")
    built_in = job.workload if isinstance(job.workload, BuiltIn) else None
    now: dict[str, Any] = {
        "world_size": job.world_size,
        "nodes": job.nodes,
        "backend": earlier.backend if job.backend == "auto" else job.backend,
        "seed": job.seed,
        "workload": str(job.workload),
        "precision": built_in and built_in.precision,
        "strategy": built_in and built_in.strategy,
    }
    then = {key: getattr(earlier, key) for key in now}
    amounts, earlier_amounts = _amounts(checks), _amounts(earlier.checks)
    for name in amounts.keys() & earlier_amounts.keys():
        then[name], now[name] = earlier_amounts[name], amounts[name]
    if other := _changes(then, now):
        message = f"the baseline is of another job: {', '.join(other.values())}"
        raise Unverified("other_job", message, "Record a baseline with the same scenario and options.")


def _amounts(checks: list[Check]) -> dict[str, float]:
    whole_runs = [check for check in checks if check.name in ("throughput", "replicas", "repeatable", "finite")]
    return {
        name: check.metrics[name]
        for check in whole_runs
        for name in _AMOUNTS
        if check.status == "pass" and name in check.metrics
    }


def _changes(then: Environment, now: Environment) -> dict[str, str]:
    then, now = ({**side, **(side.get("variables") or {})} for side in (then, now))
    return {
        key: f"{key} {then.get(key, 'unset')} -> {now.get(key, 'unset')}"
        for key in {**then, **now}
        if then.get(key) != now.get(key) and key not in (*_OF_ONE_RUN, "variables")
    }


def _rates_of(job: Job, checks: list[Check]) -> dict[str, dict[str, float]]:
    """By check. Where a rate of samples is known, those of steps and FLOPs only repeat it."""
    found = {}
    for check in checks:
        if isinstance(job.checks.get(check.name), RateOptions):
            rates = {name: rate for name, rate in check.metrics.items() if name.endswith("_per_sec") and rate > 0}
            found[check.name] = {"samples_per_sec": rates["samples_per_sec"]} if "samples_per_sec" in rates else rates
    return found


def _rates(job: Job, checks: list[Check], earlier: JobResult) -> Iterator[_Rate]:
    then, now = _rates_of(job, earlier.checks), _rates_of(job, checks)
    for check in checks:
        if isinstance(options := job.checks.get(check.name), RateOptions) and check.name in then:
            noisy = _steps_overlap(earlier.check(check.name), check)
            for name, rate in now[check.name].items():
                if name in then[check.name]:
                    yield _Rate(f"{check.name}.{name}", then[check.name][name], rate, options.max_regression, noisy)


def _steps_overlap(then: Check, now: Check) -> bool:
    """A few slow steps lower a short run's rate as much as a regression does."""
    before, after = then.series.get("step_seconds"), now.series.get("step_seconds")
    return bool(before and after and percentile(after, 25) <= percentile(before, 75))


def _one_sided(job: Job, checks: list[Check], environment: Environment, earlier: JobResult) -> str | None:
    """What this job should be compared in, but one of the runs lacks."""
    then, now = _rates_of(job, earlier.checks), _rates_of(job, checks)
    for name, rates in now.items():
        if (rates or then.get(name)) and not rates.keys() & then.get(name, {}).keys():
            return f"{'the baseline' if rates else 'this run'} has no rate of {name} to compare"
    if ("weights_digest" in environment) != ("weights_digest" in earlier.environment):
        if "weights_digest" in environment:
            return "the baseline has no final weights to compare"
        if any(check.status not in ("pass", "skip") for check in checks):
            return "this run has no final weights to compare"
    return None


def _is_repeatable(job: Job, checks: list[Check], environment: Environment) -> bool:
    if verdicts := [check.status for check in checks if check.name == "repeatable"]:
        return verdicts == ["pass"]
    return not job.is_script and (environment.get("device") == "cpu" or job.determinism.mode == "strict")


def _regression(rate: _Rate) -> Finding:
    message = f"{rate}, where max_regression allows {rate.limit:.0%}"
    return Finding(code="regression", message=message, expected=rate.then, actual=rate.now)
