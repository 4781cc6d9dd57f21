"""`harness diagnose`: says why a job hangs that was started without the harness."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from harness import masking
from harness.evidence.machine import host_name
from harness.live import verdicts
from harness.live.diagnose.judging import judge
from harness.live.diagnose.observing import Sighting, observe
from harness.live.diagnose.processes import RunningJob, find_job
from harness.report import write_reports
from harness.results.folder import ResultsFolder
from harness.results.verdict import JobResult, Placement, RankVerdict, Summary

_BY_AGE = (
    "The launcher gave the ranks no number that can be read, so they are numbered in the order of their start, and any "
    "on other nodes are unknown."
)


def diagnose(launcher: int | None, out: Path | None, seconds: float) -> tuple[Summary, Path]:
    began = time.time()
    found = find_job(launcher)
    with ResultsFolder.open(out) as folder:
        secrets = _secrets_of(found)
        environments = {
            rank: {"host": host_name(), "seen": secrets.mask_record(sighting).model_dump(exclude_defaults=True)}
            for rank, sighting in observe(found, seconds).items()
        }
        job = JobResult(
            name="diagnose",
            status="unverified",
            world_size=found.world_size,
            backend="",
            notes=[_BY_AGE] if found.is_numbered_by_age else [],
            seconds=time.time() - began,
            part_of=None if found.is_all_here else secrets.mask(f"{found.key} of {found.world_size} ranks"),
        )
        job, of_ranks = _judged(job, environments, secrets)
        summary = verdicts.summarize([job], began)
        folder.write_job(job, of_ranks)
        write_reports(summary, folder.path)
        folder.write_summary(summary)
    return summary, folder.path


def join(job: JobResult, of_ranks: Sequence[RankVerdict]) -> tuple[JobResult, list[RankVerdict]]:
    """Judges the ranks of several nodes together."""
    environments = {verdict.rank: verdict.environment for verdict in sorted(of_ranks, key=lambda one: one.rank)}
    return _judged(job, environments, masking.Secrets(masking.in_environment()))


def _judged(
    job: JobResult, environments: Mapping[int, dict[str, Any]], secrets: masking.Secrets
) -> tuple[JobResult, list[RankVerdict]]:
    seen = {rank: Sighting(**environment["seen"]) for rank, environment in environments.items()}
    placements = {rank: Placement(rank=rank, host=one["host"]) for rank, one in environments.items()}
    judgement = judge(seen, job.world_size)
    judgement.findings = [verdicts.completed(finding, placements) for finding in judgement.findings]
    job = job.model_copy(update={"nodes": len({one.host for one in placements.values()})})
    job, of_ranks = verdicts.build(job, {"liveness": judgement}, environments)
    return secrets.mask_record(job), list(map(secrets.mask_record, of_ranks))


def _secrets_of(job: RunningJob) -> masking.Secrets:
    secrets = masking.Secrets(masking.in_environment())
    for process in job.processes:
        secrets.add(masking.in_words([f"{name}={value}" for name, value in process.variables.items()]))
        with suppress(psutil.Error):
            secrets.add(masking.in_words(psutil.Process(process.pid).cmdline()))
    return secrets
