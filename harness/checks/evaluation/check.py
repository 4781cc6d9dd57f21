"""`evaluation`: what rank 0 reports after an evaluation is what one process reports with the same weights.

A number counts only if it follows the model's outputs, and nothing else: not the clock, the noise or the training.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from harness import wording
from harness.checks.evaluation import counts
from harness.checks.evaluation.records import Evaluated, EvaluationVariant, RecordEvaluations, ReplayEvaluations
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
from harness.judging.extra_runs import confirm
from harness.judging.training import training_program
from harness.results.verdict import Finding
from harness.scenario.job import Job
from harness.scenario.options import Options

_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-4, 1e-2
_LONGEST_QUOTE = 160
_NUMBER = re.compile(r"(?<![\w.])-?(?:\d+(?:,\d{3})*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|\b(?:nan|inf)\b")
_NOT_COMPARED = re.compile(r"\x1b\[[\d;]*\w|\d{2,4}[-/]\d\d[-/]\d{2,4}|\d+:\d\d(?::\d\d)?(?:[.,]\d+)?")
_RANK_LABEL = re.compile(r"(?i)(?:rank|gpu|cuda|process|proc|worker|device|node)\W{0,3}(\d+)\b(?!\.\d)")
_LOCAL_LABEL = re.compile(r"(?i)(?<![^\s(\[{'\",])(?:[a-z]+_)*local(?:_[a-z]+)*(?![^\s)\]:='\"])")  # and not in a path
_FIRST_VARIANTS = (EvaluationVariant(), EvaluationVariant(other_weights=True))
_REDUCE = "Sum the totals and the counts over all ranks with all_reduce, and divide once."


class EvaluationOptions(Options):
    pass


NumberKey = tuple[str, int, int]  # a line without its numbers, which such line it is, and which number in it


@dataclass(frozen=True)
class PrintedNumber:
    text: str
    line: str
    label: str  # what stands between the number before it and itself
    collectives: int  # between the last forward pass and its line
    location: str | None

    @property
    def value(self) -> float:
        return float(self.text.replace(",", ""))

    @property
    def last_digit(self) -> float:
        """The place value of the last printed digit: 0.01 for 0.53, and 0 for a whole number."""
        digits, _, exponent = self.text.lower().partition("e")
        return float(10 ** (int(exponent or 0) - len(digits.partition(".")[2]))) if "." in digits.rstrip(".") else 0

    def equals(self, other: "PrintedNumber", tolerance: float, factor: float = 1) -> bool:
        """Whether this is `factor` times the other number, apart from the rounding of sums and of printing.

        One format may print both 0.5 and 0.5312, so the finer of the two last digits sets the tolerance.
        """
        last_digit = min(self.last_digit, other.last_digit) * max(1, factor)
        is_close = math.isclose(self.value, factor * other.value, rel_tol=tolerance, abs_tol=1.01 * last_digit)
        return is_close or (self.text == other.text and factor == 1)


ByKey = dict[str, Evaluated]


@dataclass(frozen=True)
class ReferenceRuns:
    job: Job
    runs: Runs
    of_ranks: Run
    evaluations: list[Evaluated]  # rank 0's

    def run(self, name: str, *variants: EvaluationVariant) -> list[ByKey]:
        """For each variant, the evaluations that had the ranks' weights."""
        if self.job.nodes > 1 and len(variants) > 1:  # the weights are on node 0
            return [self.run(name, variant)[0] for variant in variants]
        self.runs.share(self._folder, with_all=False)
        numbers = self._numbers

        def evaluations(run: Run) -> list[ByKey]:
            """The last one of a copy that crashed may be cut short."""
            whole = (copy.all(Evaluated) if run.complete else copy.all(Evaluated)[:-1] for copy in run.ranks)
            return [{one.key: one for one in own if one.has_weights and one.key in numbers} for own in whole]

        def answers(run: Run) -> bool:
            return run.complete or all(len(own) == len(numbers) for own in evaluations(run))

        return evaluations(confirm(self.runs, self.spec(name, *variants), "what one process reports", answers))

    def spec(self, name: str, *variants: EvaluationVariant) -> RunSpec:
        job = self.job
        replay = ReplayEvaluations(
            folder=self._folder, ranks=job.world_size, numbers=self._numbers, variants=list(variants)
        )
        steps = (self.evaluations[-1].step + 2) * job.world_size
        program = training_program(job, self.runs.job_env, world_size=1, steps=steps, preseed=True)
        program = program.with_instruments(replay, RecordPhases())
        return RunSpec(name=name, world_size=len(variants), program=program, counts_for_liveness=False, copies=True)

    @property
    def _folder(self) -> str:
        return next(one.folder for one in self.of_ranks.spec.recorders if isinstance(one, RecordEvaluations))

    @property
    def _numbers(self) -> dict[str, int]:
        return {evaluated.key: evaluated.number for evaluated in self.evaluations}


@dataclass(frozen=True)
class Cause:
    code: str
    severity: Literal["error", "warning"]
    hint: str


@dataclass(frozen=True)
class Mismatch:
    place: NumberKey
    ranks: list[Evaluated]  # rank 0's first
    alone: Evaluated
    tolerance: float

    @property
    def reported(self) -> PrintedNumber:
        return _numbers_of(self.ranks[0])[self.place]

    @property
    def expected(self) -> PrintedNumber:
        return _numbers_of(self.alone)[self.place]

    def is_given_by(self, other: Evaluated | None) -> bool:
        """Whether the other evaluation printed the same number as rank 0 in this place."""
        number = _numbers_of(other).get(self.place)
        return number is not None and self.reported.equals(number, self.tolerance)

    def is_said_to_be_one_ranks(self) -> bool:
        """Whether the script presents the number as a rank's own, as in "rank 1: loss 0.53" or "local_loss 0.53"."""
        labels = [_RANK_LABEL.findall(own.line) for one in self.ranks if (own := _numbers_of(one).get(self.place))]
        names_each_rank = len(labels) > 1 and all(labels) and len(set(map(tuple, labels))) > 1
        return names_each_rank or bool(_LOCAL_LABEL.search(self.reported.label))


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
    of_all = [[own for rank in run.ranks for own in rank.all(Evaluated) if own.key == one.key] for one in evaluations]
    pairs = [pair for ranks in of_all for pair in _pairs(ranks, alone, places)]
    wrong = [pair for pair in pairs if not pair.is_given_by(pair.alone)]
    matched = len(pairs) - len(wrong)
    if matched:  # a rank may print its own number, provided that the number for the whole set is printed too
        wrong = [mismatch for mismatch in wrong if not mismatch.is_said_to_be_one_ranks()]
    findings: dict[str, Finding] = {}
    unexplained = []
    for mismatch in _caused_by_outputs_alone(copies, wrong, alone, perturbed):
        if _matches_on_ranks_inputs(copies, mismatch):
            matched += 1
        elif not (cause := _find_cause(copies, mismatch, of_all)):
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
        message = "no printed number depends on the evaluation's outputs"
        return nothing_to_judge(job, "no_numbers", message, "Print or log the metric on rank 0.")
    headline = f"one process reproduced {wording.count(matched, 'number')} that rank 0 reported"
    if not matched:
        headline = "one process matches only when given the ranks' batches"
    covered = f"The check compared {wording.count(len(alone), 'evaluation')}."
    metrics = {"evaluations": len(alone), "numbers": matched}
    return concluded(list(findings.values()), headline, covered, metrics=metrics)


def _reported(run: Run) -> list[Evaluated]:
    return [one for one in run.ranks[0].all(Evaluated) if _numbers_of(one) and one.has_weights and not one.is_too_long]


def _nothing_reported(job: Job, run: Run) -> Judgement:
    if not run.complete:
        return nothing_to_judge(job, "run_incomplete", RUN_INCOMPLETE)
    seen = [one for one in run.ranks[0].all(Evaluated) if one.passes]
    if any(map(_numbers_of, seen)):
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
    return {
        place
        for key, evaluated in alone.items()
        for place, other in _numbers_of(perturbed.get(key)).items()
        if (own := _numbers_of(evaluated).get(place)) and own.text != other.text
    }


def _pairs(ranks: list[Evaluated], alone: ByKey, places: set[NumberKey]) -> Iterator[Mismatch]:
    """Yields each of rank 0's numbers in `places`, paired with that of one process. The two may well be equal."""
    if reference := alone.get(ranks[0].key):
        for place, number in _numbers_of(ranks[0]).items():
            if place in places and place in _numbers_of(reference):
                # A number that was never reduced lacks the other ranks' samples, so it gets no 16-bit tolerance.
                is_own = _rows(ranks[:1]).keys() < _rows(ranks).keys() and not _is_reduced(ranks[0], number)
                tolerance = _TOLERANCE_IN_16_BITS if ranks[0].is_16_bit and not is_own else _TOLERANCE
                yield Mismatch(place, ranks, reference, tolerance)


def _is_reduced(evaluated: Evaluated, number: PrintedNumber) -> bool:
    """Whether any collective ran during the evaluation, or between its end and the printing of this number."""
    return bool(number.collectives or any(one.collectives for one in evaluated.passes))


def _caused_by_outputs_alone(copies: ReferenceRuns, wrong: list[Mismatch], *first: ByKey) -> list[Mismatch]:
    """Returns the mismatches whose number depends on nothing but the evaluated weights and samples.

    The reference runs again with other clocks, random numbers and training updates, but evaluates the same weights. A
    number that then changes, such as a duration or a running training loss, cannot be compared and is dropped.
    """
    if not wrong:
        return []
    variants = (EvaluationVariant(other_weights=perturbs, other_history=True) for perturbs in (False, True))
    again = copies.run("evaluation after other training", *variants)
    unsteady = {place for one, other in zip(first, again, strict=True) for place in _numbers_that_differ(one, other)}
    return [one for one in wrong if one.place not in unsteady and one.place in _numbers_of(again[0].get(one.alone.key))]


def _matches_on_ranks_inputs(copies: ReferenceRuns, mismatch: Mismatch) -> bool:
    """Whether one process reports the number too, once it is given the samples that the ranks took from their stream.

    Without a loader, two ranks may read other parts of a validation stream than one process does, though equally many.
    """
    ranks, alone = mismatch.ranks, mismatch.alone
    if _batches([ranks]) or _rows(ranks) == _rows([alone]) or _rows(ranks).total() != _rows([alone]).total():
        return False
    given = copies.run("evaluation of the ranks' inputs", EvaluationVariant(ranks_inputs=True))[0].get(alone.key)
    return given is not None and _rows([given]) == _rows(ranks) and mismatch.is_given_by(given)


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


def _find_cause(copies: ReferenceRuns, mismatch: Mismatch, of_all: list[list[Evaluated]]) -> Cause | None:
    """Returns why rank 0's number differs, or None if one process cannot be shown to have done the same work.

    `of_all` has the ranks' records of every evaluation. One process evaluates twice more, on all the ranks' batches and
    on rank 0's alone. The first of these rules that fits gives the cause:

    - The ranks together saw less than three quarters of the set: samples were left out.
    - The ranks' batches give their number: the batching explains it, as with a DistributedSampler's padding.
    - The number is off by the world size: a total and its count cover different ranks.
    - No collective ran, or rank 0's batches give the number: it was never reduced.
    - Otherwise it is usually a plain mean of the ranks' means, which cover different numbers of samples.
    """
    ranks, alone, world_size = mismatch.ranks, mismatch.alone, copies.job.world_size
    as_ranks = as_first = None
    if _batches([ranks]):
        variants = (EvaluationVariant(batches=_batches(chosen)) for chosen in (of_all, [own[:1] for own in of_all]))
        as_ranks, as_first = (
            found.get(alone.key) for found in copies.run("evaluation of the ranks' batches", *variants)
        )
        as_ranks = as_ranks if as_ranks and _rows([as_ranks]) == _rows(ranks) else None
    is_whole = all(one.is_whole for own in (*ranks, alone) for one in own.passes)
    has_same_rows = bool(_rows(ranks)) and _rows(ranks).keys() == _rows([alone]).keys()
    is_split_stream = (
        not _batches([ranks]) and _rows(ranks[:1]).total() < _rows(ranks).total() == _rows([alone]).total()
    )
    if is_split_stream and not has_same_rows and not _is_reduced(ranks[0], mismatch.reported):
        seen = f"The ranks split the {wording.count(_rows(ranks).total(), 'sample')} that one process evaluates"
        return Cause("never_reduced", "error", f"{seen}, but no collective combined their results.\n{_REDUCE}")
    if not (has_same_rows or (as_ranks and is_whole and _indices(ranks).keys() <= _indices([alone]).keys())):
        return None
    count = _indices if _indices([alone]) else _rows
    shares, whole = [count([own]).total() for own in ranks], count([alone]).total()
    seen = f"Together the ranks evaluated {wording.count(sum(shares), 'sample')} of a set of {whole:,}"
    if sum(shares) < 0.75 * whole:
        return Cause("samples_left_out", "error", f"{seen}.\nEvaluate on every rank, or give one rank the whole set.")
    is_reduced = _is_reduced(ranks[0], mismatch.reported)
    if is_reduced and mismatch.is_given_by(as_ranks):
        return _of_batches(seen, shares, whole)
    references = [mismatch.expected, *filter(None, [_numbers_of(as_ranks).get(mismatch.place)])]
    for factor, what in ((world_size, "multiplied"), (1 / world_size, "divided")):
        if is_reduced and any(mismatch.reported.equals(one, mismatch.tolerance, factor) for one in references):
            hint = f"That is the right number {what} by {world_size}, so a total and its count cover different ranks."
            return Cause("wrong_denominator", "error", f"{hint}\n{_REDUCE}")
    if shares[0] < whole and (not is_reduced or mismatch.is_given_by(as_first)):
        how = "but the number covers only rank 0's" if is_reduced else "but no collective combined their results"
        return Cause("never_reduced", "error", f"{seen}, {how}.\n{_REDUCE}")
    if len({own.buffers for own in ranks}) > 1:
        return None  # each rank normalises with statistics of its own
    has_one_batch = all(one.forwards == 1 for own in (*ranks, alone) for one in own.passes)
    if not as_ranks and sum(shares) > whole:
        return _of_batches(seen, shares, whole)
    if not (as_ranks or has_one_batch) or (any(one.collectives for one in ranks[0].passes) and len(set(shares)) == 1):
        return None  # the batches may explain it, or a loss that spans ranks
    ratio = mismatch.reported.value / mismatch.expected.value if mismatch.expected.value else math.inf
    if not 0.8 < ratio < 1.25 and sum(shares) > whole:
        return Cause(
            "wrong_denominator", "error", f"{seen}, and the result is off by a factor of {ratio:.3g}.\n{_REDUCE}"
        )
    hint = f"{seen}. The mean of the ranks' results is right only if each covers equally many samples."
    return Cause("uneven_means", "error", f"{hint}\n{_REDUCE}")


def _of_batches(seen: str, shares: list[int], whole: int) -> Cause:
    """Returns the cause of a mismatch that comes from how the ranks' samples are batched.

    On 4 ranks and a set of 10, a total of 12 samples means padding, and 8 means drop_last. With all 10, the number is a
    plain mean over batches of different sizes.
    """
    if (extra := sum(shares) - whole) > 0:
        hint = (
            f"{seen}, so the result includes {wording.count(extra, 'repeat')}. "
            "A DistributedSampler pads the set to divide it evenly.\n"
            "Give each rank range(rank, len(dataset), world_size), or drop the repeats after gathering."
        )
        return Cause("counts_padding", "warning", hint)
    if extra:
        return Cause("samples_dropped", "warning", f"{seen}.\nDo not use drop_last in an evaluation.")
    hint = f"{seen}, and the number is a plain mean over batches of different sizes.\n{_REDUCE}"
    return Cause("uneven_means", "error", hint) if len(set(shares)) > 1 else Cause("mean_of_batches", "warning", hint)


def _rows(evaluations: list[Evaluated]) -> Counter[int]:
    return Counter(row for own in evaluations for one in own.passes for row in one.rows)


def _indices(evaluations: list[Evaluated]) -> Counter[tuple[str | None, int]]:
    passes = (one for own in evaluations for one in own.passes)
    return Counter((one.loader, index) for one in passes for batch in one.batches for index in batch)


def _batches(of_all: list[list[Evaluated]]) -> dict[str, list[list[int]]]:
    found: dict[str, list[list[int]]] = {}
    for one in (one for ranks in of_all for own in ranks for one in own.passes if one.loader and one.batches):
        found.setdefault(one.loader or "", []).extend(one.batches)
    return found


def _numbers_of(evaluated: Evaluated | None) -> dict[NumberKey, PrintedNumber]:
    """Returns the numbers that were printed after an evaluation, keyed so that they can be found in another run.

    The 0.91 in the first line like "loss 0.53 acc 0.91" has the key ("loss#acc#", 1, 1). Dates and times are left out.
    """
    found: dict[NumberKey, PrintedNumber] = {}
    seen: Counter[str] = Counter()
    for line in (line for one in (evaluated.passes if evaluated else ()) for line in one.lines):
        text = _NOT_COMPARED.sub("", line.text)
        seen[form := "".join(_NUMBER.sub("#", text).split())] += 1
        for index, (number, label) in enumerate(zip(_NUMBER.findall(text), _NUMBER.split(text), strict=False)):
            found[form, seen[form], index] = PrintedNumber(
                number, " ".join(text.split()), label, line.collectives, line.location
            )
    return found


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
