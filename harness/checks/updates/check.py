"""`updates`: every gradient that is computed reaches a weight, at its right weight and scale.

One process makes these mistakes too, so `parity` cannot see them.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from harness import wording
from harness.checks.updates import around_steps
from harness.checks.updates.records import (
    LossWeights,
    PoisonBackward,
    RecordPauses,
    RecordRecomputation,
    RecordSchedule,
    RecordStaleWeights,
    RecordUpdates,
    Updates,
)
from harness.errors import Unverified
from harness.evidence.run import RankEvidence, Run
from harness.evidence.spec import RunSpec
from harness.evidence.training import Step
from harness.instruments.gradients import Gradients
from harness.instruments.layout import Layout
from harness.instruments.loss_terms import LossTerm
from harness.instruments.weights import Weights
from harness.judging.base import Definition, Judging, Runs, concluded, nothing_to_judge, records
from harness.judging.extra_runs import confirm
from harness.judging.ranks import data_ranks, tensors_of, unused_tensors
from harness.judging.training import get_training_run, require_training, training_program
from harness.results.verdict import Finding
from harness.scenario.job import Job
from harness.scenario.options import Options

_FEWEST_STEPS = 3  # in which an update must be lost
_UNEQUAL = 1.01


class UpdatesOptions(Options):
    pass


def judge(job: Job, options: UpdatesOptions, runs: Runs) -> Judging:
    run = runs.get(runs.main)
    findings = [*_plateau_on_own_metric(run), *islice(around_steps.changed_by_work(runs, run), 1)]
    for find in _OF_ONE_RANK:
        findings += _on_ranks([(rank.rank, next(find(rank), None)) for rank in run.ranks if rank.steps])
    if any(finding.severity == "error" for finding in findings):
        yield concluded(findings, "")
    findings += _cleared_unused(job, runs, run)
    if not any(finding.severity == "error" for finding in findings):
        try:
            require_training(get_training_run(runs, runs.main))
        except Unverified as error:
            return nothing_to_judge(job, error.reason, error.message, error.hint)
    findings += around_steps.schedule_ends_early(job, runs, run)
    steps = run.most_steps
    passes = wording.count(sum(step.backward_passes for step in run.ranks[0].steps), "backward pass", "backward passes")
    message = f"the gradients of {passes} were applied"
    return concluded(
        findings, message, f"The check followed them for {wording.count(steps, 'step')}.", metrics={"steps": steps}
    )


def _on_ranks(found: list[tuple[int, Finding | None]]) -> list[Finding]:
    """The earliest finding, with all the ranks that have one."""
    of_ranks = {rank: finding for rank, finding in found if finding}
    if not of_ranks:
        return []
    rank = min(of_ranks, key=lambda rank: of_ranks[rank].step or 0)
    return [of_ranks[rank].model_copy(update={"ranks": list(of_ranks), "rank": rank if len(of_ranks) == 1 else None})]


def _unchanged(rank: RankEvidence) -> set[str]:
    initial = {name: digest for step in rank.steps for name, digest in step[Weights].initial.items()}
    return {
        name
        for name, digest in initial.items()
        if all(step[Weights].parameters.get(name, digest) == digest for step in rank.steps)
    }


def _in_no_optimizer(rank: RankEvidence) -> Iterator[Finding]:
    """Yields a finding for parameters that get gradients, are in no optimizer, and never change.

    A parameter that changes anyway is updated by hand. There is also no finding if the optimizer trains at least as
    many elements outside any module, since those are probably master copies. An optimizer that holds tensors which
    never get a gradient was probably built before a layer was replaced.
    """
    infos, unchanged = tensors_of(rank), _unchanged(rank)
    stale, outside = unused_tensors(rank), [name for step in rank.steps for name in step[Weights].outside_modules]
    masters = [math.prod(infos[name].shape) for name in outside if name not in stale]
    names = [name for name in rank.steps[-1][Updates].unoptimized if name in unchanged]
    if not names or sum(masters) >= sum(math.prod(infos[name].shape) for name in names):
        return
    hint = (
        "Pass them to the optimizer. If they are meant to stay as they are, call requires_grad_(False) on them, "
        "which also saves their backward pass."
    )
    if stale:
        shapes = wording.listing((infos[name].shape for name in stale), 3)
        hint = (
            f"The optimizer holds {wording.count(len(stale), 'tensor')} of shape {shapes} that no module uses.\n"
            "Build it after the model has its final parameters: after resizing or replacing a layer, after sharding, "
            "and after reshard() if a forward pass came first."
        )
    yield Finding(
        code="not_in_optimizer",
        message=(
            f"no optimizer holds {wording.listing(names)}, so the gradients that"
            f" {'it gets' if len(names) == 1 else 'they get'} are never applied"
        ),
        step=next(step.number for step in rank.steps if names[0] in step[Updates].unoptimized),
        tensor=names[0],
        hint=hint,
    )


def _cleared_unused(job: Job, runs: Runs, run: Run) -> list[Finding]:
    """Returns a finding if zero_grad regularly discards gradients that no optimizer has used.

    For example, zero_grad inside an accumulation loop leaves only the last micro-batch. It must happen in at least half
    of the steps. The script may have copied the gradients first, so an extra run makes them NaN, and the finding stands
    only if no NaN then reaches a step.
    """
    rank = max(run.ranks, key=lambda rank: sum(bool(step[Updates].cleared) for step in rank.steps))
    steps = [step for step in rank.steps if step[Updates].cleared]
    if not steps or 2 * len(steps) < sum(step.optimizer == steps[0].optimizer for step in rank.steps):
        return []  # a script may drop a bad batch now and then
    step = next((step for step in steps if not step.skipped), None)
    if step is None:
        return []
    cleared = step[Updates].cleared
    poison = PoisonBackward(step=step.number, passes=list(cleared))
    program = training_program(job, runs.job_env, steps=step.number + 1).with_instruments(poison)
    spec = RunSpec(name="unused gradients", world_size=job.world_size, program=program, counts_for_liveness=False)

    def repeats_the_step(poisoned: Run) -> bool:
        taken = poisoned.ranks[rank.rank].steps[step.number - 1 :]
        return bool(taken) and (taken[0].skipped > 0 or taken[0].backward_passes == step.backward_passes)

    def answers(poisoned: Run) -> bool:
        """GradScaler skips a step that the NaN has reached, and may then never take another."""
        own = poisoned.ranks[rank.rank]
        has_nan = any(one[Gradients].nonfinite for one in own.steps) or own.overview.skipped_since_step > 0
        return has_nan or (poisoned.complete and repeats_the_step(poisoned))

    question = f"whether the gradients that are cleared at step {step.number} were used"
    taken = confirm(runs, spec, question, answers).ranks[rank.rank].steps[step.number - 1 :]
    if not taken or taken[0].skipped:
        return []
    if any(one[Gradients].nonfinite or one[Weights].nonfinite for one in taken):
        return []
    finding = Finding(
        code="cleared_unused",
        message=(
            f"at step {step.number}, the gradients of {len(cleared)} of {step.backward_passes} backward passes "
            "are cleared before any optimizer uses them"
        ),
        ranks=[other.rank for other in run.ranks if any(own[Updates].cleared for own in other.steps)],
        step=step.number,
        location=next(iter(cleared.values())) or None,
        hint="Call zero_grad once for each optimizer step: before the first micro-batch, or after the step.",
    )
    return [finding]


def _never_cleared(rank: RankEvidence) -> Iterator[Finding]:
    for optimizer in {step.optimizer for step in rank.steps}:
        later = [step for step in rank.steps if step.optimizer == optimizer][1:]
        if later and all(step[Updates].never_cleared for step in later):
            yield Finding(
                code="never_cleared",
                message=f"from step {later[0].number}, each step applies the gradients of all earlier steps again",
                step=later[0].number,
                hint="Call optimizer.zero_grad() after each step, or before the next backward pass.",
            )


def _clipped_while_scaled(rank: RankEvidence) -> Iterator[Finding]:
    for step in rank.steps:
        if clipped := step[Updates].clipped_while_scaled:
            yield Finding(
                code="clipped_while_scaled",
                message=(
                    f"at step {step.number}, the gradients are clipped while they still carry GradScaler's scale, "
                    f"so the limit is {clipped[1]:,.0f} times too small"
                ),
                step=step.number,
                location=clipped[0] or None,
                hint="Call scaler.unscale_(optimizer) before clipping.",
            )


def _unequal_micro_batches(rank: RankEvidence) -> Iterator[Finding]:
    for step in rank.steps:
        by_line: dict[str, list[LossWeights]] = defaultdict(list)
        for one in step[Updates].passes:
            by_line[one.location].append(one)
        for location, passes in by_line.items():
            if not step.skipped and (counts := _unequal_counts(passes)):
                yield Finding(
                    code="unequal_micro_batches",
                    message=(
                        f"at step {step.number}, the micro-batches divide their losses by {wording.listing(counts)} "
                        f"tokens, so a token of one weighs {max(counts) / min(counts):.2f} times a token of another"
                    ),
                    step=step.number,
                    location=location or None,
                    look_at=("loss",),
                    hint="Sum each micro-batch's loss, and divide by the number of tokens in the whole step.",
                )


def _unequal_counts(passes: list[LossWeights]) -> list[int]:
    """Returns the micro-batches' token counts if their mean losses are given equal weight, and otherwise nothing.

    For example, two micro-batches of 8 sequences have 120 and 80 tokens, and each mean is divided by 2. A script that
    weighs each mean by its count is right. A smaller last batch is not reported.
    """
    forms = {(one.samples, *(term.name for term in one.terms)) for one in passes}
    if len(forms) > 1 or passes[0].samples is None:  # a ragged last batch, or losses of different kinds
        return []
    names = [term.name for term in passes[0].terms]
    for terms in zip(*(one.terms for one in passes), strict=True):
        name, counts = terms[0].name, list(map(_count, terms))
        is_over_tokens = name.startswith("NllLoss") or (len(names) == 1 and name in ("Sum", "Mean"))
        if is_over_tokens and names.count(name) == 1 and all(counts) and max(counts) > _UNEQUAL * min(counts):
            shares = [term.weight * count for term, count in zip(terms, counts, strict=True)]
            if 0 < max(shares) < _UNEQUAL * min(shares):
                return counts
    return []


def _count(term: LossTerm) -> int:
    """Returns the number of elements of a mean, or the last divisor of a sum. It is 0 if that is no whole number."""
    whole = [number for number in (term.count, *term.divisors) if math.isfinite(number) and number >= 1]
    last_divisor = whole[-1] if term.kind == "sum" and len(whole) > 1 else 0
    count = term.count if term.kind == "mean" else last_divisor
    return round(count) if math.isfinite(count) and abs(count - round(count)) < 1e-3 else 0


def _left_in_eval_mode(rank: RankEvidence) -> Iterator[Finding]:
    for step in rank.steps:
        if location := step[Updates].in_eval_mode:
            yield Finding(
                code="left_in_eval_mode",
                message=(
                    f"from step {step.number}, the model trains in eval mode, as the evaluation at {location} left it"
                ),
                step=step.number,
                location=location,
                hint=(
                    "Dropout is then off, and BatchNorm's statistics stop updating. Call model.train() after "
                    "evaluating."
                ),
            )


def _plateau_on_own_metric(run: Run) -> Iterator[Finding]:
    """Yields a finding if DDP ranks give ReduceLROnPlateau metrics that differ by more than 1%.

    The replicas would diverge only at a plateau, which may be many epochs away, so the metric itself is compared.
    """
    ranks = [rank for rank in data_ranks(run) if rank.steps and rank[Layout].ddp]
    for steps in zip(*(rank.steps for rank in ranks), strict=False):
        for location, first in steps[0][Updates].plateau_metrics.items():
            for rank, step in zip(ranks, steps, strict=True):
                own = step[Updates].plateau_metrics.get(location, first)
                if math.isfinite(first) and not math.isclose(own, first, rel_tol=_UNEQUAL - 1):
                    yield Finding(
                        code="scheduler_on_own_metric",
                        message=f"before step {step.number}, ReduceLROnPlateau is given "
                        f"{first:.4g} on rank {ranks[0].rank} and {own:.4g} on rank {rank.rank}, so they can lower "
                        "their learning rates at different times",
                        ranks=[ranks[0].rank, rank.rank],
                        step=step.number,
                        location=location or None,
                        hint="All-reduce the metric before you pass it to the scheduler.",
                    )
                    return


def _rounded_away(rank: RankEvidence) -> Iterator[Finding]:
    """Yields a warning for 16-bit parameters that get gradients and never change, as 1.0 + 1e-3 is 1.0 in bfloat16."""
    infos = tensors_of(rank)
    narrow = [name for name, info in infos.items() if info.dtype in ("bfloat16", "float16")]
    unchanged = _unchanged(rank) if narrow else set()
    lost = [
        name
        for name in narrow
        if name in unchanged and _should_move([step for step in rank.steps if name in step[Gradients].norms], name)
    ]
    if lost:
        yield Finding(
            code="updates_rounded_away",
            severity="warning",
            message=(
                f"{len(lost)} of {len(narrow)} {infos[lost[0]].dtype} parameters never changed in "
                f"{wording.count(len(rank.steps), 'step')}, since their updates round away: {wording.listing(lost)}"
            ),
            tensor=lost[0],
            hint="Keep the weights in float32 and use autocast, or use an optimizer with master weights.",
        )


def _should_move(steps: list[Step], name: str) -> bool:
    """Whether the parameter had nonzero gradients for some steps, and the learning rate has stopped warming up."""
    if len(steps) < _FEWEST_STEPS or not all(step[Gradients].norms[name] > 0 for step in steps):
        return False
    before, last = (min(step.learning_rates, default=0) for step in steps[-2:])
    return 0 < last <= before


_OF_ONE_RANK = (
    *(_in_no_optimizer, _never_cleared, _clipped_while_scaled),
    *(_unequal_micro_batches, _rounded_away, _left_in_eval_mode),
    *(around_steps.stale_weights, around_steps.recomputed_differently, around_steps.evaluated_in_training_mode),
)

CHECK = Definition(
    "updates",
    UpdatesOptions,
    judge,
    records(RecordUpdates(), RecordPauses(), RecordStaleWeights(), RecordRecomputation(), RecordSchedule()),
    claim="every gradient reaches a weight, at its right scale",
    position=110,
    default_for=("script",),
    also_judges=("short epochs", "whole run", "second run"),
)
