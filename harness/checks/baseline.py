"""`--baseline`: compares a job's rates and final weights with its earlier result."""

from collections.abc import Callable, Mapping
from typing import Any

from harness import wording
from harness.checks import rates
from harness.checks.base import Judgement, failed, passed, skipped, unverified
from harness.errors import Unverified
from harness.results.verdict import Check, Finding, JobResult
from harness.scenario.job import BuiltIn, Job

Environment = Mapping[str, Any]

_HARDWARE = ("device_name", "cpu", "cpu_count")
_OF_ONE_RUN = ("weights_digest", "torch_seed", "python_hash_seed", "host", "gpu_uuid", "in_harness_image")
_AMOUNTS = ("steps", "samples")  # metrics that say how much was trained
_MEASUREMENTS = 3  # of a rate that fell
_RECORD_ANEW = "If the change is intended, use these results as the new baseline."


def judge(
    job: Job,
    checks: list[Check],
    environment: Environment,
    earlier: JobResult | None,
    measure_again: Callable[[str], Check],
) -> Judgement:
    """`measure_again` runs a check of this name anew."""
    if earlier is None:
        message = f"the baseline has no job named {job.name}"
        return unverified("no_baseline", message, "Record a baseline with the same scenario, or leave --baseline out.")
    changes = _changes(earlier.environment, environment)
    _require_comparable(job, checks, environment, earlier, changes)
    measurements = [checks]
    while True:
        pairs = sorted(rates.compared(job, measurements, earlier.checks), key=lambda rate: rate.limit - rate.fall)
        fallen = {rate.name for rate in pairs if rate.fall > rate.limit}
        if not fallen or len(measurements) == _MEASUREMENTS:
            break
        measurements.append([measure_again(check.name) for check in checks if fallen & rates.of(check).keys()])
    then, now = earlier.environment.get("weights_digest"), environment.get("weights_digest")
    weights_differ = bool(then and now and then != now)
    changed = f"what changed: {', '.join(changes.values())}" if changes else "nothing in the environment changed"
    details: dict[str, Any] = {"metrics": {f"ratio/{rate.name}": rate.now / rate.then for rate in pairs}}

    findings = [rate.finding() for rate in pairs if rate.fall > rate.limit and not rate.doubt]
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
    if doubtful := [rate for rate in pairs if rate.fall > rate.limit]:
        message = f"{doubtful[0]}, but {doubtful[0].doubt}; {changed}"
        return unverified("too_noisy", message, "Measure for longer, or on a machine that is idle.", **details)
    if gap := _one_sided(checks, environment, earlier):
        return unverified(
            "not_measured", gap, "Record the baseline from a run that ends, with these checks.", **details
        )
    parts = ["the same final weights"] if now else []
    if pairs:
        parts.append(f"{wording.count(len(pairs), 'rate')} within max_regression (the worst: {pairs[0]})")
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


def _one_sided(checks: list[Check], environment: Environment, earlier: JobResult) -> str | None:
    """What this job should be compared in, but one of the runs lacks."""
    before = {check.name: rates.of(check) for check in earlier.checks}
    for check in checks:
        then, now = before.get(check.name, {}), rates.of(check)
        if (then or now) and not then.keys() & now.keys():
            return f"{'the baseline' if now else 'this run'} has no {next(iter(now or then))} to compare"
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
