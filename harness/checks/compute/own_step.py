"""Has every device repeat the operators of one step of the user's script, and names a device that disagrees.

Synthetic tests miss many faulty devices, which err only in some kernels or on some values. Each operator gets the
inputs that it had on rank 0, so a difference belongs to that operator, however the model is split.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

from harness import wording
from harness.checks.compute.records import CallsStored, RecordCalls
from harness.errors import Unverified
from harness.evidence.run import Run
from harness.evidence.spec import RunSpec
from harness.judging.base import READ_LOGS, Runs, probe_spec, require_complete
from harness.judging.extra_runs import confirm
from harness.judging.known_answers import DEVICE_HINT, TIE_HINT
from harness.judging.ranks import group_ranks_by, minority
from harness.judging.training import training_program
from harness.results.verdict import Finding
from harness.scenario.job import Job

_FOLDER = "calls"


def judge_own_step(job: Job, runs: Runs) -> tuple[list[Finding], str]:
    """Returns each device's first finding, and a sentence on what was compared."""
    program = training_program(job, runs.job_env, steps=1).with_instruments(RecordCalls(folder=_FOLDER))
    spec = RunSpec(name="operators of a step", world_size=job.world_size, program=program)
    recorded = confirm(runs, spec, "what a step computes", lambda run: bool(run.complete and run.ranks[0].steps))
    stored = recorded.ranks[0][CallsStored]
    if not stored.stored:
        hint = "Point TMPDIR at a folder with more room, or leave the script out of this job."
        raise Unverified("no_scratch_space", "no operator of the script's first step could be stored", hint)
    runs.share(_FOLDER, with_all=True)
    run = runs.get(probe_spec(job, "the step again", "harness.checks.compute.probe:repeat_calls", {"folder": _FOLDER}))
    require_complete(run)
    findings: dict[object, Finding] = {}
    compared = 0
    for reports in zip(*(rank.observations for rank in run.ranks), strict=True):
        stable = [rank for rank, report in enumerate(reports) if len(set(report["digests"])) == 1]
        compared += bool(stable)
        for finding in _of_call(reports, stable):
            findings.setdefault(finding.rank, finding)
    if not compared:
        message = "no device gave the same result twice for any operator of the script's first step"
        raise Unverified("nothing_repeated", message, READ_LOGS)
    left_out = stored.left_out + stored.stored - compared
    return list(findings.values()), _coverage(run, compared, left_out)


def _of_call(reports: tuple[dict[str, Any], ...], stable: list[int]) -> Iterator[Finding]:
    """Yields the findings for one call, from each rank's two results.

    Only devices of one model are compared. If all of them get two different results, the operator is at fault. A
    device without a peer cannot show which it is, and gets a warning.
    """
    call = reports[0]
    where = " in the backward pass" if call["in_backward"] else ""
    what = f"aten.{call['operator'].removesuffix('.default')}{where} of the script's first step"
    finding = partial(Finding, step=1, location=call["location"], hint=DEVICE_HINT)
    by_model = defaultdict(list)
    for rank, report in enumerate(reports):
        by_model[report["model"]].append(rank)
    for ranks in by_model.values():
        groups = group_ranks_by((rank, reports[rank]["digests"][0]) for rank in ranks if rank in stable)
        for rank in (rank for rank in ranks if rank not in stable):
            if reports[rank]["digests"] and (groups or len(ranks) == 1):
                message = f"rank {rank} gets two different results from the same inputs for {what}"
                unstable = finding(code="unstable_result", message=message, rank=rank, ranks=[rank])
                yield unstable if groups else unstable.model_copy(update={"severity": "warning"})
            elif groups:
                message = f"rank {rank} cannot run {what}, unlike others of its model: {reports[rank]['error']}"
                yield finding(code="refused", message=message, rank=rank, ranks=[rank])
        for rank in minority(groups) if len(groups) > 1 else ():
            message = f"rank {rank} gets another result than {len(groups[0])} devices of the same model for {what}"
            yield finding(code="outvoted", message=message, rank=rank, ranks=[rank])
        if len(groups) > 1 and not minority(groups):
            message = f"ranks {groups[0][0]} and {groups[1][0]} get different results for {what}"
            yield finding(code="devices_disagree", message=message, ranks=ranks, hint=TIE_HINT)


def _coverage(run: Run, compared: int, left_out: int) -> str:
    models = [rank.observations[0]["model"] for rank in run.ranks]
    alone = [rank for rank, model in enumerate(models) if models.count(model) == 1]
    sentences = [
        f"Each device also repeated {wording.count(compared, 'operator call')} of the script's first step.",
        f"Another {left_out:,} could not be stored, or are not deterministic." if left_out else "",
        f"No device of the same model could be compared with that of {wording.ranks(alone)}." if alone else "",
    ]
    return " ".join(filter(None, sentences))
