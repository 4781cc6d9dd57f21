"""What `harness report` reads: the results below some folders, and the jobs that should be among them."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from harness.errors import HarnessError, UsageError
from harness.report import outline
from harness.results import files
from harness.results.verdict import JobResult, Summary, exit_code, worst


@dataclass(frozen=True)
class Source:
    """The results of one earlier run."""

    folder: Path
    summary: Summary | None
    flaw: str | None  # Why they cannot count as whole.


class Expected(BaseModel):
    """An entry of the matrix that `harness list --json` prints."""

    model_config = ConfigDict(defer_build=True)

    job: str
    scenario: str | None = None
    backend: str = ""


def find_sources(roots: Iterable[Path]) -> list[Source]:
    """At any depth, since download-artifact gives each artifact a folder only when there are several."""
    sources: dict[Path, Source] = {}
    visited: set[Path] = set()

    def unreadable(error: OSError) -> None:
        folder = Path(error.filename)
        sources[folder.resolve()] = Source(folder, None, f"cannot read {folder}: {error.strerror}")

    for root in roots:
        for name, subfolders, file_names in os.walk(root, onerror=unreadable, followlinks=True):
            folder = Path(name)
            visited.add(folder.resolve())
            subfolders[:] = sorted(one for one in subfolders if _leads_on(folder / one, visited))
            for link in (folder / one for one in file_names if (folder / one).is_symlink()):
                if not link.exists() and link.name != "latest":
                    sources[link] = Source(link, None, f"{link} is a link that leads nowhere, and may stand for a run")
            has_summary = files.SUMMARY in file_names and not _is_foreign(folder)
            if has_summary or files.UNFINISHED in file_names or _job_folders(folder):
                sources.setdefault(folder.resolve(), _read_source(folder))
    return list(sources.values())


def _is_foreign(folder: Path) -> bool:
    """Other tools write a `summary.json` too. One that cannot be parsed may be ours, cut off."""
    try:
        data = json.loads((folder / files.SUMMARY).read_bytes())
    except (OSError, ValueError, RecursionError):
        return False
    return not (isinstance(data, dict) and "schema_version" in data) and not (folder / files.MARKER).exists()


def _leads_on(folder: Path, visited: set[Path]) -> bool:
    """Not to where the search has been, nor back up."""
    real = folder.resolve()
    return real not in visited and not folder.parent.resolve().is_relative_to(real)


def _job_folders(folder: Path) -> list[Path]:
    """Those whose first rank file is the harness's."""

    def is_ours(candidate: Path) -> bool:
        with suppress(OSError, StopIteration):
            return b'"schema_version"' in next(iter(files.by_rank(candidate, files.RANK_FILE).values())).read_bytes()
        return False

    return sorted(filter(is_ours, folder.iterdir()))


def _read_source(folder: Path) -> Source:
    flaw = f"the run in {folder} did not finish" if (folder / files.UNFINISHED).exists() else None
    try:
        summary = files.read_summary(folder)
        for job in summary.jobs:
            files.job_folder(folder, job.name)
    except HarnessError as error:
        summary, flaw = Summary(status="error", exit_code=HarnessError.exit_code), flaw or str(error)
    else:
        if reason := outline.early_end(summary):
            flaw = f"the run in {folder} did not finish: {reason}"
    jobs = {job.name: job for job in summary.jobs}
    for name in (files.as_utf8(path.name) for path in _job_folders(folder)):
        with suppress(HarnessError):  # copying the job tells of a damaged file
            job = _from_rank_files(folder, name)
            if name not in jobs:
                jobs[name], flaw = job, flaw or f"the summary in {folder} leaves out the job {name}"
            elif exit_code(
                [job.model_copy(update={"allow_unverified": jobs[name].allow_unverified})]
            ) and not exit_code([jobs[name]]):
                message = (
                    f"The summary in {folder} says {jobs[name].status}, but a rank's own verdict says {job.status}."
                )
                jobs[name] = jobs[name].model_copy(
                    update={"status": job.status, "checks": job.checks, "message": message, "allow_unverified": False}
                )
    return Source(folder, summary.model_copy(update={"jobs": list(jobs.values())}), flaw)


def _from_rank_files(folder: Path, name: str) -> JobResult:
    """As its gravest rank tells it."""
    verdicts = files.read_verdicts(folder, name)
    status = worst(verdict.status for verdict in verdicts)
    gravest = next(verdict for verdict in verdicts if verdict.status == status)
    told = gravest.model_dump(include={"status", "world_size", "faults", "files", "environment", "checks"})
    return JobResult(name=name, backend=gravest.backend or "", **told)


def read_expected(path: Path) -> list[Expected]:
    remedy = "Make it with: harness list SCENARIO... --json"
    try:
        expected = [Expected.model_validate(entry) for entry in json.loads(path.read_bytes())["include"]]
        for entry in expected:
            files.job_folder(path, entry.job)
    except OSError as error:
        raise UsageError(f"cannot read --expect {path}: {error.strerror}. {remedy}") from error
    except (ValueError, LookupError, TypeError, ValidationError, RecursionError, HarnessError) as error:
        raise UsageError(f'--expect {path} is not a matrix like {{"include": [{{"job": ...}}]}}. {remedy}') from error
    if not expected:
        raise UsageError(f"--expect {path} lists no jobs. {remedy}")
    return expected
