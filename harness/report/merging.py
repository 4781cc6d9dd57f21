"""`harness report`: earlier results become one results folder. What is missing or unfinished is never a pass."""

import itertools
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness import wording
from harness.errors import HarnessError, UsageError
from harness.report.sources import Expected, Source, find_sources, read_expected
from harness.report.writing import write_reports
from harness.results import files
from harness.results.folder import ResultsFolder
from harness.results.verdict import Check, Finding, JobResult, Summary, exit_code, worst

_NO_RESULTS = "no_results"
_REPEAT_SUFFIX = re.compile(r"~\d+$")


def merge(dirs: Sequence[Path], *, expect: Path | None = None, out: Path | None = None) -> tuple[Summary, Path]:
    """Copies the results below `dirs` into one folder, writes its reports, and returns its summary and its path."""
    expected = read_expected(Path(expect)) if expect else []
    sources = _sources([Path(folder) for folder in dirs], out, must_exist=not expected)
    flaws = [source.flaw for source in sources if source.flaw]
    with ResultsFolder.open(out) as results:
        jobs: dict[str, JobResult] = {}
        for origin, job in _distinct_jobs(sources):
            names = itertools.chain([job.name], (f"{job.name}~{number}" for number in itertools.count(2)))
            copy = job.model_copy(update={"name": next(name for name in names if name not in jobs)})
            jobs[copy.name] = copy
            flaws += _copy_job(origin, job.name, copy, results)
        for entry in expected:
            jobs.setdefault(entry.job, _missing(entry))
        summary = _summarize(list(jobs.values()), sources, flaws)
        write_reports(summary, results.path)
        results.write_summary(summary)  # last, or a folder without its reports would look whole
    return summary, results.path


def _sources(roots: list[Path], out: Path | None, *, must_exist: bool) -> list[Source]:
    """When no job uploaded anything there is no folder at all, which `--expect` reports job by job."""
    remedy = "Give the folders that `harness run` wrote, or a folder above them."
    for root in roots:
        if not root.is_dir() and (must_exist or root.exists()):
            raise UsageError(f"{root} is not a folder. {remedy}")
    sources = []
    for source in find_sources(root for root in roots if root.is_dir()):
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


def _distinct_jobs(sources: list[Source]) -> Iterator[tuple[Path, JobResult]]:
    """A job that ran twice counts twice, so a pass hides no failure. A mere copy of its results counts once."""
    found = [(source.folder, job) for source in sources if source.summary for job in source.summary.jobs]
    arrived = {job.name for _, job in found if not _is_missing(job)}
    seen: set[tuple[str, str]] = set()
    for folder, job in found:
        identity = (_REPEAT_SUFFIX.sub("", job.name), repr(job.model_dump(exclude={"name"})))
        if identity not in seen and not (_is_missing(job) and job.name in arrived):
            seen.add(identity)
            yield folder, job


def _copy_job(origin: Path, name: str, copy: JobResult, results: ResultsFolder) -> list[str]:
    """Returns what is wrong with the job's files."""
    for log in files.by_rank(files.job_folder(origin, name) / files.LOGS, files.RANK_LOG).values():
        if log.is_file() and not log.is_symlink():
            target = results.logs(copy.name) / log.name
            with files.writing(target):
                shutil.copyfile(log, target)
    try:
        verdicts = files.read_verdicts(origin, name)
    except HarnessError as error:
        return [str(error)]
    results.write_job(copy, [verdict.model_copy(update={"job": copy.name}) for verdict in verdicts])
    absent = set(range(copy.world_size)) - {verdict.rank for verdict in verdicts}
    return [f"{origin / name} holds no verdict of {wording.ranks(absent)}. Copy the whole folder."] if absent else []


def _missing(entry: Expected) -> JobResult:
    finding = Finding(
        code=_NO_RESULTS,
        message="the job was expected, but left no results",
        hint="It may have been cancelled, timed out or failed before the harness started. See its own log.",
    )
    rerun = shlex.join(["harness", "run", entry.scenario, "--job", entry.job]) if entry.scenario else None
    check = Check(
        name="liveness", status="fail", reason=_NO_RESULTS, message=finding.message, findings=[finding], rerun=rerun
    )
    return JobResult(
        name=entry.job, status="fail", scenario=entry.scenario, world_size=0, backend=entry.backend, checks=[check]
    )


def _is_missing(job: JobResult) -> bool:
    return any(check.reason == _NO_RESULTS for check in job.checks)


def _summarize(jobs: list[JobResult], sources: list[Source], flaws: list[str]) -> Summary:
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
