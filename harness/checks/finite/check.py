"""`finite`: no NaN or infinity reaches a gradient that is applied, or a parameter."""

import math
from itertools import takewhile

from harness import wording
from harness.checks.finite.records import LocalGradients, PoisonEmptied, RecordEmptied, RecordLocalGradients, StillEmpty
from harness.evidence.run import RankEvidence, Run
from harness.evidence.spec import RunSpec
from harness.evidence.training import Step
from harness.instruments.faults import InjectFaults
from harness.instruments.gradients import Gradients
from harness.instruments.weights import Weights
from harness.judging.base import Definition, Judging, Runs, failed, passed, records
from harness.judging.extra_runs import confirm, explain
from harness.judging.operators import with_nonfinite_operator
from harness.judging.training import get_training_run, require_training, training_program
from harness.results.verdict import Finding
from harness.scenario.job import Job
from harness.scenario.options import Options

_LOSSES_IN_A_ROW = 3  # this many non-finite losses at the end of a run count as lasting
_SCALE_EXHAUSTED = 30  # skipped steps, which bring GradScaler's first scale far below 1


class FiniteOptions(Options):
    pass


def judge(job: Job, options: FiniteOptions, runs: Runs) -> Judging:
    run = runs.get(runs.main)
    if finding := _never_initialised(job, runs, run):
        yield failed([finding])
    for number in _first_nonfinite_steps(run):
        yield failed([with_nonfinite_operator(job, runs, _finding(job, runs, run, number))])
    if finding := _stopped_training(run):
        yield failed([with_nonfinite_operator(job, runs, finding)])
    require_training(get_training_run(runs, runs.main))
    steps = run.most_steps
    tensors = len({name for rank in run.ranks for step in rank.steps for name in step[Gradients].norms})
    skipped = max(rank.overview.skipped_steps for rank in run.ranks)
    return passed(
        f"gradients and weights stayed finite for {wording.count(steps, 'step')}",
        f"The check covered {wording.count(tensors, 'tensor')}.",
        f"GradScaler skipped {wording.count(skipped, 'more step')}." if skipped else "",
        metrics={"steps": steps, "tensors": tensors, "skipped_steps": skipped},
    )


def _never_initialised(job: Job, runs: Runs, run: Run) -> Finding | None:
    """Returns a finding if the first step computes with memory from `to_empty` that nothing has filled.

    A tensor may be unchanged because it was set to the zeros that it held already, or because nothing uses it. So an
    extra run fills them all with NaN, and the finding stands only if some stay so and the step is no longer finite.
    """
    if not any(rank.all(StillEmpty) and rank.steps for rank in run.ranks):
        return None
    program = training_program(job, runs.job_env, steps=1).with_instruments(RecordEmptied(), PoisonEmptied())
    spec = RunSpec(name="NaN from to_empty", world_size=job.world_size, program=program, counts_for_liveness=False)

    def has_nan(poisoned: Run) -> bool:
        in_steps = (step[Gradients].nonfinite for rank in poisoned.ranks for step in rank.steps)
        return any(in_steps) or any(rank.overview.nonfinite_losses for rank in poisoned.ranks)

    poisoned = confirm(
        runs, spec, "whether the memory from to_empty is filled", lambda one: one.complete or has_nan(one)
    )
    ranks = [rank for rank in poisoned.ranks if rank.all(StillEmpty)]
    if not (ranks and has_nan(poisoned)):
        return None
    empty = ranks[0].all(StillEmpty)[0]
    return Finding(
        code="never_initialised",
        message=f"step 1 computes with whatever memory to_empty gave, since nothing initialises "
        f"{wording.listing(empty.names)}",
        ranks=[rank.rank for rank in ranks],
        step=1,
        tensor=empty.names[0],
        location=empty.location,
        hint="Fill every parameter and buffer after to_empty. A state_dict lacks the buffers that are not persistent.",
    )


def _first_nonfinite_steps(run: Run) -> list[int]:
    """Returns the first step with a non-finite gradient, and the first with such a weight from finite gradients."""
    steps = [step for rank in run.ranks for step in rank.steps]
    of_gradients = {step.number for step in steps if step[Gradients].nonfinite}
    of_weights = sorted({step.number for step in steps if _weights(step)})[:1]
    return sorted({*sorted(of_gradients)[:1], *(set(of_weights) - of_gradients)})


def _stopped_training(run: Run) -> Finding | None:
    """Returns a finding if the loss or the gradients stay non-finite until the run ends.

    GradScaler is meant to skip a step now and then. But training does not recover from a loss that is NaN three times
    in a row up to the end, or from 30 skipped steps in a row.
    """
    bad_loss = [rank for rank in run.ranks if rank.overview.nonfinite_losses >= _LOSSES_IN_A_ROW]
    if bad_loss and _within_one_step(bad_loss[0]):
        bad_loss = []
    if ranks := bad_loss or [rank for rank in run.ranks if rank.overview.skipped_since_step >= _SCALE_EXHAUSTED]:
        step, what = len(ranks[0].steps) + 1, "loss" if bad_loss else "gradient"
        hint = "Every later step was skipped, so training has stopped. Look at that step's samples and learning rate."
        return _never_finite_again(f"from step {step} on, the {what} is never finite again", ranks, run, step, hint)
    for rank in run.ranks:
        streak = list(takewhile(lambda step: not math.isfinite(step.loss or 0), reversed(rank.steps)))
        if len(streak) >= _LOSSES_IN_A_ROW:
            hint = (
                "The gradients are still finite. Does something replace NaN in them, or has the bad term no gradient?"
            )
            return _never_finite_again(
                f"from step {streak[-1].number} on, the loss is never finite again",
                [rank],
                run,
                streak[-1].number,
                hint,
            )
    return None


def _within_one_step(rank: RankEvidence) -> bool:
    """Whether the last non-finite losses may all be micro-batches of a single step that GradScaler skipped."""
    return rank.overview.nonfinite_losses <= (
        rank.steps[-1].backward_passes / (1 + rank.steps[-1].skipped) if rank.steps else 0
    )


def _never_finite_again(message: str, ranks: list[RankEvidence], run: Run, step: int, hint: str) -> Finding:
    numbers = [rank.rank for rank in ranks]
    is_some = len(ranks) < len(run.ranks)
    return Finding(
        code="never_finite_again",
        message=f"{message} on {wording.ranks(numbers)}" if is_some else message,
        rank=numbers[0] if len(ranks) == 1 else None,
        ranks=numbers,
        step=step,
        hint=hint,
    )


def _weights(step: Step) -> list[str]:
    """Returns the trained weights that are not finite. A frozen mask may hold infinities on purpose."""
    return [name for name in step[Weights].nonfinite if name in step[Gradients].norms]


def _steps_at(run: Run, number: int) -> dict[int, Step]:
    return {rank.rank: rank.steps[number - 1] for rank in run.ranks if len(rank.steps) >= number}


def _finding(job: Job, runs: Runs, run: Run, number: int) -> Finding:
    steps = _steps_at(run, number)
    if affected := [rank for rank, step in steps.items() if step[Gradients].nonfinite]:
        code, names = "gradient_not_finite", steps[affected[0]][Gradients].nonfinite
        message = f"step {number} applied NaN or infinite gradients to {wording.listing(names)}"
        origin, hint = _origin(job, runs, steps, affected, number)
    else:
        affected = origin = [rank for rank, step in steps.items() if _weights(step)]
        code, names = "weight_not_finite", _weights(steps[affected[0]])
        message = f"step {number} left NaN or infinity in {wording.listing(names)}"
        hint = "The gradients were finite, so look at the optimizer: its learning rate, or an epsilon that rounds to 0."
    is_known = 0 < len(origin) < job.world_size or job.world_size == 1
    return Finding(
        code=code,
        message=message + (f"; it arose on {wording.ranks(origin)}" if is_known and job.world_size > 1 else ""),
        rank=origin[0] if is_known and len(origin) == 1 else None,
        ranks=origin or affected,
        step=number,
        tensor=names[0],
        hint=hint,
    )


def _origin(job: Job, runs: Runs, steps: dict[int, Step], affected: list[int], number: int) -> tuple[list[int], str]:
    """Returns the ranks on which the non-finite value arose, before a reduction spread it, and a hint.

    If only rank 2's loss is NaN, it arose there. If every loss is finite and every gradient is not, an extra run looks
    at each rank's gradients before the reduction. If those are finite too, the reduction overflowed.
    """
    if origin := [rank for rank, step in steps.items() if step.loss is not None and not math.isfinite(step.loss)]:
        return (
            origin,
            f"The loss was already {steps[origin[0]].loss}. Look at that step's samples, and at the forward pass.",
        )
    if len(affected) < len(steps):
        return affected, "The other ranks' gradients were finite, so it arose after the reduction, or without one."
    program = training_program(job, runs.job_env, steps=number).with_instruments(
        RecordLocalGradients(), InjectFaults(faults=job.step_faults)
    )
    again = explain(runs, RunSpec(name="trace", world_size=job.world_size, program=program, counts_for_liveness=False))
    if not (again and len(traced := _steps_at(again, number)) == len(steps)):
        return [], "A second run, which was to show on which rank it arose, did not reach that step."
    if origin := [rank for rank, step in traced.items() if step[LocalGradients].nonfinite]:
        return origin, "The loss was finite, so it arose in the backward pass. Is a root, log or norm taken at 0?"
    if not any(step[Gradients].nonfinite for step in traced.values()):
        return [], "It did not happen again in a second run, so the harness cannot tell where it arose."
    return [], (
        "Each rank's own gradient was finite, so it arose in the reduction or after it.\n"
        "Are gradients summed in 16 bits before they are divided by the world size?"
    )


CHECK = Definition(
    "finite",
    FiniteOptions,
    judge,
    records(RecordEmptied()),
    claim="no NaN or infinity reaches a parameter",
    position=100,
    default_for=("script",),
    also_judges=("short epochs", "whole run", "second run"),
    amounts=("steps",),
)
