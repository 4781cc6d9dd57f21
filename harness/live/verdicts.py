"""Turns the judgements of a real job into the usual result records."""

import linecache
import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timezone
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from harness.judging.base import Judgement
from harness.results.verdict import Check, Finding, JobResult, Placement, RankVerdict, Source, Summary, exit_code, worst

_MOST_LISTED = 8  # placements of a finding, and its ranks in a rank's file


def completed(finding: Finding, placements: Mapping[int, Placement], cwd: str | None = None) -> Finding:
    """With its host, its device and the text of its line. The stack is asked first, as it is from that node."""
    involved = finding.ranks or [] if finding.rank is None else [finding.rank]
    known = [placements[rank] for rank in involved if rank in placements]
    changes: dict[str, Any] = {"placements": known[:_MOST_LISTED]}
    if known and not finding.host:
        changes["host"] = known[0].host if len({one.host for one in known}) == 1 else None
        changes["device"] = known[0].device if len(known) == 1 else None
    file, _, line = (finding.location or "").rpartition(":")
    if file and line.isdecimal():
        quoted = re.search(rf'File "{re.escape(file)}", line {line}, in .*\n    (.*)', finding.stack or "")
        text = quoted[1] if quoted else linecache.getline(os.path.join(cwd, file), int(line)).strip() if cwd else ""
        changes["source"] = Source(file=file, line=int(line), text=text)
    return finding.model_copy(update=changes)


def with_findings(judgement: Judgement, findings: list[Finding]) -> Judgement:
    """An error makes it a failure, whatever else it says."""
    findings = sorted(findings, key=lambda finding: finding.severity == "warning")
    if findings and findings[0].severity == "error":
        return replace(
            judgement, status="fail", message=findings[0].message, reason=findings[0].code, findings=findings
        )
    return replace(judgement, findings=[*judgement.findings, *findings])


def build(
    job: JobResult, judgements: Mapping[str, Judgement], environments: Mapping[int, dict[str, Any]]
) -> tuple[JobResult, list[RankVerdict]]:
    """Returns the job with its checks and status, and a verdict for each rank that has an environment."""
    kept = ("status", "reason", "message", "findings", "metrics", "series", "chart")
    checks = [Check(name=name, **{key: getattr(one, key) for key in kept}) for name, one in judgements.items()]
    status = worst(check.status for check in checks)
    # The harness chooses neither seed nor determinism for a real job, and an empty mode keeps both off the page.
    changes = {"status": status, "checks": checks, "environment": environments.get(0, {}), "determinism": ""}
    job = job.model_copy(update=changes)
    brief = [check.model_copy(update={"findings": list(map(_with_few_ranks, check.findings))}) for check in checks]
    verdicts = [
        RankVerdict(
            job=job.name,
            rank=rank,
            world_size=job.world_size,
            status=status,
            backend=job.backend or None,
            environment=environment,
            checks=[_for_rank(check, judgements[check.name], rank) for check in brief],
        )
        for rank, environment in environments.items()
    ]
    return job, verdicts


def summarize(jobs: Sequence[JobResult], began: float, message: str = "") -> Summary:
    own_version = ""
    with suppress(PackageNotFoundError):
        own_version = version("distributed-harness")
    return Summary(
        status=worst(job.status for job in jobs),
        exit_code=exit_code(jobs),
        message=message,
        harness_version=own_version,
        started=datetime.fromtimestamp(began, timezone.utc).isoformat(timespec="seconds"),
        seconds=time.time() - began,
        jobs=list(jobs),
    )


def _for_rank(check: Check, judgement: Judgement, rank: int) -> Check:
    if rank not in judgement.rank_metrics:
        return check
    series = {"step": check.series.get("step", []), **judgement.rank_series.get(rank, {})}
    return check.model_copy(update={"metrics": check.metrics | judgement.rank_metrics[rank], "series": series})


def _with_few_ranks(finding: Finding) -> Finding:
    """So that the results do not grow with the square of the ranks."""
    if len(finding.ranks or ()) <= _MOST_LISTED:
        return finding
    return finding.model_copy(
        update={"ranks": (finding.ranks or [])[:_MOST_LISTED], "rank_count": len(finding.ranks or ())}
    )
