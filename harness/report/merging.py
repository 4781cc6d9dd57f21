"""`harness report`: earlier results become one results folder. What is missing or unfinished is never a pass."""

import itertools
import json
import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from harness import wording
from harness.errors import HarnessError, UsageError
from harness.report import outline
from harness.report.writing import write_reports
from harness.results import files
from harness.results.folder import ResultsFolder
from harness.results.verdict import Check, Finding, JobResult, RankVerdict, Summary, exit_code, worst

_OF_A_LOST_JOB = "liveness"  # the check that every job has
_NO_RESULTS = "no_results"
_REPEAT_SUFFIX = re.compile(r"~\d+$")

# Judges a job anew from its ranks' verdicts, which several nodes have written.
Join = Callable[[JobResult, Sequence[RankVerdict]], tuple[JobResult, list[RankVerdict]]]


@dataclass(frozen=True)
class EarlierRun:
    """The results of one earlier run."""

    folder: Path
    summary: Summary | None
    flaw: str | None  # Why they cannot count as whole.


class ExpectedJob(BaseModel):
    """An entry of the matrix that `harness list --json` prints."""

    model_config = ConfigDict(defer_build=True)

    job: str
    scenario: str | None = None
    backend: str = ""


def merge(
    dirs: Sequence[Path], *, expect: Path | None = None, out: Path | None = None, join: Join | None = None
) -> tuple[Summary, Path]:
    """Copies the results below `dirs` into one folder, writes its reports, and returns its summary and its path."""
    expected = _read_expected(Path(expect)) if expect else []
    sources = _sources([Path(folder) for folder in dirs], out, must_exist=not expected)
    flaws = [source.flaw for source in sources if source.flaw]
    with ResultsFolder.open(out) as results:
        jobs: dict[str, JobResult] = {}
        found = list(_distinct_jobs(sources))
        for origin, job, joined in _joined(found, join) if join else ((*one, None) for one in found):
            names = itertools.chain([job.name], (f"{job.name}~{number}" for number in itertools.count(2)))
            copy = job.model_copy(update={"name": next(name for name in names if name not in jobs)})
            jobs[copy.name] = copy
            flaws += _copy_job(origin, job.name, copy, results, joined)
        for entry in expected:
            jobs.setdefault(entry.job, _missing(entry))
        summary = _summarize(list(jobs.values()), sources, flaws)
        write_reports(summary, results.path)
        results.write_summary(summary)  # last, or a folder without its reports would look whole
    return summary, results.path


def _sources(roots: list[Path], out: Path | None, *, must_exist: bool) -> list[EarlierRun]:
    """When no job uploaded anything there is no folder at all, which `--expect` reports job by job."""
    remedy = "Give the folders that `harness run` wrote, or a folder above them."
    for root in roots:
        if not root.is_dir() and (must_exist or root.exists()):
            raise UsageError(f"{root} is not a folder. {remedy}")
    sources = []
    for source in _find_sources(root for root in roots if root.is_dir()):
        if out is None or source.folder.resolve() != Path(out).resolve():
            sources.append(source)
        elif not (source.summary and source.summary.merged) or source.folder in roots:
            raise UsageError(f"--out {out} holds results that are to be merged. Give --out another folder.")
    if must_exist:
        for root in roots:
            if not any(
                source.folder.is_relative_to(root) or source.folder.resolve().is_relative_to(root.resolve())
                for source in sources
            ):
                raise UsageError(f"there are no results in {root}. {remedy}")
    return sources


def _distinct_jobs(sources: list[EarlierRun]) -> Iterator[tuple[Path, JobResult]]:
    """A job that ran twice counts twice, so a pass hides no failure. A mere copy of its results counts once."""
    found = [(source.folder, job) for source in sources if source.summary for job in source.summary.jobs]
    arrived = {job.name for _, job in found if not _is_missing(job)}
    seen: set[tuple[str, str]] = set()
    for folder, job in found:
        identity = (_REPEAT_SUFFIX.sub("", job.name), repr(job.model_dump(exclude={"name"})))
        if identity not in seen and not (_is_missing(job) and job.name in arrived):
            seen.add(identity)
            yield folder, job


def _joined(
    found: list[tuple[Path, JobResult]], join: Join
) -> Iterator[tuple[Path, JobResult, list[RankVerdict] | None]]:
    """The parts of one job become one. A second look at a rank starts another, so that it hides no earlier one."""
    wholes: list[tuple[Path, JobResult, dict[int, RankVerdict]]] = []
    for origin, job in found:
        own: dict[int, RankVerdict] = {}
        if job.part_of:
            with suppress(HarnessError):  # copying the job tells of a damaged file
                verdicts = files.read_verdicts(origin, job.name)
                own = {one.rank: one for one in verdicts if one.rank < job.world_size and "seen" in one.environment}
        fitting = (ranks for _, other, ranks in wholes if other.part_of == job.part_of and not ranks.keys() & own)
        if not own:
            yield origin, job, None
        elif (ranks := next(fitting, None)) is not None:
            ranks.update(own)
        else:
            wholes.append((origin, job, own))
    for origin, job, ranks in wholes:
        yield origin, *join(job, list(ranks.values()))


def _copy_job(
    origin: Path, name: str, copy: JobResult, results: ResultsFolder, joined: list[RankVerdict] | None
) -> list[str]:
    """Returns what is wrong with the job's files."""
    for log in files.by_rank(files.job_folder(origin, name) / files.LOGS, files.RANK_LOG).values():
        if log.is_file() and not log.is_symlink():
            target = results.logs(copy.name) / log.name
            with files.writing(target):
                shutil.copyfile(log, target)
    try:
        verdicts = joined or files.read_verdicts(origin, name)
    except HarnessError as error:
        return [str(error)]
    results.write_job(copy, [verdict.model_copy(update={"job": copy.name}) for verdict in verdicts])
    absent = set(range(copy.world_size)) - {verdict.rank for verdict in verdicts}
    return [f"{origin / name} holds no verdict of {wording.ranks(absent)}. Copy the whole folder."] if absent else []


def _missing(entry: ExpectedJob) -> JobResult:
    finding = Finding(
        code=_NO_RESULTS,
        message="the job was expected, but left no results",
        hint="It may have been cancelled, timed out or failed before the harness started. See its own log.",
    )
    rerun = shlex.join(["harness", "run", entry.scenario, "--job", entry.job]) if entry.scenario else None
    check = Check(
        name=_OF_A_LOST_JOB, status="fail", reason=_NO_RESULTS, message=finding.message, findings=[finding], rerun=rerun
    )
    return JobResult(
        name=entry.job, status="fail", scenario=entry.scenario, world_size=0, backend=entry.backend, checks=[check]
    )


def _is_missing(job: JobResult) -> bool:
    return any(check.reason == _NO_RESULTS for check in job.checks)


def _summarize(jobs: list[JobResult], sources: list[EarlierRun], flaws: list[str]) -> Summary:
    status, code = worst(job.status for job in jobs), exit_code(jobs)
    if flaws and status != "fail":
        status, code = "error", HarnessError.exit_code
    summaries = [source.summary for source in sources if source.summary]
    return Summary(
        status=status,
        exit_code=code,
        message="\n".join(flaws),
        harness_version=wording.listing(sorted({one.harness_version for one in summaries if one.harness_version})),
        started=min((one.started for one in summaries if one.started), default=""),
        seconds=sum(job.seconds for job in jobs),
        merged=True,
        jobs=jobs,
    )


def _find_sources(roots: Iterable[Path]) -> list[EarlierRun]:
    """At any depth, since download-artifact gives each artifact a folder only when there are several."""
    sources: dict[Path, EarlierRun] = {}
    visited: set[Path] = set()

    def unreadable(error: OSError) -> None:
        folder = Path(error.filename)
        sources[folder.resolve()] = EarlierRun(folder, None, f"cannot read {folder}: {error.strerror}")

    for root in roots:
        for name, subfolders, file_names in os.walk(root, onerror=unreadable, followlinks=True):
            folder = Path(name)
            visited.add(folder.resolve())
            subfolders[:] = sorted(one for one in subfolders if _leads_on(folder / one, visited))
            for link in (folder / one for one in file_names if (folder / one).is_symlink()):
                if not link.exists() and link.name != "latest":
                    sources[link] = EarlierRun(
                        link, None, f"{link} is a link that leads nowhere, and may stand for a run"
                    )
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


def _read_source(folder: Path) -> EarlierRun:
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
    return EarlierRun(folder, summary.model_copy(update={"jobs": list(jobs.values())}), flaw)


def _from_rank_files(folder: Path, name: str) -> JobResult:
    """As its gravest rank tells it."""
    verdicts = files.read_verdicts(folder, name)
    status = worst(verdict.status for verdict in verdicts)
    gravest = next(verdict for verdict in verdicts if verdict.status == status)
    told = gravest.model_dump(include={"status", "world_size", "faults", "files", "environment", "checks"})
    return JobResult(name=name, backend=gravest.backend or "", **told)


def _read_expected(path: Path) -> list[ExpectedJob]:
    remedy = "Make it with: harness list SCENARIO... --json"
    try:
        expected = [ExpectedJob.model_validate(entry) for entry in json.loads(path.read_bytes())["include"]]
        for entry in expected:
            files.job_folder(path, entry.job)
    except OSError as error:
        raise UsageError(f"cannot read --expect {path}: {error.strerror}. {remedy}") from error
    except (ValueError, LookupError, TypeError, ValidationError, RecursionError, HarnessError) as error:
        raise UsageError(f'--expect {path} is not a matrix like {{"include": [{{"job": ...}}]}}. {remedy}') from error
    if not expected:
        raise UsageError(f"--expect {path} lists no jobs. {remedy}")
    return expected
