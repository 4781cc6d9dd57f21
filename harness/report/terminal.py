"""Progress while jobs run; then one table, the failures and the verdict."""

import contextlib
import os
import textwrap
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from harness import wording
from harness.progress import Progress
from harness.report import outline
from harness.report.stdout import Stdout
from harness.report.text import duration, one_line, printable, shortened, without_workflow_commands
from harness.results import files
from harness.results.verdict import JobResult, Summary

__all__ = ["live_progress", "print_summary"]

_STYLES = {
    "pass": "green",
    "expected": "green",
    "fail": "bold red",
    "error": "bold magenta",
    "unverified": "yellow",
    "warning": "yellow",
    "accepted": "cyan",
    "interrupted": "yellow",
    "skip": "dim",
}
_FEW_JOBS = 3
_NARROWEST = 80  # on a narrower terminal, lines wrap instead of being cut
_FIRST_TICK_SECONDS, _LONGEST_TICK_SECONDS = 5, 30
_PROBLEMS_SHOWN = 20
_INDENT = " " * len("FAIL ")


@contextlib.contextmanager
def live_progress() -> Iterator[Progress]:
    """A line that updates in place on a terminal; plain lines in a pipe."""
    screen = _Screen()
    if not screen.is_live:
        with _PlainProgress(screen).ticking() as plain:
            yield plain
        return
    progress = _LiveProgress(screen)
    with Live(progress, console=screen.console, transient=True, redirect_stdout=False, redirect_stderr=False):
        yield progress


def print_summary(summary: Summary, folder: Path) -> None:
    screen = _Screen()
    with screen.console:  # One write, so that nothing else lands in the middle.
        if len(summary.jobs) <= _FEW_JOBS:
            _table_of_checks(screen, summary.jobs)
        else:
            _table_of_jobs(screen, summary.jobs)
        problems = outline.problems(summary)
        for problem in problems[:_PROBLEMS_SHOWN]:
            _paragraph(screen, problem, name_jobs=len(summary.jobs) > 1)
        if len(problems) > _PROBLEMS_SHOWN:
            screen.line()
            screen.line(f"The report has {wording.count(len(problems) - _PROBLEMS_SHOWN, 'more problem')} in full:")
        for problem in problems[_PROBLEMS_SHOWN:]:
            lead = (problem.label.upper(), _STYLES[problem.label]), f" {one_line(problem.title)} in {problem.jobs}  "
            screen.line(*lead, shortened(one_line(problem.headline), 120))
        _verdict(screen, summary, folder)


class _Screen:
    """Prints text as it is: nothing in it is read as markup, a control code or a workflow command."""

    def __init__(self) -> None:
        stdout = Stdout()
        self.console = Console(file=cast(IO[str], stdout), force_jupyter=False)
        self.is_live = stdout.isatty() and not self.console.is_dumb_terminal

    def line(self, *parts: str | tuple[str, str]) -> None:
        """Each part is a text, or a text and its style."""
        line = Text()
        for part in parts:
            text, style = (part, "") if isinstance(part, str) else part
            line.append(printable(text), style)
        line.plain = without_workflow_commands(line.plain).rstrip()
        self.console.print(line, soft_wrap=True)

    def hanging(self, *lead: str | tuple[str, str], text: str, indent: int | None = None) -> None:
        """`text` after `lead`, wrapped on a terminal. In a pipe it stays on one line, for grep."""
        used = Text.assemble(*lead).cell_len
        indent = used if indent is None else indent
        lines = [" " * used + text]
        if self.is_live and self.console.width - used >= 20:
            lines = textwrap.wrap(
                text,
                self.console.width,
                initial_indent=" " * used,
                subsequent_indent=" " * indent,
                break_long_words=False,
                break_on_hyphens=False,
            ) or [""]
        self.line(*lead, lines[0][used:])
        for line in lines[1:]:
            self.line(line)


class _PlainProgress(Progress):
    """The callbacks only take notes, and another thread shows them, so a step costs nothing."""

    def __init__(self, screen: _Screen) -> None:
        self._screen = screen
        self._counter, self._job, self._check, self._run, self._step = "", "starting", "", "", 0
        self._since = self._ends_at = time.monotonic()

    def job_started(self, name: str, number: int, total: int) -> None:
        self._note_job(name, number, total)
        self._screen.line(f"{self._counter}{self._job}: running")

    def check_started(self, name: str) -> None:
        self._check = one_line(name)

    def check_failed(self, name: str, message: str) -> None:
        said = shortened(one_line(message.partition("\n")[0]), 200)
        self._screen.line(f"{self._counter}{self._job}: ", (f"{one_line(name)} fails", _STYLES["fail"]), f": {said}")

    def run_started(self, name: str, seconds_left: float | None) -> None:
        self._run = one_line(name)
        self.stepped(0, seconds_left)

    def stepped(self, step: int, seconds_left: float | None) -> None:
        self._step, self._ends_at = step, time.monotonic() + (seconds_left or 0)

    def exposed(self) -> None:
        self._screen.line(("WARNING", _STYLES["warning"]), f"  {outline.EXPOSURE}")

    def job_finished(self, result: JobResult) -> None:
        self._run = ""
        status = (result.status, _STYLES[result.status])
        self._screen.line(f"{self._counter}{one_line(result.name)}: ", status, f" ({duration(result.seconds)})")

    @contextlib.contextmanager
    def ticking(self) -> Iterator[Progress]:
        """A line now and then: often at first, and rarely enough for a CI log later."""
        over = threading.Event()

        def tick() -> None:
            while not over.wait(min(_FIRST_TICK_SECONDS + (time.monotonic() - self._since) / 4, _LONGEST_TICK_SECONDS)):
                if self._run:
                    self._screen.line(self._whereabouts())

        thread = threading.Thread(target=tick, daemon=True)
        thread.start()
        try:
            yield self
        finally:
            over.set()
            thread.join()

    def _note_job(self, name: str, number: int, total: int) -> None:
        self._counter, self._job, self._since = f"[{number}/{total}] ", one_line(name), time.monotonic()
        self._check = self._run = ""

    def _whereabouts(self) -> str:
        step = f"step {self._step}" if self._step else "starting"
        parts = [self._check, *([f"run '{self._run}'", step] if self._run else ())]
        now = time.monotonic()
        left = f", about {round(self._ends_at - now, -1):,.0f} s left" if self._ends_at - now > 5 else ""
        return f"{self._counter}{self._job}: {', '.join(parts)} ({now - self._since:.0f} s{left})"


class _LiveProgress(_PlainProgress):
    def __init__(self, screen: _Screen) -> None:
        super().__init__(screen)
        self._spinner = Spinner("dots" if screen.console.encoding.startswith("utf") else "line")

    def job_started(self, name: str, number: int, total: int) -> None:
        self._note_job(name, number, total)

    def __rich__(self) -> Spinner:
        self._spinner.update(text=Text(self._whereabouts(), no_wrap=True, overflow="ellipsis"))
        return self._spinner


def _table_of_checks(screen: _Screen, jobs: list[JobResult]) -> None:
    """With few jobs there is room for a line on each check."""
    checks = [check for job in jobs for check in job.checks]
    status_width = max((len(outline.outcome(check)) for check in checks), default=0)
    name_width = max((len(one_line(check.name)) for check in checks), default=0)
    for job in jobs:
        screen.line()
        screen.hanging((one_line(job.name), "bold"), "  ", text=one_line(outline.job_summary(job)))
        explained = {id(problem.check) for problem in outline.problems_of(job)}
        for check in job.checks:
            word = outline.outcome(check)
            status = (f"  {word:{status_width}}  ", _STYLES[word])
            name = f"{one_line(check.name):{name_width}}  "
            message = "see below" if id(check) in explained else shortened(outline.headline(check), 600)
            if screen.is_live and job.status == "pass":  # the report has the rest
                room = max(screen.console.width, _NARROWEST) - len(status[0] + name)
                message = textwrap.shorten(message, max(room, 20), placeholder=" ...")
            screen.hanging(status, name, text=message)
        if job.message and job.status in ("pass", "skip"):
            screen.hanging("  ", text=one_line(job.message))
        for note in outline.notes(job):
            screen.hanging("  ", text=note)


def _table_of_jobs(screen: _Screen, jobs: list[JobResult]) -> None:
    header = ("Status", "Job", "Time", "Checks")
    rows = [(job.status, one_line(job.name), duration(job.seconds), outline.checks_in_brief(job)) for job in jobs]
    widths = [max(len(row[column]) for row in [header, *rows]) for column in range(3)]
    screen.line()
    for status, name, time_taken, checks in [header, *rows]:
        screen.hanging(
            (f"{status:{widths[0]}}  ", _STYLES.get(status, "")),
            f"{name:{widths[1]}}  {time_taken:>{widths[2]}}  ",
            text=shortened(one_line(checks), 200),
        )
    for note in dict.fromkeys(note for job in jobs for note in outline.notes(job)):
        screen.hanging(text=note)


def _paragraph(screen: _Screen, problem: outline.Problem, *, name_jobs: bool) -> None:
    screen.line()
    if name_jobs:
        screen.line((f"In {problem.jobs}:", "dim"))
    lead = (problem.label.upper(), _STYLES[problem.label]), " ", (one_line(problem.title), "bold"), "  "
    screen.hanging(*lead, text=problem.coded_headline, indent=len(_INDENT))
    for detail in problem.details:
        screen.hanging(_INDENT, text=detail)
    for line in problem.stack.splitlines():
        screen.line((f"{_INDENT}| {line}", "dim"))
    if problem.rerun:
        screen.line(f"{_INDENT}Rerun: ", (problem.rerun, "cyan"))


def _verdict(screen: _Screen, summary: Summary, folder: Path) -> None:
    word = outline.verdict_word(summary)
    screen.line()
    if summary.message:
        screen.line(summary.message)
    screen.line((word.upper(), _STYLES[word]), f"  {outline.totals(summary)}")
    report = folder / files.HTML
    screen.line(f"Report: {_from_here(report)}" if os.path.exists(report) else f"Results: {_from_here(folder)}")


def _from_here(path: Path) -> Path:
    try:
        return path.relative_to(Path.cwd())
    except (ValueError, OSError):
        return path
