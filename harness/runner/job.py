"""Runs one job's checks, and writes its verdicts whatever happens."""

import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from harness.checks.catalog import CHECKS
from harness.errors import HarnessError, Interrupted, Unverified
from harness.evidence.record import NotRecorded
from harness.judging import all_runs
from harness.judging.base import Judgement, skipped, unverified, unverified_from
from harness.launch.node_group import Launcher
from harness.masking import Secrets
from harness.progress import Progress
from harness.results.folder import ResultsFolder
from harness.results.verdict import Check, Finding, JobResult, Summary, worst
from harness.runner import baseline, burn_in, job_env
from harness.runner.logs import Logs
from harness.runner.placement import Machines
from harness.runner.runs import JobRuns, StartAgain
from harness.runner.signals import Signals
from harness.runner.sources import add_sources
from harness.runner.start_notes import start_notes
from harness.runner.verdicts import JobOutcome, job_result, rank_verdicts
from harness.scenario.checklist import ALWAYS
from harness.scenario.job import Job
from harness.scenario.secrets import secrets_of
from harness.torch_compat import MissingName

T = TypeVar("T")


def run_job(
    job: Job,
    launcher: Launcher,
    folder: ResultsFolder,
    *,
    baseline: Summary | None = None,
    progress: Progress | None = None,
    signals: Signals | None = None,
) -> JobResult:
    started, secrets = time.monotonic(), secrets_of(job)
    rounds = _Rounds(launcher, Logs(folder.logs(job.name), secrets), progress or Progress(), signals or Signals())
    outcome = rounds.run(job, baseline)
    if job.duration:
        outcome = burn_in.repeat(outcome, rounds.run, started)
    result = secrets.mask_record(job_result(outcome))
    result.seconds = round(time.monotonic() - started, 3)
    try:
        folder.write_job(result, list(map(secrets.mask_record, rank_verdicts(outcome, result))))
    except HarnessError as error:  # On a full disk, the verdicts still reach the terminal and the exit code.
        result.status, result.message = worst([result.status, "error"]), f"{result.message} {error}".strip()
    return result


@dataclass(frozen=True)
class _Rounds:
    """A round runs each of a job's checks once."""

    launcher: Launcher
    logs: Logs
    progress: Progress
    signals: Signals

    def run(self, job: Job, recorded: Summary | None = None) -> JobOutcome:
        """Runs one round. `recorded` is the summary that --baseline names."""
        try:
            return self._try(job, recorded)
        except StartAgain as again:
            return self.run(again.job, recorded)

    def _try(self, job: Job, recorded: Summary | None) -> JobOutcome:
        with ExitStack() as stack:
            try:
                with self.signals.interruptible():
                    if job.duration:
                        self.logs.clear()
                    job = job_env.sized(job, self.launcher)
                    node_group = stack.enter_context(self.launcher.node_group(job))
                    runs = JobRuns(job, node_group, job_env.resolve(job, node_group), self.logs, self.progress)
                    stack.callback(runs.close)
                    outcome = JobOutcome(job, machines=Machines.of(node_group, runs.job_env))
            except (HarnessError, Interrupted) as error:
                outcome = JobOutcome(job, dict.fromkeys(job.checks, _judgement_of(error)))
            else:
                _judge_checks(outcome, runs, self.progress, self.signals, self.logs.secrets)
            if recorded is not None:
                earlier = next((other for other in recorded.jobs if other.name == job.name), None)
                so_far = job_result(outcome)

                def measure_again(name: str) -> Check:
                    again = JobRuns(job, node_group, runs.job_env, self.logs, self.progress)
                    judgement = _judge(name, again, partial(all_runs.judge, CHECKS[name], job, again))
                    return Check(name=name, status=judgement.status, metrics=judgement.metrics, series=judgement.series)

                judge = partial(baseline.judge, job, so_far.checks, so_far.environment, earlier, measure_again)
                outcome.judgements["baseline"] = _judged(judge, self.signals)
        return outcome


def _judge_checks(outcome: JobOutcome, runs: JobRuns, progress: Progress, signals: Signals, secrets: Secrets) -> None:
    job, judged = outcome.job, dict[str, Judgement]()
    names = sorted(job.checks, key=lambda name: name == ALWAYS)  # `liveness` looks back on all the runs
    stages = {name: all_runs.Stages(CHECKS[name], job, runs) for name in names}

    def advance(name: str, stage: Callable[[], Judgement | None]) -> None:
        progress.check_started(name)
        runs.checks_ahead = [one for one in names if one not in judged]
        runs.asked = outcome.runs_of.setdefault(name, [])
        if judgement := _judged(partial(_judge, name, runs, stage), signals):
            judged[name] = judgement
            is_unexpected = judgement.status == "fail" and not (
                job.expect or all_runs.is_accepted(name, job, judgement)
            )
            if is_unexpected and name != ALWAYS:
                progress.check_failed(name, secrets.mask(judgement.message))

    for name in (name for name in names if not CHECKS[name].is_slow):
        advance(name, stages[name].of_main_run if CHECKS[name].also_judges else stages[name].of_all_runs)
    for name in (name for name in names if name not in judged):
        advance(name, stages[name].of_all_runs)
    runs.asked = []
    with suppress(Interrupted), signals.interruptible():
        add_sources(job, runs, judged)
    runs.close()
    outcome.judgements = {name: judged[name] for name in job.checks}
    outcome.job_env, outcome.runs = runs.job_env, runs.so_far
    outcome.mapped_cuda = any(start.maps_cuda for start in runs.starts.values())
    notes = (note for start in runs.starts.values() for note in start_notes(job, runs.job_env, start, runs.so_far))
    outcome.notes = list(dict.fromkeys(notes))


def _judge(name: str, runs: JobRuns, stage: Callable[[], T]) -> T | Judgement:
    if CHECKS[name].judges_hardware and runs.job_env.backend == "nccl" and runs.job_env.shared_gpus:
        return skipped("shared_gpus", "speed was not measured, because the ranks shared a GPU")
    try:
        return stage()
    except NotRecorded:
        if missing := [why for run in runs.asked for rank in run.ranks for why in rank.overview.unavailable]:
            raise MissingName(missing[0]) from None
        raise


def _judged(judge: Callable[[], T], signals: Signals) -> T | Judgement:
    try:
        with signals.interruptible():
            return judge()
    except (Exception, Interrupted) as error:
        return _judgement_of(error)


def _judgement_of(error: BaseException) -> Judgement:
    if isinstance(error, Interrupted):
        return unverified("interrupted", "a signal stopped the harness before this was decided")
    if isinstance(error, Unverified):
        return unverified_from(error)
    if isinstance(error, MissingName):
        message = f"{error}. Use a version of torch that the harness is tested with, or upgrade the harness."
        return Judgement("error", message, "missing_torch_name")
    if isinstance(error, HarnessError):
        return Judgement("error", str(error), "harness_error")
    message = f"the harness failed with {type(error).__name__}: {error}"
    stack = "".join(traceback.format_exception(error))
    return Judgement("error", message, "harness_error", [Finding(code="harness_error", message=message, stack=stack)])
