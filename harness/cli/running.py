"""What `run`, `check` and `report` do once their arguments are read."""

from collections.abc import Sequence
from pathlib import Path

from harness.errors import UsageError
from harness.results.verdict import Summary
from harness.scenario import with_run_options
from harness.scenario.checklist import split_names
from harness.scenario.job import Job


def check_names(options: Sequence[str] | None) -> list[str]:
    names = split_names(options or ())
    if options and not names:
        raise UsageError("--checks: expected names such as replicas,parity, got none")
    return names


def execute(jobs: Sequence[Job], out: Path | None, launcher: str, baseline: Path | None) -> int:
    from harness.launch import open_launcher
    from harness.report.terminal import live_progress
    from harness.runner import run_jobs

    jobs = with_run_options(jobs, launcher, baseline)
    with open_launcher(launcher) as opened, live_progress() as progress:
        summary, folder = run_jobs(jobs, out=out, launcher=opened, baseline=baseline, progress=progress)
    return present(summary, folder)


def present(summary: Summary, folder: Path) -> int:
    from harness.report.github import publish
    from harness.report.terminal import print_summary

    print_summary(summary, folder)
    publish(summary, folder)
    return summary.exit_code
