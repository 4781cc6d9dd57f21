"""`summary.md`, which is also the step summary under GitHub Actions."""

import re
from collections.abc import Iterator

from harness import wording
from harness.report import outline
from harness.report.text import duration, one_line, shortened
from harness.results.verdict import JobResult, Summary

BYTE_LIMIT = 1_000_000  # GitHub drops a step summary that is larger than 1 MiB.
_CUT_SHORT = "\nThis summary is cut short; `report.html` has the rest.\n"
_FEW_JOBS = 3
_PROBLEMS_SHOWN = 30
# An underscore inside a word marks nothing up. The last two keep addresses from becoming links.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)
_ICONS = {"pass": "✅", "expected": "✅", "accepted": "☑️", "fail": "❌", "error": "💥", "skip": "⏭️"}


def render(summary: Summary, byte_limit: int = BYTE_LIMIT) -> str:
    room = byte_limit - len(_CUT_SHORT)
    kept: list[str] = []
    for piece in _pieces(summary):
        room -= len(piece.encode())
        if room < 0:
            return "".join([*kept, _CUT_SHORT]) if kept else ""
        kept.append(piece)
    return "".join(kept)


def _pieces(summary: Summary) -> Iterator[str]:
    """The most important first. The text may end after any piece."""
    yield f"## harness: {_status(outline.verdict_word(summary))}\n\n{outline.totals(summary)}\n"
    if summary.message:
        yield f"\n{_fenced(outline.shown(summary.message))}"
    problems = outline.problems(summary)
    for problem in problems[:_PROBLEMS_SHOWN]:
        title = f"{problem.label.upper()} {_escaped(problem.title)} in {_escaped(problem.jobs)}"
        yield f"\n### {title}\n\n{_fenced(problem.as_text())}"
    if len(problems) > _PROBLEMS_SHOWN:
        yield f"\n`report.html` has {wording.count(len(problems) - _PROBLEMS_SHOWN, 'more problem')}.\n"
    if len(summary.jobs) <= _FEW_JOBS:
        for job in summary.jobs:
            yield from _table_of_checks(job)
        return
    for note in dict.fromkeys(note for job in summary.jobs for note in outline.notes(job)):
        yield f"\n{_escaped(note)}\n"
    yield "\n| Job | Status | Checks | Time |\n|---|---|---|--:|\n"
    for job in outline.gravest_first(summary.jobs):
        yield _row(
            _escaped(job.name), _status(job.status), _escaped(outline.checks_in_brief(job)), duration(job.seconds)
        )


def _table_of_checks(job: JobResult) -> Iterator[str]:
    yield f"\n### {_escaped(job.name)}: {_escaped(outline.job_summary(job))}\n"
    if job.message:
        yield f"\n{_fenced(outline.shown(job.message))}"
    for note in outline.notes(job):
        yield f"\n{_escaped(note)}\n"
    if job.checks:
        yield "\n| Check | Status | Result |\n|---|---|---|\n"
    for check in job.checks:
        yield _row(_escaped(check.name), _status(outline.outcome(check)), _escaped(outline.in_one_paragraph(check)))


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |\n"


def _status(word: str) -> str:
    return f"{_ICONS.get(word, '⚠️')} {word}"


def _escaped(text: str) -> str:
    """For the middle of a line: a heading or a table cell."""
    return _MARKUP.sub(r"\\\g<0>", shortened(one_line(text), 600))


def _fenced(text: str) -> str:
    fence = "`" * (1 + max(map(len, ["``", *re.findall("`+", text)])))
    return f"{fence}text\n{text}\n{fence}\n"
