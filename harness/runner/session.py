"""Runs a list of jobs into one results folder."""

import signal
import time
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from functools import partial
from importlib import metadata
from pathlib import Path

from harness import wording
from harness.errors import HarnessError, UsageError
from harness.launch import speed_settings
from harness.launch.node_group import Launcher
from harness.progress import Progress
from harness.report import write_reports
from harness.results.folder import ResultsFolder
from harness.results.verdict import JobResult, Summary, exit_code, worst
from harness.runner.job import run_job
from harness.runner.signals import Signals
from harness.scenario.job import Job


def run_jobs(
    jobs: Sequence[Job],
    *,
    out: Path | None,
    launcher: Launcher,
    baseline: Path | None = None,
    progress: Progress | None = None,
    after_job: Callable[[JobResult, ResultsFolder], None] = lambda result, folder: None,
) -> tuple[Summary, Path]:
    """The summary and its folder. The caller opens and closes the launcher."""
    for job in jobs:
        speed_settings.validate(job.env)
    progress = progress or Progress()
    earlier = _read_baseline(baseline, out) if baseline else None
    started, clock = datetime.now(timezone.utc), time.monotonic()
    signals = Signals()
    results: list[JobResult] = []
    trouble: HarnessError | None = None

    def summarise() -> Summary:
        summary = Summary(
            status=worst(result.status for result in results),
            exit_code=exit_code(results),
            harness_version=_version(),
            started=started.isoformat(timespec="seconds"),
            seconds=round(time.monotonic() - clock, 3),
            jobs=results,
        )
        return _with_early_end(summary, len(jobs), signals.received, trouble)

    with signals.caught(), ResultsFolder.open(out) as folder:
        try:
            for number, job in enumerate(jobs, start=1):
                if signals.received:
                    break
                progress.job_started(job.name, number, len(jobs))
                results.append(run_job(job, launcher, folder, baseline=earlier, progress=progress, signals=signals))
                after_job(results[-1], folder)
                progress.job_finished(results[-1])
        except HarnessError as error:
            trouble = error
        summary = summarise()
        # The summary goes last, so that it tells of a report that could not be written.
        for write in (partial(write_reports, folder=folder.path), folder.write_summary):
            try:
                write(summary)
            except HarnessError as error:
                trouble = trouble or error
                summary = summarise()
    return summary, folder.path


def _with_early_end(summary: Summary, planned: int, received: int | None, trouble: HarnessError | None) -> Summary:
    left = planned - len(summary.jobs)
    not_run = f" {wording.count(left, 'job')} did not finish." if left else ""
    if received:
        summary.message = f"Interrupted by {signal.Signals(received).name}.{not_run}"
        summary.status, summary.exit_code = worst([summary.status, "unverified"]), 128 + received
    elif trouble:
        summary.message = f"{trouble}{not_run}"
        summary.status = worst([summary.status, "error"])
        summary.exit_code = 1 if summary.exit_code == 1 else HarnessError.exit_code
    return summary


def _read_baseline(path: Path, out: Path | None) -> Summary:
    if out is not None and Path(out).resolve() == path.resolve():
        raise UsageError(
            f"--out {out} would overwrite the baseline, and a second try would then pass. Give --out another folder."
        )
    try:
        return ResultsFolder(path).read_summary()
    except HarnessError as error:
        raise UsageError(f"--baseline: {error}") from error


def _version() -> str:
    try:
        return metadata.version("distributed-harness")
    except metadata.PackageNotFoundError:
        return ""
