"""What goes wrong around the steps: in evaluations and saves, in recomputed passes, and in the schedule."""

import math
from collections.abc import Iterator

from harness import wording
from harness.checks.updates.records import Pause, RecomputedDifferently, Schedule, StaleWeights
from harness.evidence.run import RankEvidence, Run
from harness.instruments.phases import Phases
from harness.instruments.weights import Weights
from harness.judging import intervals, short_run, whole_run
from harness.judging.base import Runs
from harness.judging.extra_runs import explain
from harness.judging.training import MAIN
from harness.results.verdict import Finding
from harness.scenario.job import Job

_NEARLY_ALL = 0.9
_EARLY = 0.6  # of the run's length


def changed_by_work(runs: Runs, run: Run) -> Iterator[Finding]:
    """Yields a finding if nearly all weights are replaced for an evaluation or a save, and training goes on from those.

    That is what a moving average does that is never swapped back. A script that also changes its weights between other
    steps means to, as Lookahead does. So does one that averages the ranks' weights. It is only a warning unless
    the new weights are a copy of other tensors or a cast of the old, since merging or pruning may be meant too.
    """
    main = next((one for one in runs.so_far if one.spec.name == MAIN), run)
    works: dict[int, Pause] = {}
    for rank in run.ranks:
        works |= {number: pause for number, pause in _pauses(rank) if pause.work and number not in works}
    plain = [pause for number, pause in _pauses(run.ranks[0]) if number not in works]
    if main is not run:
        busy = {number for rank in main.ranks for number, pause in _pauses(rank) if pause.work}
        plain += [pause for number, pause in _pauses(main.ranks[0]) if number not in busy]
    if not plain or any(len(pause.changed) >= _NEARLY_ALL * pause.trained for pause in plain):
        return
    for number, pause in sorted(works.items()):
        if pause.changed_for_work >= _NEARLY_ALL * pause.trained and not _is_averaging(run, number):
            yield Finding(
                code="weights_left_changed",
                severity="error" if pause.is_copy_or_cast else "warning",
                message=f"after step {number}, the weights are changed for the {pause.work} at {pause.location}, and "
                "training goes on from the changed ones",
                step=number + 1,
                tensor=pause.changed[0],
                location=pause.location,
                hint="Before you swap in a moving average or cast the model, copy the weights, and put them back.",
            )


def _pauses(rank: RankEvidence) -> Iterator[tuple[int, Pause]]:
    """Each comes with the number of the step before it."""
    recorded = (step for step in rank.steps if Pause.filed_as() in step.records)
    return ((step.number - 1, step[Pause]) for step in recorded if step[Pause].trained)


def _is_averaging(run: Run, number: int) -> bool:
    """Whether ranks that had different weights after this step share them before the next."""
    pairs = [rank.steps[number - 1 : number + 1] for rank in run.ranks if len(rank.steps) > number]
    before, after = pairs[0][0][Weights].parameters, pairs[0][1][Weights].settled
    return any(one[Weights].parameters != before and after and other[Weights].settled == after for one, other in pairs)


def evaluated_in_training_mode(rank: RankEvidence) -> Iterator[Finding]:
    for number, pause in _pauses(rank):
        if pause.batch_norm:
            yield Finding(
                code="evaluation_changes_buffers",
                severity="warning",
                message=f"after step {number}, the evaluation at {pause.location} runs in training mode, so its "
                "samples go into BatchNorm's statistics",
                step=number + 1,
                tensor=pause.batch_norm,
                location=pause.location,
                hint="Call model.eval() before it and model.train() after it, unless it is meant to measure them anew.",
            )


def stale_weights(rank: RankEvidence) -> Iterator[Finding]:
    for stale in rank.all(StaleWeights):
        yield Finding(
            code="stale_weights",
            message=f"after step {stale.step}, a forward pass uses copies of {wording.listing(stale.names)} that FSDP "
            "gathered before the shards last changed",
            step=stale.step + 1,
            tensor=stale.names[0],
            location=stale.location,
            hint="With no backward pass, a forward pass leaves the outermost module gathered. Call reshard() after it.",
        )


def recomputed_differently(rank: RankEvidence) -> Iterator[Finding]:
    for found in rank.all(RecomputedDifferently):
        yield Finding(
            code="recomputed_differently",
            message=f"at step {found.step}, {found.module} gives another output for the same input when the backward "
            "pass runs it again, so the gradients belong to another loss",
            step=found.step,
            tensor=found.module,
            location=found.location,
            hint="Checkpoint with preserve_rng_state=True, and keep modules that change their own state outside of it.",
        )


def schedule_ends_early(job: Job, runs: Runs, run: Run) -> Iterator[Finding]:
    """Yields a warning if the learning rate is used up before 60% of the run.

    A rate that rises again afterwards may be meant to, so it counts only if the scheduler takes several steps for each
    update and would otherwise have lasted just to the end. Short epochs may shorten the run's limits, so a run of the
    script as it is has the last word on its length.
    """
    if not (run.ranks[0].has(Schedule) and (counted := whole_run.counted_run(job, runs))):
        return
    schedule = run.ranks[0][Schedule]

    def is_early(length: int | None) -> bool:
        is_paced = length is not None and math.isclose(schedule.lowest_at * schedule.pace, length, rel_tol=0.1)
        return length is not None and schedule.lowest_at < _EARLY * length and (schedule.stays_low or is_paced)

    length = _length(run, counted[1])
    if counted[0].shortening:
        has_shrunk = length is not None and length < _EARLY * schedule.lowest_at
        if not (schedule.pace > 1 or is_early(_by_epochs(run, counted[1]) if has_shrunk else length)):
            return
        again = explain(runs, whole_run.counting(run).runs(job, runs).main)
        length = _length(run, again) if again and again.complete and short_run.is_stopped(again) else None
    if is_early(length):
        paced = f", since the scheduler takes {schedule.pace} steps for each update" if schedule.pace > 1 else ""
        yield Finding(
            code="schedule_ends_early",
            severity="warning",
            message=f"the learning rate is at its lowest by about step {schedule.lowest_at:,} of {length:,}{paced}",
            location=schedule.location,
            hint="Give the scheduler the number of times that it is stepped in the whole run.",
        )


def _length(main: Run, counted: Run) -> int | None:
    return min(filter(None, [*intervals.ends(intervals.trends(counted)), _by_epochs(main, counted)]), default=None)


def _by_epochs(main: Run, counted: Run) -> int | None:
    """Returns the updates in all epochs, from the script's one loop over them and the real length of its loader."""
    rank = main.ranks[0]
    loops = [one.counter.bound for one in intervals.trends(counted) if one.counts_epochs and one.is_ending]
    if not (loops and rank.has(Phases) and (loader := rank[Phases].training) and loader.length):
        return None
    updates = sum(step.optimizer == rank.steps[0].optimizer for step in rank.steps)
    return int(min(loops) * loader.length / max(1, round(rank[Phases].batches / updates)))
