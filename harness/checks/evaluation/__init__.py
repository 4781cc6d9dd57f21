"""`evaluation`: what rank 0 reports after an evaluation is what one process reports with the same weights.

A number counts only if it follows the model's outputs, and nothing else: not the clock, the noise or the training.
"""

from collections.abc import Iterator

from harness import wording
from harness.checks import short_run
from harness.checks.base import Definition, Judgement, Runs, concluded, skipped, unreached
from harness.checks.evaluation.causes import Cause, Mismatch, find_cause
from harness.checks.evaluation.copies import ByKey, Copies
from harness.checks.evaluation.numbers import Place, numbers_of
from harness.evidence.instruments import EvaluationVariant, Recorder, RecordEvaluations, RecordPhases
from harness.evidence.phases import Evaluated
from harness.evidence.run import Run
from harness.evidence.spec import Setting
from harness.results.verdict import Finding
from harness.scenario.job import Job
from harness.scenario.options import Options

_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-4, 1e-2
_LONGEST_QUOTE = 160


class EvaluationOptions(Options):
    pass


def recorders(job: Job, options: EvaluationOptions, setting: Setting) -> list[Recorder]:
    return [RecordPhases(), RecordEvaluations()] if job.is_script and job.world_size > 1 else []


def judge(job: Job, options: EvaluationOptions, runs: Runs) -> Judgement:
    if job.world_size == 1:
        return skipped("one_rank", "one rank is its own reference")
    both = short_run.both_runs(job, runs)
    run = max(both, key=lambda run: len(_reported(run)))
    if not (evaluations := _reported(run)):
        return _nothing_reported(job, both)
    copies = Copies(job, runs, run, evaluations)
    alone, spoiled = copies.run("evaluation", EvaluationVariant(), EvaluationVariant(other_weights=True))
    places = _following_outputs(alone, spoiled)
    of_all = [[own for rank in run.ranks for own in rank.evaluations if own.key == one.key] for one in evaluations]
    pairs = [pair for ranks in of_all for pair in _pairs(ranks, alone, places)]
    wrong = [pair for pair in pairs if not pair.is_given_by(pair.alone)]
    matched = len(pairs) - len(wrong)
    findings: dict[str, Finding] = {}
    undecided = []
    for mismatch in _following_nothing_else(copies, wrong, alone, spoiled):
        if cause := find_cause(copies, mismatch, of_all):
            findings.setdefault(cause.code, _finding(run, mismatch, cause))
        else:
            undecided.append(mismatch)
    if undecided and not any(finding.severity == "error" for finding in findings.values()):
        message = f"one process reports {undecided[0].expected.text} in place of {undecided[0].reported.text}, but it "
        message += "cannot be shown to have had the same samples, batches and buffers as the ranks"
        return unreached(job, "other_samples", message, "Evaluate a fixed set from a DataLoader, without augmentation.")
    if not (matched or findings):
        if not alone:
            message = "one process did not get to an evaluation with the ranks' weights"
            return unreached(job, "no_reference", message, "The script must also run with WORLD_SIZE=1.")
        message = "no number that both rank 0 and one process print after an evaluation follows the model's outputs"
        return unreached(job, "no_numbers", message, "Print or log the metric on rank 0.")
    message = (
        f"{short_run.prefix(run)}{wording.count(matched, 'number')} that rank 0 reported after "
        f"{wording.count(len(alone), 'evaluation')} matched one process's"
    )
    if not matched:
        message = "one process reports the ranks' numbers only if it is given their batches"
    errors = [finding for finding in findings.values() if finding.severity == "error"]
    return concluded(
        errors[:1] or list(findings.values()), message, metrics={"evaluations": len(alone), "numbers": matched}
    )


def _reported(run: Run) -> list[Evaluated]:
    return [one for one in run.ranks[0].evaluations if numbers_of(one) and one.has_weights and not one.is_too_long]


def _nothing_reported(job: Job, both: list[Run]) -> Judgement:
    if not both[0].complete:
        return unreached(job, "run_incomplete", "the run broke off before this could be decided; see liveness")
    seen = [one for run in both for one in run.ranks[0].evaluations if one.passes]
    if any(map(numbers_of, seen)):
        message = "the evaluation has too many samples, or its weights do not fit in the scratch space"
        return unreached(job, "too_large", message, "Evaluate fewer samples, or point TMPDIR at a larger disk.")
    if seen:
        return unreached(job, "no_numbers", "rank 0 reported no number after an evaluation", "Print or log the metric.")
    if any(rank.ended and rank.ended.how == "parked" for rank in both[0].ranks):
        hint = "Raise --steps, or give the script arguments that make it evaluate sooner."
        return unreached(job, "no_evaluation", "no evaluation was reached", hint)
    return skipped("no_evaluation", "the script ended without an evaluation")


def _following_outputs(alone: ByKey, spoiled: ByKey) -> set[Place]:
    """In any evaluation, since an accuracy may be the same by chance in one."""
    return {
        place
        for key, evaluated in alone.items()
        for place, other in numbers_of(spoiled.get(key)).items()
        if (own := numbers_of(evaluated).get(place)) and own.text != other.text
    }


def _pairs(ranks: list[Evaluated], alone: ByKey, places: set[Place]) -> Iterator[Mismatch]:
    if reference := alone.get(ranks[0].key):
        tolerance = _TOLERANCE_IN_16_BITS if ranks[0].is_16_bit else _TOLERANCE
        for place in numbers_of(ranks[0]):
            if place in places and place in numbers_of(reference):
                yield Mismatch(place, ranks, reference, tolerance)


def _following_nothing_else(copies: Copies, wrong: list[Mismatch], *first: ByKey) -> list[Mismatch]:
    wrong = [mismatch for mismatch in wrong if not mismatch.says_it_is_local()]
    if not wrong:
        return []
    variants = (EvaluationVariant(other_weights=spoils, other_history=True) for spoils in (False, True))
    again = copies.run("evaluation after other training", *variants)
    unsteady = {place for one, other in zip(first, again, strict=True) for place in _following_outputs(one, other)}
    return [one for one in wrong if one.place not in unsteady and one.place in numbers_of(again[0].get(one.alone.key))]


def _finding(run: Run, mismatch: Mismatch, cause: Cause) -> Finding:
    reported, expected, evaluated = mismatch.reported, mismatch.expected, mismatch.ranks[0]
    line = reported.line[:_LONGEST_QUOTE] + "..." * (len(reported.line) > _LONGEST_QUOTE)
    return Finding(
        code=cause.code,
        severity=cause.severity,
        message=f"{short_run.prefix(run)}after step {evaluated.step}, rank 0 reports {reported.text} where one process "
        f'with the same weights reports {expected.text}, in "{line}"',
        step=evaluated.step,
        location=evaluated.location,
        expected=expected.value,
        actual=reported.value,
        hint=cause.hint,
    )


CHECK = Definition("evaluation", EvaluationOptions, judge, recorders)
