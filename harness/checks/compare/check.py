"""`compare`: the workload trains as its base or a second implementation does, and is no slower or larger."""

import statistics
from typing import Any

from harness import wording
from harness.checks.compare import bits, costs, rounding
from harness.checks.compare.measure import mean_loss, steps_of
from harness.checks.compare.options import CompareOptions
from harness.checks.compare.paired_runs import PairedRuns
from harness.errors import Unverified
from harness.instruments.precision import RecordPrecision
from harness.instruments.samples import RecordSamples
from harness.instruments.timing import RecordTiming
from harness.judging.base import Definition, Judging, Runs, failed, passed, records, unverified_from
from harness.judging.reruns import tensors_after
from harness.results.verdict import ChartSpec
from harness.scenario.job import Job

_ROUNDS_FOR_A_WARNING, _STEPS_FOR_A_WARNING = 3, 8  # in each round after the first


def judge(job: Job, options: CompareOptions, runs: Runs) -> Judging:
    with PairedRuns.open(job, options, runs) as trial:
        trial.add_round()
        by_rounding = options.allows_rounding and "weights" in options.aspects
        return (yield from (_up_to_rounding if by_rounding else _bit_for_bit)(trial, options))


def _bit_for_bit(trial: PairedRuns, options: CompareOptions) -> Judging:
    claims, compared = [], [f"The other workload is {trial.name}."]
    if "weights" in options.aspects:
        if finding := bits.weights_difference(trial):
            yield failed([finding], series=_losses(trial))
        last = trial.own[0].ranks[0].steps[-1]
        tensors = wording.count(len(tensors_after(last)), "tensor")
        claims.append("the weights are equal")
        compared.append(f"Both had the same {tensors}, bit for bit, at each of {wording.count(last.number, 'step')}.")

    measured = costs.measure_costs(trial, options, costs.FEWEST_ROUNDS, costs.MOST_ROUNDS)
    details = costs.as_details(trial, measured)
    details["series"] |= _losses(trial)
    if findings := [cost.finding(trial.name) for cost in measured if cost.is_over and cost.is_beyond_noise]:
        yield failed(findings, **details)
    try:
        costs.require_little_noise(measured)
    except Unverified as error:
        return unverified_from(error, **details)
    if aspects := [aspect for aspect in ("time", "memory") if aspect in options.aspects]:
        claims.append(f"{wording.listing(aspects)} did not regress")
    compared += [wording.sentence(str(cost)) for cost in measured]
    return passed(", and ".join(claims), *compared, **details)


def _up_to_rounding(trial: PairedRuns, options: CompareOptions) -> Judging:
    """Time and memory only warn here: checkpointing and sharding give one for the other, and train the same."""
    base = f"The base is {trial.name}{_other_versions(trial)}"
    notes = [f"{base}."]
    if rounding.is_unseeded(trial):
        trial = trial.preseeded()
        trial.add_round()
        notes.append("The base does not seed itself, so the harness seeded both.")
        if rounding.is_unseeded(trial):
            message = "two runs of the base start from different weights or train on different samples"
            raise Unverified("not_repeatable", message, "Seed every generator that it makes, as in default_rng(0).")
    outcome = rounding.compare_steps(trial)
    errors = [finding for finding in outcome.findings if finding.severity == "error"]

    measured, is_strict = [], trial.job.strict
    try:
        most = costs.MOST_ROUNDS if is_strict else 1 if errors else _ROUNDS_FOR_A_WARNING
        measured = costs.measure_costs(
            trial, options, min(most, costs.FEWEST_ROUNDS), most, None if is_strict else _STEPS_FOR_A_WARNING
        )
        costs.require_little_noise(measured)
    except Unverified as error:
        notes.append(wording.sentence(f"time and memory were not judged: {error.message}"))
        outcome.unverified = outcome.unverified or (error if is_strict else None)
    regressions = [cost for cost in measured if cost.is_over and cost.is_beyond_noise and len(trial.own) >= most > 1]
    findings = outcome.findings + [
        cost.finding("the base").model_copy(update={"severity": "warning"}) for cost in regressions
    ]
    ratios = [f"{'time' if cost.code == 'slower' else 'memory'} {cost.ratio:.2f}x" for cost in measured]
    notes += [*outcome.notes, *(wording.sentence(str(cost)) for cost in measured)]
    details = _details(trial, outcome, costs.as_details(trial, measured))

    if errors:
        beside = base + (f"; against it, {' and '.join(ratios)}." if ratios else ".")
        errors[0].hint = "\n".join(filter(None, [errors[0].hint, *_what_else(outcome), beside]))
        yield failed(findings, **details)
    if outcome.unverified:
        return unverified_from(outcome.unverified, **details)
    steps = wording.count(steps_of(trial.own[0]), "step")
    if outcome.is_identical:
        notes.insert(0, f"The losses and weights were the same, bit for bit, in each of {steps}.")
    else:
        notes.insert(0, f"In {steps}, {_largest(outcome, 'gradient')}, and {_largest(outcome, 'update')}.")
    headline = f"{'identical' if outcome.is_identical else 'equal up to rounding'} in {steps}"
    warnings = [finding for finding in findings if finding.severity == "warning"]
    return passed("; ".join(filter(None, [headline, ", ".join(ratios)])), *notes, findings=warnings, **details)


def _other_versions(trial: PairedRuns) -> str:
    own, base = (runs[0].ranks[0].environment for runs in (trial.own, trial.other))
    names = {"python": "Python", "torch": "torch"}
    versions = [f"{name} {base.get(key)}" for key, name in names.items() if own.get(key) != base.get(key)]
    return f", with {wording.listing(versions)}" if versions else ""


def _largest(outcome: rounding.Outcome, quantity: str) -> str:
    worst = max((error for error in outcome.errors if error.quantity == quantity), key=lambda error: error.size)
    return f"{quantity}s differed by at most {worst.size:.1e} (limit {worst.limit:.1e})"


def _what_else(outcome: rounding.Outcome) -> list[str]:
    """For a change that comes before the steps, whether the steps themselves still compute the same."""
    codes = {finding.code for finding in outcome.findings if finding.severity == "error"}
    steps = {error.step for error in outcome.errors if error.quantity == "gradient"}
    is_whole = not outcome.unverified and steps >= {error.step for error in outcome.errors if error.quantity == "loss"}
    if steps and is_whole and codes <= {"initial_weights", "samples", "random_numbers", "precision"}:
        return ["Apart from that, the steps compute what the base's do."]
    return []


def _losses(trial: PairedRuns) -> dict[str, list[float | None]]:
    sides = {"loss": trial.own[0], "against/loss": trial.other[0]}
    return {name: [mean_loss(run, step + 1) for step in range(steps_of(run))] for name, run in sides.items()}


def _details(trial: PairedRuns, outcome: rounding.Outcome, details: dict[str, Any]) -> dict[str, Any]:
    details["series"] |= _losses(trial)
    if modules := rounding.by_module(outcome):
        details["series"] |= {
            "module": list(modules),
            "module/difference": [error.size for error in modules.values()],
            "module/limit": [error.limit for error in modules.values()],
        }
        gradients = [error for error in outcome.errors if error.quantity == "gradient"]
        details["metrics"]["largest_difference"] = max(error.size for error in gradients)
        details["metrics"]["typical_limit"] = statistics.median(error.limit for error in gradients)
    return details


CHECK = Definition(
    "compare",
    CompareOptions,
    judge,
    records(RecordTiming(), RecordSamples(), RecordPrecision()),
    claim="it trains as its base or a second implementation does, and is no slower or larger",
    position=160,
    chart=ChartSpec(kind="lines", title="Loss by step", labels={"loss": "workload", "against/loss": "base"}),
)
