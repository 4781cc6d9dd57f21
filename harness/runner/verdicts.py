"""Turns a job's judgements and evidence into its result and its ranks' verdicts."""

import os
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import xxhash

from harness import wording
from harness.checks.catalog import CHECKS
from harness.evidence.assignment import PROTECTIONS
from harness.evidence.faults import HARDWARE_FAULTS, Fault
from harness.evidence.run import RankEvidence, Run
from harness.evidence.spec import JobEnv
from harness.instruments.weights import PortableDigests, Weights
from harness.judging.base import Judgement
from harness.judging.training import MAIN
from harness.results.verdict import (
    Check,
    FileProtection,
    Finding,
    HeldBackTraffic,
    JobResult,
    Placement,
    RankVerdict,
    ServiceProtection,
    Status,
    worst,
)
from harness.runner.placement import Machines, placed, placements_of
from harness.runner.severity import apply_expectation, apply_severity, unused_accepts
from harness.scenario import rerun_command
from harness.scenario.checklist import ALWAYS
from harness.scenario.job import BuiltIn, Job

DURATION = "duration"  # stands among the checks, and sums up the rounds of a job that repeats them
_LONGEST_LIST, _FIRST_KEPT = 256, 8  # in a rank's file


@dataclass
class JobOutcome:
    job: Job
    judgements: dict[str, Judgement] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    runs_of: dict[str, list[Run]] = field(default_factory=dict)  # by check
    job_env: JobEnv | None = None  # None if nothing could run
    machines: Machines = field(default_factory=Machines)
    mapped_cuda: bool = False
    notes: list[str] = field(default_factory=list)  # on how the script was run

    def whole_runs(self) -> list[Run]:
        """Those with all the job's ranks, the main training run first."""
        runs = [run for run in self.runs if run.spec.world_size == self.job.world_size]
        return sorted(runs, key=lambda run: (run.spec.name != MAIN, run.spec.copies))


def job_result(outcome: JobOutcome) -> JobResult:
    job = outcome.job
    built_in = job.workload if isinstance(job.workload, BuiltIn) else None
    placements = placements_of(outcome.whole_runs())
    checks = [_check(job, name, judgement, placements) for name, judgement in outcome.judgements.items()]
    status, message = _status(outcome, checks)
    return JobResult(
        name=job.name,
        status=status,
        message=" ".join(filter(None, [message, *(outcome.notes if status == "pass" else ())])),
        notes=outcome.notes,
        idle=outcome.machines.idle(job, outcome.job_env, outcome.runs),
        scenario=str(job.source) if job.source else None,
        world_size=job.world_size,
        backend=_backend(outcome),
        transports=sorted({name for run in outcome.runs for rank in run.ranks for name in rank.transports}),
        seed=job.seed,
        determinism=job.determinism.mode,
        precision=built_in.precision if built_in else None,
        strategy=built_in.strategy if built_in else None,
        workload=str(job.workload),
        script=os.path.relpath(script) if (script := getattr(job.workload, "script", None)) else None,
        nodes=job.nodes,
        image=job.image,
        allow_unverified=job.allow_unverified,
        strict=job.strict,
        unused_accepts=unused_accepts(job, checks),
        faults=list(map(_described, job.faults)),
        files=_file_protection(outcome),
        services=_service_protection(outcome),
        environment=_environment(outcome, outcome.whole_runs(), 0) | _weights_digest(outcome),
        checks=checks,
    )


def rank_verdicts(outcome: JobOutcome, result: JobResult) -> list[RankVerdict]:
    runs = outcome.whole_runs()
    verdicts = []
    for rank in range(result.world_size):
        checks = [_for_rank(check, outcome.judgements[check.name], rank) for check in result.checks]
        is_cleared = result.status == "fail" and not outcome.job.expect
        joined = next((joined for run in runs if (joined := run.ranks[rank].joined)), None)
        verdicts.append(
            RankVerdict(
                job=result.name,
                rank=rank,
                world_size=result.world_size,
                status=worst(check.effective_status for check in checks) if is_cleared else result.status,
                backend=joined.backend if joined else None,
                environment=_environment(outcome, runs, rank),
                faults=result.faults,
                files=result.files,
                checks=checks,
            )
        )
    return verdicts


def _described(fault: Fault) -> dict[str, Any]:
    applies = {"seconds": fault.kind in ("slow", "slow_link"), "step": fault.kind not in HARDWARE_FAULTS}
    return fault.model_dump(exclude_none=True, exclude={key for key in applies if not applies[key]})


def _check(job: Job, name: str, judgement: Judgement, placements: dict[int, Placement]) -> Check:
    check = Check(
        name=name,
        status=judgement.status,
        reason=judgement.reason,
        message=judgement.message,
        findings=[placed(finding, placements) for finding in judgement.findings],
        metrics=judgement.metrics,
        series=judgement.series,
        chart=CHECKS[name].chart if name in CHECKS else judgement.chart,
    )
    check = apply_severity(job, check)
    # The same command again would leave an unverified check where it is.
    if name != DURATION and (check.status in ("fail", "error") or judgement.retry or check.reason == "interrupted"):
        check.rerun = rerun_command(job, name if name in job.checks else ALWAYS, judgement.retry)
    return check


def _for_rank(check: Check, judgement: Judgement, rank: int) -> Check:
    own: dict[str, Any] = {
        "metrics": check.metrics | judgement.rank_metrics.get(rank, {}),
        "series": check.series | judgement.rank_series.get(rank, {}),
        "findings": _findings_for(rank, check.findings),
    }
    if rank in judgement.cleared_ranks:
        message = f"right on this rank, but {check.message}"
        own |= {"status": "pass", "reason": None, "message": message, "findings": [], "expected_failure": False}
    return check.model_copy(update=own)


def _findings_for(rank: int, findings: list[Finding]) -> list[Finding]:
    """Returns the findings for a rank's file, with long lists cut so that results do not grow quadratically."""
    if len(findings) > _LONGEST_LIST:
        findings = findings[:_FIRST_KEPT] + [finding for finding in findings[_FIRST_KEPT:] if finding.rank == rank]
    return [_with_few_ranks(finding, rank) for finding in findings]


def _with_few_ranks(finding: Finding, rank: int) -> Finding:
    if finding.ranks is None or len(finding.ranks) <= _LONGEST_LIST:
        return finding
    kept = {
        *finding.ranks[:_FIRST_KEPT],
        *(own for own in (rank, finding.rank) if own is not None and own in finding.ranks),
    }
    return finding.model_copy(update={"ranks": sorted(kept), "rank_count": len(finding.ranks)})


def _status(outcome: JobOutcome, checks: list[Check]) -> tuple[Status, str]:
    """Returns the job's status and message.

    It is the worst status of the checks, or what `expect` makes of them. A pass becomes unverified if it proves too
    little: only `liveness` passed, a fault was never injected, another backend ran, or some GPUs had no rank.
    """
    job, checks = outcome.job, [check for check in checks if check.name != DURATION]
    status = worst(check.effective_status for check in checks)
    verified = [check for check in checks if check.effective_status == "pass" and check.name != ALWAYS]
    message = ""
    if job.expect:
        status, message = apply_expectation(job.expect, checks, outcome.runs_of, bool(job.hardware_faults))
    elif status in ("pass", "skip") and not verified:
        return "unverified", "No check besides liveness had anything to verify. Add one that applies, such as finite."
    if caveat := _faults_not_injected(outcome):
        return ("unverified", caveat) if status == "pass" or (job.expect and status == "fail") else (status, message)
    if status == "pass" and (caveat := _other_backend(outcome) or outcome.machines.unfilled(job)):
        return "unverified", caveat
    return status, message


def _backends_used(outcome: JobOutcome) -> set[str]:
    """A single reference process does not count: it may use NCCL even where gloo stands in for it among the ranks."""
    runs = [run for run in outcome.runs if run.spec.world_size == outcome.job.world_size and not run.spec.copies]
    return {rank.joined.backend for run in runs for rank in run.ranks if rank.joined}


def _backend(outcome: JobOutcome) -> str:
    """`auto` leaves the choice to a script that makes one."""
    if outcome.job.backend == "auto" and len(used := _backends_used(outcome)) == 1:
        return used.pop()
    return outcome.job_env.backend if outcome.job_env else outcome.job.backend


def _other_backend(outcome: JobOutcome) -> str | None:
    wanted = outcome.job_env.backend if outcome.job_env else None
    seen = _backends_used(outcome) - {wanted}
    if not seen or (outcome.job.backend == "auto" and outcome.job.is_script):
        return None
    other = min(seen)
    return f"The ranks used {other}, so {wanted} was not tested. Make the script use it, or --set backend={other}."


def _faults_not_injected(outcome: JobOutcome) -> str | None:
    for fault in outcome.job.hardware_faults if outcome.runs and all(run.complete for run in outcome.runs) else ():
        if not any(fault in rank.injected for run in outcome.runs for rank in run.ranks):
            check = next(name for name, one in CHECKS.items() if fault.kind in one.finds_faults)
            return f"The {fault.kind} fault had no effect, because no check used what it breaks. Add the check {check}."
    main = next((run for run in outcome.runs if run.spec.name == MAIN and run.complete), None)
    missed = [
        fault for fault in outcome.job.step_faults if main and not any(fault in rank.injected for rank in main.ranks)
    ]
    if not (main and missed):
        return None
    steps = wording.count(main.most_steps, "step")
    return f"The {missed[0].kind} fault at step {missed[0].step} was never injected: the run took {steps}."


def _environment(outcome: JobOutcome, runs: list[Run], rank: int) -> dict[str, Any]:
    evidence = next((run.ranks[rank] for run in runs if run.ranks[rank].environment), None)
    if evidence is None:
        return {}
    mapped = {"cuda_mapped_to_cpu": True} if outcome.mapped_cuda else {}
    return evidence.environment | (evidence.ended.settings if evidence.ended else {}) | mapped


def _file_protection(outcome: JobOutcome) -> FileProtection | None:
    ranks = [rank for run in outcome.runs for rank in run.ranks]
    if not (seen := [rank.protected for rank in ranks if rank.protected]):
        return None
    return FileProtection(
        protection=max((one.protection for one in seen), key=PROTECTIONS.index),
        folders=["/"],
        outside_writes=list(map(str, outcome.job.allow_write)),
    )


def _service_protection(outcome: JobOutcome) -> ServiceProtection | None:
    ranks = [rank for run in outcome.runs for rank in run.ranks]
    if not (seen := [rank.protected for rank in ranks if rank.protected]):
        return None
    counts = Counter((held.where, held.what) for rank in ranks for held in rank.held_back if held.what != "read")
    return ServiceProtection(
        connections_filtered=all(one.filters_connections for one in seen),
        held_back=[HeldBackTraffic(host=host, what=what, count=count) for (host, what), count in counts.items()],
    )


def _weights_digest(outcome: JobOutcome) -> dict[str, str]:
    main = next((run for run in outcome.runs if run.spec.name == MAIN and run.complete), None)
    if main is None or not all(rank.steps for rank in main.ranks):
        return {}
    distinct = dict.fromkeys(repr(sorted(_final_digests(rank).items())) for rank in main.ranks)
    return {"weights_digest": xxhash.xxh3_64_hexdigest("".join(distinct).encode())}


def _final_digests(rank: RankEvidence) -> dict[str, int]:
    return rank.steps[-1][Weights].parameters | (rank[PortableDigests].parameters if rank.has(PortableDigests) else {})
