"""Where the monitor's findings and results go. Each may fail or be slow, and the watching goes on."""

import json
import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from harness.errors import HarnessError, UsageError
from harness.evidence.machine import host_name
from harness.live.settings import Settings
from harness.live.verdicts import summarize
from harness.report import outline, prometheus, write_reports
from harness.report.stdout import Stdout
from harness.report.text import printable, without_workflow_commands
from harness.results import files
from harness.results.folder import ResultsFolder
from harness.results.verdict import Check, Finding, JobResult, RankVerdict, Summary

Results = tuple[JobResult, list[RankVerdict]]

_HOOK_SECONDS = 30
_NODE_VARIABLES = ("SLURM_NODEID", "NODE_RANK", "GROUP_RANK", "JOB_COMPLETION_INDEX")


def say(text: str) -> None:
    """On standard error, since standard output is the job's."""
    lines = without_workflow_commands(printable(text)).split("\n")
    with suppress(HarnessError):
        Stdout(stderr=True).write("".join(f"harness: {line}\n" for line in lines))


def describe(problem: outline.Problem) -> str:
    details = [*problem.details, *(f"| {line}" for line in problem.stack.splitlines())]
    return "\n     ".join([f"{problem.label.upper()} {problem.title}  {problem.coded_headline}", *details])


class _Worker:
    """Does one thing after another in a thread."""

    def __init__(self) -> None:
        self._tasks: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        return self._tasks.unfinished_tasks > 0

    def do(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)

    def finish(self, seconds: float) -> None:
        self._tasks.put(None)
        self._thread.join(seconds)

    def _run(self) -> None:
        while task := self._tasks.get():
            try:
                task()
            except Exception as error:
                say(f"the monitor could not deliver a result, and the job runs on: {error!r}")
            self._tasks.task_done()


class Outputs:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._began = settings, time.time()
        self._claim = ExitStack()
        self._folder: ResultsFolder | None = None
        self._trouble = ""
        self._writer, self._hook = _Worker(), _Worker()
        self._metrics = b""
        self.writing_seconds = 0.0  # that the last results took
        self._writer.do(lambda: self._write(None, [], is_last=False))
        if settings.metrics:
            self._serve(*settings.metrics)

    @property
    def is_writing(self) -> bool:
        return self._writer.is_busy

    def tell(self, job: str, check: str, finding: Finding) -> None:
        finding = self._settings.secrets.mask_record(finding)
        alone = Check(name=check, status="fail", reason=finding.code, message=finding.message, findings=[finding])
        with_hosts = JobResult(name=job, status="fail", world_size=0, backend="", nodes=2)
        problem = outline.explain(with_hosts, alone)
        problem.is_warning = finding.severity == "warning"
        say(describe(problem))
        if command := self._settings.on_finding:
            text = json.dumps({"job": job, "check": check, **finding.model_dump(mode="json")})
            self._hook.do(lambda: _run_hook(command, text))

    def publish(self, jobs: Sequence[JobResult], rates: Iterable[tuple[str, int | None, str, float]]) -> None:
        """To the Prometheus endpoint."""
        if self._settings.metrics:
            self._metrics = prometheus.render(summarize(jobs, self._began)) + prometheus.render_live(rates)

    def write(self, earlier: Sequence[JobResult], present: Results, message: str, is_last: bool = False) -> Summary:
        summary = self._settings.secrets.mask_record(summarize([*earlier, present[0]], self._began, message))
        self._writer.do(lambda: self._write(summary, present[1], is_last))
        return summary

    def close(self) -> Path | None:
        """Returns the report, if it is current."""
        self._writer.finish(45)
        self._hook.finish(_HOOK_SECONDS + 1)
        return self._folder.path / files.HTML if self._folder and not (self._trouble or self.is_writing) else None

    def _write(self, summary: Summary | None, verdicts: list[RankVerdict], is_last: bool) -> None:
        if self._trouble and not (self._folder or self._settings.out or is_last):
            return  # each try might leave another empty folder
        started = time.monotonic()
        try:
            if self._folder and not self._folder.path.exists():  # the job may have cleared its own output folder
                with suppress(HarnessError):
                    self._claim.close()
                self._folder = None
            folder = self._folder = self._folder or self._open()
            if summary:
                folder.write_job(summary.jobs[-1], list(map(self._settings.secrets.mask_record, verdicts)))
                write_reports(summary, folder.path)
                folder.write_summary(summary)
            if is_last:
                self._claim.close()
            self._trouble = ""
        except (HarnessError, OSError) as error:
            if not self._trouble:
                say(f"{error}\nThe job runs on, and findings still appear here.")
            self._trouble = str(error)
        self.writing_seconds = time.monotonic() - started

    def _open(self) -> ResultsFolder:
        """Several nodes may be given one folder on a shared disk. All but the first take a folder inside it."""
        out = self._settings.out
        node = next((text for name in _NODE_VARIABLES if (text := os.environ.get(name, "")).isdigit()), "0")
        try:
            folder = self._claim.enter_context(ResultsFolder.open(out / f"node-{node}" if out and int(node) else out))
        except UsageError:
            if out is None:
                raise
            folder = self._claim.enter_context(ResultsFolder.open(out / f"node-{host_name()}-{os.getppid()}"))
        say(f"watching the job; the report is {folder.path / files.HTML}")
        return folder

    def _serve(self, host: str, port: int) -> None:
        try:
            port = prometheus.serve(host, port, lambda: self._metrics)
            say(f"metrics are at http://{f'[{host}]' if ':' in host else host}:{port}/metrics")
        except OSError as error:
            say(f"cannot serve metrics on {host} port {port}: {error.strerror}. Give --metrics another address.")


def _run_hook(command: str, text: str) -> None:
    """The finding goes only to its input, and so can never become a part of the command."""
    with subprocess.Popen(command, shell=True, stdin=subprocess.PIPE, stdout=2, start_new_session=True) as hook:
        try:
            hook.communicate(f"{text}\n".encode(), timeout=_HOOK_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(hook.pid, signal.SIGKILL)
            say(f"the --on-finding command did not end within {_HOOK_SECONDS} s, and was killed")
            return
    if hook.returncode:
        say(f"the --on-finding command exited with {hook.returncode}")
