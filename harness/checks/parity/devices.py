"""A built-in workload is known to be right, so where it fails `parity`, a device may compute wrongly."""

from collections import defaultdict

from harness import wording
from harness.checks import compute
from harness.checks.base import Runs
from harness.checks.compute import ComputeOptions, values
from harness.checks.short_run import try_run
from harness.checks.training import group_ranks_by, minority, training
from harness.evidence.spec import RunSpec
from harness.evidence.training import Weights
from harness.results.verdict import Finding
from harness.scenario.job import Job


def with_wrong_device(job: Job, runs: Runs, finding: Finding) -> Finding:
    if job.step_faults:
        return finding
    ranks, evidence = _by_known_answers(job, runs)
    if not ranks:
        ranks, evidence = _by_training_alone(job, runs)
    if not ranks:
        return finding
    return finding.model_copy(
        update={
            "message": f"{finding.message}; {wording.ranks(ranks)} compute{'s' * (len(ranks) == 1)} wrongly",
            "rank": ranks[0] if len(ranks) == 1 else None,
            "ranks": ranks,
            "hint": evidence,
        }
    )


def _by_known_answers(job: Job, runs: Runs) -> tuple[list[int], str]:
    options = ComputeOptions.model_validate(job.checks.get("compute", {}))
    run = try_run(runs, compute.spec(job, options, runs.setting))
    named = [one for one in (values.findings(run) if run else ()) if one.rank is not None]
    if not named:
        return [], ""
    return sorted(one.rank or 0 for one in named), f"In the check `compute`, {named[0].message}.\n{named[0].hint}"


def _by_training_alone(job: Job, runs: Runs) -> tuple[list[int], str]:
    """For a fault that only this workload's own kernels meet."""
    if job.world_size < 3 or (runs.setting.device == "cuda" and job.determinism.mode != "strict"):
        return [], ""
    program = training(job, runs.setting, world_size=1)
    spec = RunSpec(
        name="each rank alone", world_size=job.world_size, program=program, counts_for_liveness=False, copies=True
    )
    run = try_run(runs, spec)
    by_model = defaultdict(list)
    for rank in run.ranks if run and run.complete else ():
        weights = repr([step[Weights].parameters for step in rank.steps])
        by_model[rank.environment["device_name"], rank.environment["threads"]].append((rank.rank, weights))
    odd = sorted(rank for votes in by_model.values() for rank in minority(group_ranks_by(votes)))
    return odd, "Each rank also trained alone on the same samples, and the others agreed in every bit."
