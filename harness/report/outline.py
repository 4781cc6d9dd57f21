"""What every report says about a run, before any formatting."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from harness import wording
from harness.report.text import duration, one_line, printable, shortened
from harness.results.verdict import Check, Finding, JobResult, Source, Status, Summary, exit_code

PAST_TENSE = {
    "fail": "failed",
    "error": "ended in an error",
    "unverified": "unverified",
    "pass": "passed",
    "accepted": "accepted",
    "expected": "failed as expected",
    "skip": "skipped",
}
EXPOSURE = "Neither an overlay nor Landlock is in force, so a write from compiled code can reach your real files."
_GRAVEST_FIRST = ("fail", "error", "unverified", "warning", "accepted")
_FINDINGS_SHOWN = 3
_STACK_LINES = 14
_LINE_LENGTH = 2000
_MESSAGE_LINES = 30
_SOURCE_LENGTH = 160


@dataclass
class Problem:
    """A check or a job that did not pass, or a warning."""

    job: JobResult
    check: Check | None
    status: Status
    headline: str
    details: list[str] = field(default_factory=list)
    stack: str = ""
    same_for: list[str] = field(default_factory=list)  # other checks of this job
    same_in: list[str] = field(default_factory=list)  # other jobs
    is_warning: bool = False

    @property
    def label(self) -> str:
        """The status, `warning` or `accepted`."""
        if self.check and self.check.accepted:
            return "accepted"
        return "warning" if self.is_warning else self.status

    @property
    def code(self) -> str:
        """As `--accept` takes it."""
        is_acceptable = self.check and self.check.reason and self.status != "error"
        return one_line(f"{self.check.name}:{self.check.reason}") if self.check and is_acceptable else ""

    @property
    def coded_headline(self) -> str:
        return f"{self.headline} [{self.code}]" if self.code else self.headline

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
        if self.label in ("warning", "accepted"):
            return True
        return self.job.status == "pass" or (self.status == "unverified" and self.job.allow_unverified)

    def as_text(self) -> str:
        parts = [self.coded_headline, *self.details, self.stack, f"Rerun: {self.rerun}" if self.rerun else ""]
        return "\n".join(filter(None, parts))


def outcome(check: Check) -> str:
    """The status, `expected` for a failure that the scenario asks for, or `accepted`."""
    return "expected" if check.expected_failure else "accepted" if check.accepted else check.status


def headline(check: Check) -> str:
    """The result in one line. The rest of the message is detail for the reports."""
    return one_line(check.message.partition("\n")[0])


def in_one_paragraph(check: Check) -> str:
    first, _, rest = check.message.partition("\n")
    return f"{first.removesuffix('.')}. {rest}" if rest else first


def badge_of(check: Check) -> str:
    """For a grid, where a pass with a warning must stand out."""
    warned = check.status == "pass" and any(not finding.accepted for finding in check.warnings)
    return "warning" if warned else outcome(check)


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
    warned = [finding for job in summary.jobs for check in job.checks for finding in check.warnings]
    number = sum(not finding.accepted for finding in warned)
    warnings = f"; {wording.count(number, 'warning')}" if number else ""
    return f"{_counts(summary)}{allowed}{warnings} ({duration(summary.seconds)}, exit code {summary.exit_code})"


def gravest_first(jobs: Iterable[JobResult]) -> list[JobResult]:
    return sorted(jobs, key=lambda job: list(PAST_TENSE).index(job.status))


def _counts(summary: Summary) -> str:
    if not summary.jobs:
        return "no job finished"
    if len(summary.jobs) == 1 and (checks := summary.jobs[0].checks):
        return f"{wording.count(len(checks), 'check')}: {tally(map(outcome, checks))}"
    return f"{wording.count(len(summary.jobs), 'job')}: {tally(job.status for job in summary.jobs)}"


def job_summary(job: JobResult) -> str:
    """'mlp, 2 ranks, gloo'."""
    ranks = wording.count(job.world_size, "rank") if job.world_size else ""
    nodes = wording.count(job.nodes, "node") if job.nodes > 1 else ""
    faults = wording.count(len(job.faults), "injected fault") if job.faults else ""
    mapped = "the CPU standing in for CUDA" if job.environment.get("cuda_mapped_to_cpu") else ""
    backend = f"{job.backend} via {wording.listing(job.transports)}" if job.transports else job.backend
    if backend == "nccl" and job.status == "pass" and (job.world_size or 1) > 1:
        backend = "nccl via an unknown transport"
    return ", ".join(filter(None, [job.workload, ranks, nodes, backend, mapped, faults]))


def notes(job: JobResult) -> list[str]:
    """How the script was run, and what stood idle. A passing job's message already holds its `notes`."""
    return [*run_notes(job), *filter(None, [idle_note(job)]), *isolation_notes(job)]


def run_notes(job: JobResult) -> list[str]:
    return [] if job.status == "pass" else list(map(one_line, job.notes))


def idle_note(job: JobResult) -> str:
    return (
        one_line(f"No rank ran on {wording.listing(job.idle, 8)}, so that hardware was not tested.") if job.idle else ""
    )


def idle_notes(summary: Summary) -> list[str]:
    return list(dict.fromkeys(filter(None, map(idle_note, summary.jobs))))


def isolation_notes(job: JobResult) -> list[str]:
    """How the user's files were protected, which writes were real, and what was kept from services."""
    if not (files := job.files):
        return []
    means = {"overlay": "An overlay", "landlock": "A scratch copy and Landlock"}.get(files.protection)
    covered = "your files" if files.folders == ["/"] else wording.listing(files.folders)
    notes = [f"{means} protected {covered}." if means else EXPOSURE]
    if files.outside_writes:
        notes.append(f"The script's writes to {wording.listing(files.outside_writes, 8)} were real.")
    if job.services and job.services.held_back:
        held = (f"{wording.count(one.count, one.what)} to {one.host}" for one in job.services.held_back)
        hosts = {one.host for one in job.services.held_back}
        option = f"--allow-host {hosts.pop() if len(hosts) == 1 else 'HOST'}"
        notes.append(f"The harness held back {wording.listing(held, 6)}. To allow that, add {option}.")
    if job.services and not job.services.connections_filtered:
        notes.append("This system cannot filter connections, so only HTTP from Python was kept from changing anything.")
    return list(map(one_line, notes))


def checks_in_brief(job: JobResult) -> str:
    """Names what did not pass, and counts the rest."""
    parts = [
        f"{wording.listing(names)} {PAST_TENSE[word]}"
        for word in ("fail", "error", "unverified", "expected", "accepted")
        if (names := [check.name for check in job.checks if outcome(check) == word])
    ]
    parts.append(tally(word for word in map(outcome, job.checks) if word in ("pass", "skip")))
    if warned := [check.name for check in job.checks if any(not finding.accepted for finding in check.warnings)]:
        parts.append(f"{wording.listing(warned)} warned")
    return "; ".join(filter(None, parts)) or job.message


def problems(summary: Summary) -> list[Problem]:
    """The gravest first. One that recurs word for word in other jobs is given once, and names them."""
    distinct: dict[tuple[object, ...], Problem] = {}
    for job in summary.jobs:
        for problem in _told_once([*problems_of(job), *warnings_of(job)]):
            key = (problem.label, problem.is_accepted, problem.title, problem.headline, *problem.details)
            if distinct.setdefault(key, problem) is not problem:
                distinct[key].same_in.append(job.name)
    return sorted(distinct.values(), key=lambda problem: _GRAVEST_FIRST.index(problem.label))


def _told_once(of_a_job: list[Problem]) -> list[Problem]:
    """One cause, such as a missing GPU, stops all the job's checks with the same words."""
    distinct: dict[tuple[object, ...], Problem] = {}
    for problem in of_a_job:
        key = (problem.label, problem.check is None, problem.headline, *problem.details)
        if distinct.setdefault(key, problem) is not problem:
            distinct[key].same_for.append(problem.title)
    problems: list[Problem] = []
    for problem in sorted(distinct.values(), key=lambda problem: _GRAVEST_FIRST.index(problem.label)):
        if cause := next((earlier for earlier in problems if _follows_from(problem, earlier)), None):
            cause.details.append(f"Also from {problem.title}: {problem.coded_headline}")
        else:
            problems.append(problem)
    return problems


def _follows_from(problem: Problem, earlier: Problem) -> bool:
    """Whether two findings belong together: they name one line, or the later names only the same step's tensor.

    For example, `replicas` and `parity` both fail when a head was replaced after DDP wrapped the model.
    """
    own, other = problem.finding, earlier.finding
    if not (own and other and other.source) or problem.label not in ("fail", "warning") or earlier.label == "accepted":
        return False
    if own.source:
        return own.source == other.source and problem.title != earlier.title
    return own.tensor is not None and (own.tensor, own.step) == (other.tensor, other.step)


def problems_of(job: JobResult) -> list[Problem]:
    found = [explain(job, check) for check in job.checks if outcome(check) in _GRAVEST_FIRST]
    # Checks that a crash or a hang cut short say nothing beside the crash itself.
    causes = [problem for problem in found if problem.check and problem.check.reason != "run_incomplete"]
    found = [problem for problem in found if problem.status != "unverified" or problem in causes]
    if job.status == "pass":
        return found
    explained = any(problem.label == job.status for problem in found)
    repeated = any(job.message == check.message for check in job.checks)
    if job.status != "skip" and (not explained or (job.message and not repeated)):
        headline, *details = _lines(job.message or checks_in_brief(job) or "no check ran")
        found.insert(0, Problem(job, None, job.status, headline, details))
    return found


def warnings_of(job: JobResult) -> list[Problem]:
    """Each warning that `explain` leaves out, and the entries of `accept` that matched nothing."""
    found = []
    for check in job.checks:
        for finding in check.warnings:
            if finding not in _own_findings(check):
                facts = {"reason": finding.code, "message": finding.message, "accepted": finding.accepted}
                alone = check.model_copy(update={**facts, "status": "fail", "findings": [finding], "rerun": None})
                found.append(replace(explain(job, alone), status="pass", is_warning=True))
    if job.unused_accepts:
        headline = one_line(f"`accept` names {wording.listing(job.unused_accepts, 20)}, which matched nothing")
        hint = "Remove it if the cause is fixed. Otherwise copy the code from the brackets after the finding."
        found.append(Problem(job, None, "pass", headline, [hint], is_warning=True))
    return found


def _own_findings(check: Check) -> list[Finding]:
    """Those that give the check its status. Under `strict`, a warning may."""
    return [
        finding
        for finding in check.findings
        if finding.severity == "error" or (check.status == "fail" and finding.code == check.reason)
    ]


def explain(job: JobResult, check: Check) -> Problem:
    """The check's message, what its first findings add to that, and their hints."""
    findings = _own_findings(check)
    first = findings[:_FINDINGS_SHOWN]
    lines = _lines(check.message)
    for finding in first:
        note = f" [{check.name}:{finding.code}{', accepted' if finding.accepted else ''}]"
        lines += _new(_lines(finding.message + (note if finding.code != check.reason else "")), lines)
        if finding.source:
            lines += _new(_lines(quoted_source(finding.source)), lines)
        elif finding.location:
            lines += [f"At {location}" for location in _new(_lines(finding.location), lines)]
        # A built-in workload tests the machine, so there the host is a part of the finding.
        with_hosts = job.nodes > 1 or job.strategy is not None
        if with_hosts or any(one.device not in (None, "cpu") for one in finding.placements):
            lines += _new(_lines(whereabouts(finding, with_hosts)), lines)
    if len(findings) > len(first):
        lines.append(f"The results hold {wording.count(len(findings) - len(first), 'more finding')}.")
    for finding in first:
        lines += _new(_lines(finding.hint or ""), lines)
    headline, *details = lines or [check.reason or PAST_TENSE[check.status]]
    stack = next((finding.stack for finding in first if finding.stack), "")
    return Problem(job, check, check.status, headline, details, _trimmed(stack))


def quoted_source(source: Source) -> str:
    """'train.py:31: loss = loss / world_size', which terminals and editors turn into a link."""
    return f"{source.file}:{source.line}: {shortened(source.text, _SOURCE_LENGTH)}".rstrip()


def whereabouts(finding: Finding, with_hosts: bool = True) -> str:
    """'Rank 3 ran on gpu02 (cuda:1).'"""
    ranks: dict[str, list[int]] = {}
    for one in finding.placements:
        device = ", ".join(filter(None, [one.device, one.gpu_uuid if len(finding.placements) <= 2 else None]))
        place = (f"{one.host} ({device})" if device else one.host) if with_hosts else device
        ranks.setdefault(place, []).append(one.rank)
    if len(finding.ranks or ()) > len(finding.placements) > 1:  # too many to list
        return f"They ran on {finding.host}." if finding.host and with_hosts else ""
    told = "; ".join(f"{wording.ranks(own)} ran on {place}" for place, own in ranks.items())
    return wording.sentence(told) if told else ""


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
