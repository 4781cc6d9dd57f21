"""`evaluation`: what rank 0 reports after an evaluation is what one process reports with the same weights.

A number counts only if it follows the model's outputs, and nothing else: not the clock, the noise or the training.
"""

from collections.abc import Iterator
from dataclasses import replace

from harness import wording
from harness.checks.evaluation import counts
from harness.checks.evaluation.causes import Cause, find_cause, is_right_for_ranks_stream
from harness.checks.evaluation.numbers import Mismatch, NumberKey, PrintedNumber, numbers_of, was_reduced
from harness.checks.evaluation.records import Evaluated, EvaluationVariant, RecordEvaluations
from harness.checks.evaluation.references import ByKey, ReferenceRuns, rows_of
from harness.errors import Unverified
from harness.evidence.instruments import Recorder
from harness.evidence.run import Run
from harness.evidence.spec import JobEnv, RunSpec
from harness.instruments.phases import RecordPhases
from harness.judging.base import (
    RUN_INCOMPLETE,
    Definition,
    Judgement,
    Judging,
    Runs,
    concluded,
    nothing_to_judge,
    passed,
    skipped,
    unverified,
)
from harness.results.verdict import Finding
from harness.scenario.job import Job
from harness.scenario.options import Options

_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-4, 1e-2
_LONGEST_QUOTE = 160
_FIRST_VARIANTS = (EvaluationVariant(), EvaluationVariant(other_weights=True))


class EvaluationOptions(Options):
    pass


def recorders(job: Job, options: EvaluationOptions, job_env: JobEnv) -> list[Recorder]:
    return [RecordPhases(), RecordEvaluations(), *counts.RECORDERS] if job.is_script and job.world_size > 1 else []


def next_runs(job: Job, options: EvaluationOptions, runs: Runs) -> Iterator[RunSpec]:
    if job.nodes == 1 and (evaluations := _reported(run := runs.get(runs.main))):
        yield ReferenceRuns(job, runs, run, evaluations).spec("evaluation", *_FIRST_VARIANTS)


def judge(job: Job, options: EvaluationOptions, runs: Runs) -> Judging:
    if job.world_size == 1:
        return skipped("one_rank", "a single rank needs no comparison with one process")
    run = runs.get(runs.main)
    of_counts = counts.judge_counts(job, runs, run)
    if any(finding.severity == "error" for finding in of_counts.findings):
        yield concluded(of_counts.findings, "")
    judgement = yield from _judge_evaluations(job, runs, run)
    if of_counts.failed_run and judgement.status in ("pass", "skip"):
        raise of_counts.failed_run
    warnings = [finding for finding in of_counts.findings if finding.severity == "warning"]
    if judgement.had_nothing_to_judge and (of_counts.agreed or warnings) and run.complete:
        judgement = passed("rank 0's counts were compared with those of one process")
    message = "\n".join([judgement.message, *of_counts.undecided])
    return replace(judgement, message=message, findings=[*judgement.findings, *warnings])


def _judge_evaluations(job: Job, runs: Runs, run: Run) -> Judging:
    if not (evaluations := _reported(run)):
        return _nothing_reported(job, run)
    copies = ReferenceRuns(job, runs, run, evaluations)
    alone, perturbed = copies.run("evaluation", *_FIRST_VARIANTS)
    places = _numbers_that_differ(alone, perturbed)
    pairs = [pair for one in evaluations for pair in _pairs(copies.on_all_ranks(one.key), alone, places)]
    wrong = [pair for pair in pairs if not pair.is_given_by(pair.alone)]
    telling = _telling_numbers(alone, perturbed)
    matched = sum(pair.is_given_by(pair.alone) and pair.place in telling for pair in pairs)
    if matched:  # a rank may print its own number, provided that the number for the whole set is printed too
        wrong = [mismatch for mismatch in wrong if not mismatch.is_said_to_be_one_ranks()]
    findings: dict[str, Finding] = {}
    unexplained = []
    for mismatch in _caused_by_outputs_alone(copies, wrong, alone, perturbed):
        if is_right_for_ranks_stream(copies, mismatch):
            matched += 1
        elif not (cause := find_cause(copies, mismatch, pairs)):
            unexplained.append(mismatch)
        elif cause.code not in findings:
            findings[cause.code] = _finding(mismatch, cause)
            if findings[cause.code].severity == "error":
                yield concluded([findings[cause.code]], "", metrics={"evaluations": len(alone), "numbers": matched})
    if unexplained:
        message = (
            f"one process reports {unexplained[0].expected.text} in place of {unexplained[0].reported.text}, but it "
        )
        message += "cannot be shown to have had the same samples, batches and buffers as the ranks"
        return unverified("other_samples", message, "Evaluate a fixed set from a DataLoader, without augmentation.")
    if not (matched or findings):
        if not alone:
            message = "run as one process, the script reached no evaluation"
            return unverified("no_reference", message, "The script must also run with WORLD_SIZE=1.")
        if unpaired := [telling[place] for place in sorted(telling.keys() - {pair.place for pair in pairs})]:
            message = f'one process reports "{unpaired[0].line[:_LONGEST_QUOTE]}", but rank 0 prints no such line'
            return unverified("no_reference", message, "Print the metrics in the same way on any number of ranks.")
        message = "no printed number was seen to depend on the evaluation's outputs"
        return nothing_to_judge(job, "no_numbers", message, "Print or log the metric on rank 0.")
    headline = f"one process reproduced {wording.count(matched, 'number')} that rank 0 reported"
    if not matched:
        headline = "one process matches only when given the ranks' batches"
    covered = f"The check compared {wording.count(len(alone), 'evaluation')}."
    metrics = {"evaluations": len(alone), "numbers": matched}
    return concluded(list(findings.values()), headline, covered, metrics=metrics)


def _reported(run: Run) -> list[Evaluated]:
    return [one for one in run.ranks[0].all(Evaluated) if numbers_of(one) and one.has_weights and not one.is_too_long]


def _nothing_reported(job: Job, run: Run) -> Judgement:
    if not run.complete:
        return nothing_to_judge(job, "run_incomplete", RUN_INCOMPLETE)
    seen = [one for one in run.ranks[0].all(Evaluated) if one.passes]
    if any(map(numbers_of, seen)):
        message = (
            "the evaluation is too large to repeat in one process\nIt has too many samples, or the weights do not "
            "fit in the scratch space."
        )
        return unverified("too_large", message, "Evaluate fewer samples, or point TMPDIR at a larger disk.")
    if seen:
        return nothing_to_judge(
            job, "no_numbers", "rank 0 reported no number after an evaluation", "Print or log the metric."
        )
    if any(rank.ended and rank.ended.how == "stopped" for rank in run.ranks):
        hint = "Raise --steps, or give the script arguments that make it evaluate sooner."
        return nothing_to_judge(job, "no_evaluation", "the script did not evaluate in the steps that ran", hint)
    return skipped("no_evaluation", "the script ended without an evaluation")


def _numbers_that_differ(alone: ByKey, perturbed: ByKey) -> set[NumberKey]:
    """Returns the places of the printed numbers that differ between two runs.

    If the second run had perturbed weights, these are the numbers that depend on the model's outputs: a loss is among
    them, and an epoch counter is not. One evaluation is enough, since an accuracy may be equal by chance in another.
    """
    return {place for place, own, other in _in_both(alone, perturbed) if own.text != other.text}


def _telling_numbers(alone: ByKey, perturbed: ByKey) -> dict[NumberKey, PrintedNumber]:
    """Returns one process's numbers that perturbed weights change by more than their last digit.

    Only those prove something when they match, since a duration changes from 0.01 s to 0.02 s by chance.
    """
    return {place: own for place, own, other in _in_both(alone, perturbed) if not own.equals(other, tolerance=0)}


def _in_both(first: ByKey, second: ByKey) -> Iterator[tuple[NumberKey, PrintedNumber, PrintedNumber]]:
    """Yields each place at which both runs printed a number after the same evaluation, with the two numbers."""
    for key, evaluated in first.items():
        own = numbers_of(evaluated)
        yield from ((place, own[place], other) for place, other in numbers_of(second.get(key)).items() if place in own)


def _pairs(ranks: list[Evaluated], alone: ByKey, places: set[NumberKey]) -> Iterator[Mismatch]:
    """Yields each of rank 0's numbers in `places`, paired with that of one process. The two may well be equal."""
    if reference := alone.get(ranks[0].key):
        for place, number in numbers_of(ranks[0]).items():
            if place in places and place in numbers_of(reference):
                # A number that was never reduced lacks the other ranks' samples, so it gets no 16-bit tolerance.
                is_own = rows_of(ranks[:1]).keys() < rows_of(ranks).keys() and not was_reduced(ranks[0], number)
                tolerance = _TOLERANCE_IN_16_BITS if ranks[0].is_16_bit and not is_own else _TOLERANCE
                yield Mismatch(place, ranks, reference, tolerance)


def _caused_by_outputs_alone(copies: ReferenceRuns, wrong: list[Mismatch], *first: ByKey) -> list[Mismatch]:
    """Returns the mismatches whose number depends on nothing but the evaluated weights and samples.

    The reference runs again with other clocks, random numbers and training updates, but evaluates the same weights. A
    number that then changes, such as a duration or a running training loss, cannot be compared and is dropped.
    """
    if not wrong:
        return []
    variants = (EvaluationVariant(other_weights=perturbs, other_history=True) for perturbs in (False, True))
    again = copies.run("evaluation after other training", *variants)
    if any(_whole_passes(one) < _whole_passes(first[0].get(key)) for key, one in again[0].items()):
        message = (
            "the evaluation ended early when the harness moved the clock, so its metrics cannot be told from times"
        )
        raise Unverified("other_samples", message, "Give the evaluation a longer time limit.")
    unsteady = {place for one, other in zip(first, again, strict=True) for place in _numbers_that_differ(one, other)}
    return [one for one in wrong if one.place not in unsteady and one.place in numbers_of(again[0].get(one.alone.key))]


def _whole_passes(evaluated: Evaluated | None) -> int:
    return sum(one.is_whole for one in evaluated.passes) if evaluated else 0


def _finding(mismatch: Mismatch, cause: Cause) -> Finding:
    reported, expected, evaluated = mismatch.reported, mismatch.expected, mismatch.ranks[0]
    line = reported.line[:_LONGEST_QUOTE] + ("..." if len(reported.line) > _LONGEST_QUOTE else "")
    named = [name for name in evaluated.named_at if name in reported.label]
    return Finding(
        code=cause.code,
        severity="warning" if mismatch.is_said_to_be_one_ranks() else cause.severity,
        message=f"after step {evaluated.step}, rank 0 reports {reported.text} where one process "
        f'with the same weights reports {expected.text}, in "{line}"',
        step=evaluated.step,
        location=evaluated.named_at[max(named, key=len)] if named else reported.location or evaluated.location,
        expected=expected.value,
        actual=reported.value,
        hint=cause.hint,
    )


CHECK = Definition(
    "evaluation",
    EvaluationOptions,
    judge,
    recorders,
    claim="the ranks report the metrics that one process reports",
    position=130,
    next_runs=next_runs,
    default_for=("script",),
    also_judges=("short epochs", "whole run"),
)
