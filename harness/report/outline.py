"""What every report says about a run, before any formatting."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from harness import wording
from harness.report.text import duration, one_line, printable, shortened
from harness.results.verdict import Check, Finding, JobResult, Status, Summary, exit_code

PAST_TENSE = {
    "fail": "failed",
    "error": "ended in an error",
    "unverified": "unverified",
    "pass": "passed",
    "expected": "failed as expected",
    "skip": "skipped",
}
_FINDINGS_SHOWN = 3
_STACK_LINES = 14
_LINE_LENGTH = 2000
_MESSAGE_LINES = 30


@dataclass
class Problem:
    """Something that did not pass: a check, or a job for a reason of its own."""

    job: JobResult
    check: Check | None
    status: Status
    headline: str
    details: list[str] = field(default_factory=list)
    stack: str = ""
    same_for: list[str] = field(default_factory=list)  # other checks of this job
    same_in: list[str] = field(default_factory=list)  # other jobs

    @property
    def title(self) -> str:
        return wording.listing([self.check.name, *self.same_for]) if self.check else "job"

    @property
    def finding(self) -> Finding | None:
        return self.check.findings[0] if self.check and self.check.findings else None

    @property
    def rerun(self) -> str | None:
        return printable(self.check.rerun) if self.check and self.check.rerun else None

    @property
    def jobs(self) -> str:
        return one_line(wording.listing([self.job.name, *self.same_in]))

    @property
    def is_accepted(self) -> bool:
        """It does not count against the exit code."""
        return self.job.status == "pass" or (self.status == "unverified" and self.job.allow_unverified)

    def as_text(self) -> str:
        parts = [self.headline, *self.details, self.stack, f"Rerun: {self.rerun}" if self.rerun else ""]
        return "\n".join(filter(None, parts))


def outcome(check: Check) -> str:
    """The status, or `expected` for a failure that the scenario asks for."""
    return "expected" if check.expected_failure else check.status


def tally(outcomes: Iterable[str]) -> str:
    """'1 failed, 4 passed'."""
    counts = Counter(outcomes)
    return ", ".join(f"{counts[word]:,} {past}" for word, past in PAST_TENSE.items() if counts[word])


def verdict_word(summary: Summary) -> str:
    return "interrupted" if summary.exit_code > 128 else summary.status


def early_end(summary: Summary) -> str | None:
    """What to say when the run's exit code tells something that its jobs do not."""
    if summary.jobs and summary.exit_code in (0, exit_code(summary.jobs)):
        return None
    return shown(summary.message) or f"the run ended early, with exit code {summary.exit_code}"


def totals(summary: Summary) -> str:
    """'3 jobs: 1 failed, 2 passed (4.1 s, exit code 1)'; for a single job, its checks."""
    allowed = ", which allow_unverified accepts" if summary.exit_code == 0 and summary.status == "unverified" else ""
    return f"{_counts(summary)}{allowed} ({duration(summary.seconds)}, exit code {summary.exit_code})"


def gravest_first(jobs: Iterable[JobResult]) -> list[JobResult]:
    return sorted(jobs, key=lambda job: list(PAST_TENSE).index(job.status))


def _counts(summary: Summary) -> str:
    if not summary.jobs:
        return "no job finished"
    if len(summary.jobs) == 1 and (checks := summary.jobs[0].checks):
        return f"{wording.count(len(checks), 'check')}: {tally(map(outcome, checks))}"
    return f"{wording.count(len(summary.jobs), 'job')}: {tally(job.status for job in summary.jobs)}"


def setting(job: JobResult) -> str:
    """'mlp, 2 ranks, gloo'."""
    ranks = wording.count(job.world_size, "rank") if job.world_size else ""
    nodes = wording.count(job.nodes, "node") if job.nodes > 1 else ""
    faults = wording.count(len(job.faults), "injected fault") if job.faults else ""
    mapped = "the CPU standing in for CUDA" if job.environment.get("cuda_mapped_to_cpu") else ""
    return ", ".join(filter(None, [job.workload, ranks, nodes, job.backend, mapped, faults]))


def checks_in_brief(job: JobResult) -> str:
    """Names what did not pass, and counts the rest."""
    parts = [
        f"{wording.listing(names)} {PAST_TENSE[word]}"
        for word in ("fail", "error", "unverified", "expected")
        if (names := [check.name for check in job.checks if outcome(check) == word])
    ]
    parts.append(tally(word for word in map(outcome, job.checks) if word in ("pass", "skip")))
    return "; ".join(filter(None, parts)) or job.message


def problems(summary: Summary) -> list[Problem]:
    """The gravest first. One that recurs word for word in other jobs is given once, and names them."""
    distinct: dict[tuple[object, ...], Problem] = {}
    for job in summary.jobs:
        for problem in _told_once(problems_of(job)):
            key = (problem.status, problem.is_accepted, problem.title, problem.headline, *problem.details)
            if distinct.setdefault(key, problem) is not problem:
                distinct[key].same_in.append(job.name)
    return sorted(distinct.values(), key=lambda problem: list(PAST_TENSE).index(problem.status))


def _told_once(of_a_job: list[Problem]) -> list[Problem]:
    """One obstacle, such as a missing GPU, stops all the job's checks with the same words."""
    distinct: dict[tuple[object, ...], Problem] = {}
    for problem in of_a_job:
        key = (problem.status, problem.check is None, problem.headline, *problem.details)
        if distinct.setdefault(key, problem) is not problem:
            distinct[key].same_for.append(problem.title)
    return list(distinct.values())


def problems_of(job: JobResult) -> list[Problem]:
    found = [explain(job, check) for check in job.checks if outcome(check) in ("fail", "error", "unverified")]
    # Checks that a crash or a hang cut short say nothing beside the crash itself.
    causes = [problem for problem in found if problem.check and problem.check.reason != "run_incomplete"]
    found = [problem for problem in found if problem.status != "unverified" or problem in causes]
    if job.status == "pass":
        return found
    explained = any(problem.status == job.status for problem in found)
    repeated = any(job.message == check.message for check in job.checks)
    if job.status != "skip" and (not explained or (job.message and not repeated)):
        headline, *details = _lines(job.message or checks_in_brief(job) or "no check ran")
        found.insert(0, Problem(job, None, job.status, headline, details))
    return found


def explain(job: JobResult, check: Check) -> Problem:
    """The check's message, what its first findings add to that, and their hints."""
    first = check.findings[:_FINDINGS_SHOWN]
    lines = _lines(check.message)
    for finding in first:
        lines += _new(_lines(finding.message), lines)
        if finding.location:
            lines += [f"At {location}" for location in _new(_lines(finding.location), lines)]
    if len(check.findings) > len(first):
        lines.append(f"The results hold {wording.count(len(check.findings) - len(first), 'more finding')}.")
    for finding in first:
        lines += _new(_lines(finding.hint or ""), lines)
    headline, *details = lines or [check.reason or PAST_TENSE[check.status]]
    stack = next((finding.stack for finding in first if finding.stack), "")
    return Problem(job, check, check.status, headline, details, _trimmed(stack))


def shown(text: str) -> str:
    """Printable, and of a length that a report can hold."""
    return "\n".join(_lines(text))


def _new(candidates: list[str], said: list[str]) -> list[str]:
    return [line for line in candidates if not any(line in earlier for earlier in said)]


def _lines(text: str) -> list[str]:
    lines = [shortened(line.rstrip(), _LINE_LENGTH) for line in printable(text).split("\n") if line.strip()]
    if len(lines) > _MESSAGE_LINES:
        lines[_MESSAGE_LINES:] = [f"... ({wording.count(len(lines) - _MESSAGE_LINES, 'more line')})"]
    return lines


def _trimmed(stack: str) -> str:
    """The innermost frames and the error come last, so the end is kept."""
    lines = [shortened(line, 300) for line in printable(stack).split("\n") if line.strip(" ^~")]
    if len(lines) > _STACK_LINES + 2:
        lines[1:-_STACK_LINES] = [f"  ... {len(lines) - _STACK_LINES - 1:,} lines left out ..."]
    return "\n".join(lines)
