"""What a check is: its options, and a judgement of the runs that it asks for."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic, Literal, Protocol, TypeVar

from harness.errors import Unverified
from harness.evidence.faults import FaultKind
from harness.evidence.instruments import Recorder
from harness.evidence.run import Run
from harness.evidence.spec import JobEnv, Probe, RunSpec
from harness.judging.timing import Rate
from harness.results.verdict import ChartSpec, Check, Finding, Status
from harness.scenario.checklist import WorkloadKind
from harness.scenario.job import Job
from harness.scenario.options import Options

OptionsT = TypeVar("OptionsT", bound=Options)

READ_LOGS = "Read the ranks' logs, and run the check again."  # where ranks ended without all their results
HEADLINE_WIDTH = 58  # what 80 columns leave beside a status and a check's name
RUN_INCOMPLETE = "the run failed before this could be checked; see liveness"


class Runs(Protocol):
    """A check's only way to the outside. Tests stand in for it with recorded evidence."""

    @property
    def job_env(self) -> JobEnv:
        """The backend and device that the job resolved to."""

    @property
    def main(self) -> RunSpec:
        """The training run that all checks share, with the recorders that they declare."""

    @property
    def shares_files(self) -> bool:
        """What a script writes on one node, the others can read."""

    @property
    def so_far(self) -> Sequence[Run]:
        """The job's runs up to now."""

    def get(self, spec: RunSpec) -> Run:
        """Runs it, unless an equal spec has run before. Raises Unverified if it cannot start."""

    def share(self, folder: str, with_all: bool) -> None:
        """Gives node 0, or every node, what all nodes have in this folder of the job's scratch space."""


@dataclass
class Judgement:
    status: Status
    message: str
    reason: str | None = None
    findings: list[Finding] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    series: dict[str, list[Any]] = field(default_factory=dict)
    # Laid over `metrics` and `series` in that rank's verdict.
    rank_metrics: dict[int, dict[str, float]] = field(default_factory=dict)
    rank_series: dict[int, dict[str, list[Any]]] = field(default_factory=dict)
    # Ranks whose own evidence is whole and right, although the check failed on others.
    cleared_ranks: frozenset[int] = frozenset()
    retry: tuple[str, ...] = ()  # command-line options with which the check would get further
    chart: ChartSpec | None = None  # for a judgement that has no Definition, such as that of `duration`
    had_nothing_to_judge: bool = False  # the run never got to what the check judges
    summary: str = ""  # a sentence on a pass in another run than the main one


# A judge that can go on after a failure yields it, and is resumed only if the user accepts that failure.
Judging = Generator[Judgement, None, Judgement]


def records(*recorders: Recorder) -> Callable[[Job, Any, JobEnv], Iterable[Recorder]]:
    """Returns a `Definition.recorders` that adds the same recorders to the main run of every job."""
    return lambda job, options, job_env: recorders


@dataclass(frozen=True)
class Definition(Generic[OptionsT]):
    """All that the rest of the harness knows of a check."""

    name: str
    options: type[OptionsT]
    judge: Callable[[Job, OptionsT, Runs], Judgement | Judging]  # may raise Unverified
    recorders: Callable[[Job, OptionsT, JobEnv], Iterable[Recorder]] = field(default=records())  # in the main run
    _: KW_ONLY
    claim: str  # what a pass means, in a few words; `harness init` writes it beside the name
    position: int = 1000  # checks are listed, and run by default, in this order and then by name
    default_for: tuple[WorkloadKind, ...] = ()  # it runs on these when the scenario lists no checks
    # The judge is called again with each of these in place of the main run, where the job has it. With
    # `thorough`, a check that judges the short epochs judges every variant.
    also_judges: tuple[Literal["short epochs", "whole run", "second run"], ...] = ()
    # It runs the script again for each run that it judges, which it cannot do for one that skips to a rare batch.
    repeats_runs: bool = False
    # The runs that the judge is sure to ask for, given the finished main run. They may start early, side by side.
    next_runs: Callable[[Job, OptionsT, Runs], Iterable[RunSpec]] | None = None
    is_slow: bool = False  # it waits until the other checks have judged the main run, so that their failures show early
    judges_hardware: bool = False  # it measures speed or examines each device, so NCCL ranks must not share a GPU
    finds_faults: tuple[FaultKind, ...] = ()  # the injected hardware faults that only its own runs meet
    about_several_ranks: tuple[str, ...] = ()  # codes whose findings name a node or a link, and no single culprit
    chart: ChartSpec | None = None
    # For --baseline: the rates in a result, by names that hold all that two rates must share to be compared,
    rates: Callable[[Check], dict[str, Rate]] | None = None
    # and the metrics that say how much was trained, which must be equal in both results.
    amounts: tuple[str, ...] = ()


def passed(headline: str, *more: str, **details: Any) -> Judgement:
    """`headline` is for the terminal, and has room for HEADLINE_WIDTH characters. Any `findings` are warnings.

    `more` holds whole sentences for the reports, on what was covered and what was not. Empty ones are dropped.
    """
    return Judgement("pass", "\n".join(filter(None, [headline, *more])), **details)


def failed(findings: Sequence[Finding], **details: Any) -> Judgement:
    """Findings in causal order; the first gives the check its message and reason."""
    return Judgement("fail", findings[0].message, findings[0].code, list(findings), **details)


def skipped(reason: str, message: str) -> Judgement:
    return Judgement("skip", message, reason, had_nothing_to_judge=True)


def nothing_to_judge(job: Job, reason: str, message: str, hint: str | None = None) -> Judgement:
    """Returns the judgement for a run that never did what the check examines, such as evaluating or saving.

    Many correct scripts do not, so the check is skipped. It is unverified only if the user named the checks.
    """
    return (
        unverified(reason, message, hint, had_nothing_to_judge=True) if job.names_checks else skipped(reason, message)
    )


def concluded(findings: Sequence[Finding], headline: str, *more: str, **details: Any) -> Judgement:
    """A failure if any finding is an error, and otherwise a pass with this message."""
    ordered = sorted(findings, key=lambda finding: (finding.severity == "warning", finding.step or 0))
    if ordered and ordered[0].severity == "error":
        return failed(ordered, **details)
    return passed(headline, *more, findings=ordered, **details)


def unverified(reason: str, message: str, hint: str | None = None, **details: Any) -> Judgement:
    findings = [Finding(code=reason, message=message, hint=hint)] if hint else []
    return Judgement("unverified", message, reason, findings, **details)


def unverified_from(error: Unverified, **details: Any) -> Judgement:
    """Returns the judgement that an Unverified exception stands for."""
    return unverified(error.reason, error.message, error.hint, retry=error.retry, **details)


def probe_spec(
    job: Job, name: str, function: str, options: Mapping[str, Any] | None = None, *, any_algorithm: bool = False
) -> RunSpec:
    """The spec of a run that calls `function` (module:name) on each of the job's ranks."""
    program = Probe(function=function, options=dict(options or {}), any_algorithm=any_algorithm)
    return RunSpec(name=name, world_size=job.world_size, program=program)


def require_complete(run: Run) -> None:
    """Raises Unverified if the run crashed or hung. Such a run can still show a fault, but never a pass."""
    if not run.complete:
        raise Unverified("run_incomplete", RUN_INCOMPLETE)
