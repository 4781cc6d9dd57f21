"""`report.html`: one file, with no script and nothing to fetch."""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from harness import wording
from harness.errors import HarnessError
from harness.report import logs, outline
from harness.report.charts import Chart, charts_of
from harness.report.text import duration, printable, shortened
from harness.results import files
from harness.results.verdict import JobResult, RankVerdict, Summary

if TYPE_CHECKING:
    import jinja2


@dataclass(frozen=True)
class _Section:
    """What the page shows of one job. Its rank files are read and let go one job at a time."""

    job: JobResult
    anchor: str
    ranks: str
    charts: dict[str, Chart]
    environment: dict[str, str]
    tails: list[logs.Tail]


def render(summary: Summary, folder: Path) -> str:
    sections = {
        job.name: _section(job, f"job-{number}", folder)
        for number, job in enumerate(outline.gravest_first(summary.jobs), start=1)
    }
    check_names = list(dict.fromkeys(check.name for job in summary.jobs for check in job.checks))
    page = _templates().get_template("report.html.j2")
    is_running = not summary.merged and any(job.running for job in summary.jobs)
    # That a job has not ended yet is no problem to lead the page with.
    problems = [one for one in outline.problems(summary) if not (one.job.running and one.label == "unverified")]
    return printable(
        page.render(
            summary=summary, sections=sections, check_names=check_names, problems=problems, is_running=is_running
        )
    )


def compile_templates() -> None:
    """Ahead of `render`, for a caller that has time to spare."""
    for name in _templates().list_templates():
        _templates().get_template(name)


@functools.cache
def _templates() -> "jinja2.Environment":
    import jinja2  # Not at the top, so that commands that write no report start faster.

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("harness.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(outline=outline, count=wording.count, ranks=wording.ranks)
    templates.filters.update(duration=duration, value=_value, number=_number, prose=_prose, moment=_moment)
    return templates


def _section(job: JobResult, anchor: str, folder: Path) -> _Section:
    try:
        verdicts = files.read_verdicts(folder, job.name)
        ranks = _ranks_by_status(verdicts)
    except HarnessError as error:
        verdicts, ranks = [], str(error)
    return _Section(job, anchor, ranks, charts_of(job, verdicts), _environment(job, verdicts), logs.tails(folder, job))


def _ranks_by_status(verdicts: Sequence[RankVerdict]) -> str:
    by_status: dict[str, list[int]] = defaultdict(list)
    for verdict in verdicts:
        by_status[verdict.status].append(verdict.rank)
    if len(by_status) == 1 and len(verdicts) > 2:
        return f"all {len(verdicts):,} ranks {outline.PAST_TENSE[verdicts[0].status]}"
    told = [
        f"{wording.ranks(by_status[word])} {past}" for word, past in outline.PAST_TENSE.items() if word in by_status
    ]
    return "; ".join(told)


def _environment(job: JobResult, verdicts: Sequence[RankVerdict]) -> dict[str, str]:
    """Where the ranks differ, it says which has what."""
    holders: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    environments = {0: job.environment} | {verdict.rank: verdict.environment for verdict in verdicts if verdict.rank}
    for rank, environment in environments.items():
        for name, value in _flattened(environment):
            holders[name][_value(value)].append(rank)
    return {
        name: next(iter(values))
        if len(values) == 1
        else wording.listing(f"{value} ({wording.ranks(ranks)})" for value, ranks in values.items())
        for name, values in holders.items()
    }


def _flattened(mapping: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in mapping.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", value


def _prose(text: str) -> Markup:
    """Messages put code between backticks."""
    parts = re.split(r"`([^`\n]+)`", printable(text))
    return Markup().join(Markup("<code>%s</code>") % part if index % 2 else part for index, part in enumerate(parts))


def _moment(iso: str) -> str:
    return iso.replace("T", " ").replace("+00:00", " UTC")


def _value(value: Any) -> str:
    """Never rounded: an expected and an actual value may differ in the last digit alone."""
    if isinstance(value, list | tuple | dict):
        value = json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    return shortened(str(value), 400)


def _number(value: float) -> str:
    return f"{value:,.0f}" if isinstance(value, int) or 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
