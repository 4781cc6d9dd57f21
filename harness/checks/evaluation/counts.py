"""Holds the counts of samples or tokens that rank 0 reports to those of one process."""

import math
import re
from dataclasses import dataclass, field
from itertools import pairwise

from harness.checks.evaluation.records import COUNTED, RecordCounts, ReportedCount, ReportedCounts
from harness.errors import Unverified
from harness.evidence.run import Run
from harness.evidence.spec import RunSpec
from harness.instruments.samples import RecordSamples, Samples
from harness.judging.base import Runs
from harness.judging.extra_runs import explain, unanswered
from harness.judging.training import training_program
from harness.results.verdict import Finding
from harness.scenario.job import Job

RECORDERS = (RecordCounts(), RecordSamples())
_TOLERANCE = 0.15  # sequences differ in length


@dataclass
class Counts:
    findings: list[Finding] = field(default_factory=list)
    agreed: int = 0
    undecided: list[str] = field(default_factory=list)  # a sentence on each count that is neither right nor wrong
    failed_run: Unverified | None = None


def judge_counts(job: Job, runs: Runs, run: Run) -> Counts:
    """Compares how much a count grows for each sample that was trained on, since one process may have fewer in a step.

    If it grows twice as much on 2 ranks, each sample is counted twice.
    """
    if not (growth := _growth_per_sample(run)):
        return Counts()
    steps = max(reports[-1].step for reports in run.ranks[0][ReportedCounts].by_label.values()) + 1
    program = training_program(job, runs.job_env, world_size=1, steps=steps).with_instruments(*RECORDERS)
    alone = explain(
        runs, RunSpec(name="counts of one process", world_size=1, program=program, counts_for_liveness=False)
    )
    counts, expected = Counts(), _growth_per_sample(alone) if alone else {}
    if alone and not alone.complete and growth.keys() - expected.keys():
        counts.failed_run = unanswered(alone, "what one process counts")
    right = [label for label in growth.keys() & expected.keys() if _is_near(growth[label] / expected[label], 1)]
    for label in growth:
        if label not in expected:
            counts.undecided.append(f'The count "{label}" was not checked, since one process did not report it.')
            continue
        ratio = growth[label] / expected[label]
        divisors = (one for one in range(2, job.world_size + 1) if not job.world_size % one)
        if label in right:
            counts.agreed += 1
        elif factor := next((one for one in divisors if _is_near(max(ratio, 1 / ratio), one)), None):
            # A rank's own "tokens" may stand beside "total_tokens".
            if ratio > 1 or not any(_unit(label) == _unit(other) for other in right):
                counts.findings.append(
                    _finding(label, run.ranks[0][ReportedCounts].by_label[label][-1], factor, ratio > 1)
                )
        else:
            counts.undecided.append(
                f'The count "{label}" grows {ratio:.2g} times as fast for each sample as in one process. '
                "The number of ranks does not explain that, so it may count something else."
            )
    return counts


def _unit(label: str) -> list[str]:
    return re.findall(COUNTED, label.lower())


def _is_near(ratio: float, whole: int) -> bool:
    return math.isclose(ratio, whole, rel_tol=_TOLERANCE)


def _finding(label: str, report: ReportedCount, factor: int, is_too_high: bool) -> Finding:
    said = f'after step {report.step}, rank 0 reports {report.value:,.10g} for "{label}"'
    if is_too_high:
        message = f"{said}, which counts each sample {factor} times as often as one process does"
        hint = "Is a total that covers all ranks already multiplied by the world size, or reduced again?"
        return Finding(code="overcounted", message=message, step=report.step, location=report.location, hint=hint)
    return Finding(
        code="counts_own_share",
        severity="warning",
        message=f"{said}, which is 1/{factor} of what the ranks together trained on",
        step=report.step,
        location=report.location,
        hint="For the whole job's count, sum it over the ranks.",
    )


def _growth_per_sample(run: Run) -> dict[str, float]:
    """Only for the numbers that never fall, and that rose between two steps."""
    found = {}
    for label, reports in run.ranks[0][ReportedCounts].by_label.items() if run.ranks[0].has(ReportedCounts) else ():
        first, last = reports[0], reports[-1]
        is_total = all(one.value < other.value for one, other in pairwise(reports) if one.step < other.step)
        if is_total and last.value > first.value and (samples := _samples(run, first.step, last.step)):
            found[label] = (last.value - first.value) / samples
    return found


def _samples(run: Run, after: int, up_to: int) -> int:
    """Ranks that share a model have the same samples, which count once."""
    total = 0
    for steps in zip(*(rank.steps[after:up_to] for rank in run.ranks), strict=False):
        total += sum(
            count for count, *_ in {(step[Samples].count, *step[Samples].rows) for step in steps if step[Samples].rows}
        )
    return total
